"""When evaluations are observed, and when the fit stops."""

import lightning
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import callbacks

from stopwatch_es import replay
from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.curve_helpers import (
    CurveModule,
    curve_train_loader,
    curve_val_loader,
    make_curve_trainer,
)
from tests.adapters.lightning.network_helpers import (
    QUIET_OPTIONS,
    TrainingMetricsMixin,
    make_module,
    train_loader,
    val_loader,
)


@pytest.mark.parametrize(
    ("schedule", "expected_steps"),
    [({}, [4, 8, 12]), ({"check_val_every_n_epoch": 2}, [8, 16, 24]), ({"val_check_interval": 1}, [1, 2, 3])],
)
def test_patience_counts_validations(schedule, expected_steps):
    (trainer := make_curve_trainer(callback := EarlyStopping("val_error", patience=2), **schedule)).fit(
        CurveModule([1, 2, 3, 0]), curve_train_loader, curve_val_loader
    )
    assert (callback.stopper.history, trainer.global_step) == (
        list(zip(expected_steps, [1, 2, 3], strict=True)),
        expected_steps[-1],
    )


@pytest.mark.parametrize(("curve", "expected_epoch_count"), [([2, 3, 1, 0, -1, 5], 6), ([1, 2, 3, 4, 5], 4)])
def test_min_epochs_delays_stop_and_recovered_run_continues(curve, expected_epoch_count):
    (trainer := make_curve_trainer(EarlyStopping("val_error", patience=1), min_epochs=4)).fit(
        CurveModule(curve), curve_train_loader, curve_val_loader
    )
    assert trainer.current_epoch == expected_epoch_count


@given(
    st.lists(st.integers(-16, 16).map(lambda numerator: numerator / 8), max_size=20),
    st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "patience": st.integers(0, 4),
            "min_delta": st.sampled_from([0, 0.125, 0.5]),
        }
    ),
)
def test_monitor_stops_at_same_index_as_builtin_callback(curve, options):
    builtin, monitor = callbacks.EarlyStopping("val_loss", **options), replay(curve, **options)
    stop_indices = (
        index
        for index, value in enumerate(curve)
        if builtin._evaluate_stopping_criteria(torch.tensor(value))[0]
    )
    assert next(stop_indices, None) == (monitor.history[-1][0] if monitor.stopped else None)


@pytest.mark.parametrize("schedule", [{"val_check_interval": 3}, {"val_check_interval": 0.75}])
def test_mid_epoch_validation_is_not_observed_again_at_epoch_end(schedule):
    callback, checkpointer = EarlyStopping("val_error", patience=1), callbacks.ModelCheckpoint(".")
    make_curve_trainer(callback, checkpointer, max_epochs=3, **schedule).fit(
        CurveModule([3, 2, 1]), curve_train_loader, curve_val_loader
    )
    assert callback.stopper.history == [(3, 3), (7, 2), (11, 1)]


@pytest.mark.parametrize("at_epoch_end", [False, True])
@pytest.mark.parametrize("name", ["val_loss", "step_loss", "mean_loss", "late_loss"])
@pytest.mark.parametrize(
    "schedule", [{}, {"val_check_interval": 2}, {"val_check_interval": 3}, {"check_val_every_n_epoch": 2}]
)
def test_check_on_train_epoch_end_raises_only_if_it_changes_values(schedule, name, at_epoch_end):
    class RecordingEarlyStopping(callbacks.EarlyStopping):
        def _evaluate_stopping_criteria(self, current):
            values.append(current.item())
            return super()._evaluate_stopping_criteria(current)

    def run_with_callback(callback_class):
        callback = callback_class(name, patience=1, strict=False, check_on_train_epoch_end=at_epoch_end)
        trainer = lightning.Trainer(
            max_epochs=6, callbacks=callback, enable_checkpointing=False, **QUIET_OPTIONS | schedule
        )
        trainer.fit(make_module(TrainingMetricsMixin), train_loader, val_loader)
        return callback, trainer.global_step

    def get_default_values():
        callback = EarlyStopping(name, patience=1)
        lightning.Trainer(max_epochs=6, callbacks=callback, **QUIET_OPTIONS | schedule).fit(
            make_module(TrainingMetricsMixin), train_loader, val_loader
        )
        return [value for _, value in callback.stopper.history]

    values = []
    expected_steps = run_with_callback(RecordingEarlyStopping)[1]
    if values == get_default_values():
        callback, actual_steps = run_with_callback(EarlyStopping)
        assert ([value for _, value in callback.stopper.history], actual_steps) == (values, expected_steps)
    else:
        with pytest.raises(ValueError, match="would count other values"):
            run_with_callback(EarlyStopping)


@pytest.mark.parametrize("schedule", [{}, {"val_check_interval": 2}])
@pytest.mark.parametrize("patience", [2, 3, 5, 6])
def test_scheduler_warning_is_issued_only_if_rate_is_never_reduced(schedule, patience, recwarn):
    class ConstantLoss:
        def validation_step(self, batch, index):
            self.log("val_loss", 1.0)

        def on_validation_epoch_end(self):
            pass

        def on_train_batch_start(self, *args):
            learning_rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    learning_rates = []
    lightning.Trainer(
        max_epochs=9, callbacks=EarlyStopping(patience=patience), **QUIET_OPTIONS | schedule
    ).fit(make_module(ConstantLoss), train_loader, val_loader)
    scheduler_warnings = [
        warning for warning in recwarn if "ReduceLROnPlateau with patience=1" in str(warning.message)
    ]
    assert len(scheduler_warnings) == (min(learning_rates) == 0.01)
