"""The arguments and attributes of Lightning's `EarlyStopping`, and their checks against a Trainer."""

import math
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any, override

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stopwatch_es import Saver
from stopwatch_es._checks import check_bool
from stopwatch_es._descriptors import ReadOnlyAttribute
from stopwatch_es._pickling import PickleState, is_pickling_for_child_process
from stopwatch_es._rule import DEFAULT_OPTIONS
from stopwatch_es.adapt.arguments import get_arguments
from stopwatch_es.adapt.fit_state import AutoMode
from stopwatch_es.adapt.metrics import is_training_metric
from stopwatch_es.savers.disk import find_metadata
from stopwatch_es.storage.checkpoint_file import StrPath
from stopwatch_es.storage.location import resolve_location

from ..torch import trainer_callback
from . import private_api
from .best_checkpoint import BestCheckpoint
from .metric_tracker import MetricTracker
from .packages import Trainer, get_stopping_reason
from .pending_evaluations import PendingEvaluations
from .processes import ResultChannel, copy_without_weights


class LightningOptions(trainer_callback.TorchTrainerCallback):
    """The constructor, attributes and pickle state of the callback. Its subclass has the hooks.

    Args:
        monitor: The name of the logged metric to monitor; by default "val_loss".
        check_finite: Whether to stop on a value that is not finite. Any `divergence` does that too.
        stopping_threshold: Lightning's name for `target`.
        divergence_threshold: Lightning's name for `divergence`.
        check_on_train_epoch_end: Not needed. The fit raises if it would change which values are observed.
        log_rank_zero_only: Not needed, since only rank 0 prints.
    """

    default_monitor = "val_loss"

    _stage: str | None = None  # of the Trainer call that is running

    wait_count = ReadOnlyAttribute[int]("stopper.counter")
    stopping_threshold = ReadOnlyAttribute[float | None]("target")
    divergence_threshold = ReadOnlyAttribute[float | None]("_divergence_threshold")
    check_on_train_epoch_end = ReadOnlyAttribute[bool | None]("_check_on_train_epoch_end")
    log_rank_zero_only = ReadOnlyAttribute[bool]("_log_rank_zero_only")
    check_finite = ReadOnlyAttribute[bool]("_check_finite")

    def __init__(
        self,
        monitor: str | None = None,
        min_delta: float = DEFAULT_OPTIONS.min_delta,
        patience: int | None = DEFAULT_OPTIONS.patience,
        verbose: bool | int = False,
        mode: AutoMode = "auto",
        strict: bool = True,
        check_finite: bool = False,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
        *,
        relative: bool = DEFAULT_OPTIONS.relative,
        baseline: float | None = DEFAULT_OPTIONS.baseline,
        warmup: int = DEFAULT_OPTIONS.warmup,
        min_evals: int = DEFAULT_OPTIONS.min_evals,
        target: float | None = DEFAULT_OPTIONS.target,
        divergence: float | None = DEFAULT_OPTIONS.divergence,
        restore_best_weights: bool | None = None,
        judge_start: bool = False,
        path_to_save: StrPath | None = None,
        saver: Saver | None = None,
        trainable_only: bool | None = None,
        distributed: bool = True,
        group: Any = None,
        timeout: float | timedelta = trainer_callback.DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        options = get_arguments(locals())
        for name, alias in [("target", "stopping_threshold"), ("divergence", "divergence_threshold")]:
            if (threshold := options.pop(alias)) is not None:
                options[name] = threshold
        self._divergence_threshold = options["divergence"]
        if check_bool("check_finite", options.pop("check_finite")) and self._divergence_threshold is None:
            options["divergence"] = math.inf
        self._check_finite = options["divergence"] is not None
        self._check_on_train_epoch_end = options.pop("check_on_train_epoch_end")
        self._log_rank_zero_only = options.pop("log_rank_zero_only")
        path = resolve_location(path_to_save or "")
        if Path(path_to_save or "").suffix.lower() == ".ckpt" and find_metadata(path) is None:
            raise ValueError(
                f"path_to_save={str(path_to_save)!r} would hold only weights, so load_from_checkpoint "
                "could not open it. Use .pt or .safetensors; after the fit, "
                "trainer.checkpoint_callback.best_model_path has a checkpoint"
            )
        super().__init__(**options)
        self._tracker = MetricTracker()
        self._pending = PendingEvaluations()
        self._best_checkpoint = BestCheckpoint()
        self._result_channel = ResultChannel(self.fit)

    @override
    def _get_pickle_state(self) -> PickleState:
        state = super()._get_pickle_state() | {
            "divergence_threshold": self._divergence_threshold,
            "check_on_train_epoch_end": self._check_on_train_epoch_end,
            "log_rank_zero_only": self._log_rank_zero_only,
            "best_checkpoint": self._best_checkpoint.state_dict(),
            **self._pending.state_dict(),
        }
        if is_pickling_for_child_process():
            state["result_key"] = self._result_channel.key
            if self._stage is not None:  # a child of a Trainer call, such as a DataLoader worker
                state["fit"] = copy_without_weights(self.fit)
        return state

    @override
    def _set_pickle_state(self, state: PickleState) -> None:
        super()._set_pickle_state(state)
        self._divergence_threshold = state["divergence_threshold"]
        self._check_finite = self.divergence is not None
        self._check_on_train_epoch_end = state["check_on_train_epoch_end"]
        self._log_rank_zero_only = state["log_rank_zero_only"]
        self._tracker = MetricTracker()
        self._pending = PendingEvaluations.from_state_dict(state)
        self._best_checkpoint = BestCheckpoint()
        self._best_checkpoint.load_state_dict(state.get("best_checkpoint", {}))
        self._result_channel = ResultChannel(self.fit, state.get("result_key"))

    @property
    def best_score(self) -> torch.Tensor:
        """`best` as a tensor. Until there is one, it is inf for mode="min" and -inf for mode="max"."""
        initial = math.inf if self.mode == "min" else -math.inf
        return torch.tensor(initial if self.best is None else self.best, dtype=torch.float64)

    @property
    def stopping_reason(self) -> Enum:
        """Why the fit stopped, as a member of Lightning's `EarlyStoppingReason`."""
        return get_stopping_reason(self.stopper)

    @property
    def stopping_reason_message(self) -> str | None:
        """A description of the stop, or None if the fit has not stopped early."""
        return str(self.stopper) if self.stopper.stopped else None

    def _check_evaluation_schedule(self, trainer: Trainer, is_epoch_end: bool = False) -> None:
        """Raise if Lightning's callback would observe other values under this `check_on_train_epoch_end`."""
        is_from_validation = self._tracker.is_validation_metric
        if self.check_on_train_epoch_end:
            has_mismatch = is_from_validation and private_api.get_validations_per_epoch(trainer) != 1
        elif self.check_on_train_epoch_end is None or is_from_validation:
            has_mismatch = False
        else:  # only a step's value is the same at both hooks, if the epoch's only validation is at its end
            value = trainer.callback_metrics.get(self.monitor)
            validates_once = private_api.get_validations_per_epoch(trainer) == 1
            validates_at_epoch_end = validates_once and private_api.is_epoch_ending(trainer)
            is_epoch_mean = self.monitor in private_api.compute_epoch_metrics(trainer)
            is_logged_late = is_epoch_end and value != self._tracker.value_before_validation
            has_mismatch = (
                is_epoch_mean or is_logged_late or (value is not None and not validates_at_epoch_end)
            )
        if has_mismatch:
            schedule = "after each validation" if is_from_validation else "at the end of each epoch"
            raise ValueError(
                f"monitor={self.monitor!r} is observed {schedule}, where it is logged, and "
                f"check_on_train_epoch_end={self.check_on_train_epoch_end} would count other values. "
                "Remove check_on_train_epoch_end"
            )

    def _check_schedulers(self, trainer: Trainer) -> None:
        """Warn if the fit would stop before a `ReduceLROnPlateau` on the same metric lowers the rate."""
        evaluations_per_epoch = (
            1 if is_training_metric(self.monitor) else private_api.get_validations_per_epoch(trainer) or 1
        )
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ReduceLROnPlateau) and config.monitor == self.monitor:
                steps_per_epoch = trainer.num_training_batches if config.interval == "step" else 1
                epochs_until_reduction = (config.scheduler.patience + 2) * config.frequency / steps_per_epoch
                if epochs_until_reduction >= (trainer.min_epochs or 0):
                    evaluations_per_step = config.frequency * evaluations_per_epoch / steps_per_epoch
                    self._check_scheduler(config.scheduler, evaluations_per_step)
