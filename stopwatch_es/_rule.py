"""The stopping rule: pure functions of the options, the state and one value, without I/O or argument checks.

The description is for mode "min"; "max" mirrors it.

1. `best` is the lowest value, the earliest on a tie. The counter has a reference of its own: a value is an
   improvement if it lies more than `min_delta` below that reference, or if there is none yet. An improvement
   becomes the reference and resets the counter; any other value increments it. So small improvements
   accumulate, and `min_delta` never hides a better model.
2. NaN and both infinities are never an improvement and never best.
3. The first `warmup` values are counted and otherwise ignored.
4. A stop is not final: the stop reason follows from the current state alone.
"""

from enum import StrEnum
from math import isfinite
from typing import Literal, NamedTuple

Mode = Literal["min", "max"]


class Reason(StrEnum):
    """Why a run should stop. If several reasons apply, the first one listed is reported."""

    DIVERGENCE = "divergence"
    TARGET = "target"
    PATIENCE = "patience"


class Options(NamedTuple):
    """The options of the rule, which `Monitor` documents."""

    mode: Mode = "min"
    patience: int | None = 10
    min_delta: float = 0.0
    relative: bool = False
    baseline: float | None = None
    warmup: int = 0
    min_evals: int = 0
    target: float | None = None
    divergence: float | None = None


DEFAULT_OPTIONS = Options()


class State(NamedTuple):
    """The state of the rule between two evaluations."""

    evaluation_count: int = 0  # including the warm-up
    last: float | None = None  # the latest value, or None if it was ignored
    reference: float | None = None  # the value of the latest improvement
    counter: int = 0
    best: float | None = None
    best_step: int | None = None
    is_best: bool = False


def compute_improvement(mode: Mode, value: float, reference: float) -> float:
    """Return by how much `value` is better than `reference`. The result is negative if it is worse."""
    return reference - value if mode == "min" else value - reference


def is_new_best(mode: Mode, value: float, best: float | None) -> bool:
    """Return whether `value` is finite and strictly better than `best`. Any finite value beats None."""
    return isfinite(value) and (best is None or compute_improvement(mode, value, best) > 0)


def _exceeds_min_delta(options: Options, value: float, reference: float) -> bool:
    """Return whether `value` is better than `reference` by more than `options.min_delta`.

    With `options.relative`, `min_delta` is a fraction of `abs(reference)`.
    """
    min_delta = options.min_delta * abs(reference) if options.relative else options.min_delta
    return compute_improvement(options.mode, value, reference) > min_delta


def advance_state(options: Options, state: State, value: float, step: int) -> State:
    """Return `state` with its best value and its counters updated for the metric `value` at `step`."""
    evaluation_count, _, reference, counter, best, best_step, _ = state
    if evaluation_count < options.warmup:
        return state._replace(evaluation_count=evaluation_count + 1, last=None, is_best=False)

    threshold = options.baseline if reference is None else reference
    if isfinite(value) and (threshold is None or _exceeds_min_delta(options, value, threshold)):
        reference = value
        counter = 0
    else:
        counter += 1

    is_best = is_new_best(options.mode, value, best)
    if is_best:
        best = value
        best_step = step
    return State(evaluation_count + 1, value, reference, counter, best, best_step, is_best)


def make_initial_state(options: Options, value: float, step: int) -> State:
    """Return the state of a run whose weights scored `value` before any training.

    A finite `value` becomes the best value, but does not count toward `patience`, `warmup` or `min_evals`.
    """
    state = advance_state(options._replace(warmup=0), State(), value, step)
    return state._replace(evaluation_count=0, counter=0)


def replace_best(state: State, value: float, step: int) -> State:
    """Return a copy of `state` with `best=value` and `best_step=step`, and all other fields unchanged."""
    return state._replace(best=value, best_step=step)


def reset_counter(state: State) -> State:
    """Return `state` with the patience counter at 0 and no last or reference value. `best` is unchanged."""
    return state._replace(last=None, reference=None, counter=0, is_best=False)


def get_stop_reason(options: Options, state: State) -> Reason | None:
    """Return why the run should stop in `state`, or None if it should continue."""
    mode, patience, _, _, _, _, min_evals, target, divergence = options
    evaluation_count, last, _, counter, best, _, _ = state
    if last is None or not evaluation_count:
        return None
    if divergence is not None:
        is_past_threshold = isfinite(divergence) and compute_improvement(mode, last, divergence) < 0
        if is_past_threshold or not isfinite(last):
            return Reason.DIVERGENCE
    if target is not None and best is not None and compute_improvement(mode, best, target) >= 0:
        return Reason.TARGET
    if patience is not None and counter >= (patience or 1) and evaluation_count >= min_evals:
        return Reason.PATIENCE
    return None
