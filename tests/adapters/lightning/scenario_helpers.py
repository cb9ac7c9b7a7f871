"""Builds the Trainer and the module of a generated scenario."""

import os
from glob import glob

import lightning
import numpy as np
import torch
import torchmetrics
from hypothesis import strategies as st
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.adapters import scenarios
from tests.adapters.lightning.network_helpers import (
    DEVICE_OPTIONS,
)
from tests.adapters.scenarios import (
    KilledError,
    ValidationLog,
    one_of,
    select_options,
)

dataset = TensorDataset(torch.from_numpy(scenarios.x), torch.from_numpy(scenarios.y))
TRAINER_OPTIONS = {
    "limit_val_batches": one_of(1, 0.5),
    "accumulate_grad_batches": one_of(2, 3),
    "max_steps": st.integers(4, 25),
    "min_epochs": st.integers(1, 4),
    "num_sanity_val_steps": one_of(0, -1),
    "log_every_n_steps": one_of(1, 3),
    "logger": st.just(False),
    "enable_progress_bar": st.just(False),
    "enable_model_summary": st.just(False),
    "inference_mode": st.just(False),
    "reload_dataloaders_every_n_epochs": st.just(1),
    "precision": one_of("64-true", "bf16-mixed"),
}
SCHEDULES = one_of(
    {},
    *({"val_check_interval": interval} for interval in (0.5, 0.34, 0.75, 1, 2, 3)),
    {"check_val_every_n_epoch": 2},
    {"check_val_every_n_epoch": 2, "val_check_interval": 0.5},
    {"check_val_every_n_epoch": None, "val_check_interval": 5},
)
CHECKPOINTS = one_of(
    None,
    {"save_last": True},
    {"save_last": True, "monitor": "val_loss"},
    {"save_last": True, "every_n_train_steps": 2},
    {"save_last": True, "every_n_train_steps": 3, "save_top_k": 0},
    {"save_last": True, "save_on_train_epoch_end": True},
    {"every_n_epochs": 2},
)
CALLBACK_FACTORIES = {
    "rates": callbacks.LearningRateMonitor,
    "timer": lambda: callbacks.Timer("01:00:00:00"),
    "summary": callbacks.ModelSummary,
}
SWAPS = one_of(
    ("on_validation_start", "on_validation_end"),
    ("on_validation_epoch_start", "on_validation_epoch_end"),
    ("on_validation_batch_start", "on_validation_batch_end"),
    ("on_validation_start", "on_validation_end", "on_train_end"),  # it leaves its average in the module
    "WeightAveraging",
)
LOGGING_METHODS = one_of(
    "step", "step and epoch", "dict", "metric", "epoch end", "callback", "callback_metrics"
)


def copy_weights(module):
    return {key: value.cpu().double().numpy().copy() for key, value in module.state_dict().items()}


class ScenarioModule(lightning.LightningModule):
    def __init__(self, scenario, validation_log):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.mean = torchmetrics.MeanMetric()
        self.scenario, self.validation_log, self.value, self.kill_at, self.resume_position = (
            scenario,
            validation_log,
            9.0,
            None,
            0,
        )
        self.exports, self.earlier_validations = [], []
        self.automatic_optimization = not is_manual(scenario)

    @property
    def position(self):
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.processed

    def training_step(self, batch, index):
        if self.position == self.kill_at:
            raise KilledError
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            if index % 2:
                self.optimizers().step(), self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch, index):
        self.net(batch[0])
        if index == 0 and not self.trainer.sanity_checking:
            self.value = self.validation_log.add_validation(self.position, copy_weights(self))
        elif index == 0:
            self.value = self.sanity_value = self.get_previous_value()
        logging_method = self.scenario["logs"]
        if logging_method in ("step", "step and epoch"):
            self.log("val_loss", self.value, on_step=logging_method != "step", on_epoch=True, prog_bar=True)
        elif logging_method == "dict":
            self.log_dict({"val_loss": self.value, "val_other": 0.0})
        elif logging_method == "metric":
            self.mean.update(self.value)
            self.log("val_loss", self.mean)

    def get_previous_value(self):
        """Return what the current weights have scored before, as a real metric would in a sanity check."""
        weights = copy_weights(self)
        values = [
            validation.value
            for validation in [*self.earlier_validations, *self.validation_log]
            if all(np.array_equal(validation.weights[key], weights[key]) for key in weights)
        ]
        return min(values, default=9.0)

    def test_step(self, batch, index):
        self.tested = copy_weights(self)

    def on_validation_epoch_end(self):
        if self.scenario["logs"] == "epoch end":
            self.log("val_loss", self.value)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["validations"] = len(self.validation_log)

    def on_load_checkpoint(self, checkpoint):
        self.resume_position = checkpoint["validations"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        if self.scenario.get("scheduler") is None or not self.automatic_optimization:
            return optimizer
        if self.scenario["scheduler"] == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            options = {"monitor": "val_loss", "strict": False}
        else:
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
            options = {"interval": self.scenario["scheduler"]}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **options}}


def is_manual(scenario):
    return "manual" in scenario and "accumulate_grad_batches" not in scenario


def make_logging_callback(logging_method):
    def log_value(trainer, module):
        module.log("val_loss", module.value)

    def write_value(trainer, module):
        trainer.callback_metrics["val_loss"] = torch.tensor(module.value)

    hooks = {
        "callback": {"on_validation_epoch_end": log_value},
        "callback_metrics": {"on_validation_end": write_value},
    }
    return callbacks.LambdaCallback(**hooks.get(logging_method, {}))


def make_averaging_callback(hooks):
    if hooks == "WeightAveraging":
        # The default on a CPU. The default on a GPU raises inside torch for BatchNorm's integer count.
        return callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_swa_avg_fn())
    average = scenarios.MovingAverage()
    swaps = dict.fromkeys(hooks, lambda trainer, module, *_: average.swap(module))
    return callbacks.LambdaCallback(on_train_batch_end=lambda _, module, *__: average.update(module), **swaps)


def export_weights(trainer, module):
    module.exports.append(copy_weights(module))


def prepare_scenario(scenario, early_stopping):
    has_logger = scenario.get("logger", True)
    other_callbacks = [
        CALLBACK_FACTORIES[name]() for name in sorted(scenario["others"]) if has_logger or name != "rates"
    ]
    if scenario.get("checkpoint"):
        other_callbacks.append(callbacks.ModelCheckpoint("saved", **scenario["checkpoint"]))
    if "swaps" in scenario:
        other_callbacks.append(make_averaging_callback(scenario["swaps"]))
    exporter = callbacks.LambdaCallback(on_train_end=export_weights, on_fit_end=export_weights)
    trainer = lightning.Trainer(
        callbacks=[
            make_logging_callback(scenario["logs"]),
            exporter,
            *scenarios.shuffle_callbacks(scenario, [early_stopping, *other_callbacks]),
        ],
        max_epochs=scenario["epochs"],
        limit_train_batches=scenario["batches"],
        enable_checkpointing=scenario.get("checkpoint", True) is not None,
        **DEVICE_OPTIONS | scenario["schedule"] | select_options(scenario, *TRAINER_OPTIONS),
    )
    return trainer, ScenarioModule(scenario, ValidationLog(scenario))


def fit_scenario(trainer, module, **options):
    trainer.fit(module, DataLoader(dataset, 4), DataLoader(dataset, 16), **options)


def find_newest_checkpoint():
    files = glob("saved/last.ckpt") or glob("**/epoch*.ckpt", recursive=True)
    return max(files, key=os.path.getmtime, default=None)
