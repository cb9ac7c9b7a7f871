"""Conflicts with other early stopping callbacks and with `ReduceLROnPlateau`."""

import re

import keras
import numpy as np
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.keras.helpers import KillAtEpoch, WeightRecorder, evaluate_metric, fit_model, make_model


@pytest.mark.parametrize("is_same_class", [False, True])
def test_restore_conflict_disables_default_and_raises_if_explicit(is_same_class):
    callback_type = EarlyStopping if is_same_class else keras.callbacks.EarlyStopping
    callbacks = [callback := EarlyStopping("loss"), callback_type(patience=3, restore_best_weights=True)]
    history = fit_model(model := make_model(), callbacks).history
    assert evaluate_metric(model) == pytest.approx(min(history["val_loss"]), rel=1e-5)
    assert (callback.restore_best_weights, callback.stopper.kept, callback.best) == (
        False,
        False,
        min(history["loss"]),
    )
    with pytest.raises(ValueError, match="restore_best_weights=False"):
        fit_model(make_model(), [EarlyStopping(restore_best_weights=True), callbacks[1], KillAtEpoch(0)])


@pytest.mark.parametrize("names", [("loss", "val_loss"), ("val_loss", "loss")])
def test_restore_conflict_between_defaults_favors_first_callback(names):
    recorder = WeightRecorder()
    fit_model(
        model := make_model(), [first := EarlyStopping(names[0]), second := EarlyStopping(names[1]), recorder]
    )
    np.testing.assert_equal(model.get_weights(), recorder.weights[first.best_epoch])
    assert first.best_epoch != second.best_epoch


@pytest.mark.parametrize("scheduler_patience", [0, 1, 3])
@pytest.mark.parametrize("patience", [1, 2, 3, 4])
def test_scheduler_warning_only_if_learning_rate_never_drops(scheduler_patience, patience, recwarn):
    constant_loss = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_loss=1.0))
    rates = []
    rate_recorder = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: rates.append(float(model.optimizer.learning_rate.numpy()))
    )
    fit_model(
        model := make_model(),
        [
            constant_loss,
            rate_recorder,
            keras.callbacks.ReduceLROnPlateau(patience=scheduler_patience),
            EarlyStopping(patience=patience),
        ],
    )
    messages = [str(warning.message) for warning in recwarn if "ReduceLROnPlateau" in str(warning.message)]
    assert len(messages) == (len(set(rates)) == 1)
    assert all(
        re.search(f"={patience} .*={scheduler_patience} .*={max(scheduler_patience, 1) + 1} or", text)
        for text in messages
    )


def test_second_fit_starts_new_run_after_disabled_restore():
    fit_model(
        model := make_model(),
        [callback := EarlyStopping(), keras.callbacks.EarlyStopping(restore_best_weights=True)],
    )
    fit_model(model, [callback], initial_epoch=14, epochs=16)
    assert (
        evaluate_metric(model) == pytest.approx(callback.best, rel=1e-5)
        and callback.stopper.evaluation_count == 2
    )


@pytest.mark.parametrize("delay_options", [{"start_from_epoch": 2}, {"warmup": 2}, {"min_evals": 5}])
def test_scheduler_warning_is_absent_if_stop_is_delayed(delay_options, recwarn):
    fit_model(
        make_model(),
        [keras.callbacks.ReduceLROnPlateau(patience=2), EarlyStopping(patience=1, **delay_options)],
        epochs=3,
    )
    assert not [warning for warning in recwarn if "ReduceLROnPlateau" in str(warning.message)]
