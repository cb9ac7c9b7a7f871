"""Rank scenarios for the Lightning callback."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.torch.distributed.helpers import (
    RANK,
    ROWS,
    WORLD_SIZE,
    assert_initial_evaluation_is_best,
    assert_matches_rank_zero_file,
    broadcast_from_rank_zero,
    make_model,
)


class Regressor(lightning.LightningModule):
    """Logs its real `val_loss`, and the next value of `curve` as `val_error`."""

    def __init__(self, curve=()):
        super().__init__()
        self.network, self.curve, self.validation_losses = make_model(32), list(curve), []

    def training_step(self, batch):
        return nn.functional.mse_loss(self.network(batch[:, :4]), batch[:, 4:])

    def validation_step(self, batch):
        self.log("val_loss", loss := self.training_step(batch))
        if self.trainer.sanity_checking:
            self.log("val_error", -99.0)
            return
        self.validation_losses.append(loss.item())  # a validation has one batch
        if self.curve:
            self.log("val_error", float(self.curve.pop(0)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


class OverfittingRegressor(Regressor):
    """Has no batch normalization, so its loss depends on its parameters alone."""

    def __init__(self):
        super().__init__()
        self.network[1] = nn.ReLU()


class ShardedRegressor(OverfittingRegressor):
    def configure_model(self):
        fully_shard(self.network, mesh=self.device_mesh["data_parallel"])


class MovingAverage(Callback):
    """Swaps an exponential moving average of the parameters in for each validation."""

    averages = None

    def on_train_batch_end(self, trainer, module, *args):
        self.averages = self.averages or [parameter.detach().clone() for parameter in module.parameters()]
        for average, parameter in zip(self.averages, module.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.2)

    def swap_parameters(self, trainer, module):
        if self.averages:
            for average, parameter in zip(self.averages, module.parameters(), strict=True):
                trained_value = parameter.data.clone()
                parameter.data.copy_(average)
                average.copy_(trained_value)

    on_validation_start = on_validation_end = swap_parameters


def run_fit(module, callbacks, ckpt_path=None, strategy="ddp", **options):
    """Fit `module` on all ranks, and return the trainer."""
    trainer = lightning.Trainer(
        callbacks=callbacks,
        strategy=strategy,
        accelerator="cpu",
        devices=WORLD_SIZE,
        max_epochs=20,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        **options,
    )
    trainer.fit(module, DataLoader(ROWS[:16], 4), DataLoader(ROWS[16:], 16), ckpt_path=ckpt_path)
    return trainer


@torch.no_grad()
def compute_validation_loss(module):
    return module.training_step(ROWS[16:]).item()


def check_lightning_stop_and_resume():
    def get_fit_history(curve, patience, ckpt_path=None):
        callback = EarlyStopping("val_error", patience=patience, path_to_save="best.pt")
        checkpoint_callback = ModelCheckpoint("../..", save_last=True, save_top_k=0)
        run_fit(module := Regressor(curve), [callback, checkpoint_callback], ckpt_path)
        assert_matches_rank_zero_file(module)
        return callback.stopper.history

    assert get_fit_history([[5, 4, 3], [1, 4, 7]][RANK], 2) == [(2, 3), (4, 4), (6, 5)]
    assert get_fit_history([9], 3, "../../last.ckpt") == [(2, 3), (4, 4), (6, 5), (8, 9)]


def check_lightning_with_ema():
    for options in ({}, {"val_check_interval": 0.5}):
        module, callback = OverfittingRegressor(), EarlyStopping(patience=4)
        trainer = run_fit(
            module, [MovingAverage(), callback, ModelCheckpoint(".", save_last=True)], **options
        )
        assert callback.stopper.stopped
        assert compute_validation_loss(module) == pytest.approx(callback.best, rel=1e-5)
        mean_losses = trainer.strategy.reduce(torch.tensor(module.validation_losses)).tolist()
        assert [value for _, value in callback.stopper.history] == pytest.approx(mean_losses, rel=1e-5)


def check_lightning_with_fsdp2():
    def get_fit_result(ckpt_path=None):
        strategy = ModelParallelStrategy(WORLD_SIZE, 1, save_distributed_checkpoint=False)
        module, callback = ShardedRegressor(), EarlyStopping(patience=4)
        trainer = run_fit(module, [callback, ModelCheckpoint(".", save_last=True)], ckpt_path, strategy)
        assert compute_validation_loss(module) == pytest.approx(callback.best, rel=1e-5)
        return trainer.global_step, callback.best

    expected = get_fit_result()
    assert get_fit_result(broadcast_from_rank_zero(os.path.abspath("last.ckpt"))) == expected


def check_lightning_with_judge_start():
    callback = EarlyStopping("val_error", patience=2, judge_start=True)
    run_fit(module := Regressor([[1, 5, 6], [3, 5, 6]][RANK]), [callback])
    torch.testing.assert_close(module.state_dict(), Regressor().state_dict())
    assert_initial_evaluation_is_best(callback)
