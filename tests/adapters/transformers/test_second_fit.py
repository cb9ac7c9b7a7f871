"""When a Trainer run continues an earlier one, and the validation of the initial weights."""

import pytest
from transformers import TrainerCallback

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.transformers.helpers import compute_error, make_dataset, make_trainer


def compute_accuracy(prediction):
    """Return an accuracy that improves with each step, unlike the loss."""
    return {"accuracy": float(prediction.predictions.mean()) / 10}


def get_evaluation_steps(trainer):
    """Return the steps of the evaluations, without the summary and the best metrics that end the log."""
    return [row["step"] for row in trainer.state.log_history[:-2] if "eval_loss" in row]


@pytest.mark.parametrize(
    "options",
    [{}, {"metric_for_best_model": "loss"}, {"load_best_model_at_end": True}, {"eval_on_start": True}],
    ids=str,
)
@pytest.mark.parametrize("judge_start", [False, True])
def test_resume_with_other_dataset_length_starts_new_run(options, judge_start):
    make_trainer([EarlyStopping(patience=3)], **options).train()  # stops at step 5
    callback = EarlyStopping(patience=3, judge_start=judge_start)
    trainer = make_trainer([callback], make_dataset(5.4, row_count=3), max_steps=9, **options)
    trainer.train("output/checkpoint-5")
    assert (trainer.state.global_step, callback.stopper.best_step) == (9, 7)
    assert trainer.state.best_model_checkpoint == "output/checkpoint-7"
    assert trainer.evaluate()["eval_loss"] == callback.best == trainer.state.best_metric


def test_resume_with_same_dataset_length_is_not_validated():
    make_trainer([EarlyStopping()]).train()
    trainer = make_trainer([callback := EarlyStopping()], max_steps=7)
    trainer.train(True)
    assert (callback.stopper.best_step, get_evaluation_steps(trainer)) == (2, [1, 2, 3, 4, 5, 6, 7])


def test_resume_without_remaining_steps_keeps_best():
    make_trainer([EarlyStopping()]).train()
    trainer = make_trainer([callback := EarlyStopping()], make_dataset(8, row_count=3))
    trainer.train(True)
    assert (callback.stopper.best_step, trainer.model.weight.item()) == (2, pytest.approx(1.9))


@pytest.mark.parametrize(("resized_name", "expected_best_step"), [("main", 6), ("other", 2)])
def test_resume_compares_only_monitored_dataset_length(resized_name, expected_best_step):
    datasets = {"main": make_dataset(2), "other": make_dataset(9)}
    make_trainer([EarlyStopping("main_loss")], datasets).train()
    datasets[resized_name] = datasets[resized_name] * 2
    make_trainer([callback := EarlyStopping("main_loss")], datasets, max_steps=7).train(True)
    assert callback.stopper.best_step == expected_best_step


@pytest.mark.parametrize("eval_on_start", [False, True])
@pytest.mark.parametrize(("target", "expected_weight"), [(2, 1.9), (4, 4.0951)], ids=["same", "other"])
def test_loaded_finished_state_is_validated_once(target, expected_weight, eval_on_start):
    (first := make_trainer([finished := EarlyStopping()])).train()
    (callback := EarlyStopping()).load_state_dict(finished.state_dict())
    trainer = make_trainer([callback], make_dataset(target), first.model, eval_on_start=eval_on_start)
    trainer.train()
    assert get_evaluation_steps(trainer) == [0, 1, 2, 3, 4, 5]
    assert trainer.model.weight.item() == pytest.approx(expected_weight)
    assert trainer.evaluate()["eval_loss"] == callback.best


@pytest.mark.parametrize("eval_on_start", [False, True])
@pytest.mark.parametrize(("target", "expected_step_count"), [(2, 0), (9, 5)], ids=["same", "other"])
def test_loaded_stopped_state_stops_only_its_own_run(target, expected_step_count, eval_on_start):
    (first := make_trainer([stopped := EarlyStopping(patience=1)])).train()
    (callback := EarlyStopping(patience=1)).load_state_dict(stopped.state_dict())
    trainer = make_trainer([callback], make_dataset(target), first.model, eval_on_start=eval_on_start)
    assert trainer.train().global_step == expected_step_count
    assert trainer.evaluate()["eval_loss"] == callback.best


@pytest.mark.parametrize("eval_on_start", [False, True])
def test_judge_start_shares_one_evaluation_between_callbacks(eval_on_start):
    callbacks = [EarlyStopping(judge_start=True), EarlyStopping("mae", judge_start=True)]
    trainer = make_trainer(callbacks, make_dataset(-1), eval_on_start=eval_on_start)
    trainer.compute_metrics = lambda prediction: {"mae": compute_error(prediction)}
    trainer.train()
    assert get_evaluation_steps(trainer) == [0, 1, 2, 3, 4, 5]
    assert ([callback.best_epoch for callback in callbacks], trainer.model.weight.item()) == ([-1, -1], 0)


def test_judge_start_raises_if_trainer_restores_by_other_metric():
    options = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"}
    trainer = make_trainer([EarlyStopping("loss", judge_start=True)], **options)
    trainer.compute_metrics = compute_accuracy
    with pytest.raises(ValueError, match=r"judge_start.*load_best_model_at_end"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("options", [{}, {"metric_for_best_model": "loss"}], ids=str)
def test_assigned_monitor_gets_prefix_and_mode(options, has_trained):
    callback = EarlyStopping()
    if has_trained:
        make_trainer([callback], **options).train()
    callback.monitor = "accuracy"
    trainer = make_trainer([callback], **options)
    trainer.compute_metrics = compute_accuracy
    trainer.train()
    assert (callback.monitor, callback.mode, callback.stopper.best_step) == ("eval_accuracy", "max", 5)


def test_monitor_assigned_during_training_gets_its_mode():
    class Switcher(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                callback.monitor = "accuracy"

    trainer = make_trainer([callback := EarlyStopping(), Switcher()])
    trainer.compute_metrics = compute_accuracy
    trainer.train()
    assert (callback.mode, callback.stopper.best_step) == ("max", 5)
    assert trainer.evaluate()["eval_accuracy"] == callback.best
    assert [key for key in trainer.state.stateful_callbacks if "stopwatch" in key] == [callback.state_key]
