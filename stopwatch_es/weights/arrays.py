"""Identifies numpy, JAX and torch arrays without imports: a library that is not loaded has no arrays."""

import sys
from collections.abc import Callable
from typing import Any


class LazyArray:
    """An array that numpy cannot view, such as one on a GPU. `read()` returns its values.

    A copier reads one such array at a time, which avoids a third copy of the weights.
    """

    def __init__(self, shape: tuple[int, ...], dtype: object, read: Callable[[], Any]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.read = read


def is_numpy(leaf: object) -> bool:
    """Return whether `leaf` is an `ndarray`, excluding subclasses."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(leaf) is numpy.ndarray


def is_jax(leaf: object) -> bool:
    """Return whether `leaf` is a JAX array that is fully addressable by this process."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(leaf, jax.Array) and leaf.is_fully_addressable


def is_torch(leaf: object) -> bool:
    """Return whether `leaf` is a torch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(leaf, torch.Tensor)


def is_random_key(array: Any) -> bool:
    """Return whether a JAX array holds typed PRNG keys."""
    if isinstance(array.dtype, sys.modules["numpy"].dtype):
        return False
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


def unwrap_random_key(array: Any) -> Any:
    """Return the integer data of a JAX array of PRNG keys, or any other JAX array unchanged."""
    if is_random_key(array):
        return sys.modules["jax"].random.key_data(array)
    return array


def is_on_host(array: Any) -> bool:
    """Return whether a JAX array is on a single CPU device, where numpy reads it without a copy.

    JAX owns the set that `devices()` returns, so it must not be modified.
    """
    device, *other_devices = array.devices()
    return not other_devices and device.platform == "cpu"


def make_jax_alias(array: Any) -> Any:
    """Return a new JAX array that shares the memory of `array`, for numpy to read in its place.

    A JAX array caches the host copy that is made when numpy reads it. This way, `array` keeps no such copy.
    """
    if is_on_host(array):
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return sys.modules["jax"].make_array_from_single_device_arrays(array.shape, array.sharding, shards)
