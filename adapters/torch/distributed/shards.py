"""Converts between sharded tensors and the local shards that each rank has of them."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from stopwatch_es.weights.template import get_leaves_by_path
from stopwatch_es.weights.tree import TreePath, Weights, map_leaves

from ..module_capture import is_sharded
from .flat_shards import FlatLayout, FlatShard

if TYPE_CHECKING:  # these are slow to import
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

type Layouts = dict[TreePath, Layout | FlatLayout]


class Layout(NamedTuple):
    """How a DTensor is distributed over the ranks."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size
    stride: tuple[int, ...]

    def wrap_shard(self, shard: torch.Tensor) -> DTensor:
        """Return a DTensor with this layout whose local shard is `shard`."""
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(shard, self.mesh, self.placements, shape=self.shape, stride=self.stride)

    def distribute(self, full_tensor: torch.Tensor) -> torch.Tensor:
        """Return a DTensor with this layout from `full_tensor`, which every rank must have."""
        from torch.distributed.tensor import distribute_tensor

        # No communication, as every rank has the values. The clone releases all but this rank's shard.
        return distribute_tensor(full_tensor, self.mesh, self.placements, src_data_rank=None).clone()


def get_layout(tensor: DTensor | FlatShard) -> Layout | FlatLayout:
    """Return the layout of a sharded `tensor`."""
    if isinstance(tensor, FlatShard):
        return tensor.layout
    return Layout(tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())


def get_layouts(weights: object) -> Layouts:
    """Return the layout of each sharded tensor in `weights`, by its path."""
    return {path: get_layout(leaf) for path, leaf in get_leaves_by_path(weights).items() if is_sharded(leaf)}


def get_local_shards(weights: object) -> Weights:
    """Return `weights` with each sharded tensor replaced by this rank's shard."""
    return map_leaves(lambda _, leaf: leaf.to_local() if is_sharded(leaf) else leaf, weights)
