"""The files that the Keras callback writes for `path_to_save`."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import keras
import numpy as np
import pytest

from stopwatch_es import describe
from stopwatch_es.adapters.keras import EarlyStopping, restore
from stopwatch_es.savers.async_writer import AsyncWriter
from tests.adapters.keras.helpers import (
    PATHS,
    KillAtEpoch,
    ScriptedMetric,
    WeightRecorder,
    evaluate_metric,
    evaluate_noise_loss,
    fit_and_assert_best,
    fit_model,
    fit_on_noise,
    make_batch_norm_model,
    make_model,
)
from tests.adapters.scenarios import KilledError
from tests.support import stall_fsync


@pytest.mark.parametrize("path", PATHS[1:])
def test_file_loads_into_new_model(path):
    callback = fit_and_assert_best("SwapEMAWeights", path=path)
    new_model = make_model(is_adapted=False)
    # This compiles the model with the wrong statistics.
    assert evaluate_metric(new_model) != pytest.approx(callback.best)
    assert restore(new_model, path) == describe(path) == (callback.best, callback.best_epoch, "min", True)
    assert evaluate_metric(new_model) == pytest.approx(callback.best, rel=1e-5)
    if path.endswith(".keras"):
        assert evaluate_metric(keras.saving.load_model(path)) == pytest.approx(callback.best, rel=1e-5)
    if path.endswith(".h5"):
        (new_model := make_model(is_adapted=False)).load_weights(path)
        assert evaluate_metric(new_model) == pytest.approx(callback.best, rel=1e-5)


@pytest.mark.parametrize("path", PATHS[2:])
def test_keras_file_does_not_affect_training(path):
    curves = [
        fit_model(make_model(), [EarlyStopping(path_to_save=name)], epochs=4).history for name in (None, path)
    ]
    assert curves[0] == curves[1]


def test_restore_leaves_mismatched_model_unchanged():
    fit_and_assert_best("nothing", path="best.npz")
    other_model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Normalization(), *map(keras.layers.Dense, (64, 2))]
    )
    before = other_model.get_weights()
    with pytest.raises(ValueError, match="do not fit this model, which is unchanged"):
        restore(other_model, "best.npz")
    np.testing.assert_equal(other_model.get_weights(), before)


@pytest.mark.parametrize("path", PATHS[1:])
def test_deleted_file_is_rewritten_from_memory(path):
    def worsen_loss_and_delete_file(epoch, logs):
        logs["val_loss"] += 99 * epoch
        if epoch == 2:
            callback.saver.flush()
            os.remove(path)

    callback = EarlyStopping(patience=3, path_to_save=path)
    fit_model(
        model := make_model(),
        [keras.callbacks.LambdaCallback(on_epoch_end=worsen_loss_and_delete_file), callback],
    )
    assert restore(new_model := make_model(), path).step == 0
    assert evaluate_metric(new_model) == evaluate_metric(model) == pytest.approx(callback.best, rel=1e-5)


def make_lora_model():
    (model := make_model()).layers[1].enable_lora(2)
    model.compile(keras.optimizers.Adam(0.03), "mse")
    return model


@pytest.mark.parametrize("path", PATHS[2:])
@pytest.mark.parametrize("killed_in", [None, 3])
def test_lora_adapters_are_restored_with_keras_file(path, killed_in):
    recorder = WeightRecorder()
    for killer in [KillAtEpoch(killed_in), KillAtEpoch(None)][: 1 + bool(killed_in)]:
        model, callback = make_lora_model(), EarlyStopping(patience=None, path_to_save=path)
        loss_override = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda n, logs: logs.update(val_loss=abs(n - 1))
        )
        with suppress(KilledError):
            fit_model(
                model,
                [loss_override, callback, recorder, keras.callbacks.BackupAndRestore("backup"), killer],
                epochs=5,
            )
    np.testing.assert_equal(model.get_weights(), recorder.weights[1])


def test_lora_resume_raises_if_best_is_only_in_keras_file():
    fit_model(model := make_lora_model(), [first := EarlyStopping(path_to_save="best.keras")], epochs=1)
    del (state := first.state_dict())["saver"]["weights"]  # as release 0.2 stored it
    (callback := EarlyStopping(path_to_save="best.keras")).load_state_dict(state)
    with pytest.raises(ValueError, match="merged LoRA's adapters"):
        fit_model(model, [callback, KillAtEpoch(0)])


def test_npz_file_and_restore_give_best_after_ctrl_c():
    model, callback = make_batch_norm_model(), EarlyStopping("val_error", path_to_save="best.npz")
    with pytest.raises(KeyboardInterrupt):
        fit_on_noise(model, scripted_metric := ScriptedMetric([3, 1, 2, KeyboardInterrupt]), callback)
    callback.restore()
    assert evaluate_noise_loss(model) == scripted_metric.losses[1]
    with np.load("best.npz") as file:
        (new_model := make_batch_norm_model()).set_weights([file[name] for name in file.files])
    assert evaluate_noise_loss(new_model) == scripted_metric.losses[1]


@pytest.fixture(params=PATHS[2:])
def keras_file_run(request):
    """Yield a callback in a fit, its path, and a function that observes a loss with a bias of that value."""

    def observe_loss(loss):
        model.set_weights([np.zeros((1, 1)), np.full(1, loss)])
        callback.stopper.should_stop(loss, model)

    callback = EarlyStopping(path_to_save=request.param)
    callback.set_model(model := make_linear_model())
    callback.on_train_begin()
    with callback.stopper:
        yield callback, request.param, observe_loss
    assert sorted(os.listdir()) == [request.param, f"{request.param}.stopwatch.json"]


def make_linear_model():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def read_bias(path):
    record = restore(model := make_linear_model(), path)
    assert record.value == model.get_weights()[1].item()
    return record.value


def test_keras_file_is_committed_in_background(keras_file_run):
    callback, path, observe_loss = keras_file_run
    observe_loss(9), callback.saver.flush()
    with stall_fsync():
        for loss in (8, 7, 6, 5, 20):
            observe_loss(loss)
        assert read_bias(path) == 9
        assert len(list(Path().glob(".stopwatch-*.tmp"))) <= 3  # the active job has two, the queued job one
    callback.state_dict()
    assert read_bias(path) == 5 == callback.stopper.load()[1].item()
    assert not list(Path().glob(".stopwatch-*.tmp"))


def test_failed_commit_of_keras_file_is_raised_and_retried(keras_file_run, monkeypatch):
    callback, path, observe_loss = keras_file_run
    observe_loss(9), callback.saver.flush()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
        observe_loss(8)
        with pytest.raises(OSError, match=f"Input/output error.*{path}"):
            callback.saver.flush()
    assert (read_bias(path), callback.stopper.load()[1].item()) == (9, 8)
    observe_loss(20), callback.saver.flush()
    assert read_bias(path) == 8


def test_failed_keras_write_keeps_previous_best(keras_file_run, monkeypatch):
    callback, path, observe_loss = keras_file_run
    observe_loss(9), callback.saver.flush()
    for name in ("save", "save_weights"):
        monkeypatch.setattr(keras.Model, name, Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(OSError, match=f"No space left.*{path}"):
        observe_loss(8)
    assert read_bias(path) == 9 == callback.best == callback.stopper.load()[1].item()


def test_keras_file_is_committed_without_hard_links(keras_file_run, monkeypatch):
    callback, path, observe_loss = keras_file_run
    monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    observe_loss(9), callback.saver.flush()
    assert read_bias(path) == 9


@pytest.mark.parametrize("name", ["link", "fsync", "replace"])
def test_state_dict_in_signal_handler_commits_keras_file(keras_file_run, monkeypatch, name):
    callback, path, observe_loss = keras_file_run

    def call_after_handler(*arguments):
        monkeypatch.setattr(os, name, function)
        callback.state_dict()
        biases.append(read_bias(path))
        return function(*arguments)

    biases, function = [], getattr(os, name)
    observe_loss(9), callback.saver.flush()
    monkeypatch.setattr(AsyncWriter, "_start_thread", lambda self: None)  # the caller of `flush` writes
    monkeypatch.setattr(os, name, call_after_handler)
    observe_loss(8), callback.saver.flush()
    assert biases == [8] == [read_bias(path)]


@pytest.mark.parametrize("name", PATHS[1:])
def test_file_is_saved_to_url(name, tmp_path):
    url = f"memory://{tmp_path.name}/{name}"
    callback = fit_and_assert_best("SwapEMAWeights", path=url)
    assert restore(new_model := make_model(), url).step == callback.best_epoch
    assert evaluate_metric(new_model) == pytest.approx(callback.best, rel=1e-5)
    assert os.listdir() == []
