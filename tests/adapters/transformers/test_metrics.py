"""The monitored metric under the Trainer: its direction, and its entry in the log history."""

import json
from pathlib import Path

import optuna
import pytest
from transformers import PreTrainedConfig, TrainerCallback

from stopwatch_es.adapters.transformers import EarlyStopping
from stopwatch_es.report.cli import main
from tests.adapters.transformers.helpers import (
    Regressor,
    compute_error,
    list_checkpoint_steps,
    make_dataset,
    make_trainer,
)


def make_metric_trainer(callback, metric, sign=1, dataset_name=None):
    """Create a Trainer whose `metric_for_best_model` is the absolute error times `sign`."""
    datasets = dataset_name and {"other": make_dataset(9), dataset_name: make_dataset(2)}
    full_name = f"{dataset_name}_{metric}" if dataset_name else metric
    trainer = make_trainer([callback], datasets, metric_for_best_model=full_name, greater_is_better=True)
    trainer.compute_metrics = lambda prediction: {metric: sign * compute_error(prediction)}
    return trainer


@pytest.mark.parametrize(
    ("metric", "dataset_name"),
    [
        ("wer", None),
        ("RMSE", None),
        ("mean_squared_error", None),
        ("word_error_rate", None),
        ("wer", "common_voice"),
        ("wer", "other_noisy"),
        ("wer", "high_precision"),
    ],
)
def test_direction_is_corrected_for_known_cost(metric, dataset_name):
    trainer = make_metric_trainer(EarlyStopping(), metric, dataset_name=dataset_name)
    with pytest.warns(UserWarning, match="greater_is_better=False"):
        trainer.train()
    assert (trainer.model.weight.item(), trainer.state.best_global_step) == (pytest.approx(1.9), 2)


@pytest.mark.parametrize(
    ("metric", "dataset_name"),
    [("one_minus_wer", None), ("inverse_perplexity", None), ("one_minus_wer", "clean")],
)
def test_direction_hint_raises_before_training(metric, dataset_name):
    trainer = make_metric_trainer(EarlyStopping(), metric, -1, dataset_name)
    with pytest.raises(ValueError, match=f"{metric}.*set mode"):
        trainer.train()
    assert (list_checkpoint_steps(), trainer.args.greater_is_better) == ([], True)


@pytest.mark.parametrize(
    ("metric", "dataset_name", "mode"),
    [("one_minus_wer", None, "max"), ("neg_mse", None, "auto"), ("score", "error", "auto")],
)
def test_greater_is_better_is_honored(metric, dataset_name, mode):
    trainer = make_metric_trainer(EarlyStopping(mode=mode), metric, -1, dataset_name)
    trainer.train()
    assert (trainer.model.weight.item(), trainer.args.greater_is_better) == (pytest.approx(1.9), True)


@pytest.mark.parametrize(("restore_best_weights", "expected_loss"), [(True, "0.0100"), (False, "4.3894")])
def test_model_card_reports_final_weights(restore_best_weights, expected_loss):
    trainer = make_trainer([EarlyStopping(restore_best_weights=restore_best_weights)])
    trainer.model.config = PreTrainedConfig()  # the model card reads it
    trainer.train()
    trainer.create_model_card()
    assert f"- Loss: {expected_loss}\n" in Path("output/README.md").read_text()


def test_appended_log_entry_matches_evaluate():
    trainer = make_trainer([EarlyStopping()])
    trainer.compute_metrics = lambda prediction: {"mae": compute_error(prediction)}
    trainer.train()
    trainer.evaluate()
    summary, appended, evaluated = trainer.state.log_history[-3:]
    assert "train_runtime" in summary and appended.keys() == evaluated.keys()
    names = ("eval_loss", "eval_mae", "epoch", "step")
    assert [appended[name] for name in names] == [evaluated[name] for name in names]


def test_appended_log_entry_is_not_sent_to_integrations():
    class Integration(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged_steps.extend([state.global_step] * ("eval_loss" in logs))

    logged_steps = []
    make_trainer([Integration(), EarlyStopping()]).train()
    assert logged_steps == [1, 2, 3, 4, 5]


def test_replay_ignores_appended_log_entry(capsys):
    outputs = []
    for callbacks in ([], [EarlyStopping()]):
        trainer = make_trainer(callbacks, eval_steps=2, max_steps=7)
        trainer.train()
        trainer.save_state()
        capsys.readouterr()
        main(["replay", "output/trainer_state.json", "--json"])
        outputs.append(json.loads(capsys.readouterr().out))
    assert trainer.state.log_history[-1]["eval_loss"] == pytest.approx(0.01, abs=1e-5)
    assert outputs[0] == outputs[1]


def test_hyperparameter_search_objective_is_unchanged():
    objectives = []
    for callbacks in ([], [EarlyStopping()]):
        trainer = make_trainer(callbacks)
        trainer.model_init = Regressor
        best_run = trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [0.05, 0.1])},
            n_trials=2,
            backend="optuna",
            sampler=optuna.samplers.GridSampler({"learning_rate": [0.05, 0.1]}),
        )
        objectives.append((best_run.objective, best_run.hyperparameters))
    assert objectives[0] == objectives[1]
    assert trainer.state.log_history[-1]["eval_loss"] == callbacks[0].best
