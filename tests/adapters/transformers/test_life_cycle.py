"""The life cycle of a run under the Trainer: its start, its evaluations and its end."""

import os

import pytest
from transformers import (
    TrainerCallback,
)

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.transformers.helpers import (
    CURVE_DATASET,
    compute_loss,
    get_eval_losses,
    make_curve_trainer,
    make_regression_trainer,
)


class StopAtStep30(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == 30


@pytest.mark.parametrize("stop_reason", ["patience", "epochs", "another callback"])
def test_model_ends_on_best_value(stop_reason):
    callback = EarlyStopping(patience=2 if stop_reason == "patience" else None)
    (trainer := make_curve_trainer(callback, *[StopAtStep30()] * (stop_reason == "another callback"))).train()
    losses = get_eval_losses(trainer)
    assert trainer.evaluate()["eval_loss"] == callback.best == min(losses) < losses[-1]
    assert [value for _, value in callback.stopper.history] == losses
    assert (callback.best_epoch, os.listdir("out")) == (losses.index(callback.best), [])


def test_evaluation_counts_only_if_scheduled_and_wer_is_minimized():
    class ManualEvaluation(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                trainer.evaluate()

    callback = EarlyStopping("wer", patience=2)
    trainer = make_curve_trainer(
        ManualEvaluation(),
        callback,
        curve=[-9, -9, -9, 1, 2, 3],
        eval_strategy="steps",
        eval_steps=4,
        eval_on_start=True,
    )
    trainer.evaluate()
    assert trainer.train().global_step == 12
    assert (callback.stopper.history, callback.stopped_epoch) == ([(4, 1), (8, 2), (12, 3)], 5)


def test_monitor_selects_one_of_several_datasets():
    eval_dataset = {"a": CURVE_DATASET[16:24], "b": CURVE_DATASET[24:]}
    make_curve_trainer(
        callback := EarlyStopping("eval_b_wer", patience=1), curve=[9, 1, 0, 2], eval_dataset=eval_dataset
    ).train()
    assert callback.stopper.history == [(2, 1), (4, 2)]
    with pytest.raises(ValueError, match=r"'eval_loss'.*eval_a_loss.*eval_b_loss"):
        make_curve_trainer(EarlyStopping(), eval_dataset=eval_dataset).train()


@pytest.mark.parametrize("epoch_count", [1, 5])
def test_missing_metric_raises_before_next_step(epoch_count):
    trainer = make_curve_trainer(EarlyStopping("f1"), num_train_epochs=epoch_count)
    with pytest.raises(ValueError, match=r"'eval_f1'.*eval_loss"):
        trainer.train()
    assert trainer.state.global_step == 2


def test_new_fit_resets_state():
    make_curve_trainer(callback := EarlyStopping("wer", patience=2), curve=[1, 2, 3]).train()
    make_curve_trainer(callback, curve=[9, 8, 7, 6], num_train_epochs=4).train()
    assert (callback.best, callback.stopped_epoch) == (6, 0)


def test_eval_strategy_no_raises_before_training():
    with pytest.raises(ValueError, match="set an eval_strategy"):
        make_curve_trainer(EarlyStopping(), eval_strategy="no").train()


def test_restore_works_after_keyboard_interrupt():
    trainer = make_curve_trainer(
        callback := EarlyStopping("wer", path_to_save="best.pt"), curve=[2, 1, KeyboardInterrupt]
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    best = get_eval_losses(trainer)[1]
    callback.restore()
    assert (trainer.evaluate()["eval_loss"], callback.best) == (best, 1)


def test_hook_raises_outside_trainer_train():
    trainer = make_regression_trainer(EarlyStopping())
    with pytest.raises(RuntimeError, match=r"cannot find the call of Trainer\.train"):
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)


def test_subclass_can_pass_metrics_positionally():
    class Subclass(EarlyStopping):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            super().on_evaluate(args, state, control, metrics, **kwargs)

    (trainer := make_regression_trainer(callback := Subclass(patience=2))).train()
    assert compute_loss(trainer.model) == pytest.approx(callback.best, rel=1e-5)


def test_manual_evaluation_after_interrupted_evaluation_is_not_observed():
    trainer = make_curve_trainer(callback := EarlyStopping("wer"), curve=[2, 1, KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert (trainer.evaluate()["eval_wer"], callback.best) == (0, 1)
