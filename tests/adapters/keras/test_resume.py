"""Resuming a Keras fit from a `state_dict` or from `BackupAndRestore`."""

import os

import keras
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.keras.helpers import (
    KillAtEpoch,
    ScriptedMetric,
    evaluate_metric,
    evaluate_noise_loss,
    fit_and_assert_best,
    fit_model,
    fit_on_noise,
    make_batch_norm_model,
    make_model,
)
from tests.adapters.scenarios import KilledError
from tests.support import use_temporary_directory


@pytest.mark.parametrize("path", [None, "best.npz"])
@pytest.mark.parametrize("epochs_before_stop", [2, 0], ids=["before the stop", "at the stop"])
def test_resume_from_backup_matches_uninterrupted_fit(path, epochs_before_stop):
    class KillAtEpochEnd(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == uninterrupted.stopped_epoch - epochs_before_stop:
                raise KilledError

    def run_fit(*extra_callbacks):
        model, callback = make_model(), EarlyStopping(patience=3, path_to_save=path)
        fit_model(model, [keras.callbacks.BackupAndRestore("backup"), callback, *extra_callbacks])
        return evaluate_metric(model), str(callback.stopper), callback.best_epoch

    with use_temporary_directory():
        uninterrupted = fit_and_assert_best("nothing")
    with pytest.raises(KilledError):
        run_fit(KillAtEpochEnd())
    assert run_fit() == (
        pytest.approx(uninterrupted.best),
        str(uninterrupted.stopper),
        uninterrupted.best_epoch,
    )
    assert os.listdir() == [path] * bool(path)


@pytest.mark.parametrize("path", [None, "other.npz"])
def test_kept_backup_of_finished_fit_does_not_stop_new_callback(path):
    def run_fit(callback, **options):
        callbacks = [keras.callbacks.BackupAndRestore("backup", delete_checkpoint=False), callback]
        return fit_model(model, callbacks, epochs=40, **options).epoch

    model = make_model()
    epochs = run_fit(first := EarlyStopping(patience=2))
    assert len(run_fit(second := EarlyStopping(patience=2, path_to_save=path), initial_epoch=len(epochs))) > 2
    assert evaluate_metric(model) == pytest.approx(second.best) and (path or second.best <= first.best)


def test_resume_separates_states_of_callbacks_on_same_metric():
    def make_callback_pair():
        return [EarlyStopping(patience=None), EarlyStopping(patience=None, restore_best_weights=False)]

    with pytest.raises(KilledError):
        fit_model(
            make_model(), [keras.callbacks.BackupAndRestore("backup"), *make_callback_pair(), KillAtEpoch(13)]
        )
    fit_model(
        model := make_model(),
        [keras.callbacks.BackupAndRestore("backup"), *(resumed := make_callback_pair())],
    )
    assert resumed[0].best_epoch < 13 and evaluate_metric(model) == pytest.approx(resumed[0].best, rel=1e-5)


def test_resume_continues_run_and_reuse_starts_new_run():
    model, callback = make_batch_norm_model(), EarlyStopping("val_error", patience=2)
    fit_on_noise(model, scripted_metric := ScriptedMetric([1, 2, 3]), callback)
    (resumed := EarlyStopping("val_error", patience=3)).load_state_dict(callback.state_dict())
    assert fit_on_noise(model, ScriptedMetric([9, 8]), resumed, initial_epoch=3).epoch == [3]
    assert evaluate_noise_loss(model) == scripted_metric.losses[0]
    fit_on_noise(model, ScriptedMetric([9, 8, 7, 6]), callback, epochs=4)
    assert callback.best == 6
