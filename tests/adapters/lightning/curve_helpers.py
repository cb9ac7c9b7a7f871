"""A LightningModule that logs a given sequence of validation values."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

curve_rows = torch.randn(32, 5, generator=torch.Generator().manual_seed(0))
curve_train_loader, curve_val_loader = DataLoader(curve_rows[:16], 4), DataLoader(curve_rows[16:], 16)


class CurveModule(lightning.LightningModule):
    """Logs its real `val_loss`, and the values of `curve` as `val_error`."""

    def __init__(self, curve=()):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
        self.curve, self.losses, self.lr = dict(curve) if isinstance(curve, dict) else list(curve), [], 0.05

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[:, :4]), batch[:, 4:])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def on_validation_epoch_end(self):
        if self.trainer.state.fn != "fit" or self.trainer.sanity_checking:
            self.log("val_error", -99.0)
        elif self.curve:
            self.losses.append(compute_loss(self))
            value = self.curve[self.global_step] if isinstance(self.curve, dict) else self.curve.pop(0)
            if value is KeyboardInterrupt:
                raise value
            self.log("val_error", float(value))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


@torch.no_grad()
def compute_loss(module):
    return module.eval().training_step(curve_rows[16:]).item()


def make_curve_trainer(*callbacks, **options):
    defaults = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    has_checkpointer = any(
        isinstance(callback, lightning.pytorch.callbacks.ModelCheckpoint) for callback in callbacks
    )
    return lightning.Trainer(
        callbacks=list(callbacks),
        enable_checkpointing=has_checkpointer,
        **{"max_epochs": 20} | defaults | options,
    )
