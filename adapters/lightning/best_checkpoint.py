"""Point `ModelCheckpoint.best_model_path` to a checkpoint of the best weights, and write one if needed."""

import math
import re
from copy import copy
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, cast
from uuid import uuid4

import torch

from stopwatch_es._rule import Mode, compute_improvement
from stopwatch_es._state_dict import StateDict, StoredState

from . import private_api
from .ownership import Owner, OwnershipFile
from .packages import LightningModule, ModelCheckpoint, Trainer, get_callback_classes
from .pending_evaluations import VALIDATION_EPOCH_KEY

if TYPE_CHECKING:
    from .options import LightningOptions


def find_model_checkpoint(trainer: Trainer, callback: LightningOptions) -> ModelCheckpoint | None:
    """Return the `ModelCheckpoint` that `ckpt_path="best"` uses.

    Return None if there is none, if it saves nothing, or if it monitors another metric or mode than
    `callback`.
    """
    checkpointer = cast(ModelCheckpoint, trainer.checkpoint_callback)
    if not isinstance(checkpointer, get_callback_classes("ModelCheckpoint")) or checkpointer.save_top_k == 0:
        return None
    has_same_ranking = (checkpointer.monitor, checkpointer.mode) == (callback.monitor, callback.mode)
    return checkpointer if checkpointer.monitor is None or has_same_ranking else None


def write_last_checkpoints(trainer: Trainer, module: LightningModule) -> None:
    """Write the checkpoints that are due at the end of training, while `module` has its last weights."""
    for checkpointer_class in get_callback_classes("ModelCheckpoint"):
        for callback in private_api.get_callbacks(trainer):
            if isinstance(callback, checkpointer_class):
                checkpointer_class.on_train_end(callback, trainer, module)  # a second call does nothing


