"""The evaluations that were due when a checkpoint was written, and that a resume would otherwise skip."""

from dataclasses import dataclass
from typing import Self

from stopwatch_es._state_dict import StateDict, StoredState
from stopwatch_es.adapt import Fit
from stopwatch_es.adapt.fit_state import get_scalar_metrics

from . import private_api
from .metric_tracker import MetricTracker
from .packages import Trainer

VALIDATION_EPOCH_KEY = "owed_epoch"
EPOCH_METRICS_KEY = "owed_value"


@dataclass
class PendingEvaluations:
    """What a resumed fit must observe before its first batch.

    On a resume, Lightning skips the validation that was due, and does not restore the logged metrics.

    Attributes:
        validation_epoch: The epoch of the validation that the checkpoint immediately preceded, or None.
        epoch_metrics: The epoch that the checkpoint ended and its metrics, or None if they were observed.
    """

    validation_epoch: int | None = None
    epoch_metrics: tuple[int, dict[str, float | str]] | None = None

    @classmethod
    def find(cls, trainer: Trainer, fit: Fit, tracker: MetricTracker) -> Self:
        """Return the validation and epoch metrics that a resume from a checkpoint saved now would skip."""
        pending = cls()
        is_validated = tracker.has_validated_current_weights(trainer)
        if trainer.state.fn == "fit" and not is_validated and private_api.is_validation_due(trainer):
            pending.validation_epoch = trainer.current_epoch
        is_observed = fit.state.last_evaluation_id == private_api.get_batch_count(trainer)
        needs_epoch_value = fit.is_running and not (tracker.is_validation_metric or is_observed)
        if needs_epoch_value and private_api.is_epoch_ending(trainer):
            logged = tracker.get_new_metrics(trainer) | private_api.compute_epoch_metrics(trainer)
            if fit.monitor in (metrics := get_scalar_metrics(logged)):
                pending.epoch_metrics = (trainer.current_epoch, metrics)
        return pending

    @classmethod
    def from_state_dict(cls, state: StoredState) -> Self:
        """Read the pending evaluations from the callback's stored state, which may have none."""
        return cls(state.get(VALIDATION_EPOCH_KEY), state.get(EPOCH_METRICS_KEY))

    def state_dict(self) -> StateDict:
        """Return `validation_epoch` and `epoch_metrics` as entries for the callback's state dict."""
        return {VALIDATION_EPOCH_KEY: self.validation_epoch, EPOCH_METRICS_KEY: self.epoch_metrics}

    def get_evaluation_epoch(self, trainer: Trainer) -> int:
        """Return the epoch of the running evaluation. A pending validation keeps its original epoch."""
        return trainer.current_epoch if self.validation_epoch is None else self.validation_epoch

    def run(self, trainer: Trainer, fit: Fit) -> None:
        """Run the validation that the resume skipped, pass the stored epoch metrics to `fit`, clear both."""
        if self.validation_epoch is not None and trainer.enable_validation and not fit.should_stop:
            private_api.run_validation(trainer)
        if self.epoch_metrics is not None:
            epoch, stored_metrics = self.epoch_metrics
            metrics = {name: float(value) for name, value in stored_metrics.items()}
            fit.observe(metrics, trainer.global_step, epoch, private_api.get_batch_count(trainer))
        self.validation_epoch = None
        self.epoch_metrics = None
