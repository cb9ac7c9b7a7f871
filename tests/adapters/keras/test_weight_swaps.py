"""Keras fits in which an EMA or a callback modifies the weights around validation."""

import keras
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.keras.helpers import (
    EMA_OPTIONS,
    WEIGHT_FEATURES,
    evaluate_metric,
    fit_and_assert_best,
    fit_model,
    make_model,
)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("feature", WEIGHT_FEATURES)
def test_restore_gives_validated_weights_if_feature_modifies_them(feature, is_first):
    callback = fit_and_assert_best(feature, is_first)
    assert callback.best < callback.stopper.history[-1][1]


def test_snapshot_includes_offset_calibrated_at_validation_end():
    class OffsetCalibrator(keras.callbacks.Callback):
        def on_test_end(self, logs=None):
            self.model.layers[0].count.assign(len(callback.stopper.history) + 100)

    model, callback = make_model(**EMA_OPTIONS), EarlyStopping(patience=2)
    fit_model(model, [keras.callbacks.SwapEMAWeights(), OffsetCalibrator(), callback])
    assert (evaluate_metric(model), model.layers[0].count.numpy()) == (
        pytest.approx(callback.best),
        callback.best_epoch + 100,
    )


def test_subclass_may_override_on_epoch_begin_without_super():
    class EpochBeginOverride(EarlyStopping):
        def on_epoch_begin(self, epoch, logs=None):
            pass

    callback, model = EpochBeginOverride(start_from_epoch=1, patience=2), make_model(**EMA_OPTIONS)
    fit_model(model, [keras.callbacks.SwapEMAWeights(), callback])
    assert evaluate_metric(model) == pytest.approx(callback.best, rel=1e-5)
