"""Scenarios drawn from the options of `compile` and `fit`, compared with Keras's callback."""

import os
from contextlib import suppress

import keras
import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from keras import callbacks

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters import scenarios
from tests.adapters.scenarios import (
    KilledError,
    ValidationLog,
    assert_is_best,
    assert_observed,
    get_positions,
    one_of,
    select_options,
    x,
    y,
)
from tests.support import use_temporary_directory

pytestmark = pytest.mark.filterwarnings("ignore")
FIT_OPTIONS = {
    "validation_freq": one_of(2, 3, [1, 2, 5, 6]),
    "validation_batch_size": st.just(4),
    "validation_steps": st.just(1),
    "initial_epoch": one_of(1, 2),
    "shuffle": st.just(False),
    "verbose": one_of(0, 2),
}
OPTIMIZER_OPTIONS = {
    "gradient_accumulation_steps": st.just(2),
    "use_ema": st.just(True),
    "clipnorm": st.just(1.0),
}
CALLBACK_FACTORIES = {
    "plateau": lambda: callbacks.ReduceLROnPlateau(patience=1),
    "schedule": lambda: callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    "log": lambda: callbacks.CSVLogger("log.csv"),
    "nan": callbacks.TerminateOnNaN,
    "checkpoint": lambda: callbacks.ModelCheckpoint("checkpoint.weights.h5", save_weights_only=True),
}


class ProgressTracker(callbacks.Callback):
    """Tracks the current epoch, and raises `KilledError` at the start of epoch `kill_at`."""

    def __init__(self, kill_at):
        super().__init__()
        self.kill_at, self.epoch, self.is_validating = kill_at, None, False
        self.earlier_validations, self.initial_value = [], None

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        if epoch == self.kill_at:
            raise KilledError

    def on_train_begin(self, logs=None):
        self.has_trained = False

    def on_train_batch_begin(self, batch, logs=None):
        self.has_trained = True

    def score_initial_weights(self, weights):
        """Return what these weights scored in an earlier validation, or else a value that none had."""
        scores = [
            validation.value
            for validation in self.earlier_validations
            if all(map(np.array_equal, validation.weights, weights, strict=True))
        ]
        self.initial_value = min(scores, default=99)
        return self.initial_value


class WeightAverager(callbacks.Callback):
    """Swaps in an average of all weights, including BatchNormalization's statistics, for validation."""

    def __init__(self, writes_back):
        super().__init__()
        self.average, self.writes_back = None, writes_back

    def on_test_begin(self, logs=None):
        self.training_weights = self.model.get_weights()
        self.average = [
            (old + new) / 2
            for old, new in zip(self.average or self.training_weights, self.training_weights, strict=True)
        ]
        self.model.set_weights([array + 1 for array in self.average])

    def on_test_end(self, logs=None):
        self.model.set_weights(self.training_weights)

    def on_train_end(self, logs=None):
        if self.writes_back and self.average:
            self.model.set_weights(self.average)


class FinalWeightRecorder(callbacks.Callback):
    def on_train_end(self, logs=None):
        self.weights = self.model.get_weights()


def make_model(scenario, validation_log, progress):
    class Model(keras.Sequential):
        def evaluate(self, *args, **options):
            if not progress.has_trained:
                return {"loss": progress.score_initial_weights(self.get_weights())}
            progress.is_validating = True
            logs = super().evaluate(*args, **options)
            progress.is_validating = False
            return logs | {"loss": validation_log.get_value(progress.epoch)}

        def reset_metrics(self):  # the last thing before a validation's first batch
            if progress.is_validating:
                validation_log.add_validation(progress.epoch, self.get_weights())
            super().reset_metrics()

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = Model([keras.Input((4,)), *layers])
    optimizer = keras.optimizers.SGD(0.05, **select_options(scenario, *OPTIMIZER_OPTIONS))
    model.compile(optimizer, "mse", metrics=["mae"] * ("metrics" in scenario))
    return model


def has_second_fit(scenario):
    """Return whether to fit again. On JAX, Keras itself fails in a second fit with `use_ema`."""
    return "more_epochs" in scenario and not ("use_ema" in scenario and keras.config.backend() == "jax")


class ScenarioRun:
    def __init__(self, scenario, early_stopping, kill_at=None):
        self.scenario, self.validation_log, self.progress = (
            scenario,
            ValidationLog(scenario),
            ProgressTracker(kill_at),
        )
        self.model = make_model(scenario, self.validation_log, self.progress)
        other_callbacks = [CALLBACK_FACTORIES[name]() for name in sorted(scenario["others"])]
        if "backup" in scenario:
            other_callbacks.append(callbacks.BackupAndRestore("backup", **scenario["backup"]))
        if "swaps" in scenario:
            is_built_in = "use_ema" in scenario and scenario["swaps"] == "only"
            other_callbacks.append(
                callbacks.SwapEMAWeights() if is_built_in else WeightAverager(scenario["swaps"] != "only")
            )
        self.callbacks = [
            FinalWeightRecorder(),
            *scenarios.shuffle_callbacks(scenario, [early_stopping, self.progress, *other_callbacks]),
        ]

    def fit(self, **options):
        data = {"validation_split": 0.25} if "split" in self.scenario else {"validation_data": (x[:8], y[:8])}
        options = select_options(self.scenario, "epochs", *FIT_OPTIONS) | data | options
        self.model.fit(x, y, batch_size=16, callbacks=self.callbacks, **options)

    def fit_again(self):
        if has_second_fit(self.scenario):
            self.model._initial_epoch = None  # after a restore, Keras would start every fit there
            self.progress.kill_at, start = None, self.progress.epoch + 1
            self.fit(initial_epoch=start, epochs=start + self.scenario["more_epochs"])

    def get_observed_validations(self):
        return [
            validation
            for validation in self.validation_log
            if validation.position >= self.scenario.get("start_from_epoch", 0)
        ]


