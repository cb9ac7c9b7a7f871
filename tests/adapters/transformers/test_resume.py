"""Resuming a run from the Trainer's checkpoints."""

import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from stopwatch_es.adapters import transformers as adapter
from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.transformers.helpers import (
    BY_LOSS,
    MLP,
    TRAINER_FEATURES,
    compute_loss,
    get_eval_losses,
    make_curve_trainer,
    make_regression_trainer,
    train_and_assert_best,
)
from tests.support import ROOT, use_temporary_directory


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (None, {}),
        ("best.pt", {}),
        (None, {"restore_callback_states_from_checkpoint": True}),
        (None, {"output_dir": "new"}),
    ],
)
def test_resume_keeps_counter_and_weights_with_new_patience(path, options):
    save_options = {"save_strategy": "epoch", "save_total_limit": 2}
    (
        first := make_curve_trainer(
            EarlyStopping("wer", patience=1, path_to_save=path), curve=[2, 1, 3], **save_options
        )
    ).train()
    (last := make_curve_trainer()).model.load_state_dict(load_file("out/checkpoint-6/model.safetensors"))
    assert last.evaluate()["eval_loss"] == get_eval_losses(first)[2]

    callback = EarlyStopping("wer", patience=3, path_to_save=path)
    (resumed := make_curve_trainer(callback, curve=[4, 5, 6], **save_options | options)).train(
        "out/checkpoint-6"
    )
    assert (callback.stopper.history, callback.best_epoch) == ([(2, 2), (4, 1), (6, 3), (8, 4), (10, 5)], 1)
    assert resumed.evaluate()["eval_loss"] == get_eval_losses(first)[1]


def test_resume_into_new_directory_preserves_original_file():
    make_curve_trainer(EarlyStopping("wer"), curve=[2, 3], num_train_epochs=2, save_strategy="epoch").train()
    original_bytes = Path("out/checkpoint-4/best-eval_wer.pt").read_bytes()
    branch_options = {"num_train_epochs": 5, "output_dir": "new", "save_strategy": "epoch"}
    make_curve_trainer(callback := EarlyStopping("wer"), curve=[4, 1, 5], **branch_options).train(
        "out/checkpoint-4"
    )
    assert callback.best == 1
    assert Path("out/checkpoint-4/best-eval_wer.pt").read_bytes() == original_bytes
    assert Path("new/checkpoint-10/best-eval_wer.pt").read_bytes() != original_bytes


def test_resume_of_stopped_run_runs_no_steps():
    (
        first := make_curve_trainer(EarlyStopping("wer", patience=1), curve=[1, 2], save_strategy="epoch")
    ).train()
    (
        resumed := make_curve_trainer(callback := EarlyStopping("wer", patience=1), save_strategy="epoch")
    ).train(True)
    assert (resumed.state.global_step, callback.best) == (4, 1)
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-4"]
    assert resumed.evaluate()["eval_loss"] == get_eval_losses(first)[0]


def test_resume_without_callback_state_warns_and_starts_new_run():
    make_curve_trainer(num_train_epochs=1, save_strategy="epoch").train()
    with pytest.warns(UserWarning, match="no early-stopping state"):
        make_curve_trainer(
            callback := EarlyStopping("wer", patience=1), curve=[1, 2], save_strategy="epoch"
        ).train(True)
    assert callback.stopper.history == [(4, 1), (6, 2)]


@pytest.mark.parametrize("path", [None, "best.pt", "best.safetensors"])
def test_resume_from_each_checkpoint_alone_gives_same_result(path):
    uninterrupted = train_and_assert_best(("default", "saving just before evaluating"), path=path)[1]
    os.rename("out", "moved")  # so that nothing can be read from where it was written
    if path:
        os.remove(path)
    directories = sorted(
        Path("moved").resolve().iterdir(), key=lambda directory: int(directory.name.split("-")[1])
    )
    assert len(directories) == len(uninterrupted.stopper.history)
    for directory in directories:
        with use_temporary_directory():
            shutil.copytree(directory, "copied")
            (
                trainer := make_regression_trainer(callback := EarlyStopping(patience=3, path_to_save=path))
            ).train("copied")
            assert callback.stopper.history == uninterrupted.stopper.history
            assert (callback.best_epoch, compute_loss(trainer.model)) == (
                uninterrupted.best_epoch,
                pytest.approx(uninterrupted.best),
            )


def test_resume_raises_if_best_file_is_missing():
    train_and_assert_best(("default", "default"))
    Path(get_last_checkpoint("out"), "best-eval_loss.pt").unlink()
    with pytest.raises(OSError, match=r"best-eval_loss\.pt, the best weights, is missing"):
        make_regression_trainer(EarlyStopping()).train(True)


