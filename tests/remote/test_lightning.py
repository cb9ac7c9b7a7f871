"""The Lightning callback with `path_to_save` and its checkpoints at URLs."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from stopwatch_es.adapters.lightning import EarlyStopping
from stopwatch_es.adapters.torch import restore
from tests.remote.helpers import LOSSES, PreemptionError, clear_working_directory


class ScriptedModule(lightning.LightningModule):
    """Stores the epoch in a buffer, and logs that epoch's entry of `LOSSES`."""

    def __init__(self, preemption_epoch=None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.register_buffer("epoch", torch.tensor(-1))
        self.preemption_epoch = preemption_epoch

    def training_step(self, batch):
        if self.current_epoch == self.preemption_epoch:
            raise PreemptionError
        self.epoch.fill_(self.current_epoch)
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.log("val_loss", LOSSES[self.current_epoch], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_module(module, bucket, key, ckpt_path=None):
    callback = EarlyStopping("val_loss", patience=3, path_to_save=key and f"{bucket.url}/{key}")
    checkpoint = ModelCheckpoint(f"{bucket.url}/checkpoints", filename="{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=len(LOSSES),
        callbacks=[callback, checkpoint],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(torch.ones(2, 1))
    trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
    return callback


@pytest.mark.parametrize(
    ("key", "checkpoint_epoch"),
    [(None, 2), ("best.pt", 2), ("best.pt", 0), ("best.safetensors", 1)],
    ids=["memory", "object", "object ahead of checkpoint", "sidecar"],
)
def test_fit_resumes_on_empty_disk(bucket, key, checkpoint_epoch):
    with pytest.raises(PreemptionError):
        fit_module(ScriptedModule(preemption_epoch=3), bucket, key)
    clear_working_directory()
    ckpt_path = f"{bucket.url}/checkpoints/epoch={checkpoint_epoch}.ckpt"
    callback = fit_module(module := ScriptedModule(), bucket, key, ckpt_path)
    assert (callback.best_epoch, callback.stopped_epoch, module.epoch.item()) == (1, 4, 1)
    assert not [name for name in bucket.list_keys() if name.startswith("best.1.")]
    assert os.listdir() == []
    if key:
        restore(restored := ScriptedModule(), f"{bucket.url}/{key}")
        assert restored.epoch.item() == 1
