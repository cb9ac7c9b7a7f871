"""The mean of several sets of weights."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import arrays
from .template import get_leaves_by_path
from .tree import TreePath, Weights, format_path, map_leaves

CHUNK_ELEMENTS = 1 << 16  # so that a large array needs no full-size temporary copies


def compute_mean(weight_sets: Iterator[Weights]) -> Weights:
    """Average the floating-point leaves, reading one set at a time. Other leaves come from the first set."""
    means: dict[TreePath, Any] = {}
    dtypes: dict[TreePath, Any] = {}

    def start_mean(path: TreePath, leaf: Any) -> Any:
        """Store an upcast floating-point `leaf` in `means` and return None; return others unchanged."""
        upcast_value = _upcast(leaf)
        if upcast_value is None:
            return leaf
        means[path] = upcast_value
        dtypes[path] = leaf.dtype if isinstance(leaf, np.ndarray) or arrays.is_torch(leaf) else type(leaf)
        return None

    def finish_mean(path: TreePath, leaf: Any) -> Any:
        """Return the mean at `path` in its original dtype, or `leaf` if it was not averaged."""
        return _downcast(means.pop(path), dtypes[path]) if path in means else leaf

    other_leaves = map_leaves(start_mean, next(weight_sets))
    set_count = 1
    for weights in weight_sets:
        set_count += 1
        _update_means(means, get_leaves_by_path(weights), set_count)
        del weights  # before the next set is read
    return map_leaves(finish_mean, other_leaves)


def _update_means(means: dict[TreePath, Any], leaves: dict[TreePath, Any], set_count: int) -> None:
    """Update the running `means` in place with `leaves`, the last of `set_count` sets of weights."""
    for path, mean in means.items():
        leaf = leaves.get(path)
        if leaf is None or tuple(np.shape(leaf)) != tuple(mean.shape):
            raise ValueError(f"cannot average {format_path(path)}: it has different shapes in the files")
        where = sys.modules["torch"].where if arrays.is_torch(leaf) else np.where
        flat = (leaf if arrays.is_torch(leaf) else np.asarray(leaf)).reshape(-1)
        for start in range(0, len(flat), CHUNK_ELEMENTS):
            mean_chunk = mean.reshape(-1)[start : start + CHUNK_ELEMENTS]  # a view, since it is contiguous
            new_chunk = _upcast(flat[start : start + CHUNK_ELEMENTS])
            with np.errstate(invalid="ignore"):  # constants stay exact, even a mask of infinities
                mean_chunk += where(new_chunk != mean_chunk, (new_chunk - mean_chunk) / set_count, 0)


def _upcast(leaf: Any) -> Any:
    """Return a copy in float32 or wider, or None if `leaf` is not floating point."""
    if arrays.is_torch(leaf):
        torch = sys.modules["torch"]
        if leaf.layout is not torch.strided or not (leaf.is_floating_point() or leaf.is_complex()):
            return None
        dtype = torch.float32 if leaf.element_size() < 4 else leaf.dtype
        return leaf.detach().to(dtype, copy=True).contiguous()
    if not isinstance(leaf, np.ndarray | np.generic | float | complex):
        return None
    dtype = np.asarray(leaf).dtype
    if dtype.kind not in "fc" and "float" not in dtype.name:  # the name covers bfloat16 and float8
        return None
    return np.array(leaf, np.float32 if dtype.itemsize < 4 else dtype, order="C")


def _downcast(upcast_value: Any, original_type: Any) -> Any:
    """Convert a mean back to `original_type`, which is an array's dtype or a scalar's type."""
    if arrays.is_torch(upcast_value):
        return upcast_value.to(original_type)
    if isinstance(original_type, np.dtype):
        return upcast_value.astype(original_type, copy=False)
    return original_type(upcast_value.item())
