"""The Lightning callback, which maps the Trainer's hooks to calls of its `Fit`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

import torch

from stopwatch_es._state_dict import StateDict, StoredState
from stopwatch_es.adapt.arguments import document_options
from stopwatch_es.adapt.binding import Model
from stopwatch_es.adapt.fit_state import FitStatus
from stopwatch_es.adapt.metrics import is_validation_metric
from stopwatch_es.adapt.randomness import preserve_random_state
from stopwatch_es.adapt.weak_reference import WeakReference

from ..torch.distributed.sharded_checkpoint import (
    IN_MODEL,
    ModelLocation,
    ShardedCheckpoints,
    can_save_shards,
    is_sharded_state,
)
from ..torch.trainer_callback import TorchStopper
from . import private_api
from .best_checkpoint import BestCheckpoint, find_model_checkpoint, write_last_checkpoints
from .metric_tracker import MetricTracker
from .options import LightningOptions
from .packages import BuiltinEarlyStopping, LightningModule, Trainer, get_callback_classes, is_overridden
from .pending_evaluations import PendingEvaluations
from .processes import get_last_fit_callbacks
from .weight_swap_guard import WeightSwapGuard

MODEL_LOCATION = ModelLocation("", "state_dict.")  # in a checkpoint of `ModelParallelStrategy`
PENDING_SHARDS = "pending"  # `weights_in`, until the strategy receives the checkpoint and its path


@document_options(TorchStopper)
class EarlyStopping(LightningOptions, BuiltinEarlyStopping):
    """A drop-in replacement for Lightning's `EarlyStopping` that ends the fit on the best weights.

        Trainer(callbacks=[EarlyStopping("val_loss", patience=5)]).fit(model)

    A metric that validation logs is observed after each validation, and any other at the end of each epoch.
    """

    _may_swap_before_callbacks = False  # in `on_validation_model_eval`, which precedes every callback's hook
    _is_running_sanity_check = False  # whether this callback has started the current sanity check
    _preserved_best_path = ""  # `best_model_path`, while a later loop may load another checkpoint's
    _swap_guard: WeightSwapGuard | None = None

    @cached_property
    def _shards(self) -> ShardedCheckpoints:  # each fit replaces it
        """The object that writes and reads the best weights in sharded checkpoints."""
        return ShardedCheckpoints(self.fit)

    # The start and end of a Trainer call

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Move this callback to the front of the callback list, and start observing if `stage` is "fit"."""
        self._stage = stage
        if stage == "fit":
            self._join_callbacks(private_api.get_callbacks(trainer))
        self._move_to_front(trainer)
        last_fit_callbacks = get_last_fit_callbacks(trainer)
        previous = last_fit_callbacks.get(self.state_key, self)
        if stage == "fit" and not private_api.is_fast_dev_run(trainer):
            last_fit_callbacks[self.state_key] = self
            self._begin_fit(trainer, pl_module, previous)
        else:
            self._swap_guard = previous._swap_guard
            self._preserved_best_path = getattr(find_model_checkpoint(trainer, self), "best_model_path", "")

    def _begin_fit(self, trainer: Trainer, module: LightningModule, previous: EarlyStopping) -> None:
        """Reset the per-fit trackers, and start observing the fit of `module`.

        `previous` is the callback of this Trainer's last fit, which may be `self`. Its best value and weights
        are carried over if this fit continues training the same module.
        """
        self._trainer = WeakReference(trainer)
        self._may_swap_before_callbacks = is_overridden("on_validation_model_eval", module)
        if private_api.find_callbacks(trainer, "StochasticWeightAveraging"):
            # It sets the final weights only if the fit does not stop early.
            self.fit.resolve_restore_conflict("StochasticWeightAveraging", is_certain=False)
        self._tracker = MetricTracker()
        self._pending = PendingEvaluations()
        self._shards = ShardedCheckpoints(self.fit)
        self._swap_guard = None
        # No checkpoint has been loaded yet, so the count is 0 unless this Trainer has fitted before.
        batch_count = private_api.get_batch_count(trainer)
        is_continuation = previous.fit.is_continuation(module, batch_count)
        if is_continuation:
            if previous is not self:
                self.fit.continue_run_of(previous.fit)
            self._best_checkpoint = previous._best_checkpoint
        elif not self.fit.is_resuming:
            self._best_checkpoint = BestCheckpoint()
        self._best_checkpoint.begin_fit()
        self.fit.begin(module, batch_count)
        if is_continuation:
            self.fit.clear_stop()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Release `trainer`, and send the result of a spawned fit to the main process."""
        self._release_trainer(trainer)  # a Tuner exits its fit without any other hook
        has_finished_fit = stage == "fit" and self.fit.status is FitStatus.FINISHED
        if has_finished_fit and not private_api.is_fast_dev_run(trainer):
            self._result_channel.send_result(trainer, self.fit)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Release `trainer`, and end a running fit without restoring the best weights."""
        self._release_trainer(trainer)

    def _release_trainer(self, trainer: Trainer) -> None:
        """Restore the callback order and `best_model_path` of `trainer`, and drop references to its module.

        A fit that is still running ends as interrupted, without a restore of the best weights.
        """
        if self._preserved_best_path:
            checkpointer: Any = trainer.checkpoint_callback
            checkpointer.best_model_path = self._preserved_best_path
        self._stage = None
        self._preserved_best_path = ""
        self._move_to_original_index(trainer)
        private_api.cancel_train_start_actions(trainer)
        private_api.remove_logging_methods(self)
        self.fit.fail()

    # Before the first batch

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the configuration, and schedule the initial validation after all `on_train_start` hooks."""
        if self.fit.is_running:
            self._prepare_fit(trainer.world_size, trainer.optimizers)
            self._tracker.initial_batch_count = private_api.get_batch_count(trainer)
            self._check_schedulers(trainer)
            private_api.call_after_train_start(trainer, partial(self._run_initial_evaluations, trainer))

    def _run_initial_evaluations(self, trainer: Trainer) -> None:
        """Before the first batch, validate the initial weights if needed, and run what a resume skipped.

        An earlier best value is discarded if the validation datasets' lengths have changed, or if the initial
        weights do not reproduce it. Set `trainer.should_stop` if the run has already stopped.
        """
        old_count, old_best = self.stopper.evaluation_count, self.best
        has_sizes = self._can_compare_sizes(trainer) and self.fit.state.validation_sizes is not None
        if has_sizes or self.fit.needs_start_validation:
            with preserve_random_state(()):
                private_api.set_up_validation_loaders(trainer)
        self._record_validation_sizes(trainer)
        loaders = private_api.get_validation_loaders(trainer)
        self.fit.validate_start(partial(self._validate_initial_weights, trainer), loaders)
        is_new_run = (old_count, old_best) != (self.stopper.evaluation_count, self.best)
        if old_best is not None and is_new_run:
            self._best_checkpoint.start_new_run()
            self._pending.epoch_metrics = None
        self._pending.run(trainer, self.fit)
        self._stop_if_allowed(trainer, trainer.current_epoch)

    def _can_compare_sizes(self, trainer: Trainer) -> bool:
        """Return whether the metric is computed on validation datasets that are fixed during a fit."""
        reload_interval = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return is_validation_metric(self.monitor) and not reload_interval

    def _record_validation_sizes(self, trainer: Trainer) -> None:
        """Record the validation datasets' lengths, and start a new run if they have changed."""
        if self._can_compare_sizes(trainer):
            loaders = private_api.get_validation_loaders(trainer)
            self._set_validation_sizes([getattr(loader, "dataset", None) for loader in loaders])

    def _validate_initial_weights(self, trainer: Trainer) -> None:
        """Run the validation loop on the initial weights, or do nothing if validation is disabled.

        With the option `judge_start`, which makes those weights a candidate for the best weights, it is a
        regular validation. Otherwise it is a full-length sanity check, followed by a regular validation only
        if that did not log the metric.
        """
        if not trainer.enable_validation:
            return
        if not self.judge_start:
            try:
                self._is_running_sanity_check = True
                # A progress bar would close its training bar at the end of a sanity check.
                progress_bars = get_callback_classes("ProgressBar")
                self._validate_in_isolation(trainer, private_api.run_sanity_check, progress_bars)
            finally:
                self._is_running_sanity_check = False
        if self.fit.needs_start_validation:  # also if the module logs nothing in a sanity check
            self._validate_in_isolation(trainer, private_api.run_validation)
        if self.fit.state.last_evaluation_id != self._tracker.last_validation_batch_count:
            self._tracker.last_validation_batch_count = None

    def _validate_in_isolation(
        self, trainer: Trainer, validate: Callable[[Trainer], None], excluded: tuple[type, ...] = ()
    ) -> None:
        """Call `validate(trainer)` with some callbacks removed, then restore `trainer.callback_metrics`.

        Checkpoint callbacks, other early stopping callbacks and instances of `excluded` are removed. Those
        and the schedulers must not receive its metrics, or training would take other steps.
        """
        callbacks, index = private_api.get_callbacks(trainer), self._original_index
        metrics = dict(trainer.callback_metrics)
        excluded += get_callback_classes("EarlyStopping") + get_callback_classes("Checkpoint")
        active = [
            callback for callback in callbacks if callback is self or not isinstance(callback, excluded)
        ]
        private_api.set_callbacks(trainer, active)
        try:
            validate(trainer)
        finally:
            private_api.set_callbacks(trainer, callbacks)
            self._original_index = index
        trainer.callback_metrics.clear()
        trainer.callback_metrics.update(metrics)

    # Training

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Mark the metrics that were logged before this epoch as stale."""
        self._tracker.begin_epoch(trainer, self.monitor)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        """Discard the last validation's snapshot before the weights change, and track the batch."""
        self._tracker.begin_batch(trainer)
        self.fit.snapshot.close()
        if self.fit.is_running:
            self._best_checkpoint.begin_batch(trainer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        """Fingerprint the training weights now if the module may swap them before a due validation."""
        if self._may_swap_before_callbacks and private_api.is_validation_due(trainer):
            self.fit.before_validation()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Observe a training metric, raise if it was never logged, and update `trainer.should_stop`."""
        # A subclass of Lightning's EarlyStopping receives this hook after the module, which may log in it.
        if not self.fit.is_running:
            return
        tracker = self._tracker
        if not tracker.is_validation_metric:
            value = tracker.get_epoch_value(trainer, self.monitor)
            if self._observe_if_logged(trainer, value):
                self._check_evaluation_schedule(trainer, is_epoch_end=True)
        self.fit.add_metrics(tracker.get_new_metrics(trainer), private_api.get_batch_count(trainer))
        self.fit.snapshot.close()
        if tracker.last_validation_batch_count is not None:
            self.fit.require_metric(trainer.callback_metrics)
        elif not trainer.enable_validation and tracker.has_trained(trainer):
            hint = "If validation is meant to log it, enable validation: this fit has none. "
            self.fit.require_metric(trainer.callback_metrics, hint)
        self._stop_if_allowed(trainer, trainer.current_epoch + 1)

    # Validation

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Fingerprint the training weights or, after a fit, watch for a swap of the restored ones."""
        if self._should_observe_validation(trainer):
            if self.fit.state.validation_sizes is None:  # Lightning may create the loaders only now
                self._record_validation_sizes(trainer)
            self._tracker.begin_validation(trainer, self.monitor)
            if not self._may_swap_before_callbacks:
                self.fit.before_validation()
        elif self._swap_guard:
            self._swap_guard.begin_loop(pl_module)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        """After a fit, undo another callback's swap of the restored best weights."""
        if self._swap_guard:
            self._swap_guard.begin_batch(pl_module)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @override
    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        """Take the snapshot of the weights that are being validated, at the first batch."""
        if self._should_observe_validation(trainer):
            self.fit.during_validation()

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Prepare for `on_validation_end`, in which an earlier callback may still log the metric.

        This callback returns to its original index in the callback list for that hook.
        """
        if not self._should_observe_validation(trainer):
            return
        if self._tracker.get_validation_value(trainer, self.monitor) is None:
            self.fit.snapshot.await_late_metric(pl_module)
        self._move_to_original_index(trainer)
        if self.stopper.communicator.reduce_any(self.fit.state.has_weight_swap):
            # The module receives this hook next, and may modify non-trainable entries in it.
            private_api.prepend_validation_end_hook(trainer, self._update_non_trainable)

    def _update_non_trainable(self, trainer: Trainer, module: LightningModule) -> None:
        """Copy the buffers and frozen parameters that validation modified into its weights snapshot.

        This is an `on_validation_end` hook that removes itself from `trainer`.
        """
        private_api.remove_validation_end_hook(trainer, self._update_non_trainable)
        self.fit.snapshot.update_non_trainable(module)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Observe the metric if this validation logged it, and update `trainer.should_stop`."""
        if not self._should_observe_validation(trainer):
            return
        self._move_to_front(trainer)
        self._tracker.end_validation(trainer)
        if self._observe_if_logged(trainer, self._tracker.get_validation_value(trainer, self.monitor)):
            self._tracker.is_validation_metric = True
        if self._is_running_sanity_check:
            return
        self._check_evaluation_schedule(trainer)
        if trainer.num_training_batches == math.inf and is_validation_metric(self.monitor):
            self.fit.require_metric(trainer.callback_metrics)  # this epoch may never end
        if not self.check_on_train_epoch_end:
            self._stop_if_allowed(trainer, trainer.current_epoch)

    def _should_observe_validation(self, trainer: Trainer) -> bool:
        """Return whether the current loop is a validation of the fit, and not Lightning's sanity check."""
        is_ignored = trainer.sanity_checking and not self._is_running_sanity_check
        return self.fit.is_running and self._stage == "fit" and not is_ignored

    def _observe_if_logged(self, trainer: Trainer, value: torch.Tensor | None) -> bool:
        """Pass the monitored metric's `value` to `Fit.observe` and return True, if any rank logged it.

        Return False if `value` is None on every rank.
        """
        if is_logged := self.stopper.communicator.reduce_any(value is not None):
            epoch = self._pending.get_evaluation_epoch(trainer)
            metrics = self._tracker.get_new_metrics(trainer) | {self.monitor: value}
            self.fit.observe(metrics, trainer.global_step, epoch, private_api.get_batch_count(trainer))
            self._best_checkpoint.is_best_in_last_checkpoint &= not self.stopper.is_best
        return is_logged

    def _stop_if_allowed(self, trainer: Trainer, completed_epoch_count: int) -> None:
        """Set `trainer.should_stop` if the fit should stop and has reached `min_epochs` and `min_steps`.

        If it were set earlier, the flag would stay set and stop a run that has improved since.
        """
        if self.fit.should_stop and completed_epoch_count >= (trainer.min_epochs or 0):
            trainer.should_stop |= trainer.global_step >= (trainer.min_steps or 0)

    # Restoring the best weights

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the last checkpoints, restore the best weights, and update `best_model_path`."""
        if not self.fit.is_running:
            return
        write_last_checkpoints(trainer, pl_module)
        self._end_fit()
        if self.fit.has_restored:
            self._report_best_metrics(trainer)
            self._update_best_checkpoint(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """End a fit that had nothing to train, or else reload best weights that a hook overwrote."""
        is_fast_dev_run = private_api.is_fast_dev_run(trainer)
        if self.fit.is_running:  # there was nothing left to train, so Lightning has skipped the hooks
            if self._pending.validation_epoch is not None or self.fit.needs_start_validation:
                trainer.strategy.model_to_device()
            if self.fit.needs_start_validation:
                self._run_initial_evaluations(trainer)
            else:
                self._pending.run(trainer, self.fit)
            self.on_train_end(trainer, pl_module)
        elif not is_fast_dev_run:
            self.fit.finish()
        if self.fit.has_restored and self.fit.state.has_weight_swap and not is_fast_dev_run:
            self._swap_guard = WeightSwapGuard(self.fit)

    @override
    def restore(self, model: Model = None) -> None:
        """Load the best weights into a module. This also works after Ctrl-C.

        For the module of the last fit, `trainer.callback_metrics` receives `best_metrics`. If that fit was
        interrupted and ran in one process, `best_model_path` is updated too.

        Args:
            model: The module to modify; by default that of the last fit.

        Raises:
            NoCheckpointError: If no weights are stored.
            ValueError: If there is no module, or the weights do not match it.
        """
        super().restore(model)
        if (trainer := self._trainer()) is None or not (model is None or model is self.fit.model):
            return
        self._report_best_metrics(trainer)
        is_interrupted = self.fit.status is FitStatus.IDLE
        # A save needs every rank, and after an interrupt the other ranks may have exited.
        if is_interrupted and trainer.world_size == 1 and trainer.lightning_module is self.fit.model:
            self._update_best_checkpoint(trainer)
            self._swap_guard = WeightSwapGuard(self.fit) if self.fit.state.has_weight_swap else None

    def _report_best_metrics(self, trainer: Trainer) -> None:
        """Write `best_metrics` into `trainer.callback_metrics`."""
        for name, value in self.best_metrics.items():
            trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float32)

    def _update_best_checkpoint(self, trainer: Trainer) -> None:
        """Point `best_model_path` to a checkpoint of the best weights, and write one if needed.

        First load the best weights into the module copy of `WeightAveraging`, which checkpoints store.
        """
        for averaged_module in private_api.get_averaged_modules(trainer):
            self.stopper.restore(averaged_module)
        self._best_checkpoint.update_best_model_path(trainer, self)

    # Stored state

    @override
    def state_dict(self) -> StateDict:
        """Return the state that `load_state_dict` needs to resume this run.

        Returns:
            The run's progress and best weights. During a fit it references live memory, as a module's
            state dict does, so write it immediately.
        """
        if can_save_shards(self.stopper):
            trainer = private_api.find_saving_trainer(self)
            if trainer is not None and private_api.has_sharded_checkpoints(trainer):
                state = self.fit.get_state_without_weights() | {"weights_in": PENDING_SHARDS}
                return self._add_best_checkpoint_state(state)
        if self.fit.is_running:
            return self._get_checkpoint_state()
        return self._add_best_checkpoint_state(super().state_dict())

    def _add_best_checkpoint_state(self, state: StateDict) -> StateDict:
        """Return `state` plus the key `best_checkpoint`, which identifies this run's checkpoint file."""
        return {**state, "best_checkpoint": self._best_checkpoint.state_dict()}

    def _get_checkpoint_state(self) -> StateDict:
        """Return the state for a checkpoint, sharing the module's tensors if they are the best weights."""
        live_weights = None
        may_be_best = self.stopper.is_best or not self.fit.is_running
        if may_be_best and self.stopper.kept and self.fit.model is not None:
            live_weights = self.stopper.binding.capture(self.fit.model)
        state = self.fit.get_checkpoint_state(live_weights)
        is_best = live_weights is not None and state["saver"].get("weights") is live_weights
        self._best_checkpoint.is_best_in_last_checkpoint = is_best
        return self._add_best_checkpoint_state(state)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: StateDict) -> None:
        """Add any pending evaluations to the state in `checkpoint`, and schedule the write of best shards."""
        states = checkpoint["callbacks"]
        if states.get(self.state_key, {}).get("weights_in") == PENDING_SHARDS:
            private_api.wrap_next_save(trainer, self._add_best_shards)
        elif not self.fit.is_running:
            states[self.state_key] = self._get_checkpoint_state()
        for key, value in PendingEvaluations.find(trainer, self.fit, self._tracker).state_dict().items():
            if value is not None:
                states[self.state_key][key] = value

    @contextmanager
    def _add_best_shards(self, checkpoint: StateDict, directory: Path) -> Iterator[None]:
        """Return a context manager to wrap the strategy's save of `checkpoint` to `directory`.

        On entry it writes each rank's shards of the best weights there. On exit it deletes outdated ones.
        """
        state = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if is_pending := state.get("weights_in") == PENDING_SHARDS:  # another hook may have removed the state
            if self.stopper.communicator.is_rank_zero and directory.is_file():
                directory.unlink()  # as the strategy is about to do
            # DeepSpeed ignores this state dict, which has no shards and so never equals the best.
            state.update(self._shards.save_best(directory, checkpoint.get("state_dict")))
            self._best_checkpoint.is_best_in_last_checkpoint = state["weights_in"] == IN_MODEL
        yield
        if is_pending:
            self._shards.remove_stale_shards(directory, state)

    def _load_best_shards(self, state: StoredState) -> None:
        """Load the callback's `state`, and the best weights from the sharded checkpoint at `ckpt_path`."""
        checkpoint_path = self._trainer().ckpt_path if self.fit.is_running else None
        if checkpoint_path is None:
            raise ValueError(
                "state_dict is from a sharded checkpoint, whose directory has the best weights. Pass that "
                "directory to fit() as ckpt_path"
            )
        directory = Path(self.stopper.communicator.broadcast_object(str(checkpoint_path)))
        self._shards.load_best(state, directory, self.fit.model, MODEL_LOCATION)

    @override
    def load_state_dict(self, state_dict: StoredState) -> None:
        """Resume a run in the current fit or, if none is running, in the next one.

        It does nothing during `validate`, `test` and `predict`, whose `ckpt_path` is not a resume.

        Args:
            state_dict: The result of `state_dict`.

        Raises:
            ValueError: If the state has another mode, is from a newer release, or is from a best checkpoint
                of release 0.3, which has no optimizer state.
            CheckpointError: If the run's file is missing, corrupt or another run's.
        """
        if self._stage not in (None, "fit"):
            return
        if state_dict and "resume_from" in state_dict:  # only a best checkpoint of release 0.3 has this key
            raise ValueError(
                "ckpt_path has the best weights and no optimizer state, so a fit cannot resume from it. "
                f"Resume from the last checkpoint: {state_dict['resume_from'] or 'that fit saved none'}"
            )
        if not (state_dict and is_sharded_state(state_dict)):
            super().load_state_dict(state_dict)
        elif self._stage == "fit" and not self.fit.is_running:  # `fast_dev_run` needs no best weights
            return
        else:
            self._load_best_shards(state_dict)
        stored = state_dict or {}
        entries = (
            PendingEvaluations.from_state_dict(stored),
            stored.get("finished"),
            stored.get("best_checkpoint"),
        )
        self._pending, is_finished, best_checkpoint_state = self.stopper.communicator.broadcast_object(
            entries
        )
        self._best_checkpoint.load_state_dict(best_checkpoint_state or {})
        if is_finished:  # a resume from the best checkpoint continues as a second fit does
            self.fit.clear_stop()
