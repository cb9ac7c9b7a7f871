"""The Keras callback with `path_to_save` and `BackupAndRestore` at URLs."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest

from stopwatch_es.adapters.keras import EarlyStopping, restore
from tests.remote.helpers import LOSSES, PreemptionError, clear_working_directory, fail_uploads
from tests.remote.server import Fault


class ScriptedMetric(keras.callbacks.Callback):
    """Sets the model's weight to the epoch, and logs that epoch's entry of `LOSSES` as `score`."""

    def __init__(self, preemption_epoch):
        super().__init__()
        self.preemption_epoch = preemption_epoch
        self.epochs = []

    def on_epoch_end(self, epoch, logs):
        if epoch == self.preemption_epoch:
            raise PreemptionError
        self.model.set_weights([np.full((1, 1), epoch)])
        self.epochs.append(epoch)
        logs["score"] = LOSSES[epoch]


def make_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse")
    return model


def get_weight(model):
    return model.get_weights()[0].item()


def fit_model(model, path_to_save, *callbacks, preemption_epoch=None):
    """Return the early stopping callback and the epochs that ran."""
    metric = ScriptedMetric(preemption_epoch)
    callback = EarlyStopping("score", mode="min", patience=3, path_to_save=path_to_save)
    rows = np.ones((2, 1))
    model.fit(rows, rows, epochs=len(LOSSES), callbacks=[metric, callback, *callbacks], verbose=0)
    return callback, metric.epochs


@pytest.mark.parametrize("key", ["best.keras", "best.weights.h5"])
def test_object_restores_and_opens_with_keras(bucket, key):
    fit_model(make_model(), f"{bucket.url}/{key}")
    assert bucket.list_keys() == [key, f"{key}.stopwatch.json"]
    restore(restored := make_model(), f"{bucket.url}/{key}")
    Path(key).write_bytes(bucket.read_object(key))
    (downloaded := make_model()).load_weights(key)
    assert get_weight(restored) == get_weight(downloaded) == 1


@pytest.mark.parametrize("key", [None, "best.npz", "best.weights.h5"])
def test_fit_resumes_on_empty_disk(bucket, key):
    url, backup_url = key and f"{bucket.url}/{key}", f"{bucket.url}/backup"
    with pytest.raises(PreemptionError):
        fit_model(make_model(), url, keras.callbacks.BackupAndRestore(backup_url), preemption_epoch=3)
    clear_working_directory()
    callback, epochs = fit_model(model := make_model(), url, keras.callbacks.BackupAndRestore(backup_url))
    assert (epochs, callback.best_epoch, get_weight(model)) == ([3, 4], 1, 1)
    assert {name.removesuffix(".stopwatch.json") for name in bucket.list_keys()} == {key} - {None}
    assert os.listdir() == []


def test_failed_upload_is_raised_from_fit(server, bucket):
    url = f"{bucket.url}/best.weights.h5"
    with (
        server.intercept_requests(fail_uploads(Fault.DENY, "best.weights.h5")),
        pytest.raises(PermissionError, match=url),
    ):
        fit_model(make_model(), url)
