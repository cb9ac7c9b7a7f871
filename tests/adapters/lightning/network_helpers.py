"""A small network that overfits, and the Lightning features that tests combine it with."""

import os
from dataclasses import dataclass, field

import lightning
import pytest
import schedulefree
import torch
from lightning.pytorch import Callback, callbacks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters import regression_data
from tests.adapters.regression_data import TRAIN_ROW_COUNT
from tests.adapters.scenarios import (
    KilledError,
)

x, y = torch.from_numpy(regression_data.x), torch.from_numpy(regression_data.y)
train_loader = DataLoader(TensorDataset(x[:TRAIN_ROW_COUNT], y[:TRAIN_ROW_COUNT]), 8)
val_loader = DataLoader(TensorDataset(x[TRAIN_ROW_COUNT:], y[TRAIN_ROW_COUNT:]), 32)
DEVICE_OPTIONS = {"accelerator": "cuda" if torch.cuda.is_available() else "cpu", "devices": 1}
QUIET_OPTIONS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
} | DEVICE_OPTIONS


class NetworkMixin:
    logging_hook = "validation_step"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
        self.lr, self.losses, self.validation_values = 0.03, [], []

    def training_step(self, batch, index=None):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.losses[index:] = [self.training_step(batch)]
        self.log_in_hook("validation_step", self.losses[-1])

    def test_step(self, batch, index):
        self.log("val_loss", self.training_step(batch))

    def on_validation_epoch_end(self):
        self.log_in_hook("on_validation_epoch_end", value := sum(self.losses) / len(self.losses))
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.validation_values.append(value.item())

    def on_train_epoch_end(self):
        if self.losses:
            self.log_in_hook("on_train_epoch_end", sum(self.losses) / len(self.losses))

    def log_in_hook(self, hook, value):
        if hook == self.logging_hook:
            self.log("val_loss", value)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


@torch.no_grad()
def compute_score(module):
    """Return the validation loss of the current weights."""
    device = next(module.parameters()).device
    return module.training_step((x[TRAIN_ROW_COUNT:].to(device), y[TRAIN_ROW_COUNT:].to(device))).item()


def make_module(*mixins, package=lightning.pytorch):
    return type("Module", (*mixins, NetworkMixin, package.LightningModule), {})()


class WeightSwapper:
    """A third-party moving average that the hook `swap_in` swaps in, and `swap_out` swaps out."""

    def __init__(self, swap_in, swap_out, start_epoch=0):
        self.hooks, self.start_epoch, self.average = (swap_in, swap_out), start_epoch, None

    def handle_hook(self, hook, trainer, module):
        if hook == "on_train_batch_end":
            self.average = self.average or [parameter.detach().clone() for parameter in module.parameters()]
            for average, parameter in zip(self.average, module.parameters(), strict=True):
                average.lerp_(parameter.detach(), 0.2)
        elif hook in self.hooks and self.average and trainer.current_epoch >= self.start_epoch:
            for average, parameter in zip(self.average, module.parameters(), strict=True):
                original = parameter.data.clone()
                parameter.data.copy_(average), average.copy_(original)

    def make_callback(self):
        hooks = ["on_train_batch_end", *self.hooks]
        methods = {
            hook: lambda _, trainer, module, *args, hook=hook, **kwargs: self.handle_hook(
                hook, trainer, module
            )
            for hook in hooks
        }
        return type("Average", (Callback,), methods)()

    def make_mixin(self):
        def make_method(hook):
            def call_hook(module, *args, **kwargs):
                getattr(super(mixin, module), hook)(*args, **kwargs)
                self.handle_hook(hook, module.trainer, module)

            return call_hook

        mixin = type("Average", (), {hook: make_method(hook) for hook in ["on_train_batch_end", *self.hooks]})
        return mixin


class ScheduleFreeMixin:
    def configure_optimizers(self):
        self.optimizer = schedulefree.AdamWScheduleFree(self.parameters(), lr=0.05)
        return self.optimizer

    def on_train_batch_start(self, *args):
        self.optimizer.train()

    def on_validation_epoch_start(self):
        self.optimizer.eval()

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        if self.trainer.state.fn == "fit":
            self.optimizer.train()


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch >= 1:
            self.make_trainable(module.net[0])


class Shrinking(Callback):
    def on_validation_end(self, trainer, module):
        if trainer.current_epoch >= 1 and trainer.state.fn == "fit":
            module.net[2].weight.data.mul_(0.9)


@dataclass
class Configuration:
    """Additions to a fit. The dicts hold arguments of Trainer, EarlyStopping and ModelCheckpoint."""

    callbacks: list = field(default_factory=list)
    mixins: list = field(default_factory=list)
    trainer: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    checkpoint: dict = field(default_factory=dict)


def configure_pruning(**options):
    return Configuration(
        [callbacks.ModelPruning("l1_unstructured", amount=0.05, parameter_names=["weight"], **options)]
    )


def configure_logging_hook(hook):
    return Configuration(mixins=[type("Logs", (), {"logging_hook": hook})])


