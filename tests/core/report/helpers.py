"""Helpers that write a log and read it back."""

from pathlib import Path

from stopwatch_es.report.logs import read_runs


def read_curves(text, metric=None, notify=lambda _: None):
    """Write `text` to the file "log", and return the (steps, values) of each run in it."""
    Path("log").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [(list(run.steps), list(run.values)) for run in read_runs("log", metric, notify)]


def read_curve(text, metric=None):
    """Return the (steps, values) of the only run in the log `text`."""
    (run,) = read_curves(text, metric)
    return run
