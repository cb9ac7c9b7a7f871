"""Decides which callback restores the best weights, when several components could set the final ones."""

import itertools
from collections.abc import Iterable
from typing import ClassVar
from weakref import WeakValueDictionary

from .binding import Model
from .weak_reference import WeakReference


class RestorePolicy:
    """Tracks whether one callback restores. An explicit True wins a conflict, or else the earlier callback.

    Args:
        monitor: The callback's metric, for error messages.
        requested: The user's `restore_best_weights`.
        judge_start: Whether the callback promises to protect the initial weights.
    """

    _restorer_by_model_id: ClassVar[WeakValueDictionary[int, RestorePolicy]] = WeakValueDictionary()
    _activation_counter: ClassVar = itertools.count()

    def __init__(self, monitor: str, requested: bool | None, judge_start: bool) -> None:
        self.monitor = monitor
        self.requested = requested
        self.has_conflict = False
        self._judge_start = judge_start
        self._has_joined = False
        self._active_model = WeakReference()
        self._activation_index = 0

    @property
    def is_enabled(self) -> bool:
        """Whether the callback restores the best weights at the end of the fit."""
        return not self.has_conflict if self.requested is None else self.requested

    def join_callbacks(self, earlier_policies: Iterable[RestorePolicy]) -> None:
        """Before a fit, leave only one of this policy and `earlier_policies` enabled to restore weights.

        `earlier_policies` belong to the early stopping callbacks that precede this one in the fit's list. An
        explicit `restore_best_weights=True` wins, or else the earlier callback. Two explicit ones raise.
        """
        self.has_conflict = False
        self._has_joined = True
        for earlier in earlier_policies:
            self._choose_restorer(earlier, self)

    def activate(self, model: Model) -> None:
        """Mark this policy as active for `model` and, if it is enabled, as the one that restores `model`.

        Call it at the start of a fit. A conflict from an earlier fit is cleared.
        """
        self.has_conflict &= self._has_joined
        self._has_joined = False
        self._active_model = WeakReference(model)
        self._activation_index = next(self._activation_counter)
        if self.is_enabled:
            self._restorer_by_model_id[id(model)] = self

    def deactivate(self) -> None:
        """Drop the reference to the model at the end of a fit, so that later fits see no conflict."""
        self._active_model = WeakReference()

    def resolve_active_conflict(self) -> None:
        """If another active policy also restores this model's weights, disable one of the two, or raise.

        This replaces `join_callbacks` in a training loop that has no list of callbacks.
        """
        model = self._active_model()
        other = self._restorer_by_model_id.get(id(model), self)
        if other is not self and other._active_model() is model and self.is_enabled:
            earlier, later = sorted([self, other], key=lambda policy: policy._activation_index)
            self._restorer_by_model_id[id(model)] = self._choose_restorer(earlier, later)

    def resolve_conflict(self, component: str, is_certain: bool = True, judges_start: bool = False) -> None:
        """Stop restoring the best weights by default, because `component` sets the model's final weights.

        If the user explicitly requested the restore, raise instead.

        Args:
            component: The name of the conflicting component, for the error message.
            is_certain: False if the component sets the final weights only in some fits.
            judges_start: Whether the component protects the initial weights too.

        Raises:
            ValueError: If the user requested the restore, `is_certain` is False, or `judge_start` would
                have no effect.
        """
        if self.requested is None and is_certain:
            if self._judge_start and not judges_start:
                raise ValueError(
                    f"judge_start=True cannot protect the initial weights, because {component} sets the "
                    f"final weights. Let early stopping on {self.monitor!r} restore, or remove judge_start"
                )
            self.has_conflict = True
        elif self.is_enabled:
            raise ValueError(
                f"{component} sets the final weights, and so does early stopping on {self.monitor!r}. "
                "Pass restore_best_weights=False to the early stopping that should not restore"
            )

    @staticmethod
    def _choose_restorer(earlier: RestorePolicy, later: RestorePolicy) -> RestorePolicy:
        """Return which of two policies restores the best weights, and disable the other one.

        If both are enabled, an explicit `restore_best_weights=True` wins, or else `earlier`. Two explicit
        ones raise `ValueError`.
        """
        preferred, other = (later, earlier) if later.requested else (earlier, later)
        if not preferred.is_enabled:
            return other
        component = f"the callback that monitors {preferred.monitor!r}"
        other.resolve_conflict(component, judges_start=preferred._judge_start)
        return preferred