WEIGHT_FEATURES = {
    "nothing": Configuration,
    "EMA callback": lambda: Configuration(
        [WeightSwapper("on_validation_start", "on_validation_end").make_callback()]
    ),
    "EMA that starts late": lambda: Configuration(
        [WeightSwapper("on_validation_epoch_start", "on_validation_epoch_end", start_epoch=2).make_callback()]
    ),
    "EMA in the module": lambda: Configuration(
        mixins=[WeightSwapper("on_validation_start", "on_validation_epoch_end").make_mixin()]
    ),
    "EMA around each batch": lambda: Configuration(
        mixins=[
            WeightSwapper("on_validation_batch_start", "on_validation_batch_end", start_epoch=1).make_mixin()
        ]
    ),
    "schedule-free": lambda: Configuration(mixins=[ScheduleFreeMixin]),
    "pruning": configure_pruning,
    "pruning after validation": lambda: configure_pruning(prune_on_train_epoch_end=False),
    "pruning that starts late": lambda: configure_pruning(apply_pruning=lambda epoch: epoch > 5),
    "shrinking after validation": lambda: Configuration([Shrinking()]),
    "unfreezing": lambda: Configuration([Unfreezing()], options={"trainable_only": True}),
    "WeightAveraging": lambda: Configuration([callbacks.WeightAveraging()]),
    "WeightAveraging and unfreezing": lambda: Configuration(
        [callbacks.WeightAveraging(), Unfreezing()], options={"trainable_only": True}
    ),
}
TRAINER_FEATURES = {
    "nothing": Configuration,
    "logged after validation": lambda: configure_logging_hook("on_validation_epoch_end"),
    "accumulation": lambda: Configuration([callbacks.GradientAccumulationScheduler({0: 2})]),
    "checkpoints by step": lambda: Configuration(checkpoint={"every_n_train_steps": 2}),
    "every second epoch": lambda: Configuration(trainer={"check_val_every_n_epoch": 2}),
    "built-in EarlyStopping": lambda: Configuration([callbacks.EarlyStopping("val_loss", patience=3)]),
    "min_epochs": lambda: Configuration(trainer={"min_epochs": 12}),
    "max_steps": lambda: Configuration(trainer={"max_steps": 30}),
    "no inference mode": lambda: Configuration(trainer={"inference_mode": False}),
    "progress bar": lambda: Configuration(trainer={"enable_progress_bar": True}),
}
STANDALONE_FEATURES = {
    "logged at the epoch's end": lambda: configure_logging_hook("on_train_epoch_end"),
    "twice an epoch": lambda: Configuration(trainer={"val_check_interval": 0.5}),
    "LearningRateFinder": lambda: Configuration(
        [callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)]
    ),
}


class KillCallback(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.current_epoch == self.epoch:
            raise KilledError


def prepare_fit(factories, is_first=False, path=None, kill_epoch=None):
    """Return a Trainer, a module and the callback that combine the results of `factories`."""
    configurations = [factory() for factory in factories]

    def merge_options(field_name):
        return {
            key: value
            for configuration in configurations
            for key, value in getattr(configuration, field_name).items()
        }

    callback = EarlyStopping(patience=4, path_to_save=path, **merge_options("options"))
    other_callbacks = [callback for configuration in configurations for callback in configuration.callbacks]
    all_callbacks = [callback, *other_callbacks] if is_first else [*other_callbacks, callback]
    all_callbacks += [
        KillCallback(kill_epoch),
        callbacks.ModelCheckpoint(".", save_last=True, **merge_options("checkpoint")),
    ]
    trainer = lightning.Trainer(
        callbacks=all_callbacks, **{"max_epochs": 15} | QUIET_OPTIONS | merge_options("trainer")
    )
    return (
        trainer,
        make_module(*(mixin for configuration in configurations for mixin in configuration.mixins)),
        callback,
    )


def check_fit(factories, is_first=False, path=None, kill_epoch=None):
    """Fit, resume after a kill in `kill_epoch`, and assert that the final weights score `best`."""
    trainer, module, callback = prepare_fit(factories, is_first, path, kill_epoch)
    resumed_values = []
    try:
        trainer.fit(module, train_loader, val_loader)
    except KilledError:
        key, first_values = callback.state_key, module.validation_values
        trainer, module, callback = prepare_fit(factories, is_first, path)
        stored = torch.load("last.ckpt")["callbacks"][key] if os.path.exists("last.ckpt") else {}
        stored_best, resumed_values = stored.get("best"), first_values[: stored.get("seen", 0)]
        trainer.fit(
            module, train_loader, val_loader, ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None
        )
        assert stored_best is None or callback.best <= stored_best
    assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)
    observed = [value for _, value in callback.stopper.history]
    means = trainer.strategy.reduce(torch.tensor(resumed_values + module.validation_values))
    assert observed == pytest.approx(means.tolist(), rel=1e-5)
    return trainer, module, callback


class TrainingMetricsMixin:
    def training_step(self, batch, index=None):
        loss = super().training_step(batch)
        if self.trainer.training:
            self.log("step_loss", loss)
            self.log("mean_loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("late_loss", 1 / (1 + self.current_epoch))
