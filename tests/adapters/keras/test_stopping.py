"""When a Keras fit stops, and which weights it ends on."""

import random

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.keras.helpers import (
    ScriptedMetric,
    evaluate_noise_loss,
    fit_model,
    fit_on_noise,
    make_batch_norm_model,
    make_model,
)
from tests.core.adapt.helpers import FakeModel


@pytest.mark.parametrize("options", [{}, {"judge_start": True}, {"path_to_save": "best.keras"}])
def test_random_state_after_fit_matches_keras_callback(options):
    def draw_after_fit(callback):
        keras.utils.clear_session()
        fit_model(make_model(), [callback], epochs=2)
        return random.random(), np.random.rand(), keras.initializers.GlorotUniform().seed

    assert draw_after_fit(EarlyStopping(**options)) == draw_after_fit(
        keras.callbacks.EarlyStopping(patience=10)
    )


def test_plot_labels_metric_and_unit():
    fit_model(make_model(), [callback := EarlyStopping(judge_start=True)], epochs=2)
    assert "warm-up" not in callback.plot().get_legend_handles_labels()[1]
    assert (callback.plot().get_xlabel(), callback.plot().get_ylabel()) == (
        "epoch",
        "val_loss (lower is better)",
    )


@pytest.mark.parametrize("ending", ["patience", "epochs", "another callback", "ema", "bfloat16"])
def test_fit_ends_on_best_weights(ending):
    model = make_batch_norm_model("bfloat16" if ending == "bfloat16" else None, use_ema=ending == "ema")
    callback = EarlyStopping(patience=None if ending in ("epochs", "another callback") else 3)
    other_callbacks = [keras.callbacks.EarlyStopping(patience=3)] * (ending == "another callback")
    history = fit_on_noise(model, callback, *other_callbacks).history["val_loss"]
    assert evaluate_noise_loss(model) == callback.best == min(history) < history[-1]
    assert (callback.best_epoch, callback.stopped_epoch) == (
        np.argmin(history),
        len(history) - 1 if callback.stopper.patience else 0,
    )


def test_patience_counts_validations_with_validation_freq():
    callback = EarlyStopping("val_error", 0, 2)
    assert (
        len(
            fit_on_noise(
                make_batch_norm_model(), ScriptedMetric([1, 2, 3, 4]), callback, validation_freq=2
            ).epoch
        )
        == 6
    )


def test_fake_model_is_stopped_and_restored():
    callback, model = EarlyStopping(patience=2), FakeModel()
    callback.set_model(model)
    callback.on_train_begin()
    for epoch, value in enumerate([3, 1, 2, 2]):
        model.w[:] = epoch
        callback.on_epoch_end(epoch, {"val_loss": value})
    callback.on_train_end()
    assert (model.stop_training, model.w[0]) == (True, 1)


@pytest.fixture(scope="module")
def model():
    return make_batch_norm_model()


@given(
    curve=st.lists(st.integers(-16, 16).map(lambda n: n / 8), min_size=1, max_size=20),
    options=st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "patience": st.integers(0, 4),
            "min_delta": st.sampled_from([0, 0.125, 0.5]),
            "start_from_epoch": st.integers(0, 3),
        }
    ),
)
def test_stop_epoch_matches_keras_callback(model, curve, options):
    def find_stop_epoch(callback):
        model.stop_training = False
        callback.set_model(model)
        callback.on_train_begin()
        for epoch, value in enumerate(curve):
            callback.on_epoch_end(epoch, {"val_loss": value})
            if model.stop_training:
                return epoch, callback.stopped_epoch

    assert find_stop_epoch(EarlyStopping(**options)) == find_stop_epoch(
        keras.callbacks.EarlyStopping(**options)
    )
