"""The Keras callback."""

from collections.abc import Mapping
from typing import Any, override

import keras

from stopwatch_es._descriptors import ReadOnlyAttribute
from stopwatch_es._rule import Mode
from stopwatch_es.adapt import Stopper
from stopwatch_es.adapt.arguments import document_options
from stopwatch_es.adapt.messages import warn_if_scheduler_cannot_act
from stopwatch_es.adapt.metrics import guess_mode, infer_mode, is_validation_metric

from ..callback import EarlyStopping as BaseEarlyStopping
from ..callback import Logs
from . import private_api
from .backup import Backup
from .binding import KerasBinding
from .saver import KerasSaver
from .variables import preserve_variables


@document_options(Stopper)
class EarlyStopping(BaseEarlyStopping, keras.callbacks.Callback):  # type: ignore[misc]
    """A drop-in replacement for `keras.callbacks.EarlyStopping` that ends the fit on the best weights.

        model.fit(x, y, validation_split=0.2, epochs=100, callbacks=[EarlyStopping(patience=5)])

    `path_to_save` may end in `.npz`, `.keras` or `.weights.h5`. `mode="auto"` uses the direction of the
    compiled metric, or else the metric's name.
    """

    binding_type = KerasBinding
    framework_knows_mode = True
    params = validation_data = None  # with `_model`, all that Callback.__init__ sets
    model = keras.callbacks.Callback.model

    # The attributes of `keras.callbacks.EarlyStopping`.
    wait = ReadOnlyAttribute[int]("stopper.counter")
    best_weights = property(lambda self: self.stopper.load() if self.stopper.kept else None)
    monitor_op = property(lambda self: keras.ops.less if self.mode == "min" else keras.ops.greater)

    _backup: Backup | None = None
    _backed_up_epoch_count = 0  # epochs that an earlier process has observed
    _current_epoch = 0
    _has_validation_run = False  # in this epoch
    _lacks_validation_data = False
    _evaluate_arguments: dict[str, Any] | None = None  # for the initial evaluation

    @override
    def set_model(self, model: keras.Model) -> None:
        module_names = [cls.__module__ for cls in type(model).__mro__]
        if any(
            module_name.startswith(("tf_keras.", "tensorflow.python.keras.")) for module_name in module_names
        ):
            raise TypeError("this is a Keras 2 model; stopwatch_es needs Keras 3, as from `import keras`")
        super().set_model(model)
        if isinstance(self.stopper.saver, KerasSaver):
            self.stopper.saver.set_model(self.model)

    @override
    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._backup = None
        self._backed_up_epoch_count = 0
        callbacks, fit_locals = private_api.find_calling_fit(self)
        self._lacks_validation_data = (
            "validation_data" in fit_locals and fit_locals["validation_data"] is None
        )
        if callbacks is not None:
            self._strong_model = None  # Keras's fit references it
            self._check_validation_data(callbacks.callbacks[: callbacks.callbacks.index(self)])
            self._register_with_callbacks(callbacks)
        may_validate = self.judge_start or (self.best is not None and self.monitor.startswith("val_"))
        self._evaluate_arguments = private_api.get_evaluate_arguments(fit_locals) if may_validate else None

    def _check_validation_data(self, earlier_callbacks: list[keras.callbacks.Callback]) -> None:
        """Raise `ValueError` if a `val_` metric is monitored, but the fit has no validation data.

        Do not raise if `strict` is False, or if one of `earlier_callbacks` is user-defined and may add it.
        """
        module_names = (getattr(callback.on_epoch_end, "__module__", "") for callback in earlier_callbacks)
        may_add_metric = not all(
            module_name.startswith(("keras.", "stopwatch_es.")) for module_name in module_names
        )
        if (
            self._lacks_validation_data
            and self.monitor.startswith("val_")
            and self.strict
            and not may_add_metric
        ):
            raise ValueError(
                f"early stopping has monitor={self.monitor!r}, but this fit has no validation data. "
                "Pass validation_data or validation_split to fit(), or monitor a training metric, like 'loss'"
            )

    def _register_with_callbacks(self, callbacks: keras.callbacks.CallbackList) -> None:
        """Insert helper callbacks at both ends of `callbacks`, so that hooks can run first and last.

        Also decide which early stopping callback restores the best weights, warn if `ReduceLROnPlateau`
        cannot act before the stop, and load the state from a `BackupAndRestore` directory. The new order of
        `callbacks` takes effect at the next hook.
        """
        ordered = [
            callback
            for callback in callbacks.callbacks
            if callback.on_train_end not in (self._end_fit, self._finish_fit)
        ]
        self.fit.join(
            [
                callback.fit
                for callback in ordered[: ordered.index(self)]
                if isinstance(callback, EarlyStopping)
            ]
        )
        for callback in list(ordered):
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.restore_best_weights:
                self.fit.resolve_restore_conflict("Keras's own EarlyStopping")
            if isinstance(callback, keras.callbacks.ReduceLROnPlateau) and callback.monitor == self.monitor:
                # It lowers the learning rate at its `patience`-th non-improving evaluation.
                required_patience = max(callback.patience, 1) + 1
                warn_if_scheduler_cannot_act(
                    self.stopper, callback.patience, required_patience, self.start_from_epoch
                )
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                self._backup = Backup(callback, self.fit)
                if not self.fit.is_resuming:
                    self._backed_up_epoch_count = self._backup.load_state()
                # Keras's backup must be written second, so that a kill between the two repeats the epoch.
                if ordered.index(callback) < ordered.index(self):
                    ordered.remove(callback)
                    ordered.insert(ordered.index(self) + 1, callback)
        # This callback keeps its index, since an earlier one may add the metric at the end of any epoch.
        first_callback = keras.callbacks.LambdaCallback(
            on_epoch_begin=self._start_epoch, on_test_begin=self._prepare_snapshot, on_train_end=self._end_fit
        )
        last_callback = keras.callbacks.LambdaCallback(
            on_test_batch_begin=self._take_snapshot, on_train_end=self._finish_fit
        )
        callbacks.callbacks = [first_callback, *ordered, last_callback]

    @override
    def _prepare_first_epoch(self, epoch: int) -> None:
        self.fit.validate_start(self._evaluate_initial_weights, (self._evaluate_arguments or {}).values())
        self._evaluate_arguments = None
        if isinstance(self.stopper.saver, KerasSaver) and self.stopper.kept:
            self.stopper.saver.check_best_is_recoverable()

    def _evaluate_initial_weights(self) -> None:
        """Run `model.evaluate` on the validation data before training, and record the metric as epoch -1.

        No other callback receives the hooks: an EMA callback, for example, has no values yet.
        """
        if self._evaluate_arguments is not None:
            with preserve_variables(
                self.model, [*private_api.get_seed_states(self.model), private_api.get_global_seed_state()]
            ):
                logs = self.model.evaluate(**self._evaluate_arguments, verbose=0, return_dict=True)
            self.model.reset_metrics()
            self._set_mode_from_metric(logs := {f"val_{name}": value for name, value in logs.items()})
            self.fit.observe(logs, -1)

    def _start_epoch(self, epoch: int, logs: Logs = None) -> None:
        """Record `epoch` as current, and discard the last validation's copy of the weights.

        Also set up the fit at its first epoch, and stop a resumed fit that had already stopped. This runs
        before every other callback's `on_epoch_begin`.
        """
        if self._is_first_epoch_pending:
            self._begin_fit(epoch)
        self._current_epoch = epoch
        self._has_validation_run = False
        self.fit.snapshot.close()
        if self._is_resumed_after_stop:
            self.model.stop_training = True  # Keras checks it only after a batch, which the restore undoes

    @property
    def _is_resumed_after_stop(self) -> bool:
        """Whether this fit resumed from a `BackupAndRestore` backup, and early stopping has triggered."""
        return self._backed_up_epoch_count > 0 and self.fit.should_stop

    def _prepare_snapshot(self, logs: Logs = None) -> None:
        """Mark this epoch as validated, and fingerprint the weights to detect a swap such as an EMA's.

        This runs before every other callback's `on_test_begin`.
        """
        self._has_validation_run = True
        if is_validation_metric(self.monitor) and self._current_epoch >= self.start_from_epoch:
            self.fit.before_validation()

    def _take_snapshot(self, batch: int, logs: Logs = None) -> None:
        """At validation batch 0, copy the weights being validated, which a callback may have swapped in.

        This runs after every other callback's `on_test_batch_begin`.
        """
        if batch == 0 and is_validation_metric(self.monitor) and self._current_epoch >= self.start_from_epoch:
            self.fit.during_validation()

    def on_test_end(self, logs: Logs = None) -> None:
        """If `logs` lack the monitored metric, start detecting the model's forward passes.

        Another callback may compute the metric later, and its forward pass shows which weights it scored.
        """
        if self.monitor.removeprefix("val_") not in (logs or {}):
            self.fit.snapshot.await_late_metric(self.fit.model)

    @override
    def _has_validated(self, logs: Mapping[str, object]) -> bool:
        return self._has_validation_run or (
            self._lacks_validation_data and self.monitor.removeprefix("val_") in logs
        )

    @override
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._is_first_epoch_pending:
            self._begin_fit(epoch)
        if epoch < self._backed_up_epoch_count or self._is_resumed_after_stop:
            return
        self._set_mode_from_metric(logs or {})
        super().on_epoch_end(epoch, logs)
        if self._backup is not None:
            self._backup.save_state(epoch)

    def _set_mode_from_metric(self, logs: Mapping[str, object]) -> None:
        """Replace `mode="auto"` with "min" or "max" when `logs` first contain the monitored metric.

        This cannot happen earlier, since Keras builds its metrics during the first batch.
        """
        model = self.model  # on JAX, this property brings the variables up to date
        if self.monitor in logs and self.fit.framework_sets_mode:
            self.fit.restart_if_monitor_changed()
            if not self.stopper.has_new_evaluations:
                self.stopper.set_mode(self._resolve_mode(model))

    def _resolve_mode(self, model: keras.Model) -> Mode:
        """Return "min" or "max" for the monitored metric: from its Keras class, or else from its name.

        Raise `ValueError` if neither gives a direction, or if a custom metric's class and name disagree.
        """
        mode, is_built_in = private_api.get_metric_mode(model, self.monitor.removeprefix("val_"))
        if mode is None:
            return infer_mode(self.monitor)
        if (name_mode := guess_mode(self.monitor)) not in (None, mode) and not is_built_in:
            raise ValueError(
                f"cannot infer mode for monitor={self.monitor!r}: the metric's class implies mode={mode!r}, "
                f"but its name implies mode={name_mode!r}. To resolve this, set mode to 'min' or 'max'"
            )
        return mode

    def _end_fit(self, logs: Logs = None) -> None:
        """Restore the best weights before any other callback receives `on_train_end`."""
        self._evaluate_arguments = None
        super().on_train_end(logs)
        if self._backup is not None:
            self._backup.mark_finished(self._current_epoch)

    def _finish_fit(self, logs: Logs = None) -> None:
        """Load the best weights again if a callback swapped weights during the fit, as an EMA does.

        This runs after every other callback's `on_train_end`, which may have overwritten them.
        """
        self.fit.finish()

    @override
    def restore(self, model: keras.Model | None = None) -> None:
        if self._model is None and isinstance(self.stopper.saver, KerasSaver):
            self.stopper.saver.set_model(model)
        super().restore(model)
