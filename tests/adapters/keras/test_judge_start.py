"""The evaluation of a Keras model's initial weights."""

import keras
import pytest

from stopwatch_es.adapters.keras import EarlyStopping
from tests.adapters.keras.helpers import EMA_OPTIONS, KillAtEpoch, evaluate_metric, fit_model, make_model


def test_judge_start_raises_before_training_for_training_metric():
    with pytest.raises(ValueError, match="judge_start=True needs a validation that reports 'loss'"):
        fit_model(make_model(), [EarlyStopping("loss", judge_start=True), KillAtEpoch(0)])


def test_judge_start_applies_to_new_runs_without_affecting_training():
    def run_fit(callback, **options):
        return fit_model(model, [keras.callbacks.SwapEMAWeights(), callback], **options).history

    model = make_model(**EMA_OPTIONS)
    expected_history = run_fit(EarlyStopping(), epochs=3)
    model, callback = make_model(**EMA_OPTIONS), EarlyStopping(judge_start=True, start_from_epoch=2)
    initial_loss = evaluate_metric(model)
    assert run_fit(callback, epochs=3) == expected_history
    assert callback.stopper.history == [
        (-1, pytest.approx(initial_loss)),
        (2, expected_history["val_loss"][2]),
    ]
    model = make_model()
    for initial_epoch, steps in [(0, [-1]), (1, [-1]), (2, [-1, 2]), (0, [-1])]:
        fit_model(model, [callback], initial_epoch=initial_epoch, epochs=initial_epoch + 1)
        assert [step for step, _ in callback.stopper.history] == steps
    callback.stopper.reset()
    fit_model(model, [callback], initial_epoch=2, epochs=3)
    assert [step for step, _ in callback.stopper.history] == [-1, 2]
