"""A LightningModule with one weight, which is 1, 1.9, 2.71, 3.44, 4.1, ... after each epoch."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

BEST_WEIGHT = 1.9  # for a validation target of 2


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, targets):
        return (self.weight - targets).square().mean()

    def validation_step(self, targets):
        self.log("val_loss", self.training_step(targets))

    def test_step(self, targets):
        self.validation_step(targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class InterruptedRegressor(Regressor):
    interrupt_epoch = 4

    def on_train_epoch_start(self):
        if self.current_epoch == self.interrupt_epoch:
            self.interrupt_epoch = None
            raise KeyboardInterrupt


class RecordingLogger(CSVLogger):
    def __init__(self):
        super().__init__("logs")
        self.losses = []

    def log_metrics(self, metrics, step=None):
        self.losses.append(metrics["val_loss"])


def make_loader(target, row_count=2):
    return DataLoader(torch.full((row_count,), float(target)), batch_size=2)


def make_trainer(*callbacks, trainer_class=lightning.Trainer, **options):
    defaults = {"max_epochs": 5, "accelerator": "cpu", "logger": False, "num_sanity_val_steps": 0}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
    return trainer_class(callbacks=list(callbacks), **defaults | options)


def run_fit(trainer, module=None, target=2, row_count=2, max_epochs=None, **options):
    """Fit `module`, validate it against `target`, and return it."""
    module = Regressor() if module is None else module
    if max_epochs is not None:
        trainer.fit_loop.max_epochs = max_epochs
    trainer.fit(module, make_loader(10), make_loader(target, row_count), **options)
    return module


def load_weight(checkpoint_path):
    return torch.load(checkpoint_path)["state_dict"]["weight"].item()


def load_best_weight(trainer):
    return load_weight(trainer.checkpoint_callback.best_model_path)


def list_checkpoints(pattern="*"):
    return sorted(path.name for path in Path().rglob(f"{pattern}.ckpt"))
