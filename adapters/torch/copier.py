"""Copies torch state dicts to host memory."""

import os
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import override

import torch

from stopwatch_es.weights.copier import Copier, Snapshot
from stopwatch_es.weights.template import get_leaves_by_path
from stopwatch_es.weights.tree import Weights, make_empty_dict_like

from . import host_memory
from .copy_plan import get_tensor_identity, is_dense, plan_flat_copy

MIN_CPU_BLOCK_BYTES = 4 << 20  # weights on a GPU get a block at any size


def _is_mostly_newly_allocated(buffers: list[torch.Tensor], spares: list[torch.Tensor]) -> bool:
    """Return whether more than half of the bytes of `buffers` are not reused from `spares`."""
    spare_ids = set(map(id, spares))
    new_bytes = sum(buffer.nbytes for buffer in buffers if id(buffer) not in spare_ids)
    return 2 * new_bytes > sum(buffer.nbytes for buffer in buffers)


def _set_owner_if_pinned(snapshot: Snapshot) -> None:
    """If `snapshot` has pinned buffers, record this process's ID, so that a forked child cannot read it."""
    if host_memory.is_any_pinned(snapshot.buffers):
        snapshot.owner_process_id = os.getpid()


def _allocate_block_buffers(sources: list[torch.Tensor]) -> list[torch.Tensor]:
    """Allocate a host buffer for each tensor in `sources`, all in one block of memory.

    Return an empty list if no tensor is on a GPU and together they are smaller than `MIN_CPU_BLOCK_BYTES`.
    """
    gpu = next((source.device for source in sources if source.is_cuda), None)
    should_use_block = gpu or sum(source.nbytes for source in sources) >= MIN_CPU_BLOCK_BYTES
    return host_memory.allocate_in_block(sources, gpu) if should_use_block else []


class TorchCopier(Copier):
    """A `Copier` that copies tensors from any device into reusable host buffers."""

    @override
    def make_snapshot(self, weights: Weights, spare: Snapshot | None) -> Snapshot:
        if spare is not None and spare.has_weights(weights):
            return super().make_snapshot(weights, spare)
        if (planned := plan_flat_copy(weights)) is None:
            return super().make_snapshot(weights, spare)
        plan, sources = planned
        if spare is None or not spare.is_accessible:
            buffers = _allocate_block_buffers(sources) or list(map(host_memory.allocate_pageable, sources))
        elif spare.plan == plan:
            buffers = spare.buffers
        else:
            buffers = self.prepare_snapshot(weights, spare.buffers).buffers  # reuses those that still fit
        copied = make_empty_dict_like(weights)
        copied.update(zip(weights, map(buffers.__getitem__, plan.buffer_indices), strict=True))
        snapshot = Snapshot(copied, buffers, partial(self.fill_buffers, buffers, sources))
        snapshot.plan = plan
        _set_owner_if_pinned(snapshot)
        return snapshot

    @override
    def prepare_snapshot(self, weights: Weights, spares: list[torch.Tensor]) -> Snapshot:
        snapshot = super().prepare_snapshot(weights, spares) if spares else None
        # New buffers have not been written yet, so they are cheap to discard.
        if snapshot is None or _is_mostly_newly_allocated(snapshot.buffers, spares):
            leaves = get_leaves_by_path(weights).values()
            sources = {get_tensor_identity(leaf): leaf for leaf in leaves if is_dense(leaf)}
            snapshot = super().prepare_snapshot(weights, _allocate_block_buffers(list(sources.values())))
        _set_owner_if_pinned(snapshot)
        return snapshot

    @override
    def get_identity(self, leaf: object) -> Hashable | None:
        return get_tensor_identity(leaf) if is_dense(leaf) else None

    @override
    def allocate_buffer(self, array: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
        if spare is not None and spare.shape == array.shape and spare.dtype is array.dtype:
            return spare
        return host_memory.allocate_pageable(array)

    @override
    def fill_buffers(self, buffers: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        foreach_pairs = []
        with torch.no_grad():
            for buffer, source in zip(buffers, sources, strict=True):
                if source.is_cpu or source.is_cuda:
                    foreach_pairs.append((buffer, source))
                else:
                    buffer.copy_(source.cpu())  # a lazy device cannot write into a host tensor
            if foreach_pairs:
                destinations, foreach_sources = zip(*foreach_pairs, strict=True)
                torch._foreach_copy_(destinations, foreach_sources, non_blocking=True)
        for gpu in {source.device for source in sources if source.is_cuda}:
            torch.cuda.current_stream(gpu).synchronize()

    @override
    def copy_other_leaf(self, leaf: object, memo: dict[int, object]) -> object:
        if not isinstance(leaf, torch.Tensor):
            return super().copy_other_leaf(leaf, memo)
        return leaf.detach().clone() if leaf.is_cpu else leaf.detach().cpu()

    @override
    def is_equal(self, saved: Weights, live: Weights) -> bool:
        saved = get_leaves_by_path(saved)
        live = get_leaves_by_path(live)
        # Compare the last layers first: the first ones may be frozen, and so reveal no difference.
        return saved.keys() == live.keys() and all(
            _is_leaf_equal(saved[path], live[path]) for path in reversed(saved)
        )


def _is_leaf_equal(saved: object, live: object) -> bool:
    """Return whether two tensors or scalars are equal. Leaves that cannot be compared are unequal."""
    if not (is_dense(saved) and is_dense(live)):
        return (
            type(saved) in (str, int, float, bool, type(None)) and type(live) is type(saved) and saved == live
        )
    if saved.dtype is not live.dtype or saved.shape != live.shape:
        return False
    if not live.is_cpu:
        live = live.detach().cpu()
    if host_memory.is_contiguous_on_host(saved) and host_memory.is_contiguous_on_host(live):
        return host_memory.has_equal_bytes(saved, live)
    with suppress(RuntimeError):  # torch cannot compare some types, such as float4
        return torch.equal(saved, live)
    return False
