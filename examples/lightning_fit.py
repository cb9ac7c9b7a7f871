"""Lightning: fit() returns with the best weights in the module."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stopwatch_es.adapters.lightning import EarlyStopping


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
x = torch.randn(400, 20)
y = x[:, :3].sum(1, keepdim=True) + torch.randn(400, 1)
train, val = (DataLoader(TensorDataset(x[rows], y[rows]), 50) for rows in (slice(100), slice(100, None)))

model, callback = Regressor(), EarlyStopping("val_loss", patience=5, verbose=1)
trainer = lightning.Trainer(max_epochs=200, devices=1, callbacks=[callback], enable_progress_bar=False)
trainer.fit(model, train, val)
print(callback.stopper)
print(f"restored model {trainer.validate(model, val, verbose=False)[0]['val_loss']:.6g}")
