"""The counterpart of a DTensor for a parameter that is flattened before it is sharded, as in ZeRO-3."""

from typing import NamedTuple

import torch


class FlatLayout(NamedTuple):
    """How a flattened tensor is split into consecutive chunks, one for each of `world_size` ranks."""

    shape: torch.Size  # of the full tensor
    chunk_size: int  # including the padding, which the last ranks have and a shard excludes
    rank: int
    world_size: int

    def get_range(self, rank: int | None = None) -> slice:
        """Return the indices in the flattened tensor of the shard of `rank`, by default this rank."""
        start = (self.rank if rank is None else rank) * self.chunk_size
        element_count = self.shape.numel()
        return slice(min(start, element_count), min(start + self.chunk_size, element_count))

    def get_shard_sizes(self) -> list[int]:
        """Return the number of elements in each rank's shard, which may be 0."""
        return [indices.stop - indices.start for indices in map(self.get_range, range(self.world_size))]

    def wrap_shard(self, shard: torch.Tensor) -> FlatShard:
        """Return a `FlatShard` with this layout whose local shard is `shard`."""
        return FlatShard(shard, self)

    def distribute(self, full_tensor: torch.Tensor) -> FlatShard:
        """Return this rank's slice of the flattened `full_tensor`, as a `FlatShard` copy.

        The result reports the shape of `full_tensor`, so that a restore can check it.
        """
        layout = FlatLayout(full_tensor.shape, self.chunk_size, self.rank, self.world_size)
        return layout.wrap_shard(full_tensor.reshape(-1)[layout.get_range()].clone())


class FlatShard:
    """This rank's one-dimensional shard of a tensor. It never reaches a user's saver or `load()`."""

    def __init__(self, shard: torch.Tensor, layout: FlatLayout) -> None:
        self._shard = shard
        self.layout = layout
        self.shape = layout.shape

    def to_local(self) -> torch.Tensor:
        """Return the local shard, without a copy."""
        return self._shard

    def cpu(self) -> FlatShard:
        """Return this shard in host memory."""
        return FlatShard(self._shard.cpu(), self.layout)
