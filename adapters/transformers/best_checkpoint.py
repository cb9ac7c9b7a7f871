"""Keeps `best_model_checkpoint`, `best_metric` and `best_global_step` consistent with the callback's best."""

import math
import os
from collections.abc import Callable
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from stopwatch_es._errors import warn_user
from stopwatch_es._rule import is_new_best
from stopwatch_es.adapt import Fit
from stopwatch_es.adapt.fit_state import Metrics, get_scalar_metrics

from .metric_names import is_metric_for_best_model


class BestCheckpointTracker:
    """Maintains the `best_*` fields of `TrainerState`, which decide what checkpoint the Trainer keeps."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._hidden_path: str | None = None  # `best_model_checkpoint`, during the Trainer's final cleanup

    def _owns_best_fields(self, args: TrainingArguments) -> bool:
        """Return whether this callback restores weights and `args.metric_for_best_model` is unset.

        In that case the callback, and not the Trainer, sets the `best_*` fields of `TrainerState`.
        """
        return args.metric_for_best_model is None and self._fit.restore_best_weights

    def sync_best_fields(self, args: TrainingArguments, state: TrainerState) -> None:
        """Copy the callback's best value and step into `state.best_metric` and `state.best_global_step`.

        Unset `best_model_checkpoint` if it is missing or from another step. If `metric_for_best_model` is
        set, do this only when the initial weights are best by that metric, since the Trainer never compares
        those.
        """
        fit = self._fit
        is_initial_best = fit.best_epoch == -1 and is_metric_for_best_model(fit.monitor, args)
        should_sync = args.metric_for_best_model is None or is_initial_best
        if should_sync and fit.restore_best_weights and fit.is_running:
            state.best_metric, state.best_global_step = fit.stopper.best, fit.stopper.best_step
            directory = Path(state.best_model_checkpoint or "")
            if directory.name != f"checkpoint-{state.best_global_step}" or not directory.is_dir():
                state.best_model_checkpoint = None

    def record_checkpoint(
        self, args: TrainingArguments, state: TrainerState, directory: Path, has_best_weights: bool
    ) -> None:
        """Set `best_model_checkpoint` to a new checkpoint's `directory` if its model has the best weights."""
        if self._owns_best_fields(args):
            if self._fit.stopper.best_step == state.global_step:
                state.best_model_checkpoint = str(directory) if has_best_weights else None
            if state.best_model_checkpoint is None:  # the Trainer would select any directory of that step
                state.best_global_step = None

    def clear_after_new_run(self, args: TrainingArguments, state: TrainerState) -> None:
        """Set the `best_*` fields of `state` to None, unless the Trainer tracks another metric in them."""
        if args.metric_for_best_model is None or is_metric_for_best_model(self._fit.monitor, args):
            state.best_metric = state.best_model_checkpoint = state.best_global_step = None

    def clear_after_warmup(self, args: TrainingArguments, state: TrainerState) -> None:
        """Reset `state.best_metric` and `best_model_checkpoint` after the first `warmup` evaluations.

        The Trainer then ignores those evaluations, as the callback does. Do nothing if it tracks another
        metric, or under `load_best_model_at_end`.
        """
        stopper = self._fit.stopper
        ends_warmup = stopper.warmup and stopper.evaluation_count == stopper.warmup + 1
        is_same_metric = is_metric_for_best_model(self._fit.monitor, args)
        if ends_warmup and is_same_metric and not args.load_best_model_at_end:
            state.best_metric = state.best_model_checkpoint = None

    def protect_last_checkpoint(self, args: TrainingArguments, state: TrainerState) -> None:
        """Unset `best_model_checkpoint` until `restore_hidden_path`, to keep the last checkpoint on disk.

        Do nothing if the callback stopped the run, or the Trainer has its own `metric_for_best_model`. If the
        path is set and `save_total_limit` is 1, the Trainer deletes all other checkpoints after its final log
        entry, including the one that a preempted or time-limited job must resume from.
        """
        if self._owns_best_fields(args) and args.save_total_limit == 1 and not self._fit.should_stop:
            self._hidden_path, state.best_model_checkpoint = state.best_model_checkpoint, None

    def restore_hidden_path(self, state: TrainerState) -> None:
        """Set `best_model_checkpoint` again, if `protect_last_checkpoint` has unset it."""
        state.best_model_checkpoint = self._hidden_path or state.best_model_checkpoint


def relocate_best_checkpoint(state: TrainerState, output_directory: Path) -> None:
    """Update a missing `best_model_checkpoint` if the run's checkpoints have moved to `output_directory`."""
    directory = output_directory / f"checkpoint-{state.best_global_step}"
    if directory.is_dir() and not os.path.isdir(state.best_model_checkpoint or ""):
        state.best_model_checkpoint = str(directory)


def adopt_loaded_checkpoint(fit: Fit, state: TrainerState, evaluate: Callable[[], Metrics]) -> None:
    """Save the weights that `load_best_model_at_end` loaded as the best weights of `fit`, if better.

    `evaluate` measures them again, with a warning if only their logged value is better. The checkpoint may be
    from the warm-up, or predate this callback. Its logged value is not trusted, because the Trainer loads
    non-strictly, and so skips the keys that `save_pretrained` has renamed.
    """
    step = int(str(state.best_model_checkpoint).rpartition("-")[2])
    logged = (row[fit.monitor] for row in state.log_history if row["step"] == step and fit.monitor in row)
    logged_value = fit.stopper.communicator.broadcast_object(float(next(logged, state.best_metric or 0.0)))
    if step == fit.stopper.best_step or not is_new_best(fit.stopper.mode, logged_value, fit.stopper.best):
        return
    scalars = fit.stopper.communicator.broadcast_object(get_scalar_metrics(evaluate()))
    metrics = {name: float(value) for name, value in scalars.items()}
    if not fit.replace_best_if_better(metrics, step):
        value = metrics.get(fit.monitor, math.nan)
        warn_user(
            f"load_best_model_at_end loaded {state.best_model_checkpoint}, which scores {fit.monitor}="
            f"{value:.6g} instead of the logged {logged_value:.6g}; early stopping does not adopt it"
        )
