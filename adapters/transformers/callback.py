"""The transformers callback, which binds the Trainer's hooks to a `Fit`."""

import math
from functools import cached_property, partial
from pathlib import Path
from typing import cast, override

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import (
    DefaultFlowCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from stopwatch_es._descriptors import ReadOnlyAttribute
from stopwatch_es._errors import warn_user
from stopwatch_es._rule import Mode
from stopwatch_es._state_dict import StateDict
from stopwatch_es.adapt.arguments import document_options
from stopwatch_es.adapt.binding import Model
from stopwatch_es.adapt.fit_state import Metrics
from stopwatch_es.adapt.metrics import infer_mode
from stopwatch_es.adapt.weak_reference import WeakReference

from ..torch import trainer_callback
from ..torch.module_capture import find_unsupported_sharding
from . import private_api
from .best_checkpoint import BestCheckpointTracker, adopt_loaded_checkpoint, relocate_best_checkpoint
from .checkpoints import Checkpoints
from .evaluations import EvaluationTracker
from .metric_names import add_eval_prefix, is_metric_for_best_model, resolve_mode, split_metric_name


@document_options(trainer_callback.TorchStopper)
class EarlyStopping(trainer_callback.TorchTrainerCallback, TrainerCallback):
    """Monitors a metric at each scheduled evaluation, and ends `train()` on the best weights.

        Trainer(model, args, ..., callbacks=[EarlyStopping("eval_wer", patience=5)]).train()

    Args:
        monitor: The name of the metric, with or without the `eval_` prefix. By default it is
            `metric_for_best_model`, or else the loss.
    """

    default_monitor = "eval_loss"
    trainer_knows_mode = True

    # The attributes of `transformers.EarlyStoppingCallback`.
    early_stopping_patience = ReadOnlyAttribute[int | None]("patience")
    early_stopping_threshold = ReadOnlyAttribute[float]("min_delta")
    early_stopping_patience_counter = ReadOnlyAttribute[int]("stopper.counter")

    _is_save_deferred = False
    _continues_stopped_run = False
    _run_state_key = ""  # `state_key` when the mode was set; assigning `monitor` changes that key

    # `on_train_begin` replaces both trackers. Before it, `evaluate()` and `restore()` use these idle ones.

    @cached_property
    def _evaluations(self) -> EvaluationTracker:
        """The tracker of the evaluation that the Trainer has scheduled and that is not yet observed."""
        return EvaluationTracker(self.fit)

    @cached_property
    def _best_checkpoint(self) -> BestCheckpointTracker:
        """The object that maintains `best_model_checkpoint` and the other `best_*` fields of the state."""
        return BestCheckpointTracker(self.fit)

    @override
    def get_reported_name(self, metric: str) -> str:
        return add_eval_prefix(metric) if isinstance(metric, str) else metric

    # The start of training

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Start or resume the run, and check that the Trainer's configuration supports it."""
        self._resolve_monitor(args, state)
        if args.eval_strategy == "no":
            raise ValueError(
                f"early stopping reads monitor={self.monitor!r} at evaluations, but eval_strategy='no'; "
                "set an eval_strategy of 'steps' or 'epoch'"
            )
        trainer, resume_directory, self._ignored_keys = private_api.find_train_call()
        self._join_callbacks(trainer.callback_handler.callbacks)
        self._checkpoints = Checkpoints(self.fit)
        if not self.fit.is_resuming:
            self._load_checkpoint_state(state, resume_directory, kwargs["model"])
        self.fit.begin(kwargs["model"], keep_alive=False)
        self._resolve_mode(args, trainer.eval_dataset)
        self._prepare_fit(args.world_size, [kwargs.get("optimizer")])

        self._trainer = WeakReference(trainer)
        self._best_checkpoint = BestCheckpointTracker(self.fit)
        scheduler = kwargs.get("lr_scheduler")
        scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate may wrap it
        if isinstance(scheduler, ReduceLROnPlateau) and is_metric_for_best_model(self.monitor, args):
            self._check_scheduler(scheduler)
        if state.global_step < state.max_steps:
            self._check_dataset_sizes(args, state)
        pending_step = state.global_step if self.fit.needs_start_validation else None
        self._evaluations = EvaluationTracker(self.fit, pending_step)
        self._is_save_deferred = False
        self._continues_stopped_run = self.fit.should_stop
        self._skip_stopped_run(control)
        private_api.register_checkpoint_hook(trainer, _save_checkpoint_states)
        private_api.register_evaluation_end_hook(trainer, _end_evaluations)
        self._move_after_default_flow()

    def _resolve_monitor(self, args: TrainingArguments, state: TrainerState) -> None:
        """If the user gave no `monitor`, set it to `args.metric_for_best_model`, or else "eval_loss".

        It is also "eval_loss" if `state` has stored state for that metric. After `load_state_dict` it is
        unchanged.
        """
        if self._requested_monitor is None and not self.fit.is_resuming:
            self.fit.monitor = self.default_monitor
            if self.state_key not in _get_callback_states(state):
                self.fit.monitor = self.get_reported_name(args.metric_for_best_model or self.default_monitor)

    def _load_checkpoint_state(self, state: TrainerState, directory: Path, model: Model) -> None:
        """Load this callback's entry in `state`, and the best weights from the checkpoint `directory`.

        Without such an entry, load nothing, and warn if the Trainer is resuming.
        """
        callback_states = _get_callback_states(state)
        if self.state_key in callback_states:
            self._checkpoints.load_state(callback_states[self.state_key], directory, model)
            relocate_best_checkpoint(state, directory.parent)
        elif state.global_step:
            warn_user(
                f"the checkpoint {directory} has no early-stopping state for monitor={self.monitor!r}, so "
                "early stopping starts a new run"
            )

    def _resolve_mode(self, args: TrainingArguments, eval_dataset: object) -> None:
        """Infer `mode` if it is "auto", and set `args.greater_is_better` to agree for the same metric.

        If `load_best_model_at_end` selects by another metric, or the model's sharding is unsupported, disable
        this callback's restore, or raise if the user requested it.
        """
        self._run_state_key = self.state_key
        is_same_metric = is_metric_for_best_model(self.monitor, args)
        trainer_mode: Mode = "max" if args.greater_is_better else "min"
        if self.fit.framework_sets_mode and is_same_metric:
            self.stopper.set_mode(resolve_mode(trainer_mode, self.monitor, eval_dataset))
        elif self.fit.framework_sets_mode:
            self.stopper.set_mode(infer_mode(self.monitor))
        if is_same_metric and trainer_mode != self.mode:
            args.greater_is_better = self.mode == "max"
            warn_user(
                f"early stopping has mode={self.mode!r} for {self.monitor!r}, so it sets greater_is_better="
                f"{args.greater_is_better}; the Trainer would otherwise keep the worst checkpoint. Pass that "
                "value to TrainingArguments"
            )
        if args.load_best_model_at_end and (not is_same_metric or find_unsupported_sharding(self.fit.model)):
            self.fit.resolve_restore_conflict(f"load_best_model_at_end (by {args.metric_for_best_model!r})")

    def _check_dataset_sizes(self, args: TrainingArguments, state: TrainerState) -> None:
        """Discard the best value and `state.best_*` if the monitored dataset's length has changed."""
        datasets, _ = split_metric_name(self.monitor, self._trainer().eval_dataset)
        if self._set_validation_sizes(datasets):
            self._best_checkpoint.clear_after_new_run(args, state)

    def _skip_stopped_run(self, control: TrainerControl) -> None:
        """Make `train()` end before its first step if it resumes a run that had already stopped early.

        Do nothing while an evaluation of the initial weights is pending, since that may start a new run.
        """
        if self._continues_stopped_run and not self.fit.needs_start_validation:
            control.should_training_stop = True
            private_api.skip_next_epoch(self._trainer())

    def _move_after_default_flow(self) -> None:
        """Move this callback ahead of all others except `DefaultFlowCallback`, which schedules evaluation."""
        handler = self._trainer().callback_handler
        self._move_to_front(handler, front_index=int(isinstance(handler.callbacks[0], DefaultFlowCallback)))

    def _evaluate_model(self) -> Metrics:
        """Run `trainer.evaluate()` with the `ignore_keys_for_eval` of `train()`, and return its metrics."""
        metrics: Metrics = self._trainer().evaluate(ignore_keys=self._ignored_keys)
        return metrics

    # Epochs and steps

    @override
    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Evaluate the initial weights, if the run needs their value."""
        self.fit.validate_start(self._evaluate_model)
        self._continues_stopped_run &= self.fit.should_stop  # that evaluation may have started a new run
        self._skip_stopped_run(control)

    @override
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Close the last evaluation before the weights change."""
        self._evaluations.close_evaluation()

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Track a scheduled evaluation, and defer a checkpoint that would precede the epoch's evaluation.

        A resume from that checkpoint would skip the evaluation.
        """
        self._evaluations.open_if_scheduled(state, control)
        ends_epoch = float(state.epoch or 0).is_integer() or control.should_training_stop
        precedes_evaluation = args.eval_strategy == "epoch" and (ends_epoch or control.should_epoch_stop)
        if control.should_save and precedes_evaluation:
            control.should_save = False
            self._is_save_deferred = True

    @override
    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Request the deferred checkpoint, and track a scheduled evaluation."""
        control.should_save |= self._is_save_deferred
        self._is_save_deferred = False
        if self._continues_stopped_run:
            control.should_evaluate = control.should_save = False
        self._evaluations.open_if_scheduled(state, control)

    # Evaluations

    @override
    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Take the snapshot of the weights that a scheduled evaluation runs on."""
        self._evaluations.open_if_scheduled(state, control)  # a later callback may have requested it
        if self._evaluations.is_pending(state.global_step):
            self.fit.during_validation()

    @override
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Update the Trainer's best checkpoint, and prepare to observe an evaluation that is being logged.

        The Trainer logs an evaluation before any callback's `on_evaluate` can swap the weights back.
        """
        logs = cast(Metrics, kwargs["logs"])
        self._best_checkpoint.sync_best_fields(args, state)  # after a resume; the end of training logs too
        if self.fit.is_running and "train_runtime" in logs:
            self._best_checkpoint.protect_last_checkpoint(args, state)
        if any(name.startswith("eval_") for name in logs):
            self.on_prediction_step(args, state, control)  # a custom evaluation loop may not call this hook
            if self._evaluations.is_pending(state.global_step):
                if self.monitor not in logs:
                    self.fit.snapshot.await_late_metric(self.fit.model)
                self._move_to_original_index(self._trainer().callback_handler)

    @override
    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Metrics | None = None,
        **kwargs: object,
    ) -> None:
        """Observe a scheduled evaluation once `metrics` has the monitored metric, and request the stop."""
        metrics = metrics or {}
        if not self._evaluations.is_pending(state.global_step):
            self.fit.add_metrics(metrics, state.global_step)  # of the next dataset
            return
        if self._original_index is None:
            self._move_after_default_flow()
        self._evaluations.add_metrics(metrics)
        if self.monitor not in metrics:  # the next dataset may report it
            self.fit.snapshot.discard_weights()
            return
        self._evaluations.clear_pending()
        epoch = max(0, math.ceil(state.epoch or 0) - 1)
        if self.state_key != self._run_state_key:
            self._switch_monitor(args, state)
        observe = partial(self.fit.observe, self._evaluations.metrics, state.global_step, epoch)
        if self.fit.needs_start_validation:  # `eval_on_start` or another callback may have run it
            self.fit.validate_start(observe)
        else:
            observe()
        control.should_training_stop |= self.fit.should_stop
        self._best_checkpoint.clear_after_warmup(args, state)
        self._best_checkpoint.sync_best_fields(args, state)

    def _switch_monitor(self, args: TrainingArguments, state: TrainerState) -> None:
        """Discard the previous metric's state and mode, after `monitor` was assigned during training."""
        _get_callback_states(state).pop(self._run_state_key, None)
        self.fit.restart_if_monitor_changed()
        self._checkpoints = Checkpoints(self.fit)
        self._resolve_mode(args, self._trainer().eval_dataset)

    # Checkpoints

    def _save_checkpoint_state(self, args: TrainingArguments, state: TrainerState, directory: Path) -> None:
        """Add the run's state and best weights to the checkpoint whose model is already in `directory`."""
        is_best_step = self.stopper.best_step == state.global_step
        callback_state, has_best_weights = self._checkpoints.save_state(
            self._trainer(), directory, is_best_step
        )
        _get_callback_states(state)[self.state_key] = callback_state
        self._best_checkpoint.record_checkpoint(args, state, directory, has_best_weights)

    @override
    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Update the Trainer's best checkpoint."""
        self._best_checkpoint.sync_best_fields(args, state)

    # The end of training

    @override
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Restore the best weights, and put their metrics and this callback's state into `state`."""
        self.fit.validate_start(self._evaluate_model)  # if there was no epoch left to train
        trainer = self._trainer()
        private_api.unwrap_methods(trainer)
        self._best_checkpoint.restore_hidden_path(state)
        self._evaluations.close_evaluation()
        if args.load_best_model_at_end and state.best_model_checkpoint and self.restore_best_weights:
            adopt_loaded_checkpoint(self.fit, state, self._evaluate_model)
        self._end_fit()
        _get_callback_states(state)[self.state_key] = self._checkpoints.get_final_state()
        if self.fit.has_restored:  # the model card reports the last evaluation in the log history
            state.log_history.append({**self.best_metrics, "epoch": state.epoch, "step": state.global_step})
        trainer.callback_handler.callbacks.append(_Finalizer(self))  # the Trainer is iterating over this list

    def _finish_training(self) -> None:
        """Restore the Trainer's callback list, and reload the best weights if a hook may have swapped them.

        This runs after all other `on_train_end` hooks.
        """
        handler = self._trainer().callback_handler
        handler.callbacks = [
            callback for callback in handler.callbacks if not isinstance(callback, _Finalizer)
        ]
        self._move_to_original_index(handler)
        self.fit.finish()

    @override
    def restore(self, model: Model = None) -> None:
        self._evaluations.clear_pending()  # an interrupted evaluation cannot be completed after a restore
        self.fit.snapshot.close()
        super().restore(model)


