"""Plots a run's curve, the stops on it, or the trade-off between patiences over several runs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import require_extra
from .sweep import Summary

with require_extra("plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

FloatArray = NDArray[np.float64]
LOG_SCALE_RATIO = 20  # the ratio of the largest value to the smallest
OUTLIER_RATIO = 100  # the ratio of an outlier to the next smaller value


class Curve(NamedTuple):
    """A run's (step, value) pairs, with the monitor's state and options that the plot shows."""

    history: Sequence[tuple[int, float]]
    mode: str
    best: float | None
    best_step: int | None
    counter: int = 0
    reason: str | None = None
    baseline: float | None = None
    target: float | None = None
    warmup: int = 0  # the number of initial values that were ignored


def plot_curve(curve: Curve, ax: Axes | None, unit: str, metric: str = "value") -> Axes:
    """Draw `curve` on `ax`, or on a new figure, and return the axes. `unit` and `metric` label them."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    if any(later < earlier for (earlier, _), (later, _) in pairwise(curve.history)):
        curve, unit = _replace_steps_by_indices(curve), "evaluation"
    steps, values = np.array(curve.history, dtype=float).reshape(-1, 2).T
    ax.set_xlabel(unit, parse_math=False)
    ax.set_ylabel(f"{metric} ({'lower' if curve.mode == 'min' else 'higher'} is better)", parse_math=False)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if not len(steps):
        return ax

    is_finite = np.isfinite(values)
    # A value between two gaps has no line, so it needs a marker however long the curve is.
    is_isolated = is_finite & ~np.r_[False, is_finite[:-1]] & ~np.r_[is_finite[1:], False]
    has_marker = is_finite if len(steps) <= 100 else is_isolated
    ax.plot(
        steps, np.where(is_finite, values, np.nan), ".-", markevery=has_marker.tolist(), lw=1.2, label="value"
    )
    _draw_events(ax, curve, steps, unit)
    levels = _draw_levels(ax, curve)

    sign = 1 if curve.mode == "min" else -1
    is_outlier = _find_outliers(sign * values[is_finite])
    _set_y_scale(ax, np.r_[values[is_finite][~is_outlier], levels], sign)
    worse_edge = 0.5 + 0.48 * sign
    _draw_edge_markers(
        ax, steps[is_finite][is_outlier], worse_edge, "^" if sign > 0 else "v", "off the scale"
    )
    _draw_edge_markers(ax, steps[~is_finite], worse_edge, "x", "not finite")
    _draw_legend(ax, curve)
    return ax


def _replace_steps_by_indices(curve: Curve) -> Curve:
    """Label each value of `curve` with its index, for a run whose steps restarted at a resume."""
    best_pair = (curve.best_step, curve.best)
    best_index = next((index for index, pair in enumerate(curve.history) if pair == best_pair), None)
    return curve._replace(history=list(enumerate(value for _, value in curve.history)), best_step=best_index)


def _draw_events(ax: Axes, curve: Curve, steps: FloatArray, unit: str) -> None:
    """Draw the warm-up, the trailing non-improving evaluations, the best value and the stop."""
    if curve.warmup > 0:
        warmup_end = steps[: curve.warmup + 1][-2:].mean() if curve.warmup < len(steps) else steps[-1]
        ax.axvspan(steps[0], warmup_end, color="gray", alpha=0.15, lw=0, label="warm-up")
    if curve.counter:
        wait_start = steps[max(0, len(steps) - 1 - curve.counter)]
        label = f"{curve.counter} without improvement"
        ax.axvspan(wait_start, steps[-1], color="tab:orange", alpha=0.15, lw=0, label=label)
    if curve.best is not None and curve.best_step is not None:
        label = f"best: {curve.best:.4g} at {unit} {curve.best_step}"
        ax.plot(curve.best_step, curve.best, "*", color="tab:green", ms=14, zorder=3, label=label)
    if curve.reason is not None:
        label = f"stop at {unit} {steps[-1]:.0f}: {curve.reason}"
        ax.axvline(steps[-1], color="tab:red", ls="--", label=label)


def _draw_levels(ax: Axes, curve: Curve) -> list[float]:
    """Draw horizontal lines at `curve.baseline` and `curve.target`, where those are set and finite.

    Return their y-values and `curve.best`, which the y-axis must include.
    """
    heights = [] if curve.best is None else [curve.best]
    levels = [("baseline", curve.baseline, "tab:purple"), ("target", curve.target, "tab:green")]
    for name, level, color in levels:
        if level is not None and np.isfinite(level):
            ax.axhline(level, color=color, ls=":", label=f"{name}: {level:.4g}")
            heights.append(level)
    return heights