@scenarios.draw_scenarios(
    {"epochs": st.integers(6, 9), "others": st.sets(one_of(*CALLBACK_FACTORIES), max_size=2)},
    split=st.just(True),
    metrics=st.just(True),
    min_delta=one_of(0.125, 0.5),
    start_from_epoch=st.integers(1, 3),
    path_to_save=one_of("best.npz", "best.keras", "best.weights.h5"),
    backup=one_of({}, {"delete_checkpoint": False}),
    swaps=one_of("only", "and writes back"),
    more_epochs=st.integers(2, 6),
    kill_at=st.integers(3, 7),
    **FIT_OPTIONS,
    **OPTIMIZER_OPTIONS,
)
def test_scenario_matches_keras_callback_and_ends_on_best(scenario):
    options = select_options(scenario, "patience", "min_delta", "start_from_epoch")
    with use_temporary_directory():
        (reference_run := ScenarioRun(scenario, callbacks.EarlyStopping(**options))).fit()
        reference_run.fit_again()
    assume(reference_run.get_observed_validations())
    options |= select_options(scenario, "path_to_save")
    run = ScenarioRun(scenario, callback := EarlyStopping(**options), scenario.get("kill_at"))
    with suppress(KilledError):
        run.fit()
    resumed_validations = []
    if run.progress.epoch == run.progress.kill_at:
        assert_observed(callback, run.get_observed_validations())
        callback.stopper.saver.flush()
        resumed_validations = run.get_observed_validations() if "backup" in scenario else []
        (run := ScenarioRun(scenario, callback := EarlyStopping(**options))).fit()
    earlier_validations = run.progress.earlier_validations = [
        *resumed_validations,
        *run.get_observed_validations(),
    ]
    run.fit_again()

    reloads_backup = has_second_fit(scenario) and scenario.get("backup")
    all_validations = [*resumed_validations, *run.get_observed_validations()]
    assert (get_positions(all_validations), run.progress.epoch) == (
        get_positions(reference_run.get_observed_validations()),
        reference_run.progress.epoch,
    )
    if has_second_fit(scenario) and earlier_validations:
        assert run.progress.initial_value is not None
        best_value = min(validation.value for validation in earlier_validations)
        assert reloads_backup or run.progress.initial_value == best_value
        if reloads_backup and run.progress.initial_value != earlier_validations[-1].value:
            # The backup's weights were never validated.
            all_validations = all_validations[len(earlier_validations) :]
    assert_observed(callback, all_validations)
    if all_validations:
        assert_is_best(run.model.get_weights(), all_validations)
        assert_is_best(run.callbacks[0].weights, all_validations)
    model_references = [run.model]
    del run
    assert scenarios.is_freed(model_references, collect=True)  # a model and its History refer to each other


@scenarios.draw_judge_start_scenarios(path_to_save=one_of("best.npz", "best.weights.h5"), split=st.just(True))
def test_scenario_with_judge_start_ends_on_best(scenario):
    class AlwaysOnDropout(keras.layers.Dropout):
        def call(self, inputs, training=False):
            return super().call(inputs, training=True)

    def run(options, kill_at):
        class Model(keras.Sequential):
            def evaluate(self, *args, **options):
                position = -1 if progress.epoch is None else progress.epoch
                logs = super().evaluate(*args, **options)
                return logs | {
                    "error": validation_log.add_validation(position, self.get_weights()),
                    "position": position,
                    "odd": np.nan,
                }

        keras.utils.set_random_seed(0)
        validation_log, progress, callback = (
            ValidationLog(scenario),
            ProgressTracker(kill_at),
            EarlyStopping("val_error", **options),
        )
        model = Model(
            [keras.Input((4,)), keras.layers.Dense(4), AlwaysOnDropout(0.2, seed=1), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        validation_log.resume_position = (
            scenario["kill_at"] - 1 if os.path.exists("backup/latest.weights.h5") else None
        )
        data = {"validation_split": 0.25} if "split" in scenario else {"validation_data": (x[:8], y[:8])}
        with suppress(KilledError):
            model.fit(x, y, 8, 6, 0, [progress, callback, callbacks.BackupAndRestore("backup")], **data)
            return callback, model.get_weights(), validation_log
        return callback, None, validation_log

    scenarios.check_judge_start(scenario, run, start=-1)
