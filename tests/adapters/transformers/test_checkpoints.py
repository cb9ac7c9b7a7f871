"""Which checkpoints a Trainer run leaves, and how weights from the Trainer's files are verified."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback, ViTConfig, ViTForImageClassification

from stopwatch_es import CheckpointError
from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.transformers.helpers import list_checkpoint_steps, make_dataset, make_trainer

BEST_WEIGHTS_PATH = Path("output/checkpoint-2/model.safetensors")


class StepLimit(TrainerCallback):
    """Ends each job after six steps, as a time limit would."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.final_step = state.global_step + 6

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.final_step:
            control.should_save = control.should_training_stop = True


def test_time_limited_jobs_resume_from_last_checkpoint():
    options = {"max_steps": 100, "eval_steps": 3, "save_steps": 3, "save_total_limit": 1}
    for final_step in (6, 12, 18):
        trainer = make_trainer([EarlyStopping(patience=50), StepLimit()], make_dataset(4.7), **options)
        trainer.train(resume_from_checkpoint=final_step > 6)
        assert trainer.state.global_step == final_step
        assert list_checkpoint_steps() == sorted({6, final_step})
        assert trainer.state.best_model_checkpoint == "output/checkpoint-6"


@pytest.mark.parametrize(
    ("patience", "options", "expected_steps"),
    [(50, {}, [2, 5]), (2, {}, [2]), (50, {"metric_for_best_model": "loss"}, [2])],
    ids=["max_steps", "early stop", "the Trainer's own best"],
)
def test_save_total_limit_keeps_last_checkpoint_unless_stopped(patience, options, expected_steps):
    class Recorder(TrainerCallback):
        def on_train_end(self, args, state, control, **kwargs):
            self.best_model_checkpoint = state.best_model_checkpoint

    recorder = Recorder()
    make_trainer([recorder, EarlyStopping(patience=patience)], save_total_limit=1, **options).train()
    assert list_checkpoint_steps() == expected_steps
    assert recorder.best_model_checkpoint == "output/checkpoint-2"


def resume_from_best():
    trainer = make_trainer([callback := EarlyStopping()])
    trainer.train(resume_from_checkpoint=str(BEST_WEIGHTS_PATH.parent))
    assert (callback.stopper.best_step, trainer.model.weight.item()) == (2, pytest.approx(1.9))


def test_resume_rejects_replaced_best_weights():
    make_trainer([EarlyStopping()]).train()
    save_file({"weight": torch.tensor([6.0])}, BEST_WEIGHTS_PATH, {"format": "pt"})
    with pytest.raises(CheckpointError, match=r"checkpoint-2.model\.safetensors.*checksum"):
        resume_from_best()


def test_resume_accepts_rewritten_file_with_same_tensors():
    make_trainer([EarlyStopping()]).train()
    weight = load_file(BEST_WEIGHTS_PATH)["weight"].clone()
    save_file({"weight": weight}, BEST_WEIGHTS_PATH, {"format": "pt", "license": "MIT"})
    resume_from_best()


def test_resume_ignores_weight_files_added_after_save():
    make_trainer([EarlyStopping()]).train()
    save_file({"weight": torch.tensor([6.0])}, BEST_WEIGHTS_PATH.with_name("model_ema.safetensors"))
    resume_from_best()


def test_resume_accepts_state_without_checksums():
    make_trainer([callback := EarlyStopping()]).train()
    state_path = BEST_WEIGHTS_PATH.with_name("trainer_state.json")
    state = json.loads(state_path.read_text())
    del state["stateful_callbacks"][callback.state_key]["weights_checksums"]
    state_path.write_text(json.dumps(state))
    resume_from_best()


def test_load_best_model_at_end_adopts_better_warmup_checkpoint():
    trainer = make_trainer([callback := EarlyStopping(warmup=3)], load_best_model_at_end=True)
    trainer.train()
    assert (callback.stopper.best_step, trainer.model.weight.item()) == (2, pytest.approx(1.9))
    assert trainer.evaluate()["eval_loss"] == callback.best == callback.best_metrics["eval_loss"]


def test_load_best_model_at_end_rejects_replaced_warmup_checkpoint():
    class Replacer(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.global_step == 5:
                save_file({"weight": torch.tensor([6.0])}, BEST_WEIGHTS_PATH, {"format": "pt"})

    trainer = make_trainer([callback := EarlyStopping(warmup=3), Replacer()], load_best_model_at_end=True)
    with pytest.warns(UserWarning, match=r"checkpoint-2.*eval_loss=16"):
        trainer.train()
    assert (callback.stopper.best_step, trainer.evaluate()["eval_loss"]) == (4, callback.best)


@pytest.mark.filterwarnings("ignore:load_best_model_at_end")
def test_partially_loaded_vit_ends_on_best_value():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, **sizes))
    images = torch.randn(8, 3, 8, 8)
    # The evaluation labels are inverted, so the Trainer's best checkpoint is in the warm-up.
    train_dataset, eval_dataset = (
        [{"pixel_values": image, "labels": (index + offset) % 2} for index, image in enumerate(images)]
        for offset in (0, 1)
    )
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 10, "load_best_model_at_end": True}
    trainer = make_trainer(
        [callback := EarlyStopping(warmup=2)], eval_dataset, model, train_dataset, **options
    )
    trainer.train()
    assert trainer.state.best_global_step <= 2
    assert trainer.evaluate()["eval_loss"] == pytest.approx(callback.best)