def _find_outliers(costs: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the `costs` (lower is better) that are too large to plot with the others.

    They lie above a gap that exceeds `OUTLIER_RATIO` and, on a log scale, is twice as wide as the range of
    the values below it. A smoothly decreasing curve has none, however steep it is.
    """
    magnitudes = np.sort(costs[costs > 0])
    with np.errstate(over="ignore"):
        ratios = magnitudes[1:] / magnitudes[:-1]
        is_gap = (ratios > OUTLIER_RATIO) & (ratios > (magnitudes[:-1] / magnitudes[:1]) ** 2)
    is_gap[: max(len(costs) // 3, 2) - 1] = False  # enough values must remain to form a curve
    if not is_gap.any() or (costs < 0).any():
        return np.zeros(len(costs), dtype=bool)
    return np.asarray(costs > magnitudes[is_gap.argmax()])


def _set_y_scale(ax: Axes, visible_values: FloatArray, sign: int) -> None:
    """Fit the y-axis to `visible_values`, on a log scale if their range is wide.

    `sign` is 1 if lower values are better, and -1 if higher values are.
    """
    if not len(visible_values):
        return
    magnitudes = np.abs(visible_values[visible_values != 0])
    if (
        (sign * visible_values >= 0).all()
        and len(magnitudes)
        and magnitudes.max() / LOG_SCALE_RATIO > magnitudes.min()
    ):
        if (visible_values > 0).all():
            ax.set_yscale("log")
        else:
            ax.set_yscale("symlog", linthresh=magnitudes.min())
    ax.dataLim.intervaly = (visible_values.min(), visible_values.max())
    ax.autoscale_view()
    ax.set_ylim(ax.get_ylim())  # so that nothing drawn later widens it


def _draw_edge_markers(ax: Axes, steps: FloatArray, height: float, marker: str, label: str) -> None:
    """Draw `marker` at each of `steps`, at `height` as a fraction of the axes."""
    if len(steps):
        heights = np.full(len(steps), height)
        ax.plot(steps, heights, marker, color="gray", ms=5, transform=ax.get_xaxis_transform(), label=label)


def _draw_legend(ax: Axes, curve: Curve) -> None:
    """Draw the legend, in a fixed corner for a long curve.

    By default, matplotlib tests every point of the curve to find an empty corner.
    """
    corner: Literal["upper right", "lower right"] = "upper right" if curve.mode == "min" else "lower right"
    ax.legend(loc=None if len(curve.history) <= 2000 else corner, fontsize="small")


def save_stop_plot(path: str, metric: str, unit: str, curve: Curve, stops: dict[int, int]) -> None:
    """Save a plot of `curve` with a vertical line for each of `stops`, which maps patience to step."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    ax = plot_curve(curve, figure.subplots(), unit.replace("$", ""))
    for index, (patience, step) in enumerate(stops.items()):
        ax.axvline(step, color=f"C{3 + index}", ls="--", lw=1, label=f"patience {patience} stops at {step}")
    ax.set_title(metric, parse_math=False)
    _draw_legend(ax, curve)
    figure.savefig(path, dpi=120)


def save_trade_off_plot(path: str, metric: str, run_count: int, summaries: Sequence[Summary]) -> None:
    """Save a plot to `path` of what each `patience` value gains and loses over `run_count` runs.

    It shows the fraction of evaluations skipped, the fraction of runs that stop before their best value, and
    the median and worst distance from that value.
    """
    patience, saved_fraction, missed_count, median, worst = np.array(sorted(summaries)).T
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(f"{metric}, {run_count} runs", parse_math=False)
    fraction_ax, distance_ax = figure.subplots(1, 2, sharex=True)
    fraction_ax.plot(patience, saved_fraction, "o-", label="evaluations saved")
    fraction_ax.plot(
        patience, missed_count / run_count, "s-", color="tab:red", label="runs that lose their best"
    )
    fraction_ax.set(ylim=(-0.04, 1.04), ylabel="share")
    fraction_ax.yaxis.set_major_formatter(PercentFormatter(1))
    distance_ax.plot(patience, worst, "^-", color="tab:red", label="worst run")
    distance_ax.plot(patience, median, "o-", color="tab:gray", label="median run")
    distance_ax.set_ylabel("distance from the run's best")
    for ax in (fraction_ax, distance_ax):
        ax.set_xlabel("patience")
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        if len(summaries) <= 12:
            ax.set_xticks(patience, [f"{tick:.0f}" for tick in patience])
        ax.legend(fontsize="small")
    figure.savefig(path, dpi=120)
