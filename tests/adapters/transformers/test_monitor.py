"""The defaults for `monitor` and `mode`, and metrics that are missing or shared with the Trainer."""

import os

import pytest

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.regression_data import TRAIN_ROW_COUNT
from tests.adapters.transformers.helpers import (
    REGRESSION_DATASET,
    compute_regression_metrics,
    make_regression_trainer,
)


def test_ambiguous_direction_requires_mode():
    with pytest.raises(ValueError, match="set mode"):
        make_regression_trainer(EarlyStopping(), metric_for_best_model="error_reduction").train()


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({"metric_for_best_model": "fit"}, "max"),
        ({"metric_for_best_model": "eval_worst", "greater_is_better": False}, "min"),
        ({"metric_for_best_model": "fit", "load_best_model_at_end": True}, "max"),
    ],
)
def test_monitor_and_mode_default_to_training_arguments(options, mode):
    (trainer := make_regression_trainer(callback := EarlyStopping(patience=2), **options)).train()
    assert callback.monitor.endswith(options["metric_for_best_model"]) and callback.stopper.mode == mode
    assert trainer.evaluate()[callback.monitor] == callback.best


@pytest.mark.parametrize("options", [{}, {"load_best_model_at_end": True}])
def test_greater_is_better_is_corrected_for_wer(options):
    trainer = make_regression_trainer(
        callback := EarlyStopping(patience=2), metric_for_best_model="wer", save_total_limit=1, **options
    )
    with pytest.warns(UserWarning, match="greater_is_better=False"):
        trainer.train()
    assert trainer.evaluate()["eval_wer"] == callback.best == trainer.state.best_metric
    assert os.listdir("out") == [f"checkpoint-{callback.stopper.best_step}"]


def test_missing_metric_is_allowed_once_reported():
    trainer = make_regression_trainer(callback := EarlyStopping("wer"), num_train_epochs=4)
    trainer.compute_metrics = lambda prediction: (
        compute_regression_metrics(prediction) if trainer.state.global_step % 8 else {}
    )
    trainer.train()
    assert [step for step, _ in callback.stopper.history] == [4, 12]


def test_judge_start_raises_before_training_if_metric_is_missing():
    with pytest.raises(ValueError, match="judge_start=True needs a validation that reports 'eval_bleu'"):
        make_regression_trainer(EarlyStopping("bleu", judge_start=True), kill_epoch=0).train()


def test_best_metrics_include_every_dataset():
    trainer = make_regression_trainer(callback := EarlyStopping("b_loss", patience=2, judge_start=True))
    trainer.eval_dataset = {
        "a": REGRESSION_DATASET[:9],
        "b": REGRESSION_DATASET[TRAIN_ROW_COUNT:],
        "c": REGRESSION_DATASET[9:20],
    }
    trainer.train()
    final = {name: value for name, value in trainer.evaluate().items() if name.endswith(("loss", "wer"))}
    assert len(final) == 6 and final.items() <= callback.best_metrics.items()


@pytest.mark.parametrize("patience", [2, 3])
def test_scheduler_warning_is_issued_only_if_learning_rate_never_drops(patience, recwarn):
    options = {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 1},
        "logging_steps": 1,
    }
    trainer = make_regression_trainer(
        EarlyStopping(patience=patience), metric_for_best_model="wer", greater_is_better=False, **options
    )
    trainer.compute_metrics = lambda _: {"wer": 1.0}
    trainer.train()
    rates = {row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row}
    assert sum("Stop with patience=3" in str(warning.message) for warning in recwarn) == (len(rates) == 1)