@pytest.mark.parametrize("change", ["trained on", "another dtype", "renamed when saved"])
def test_resume_at_best_step_is_independent_of_loaded_weights(change):
    class WeightModifier(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.net[0].weight.data += change == "trained on"  # as in a retry with a smaller batch

    first = make_regression_trainer(callback := EarlyStopping(), num_train_epochs=1)
    if change == "renamed when saved":
        first._save = partial(first._save, state_dict={"other": torch.ones(1)})
    first.train()
    model = MLP().double() if change == "another dtype" else MLP()
    make_regression_trainer(
        resumed := EarlyStopping(), model=model, callbacks=[WeightModifier()], num_train_epochs=1
    ).train(True)
    assert compute_loss(model.float()) == pytest.approx(resumed.best) == callback.best
    assert pickle.loads(pickle.dumps(resumed)).best == callback.best


def test_resume_keeps_separate_states_for_callbacks_on_one_metric():
    def make_callbacks():
        return [EarlyStopping(patience=None), EarlyStopping(patience=None, warmup=11, path_to_save="late.pt")]

    first, second = make_callbacks()
    make_regression_trainer(first, True, extra_callbacks=[second], num_train_epochs=13).train()
    first, second = make_callbacks()
    (trainer := make_regression_trainer(first, True, extra_callbacks=[second])).train(True)
    assert first.best_epoch < 11 <= second.best_epoch and compute_loss(trainer.model) == pytest.approx(
        first.best
    )


def test_resume_with_restored_callback_states_keeps_drop_in_callback():
    options = BY_LOSS | {"restore_callback_states_from_checkpoint": True, "load_best_model_at_end": True}
    make_regression_trainer(EarlyStoppingCallback(9), num_train_epochs=1, **options).train()
    trainer = make_regression_trainer(
        callback := adapter.EarlyStoppingCallback(2, path_to_save="best.pt"), **options
    )
    with pytest.warns(UserWarning, match="starts a new run"):
        trainer.train(True)
    assert compute_loss(trainer.model) == pytest.approx(callback.best) and callback.stopper.stopped


def test_resume_of_stopped_run_leaves_trainer_usable():
    steps = train_and_assert_best(("default", "by steps"))[0].state.global_step
    trainer = make_regression_trainer(
        EarlyStopping(patience=3), **TRAINER_FEATURES["by steps"]() | {"save_steps": 1}
    )
    trainer.train()
    directories = sorted(os.listdir("out"))
    assert (trainer.train(True).global_step, sorted(os.listdir("out"))) == (steps, directories)
    assert trainer.train().global_step > 0


@pytest.mark.parametrize("moved_to", ["out", "elsewhere"])
def test_resume_loads_checkpoint_of_release_0_1(moved_to):
    """Stored after the values 0.5, 0.25 and 0.75 of `wer`, by a Linear(8, 1) whose bias was the value."""

    class Linear(nn.Linear):
        def forward(self, x, labels):
            return {"loss": (out := super().forward(x)).sum() * 0, "logits": out}

    shutil.copytree(ROOT / "tests/samples/v1/transformers", moved_to)
    stored = json.loads(Path(moved_to, "checkpoint-12/trainer_state.json").read_text())["stateful_callbacks"]
    assert stored["stopwatch_es.EarlyStopping(eval_wer)"]["file"].endswith("best-eval_wer.pt")
    trainer = make_regression_trainer(
        callback := EarlyStopping("wer", patience=2), model=Linear(8, 1), output_dir="new"
    )
    trainer.train(f"{moved_to}/checkpoint-12")
    assert (callback.best, callback.best_epoch, trainer.state.global_step) == (0.25, 1, 16)
    assert trainer.model.bias.item() == 0.25


@pytest.mark.parametrize("step", [4, 8], ids=["at the best", "after it"])
def test_resume_loads_ray_tune_checkpoint(step):
    class TuneCheckpointer(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            first._tune_save_checkpoint("tune")

    first = make_regression_trainer(
        EarlyStopping("wer"), extra_callbacks=[TuneCheckpointer()], num_train_epochs=2
    )
    second = make_regression_trainer(resumed := EarlyStopping("wer"), num_train_epochs=3, output_dir="other")
    for trainer in (first, second):
        trainer.compute_metrics = lambda _, trainer=trainer: {"wer": trainer.state.global_step}
    first.train(), second.train(f"tune/checkpoint-{step}")
    assert (resumed.best, compute_loss(second.model)) == (4, compute_loss(first.model))


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_resume_from_builtin_callback_adopts_better_checkpoint(path):
    options = BY_LOSS | {"load_best_model_at_end": True}
    (first := make_regression_trainer(EarlyStoppingCallback(99), **options)).train()
    trainer = make_regression_trainer(
        callback := EarlyStopping(patience=2, path_to_save=path), num_train_epochs=30, **options
    )
    with pytest.warns(UserWarning, match="starts a new run"):
        trainer.train(True)
    assert first.state.best_metric == callback.best < min(value for _, value in callback.stopper.history)
    callback.restore(new_model := MLP())
    assert compute_loss(trainer.model.cpu()) == compute_loss(new_model) == pytest.approx(callback.best)
