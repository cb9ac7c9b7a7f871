"""The base class of the callbacks for trainers that use torch."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, override

import torch.distributed as dist
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stopwatch_es import Saver
from stopwatch_es._descriptors import ReadOnlyAttribute
from stopwatch_es._pickling import PickleState
from stopwatch_es._rule import DEFAULT_OPTIONS
from stopwatch_es.adapt.arguments import get_arguments
from stopwatch_es.adapt.binding import Model
from stopwatch_es.adapt.callback import Callback
from stopwatch_es.adapt.fit import Fit
from stopwatch_es.adapt.fit_state import AutoMode
from stopwatch_es.adapt.messages import warn_if_scheduler_cannot_act
from stopwatch_es.adapt.weak_reference import WeakReference
from stopwatch_es.storage.checkpoint_file import StrPath

from .stateful import check_model
from .stopper import DEFAULT_TIMEOUT_SECONDS
from .stopper import EarlyStopping as TorchStopper

__all__ = ["DEFAULT_TIMEOUT_SECONDS", "TorchStopper", "TorchTrainerCallback"]


class TorchTrainerCallback(Callback):
    """The options and logic that these callbacks share. A subclass adds its trainer's hooks."""

    default_monitor: str
    trainer_knows_mode = False
    _trainer = WeakReference()
    _optimizers: Sequence[WeakReference] = ()
    _original_index: int | None = None  # in the user's list of callbacks, while moved to the front
    stopper: ReadOnlyAttribute[TorchStopper]
    trainable_only = ReadOnlyAttribute[bool | None]("stopper.trainable_only")
    distributed = ReadOnlyAttribute[bool]("stopper.distributed")
    group = ReadOnlyAttribute["dist.ProcessGroup | None"]("stopper.group")
    timeout = ReadOnlyAttribute[float]("stopper.timeout")

    def __init__(
        self,
        monitor: str | None = None,
        *,
        mode: AutoMode = "auto",
        patience: int | None = DEFAULT_OPTIONS.patience,
        min_delta: float = DEFAULT_OPTIONS.min_delta,
        relative: bool = DEFAULT_OPTIONS.relative,
        baseline: float | None = DEFAULT_OPTIONS.baseline,
        warmup: int = DEFAULT_OPTIONS.warmup,
        min_evals: int = DEFAULT_OPTIONS.min_evals,
        target: float | None = DEFAULT_OPTIONS.target,
        divergence: float | None = DEFAULT_OPTIONS.divergence,
        verbose: bool | int = 0,
        restore_best_weights: bool | None = None,
        strict: bool = True,
        judge_start: bool = False,
        path_to_save: StrPath | None = None,
        saver: Saver | None = None,
        trainable_only: bool | None = None,
        distributed: bool = True,
        group: dist.ProcessGroup | None = None,
        timeout: float | timedelta = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        options = get_arguments(locals())
        self._requested_monitor = monitor
        options["monitor"] = self.default_monitor if monitor is None else self.get_reported_name(monitor)
        self.fit = Fit(TorchStopper, framework_knows_mode=self.trainer_knows_mode, **options)

    @property  # type: ignore[explicit-override]  # mypy misses it on a property with a setter
    @override
    def monitor(self) -> str:
        """The name of the monitored metric. An assigned name counts as one given to the constructor."""
        return self.fit.monitor

    @monitor.setter
    def monitor(self, name: str) -> None:
        self.fit.monitor = self.get_reported_name(name)
        self._requested_monitor = name

    def get_reported_name(self, metric: str) -> str:
        """Return the name under which the trainer reports `metric`."""
        return metric

    def _join_callbacks(self, callbacks: Sequence[object]) -> None:
        """Disable the restore of all but one of this package's callbacks among the trainer's `callbacks`.

        An explicit `restore_best_weights=True` wins, or else the earliest in the user's original order.
        """
        own_callbacks = [callback for callback in callbacks if isinstance(callback, TorchTrainerCallback)]
        own_callbacks.sort(
            key=lambda callback: (
                callbacks.index(callback) if callback._original_index is None else callback._original_index
            )
        )
        self.fit.join([callback.fit for callback in own_callbacks[: own_callbacks.index(self)]])

    def _prepare_fit(self, process_count: int, optimizers: Iterable[object]) -> None:
        """Record the `optimizers`, and raise if the process group is missing or the model is unsupported."""
        self._optimizers = list(map(WeakReference, optimizers))
        self.stopper.require_process_group(process_count)
        if self.fit.keeps_weights:
            check_model(self.fit.model)

    def _set_validation_sizes(self, datasets: Iterable[Any]) -> bool:
        """Record the validation `datasets`' lengths, and return whether a change discarded the best value."""
        sizes = None
        with suppress(TypeError, NotImplementedError):  # a dataset has no length
            sizes = [len(dataset) for dataset in datasets] or None
        return self.fit.set_validation_sizes(self.stopper.communicator.broadcast_object(sizes))

    def _check_scheduler(self, scheduler: ReduceLROnPlateau, values_per_step: float = 1) -> None:
        """Warn if training would stop before `scheduler` has reduced the learning rate with any effect.

        `values_per_step` is the number of evaluations per `scheduler.step()`.
        """
        warn_if_scheduler_cannot_act(
            self.stopper, scheduler.patience, (scheduler.patience + 2) * values_per_step
        )

    def _move_to_front(self, owner: Any, front_index: int = 0) -> None:
        """Move this callback to `front_index` of `owner.callbacks`, to receive hooks before others."""
        index = owner.callbacks.index(self)
        if self._original_index is None or index > front_index:
            self._original_index = index
        self._move_to_index(owner, min(front_index, index))

    def _move_to_original_index(self, owner: Any) -> None:
        """Undo `_move_to_front`: move this callback back to its original index in `owner.callbacks`."""
        if self._original_index is not None:
            self._move_to_index(owner, self._original_index)
        self._original_index = None

    def _move_to_index(self, owner: Any, index: int) -> None:
        """Replace `owner.callbacks` by a new list in which this callback is at `index`."""
        other_callbacks = [callback for callback in owner.callbacks if callback is not self]
        # Assign a new list, since the trainer is iterating over the current one.
        owner.callbacks = [*other_callbacks[:index], self, *other_callbacks[index:]]

    def _set_optimizers_to_eval(self) -> None:
        """Call `eval()` on schedule-free optimizers, since a later call would move restored weights."""
        for optimizer in self._optimizers:
            if callable(set_to_eval := getattr(optimizer(), "eval", None)):
                set_to_eval()

    def _end_fit(self) -> None:
        """Call `Fit.end`, which restores the best weights, after `eval()` on schedule-free optimizers."""
        if self.fit.is_running and self.restore_best_weights and self.stopper.kept:
            self._set_optimizers_to_eval()
        self.fit.end()

    @override
    def restore(self, model: Model = None) -> None:
        if self.stopper.kept and (model is None or model is self.fit.model):
            self._set_optimizers_to_eval()
        super().restore(model)

    @override
    def _get_pickle_state(self) -> PickleState:
        return super()._get_pickle_state() | {"monitor": self._requested_monitor}

    @override
    def _set_pickle_state(self, state: PickleState) -> None:
        super()._set_pickle_state(state)
        self._requested_monitor = state["monitor"]
