"""The state that `Trainer.save_state()` stores after `train()`."""

import json
from pathlib import Path

import pytest
import torch
from transformers import MarianConfig, MarianMTModel

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.scenarios import KilledError
from tests.adapters.transformers.helpers import KillCallback, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("options", [{}, {"path_to_save": "best.pt"}, {"restore_best_weights": False}])
@pytest.mark.parametrize("save_options", [{"save_steps": 3}, {"save_strategy": "no"}])
def test_save_state_stores_final_state(options, save_options):
    callback = EarlyStopping(patience=2, **options)
    trainer = make_trainer([callback], max_steps=9, **save_options)
    trainer.train()
    trainer.save_state()
    state = json.loads(Path("output/trainer_state.json").read_text())["stateful_callbacks"][
        callback.state_key
    ]
    assert (state["counter"], state["best_step"], [step for step, _ in state["history"]]) == (
        2,
        2,
        [1, 2, 3, 4],
    )


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_resume_from_saved_model_and_state_keeps_best(path):
    trainer = make_trainer([first := EarlyStopping(path_to_save=path)], save_strategy="no")
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    resumed = make_trainer([callback := EarlyStopping(path_to_save=path)], max_steps=7, save_strategy="no")
    resumed.train(resume_from_checkpoint="output")
    assert (callback.best, callback.stopper.evaluation_count) == (first.best, 7)
    assert resumed.model.weight.item() == pytest.approx(1.9)


def test_resume_from_saved_model_whose_files_omit_keys():
    def create_trainer(max_steps):
        sizes = {"vocab_size": 8, "d_model": 16, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4}
        layers = {"encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 1, "decoder_start_token_id": 1}
        model = MarianMTModel(MarianConfig(**sizes, **layers))  # its position embeddings are not saved
        rows = [{"input_ids": [2, 3], "labels": [4, 5]}]
        callback = EarlyStopping()
        return make_trainer([callback], rows, model, rows, max_steps=max_steps, save_strategy="no"), callback

    trainer, _ = create_trainer(2)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    resumed, callback = create_trainer(3)
    resumed.train("output")
    assert callback.stopper.evaluation_count == 3
    assert resumed.evaluate()["eval_loss"] == pytest.approx(callback.best)


@pytest.mark.parametrize("kill_step", [2, 4])  # the last checkpoint's model is the best, or is not
def test_resume_from_model_and_state_saved_after_interrupt(kill_step):
    trainer = make_trainer([EarlyStopping(), KillCallback(kill_step)])
    with pytest.raises(KilledError):
        trainer.train()
    trainer.model.weight.data += 1
    trainer.save_model()
    trainer.save_state()
    resumed = make_trainer([EarlyStopping()])
    resumed.train("output")
    assert resumed.model.weight.item() == pytest.approx(1.9)


def test_resume_with_nothing_left_to_train_verifies_saved_model():
    trainer = make_trainer([EarlyStopping()], save_strategy="no")
    trainer.train()
    torch.nn.init.constant_(trainer.model.weight, 7)
    trainer.save_model()
    trainer.save_state()
    resumed = make_trainer([callback := EarlyStopping()], save_strategy="no")
    resumed.train("output")
    assert (callback.best, resumed.model.weight.item()) == (None, 7)
