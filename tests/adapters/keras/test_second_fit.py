"""Second fits and resumes under Keras, whose best is kept only if it is still comparable."""

import os
from contextlib import suppress

import keras
import numpy as np
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.scenarios import KilledError


def make_data(*targets):
    return np.ones((len(targets), 1), "float32"), np.array(targets, "float32")[:, None]


class Dataset(keras.utils.PyDataset):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return make_data(self.target)


VALIDATION_OPTIONS = {
    "arrays": lambda target: {"validation_data": make_data(target)},
    "dataset": lambda target: {"validation_data": Dataset(target)},
    "tensors": lambda target: {"validation_data": tuple(map(keras.ops.convert_to_tensor, make_data(target)))},
    "sample weights": lambda target: {
        "validation_data": (*make_data(1, 7), np.array([target == 1, target == 7], "float32"))
    },
}


def make_model(loss="mse"):
    """Its one weight is 4, 6, 7, 7.5 and so on after each epoch on the target 8."""
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
    )
    model.compile(keras.optimizers.SGD(0.25), loss)
    return model


def get_weight(model):
    return model.get_weights()[0].item()


def fit_epochs(model, callbacks, epochs, target=8, **options):
    options |= {"initial_epoch": epochs.start, "epochs": epochs.stop, "callbacks": callbacks, "verbose": 0}
    return model.fit(*make_data(target), **options).history


def raise_at_epoch(failing_epoch):
    def check_epoch(epoch, logs):
        if epoch == failing_epoch:
            raise KilledError

    return keras.callbacks.LambdaCallback(on_epoch_begin=check_epoch)


@pytest.mark.parametrize("data_type", VALIDATION_OPTIONS)
@pytest.mark.parametrize(("second_target", "expected_epoch", "expected_weight"), [(1, 0, 4), (7, 4, 7)])
def test_second_fit_keeps_best_only_on_same_data(data_type, second_target, expected_epoch, expected_weight):
    model, callback = make_model(), EarlyStopping()
    fit_epochs(model, [callback], range(3), **VALIDATION_OPTIONS[data_type](1))
    fit_epochs(model, [callback], range(3, 6), **VALIDATION_OPTIONS[data_type](second_target))
    assert (callback.best_epoch, get_weight(model)) == (expected_epoch, expected_weight)


def test_second_fit_on_same_data_keeps_its_file():
    model, callback = make_model(), EarlyStopping(path_to_save="best.npz")
    for epochs in (range(2), range(2, 4)):
        fit_epochs(model, [callback], epochs, validation_data=make_data(1))
    assert os.listdir() == ["best.npz"]


def test_second_fit_on_training_metric_starts_new_run():
    model, callback = make_model(), EarlyStopping("loss")
    fit_epochs(model, [callback], range(3), target=1)
    losses = fit_epochs(model, [callback], range(3, 5), target=1, class_weight={1: 0.5})["loss"]
    assert [value for _, value in callback.stopper.history] == losses


def test_second_fit_does_not_consume_validation_generator():
    def get_losses(callback):
        model, batches = make_model(), (make_data(target) for target in range(99))
        options = {"validation_data": batches, "validation_steps": 1}
        fit_epochs(model, [callback], range(1), **options)
        return fit_epochs(model, [callback], range(1, 3), **options)["val_loss"]

    assert get_losses(EarlyStopping()) == get_losses(keras.callbacks.EarlyStopping(patience=10))


@pytest.mark.parametrize(
    ("restores", "second_target", "expected_epoch"), [(True, 1, 0), (True, 7, 4), (False, 7, 3)]
)
def test_second_fit_after_interrupt_is_checked(restores, second_target, expected_epoch):
    model, callback = make_model(), EarlyStopping()
    with suppress(KilledError):
        fit_epochs(model, [callback, raise_at_epoch(2)], range(3), validation_data=make_data(1))
    if restores:
        callback.restore()
    fit_epochs(model, [callback], range(3, 6), validation_data=make_data(second_target))
    assert callback.best_epoch == expected_epoch
    assert model.evaluate(*make_data(second_target), verbose=0) == callback.best


def test_resume_keeps_best_with_reordered_rows_and_rewritten_loss():
    def compute_loss(y_true, y_pred):
        """Return the squared error."""
        return (y_true - y_pred) ** 2

    backup = keras.callbacks.BackupAndRestore("backup")
    with suppress(KilledError):
        callbacks = [EarlyStopping(), backup, raise_at_epoch(2)]
        fit_epochs(make_model(), callbacks, range(4), validation_data=make_data(3, 5))
    model = make_model(compute_loss)
    fit_epochs(model, [callback := EarlyStopping(), backup], range(4), validation_data=make_data(5, 3))
    assert (callback.best_epoch, get_weight(model)) == (0, 4)


@pytest.mark.parametrize(("second_target", "expected_epoch"), [(1, 0), (7, 2)])
def test_second_fit_beside_kept_backup_is_checked_against_last_value(second_target, expected_epoch):
    for epochs, target in [(range(2), 1), (range(2, 4), second_target)]:
        backup = keras.callbacks.BackupAndRestore("backup", delete_checkpoint=False)
        fit_epochs(
            make_model(), [callback := EarlyStopping(), backup], epochs, validation_data=make_data(target)
        )
    assert callback.best_epoch == expected_epoch


def test_fit_accepts_loss_closure_with_unassigned_variable():
    def compute_loss(y_true, y_pred):
        return (y_true - y_pred) ** 2 * (scale if is_scaled else 1)

    if is_scaled := False:
        scale = 2
    fit_epochs(model := make_model(compute_loss), [EarlyStopping()], range(2), validation_data=make_data(1))
    assert get_weight(model) == 4


def test_judge_start_raises_before_training_if_keras_callback_restores():
    callbacks = [EarlyStopping(judge_start=True), keras.callbacks.EarlyStopping(restore_best_weights=True)]
    with pytest.raises(ValueError, match="judge_start=True cannot protect"):
        fit_epochs(model := make_model(), callbacks, range(2), validation_data=make_data(1))
    assert get_weight(model) == 0
