"""Models, data and callbacks for real Keras fits, on the backend that KERAS_BACKEND names."""

import keras
import numpy as np
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.regression_data import TRAIN_ROW_COUNT, x, y
from tests.adapters.scenarios import KilledError

VALIDATION_DATA = x[TRAIN_ROW_COUNT:], y[TRAIN_ROW_COUNT:]


PATHS = [None, "best.npz", "best.keras", "best.weights.h5"]


def make_model(is_adapted=True, metrics=None, **optimizer):
    keras.utils.set_random_seed(0)
    normalization = keras.layers.Normalization()
    model = keras.Sequential(
        [keras.Input((8,)), normalization, keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    )
    if is_adapted:
        normalization.set_weights([np.full(8, 0.5), np.full(8, 2.0), np.array(1)])
        normalization.finalize_state()
    model.compile(keras.optimizers.Adam(0.03, **optimizer), "mse", metrics=metrics)
    return model


def evaluate_metric(model, name="loss"):
    return model.evaluate(*VALIDATION_DATA, batch_size=64, verbose=0, return_dict=True)[name]


class KernelShrinker(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch >= 1:
            kernel = self.model.layers[-1].kernel
            kernel.assign(kernel.numpy() * 0.9)


class KillAtEpoch(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise KilledError


EMA_OPTIONS = {"use_ema": True, "ema_momentum": 0.7}


WEIGHT_FEATURES = {  # the callbacks, and the optimizer's options
    "nothing": lambda: ([], {}),
    "EMA": lambda: ([], EMA_OPTIONS),
    "EMA written back": lambda: ([], EMA_OPTIONS | {"ema_overwrite_frequency": 6}),
    "SwapEMAWeights": lambda: ([keras.callbacks.SwapEMAWeights()], EMA_OPTIONS),
    "SwapEMAWeights on epochs": lambda: ([keras.callbacks.SwapEMAWeights(swap_on_epoch=True)], EMA_OPTIONS),
    "shrinking after validation": lambda: ([KernelShrinker()], {}),
}


def fit_model(model, callbacks, **options):
    options = {
        "epochs": 14,
        "batch_size": 8,
        "validation_batch_size": 64,
        "validation_data": VALIDATION_DATA,
    } | options
    return model.fit(
        x[:TRAIN_ROW_COUNT], y[:TRAIN_ROW_COUNT], callbacks=callbacks, shuffle=False, verbose=0, **options
    )


def fit_and_assert_best(feature, is_first=False, path=None):
    other_callbacks, optimizer = WEIGHT_FEATURES[feature]()
    model, callback = make_model(**optimizer), EarlyStopping(patience=3, path_to_save=path)
    history = fit_model(
        model, [callback, *other_callbacks] if is_first else [*other_callbacks, callback]
    ).history["val_loss"]
    assert evaluate_metric(model) == pytest.approx(min(history), rel=1e-5)
    return callback


class WeightRecorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.weights = {}

    def on_epoch_end(self, epoch, logs=None):
        self.weights[epoch] = self.model.get_weights()


generator = np.random.default_rng(0)


noise_x, noise_y = (
    generator.normal(size=(64, 4)).astype("float32"),
    generator.normal(size=64).astype("float32"),
)


NOISE_VALIDATION_DATA = noise_x[32:], noise_y[32:]


def make_batch_norm_model(dtype=None, **optimizer):
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((4,)),
        keras.layers.Dense(32, "relu", dtype=dtype),
        keras.layers.BatchNormalization(),
    ]
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05, **optimizer), "mse")
    return model


class ScriptedMetric(keras.callbacks.Callback):
    """Reports a given curve as `val_error`, and records each validation's real loss."""

    def __init__(self, curve):
        super().__init__()
        self.curve, self.losses = iter(curve), []

    def on_epoch_end(self, epoch, logs):
        if "val_loss" in logs:
            self.losses.append(logs["val_loss"])
            logs["val_error"] = value = next(self.curve)
            if value is KeyboardInterrupt:
                raise value


def fit_on_noise(model, *callbacks, epochs=30, **options):
    return model.fit(
        noise_x[:32],
        noise_y[:32],
        validation_data=NOISE_VALIDATION_DATA,
        epochs=epochs,
        callbacks=list(callbacks),
        verbose=0,
        **options,
    )


def evaluate_noise_loss(model):
    return model.evaluate(*NOISE_VALIDATION_DATA, verbose=0)
