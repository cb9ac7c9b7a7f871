"""Plans the copy of a flat state dict, so that a snapshot can reuse its predecessor's buffers unchecked."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeGuard

import torch

from stopwatch_es.weights.tree import Weights

DENSE_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_dense(leaf: Any) -> TypeGuard[torch.Tensor]:
    """Return whether `leaf` is a strided tensor or parameter, and not quantized, nested or a subclass."""
    return (
        type(leaf) in DENSE_TYPES
        and leaf.layout is torch.strided
        and not (leaf.is_quantized or leaf.is_nested)
    )


def get_tensor_identity(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for dense tensors that are the same view of the same memory."""
    # A state dict has a new tensor object for each name of a tied weight, so id() alone is not enough.
    # On a lazy device no tensor has an address.
    address = tensor.data_ptr() or -id(tensor)
    view = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return address, tensor.dtype, tensor.device, view


class CopyPlan(NamedTuple):
    """The buffers that a flat state dict needs. It references no tensor, so it may outlive a hook.

    Strides and devices matter only where they make or break a tie, since a buffer accepts a source with any.
    """

    shapes: list[torch.Size]  # of each buffer
    dtypes: list[torch.dtype]
    buffer_indices: list[int]  # of each entry; tied entries have the same index


def plan_flat_copy(weights: Weights) -> tuple[CopyPlan, list[torch.Tensor]] | None:
    """Return the shapes and dtypes of the buffers that a copy of `weights` needs, and their sources.

    Tied tensors share one buffer. Return None if `weights` is not a flat dict of dense tensors.
    """
    if type(weights) not in (dict, OrderedDict):
        return None
    sources = list(weights.values())
    if not all(map(is_dense, sources)):
        return None
    addresses = list(map(torch.Tensor.data_ptr, sources))
    if len(set(addresses)) == len(sources):
        buffer_indices = list(range(len(sources)))
    else:
        sources, buffer_indices = _merge_tied_tensors(sources, addresses)
    shapes = [source.shape for source in sources]
    return CopyPlan(shapes, [source.dtype for source in sources], buffer_indices), sources


def _merge_tied_tensors(
    tensors: list[torch.Tensor], addresses: list[int]
) -> tuple[list[torch.Tensor], list[int]]:
    """Deduplicate tied `tensors`, and return the distinct ones and each input's index among them.

    `addresses` has the `data_ptr()` of each tensor.
    """
    address_counts = Counter(addresses)
    identities = [
        address if address_counts[address] == 1 else get_tensor_identity(tensor)
        for address, tensor in zip(addresses, tensors, strict=True)
    ]
    distinct = dict(zip(identities, tensors, strict=True))
    index_by_identity = {identity: index for index, identity in enumerate(distinct)}
    return list(distinct.values()), [index_by_identity[identity] for identity in identities]
