"""Computes the outcome of each patience for one run, and summarizes the outcomes of several runs."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from .._rule import Mode
from .replay import replay


class Outcome(NamedTuple):
    """The result of replaying one run with one patience. `stop_step` is None if it never stops."""

    patience: int
    stop_step: int | None
    evaluation_count: int
    best: float | None
    best_step: int | None


class Sweep:
    """The outcomes of replaying one run with each of `patiences`."""

    def __init__(
        self,
        values: Sequence[float],
        steps: Sequence[int],
        patiences: Iterable[int],
        mode: Mode,
        min_delta: float,
    ) -> None:
        self.evaluation_count = len(values)
        full_run = replay([], mode=mode, min_delta=min_delta, patience=None)
        self.min_patience = 1  # the smallest patience that reaches the run's best
        max_counter = 0  # the values are fed one by one, to read the counter after each
        for value, step in zip(values, steps, strict=True):
            full_run.should_stop(value, step=step)
            if full_run.is_best:
                self.min_patience = max_counter + 1
            max_counter = max(max_counter, full_run.counter)
        self.best = full_run.best
        self.best_step = full_run.best_step
        self.is_still_improving = full_run.is_best

        self.outcomes: list[Outcome] = []
        for patience in patiences:
            monitor = full_run
            if patience <= max_counter:  # a larger patience never stops
                monitor = replay(values, steps=steps, mode=mode, min_delta=min_delta, patience=patience)
            observed_count = len(monitor.history)
            stop_step = steps[observed_count - 1] if monitor.stopped else None
            self.outcomes.append(
                Outcome(patience, stop_step, observed_count, monitor.best, monitor.best_step)
            )

    def get_saved_fraction(self, outcome: Outcome) -> float:
        """Return the fraction of the run's evaluations that come after the stop of `outcome`."""
        return 1 - outcome.evaluation_count / self.evaluation_count

    def get_distance_from_best(self, outcome: Outcome) -> float:
        """Return the absolute difference between the best value of `outcome` and that of the full run."""
        if self.best is None:
            return 0.0
        return math.inf if outcome.best is None else abs(outcome.best - self.best)


class Summary(NamedTuple):
    """The outcomes of one patience, aggregated over several runs."""

    patience: int
    saved_fraction: float  # the mean over the runs
    missed_count: int  # the number of runs that stop before their best value
    median_distance: float  # from the best value, over all runs
    worst_distance: float


def summarize_sweeps(sweeps: list[Sweep]) -> list[Summary]:
    """Aggregate the runs' outcomes into one `Summary` for each `patience` value.

    Each of `sweeps` is one run, and all must have been replayed with the same values in the same order.
    """
    summaries = []
    for outcomes in zip(*(sweep.outcomes for sweep in sweeps), strict=True):
        distances = list(map(Sweep.get_distance_from_best, sweeps, outcomes, strict=True))
        saved_fraction = fmean(map(Sweep.get_saved_fraction, sweeps, outcomes, strict=True))
        missed_count = sum(distance > 0 for distance in distances)
        summaries.append(
            Summary(outcomes[0].patience, saved_fraction, missed_count, median(distances), max(distances))
        )
    return summaries
