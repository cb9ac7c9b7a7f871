"""TensorBoard's event files, from its own writers."""

import os
from pathlib import Path

import pytest
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from stopwatch_es.report.logs import read_runs


def write_events(directory, values, start=0, suffix=""):
    with SummaryWriter(directory, filename_suffix=suffix) as writer:
        writer.add_text("notes", "text")
        for step, value in enumerate(values, start):
            writer.add_scalar("epoch", step, 10 * step)
            writer.add_scalar("train_loss", 9, 10 * step)
            writer.add_scalar("val_loss", value, 10 * step)


def read_named_curves(path, metric=None):
    return [(run.name, list(run.steps), list(run.values)) for run in read_runs(str(path), metric)]


def test_tensorboard_reads_file_directory_and_nested_runs():
    write_events("runs/a", [0.5, 0.25]), write_events("runs/b", [0.75])
    (file,) = Path("runs/a").iterdir()
    assert read_named_curves(file)[0][1:] == read_named_curves("runs/a")[0][1:] == ([0, 10], [0.5, 0.25])
    assert read_named_curves("runs") == [("runs: a", [0, 10], [0.5, 0.25]), ("runs: b", [0], [0.75])]


def test_tensorboard_reads_resumed_run_with_truncated_file():
    write_events("run", [4, 3, 2, 1])
    (first,) = Path("run").iterdir()
    os.truncate(first, first.stat().st_size - 7)
    first.rename("run/events.out.tfevents.1.host")
    write_events("run", [2.5, 1.5], start=2)
    assert read_named_curves("run") == [("run", [0, 10, 20, 30], [4, 3, 2.5, 1.5])]


def test_tensorboard_merges_keras_subdirectories():
    for phase, tags in [
        ("train", ["epoch_loss"]),
        ("validation", ["epoch_loss", "evaluation_loss_vs_iterations"]),
    ]:
        writer = Writer(f"logs/{phase}")  # it stores scalars as tensors, as TensorFlow does
        for tag in tags:
            writer.add_scalar(tag, len(phase + tag), 3)
        writer.close()
    assert read_named_curves("logs") == [("logs", [3], [20])]
    assert read_named_curves("logs/validation", "epoch_loss")[0][2] == [20]
    with pytest.raises(ValueError, match="'train/epoch_loss', 'validation/epoch_loss'"):
        read_named_curves("logs", "epoch_loss")
