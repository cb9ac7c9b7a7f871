"""The model, configuration and assertions that the ZeRO-3 scenarios share."""

import importlib
import math
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from stopwatch_es.adapters.torch.distributed.connection import Connection

os.environ["DS_ACCELERATOR"] = "cpu"
deepspeed = importlib.import_module("deepspeed")
zero_to_fp32 = importlib.import_module("deepspeed.utils.zero_to_fp32")
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # use gloo, and no compiler

WIDTH = 101
INPUTS = torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH)
VALUES = [3, 1, 2, 4, 5]  # of the monitored metric, by evaluation
BEST_INDEX = 1


class Network(nn.Module):
    """Has uneven and empty shards, a tied weight, a frozen layer, a buffer and a parameter in the root."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.ones(1))
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.body = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        self.body[2].weight = self.body[1].weight
        self.head = nn.Linear(WIDTH, 3)
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, inputs):
        return self.head(self.body(self.frozen(inputs.to(self.scale.dtype)))) * self.scale + self.offset


def make_config(dtype=torch.float32, **zero_options):
    """Return a configuration under which the biases stay gathered and the weights do not."""
    defaults = {"stage": 3, "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 1000}
    return {
        "train_micro_batch_size_per_gpu": len(INPUTS),
        "bf16": {"enabled": dtype is torch.bfloat16},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": defaults | zero_options,
    }


def make_optimizer(model):
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 0.01)


def make_engine(model=None, dtype=torch.float32, **zero_options):
    model = Network() if model is None else model
    config = make_config(dtype, **zero_options)
    return deepspeed.initialize(config=config, model=model, optimizer=make_optimizer(model))[0]


def run_step(engine):
    engine.train()
    engine.backward(engine(INPUTS).float().square().mean())
    engine.step()


@torch.no_grad()
def compute_outputs(model):
    model.eval()
    return model(INPUTS).clone()


def assert_restored(engine, expected):
    """Assert that `engine` computes `expected`, also after a step at a learning rate of 0."""
    assert torch.equal(compute_outputs(engine), expected), "the forward pass uses other weights"
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    run_step(engine)
    assert torch.equal(compute_outputs(engine), expected), "the float32 master has other weights"


def assert_full_state(state, expected):
    """Assert that `state` is the plain state dict of a `Network` that computes `expected`."""
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert state["body.1.weight"].shape == (WIDTH, WIDTH)
    model = Network().to(expected.dtype)
    model.load_state_dict(state)
    assert torch.equal(compute_outputs(model), expected)


@contextmanager
def forbid_gather():
    """Assert that the collectives in this context carry fewer elements than one shard of one weight."""
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    events = [event for event in profile.events() if event.name.startswith("gloo:")]
    assert 0 < sum(math.prod(shape) for event in events for shape in event.input_shapes) < WIDTH**2 // 2


@contextmanager
def record_gathers():
    """Yield a mock that records the stopper's gathers, for a framework that has collectives of its own."""
    with patch.object(Connection, "gather", autospec=True, side_effect=Connection.gather) as gather:
        yield gather


def get_shared_directory():
    """Return the working directory of rank 0 for the current scenario."""
    return Path.cwd().parents[1] / "rank0" / Path.cwd().name
