"""ZeRO-3 under the Trainer. Each function runs on every rank."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from accelerate import DistributedType, PartialState

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.deepspeed.helpers import (
    BEST_INDEX,
    INPUTS,
    VALUES,
    WIDTH,
    Network,
    assert_full_state,
    get_shared_directory,
    make_config,
    record_gathers,
)


class LossNetwork(Network):
    def forward(self, inputs, labels=None):
        outputs = super().forward(inputs)
        return {"loss": outputs.float().square().mean(), "logits": outputs}


@contextmanager
def present_cpu_as_accelerator():
    """accelerate would otherwise run DDP instead of DeepSpeed."""
    with (
        patch.object(PartialState, "_prepare_backend", lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)),
        patch.object(PartialState, "set_device", lambda self: setattr(self, "device", torch.device("cpu"))),
    ):
        yield


def make_arguments(zero_options=None, **options):
    defaults = {"num_train_epochs": 3, "save_strategy": "no"}
    return transformers.TrainingArguments(
        str(get_shared_directory()),
        eval_strategy="epoch",
        per_device_train_batch_size=len(INPUTS),
        per_device_eval_batch_size=len(INPUTS),
        learning_rate=0.01,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        max_grad_norm=0,
        label_names=["labels"],
        remove_unused_columns=False,
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo",
        deepspeed=make_config(**zero_options or {}),
        **defaults | options,
    )


def make_trainer(callback, make_model=LossNetwork, **options):
    """Return a Trainer with one step in each epoch, and a list that receives each evaluation's outputs."""
    outputs = []

    def compute_metrics(prediction):
        outputs.append(torch.tensor(prediction.predictions[:2]))
        return {"error": VALUES[trainer.state.global_step - 1]}

    arguments = make_arguments(**options)
    rows = [{"inputs": row, "labels": 0} for row in INPUTS] * 2
    trainer = transformers.Trainer(
        make_model(),
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=compute_metrics,
        callbacks=[callback],
    )
    assert trainer.is_deepspeed_enabled
    return trainer, outputs


def assert_ends_on(trainer, outputs, expected):
    """Assert that the last evaluation differed from `expected`, and that the model now computes it."""
    assert not torch.equal(outputs[-1], expected)
    trainer.evaluate()
    assert torch.equal(outputs[-1], expected), "the forward pass uses other weights"
    engine = trainer.model_wrapped
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    engine.train()
    engine.backward(engine(inputs=INPUTS)["loss"])
    engine.step()
    trainer.evaluate()
    assert torch.equal(outputs[-1], expected), "the float32 master has other weights"


@present_cpu_as_accelerator()
def check_trainer_ends_on_best():
    trainer, outputs = make_trainer(callback := EarlyStopping("error", patience=1), num_train_epochs=5)
    with record_gathers() as gather:
        trainer.train()
    assert trainer.state.global_step == BEST_INDEX + 2 and not gather.called
    assert_ends_on(trainer, outputs, outputs[BEST_INDEX])
    assert_full_state(callback.stopper.load(), outputs[BEST_INDEX])


@present_cpu_as_accelerator()
def check_trainer_with_lora():
    def make_model():
        return peft.get_peft_model(LossNetwork(), peft.LoraConfig(target_modules=["0"]))

    trainer, outputs = make_trainer(EarlyStopping("error"), make_model)
    trainer.train()
    assert_ends_on(trainer, outputs, outputs[BEST_INDEX])


@present_cpu_as_accelerator()
def check_trainer_raises_before_training_with_nvme():
    class NvmeMarker(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.model_wrapped.optimizer.swap_optimizer = True

    trainer, _ = make_trainer(NvmeMarker())
    trainer.add_callback(EarlyStopping("error"))
    with pytest.raises(ValueError, match="nvme"):
        trainer.train()
    assert trainer.state.global_step == 0


@present_cpu_as_accelerator()
def check_trainer_resumes():
    def make_untied_model():  # the Trainer cannot write the tied weights of a plain module to safetensors
        (model := LossNetwork()).body[2] = torch.nn.Linear(WIDTH, WIDTH)
        return model

    for gathers_on_save in (False, True):
        options = {
            "make_model": make_untied_model if gathers_on_save else LossNetwork,
            "save_strategy": "epoch",
            "zero_options": {"stage3_gather_16bit_weights_on_model_save": gathers_on_save},
        }
        trainer, outputs = make_trainer(EarlyStopping("error"), **options)
        trainer.train()
        assert_ends_on(trainer, outputs, expected := outputs[BEST_INDEX])
        for step in (BEST_INDEX + 1, BEST_INDEX + 2):
            trainer, outputs = make_trainer(EarlyStopping("error"), num_train_epochs=4, **options)
            trainer.train(str(get_shared_directory() / f"checkpoint-{step}"))
            assert Path(trainer.state.best_model_checkpoint).name == f"checkpoint-{BEST_INDEX + 1}"
            assert_ends_on(trainer, outputs, expected)


@present_cpu_as_accelerator()
def check_trainer_with_load_best_model_at_end():
    options = {"save_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": False}
    trainer, outputs = make_trainer(callback := EarlyStopping(), metric_for_best_model="error", **options)
    trainer.train()
    assert callback.restore_best_weights
    assert_ends_on(trainer, outputs, outputs[BEST_INDEX])


@present_cpu_as_accelerator()
def check_trainer_saves_best_pretrained_model():
    """`from_pretrained` partitions the model while loading, and `save_model` gathers it."""
    sizes = {"n_layer": 1, "n_embd": 34, "n_head": 1, "vocab_size": 51, "n_positions": 4}
    token_ids, directory = torch.arange(4), get_shared_directory()
    logits = []

    def compute_metrics(prediction):
        logits.append(torch.tensor(prediction.predictions[0]))
        return {"error": VALUES[trainer.state.global_step - 1]}

    transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # of the previous scenario
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(directory / "initial")
    torch.distributed.barrier()
    arguments = make_arguments({"stage3_gather_16bit_weights_on_model_save": True}, save_strategy="epoch")
    model = transformers.GPT2LMHeadModel.from_pretrained(directory / "initial")
    assert model.lm_head.weight.numel() == 0
    rows = [{"input_ids": token_ids, "labels": token_ids}] * 4
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=compute_metrics,
        callbacks=[EarlyStopping("error")],
    )
    trainer.train()
    trainer.save_model(str(directory / "final"))
    torch.distributed.barrier()

    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    saved_model = transformers.GPT2LMHeadModel.from_pretrained(directory / "final")
    assert not torch.allclose(logits[-1], logits[BEST_INDEX], atol=1e-3)
    torch.testing.assert_close(saved_model(token_ids[None]).logits[0], logits[BEST_INDEX])
