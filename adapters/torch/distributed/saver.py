"""A saver that the ranks of a process group share."""

from collections.abc import Hashable
from typing import Any, override

import torch

from stopwatch_es import MemorySaver, Record, Saver
from stopwatch_es._state_dict import StateDict, StoredState
from stopwatch_es.adapt.binding import Model
from stopwatch_es.adapt.communicator import SyncPoint
from stopwatch_es.weights.tree import TreePath, Weights, map_leaves

from ..copy_plan import is_dense
from ..stateful import capture_state
from .connection import Connection
from .flat_shards import FlatLayout
from .shards import Layout, Layouts, get_layouts, get_local_shards


class TensorPlaceholder:
    """The shape and dtype of a tensor that is broadcast separately, or of which each rank has a shard."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape = tensor.shape
        self.dtype = tensor.dtype


class DistributedSaver(Saver):
    """Wraps a saver so that rank 0 stores the weights, and broadcasts them on a load.

    The exception is a sharded model with a `MemorySaver`, for which each rank stores its own shards.
    """

    def __init__(self, saver: Saver, connection: Connection) -> None:
        self._saver = saver
        self._connection = connection
        self.is_rank_zero = connection.rank == 0
        self._shard_saver = MemorySaver()
        self._shard_saver.attach(saver.format)
        self._layouts: Layouts = {}  # of what `_shard_saver` stores
        self._staged_shards: tuple[object, Layouts] | None = None

    @property
    def has_full_weights(self) -> bool:
        """Whether this rank can load the full weights without the other ranks."""
        return self.is_rank_zero and not self._layouts

    @property
    def layouts(self) -> Layouts:
        """The layouts of the shards that this rank stores. It is empty if rank 0 stores the full weights."""
        return self._layouts

    def view_shards(self) -> Weights:
        """Return this rank's shards of the best weights without a copy. `layouts` must not be empty."""
        return self._shard_saver._view_weights()

    def _get_local_saver(self) -> Saver:
        """Return the saver that has this rank's weights. It is empty on a rank that has none."""
        return self._saver if self.has_full_weights else self._shard_saver

    @override
    def wants(self, record: Record) -> bool:
        if getattr(self._saver.wants, "__func__", None) is Saver.wants:
            return record.is_best
        with self._connection.synchronize_errors(SyncPoint.SHOULD_STOP) as answers:
            answers.append(self.is_rank_zero and bool(self._saver.wants(record)))
        return bool(answers[0][0])

    @override
    def _stage_weights(self, weights: Weights) -> Weights:
        """Copy the weights that this rank would store, without a collective."""
        if layouts := get_layouts(weights):
            self._staged_shards = (self._shard_saver._stage_weights(get_local_shards(weights)), layouts)
            return self._staged_shards[0]
        if self.is_rank_zero:
            return self._saver._stage_weights(weights)
        # Other ranks need only the shapes, and must not hold views of the live parameters.
        return map_leaves(lambda _, leaf: leaf.detach().to("meta") if is_dense(leaf) else leaf, weights)

    @property
    def has_staged_weights(self) -> bool:
        """Whether `_stage_weights` has copied tensor values on this rank, and not only their shapes."""
        return self.is_rank_zero or self._staged_shards is not None

    @override
    def save(self, weights: Weights, record: Record) -> None:
        if self._staged_shards is not None and self._staged_shards[0] is weights:
            layouts = self._staged_shards[1]
        elif layouts := get_layouts(weights):
            weights = get_local_shards(weights)
        self._staged_shards = None

        if layouts and type(self._saver) is MemorySaver:
            # No rank releases its previous shards until all have new ones.
            with self._connection.synchronize_errors(SyncPoint.SHOULD_STOP):
                weights = self._shard_saver._stage_weights(weights)
            self._shard_saver.save(weights, record)
            self._layouts = layouts
            self._saver.reset()
            return
        if layouts:
            self.flush()  # so that the last snapshot can be reused, since the gathering adds a copy
            weights = self._gather_weights(weights, layouts)
        with self._connection.synchronize_errors(SyncPoint.SHOULD_STOP):
            if self.is_rank_zero:
                self._saver.save(weights, record)
        self._clear_shards()

    def _gather_weights(self, shards: object, layouts: Layouts) -> Weights:
        """Gather `shards` into full weights on rank 0. Other ranks discard each full tensor at once."""
        full_by_identity: dict[Hashable, torch.Tensor] = {}

        def gather_leaf(path: TreePath, shard: torch.Tensor) -> torch.Tensor | None:
            """Return the gathered CPU tensor on rank 0 and None elsewhere, or an unsharded leaf as is."""
            if path not in layouts:
                return shard
            full_tensor = self._gather_tensor(shard, layouts[path])
            if not self.is_rank_zero:
                return None
            identity = self._saver.format.copier.get_identity(shard) if shard.numel() else None
            return full_by_identity.setdefault(identity or path, full_tensor.cpu())

        return map_leaves(gather_leaf, shards)

    def _gather_tensor(self, shard: torch.Tensor, layout: Layout | FlatLayout) -> torch.Tensor:
        """Gather each rank's `shard`, which `layout` describes, and return the full tensor.

        For a `FlatLayout`, only rank 0 receives the values, and the other ranks get a meta tensor.
        """
        if not isinstance(layout, FlatLayout):
            return layout.wrap_shard(shard).full_tensor()
        flat_tensor = self._connection.gather(shard, layout.get_shard_sizes())
        if self.is_rank_zero:
            return flat_tensor.view(layout.shape)
        return flat_tensor.new_empty(layout.shape, device="meta")

    def _clear_shards(self) -> None:
        """Discard this rank's stored shards of the best weights, and their layouts."""
        self._shard_saver.reset()
        self._layouts = {}

    @override
    def load(self) -> Weights:
        return self.fetch_weights(None, is_read_only=False)

    def fetch_weights(self, model: Model, is_read_only: bool) -> Weights:
        """Return the best weights on every rank, sharded like the weights of `model` unless it is None.

        `is_read_only` promises that the caller only loads the result into a model. It may then alias the
        saver's memory, and contain `FlatShard`s instead of full tensors.
        """
        target_layouts = {} if model is None else get_layouts(capture_state(model, trainable_only=False))
        if not is_read_only:
            target_layouts = {
                path: layout for path, layout in target_layouts.items() if not isinstance(layout, FlatLayout)
            }
        weights = None
        with self._connection.synchronize_errors(SyncPoint.LOAD):
            if self.is_rank_zero or self._layouts:
                weights = (
                    self._get_local_saver()._view_weights()
                    if is_read_only
                    else self._get_local_saver().load()
                )
        local_leaves: dict[TreePath, Any] = {}

        def replace_with_placeholder(path: TreePath, leaf: Weights) -> Weights:
            """Store `leaf` in `local_leaves`; return a tensor's shape and dtype, or any other leaf."""
            local_leaves[path] = leaf
            return TensorPlaceholder(leaf) if is_dense(leaf) or path in self._layouts else leaf

        def receive_leaf(path: TreePath, leaf: Weights) -> Weights:
            """Return the saved value at `path`, gathered or broadcast, in the model's layout."""
            if path in self._layouts:
                layout = self._layouts[path]
                if target_layouts.get(path) == layout:
                    return layout.wrap_shard(local_leaves[path])
                leaf = self._gather_tensor(local_leaves[path], layout)
                if isinstance(layout, FlatLayout):
                    leaf = self._broadcast_tensor(leaf, TensorPlaceholder(leaf))
                leaf = leaf.cpu()
            elif isinstance(leaf, TensorPlaceholder):
                leaf = self._broadcast_tensor(local_leaves.get(path), leaf)
            return target_layouts[path].distribute(leaf) if path in target_layouts else leaf

        def receive_and_offload(path: TreePath, leaf: Weights) -> Weights:
            """Return `receive_leaf(path, leaf)`, with a shard moved to the CPU if `is_read_only`.

            Creating a DTensor moves its shard to the GPU, which must not hold all shards at once.
            """
            leaf = receive_leaf(path, leaf)
            return leaf.cpu() if is_read_only and path in target_layouts else leaf

        return map_leaves(
            receive_and_offload,
            self._connection.broadcast_object(map_leaves(replace_with_placeholder, weights)),
        )

    def _broadcast_tensor(self, local_tensor: Any, placeholder: TensorPlaceholder) -> torch.Tensor:
        """Return rank 0's `local_tensor` on every rank. `placeholder` gives its shape and dtype."""
        tensor: torch.Tensor
        if self.is_rank_zero:
            tensor = local_tensor.resolve_conj().resolve_neg().contiguous()
        else:
            tensor = torch.empty(placeholder.shape, dtype=placeholder.dtype, device="cpu")
        self._connection.broadcast(tensor)
        return tensor

    @override
    def held(self) -> Record | None:
        return self._get_local_saver().held()

    @override
    def reset(self) -> None:
        if self.is_rank_zero:
            self._saver.reset()
        self._clear_shards()

    @override
    def flush(self) -> None:
        self._shard_saver.flush()
        with self._connection.synchronize_errors(SyncPoint.SHOULD_STOP):
            if self.is_rank_zero:  # another rank's saver may have inherited the files of an earlier run
                self._saver.flush()

    @override
    def end(self) -> None:
        self._shard_saver.end()
        if self.is_rank_zero:
            self._saver.end()

    @override
    def state_dict(self) -> StateDict:
        if not self._layouts:
            return self._get_local_saver().state_dict()
        with self._connection.synchronize_errors(SyncPoint.STATE_DICT):
            shards = self._shard_saver.load()
        weights = self._gather_weights(shards, self._layouts)
        return {"weights": weights} if self.is_rank_zero else {}

    @override
    def _get_checkpoint_state(self, live_weights: Weights) -> StateDict:
        return self._saver._get_checkpoint_state(live_weights) if self.has_full_weights else self.state_dict()

    @override
    def load_state_dict(self, state: StoredState, best: Record | None) -> Record | None:
        held_record = self._saver.load_state_dict(state, best)
        self._clear_shards()
        return held_record
