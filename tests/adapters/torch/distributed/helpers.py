"""Models and assertions that the rank scenarios share."""

import os

import torch
import torch.distributed as dist
from torch import nn

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS = torch.randn(32, 5, generator=torch.Generator().manual_seed(0))  # four inputs and a target


def is_sharded(value):
    return hasattr(value, "full_tensor")


def make_model(width=7):
    """Return a model whose shards are uneven, and empty on some ranks for its one-row last layer."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def set_epoch_weights(model, epoch):
    """Set each element to a value that is unique to it and to `epoch`. Buffers also differ by rank."""
    for key, value in model.state_dict().items():
        full_tensor = torch.arange(value.numel()).view(value.shape).to(value.dtype) + 1000 * epoch
        if is_sharded(value):
            full_tensor = torch.distributed.tensor.distribute_tensor(
                full_tensor, value.device_mesh, value.placements
            )
        value.copy_(full_tensor + (RANK if "running" in key else 0))
    return model


def assert_epoch_weights(state, epoch):
    """Assert that `state` holds the weights that `set_epoch_weights` gave rank 0 for `epoch`."""
    assert len(state) == 9
    for value in state.values():
        full_tensor = value.full_tensor() if is_sharded(value) else value
        assert full_tensor.flatten().tolist() == [
            index + 1000 * epoch for index in range(full_tensor.numel())
        ]


def observe_curve(stopper, model, curve, start=0):
    """Observe each value with its epoch's weights. Return the epoch of the stop, or None."""
    for epoch, value in enumerate(curve, start):
        if stopper.should_stop(value, set_epoch_weights(model, epoch), epoch):
            return epoch
    return None


def broadcast_from_rank_zero(value):
    objects = [value]
    dist.broadcast_object_list(objects)
    return objects[0]


def assert_matches_rank_zero_file(model):
    saved_state = broadcast_from_rank_zero(None if RANK else torch.load("best.pt", weights_only=True))
    torch.testing.assert_close(model.state_dict(), saved_state, rtol=0, atol=0)


def assert_initial_evaluation_is_best(callback):
    """Assert that the initial evaluation's mean of 2 is the best, with the same metrics on every rank."""
    assert (callback.best_epoch, callback.stopper.evaluation_count) == (-1, 2)
    assert callback.best_metrics[callback.monitor] == 2 and len(callback.best_metrics) > 1
    assert callback.best_metrics == broadcast_from_rank_zero(callback.best_metrics)
