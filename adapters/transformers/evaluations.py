"""Tracks the evaluations that the Trainer schedules, since a manual `evaluate()` calls the same hooks."""

from transformers import TrainerControl, TrainerState

from stopwatch_es.adapt import Fit
from stopwatch_es.adapt.fit_state import Metrics


class EvaluationTracker:
    """Tracks a scheduled evaluation until it reports the metric, and opens and closes its snapshot.

    Attributes:
        metrics: What the evaluation has reported so far. A dict of datasets reports once per dataset.
    """

    def __init__(self, fit: Fit, pending_step: int | None = None) -> None:
        self._fit = fit
        self._scheduled_step = pending_step  # of the last scheduled evaluation
        self._pending_step = pending_step  # the same, until that evaluation is observed
        self.metrics: Metrics = {}

    def is_pending(self, step: int) -> bool:
        """Return whether an evaluation is scheduled at `step` and has not been observed yet."""
        return step == self._pending_step

    def open_if_scheduled(self, state: TrainerState, control: TrainerControl) -> None:
        """If `control` requests a new evaluation, mark it as pending and prepare its weights snapshot.

        A manual `evaluate()` and `eval_on_start` are not requested through `control`, and so are ignored.
        """
        fit = self._fit
        is_new = state.global_step not in (self._scheduled_step, fit.state.last_evaluation_id)
        if control.should_evaluate and is_new and fit.is_running and not fit.should_stop:
            self.close_evaluation()
            self._scheduled_step = self._pending_step = state.global_step
            fit.before_validation()

    def add_metrics(self, metrics: Metrics) -> None:
        """Merge one dataset's `metrics` into those of the pending evaluation."""
        self.metrics = {**self.metrics, **metrics}

    def clear_pending(self) -> None:
        """Stop waiting for the pending evaluation's metric."""
        self._pending_step = None

    def close_evaluation(self) -> None:
        """Discard the last evaluation's metrics and its snapshot of the weights.

        Raise `ValueError` if the option `strict` is set and no evaluation has reported the monitored metric.
        """
        if self._pending_step is not None and self.metrics:
            self._fit.require_metric(self.metrics)
        self.clear_pending()
        self.metrics = {}
        self._fit.snapshot.close()
