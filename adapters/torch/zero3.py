"""Reads and writes the parameters that DeepSpeed ZeRO-3 has partitioned.

DeepSpeed has no public way to access a partition without a collective, so this file uses its private API.
A parameter's own data is empty or a gathered copy, depending on the moment. Its values are in `ds_tensor`.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stopwatch_es._state_dict import StateDict

from .distributed.flat_shards import FlatLayout, FlatShard


def is_zero3_parameter(leaf: object) -> bool:
    """Return whether `leaf` is a parameter that ZeRO-3 has partitioned."""
    return hasattr(leaf, "ds_id")


def get_partition(parameter: Any) -> torch.Tensor:
    """Return this rank's partition of a ZeRO-3 `parameter`, with its padding."""
    partition: torch.Tensor = parameter.ds_tensor
    return partition


def get_partition_count(parameter: Any) -> int:
    """Return the number of ranks over which a ZeRO-3 `parameter` is partitioned."""
    count: int = parameter.ds_zero_partition_world_size
    return count


def find_unsupported_option(parameter: Any) -> str | None:
    """Return the DeepSpeed option under which the partition of `parameter` cannot be copied, or None."""
    if parameter.nvme_swapper is not None:
        return "offload_param.device='nvme'"
    if any(optimizer.swap_optimizer for optimizer in _find_optimizers([parameter])):
        return "offload_optimizer.device='nvme'"
    if hasattr(parameter.ds_tensor, "ds_quant_scale"):
        return "zero_quantized_nontrainable_weights=True"
    return None


def _find_parameters(model: nn.Module) -> dict[str, Any]:
    """Return the ZeRO-3 parameters of `model`, under each of their names."""
    if "deepspeed" not in sys.modules:
        return {}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in parameters if is_zero3_parameter(parameter)}


def _find_optimizers(parameters: Iterable[Any]) -> set[Any]:
    """Return the optimizers of `parameters`. There is none before `deepspeed.initialize`, or in inference."""
    return {getattr(parameter, "_z3_optimizer", None) for parameter in parameters} - {None}


def _view_shard(parameter: Any) -> FlatShard:
    """Return a view of the partition of `parameter`, without its padding."""
    layout = FlatLayout(
        parameter.ds_shape,
        parameter.ds_tensor.ds_numel,
        parameter.ds_zero_partition_rank,
        get_partition_count(parameter),
    )
    indices = layout.get_range()
    return layout.wrap_shard(parameter.ds_tensor.detach()[: indices.stop - indices.start])


def get_live_state(model: nn.Module) -> StateDict:
    """Return `model.state_dict()`, with a `FlatShard` that views each ZeRO-3 parameter's partition."""
    if not (parameters := _find_parameters(model)):
        return model.state_dict()
    shards = {id(parameter): _view_shard(parameter) for parameter in parameters.values()}
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        # A state dict hook may have renamed a parameter, or detached it.
        parameter = value if id(value) in shards else parameters.get(key)
        if parameter is not None:
            state[key] = shards[id(parameter)]
        elif isinstance(value, torch.Tensor):
            state[key] = value.detach()
    return state


@contextmanager
def modify_partitions(model: nn.Module) -> Iterator[None]:
    """Return a context in which the partitions of `model` may be written, without a collective.

    DeepSpeed has three other copies of the values. The next forward pass would use a gathered parameter or
    a secondary partition (hpZ), and the next step would overwrite the partition from the float32 master.
    """
    parameters = _find_parameters(model).values()
    optimizers = _find_optimizers(parameters)
    for optimizer in optimizers:
        optimizer.empty_partition_cache()  # also waits for prefetches
    for parameter in parameters:
        parameter.partition()  # an engine without an optimizer keeps persistent parameters gathered too
        parameter.ds_secondary_tensor = None
    yield
    for optimizer in optimizers:
        optimizer.refresh_fp32_params()


def gather_parameter(parameter: torch.Tensor) -> torch.Tensor:
    """Return the full values of a small `parameter`. Under ZeRO-3, all ranks must call this."""
    if not is_zero3_parameter(parameter):
        return parameter
    with sys.modules["deepspeed"].zero.GatheredParameters(parameter):
        return parameter.detach().clone()
