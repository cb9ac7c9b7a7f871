"""ZeRO-3 under Lightning's `DeepSpeedStrategy`. Each function runs on every rank."""

from unittest.mock import patch

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.utils.data import DataLoader

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.torch.distributed.helpers import WORLD_SIZE
from tests.deepspeed.helpers import (
    BEST_INDEX,
    INPUTS,
    VALUES,
    Network,
    assert_full_state,
    assert_restored,
    compute_outputs,
    get_shared_directory,
    make_config,
    make_optimizer,
    record_gathers,
    zero_to_fp32,
)


class CpuDeepSpeedStrategy(DeepSpeedStrategy):
    """Skips the checks that the devices are GPUs."""

    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def init_deepspeed(self):
        with patch("lightning.pytorch.strategies.deepspeed.argparse") as argparse:
            argparse.Namespace.return_value = None  # it would have the device's index, which a CPU lacks
            super().init_deepspeed()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = None
        self.outputs = []

    def configure_model(self):
        self.network = self.network or Network()

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch):
        return self(batch).float().square().mean()

    def validation_step(self, batch):
        self.outputs.append(self(INPUTS).clone())
        self.log("val_loss", float(VALUES[self.current_epoch]))

    def test_step(self, batch):
        self.outputs.append(self(INPUTS).clone())

    def configure_optimizers(self):
        return make_optimizer(self)


def remove_key_prefix(state):
    return {key.removeprefix("network."): value for key, value in state.items()}


def make_loader():
    return DataLoader(INPUTS, batch_size=len(INPUTS))


def run_fit(callback, checkpoint_path=None, dtype=torch.float32, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=WORLD_SIZE,
        strategy=CpuDeepSpeedStrategy(config=make_config(dtype), process_group_backend="gloo"),
        precision="bf16-true" if dtype is torch.bfloat16 else "32-true",
        callbacks=[callback],
        default_root_dir=get_shared_directory(),
        logger=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        **{"max_epochs": 3} | options,
    )
    trainer.fit(module := Module(), make_loader(), make_loader(), ckpt_path=checkpoint_path)
    return trainer, module


def check_lightning_ends_on_best():
    for dtype in (torch.float32, torch.bfloat16):
        callback = EarlyStopping("val_loss", patience=1)
        with record_gathers() as gather:
            trainer, module = run_fit(callback, dtype=dtype, max_epochs=5, enable_checkpointing=False)
        expected = module.outputs[BEST_INDEX]
        assert len(module.outputs) == BEST_INDEX + 2 and not gather.called
        assert not torch.equal(module.outputs[-1], expected)
        assert_restored(trainer.strategy.model, expected)
        assert_full_state(remove_key_prefix(callback.stopper.load()), expected)


def check_lightning_best_checkpoint_and_resume():
    trainer, module = run_fit(EarlyStopping("val_loss"))
    expected = module.outputs[BEST_INDEX]
    assert torch.equal(compute_outputs(module), expected)
    best_path = trainer.checkpoint_callback.best_model_path
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(best_path)
    assert_full_state(remove_key_prefix(state), expected)

    (last_path,) = get_shared_directory().glob("checkpoints/epoch=2-*.ckpt")
    trainer, module = run_fit(EarlyStopping("val_loss"), last_path, max_epochs=4)
    assert not torch.equal(module.outputs[-1], expected)
    assert_restored(trainer.strategy.model, expected)


def check_lightning_restores_into_inference_engine():
    """`test()` builds an engine without an optimizer, which keeps the small parameters gathered."""
    trainer, module = run_fit(callback := EarlyStopping("val_loss"), enable_checkpointing=False)
    trainer.test(other_module := Module(), make_loader(), verbose=False)
    callback.restore(other_module)
    assert torch.equal(compute_outputs(other_module), module.outputs[BEST_INDEX])