class _Finalizer(TrainerCallback):
    """Runs at the end of the callback list, to finish the fit of an `EarlyStopping`."""

    def __init__(self, callback: EarlyStopping) -> None:
        self._callback = callback

    @override
    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._callback._finish_training()


def _get_callback_states(state: TrainerState) -> dict[str, StateDict]:
    """Return `state.stateful_callbacks`, which is annotated as a list but is a dict after initialization."""
    return cast(dict[str, StateDict], state.stateful_callbacks)


def _get_running_callbacks(trainer: Trainer) -> list[EarlyStopping]:
    return [
        callback
        for callback in trainer.callback_handler.callbacks
        if isinstance(callback, EarlyStopping) and callback.fit.is_running
    ]


def _save_checkpoint_states(trainer: Trainer, directory: Path) -> None:
    """Add each running callback's state and best weights to the checkpoint in `directory`."""
    for callback in _get_running_callbacks(trainer):
        callback._save_checkpoint_state(trainer.args, trainer.state, directory)


def _end_evaluations(trainer: Trainer, is_interrupted: bool) -> None:
    """Discard the copy of the weights that each running callback took for the last evaluation.

    If it `is_interrupted`, also stop waiting for its metric, which a manual `evaluate()` would supply.
    """
    for callback in _get_running_callbacks(trainer):
        callback.fit.snapshot.close()
        if is_interrupted:
            callback._evaluations.clear_pending()
