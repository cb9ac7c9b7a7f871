"""The best ZeRO-3 shards in the frameworks' checkpoints. Each function runs on every rank."""

import torch

from stopwatch_es.adapters import lightning as lightning_adapter
from stopwatch_es.adapters import transformers as transformers_adapter
from tests.deepspeed.helpers import BEST_INDEX, assert_restored, get_shared_directory, record_gathers
from tests.deepspeed.lightning_scenarios import run_fit
from tests.deepspeed.transformers_scenarios import assert_ends_on, make_trainer, present_cpu_as_accelerator


def read_inodes(checkpoint_directory):
    inodes = {path.stat().st_ino for path in checkpoint_directory.glob("best-*-step2/*.distcp")}
    assert len(inodes) == torch.distributed.get_world_size()
    return inodes


def check_lightning_saves_and_resumes_without_gather():
    with record_gathers() as gather:
        expected = run_fit(lightning_adapter.EarlyStopping())[1].outputs[BEST_INDEX]
        (path,) = get_shared_directory().glob("checkpoints/epoch=2-*.ckpt")
        inodes = read_inodes(path)
        trainer, module = run_fit(lightning_adapter.EarlyStopping(), path, max_epochs=4)
    assert not gather.called
    assert read_inodes(next(path.parent.glob("epoch=3-*.ckpt"))) == inodes
    assert not torch.equal(module.outputs[-1], expected)
    assert_restored(trainer.strategy.model, expected)


@present_cpu_as_accelerator()
def check_trainer_saves_and_resumes_without_gather():
    directory = get_shared_directory()
    with record_gathers() as gather:
        trainer, outputs = make_trainer(transformers_adapter.EarlyStopping("error"), save_strategy="epoch")
        trainer.train()
        expected = outputs[BEST_INDEX]
        callback = transformers_adapter.EarlyStopping("error")
        trainer, outputs = make_trainer(callback, save_strategy="epoch", num_train_epochs=4)
        trainer.train(str(directory / "checkpoint-3"))
    assert not gather.called
    assert read_inodes(directory / "checkpoint-3") == read_inodes(directory / "checkpoint-4")
    assert_ends_on(trainer, outputs, expected)
