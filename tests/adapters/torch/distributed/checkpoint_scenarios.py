"""Rank scenarios for sharded checkpoints. Each `resume` scenario reads what another world size has saved."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import DistributedType, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from stopwatch_es import CheckpointError
from stopwatch_es.adapters import lightning as lightning_adapter
from stopwatch_es.adapters import torch as torch_adapter
from stopwatch_es.adapters import transformers as transformers_adapter
from tests.adapters.torch.distributed.helpers import (
    RANK,
    ROWS,
    WORLD_SIZE,
    assert_epoch_weights,
    is_sharded,
    make_model,
    observe_curve,
    set_epoch_weights,
)

CURVE = [3, 1, 2, 4, 5, 6]
SHARED_DIRECTORY = Path("../../../shared")  # of all ranks and launches


class Network(nn.Module):
    """Has uneven and empty shards. With `has_rank_buffers`, its running statistics differ by rank."""

    def __init__(self, has_rank_buffers=False):
        super().__init__()
        self.layers, self.has_rank_buffers = make_model(), has_rank_buffers

    def forward(self, inputs, labels=None):
        outputs = self.layers(inputs)
        return {"loss": outputs.mean() * 0, "logits": outputs}

    def set_weights(self, epoch):
        set_epoch_weights(self.layers, epoch)
        if not self.has_rank_buffers:
            self.layers[1].running_mean -= RANK
            self.layers[1].running_var -= RANK


class ShardedModule(lightning.LightningModule):
    """Validates the weights of `set_epoch_weights`, and logs the epoch's value of `curve`."""

    def __init__(self, curve=CURVE, has_rank_buffers=False):
        super().__init__()
        self.network, self.curve = Network(has_rank_buffers), curve

    def configure_model(self):
        if self.device_mesh is not None:
            for layer in self.network.layers:
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.network(batch)["loss"]

    def on_train_batch_end(self, *args):
        self.network.set_weights(self.current_epoch)

    def validation_step(self, batch):
        self.log("val_loss", float(self.curve[self.current_epoch]), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0, momentum=0.5)


def run_fit(module, callbacks, epoch_count, ckpt_path=None):
    trainer = lightning.Trainer(
        callbacks=callbacks,
        strategy=ModelParallelStrategy(WORLD_SIZE, 1),
        accelerator="cpu",
        devices=WORLD_SIZE,
        max_epochs=epoch_count,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        num_sanity_val_steps=0,
    )
    loader = DataLoader(ROWS[:, :4], len(ROWS))
    trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
    return trainer


@contextmanager
def forbid_gather():
    def gather_scalar(tensor, full_tensor=DTensor.full_tensor):
        assert tensor.ndim == 0, "a sharded tensor was gathered"  # accelerate gathers the gradients' norms
        return full_tensor(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DTensor, "full_tensor", gather_scalar)
        yield


def list_best_directories(checkpoint_directory):
    return [path.name for path in checkpoint_directory.glob("best-*")]


def read_inodes(checkpoint_directory):
    inodes = {path.stat().st_ino for path in checkpoint_directory.glob("best-*/*")}
    assert len(inodes) == WORLD_SIZE + 1
    return inodes


def make_checkpointer(name, **options):
    options = {"filename": "{epoch}", "auto_insert_metric_name": False, "save_top_k": -1} | options
    return ModelCheckpoint(SHARED_DIRECTORY / name, **options)


def check_lightning_saves_shards():
    directory, callback = SHARED_DIRECTORY / "lightning", lightning_adapter.EarlyStopping(patience=9)
    with forbid_gather():
        trainer = run_fit(module := ShardedModule(), [callback, make_checkpointer("lightning")], 4)
        trainer.save_checkpoint(directory / "final.ckpt")
    assert_epoch_weights(module.network.layers.state_dict(), 1)
    assert "save_checkpoint" not in vars(trainer.strategy)
    for name in ("0", "1", "best-val_loss", "final"):
        assert (directory / f"{name}.ckpt/meta.pt").exists()
        assert list_best_directories(directory / f"{name}.ckpt") == []
    assert list_best_directories(directory / "2.ckpt") == ["best-val_loss-step2"]
    assert read_inodes(directory / "2.ckpt") == read_inodes(directory / "3.ckpt")
    state = torch.load(directory / "2.ckpt/meta.pt")["callbacks"][callback.state_key]
    assert (state["weights_in"], state["saver"]) == ("shards", {})
    with pytest.raises(ValueError, match="ckpt_path"):
        lightning_adapter.EarlyStopping().load_state_dict(state)