class BestCheckpoint:
    """The file `best-<monitor>.ckpt` of one run, across its resumes and second fits."""

    def __init__(self) -> None:
        self.is_best_in_last_checkpoint = False  # whether the latest checkpoint's own weights are the best
        self._fit_ids: list[str] = []  # of the fits that have trained this run, oldest first
        self._end_steps: list[int] = []  # the global step at which each of them was continued by the next
        self._has_stale_scores = False  # whether `ModelCheckpoint` ranks scores that are not comparable
        self._has_trained = False
        self._initial_path: str | None = None  # `best_model_path` at this fit's first batch
        self._written_path: str | None = None
        # The `best_model_path` and `best_model_score` that `_written_path` has replaced.
        self._replaced_best: tuple[str, torch.Tensor | None] = ("", None)

    def state_dict(self) -> StateDict:
        """Return the IDs and end steps of this run's fits, by which a resume recognizes its own file."""
        return {
            "fit_ids": list(self._fit_ids),
            "end_steps": list(self._end_steps),
            "has_stale_scores": self._has_stale_scores,
        }

    def load_state_dict(self, state: StoredState) -> None:
        """Load the result of `state_dict`. It is empty in a checkpoint of release 0.4.0 or earlier."""
        self._fit_ids = list(state.get("fit_ids", ()))
        self._end_steps = list(state.get("end_steps", ()))
        self._has_stale_scores = state.get("has_stale_scores", False)

    def begin_fit(self) -> None:
        """Reset the per-fit flags, and keep the IDs of this run's earlier fits."""
        self.is_best_in_last_checkpoint = False
        self._has_trained = False
        self._initial_path = None

    def start_new_run(self) -> None:
        """Forget the earlier fits, so that their checkpoint file is not overwritten.

        Also mark the scores of `ModelCheckpoint` as outdated, so that they cannot outrank the best value.
        """
        self._has_stale_scores = True
        self._fit_ids, self._end_steps = [], []

    def begin_batch(self, trainer: Trainer) -> None:
        """At a fit's first batch, give the fit a new ID and undo an earlier `update_best_model_path`.

        The ID marks the checkpoint file that the fit writes. Without its original `best_model_path`, the next
        save of `ModelCheckpoint` would delete that file instead of its own. Later calls do nothing.
        """
        if self._has_trained:
            return
        self._has_trained = True
        if self._fit_ids:
            self._end_steps.append(trainer.global_step)
        self._fit_ids.append(uuid4().hex)
        checkpointer = cast(ModelCheckpoint, trainer.checkpoint_callback)  # or None, or another class
        if self._written_path and getattr(checkpointer, "best_model_path", None) == self._written_path:
            checkpointer.best_model_path, checkpointer.best_model_score = self._replaced_best
        self._initial_path = getattr(checkpointer, "best_model_path", None)

    def update_best_model_path(self, trainer: Trainer, callback: LightningOptions) -> None:
        """Save a checkpoint of the restored best weights, and point `best_model_path` to it.

        Do nothing if `ModelCheckpoint` is absent, monitors another metric than `callback`, or already has a
        checkpoint that is as good.
        """
        checkpointer = find_model_checkpoint(trainer, callback)
        if checkpointer is None:
            return
        path = self._choose_path(trainer, checkpointer, callback) if trainer.is_global_zero else None
        if (path := trainer.strategy.broadcast(path)) is None:
            return
        if checkpointer.best_model_path != self._written_path:
            self._replaced_best = (checkpointer.best_model_path, checkpointer.best_model_score)
        checkpointer.best_model_path = self._written_path = path
        if checkpointer.monitor is not None:
            checkpointer.best_model_score = callback.best_score.float()  # MPS cannot load float64
        private_api.save_checkpoint(
            trainer, checkpointer, path, partial(_edit_best_checkpoint, trainer, callback)
        )
        if trainer.is_global_zero:
            OwnershipFile(path).commit(self._get_owner(callback))

    def _choose_path(
        self, trainer: Trainer, checkpointer: ModelCheckpoint, callback: LightningOptions
    ) -> str | None:
        """Return the path for a checkpoint of the best weights, or None if `best_model_path` may stay.

        It is a file that this run wrote earlier, or else `best-<monitor>.ckpt`. If that name is taken and
        `checkpointer` uses version suffixes, the first unused version is reserved.
        """
        name = f"best-{callback.fit.file_name}"
        improvement = -math.inf  # of the score of `ModelCheckpoint` over the best value
        if (score := checkpointer.best_model_score) is not None:
            improvement = compute_improvement(
                cast(Mode, checkpointer.mode), score.item(), callback.best_score.to(score.dtype).item()
            )
        is_from_earlier_fit = self._initial_path in (None, checkpointer.best_model_path)
        if improvement > 0 and is_from_earlier_fit and not (callback.warmup or self._has_stale_scores):
            return None
        is_best_file = re.fullmatch(rf"{re.escape(name)}(-v\d+)?", Path(checkpointer.best_model_path).stem)
        if is_best_file and not self._has_trained:
            return None

        get_path = partial(checkpointer.format_checkpoint_name, {}, name)
        owned_paths = OwnershipFile.find_paths(get_path(), partial(self._can_replace, trainer))
        if owned_paths:  # overwrite it, since it may hold an outdated best
            return owned_paths[0]
        if not is_best_file and self._has_saved_best(checkpointer, callback, improvement):
            return None
        if not private_api.has_version_counter(checkpointer):
            return str(get_path())
        path, versions = get_path(), count(checkpointer.STARTING_VERSION)
        while not OwnershipFile(path).reserve(self._get_owner(callback)):
            path = get_path(ver=next(versions))
        return str(path)

    def _has_saved_best(
        self, checkpointer: ModelCheckpoint, callback: LightningOptions, improvement: float
    ) -> bool:
        """Return whether `checkpointer` has already saved a checkpoint of the best weights of `callback`.

        `improvement` is the signed amount by which its `best_model_score` is better than `callback.best`.
        """
        if checkpointer.monitor is None:
            is_at_best_step = private_api.get_last_saved_step(checkpointer) == callback.stopper.best_step
            return self.is_best_in_last_checkpoint and is_at_best_step
        is_initial_evaluation = callback.best_epoch == -1  # `ModelCheckpoint` does not receive that one
        return improvement == 0 and not (
            is_initial_evaluation or private_api.can_save_between_validations(checkpointer)
        )

    def _get_owner(self, callback: LightningOptions) -> Owner:
        """Return the latest fit's ID and `best_step`, which the checkpoint's sidecar file records."""
        return Owner(self._fit_ids[-1] if self._fit_ids else "", cast(int, callback.stopper.best_step))

    def _can_replace(self, trainer: Trainer, owner: Owner) -> bool:
        """Return whether this run may overwrite the checkpoint file that `owner` wrote.

        It may if `owner` is one of this run's fits, and the run includes that fit up to `owner.best_step`.
        That excludes other jobs, even if they were resumed from the same checkpoint.
        """
        end_steps = dict(zip(self._fit_ids, [*self._end_steps, trainer.global_step], strict=False))
        return owner.best_step <= end_steps.get(owner.fit_id, -1)


def _edit_best_checkpoint(trainer: Trainer, callback: LightningOptions, checkpoint: StateDict) -> None:
    """Put the module's restored weights into `checkpoint`, and mark the state of `callback` as finished.

    A hook may have saved averaged weights instead. A resume from a finished state trains on, even if the run
    had stopped.
    """
    state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
    state.update(finished=True, expected_start=callback.best)
    state.pop(VALIDATION_EPOCH_KEY, None)
    if not isinstance(checkpoint.get("state_dict"), dict):
        return
    restored = trainer.strategy.lightning_module_state_dict()
    saved = checkpoint["state_dict"] = copy(checkpoint["state_dict"])  # a hook may still use the original
    for key in saved.keys() & restored.keys():
        saved[key] = _match_encoding(restored[key], saved[key])


def _match_encoding(restored: object, saved: object) -> object:
    """Return the weight `restored` cast to the dtype of `saved`, the checkpoint's entry for it.

    Return `saved` if a hook has changed its shape or type, for example by quantizing it.
    """
    if not isinstance(restored, torch.Tensor):
        return restored
    if not isinstance(saved, torch.Tensor) or saved.shape != restored.shape:
        return saved
    return restored.to(saved.dtype) if saved.is_floating_point() == restored.is_floating_point() else saved
