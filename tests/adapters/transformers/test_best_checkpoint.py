"""`best_model_checkpoint`, and the files that hold the best weights."""

import fnmatch
import os
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
)

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.scenarios import KilledError
from tests.adapters.transformers.helpers import (
    BY_LOSS,
    make_regression_trainer,
    train_and_assert_best,
)


def test_best_file_is_written_once_and_only_inside_checkpoints():
    for _ in range(2):
        train_and_assert_best(("default", "default"))
    assert fnmatch.filter(os.listdir("out"), "checkpoint-*") == os.listdir("out")
    last = sorted(Path("out").iterdir(), key=lambda directory: int(directory.name.split("-")[1]))[-4:]
    assert (last[1] / "best-eval_loss.pt").samefile(last[3] / "best-eval_loss.pt")
    assert not (last[0] / "best-eval_loss.pt").exists()


def test_best_file_precedes_trainer_state_and_is_not_linked_to_path_to_save():
    def save_optimizer(directory):
        existing_files.append(
            [Path(directory, name).exists() for name in ("best-eval_wer.pt", "trainer_state.json")]
        )

    trainer, existing_files = (
        make_regression_trainer(EarlyStopping("wer", mode="max", path_to_save="best.pt"), num_train_epochs=2),
        [],
    )
    trainer.compute_metrics = lambda _: {"wer": -trainer.state.global_step}
    trainer._save_optimizer_and_scheduler = save_optimizer
    trainer.save_model = custom_save_model = partial(Trainer.save_model, trainer)
    trainer.train()
    assert (existing_files, os.stat("best.pt").st_nlink) == ([[False, False], [True, False]], 1)
    assert trainer.save_model is custom_save_model


def make_language_model():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))


def make_peft_language_model(**options):
    return peft.get_peft_model(make_language_model(), peft.LoraConfig(modules_to_save=["ln_f"]), **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make_model",
    [make_language_model, make_peft_language_model, partial(make_peft_language_model, adapter_name="other")],
)
def test_best_checkpoint_loads_and_resumes_without_extra_files(make_model):
    def train_and_predict(resume=None):
        trainer = make_regression_trainer(
            callback := EarlyStopping("wer", patience=2), model=make_model(), save_total_limit=1
        )
        trainer.train_dataset = trainer.eval_dataset = [{"input_ids": tokens, "labels": tokens}]
        trainer.compute_metrics = lambda _: {"wer": abs(trainer.state.global_step - 2)}
        trainer.args.remove_unused_columns = False
        trainer.train(resume)
        assert (callback.best, trainer.state.best_model_checkpoint) == (0, "out/checkpoint-2")
        return trainer.model.cpu().eval()(tokens[None]).logits

    tokens, directory = torch.arange(6), "out/checkpoint-2"
    logits = train_and_predict()
    assert (os.listdir("out"), list(Path(directory).glob("best*"))) == (["checkpoint-2"], [])
    if make_model is make_language_model:
        loaded_model = GPT2LMHeadModel.from_pretrained(directory)
    else:
        loaded_model = peft.PeftModel.from_pretrained(
            make_language_model(), directory + "/other" * (make_model is not make_peft_language_model)
        )
    assert torch.equal(loaded_model.eval()(tokens[None]).logits, logits) and torch.equal(
        train_and_predict(directory), logits
    )


def test_best_checkpoint_survives_resume_in_moved_directory():
    trainer = make_regression_trainer(callback := EarlyStopping(), kill_epoch=8, save_total_limit=2)
    with pytest.raises(KilledError):
        trainer.train()
    os.rename("out", "moved")
    (
        trainer := make_regression_trainer(resumed := EarlyStopping(), output_dir="moved", save_total_limit=2)
    ).train(True)
    assert resumed.best == callback.best
    directory = Path(trainer.state.best_model_checkpoint)
    assert directory == Path(f"moved/checkpoint-{callback.stopper.best_step}") and directory.is_dir()


def test_best_model_checkpoint_is_none_if_no_checkpoint_has_best_weights():
    trainer, callback = train_and_assert_best(
        ("EMA", "default")
    )  # the Trainer saves the weights that it trains
    assert (trainer.state.best_metric, trainer.state.best_model_checkpoint) == (callback.best, None)
    (
        trainer := make_regression_trainer(
            callback := EarlyStopping(patience=3), save_strategy="steps", save_steps=7
        )
    ).train()
    assert Path(f"out/checkpoint-{callback.stopper.best_step}").exists()  # the first run's
    assert (trainer.state.best_global_step, trainer.state.best_model_checkpoint) == (
        callback.stopper.best_step,
        None,
    )


def test_best_model_checkpoint_is_set_if_trainer_renames_keys():
    trainer = make_regression_trainer(callback := EarlyStopping(patience=2), save_total_limit=1)
    trainer._save = partial(trainer._save, state_dict={"other": torch.ones(1)})
    trainer.train()
    assert trainer.state.best_model_checkpoint == f"out/checkpoint-{callback.stopper.best_step}"
    assert Path(trainer.state.best_model_checkpoint, "best-eval_loss.pt").exists()


def test_best_model_checkpoint_ignores_warmup():
    (
        trainer := make_regression_trainer(
            callback := EarlyStopping(patience=2, warmup=9), save_total_limit=1, **BY_LOSS
        )
    ).train()
    assert min(row.get("eval_loss", 9) for row in trainer.state.log_history) < callback.best
    assert os.listdir("out") == [f"checkpoint-{callback.stopper.best_step}"]
