"""Distinguishes newly logged metrics from the stale ones that `trainer.callback_metrics` keeps."""

from torch import Tensor

from . import private_api
from .packages import Trainer


class MetricTracker:
    """Tracks which metrics one fit has logged for the current weights, and when it last validated.

    Lightning keeps reporting a metric's old value. That is the same object until the metric is logged again,
    so values are compared by identity.
    """

    def __init__(self) -> None:
        self.is_validation_metric = False  # whether a validation has logged the monitored metric
        self.value_before_epoch: Tensor | None = None
        self.value_before_validation: Tensor | None = None
        self.initial_batch_count: int | None = None
        self.last_validation_batch_count: int | None = None
        self._stale_metrics: dict[str, Tensor] = {}  # logged for other weights than the next evaluation's

    def begin_epoch(self, trainer: Trainer, monitor: str) -> None:
        """Mark every metric that has been logged so far as stale."""
        self.value_before_epoch = trainer.callback_metrics.get(monitor)
        self._stale_metrics = dict(trainer.callback_metrics)

    def begin_batch(self, trainer: Trainer) -> None:
        """Mark every metric as stale if this training batch is the first one after a validation."""
        if self.has_validated_current_weights(trainer):
            self._stale_metrics = dict(trainer.callback_metrics)

    def begin_validation(self, trainer: Trainer, monitor: str) -> None:
        """Record the value of `monitor` that precedes this validation."""
        self.value_before_validation = trainer.callback_metrics.get(monitor)

    def end_validation(self, trainer: Trainer) -> None:
        """Record that the current weights have been validated."""
        self.last_validation_batch_count = private_api.get_batch_count(trainer)

    def has_validated_current_weights(self, trainer: Trainer) -> bool:
        """Return whether a validation has ended since the last training batch."""
        return self.last_validation_batch_count == private_api.get_batch_count(trainer)

    def has_trained(self, trainer: Trainer) -> bool:
        """Return whether this fit has trained on a batch."""
        return self.initial_batch_count != private_api.get_batch_count(trainer)

    def get_validation_value(self, trainer: Trainer, monitor: str) -> Tensor | None:
        """Return the value of `monitor` if it was logged since the last validation began, else None."""
        value = trainer.callback_metrics.get(monitor)
        return None if value is self.value_before_validation else value

    def get_epoch_value(self, trainer: Trainer, monitor: str) -> Tensor | None:
        """Return the value of `monitor` if it was logged since this epoch began, else None."""
        value = trainer.callback_metrics.get(monitor)
        return None if value is self.value_before_epoch else value

    def get_new_metrics(self, trainer: Trainer) -> dict[str, Tensor]:
        """Return the entries of `trainer.callback_metrics` that are not stale."""
        metrics = trainer.callback_metrics.items()
        return {name: value for name, value in metrics if value is not self._stale_metrics.get(name)}
