"""How the Keras callback finds its metric and infers the mode."""

import keras
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.keras.helpers import (
    EMA_OPTIONS,
    KernelShrinker,
    KillAtEpoch,
    evaluate_metric,
    fit_model,
    fit_on_noise,
    make_batch_norm_model,
    make_model,
)
from tests.adapters.regression_data import x, y


@pytest.mark.parametrize("name", ["dice", "fit"])
def test_mode_comes_from_compiled_metric(name):
    model = make_model(metrics=[keras.losses.MeanAbsoluteError(name=name)])
    history = fit_model(model, [callback := EarlyStopping(f"val_{name}")], epochs=6).history
    assert evaluate_metric(model, name) == pytest.approx(min(history[f"val_{name}"])) == callback.best


def test_mode_inference_raises_for_unknown_metric():
    def fit_quality(true, predicted):
        return keras.ops.mean(true * predicted)

    with pytest.raises(ValueError, match="set mode"):
        fit_model(make_model(metrics=[fit_quality]), [EarlyStopping("val_fit_quality"), KillAtEpoch(1)])


def test_late_metric_raises_if_weights_were_swapped_back():
    def run_fit(*other_callbacks):
        rmse_logger = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: logs.update(val_rmse=logs["val_loss"] ** 0.5)
        )
        fit_model(
            model := make_model(**EMA_OPTIONS),
            [*other_callbacks, rmse_logger, callback := EarlyStopping("val_rmse")],
        )
        assert evaluate_metric(model) ** 0.5 == pytest.approx(callback.best, rel=1e-5)

    run_fit(), run_fit(keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
    with pytest.raises(ValueError, match="which weights scored it"):
        run_fit(keras.callbacks.SwapEMAWeights(), KillAtEpoch(1))


def test_mode_comes_from_metric_of_named_output():
    outputs = {name: keras.layers.Dense(1, "sigmoid", name=name) for name in "ab"}
    model = keras.Model(row := keras.Input((8,)), {name: layer(row) for name, layer in outputs.items()})
    model.compile("adam", dict.fromkeys("ab", "mse"), metrics={"a": [keras.losses.Huber(name="dice")]})
    callback, labels = EarlyStopping("val_a_dice"), dict.fromkeys("ab", y)
    model.fit(x, labels, validation_data=(x, labels), callbacks=[callback], verbose=0)
    assert callback.stopper.mode == "min"


def test_mode_inference_raises_if_class_and_name_conflict():
    class PeakSignalToNoise(keras.metrics.MeanSquaredError):
        _direction = "down"

    with pytest.raises(ValueError, match="set mode"):
        fit_model(
            make_model(metrics=[PeakSignalToNoise(name="psnr")]), [EarlyStopping("val_psnr"), KillAtEpoch(1)]
        )


def test_missing_validation_data_raises_unless_callback_reports_metric():
    def run_fit(*callbacks):
        return fit_model(make_model(), list(callbacks), validation_data=None, epochs=3)

    with pytest.raises(ValueError, match="this fit has no validation data"):
        run_fit(KillAtEpoch(0), keras.callbacks.TerminateOnNaN(), EarlyStopping())
    with pytest.raises(ValueError, match="'val_loss', which is not reported"):
        run_fit(KernelShrinker(), EarlyStopping(), KillAtEpoch(1))
    with pytest.warns(UserWarning, match="observed no 'val_loss'"):
        run_fit(EarlyStopping(strict=False))
    run_fit(
        keras.callbacks.LambdaCallback(on_epoch_end=lambda n, logs: logs.update(val_loss=n)),
        callback := EarlyStopping(),
    )
    assert callback.stopper.history == [(0, 0), (1, 1), (2, 2)]


def test_missing_metric_raises_at_first_validation():
    with pytest.raises(ValueError, match="are: loss, val_loss"):
        fit_on_noise(make_batch_norm_model(), EarlyStopping("f1"), validation_freq=2, epochs=2)


def test_monitor_assigned_during_fit_gets_its_mode():
    def switch_monitor(epoch, logs):
        if epoch == 2:
            callback.monitor = "val_r2_score"

    model, callback = make_model(metrics=[keras.metrics.R2Score()]), EarlyStopping()
    switcher = keras.callbacks.LambdaCallback(on_epoch_begin=switch_monitor)
    scores = fit_model(model, [switcher, callback], epochs=6).history["val_r2_score"]
    assert (callback.mode, callback.best) == ("max", max(scores[2:]))
    assert evaluate_metric(model, "r2_score") == pytest.approx(callback.best)
