"""The `stopwatch-es` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from .. import __version__
from .._checks import check_integer
from .._rule import Mode
from ..adapt.metrics import escape_control_characters, infer_mode
from ..storage.checkpoint_file import describe
from . import output
from .logs import Run, read_runs
from .logs.columns import normalize_name, strip_run_prefix
from .sweep import Sweep, summarize_sweeps

EXPECTED_ERRORS = (OSError, ValueError, ImportError)  # reported in one line, without a traceback


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stopwatch-es", description="Early stopping tools.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, dest="command")

    description = "Show where each patience would have stopped logged runs, and with which best value."
    add_argument = commands.add_parser("replay", help=description, description=description).add_argument
    add_argument(
        "logs",
        metavar="LOG",
        nargs="+",
        help="CSV, TSV, JSON, TensorBoard's files or directory, or - for stdin",
    )
    add_argument(
        "--metric", help="the column to monitor (default: the one validation loss, or the only metric)"
    )
    add_argument(
        "--mode", choices=["auto", "min", "max"], default="auto", help="default: from the metric's name"
    )
    add_argument(
        "--patience",
        type=int,
        nargs="+",
        default=[3, 5, 10, 20, 50],
        metavar="N",
        help="default: %(default)s",
    )
    add_argument(
        "--min-delta",
        type=float,
        default=0.0,
        metavar="D",
        help="the margin that an improvement must exceed (default: 0)",
    )
    add_argument("--plot", metavar="FILE", help="also plot the result, as .png, .svg or .pdf")
    add_argument("--json", action="store_true", help="print JSON instead of a table")

    description = "Verify files that stopwatch_es wrote, and show which evaluation each one stores."
    commands.add_parser("info", help=description, description=description).add_argument(
        "files", metavar="FILE", nargs="+"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `stopwatch-es` command with `argv`, by default `sys.argv[1:]`, and return its exit status."""
    args = _build_parser().parse_args(argv)
    if args.command == "info":
        return max([_run_info_command(path) for path in args.files])
    try:
        print(_run_replay_command(args))
    except EXPECTED_ERRORS as error:
        _print_error(error)
        return 1
    return 0


def _print_error(message: object) -> None:
    print("stopwatch-es:", escape_control_characters(str(message)), file=sys.stderr)


def _run_info_command(path: str) -> int:
    """Verify the checkpoint at `path`, and print its metric value and step. Return 0, or 1 on an error."""
    try:
        record = describe(path)
    except EXPECTED_ERRORS as error:
        _print_error(error)
        return 1
    name = escape_control_characters(path)
    print(f"{name}: intact, value {record.value!r} ({record.mode}) at step {record.step}")
    return 0


def _run_replay_command(args: argparse.Namespace) -> str:
    """Simulate early stopping on `args.logs` with each `args.patience`, and return the report to print.

    With `args.plot`, also save a plot to that path.
    """
    patiences = [check_integer("patience", patience, 0) for patience in dict.fromkeys(args.patience)]
    runs = [run for path in args.logs for run in _read_log(path, args.metric)]
    metric = strip_run_prefix(runs[0].metric)
    for run in runs:
        if normalize_name(strip_run_prefix(run.metric)) != normalize_name(metric):
            raise ValueError(
                f"{runs[0].name} has {metric!r} and {run.name} has {run.metric!r}; replay them "
                "separately, or pass a --metric that both have"
            )
    mode: Mode = infer_mode(metric) if args.mode == "auto" else args.mode
    sweeps = [Sweep(run.values, run.steps, patiences, mode, args.min_delta) for run in runs]
    if args.plot:
        _save_plot(args.plot, escape_control_characters(metric), mode, runs, sweeps)
    if args.json:
        return json.dumps(output.build_json_report(metric, mode, runs, sweeps))
    if len(runs) == 1:
        return output.format_single_run(mode, runs[0], sweeps[0])
    return output.format_multiple_runs(metric, mode, runs, sweeps)


def _read_log(path: str, metric: str | None) -> list[Run]:
    """Read the runs in the log at `path`, and report skipped rows on standard error."""
    notes: list[str] = []
    try:
        runs = read_runs(path, metric, notes.append)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for note in dict.fromkeys(notes):  # a file can be read more than once
        _print_error(f"{path}: {note}")
    return runs


def _save_plot(path: str, metric: str, mode: Mode, runs: list[Run], sweeps: list[Sweep]) -> None:
    """Save a plot to `path` that compares the `patience` values in `sweeps`.

    For one run, it shows the metric's curve and where each value stops it. For several runs, it shows the
    evaluations that each value skips and the best values that it misses.
    """
    from . import plot  # it needs the `plot` extra

    if len(runs) > 1:
        plot.save_trade_off_plot(path, metric, len(runs), summarize_sweeps(sweeps))
        return
    run = runs[0]
    sweep = sweeps[0]
    curve = plot.Curve(list(zip(run.steps, run.values, strict=True)), mode, sweep.best, sweep.best_step)
    stops = {
        outcome.patience: outcome.stop_step for outcome in sweep.outcomes if outcome.stop_step is not None
    }
    plot.save_stop_plot(path, metric, escape_control_characters(run.step_name or "index"), curve, stops)