def check_lightning_overwrites_last_checkpoint():
    """Its model is never the best, since DCP might take any rank's buffers."""
    module = ShardedModule([3, 4, 1, 2], has_rank_buffers=True)
    callbacks = [
        lightning_adapter.EarlyStopping(patience=9),
        make_checkpointer("buffers", save_last=True),
    ]
    with forbid_gather():
        run_fit(module, callbacks, 4)
    directory = SHARED_DIRECTORY / "buffers"
    assert list_best_directories(directory / "0.ckpt") == ["best-val_loss-step1"]
    assert list_best_directories(directory / "last.ckpt") == ["best-val_loss-step3"]
    assert read_inodes(directory / "2.ckpt") == read_inodes(directory / "last.ckpt")


def check_lightning_writes_shards_without_hard_links():
    def raise_error(*args, **kwargs):
        raise PermissionError("this file system has no hard links")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", raise_error)
        run_fit(ShardedModule(), [lightning_adapter.EarlyStopping(), make_checkpointer("unlinked")], 4)
    directory = SHARED_DIRECTORY / "unlinked"
    assert read_inodes(directory / "2.ckpt").isdisjoint(read_inodes(directory / "3.ckpt"))


def check_user_calls_get_full_weights():
    class StateReader(lightning.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            states.append(callback.state_dict()["saver"])

    states, callback = [], lightning_adapter.EarlyStopping()
    run_fit(ShardedModule(), [callback, StateReader(), make_checkpointer("user")], 3)
    file_callback = lightning_adapter.EarlyStopping(path_to_save="best.pt")
    run_fit(ShardedModule(), [file_callback, make_checkpointer("file")], 3)
    if RANK == 0:
        for weights in (states[2]["weights"], torch.load("best.pt")):
            assert not any(map(is_sharded, weights.values()))
            assert_epoch_weights(weights, 1)


def check_lightning_resumes():
    paths = ["lightning/1", "lightning/3", "buffers/1", "buffers/2", "buffers/last", "unlinked/3"]
    for path, best_epoch in zip(paths, [1, 1, 0, 2, 2, 1], strict=True):
        module, callback = ShardedModule([9] * 5), lightning_adapter.EarlyStopping(patience=9)
        with forbid_gather():
            run_fit(module, [callback], 5, SHARED_DIRECTORY / f"{path}.ckpt")
        assert (callback.best_epoch, callback.stopper.evaluation_count) == (best_epoch, 5)
        assert_epoch_weights(module.network.layers.state_dict(), best_epoch)


def check_lightning_resumes_without_frozen_weights():
    def get_final_state(epoch_count, callbacks, ckpt_path=None):
        module = ShardedModule()
        module.network.frozen = nn.Linear(2, 2).requires_grad_(False)
        callback = lightning_adapter.EarlyStopping(trainable_only=True)
        run_fit(module, [callback, *callbacks], epoch_count, ckpt_path)
        assert "network.frozen.weight" not in callback.stopper.load()
        return module.network.layers.state_dict()

    get_final_state(3, [make_checkpointer("frozen")])
    metadata = dcp.FileSystemReader(SHARED_DIRECTORY / "frozen/2.ckpt/best-val_loss-step2").read_metadata()
    assert "network.frozen.weight" not in metadata.state_dict_metadata
    for name in ("1", "2"):
        assert_epoch_weights(get_final_state(4, [], SHARED_DIRECTORY / f"frozen/{name}.ckpt"), 1)


def check_lightning_resumes_with_gathered_best():
    """Release 0.4.0 stored the full best weights in `meta.pt`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lightning_adapter.private_api, "has_sharded_checkpoints", lambda trainer: False)
        run_fit(ShardedModule(), [callback := lightning_adapter.EarlyStopping(), make_checkpointer("old")], 3)
    path = SHARED_DIRECTORY / "old/2.ckpt"
    assert_epoch_weights(torch.load(path / "meta.pt")["callbacks"][callback.state_key]["saver"]["weights"], 1)
    run_fit(module := ShardedModule(), [lightning_adapter.EarlyStopping(), make_checkpointer("new")], 4, path)
    assert_epoch_weights(module.network.layers.state_dict(), 1)


def check_invalid_shards_raise_on_every_rank():
    directory = SHARED_DIRECTORY / "unlinked/2.ckpt/best-val_loss-step2"
    edits = {
        "corrupt or do not match": lambda: os.truncate(directory / "__1_0.distcp", 10),
        "belongs to another run": lambda: shutil.copytree(
            SHARED_DIRECTORY / "buffers/0.ckpt/best-val_loss-step1", directory, dirs_exist_ok=True
        ),
        "missing or incomplete": lambda: shutil.rmtree(directory),
    }
    for message, edit in edits.items():
        if RANK == 0:
            edit()
        dist.barrier()
        with pytest.raises(CheckpointError, match=message):
            run_fit(ShardedModule(), [lightning_adapter.EarlyStopping()], 5, directory.parent)


def run_training(name, epoch_count, resume=None, state_dict_type="SHARDED_STATE_DICT", **options):
    """Train under FSDP2. accelerate selects it only for an accelerator, so the CPU is presented as one."""

    class WeightSetter(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            for module in model.modules():
                getattr(module, "reshard", lambda: None)()
            model.set_weights(state.global_step - 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PartialState, "_prepare_backend", lambda *_, **__: ("gloo", DistributedType.MULTI_GPU))
        patch.setattr(PartialState, "set_device", lambda self: setattr(self, "device", torch.device("cpu")))
        arguments = TrainingArguments(
            SHARED_DIRECTORY / name,
            eval_strategy="epoch",
            save_strategy="epoch",
            num_train_epochs=epoch_count,
            learning_rate=0.0,
            optim="adamw_torch",
            max_grad_norm=0,
            report_to=[],
            disable_tqdm=True,
            ddp_backend="gloo",
            fsdp=True,
            fsdp_config={
                "auto_wrap_policy": "SIZE_BASED_WRAP",
                "min_num_params": 20,
                "state_dict_type": state_dict_type,
            },
        )
        dataset = [{"inputs": row[:4], "labels": 0} for row in ROWS[:12]]
        trainer = Trainer(
            Network(),
            arguments,
            train_dataset=dataset,
            eval_dataset=dataset,
            compute_metrics=lambda _: {"wer": CURVE[trainer.state.global_step - 1]},
            callbacks=[WeightSetter(), transformers_adapter.EarlyStopping("wer", patience=9, **options)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume and str(SHARED_DIRECTORY / resume))
    assert is_sharded(trainer.model.layers[0].weight)
    return trainer


def assert_trainer_is_at_best(trainer):
    state = trainer.model.state_dict()
    assert_epoch_weights(state, 1)
    assert Path(trainer.state.best_model_checkpoint).name == "checkpoint-2"


def check_trainer_saves_shards():
    with forbid_gather():
        trainer = run_training("trainer", 4)
    assert_trainer_is_at_best(trainer)
    directory = SHARED_DIRECTORY / "trainer"
    assert list_best_directories(directory / "checkpoint-2") == []
    assert list_best_directories(directory / "checkpoint-3") == ["best-eval_wer-step2"]
    assert read_inodes(directory / "checkpoint-3") == read_inodes(directory / "checkpoint-4")


def check_trainer_with_full_weights():
    assert_trainer_is_at_best(run_training("trainer-file", 3, path_to_save="best.pt"))
    if RANK == 0:
        assert_epoch_weights(torch.load("best.pt"), 1)
    assert_trainer_is_at_best(run_training("trainer-full", 3, state_dict_type="FULL_STATE_DICT"))


def check_trainer_resumes():
    for step in (2, 4):
        with forbid_gather():
            trainer = run_training(f"resumed-{step}", 5, f"trainer/checkpoint-{step}")
        assert_trainer_is_at_best(trainer)
    assert_trainer_is_at_best(run_training("resumed-file", 4, "trainer-file/checkpoint-3"))


def check_stopper_in_dcp_checkpoint():
    for path in (None, "best.pt"):
        directory, model = SHARED_DIRECTORY / f"stopper-{path}", fully_shard(make_model())
        observe_curve(stopper := torch_adapter.EarlyStopping(path_to_save=path), model, [3, 1, 2])
        dcp.save({"stopper": stopper}, checkpoint_id=directory)
        new_stopper = torch_adapter.EarlyStopping(path_to_save=path)
        if path is None:
            with pytest.raises(ValueError, match="path_to_save"):
                dcp.load({"stopper": new_stopper}, checkpoint_id=directory)
            continue
        dcp.load({"stopper": new_stopper}, checkpoint_id=directory)
        new_stopper.restore(model)
        assert (new_stopper.best, new_stopper.counter) == (1, 1)
        assert_epoch_weights(model.state_dict(), 1)
