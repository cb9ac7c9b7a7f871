"""Measures the traffic, time and memory of saving an FSDP2 model's best weights, on two and four CPU ranks.

    python -m benchmarks.shards

It needs Linux. W is the model's size. Traffic is what all ranks' TCP sockets receive. Time is the median for
the slowest rank. Memory is the largest growth of a rank's peak resident set, over the whole run of a row.
"""

import ctypes
import logging
import os
import re
import socket
import statistics
import struct
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import DistributedType, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import PrinterCallback, Trainer, TrainingArguments

from stopwatch_es.adapters import lightning as lightning_adapter
from stopwatch_es.adapters import torch as torch_adapter
from stopwatch_es.adapters import transformers as transformers_adapter

WIDTH, LAYER_COUNT = 1024, 8
MODEL_BYTES = 4 * WIDTH * WIDTH * LAYER_COUNT
ROUND_COUNT = 3
CHECKPOINT_TYPES = ["at a new best", "after the best", "with an unchanged best"]
CURVE = [value for index in range(ROUND_COUNT) for value in (9.0 - index, 10.0, 10.0)]
BYTES_RECEIVED_OFFSET = 128  # of `tcpi_bytes_received` in Linux's `struct tcp_info`
M_MMAP_THRESHOLD = -3  # an option of glibc's `mallopt`


def count_received_bytes():
    """Return the bytes that this process's TCP sockets have received."""
    total = 0
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # the descriptor has been closed, or is another type of socket
            if os.readlink(path).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(path.name))) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0]
    return total


def read_memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Recorder:
    """Collects one rank's measurements by row name."""

    def __init__(self):
        self.samples = defaultdict(list)
        self.initial_memory = read_memory_bytes("VmRSS")

    def reset_peak_memory(self):
        Path("/proc/self/clear_refs").write_text("5")
        self.initial_memory = read_memory_bytes("VmRSS")

    @contextmanager
    def measure(self, name):
        dist.barrier()
        initial_bytes = count_received_bytes()
        dist.barrier()
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.samples[name].append((count_received_bytes() - initial_bytes, seconds))
        dist.barrier()

    def print_rows(self):
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (self.samples, read_memory_bytes("VmHWM") - self.initial_memory))
        memory = max(peak for _, peak in ranks) / MODEL_BYTES
        for name in self.samples if dist.get_rank() == 0 else ():
            rounds = list(zip(*(samples[name] for samples, _ in ranks), strict=True))
            traffic = statistics.median(sum(size for size, _ in row) for row in rounds) / MODEL_BYTES
            milliseconds = 1e3 * statistics.median(max(seconds for _, seconds in row) for row in rounds)
            print(f"  {name:58}{traffic:8.3f} W{milliseconds:8.0f} ms{memory:8.2f} W", flush=True)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYER_COUNT)))

    def forward(self, inputs, labels=None):
        outputs = self.layers(inputs)
        return {"loss": outputs.sum(), "logits": outputs}

    def shard_layers(self, **options):
        for layer in self.layers:
            fully_shard(layer, **options)
        return self


def make_sharded_model(recorder):
    model = Network().shard_layers()
    recorder.reset_peak_memory()
    return model


def measure_stopper(recorder, path):
    model, stopper = make_sharded_model(recorder), torch_adapter.EarlyStopping(path_to_save=path)
    for index in range(ROUND_COUNT + 2):  # the first two allocate the buffers
        with recorder.measure(f"stopwatch_es, new best {f'to {path}' if path else 'in memory'}"):
            stopper.should_stop(-index, model)
    for _ in range(ROUND_COUNT):
        with recorder.measure(f"stopwatch_es, restore from {path or 'memory'}"):
            stopper.restore(model)


def measure_dcp_save(recorder):
    model = make_sharded_model(recorder)
    for _ in range(ROUND_COUNT):
        with recorder.measure("dcp.save"):
            dcp.save(model.state_dict(), checkpoint_id="dcp")


def measure_dcp_async_save(recorder):
    model, group = make_sharded_model(recorder), dist.new_group()
    for _ in range(ROUND_COUNT):
        with recorder.measure("dcp.async_save, until it returns"):
            future = dcp.async_save(model.state_dict(), checkpoint_id="dcp", process_group=group)
        future.result()


