"""Writes the sample `v1/0.5/shards`: what a callback adds to a sharded checkpoint, on two ranks.

torchrun --standalone --nproc-per-node 2 -m tests.samples.make_shards DIRECTORY
"""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from stopwatch_es.adapt import Fit
from stopwatch_es.adapters.torch import EarlyStopping
from stopwatch_es.adapters.torch.distributed.sharded_checkpoint import ShardedCheckpoints
from tests.adapters.torch.distributed.helpers import RANK, make_model, set_epoch_weights


def write_sample(directory):
    (fit := Fit(EarlyStopping, "val_loss")).begin(model := fully_shard(make_model()))
    for epoch, value in enumerate([3, 1, 2]):
        set_epoch_weights(model, epoch)
        fit.observe({"val_loss": value}, epoch)
    state = fit.get_state_without_weights() | ShardedCheckpoints(fit).save_best(directory, None)
    if RANK == 0:
        (directory / "state.json").write_text(json.dumps(state) + "\n")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    write_sample(Path(sys.argv[1]))
    dist.destroy_process_group()
