"""Measures how much longer each public operation takes on ten times its input. About 10 is linear."""

import contextlib
import io
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from stopwatch_es import FileSaver, Monitor, TopKSaver, describe, replay
from stopwatch_es.adapt import Fit
from stopwatch_es.adapters.single_layer import SingleLayer
from stopwatch_es.adapters.torch import EarlyStopping, restore
from stopwatch_es.report.cli import main

from .timing import make_improving_metric, time_interleaved


def format_table(header, rows):
    return "\n".join(",".join(map(str, row)) for row in [header, *rows]) + "\n"


def make_names(pattern, count):
    return [pattern.format(number) for number in range(count)]


LOGS = {
    "rows of a table": lambda n: format_table(["epoch", "val_loss"], [[row, 1] for row in range(10 * n)]),
    "columns": lambda n: format_table(["val_loss", *make_names("c{}", n)], [[1] * (n + 1)] * 5),
    "metrics and columns of steps": lambda n: format_table(
        make_names("c{}", n) + make_names("t{}_step", n), [[1] * 2 * n] * 5
    ),
    "runs and columns of steps": lambda n: format_table(
        make_names("r{} - val_loss", n) + make_names("t{}_step", n), [[1] * 2 * n] * 5
    ),
    "short rows under a wide header": lambda n: format_table(
        ["val_loss", *make_names("c{}", n)], [[1, 1]] * n
    ),
    "appended runs": lambda n: format_table(["epoch", "val_loss"], [[row % 3, 1] for row in range(n)]),
    "JSON lines with new names": lambda n: "\n".join(
        json.dumps({"val_loss": 1, name: 1}) for name in make_names("c{}", n)
    ),
    "lists of unequal lengths": lambda n: json.dumps(
        {"val_loss": [1] * n} | dict.fromkeys(make_names("c{}", n), (1,))
    ),
    "nested numbers": lambda n: json.dumps([{"val": {"loss": 1}, "ap": [1] * n}] * 5),
    "several validation losses": lambda n: format_table(make_names("val_c{}_loss", n), [[1] * n] * 5),
}


def make_replay_command(shape, size):
    def run():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            main(["replay", path])

    Path(path := f"{size}.log").write_text(LOGS[shape](size))
    return run


def make_operations(size):
    """Return the operations to time by name, each on `size` arrays, layers, values or rows."""
    directory, next_value = Path(tempfile.mkdtemp(dir=".")), make_improving_metric()
    arrays = {name: np.ones(4) for name in make_names("w{}", size)}
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(size)))
    tuned = torch.nn.Sequential(*(torch.nn.Linear(2, 2).requires_grad_(not n) for n in range(size)))
    memory, file = Monitor(), Monitor(saver=FileSaver(directory / "best.npz"))
    top = Monitor(saver=TopKSaver(directory, 2))
    stopper = EarlyStopping(None, directory / "best.pt")
    trainable_stopper = EarlyStopping(None, directory / "tuned.pt", trainable_only=True)
    (fit := Fit(EarlyStopping, "val_loss", patience=None)).begin(model)
    rows = np.random.default_rng(0).normal(size=(size, 4))

    def run_validation():
        fit.before_validation(), fit.during_validation()
        fit.observe({"val_loss": next_value()}, fit.stopper.evaluation_count)

    return {
        "a best in memory": lambda: memory.should_stop(next_value(), arrays),
        "a best in a file": lambda: file.should_stop(next_value(), arrays),
        "a best in the top k": lambda: top.should_stop(next_value(), arrays),
        "load": file.load,
        "state_dict and load_state_dict": lambda: memory.load_state_dict(memory.state_dict()),
        "average": top.saver.average,
        "describe": lambda: describe(directory / "best.npz"),
        "torch: a best": lambda: stopper.should_stop(next_value(), model),
        "torch: no improvement": lambda: stopper.should_stop(1, model),
        "torch: restore": lambda: stopper.restore(model),
        "trainable_only: a best": lambda: trainable_stopper.should_stop(next_value(), tuned),
        "trainable_only: no improvement": lambda: trainable_stopper.should_stop(1, tuned),
        "trainable_only: restore": lambda: restore(tuned, directory / "tuned.pt"),
        "a callback's validation": run_validation,
        "replay()": partial(replay, range(10 * size), patience=None),
        "SingleLayer.fit": lambda: SingleLayer().fit(rows, rows[:, 0] > 0, 3),
    }


def benchmark_growth(size=300):
    def print_ratio(name, small, large):
        times = time_interleaved({"small": small, "large": large}, rounds=3)
        print(
            f"  {name:44}{times['large'] * 1e3:9.1f} ms {times['large'] / times['small']:5.1f} x", flush=True
        )

    print(f"\nAt a size of {10 * size}, and against {size}")
    small, large = make_operations(size), make_operations(10 * size)
    for name in small:
        print_ratio(name, small[name], large[name])
    for shape in LOGS:
        print_ratio(
            f"the command: {shape}", make_replay_command(shape, size), make_replay_command(shape, 10 * size)
        )
