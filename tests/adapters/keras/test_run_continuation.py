"""Which changes between two Keras fits start a new run."""

import keras
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.keras.helpers import VALIDATION_DATA, evaluate_metric, fit_model, make_model


def make_scaled_loss(factor):
    return lambda true, predicted: factor * keras.ops.mean((true - predicted) ** 2, axis=-1)


FIRST_LOSSES = {
    "another lambda": lambda: lambda true, predicted: keras.ops.abs(true - predicted),
    "another tensor": lambda: make_scaled_loss(keras.ops.convert_to_tensor(1.0)),
    "the same, by full name": lambda: "mse",
}


SECOND_COMPILES = {
    "the same, by full name": lambda: {"loss": "mean_squared_error"},
    "the same": lambda: {"loss": make_scaled_loss(1)},
    "unfrozen, with no regularizer": lambda: {"loss": make_scaled_loss(1)},
    "unfrozen": lambda: {"loss": make_scaled_loss(1)},
    "another loss": lambda: {"loss": keras.losses.Huber(9.0)},
    "another setting": lambda: {"loss": make_scaled_loss(9)},
    "another lambda": lambda: {"loss": lambda true, predicted: 9 * keras.ops.abs(true - predicted)},
    "another tensor": lambda: {"loss": make_scaled_loss(keras.ops.convert_to_tensor(9.0))},
    "other weights": lambda: {"loss": make_scaled_loss(1), "loss_weights": [9.0]},
}


@pytest.mark.parametrize(
    ("change", "transfer"),
    [(change, "same callback") for change in SECOND_COMPILES]
    + [("unfrozen", "state_dict"), ("the same", "state_dict")],
)
def test_run_continues_only_with_equivalent_loss(change, transfer):
    keras.utils.set_random_seed(0)
    penalty = None if "no regularizer" in change else keras.regularizers.L2(0.5)
    base = keras.layers.Dense(16, kernel_regularizer=penalty)
    model = keras.Sequential([keras.Input((8,)), base, keras.layers.Dense(1)])
    base.trainable = False
    model.compile("sgd", FIRST_LOSSES.get(change, lambda: make_scaled_loss(1))())
    fit_model(model, [callback := EarlyStopping()], epochs=2)
    if transfer == "state_dict":
        state = callback.state_dict()
        (callback := EarlyStopping()).load_state_dict(state)
    base.trainable = change.startswith("unfrozen")
    model.compile(keras.optimizers.SGD(0.001), **SECOND_COMPILES[change]())
    values = fit_model(model, [callback], initial_epoch=2, epochs=4).history["val_loss"]
    continues_run = change in ("the same", "the same, by full name", "unfrozen, with no regularizer")
    assert callback.stopper.evaluation_count == (4 if continues_run else 2)
    assert evaluate_metric(model) == pytest.approx(callback.best, rel=1e-5) and (
        continues_run or callback.best == min(values)
    )


@pytest.mark.parametrize("name", ["val_loss", "val_mae", "loss"])
@pytest.mark.parametrize("change", ["a copy", "other labels", "other rows", "fewer rows"])
def test_run_continues_only_with_same_validation_data(change, name):
    rows, labels = VALIDATION_DATA
    second = {
        "a copy": (rows.copy(), labels.copy()),
        "other labels": (rows, labels + 9),
        "other rows": (rows * 9, labels),
        "fewer rows": (rows[:9], labels[:9]),
    }[change]
    model, callback = make_model(metrics=["mae"]), EarlyStopping(name)
    first = fit_model(model, [callback], epochs=2).history[name]
    values = fit_model(model, [callback], initial_epoch=2, epochs=4, validation_data=second).history[name]
    expected_values = first + values if change == "a copy" and name != "loss" else values
    assert [value for _, value in callback.stopper.history] == expected_values
    if name != "loss":
        scores = model.evaluate(*second, batch_size=64, verbose=0, return_dict=True)
        assert scores[name.removeprefix("val_")] == pytest.approx(min(expected_values), rel=1e-5)


def test_run_restarts_if_layers_change():
    fit_model(model := make_model(), [callback := EarlyStopping()], epochs=2)
    model.add(keras.layers.Dense(1))
    model.compile("sgd", "mse")
    fit_model(model, [callback], initial_epoch=2, epochs=4)
    assert [step for step, _ in callback.stopper.history] == [2, 3]