def measure_full_state_dict(recorder):
    model, options = make_sharded_model(recorder), StateDictOptions(full_state_dict=True, cpu_offload=True)
    for _ in range(ROUND_COUNT):
        with recorder.measure("full state dict and torch.save"):
            if state := get_model_state_dict(model, options=options):
                torch.save(state, "full.pt")
            del state


def get_row_name(framework, has_callback, index):
    if not has_callback:
        return f"{framework}'s checkpoint alone"
    return f"  with stopwatch_es, {CHECKPOINT_TYPES[index % len(CHECKPOINT_TYPES)]}"


def measure_lightning(recorder, has_callback):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def configure_model(self):
            self.network.shard_layers(mesh=self.device_mesh["data_parallel"])
            recorder.reset_peak_memory()

        def training_step(self, batch):
            return self.network(batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", CURVE[self.current_epoch], batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    class MeasuredCheckpoint(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            with recorder.measure(get_row_name("Lightning", has_callback, trainer.current_epoch)):
                super().on_train_epoch_end(trainer, module)

    callbacks = [lightning_adapter.EarlyStopping(patience=None)] if has_callback else []
    loader = torch.utils.data.DataLoader(torch.ones(1, WIDTH))
    lightning.Trainer(
        strategy=ModelParallelStrategy(dist.get_world_size(), 1),
        devices=dist.get_world_size(),
        accelerator="cpu",
        max_epochs=len(CURVE),
        callbacks=[*callbacks, MeasuredCheckpoint("lightning")],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    ).fit(Module(), loader, loader)


def measure_trainer(recorder, has_callback):
    class MeasuredTrainer(Trainer):
        def training_step(self, *args, **kwargs):
            if self.state.global_step == 0:
                recorder.reset_peak_memory()
            return super().training_step(*args, **kwargs)

        def _save_checkpoint(self, *args, **kwargs):
            with recorder.measure(get_row_name("the Trainer", has_callback, self.state.global_step - 1)):
                super()._save_checkpoint(*args, **kwargs)

    # accelerate selects FSDP only for an accelerator, so the CPU is presented as one.
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    arguments = TrainingArguments(
        "trainer",
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        num_train_epochs=len(CURVE),
        optim="sgd",
        learning_rate=0.01,
        max_grad_norm=0,
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={
            "auto_wrap_policy": "SIZE_BASED_WRAP",
            "min_num_params": WIDTH,
            "state_dict_type": "SHARDED_STATE_DICT",
        },
    )
    dataset = [{"inputs": torch.ones(WIDTH), "labels": 0}] * dist.get_world_size()
    trainer = MeasuredTrainer(
        Network(),
        arguments,
        train_dataset=dataset,
        eval_dataset=dataset,
        compute_metrics=lambda _: {"wer": CURVE[trainer.state.global_step - 1]},
        callbacks=[transformers_adapter.EarlyStopping("wer", patience=None)] if has_callback else [],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def run_rank(rank, world_size, directory, measure):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor leaves the resident set
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.chdir(directory)
    dist.init_process_group("gloo", f"file://{directory}/store", timedelta(seconds=120), world_size, rank)
    measure(recorder := Recorder())
    recorder.print_rows()
    dist.barrier()
    os._exit(0)  # gloo's threads may abort a forked interpreter's shutdown


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    measurements = [
        partial(measure_stopper, path=None),
        partial(measure_stopper, path="best.pt"),
        measure_dcp_save,
        measure_dcp_async_save,
        measure_full_state_dict,
        *(
            partial(measure, has_callback=has_callback)
            for measure in (measure_lightning, measure_trainer)
            for has_callback in (False, True)
        ),
    ]
    for world_size in (2, 4):
        title = f"{world_size} ranks, W = {MODEL_BYTES / 1e6:.0f} MB"
        print(f"\n{title:60}{'traffic':>10}{'time':>11}{'memory':>10}", flush=True)
        for measure in measurements:
            with tempfile.TemporaryDirectory() as directory:
                arguments = (world_size, directory, measure)
                torch.multiprocessing.start_processes(run_rank, arguments, world_size, start_method="fork")


if __name__ == "__main__":
    main()
