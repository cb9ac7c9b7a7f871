"""Behavior that is specific to a Keras backend."""

import tracemalloc

import keras
import numpy as np
import pytest

from stopwatch_es.adapters.keras import EarlyStopping, restore
from tests.adapters.keras.helpers import (
    VALIDATION_DATA,
    evaluate_metric,
    fit_model,
    fit_on_noise,
    make_model,
)
from tests.adapters.regression_data import x

requires_jax = pytest.mark.skipif(keras.config.backend() != "jax", reason="needs the JAX backend")


@requires_jax
@pytest.mark.parametrize("parallelism", ["data", "model"])
def test_jax_fit_on_two_devices_restores_best(parallelism):
    distribution = keras.distribution
    devices = distribution.list_devices("cpu")
    layout = distribution.LayoutMap(distribution.DeviceMesh((1, 2), ["batch", "model"], devices))
    layout["wide.*kernel"] = (None, "model")
    strategy = (
        distribution.DataParallel(devices=devices)
        if parallelism == "data"
        else distribution.ModelParallel(layout_map=layout)
    )
    with strategy.scope():
        wide = keras.layers.Dense(600, "relu", name="wide")
        model = keras.Sequential([keras.Input((8,)), wide, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.03), "mse")
        fit_model(model, [callback := EarlyStopping(patience=2)])
        assert evaluate_metric(model) == pytest.approx(callback.best, rel=1e-5) and callback.stopped_epoch
        assert len(wide.kernel.value.devices()) == 2


@requires_jax
@pytest.mark.parametrize("step", [5, 6], ids=["an epoch's first step", "a later one"])
def test_jax_model_predicts_after_ctrl_c_and_restore(step):
    def train_or_interrupt(*arguments):
        steps.append(train(*arguments))
        if len(steps) == step:
            raise KeyboardInterrupt
        return steps[-1]

    model, steps = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0.2), make_model()]), []
    model.compile("adam", "mse")
    model.make_train_function()
    train, model.train_function = model.train_function, train_or_interrupt
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, [callback := EarlyStopping()])
    callback.restore()
    error = np.mean((model.predict(VALIDATION_DATA[0], verbose=0) - VALIDATION_DATA[1]) ** 2)
    assert evaluate_metric(model) == pytest.approx(callback.best, rel=1e-5) == error


@pytest.mark.skipif(keras.config.backend() != "torch", reason="only that backend wraps torch modules")
@pytest.mark.parametrize("path", [None, "best.npz", "best.weights.h5"])
def test_torch_module_buffers_are_restored(path):
    from torch import nn

    class TorchWrapperModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))

        def call(self, rows, training=False):
            return self.net(rows)

    def make_wrapper_model():
        keras.utils.set_random_seed(0)
        (model := TorchWrapperModel()).compile(keras.optimizers.Adam(0.03), "mse")
        return model

    fit_model(model := make_wrapper_model(), [callback := EarlyStopping(patience=3, path_to_save=path)])
    assert evaluate_metric(model) == pytest.approx(callback.best, rel=1e-5) and callback.stopped_epoch
    if path:
        (new_model := make_wrapper_model())(x)
        restore(new_model, path)
        assert evaluate_metric(new_model) == evaluate_metric(model)


@pytest.mark.skipif(keras.config.backend() == "jax", reason="numpy views all of its arrays on a CPU")
@pytest.mark.parametrize("monitor", ["val_loss", "loss"])
def test_memory_peaks_at_two_copies_if_numpy_cannot_view_weights(monitor):
    layers = [keras.layers.Dense(300, dtype="bfloat16") for _ in range(20)]
    (model := keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])).compile("sgd", "mse")
    fit_on_noise(model, epochs=1)
    callback, size = EarlyStopping(monitor), sum(array.nbytes for array in model.get_weights())
    tracemalloc.start()
    fit_on_noise(
        model,
        keras.callbacks.LambdaCallback(on_epoch_end=lambda n, logs: logs.update({monitor: -n})),
        callback,
        epochs=3,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 < peak / size < 2.6
    assert [array.tobytes() for array in callback.best_weights] == [
        array.tobytes() for array in model.get_weights()
    ]
