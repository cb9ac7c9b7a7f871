"""Formats the output of `stopwatch-es replay`."""

from ..adapt.metrics import escape_control_characters
from .logs import Run
from .sweep import Sweep, summarize_sweeps


def build_json_report(metric: str, mode: str, runs: list[Run], sweeps: list[Sweep]) -> dict[str, object]:
    """Return the dict that `stopwatch-es replay --json` prints: each run's outcome for each `patience`."""

    def build_run_report(run: Run, sweep: Sweep) -> dict[str, object]:
        """Return the run's best value, and its stop step and best value under each `patience`."""
        best = {"evaluations": sweep.evaluation_count, "best": sweep.best, "best_step": sweep.best_step}
        results = [
            {
                "patience": outcome.patience,
                "stop_step": outcome.stop_step,
                "evaluations": outcome.evaluation_count,
                "best": outcome.best,
                "best_step": outcome.best_step,
            }
            for outcome in sweep.outcomes
        ]
        return {"metric": run.metric, "mode": mode, **best, "results": results}

    if len(runs) == 1:
        return build_run_report(runs[0], sweeps[0])
    run_reports = [
        {"name": run.name, **build_run_report(run, sweep)} for run, sweep in zip(runs, sweeps, strict=True)
    ]
    summary = [
        {"patience": row.patience, "saved": row.saved_fraction, "missed": row.missed_count}
        for row in summarize_sweeps(sweeps)
    ]
    return {"metric": metric, "mode": mode, "runs": run_reports, "summary": summary}


def format_single_run(mode: str, run: Run, sweep: Sweep) -> str:
    """Return a text report of where each `patience` value stops `run`, and with which best value.

    It ends with the smallest `patience` that reaches the best value of the full run.
    """
    unit = escape_control_characters(run.step_name or "index").lower()
    title = f"{escape_control_characters(run.metric)} ({mode}): {sweep.evaluation_count} evaluations"
    if sweep.best is None:
        return f"{title}, none of them finite"
    rows = [["patience", f"stops at {unit}", "saved", "best kept", f"at {unit}", "from log's best"]]
    for outcome in sweep.outcomes:
        stop = "never" if outcome.stop_step is None else str(outcome.stop_step)
        best_cells = ["-", "-", "-"]
        if outcome.best is not None:
            best_cells = [
                f"{outcome.best:.6g}",
                str(outcome.best_step),
                f"{sweep.get_distance_from_best(outcome):.3g}",
            ]
        rows.append([str(outcome.patience), stop, f"{sweep.get_saved_fraction(outcome):.0%}", *best_cells])

    advice = f"The smallest patience that reaches this log's best is {_format_min_patience([sweep])}.\n"
    advice += "That holds for this run only."
    if sweep.is_still_improving:
        advice = (
            "The last value is the best: this run was still improving, so its log cannot choose a patience."
        )
    advice = "\n".join([advice, *_format_short_log_notes([sweep])])
    return f"{title}, best {sweep.best:.6g} at {unit} {sweep.best_step}\n\n{_format_table(rows)}\n\n{advice}"


def format_multiple_runs(metric: str, mode: str, runs: list[Run], sweeps: list[Sweep]) -> str:
    """Return a text report of how many evaluations each `patience` value skips, over all `runs`.

    It also counts the runs that stop before their best value, and names the smallest `patience` with none.
    """
    rows = [["patience", "saved", "runs that lose their best", "median distance", "worst distance"]]
    for patience, saved_fraction, missed_count, median, worst in summarize_sweeps(sweeps):
        distances = [f"{median:.3g}", f"{worst:.3g}"]
        rows.append([str(patience), f"{saved_fraction:.0%}", f"{missed_count} of {len(runs)}", *distances])
    evaluation_count = sum(sweep.evaluation_count for sweep in sweeps)
    lines = [
        f"{escape_control_characters(metric)} ({mode}): {len(runs)} runs, {evaluation_count} evaluations\n",
        _format_table(rows),
        f"\nThe smallest patience that loses no run's best is {_format_min_patience(sweeps)}.",
        *_format_short_log_notes(sweeps),
    ]
    for run, sweep in zip(runs, sweeps, strict=True):
        name = escape_control_characters(run.name)
        if sweep.best is None:
            lines.append(f"{name} has no finite value.")
        elif sweep.is_still_improving:
            lines.append(f"{name} was still improving, so its log cannot choose a patience.")
    return "\n".join(lines)


def _format_short_log_notes(sweeps: list[Sweep]) -> list[str]:
    """Return notes that name each `patience` value that is at least some log's number of evaluations.

    Such a value cannot stop the run, so reaching the best value is no evidence for it.
    """
    patiences: dict[int, list[int]] = {}  # by the number of logs that are too short
    for outcome in sweeps[0].outcomes:
        log_count = sum(sweep.evaluation_count <= outcome.patience for sweep in sweeps)
        patiences.setdefault(log_count, []).append(outcome.patience)
    lines = []
    for log_count in sorted(patiences.keys() - {0}):
        verb = "are" if log_count > 1 else "is"
        logs = "this log is" if len(sweeps) == 1 else f"{log_count} of {len(sweeps)} logs {verb}"
        lines.append(f"For patience {' or '.join(map(str, patiences[log_count]))}, {logs} too short to tell.")
    return lines


def _format_min_patience(sweeps: list[Sweep]) -> str:
    """Return, as text, the smallest `patience` with which no run stops before its best value.

    If the smallest such value among those in `sweeps` differs, it follows in parentheses.
    """
    min_patience = max(sweep.min_patience for sweep in sweeps)
    min_listed = min(
        (row.patience for row in summarize_sweeps(sweeps) if not row.missed_count), default="none"
    )
    return (
        str(min_patience) if min_listed == min_patience else f"{min_patience} (of those above: {min_listed})"
    )


def _format_table(rows: list[list[str]]) -> str:
    """Join `rows` into right-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths, strict=True)) for row in rows)
