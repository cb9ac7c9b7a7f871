"""Logs that contain several runs, whatever their counter is named and however it is written."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopwatch_es.report.logs import read_runs
from tests.core.report.helpers import read_curve, read_curves

REWARDS = [[1, 5, 4, 3], [2, 3, 7, 6], [1, 6, 2, 2]]
STEPS = [1000, 2000, 3000, 4000]


def make_rows():
    """Return (step, reward, seed) rows, one seed after the other."""
    return [(*pair, seed) for seed, run in enumerate(REWARDS) for pair in zip(STEPS, run, strict=True)]


def format_csv(header, rows):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("counter", ["frame", "total_frames", "Episode", "update", "tokens", "kimg", "t"])
@pytest.mark.parametrize("column_count", [2, 3])
def test_restarting_counter_splits_runs(counter, column_count):
    header = ",".join([counter, "episode_reward", "seed"][:column_count])
    log = format_csv(header, [row[:column_count] for row in make_rows()])
    assert read_curves(log, "episode_reward") == [(STEPS, rewards) for rewards in REWARDS]


@pytest.mark.parametrize("column", ["seed", "Run ID", "fold", "trial", "config/seed"])
@pytest.mark.parametrize("is_json", [False, True])
@pytest.mark.parametrize("counter", ["step", "frame", "tokens"])
def test_run_id_splits_interleaved_runs(column, is_json, counter):
    names, rows = [counter, "reward", column], sorted(make_rows())
    lines = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    runs = read_curves(lines if is_json else format_csv(",".join(names), rows), "reward")
    assert sorted(runs) == sorted((STEPS, rewards) for rewards in REWARDS)
    assert {run.name for run in read_runs("log", "reward")} == {f"log: {column}={seed}" for seed in range(3)}


def test_run_id_splits_runs_without_counter():
    log = format_csv("reward,seed", [row[1:] for row in make_rows()])
    assert read_curves(log) == [([0, 1, 2, 3], rewards) for rewards in REWARDS]


def test_run_id_splits_runs_with_different_steps():
    log = format_csv("frame,reward,seed", [(step + seed, reward, seed) for step, reward, seed in make_rows()])
    assert read_curves(log) == [([step + seed for step in STEPS], REWARDS[seed]) for seed in range(3)]


@pytest.mark.parametrize(
    ("column", "cells"),
    [("run_id", "aabb"), ("seed", "7391"), ("seed", "7777"), ("seed", ["7", "", "", ""])],
    ids=["resumed with another ID", "seed per row", "constant seed", "seed in first row"],
)
def test_run_id_keeps_single_run(column, cells):
    log = format_csv(f"step,reward,{column}", zip(STEPS, REWARDS[0], cells, strict=True))
    assert read_curve(log) == (STEPS, REWARDS[0])


@pytest.mark.parametrize("cells", ["121212", "123123", "012012", "137249", "111222"])
@pytest.mark.parametrize("column", ["counter", "num_bad_epochs", "wait"])
def test_cyclic_column_does_not_override_named_counter(column, cells):
    log = format_csv(f"epoch,val_loss,{column}", zip(range(6), range(6), cells, strict=True))
    assert read_curve(log) == ([*range(6)], [*range(6)])


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("length", "137249"),
        ("flag", "010101"),
        ("wait", "012012"),
        ("counter", "012301"),
        ("batch", "012012"),
    ],
)
def test_other_integer_column_is_no_counter(column, cells):
    log = format_csv(f"val_loss,{column}", zip(range(6), cells, strict=True))
    assert read_curve(log, "val_loss") == ([*range(6)], [*range(6)])


@pytest.mark.parametrize("template", ["{}/4000", "{} / 4000", "[{}/4000]", "{} of 4000", "{:,}/4,000"])
def test_step_as_fraction_of_total(template):
    with Path("fractions.csv").open("w", newline="") as file:
        rows = [(template.format(step), reward) for step, reward, _ in make_rows()]
        csv.writer(file).writerows([("step", "reward"), *rows])
    assert read_curves(Path("fractions.csv").read_text()) == [(STEPS, rewards) for rewards in REWARDS]


def format_epoch_log(*numbers):
    return "epoch,val_loss\n" + "".join(f"{epoch},{row}\n" for row, epoch in enumerate(numbers))


@pytest.mark.parametrize(
    ("numbers", "runs"),
    [
        ([0, 1, 2, 0, 1, 2, 3], [([0, 1, 2], [0, 1, 2]), ([0, 1, 2, 3], [3, 4, 5, 6])]),
        ([0, 1, 2, 3, 2, 3, 4], [([0, 1, 2, 3, 4], [0, 1, 4, 5, 6])]),
        ([0, 1, 2, 2, 3], [([0, 1, 2, 3], [0, 1, 3, 4])]),
        ([0, 0, 1, 1, 2], [([0, 1, 2, 3, 4], [0, 1, 2, 3, 4])]),
        ([0, 0, 1, 1, 0, 0], [([0, 1, 2, 3], [0, 1, 2, 3]), ([0, 1], [4, 5])]),
        ([3, 2, 1], [([1, 2, 3], [2, 1, 0])]),
    ],
    ids=["appended", "resumed", "last epoch repeated", "twice an epoch", "both", "newest on top"],
)
def test_decreasing_epoch_starts_run_or_resumes(numbers, runs):
    assert read_curves(format_epoch_log(*numbers)) == runs


@given(st.lists(st.tuples(st.integers(12, 20), st.none() | st.integers(1, 11)), min_size=1, max_size=3))
def test_appended_and_resumed_runs_are_separated(plans):
    """Each plan is a run's length and the epoch that it resumes from after a crash at epoch 11, if any."""
    lines, runs = ["epoch,val_loss"], []
    for number, (length, resumed_at) in enumerate(plans):
        runs.append((list(range(length)), [100 * number + epoch for epoch in range(length)]))
        rows = [f"{epoch},{value}" for epoch, value in zip(*runs[-1], strict=True)]
        if resumed_at:
            rows[resumed_at:resumed_at] = [f"{epoch},-1" for epoch in range(resumed_at, 12)]
        lines += rows
    assert read_curves("\n".join(lines) + "\n") == runs


def test_run_prefix_splits_columns_into_runs():
    text = "Step,a - val/loss,a - val/loss__MIN,b - val/loss,c - val/loss\n1,0.5,0,,\n2,0.25,0,0.75,\n"
    assert read_curves(text) == [([1, 2], [0.5, 0.25]), ([2], [0.75])]
    assert [run.name for run in read_runs("log", "val/loss")] == ["log: a", "log: b"]
