"""Lists, reads and assigns the variables that make up a Keras model's weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from stopwatch_es.weights import arrays

from .private_api import flatten_layers, get_seed_states, is_deleted_variable

FULL_FINGERPRINT_MAX_SIZE = 4096  # elements; a larger variable's fingerprint has only 16


class _TorchBuffer:
    """Gives a wrapped torch module's buffer, which Keras does not list, the interface of a variable."""

    trainable = False

    def __init__(self, path: str, tensor: Any) -> None:
        self.path = path
        self.value = tensor
        self.shape = tensor.shape

    def numpy(self) -> Any:
        """Return the buffer's value as a numpy array."""
        return keras.ops.convert_to_numpy(self.value)

    def assign(self, array: NDArray[Any]) -> None:
        """Copy `array` into the buffer, in place."""
        self.value.copy_(keras.ops.convert_to_tensor(array))


type WeightVariable = keras.Variable | _TorchBuffer


def get_torch_buffers(model: keras.Model) -> list[_TorchBuffer]:
    """Return the persistent buffers of every torch module that `model` wraps."""
    buffers = []
    for layer in flatten_layers(model):
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            state_dict = layer.module.state_dict()
            buffers += [
                _TorchBuffer(name, tensor)
                for name, tensor in layer.module.named_buffers()
                if name in state_dict
            ]
    return buffers


def has_default_get_weights(model: keras.Model) -> bool:
    """Return whether `get_weights` is Keras's implementation, which returns exactly `model.weights`."""
    return getattr(model.get_weights, "__func__", None) is keras.Layer.get_weights


def get_weight_variables(model: keras.Model) -> list[WeightVariable]:
    """Return `model.weights`, followed by the buffers of wrapped torch modules."""
    return [*model.weights, *get_torch_buffers(model)]


def view_lazily(variable: WeightVariable) -> NDArray[Any] | arrays.LazyArray:
    """Return a numpy view of `variable` or, if none is possible, a `LazyArray` that copies it on demand."""
    value = variable.value
    with suppress(TypeError, RuntimeError):  # torch on a GPU, sharded or in bfloat16
        if arrays.is_torch(value):
            return np.asarray(value.detach())
        if arrays.is_numpy(value) or (arrays.is_jax(value) and arrays.is_on_host(value)):
            return np.asarray(value)
    read = (lambda: np.asarray(arrays.make_jax_alias(value))) if arrays.is_jax(value) else variable.numpy
    return arrays.LazyArray(tuple(value.shape), np.dtype(keras.backend.standardize_dtype(value.dtype)), read)


def view_as_numpy(variable: WeightVariable) -> NDArray[Any]:
    """Return a numpy view of the variable's memory, or a copy if numpy cannot view it."""
    return array.read() if isinstance(array := view_lazily(variable), arrays.LazyArray) else array


def fingerprint_variable(variable: WeightVariable) -> bytes:
    """Return the bytes of all elements of a small variable, or of a strided sample of a large one."""
    size = math.prod(variable.shape)
    if size <= FULL_FINGERPRINT_MAX_SIZE:
        return bytes(view_as_numpy(variable).tobytes())
    stride = size // 16 | 1
    if arrays.is_jax(variable.value) and arrays.is_on_host(variable.value):
        # Sliced in numpy, since JAX would compile a slice for each shape.
        return bytes(view_as_numpy(variable).ravel()[::stride].tobytes())
    return bytes(keras.ops.convert_to_numpy(keras.ops.reshape(variable.value, (-1,))[::stride]).tobytes())


def reinitialize_deleted_variables(model: keras.Model) -> None:
    """Assign zeros to the weights, and new seeds to the RNG states, whose JAX buffers were deleted.

    Ctrl-C during a training step deletes them, and weights can only be loaded into variables that have
    values.
    """
    if isinstance(model, keras.Layer):
        for variable in filter(is_deleted_variable, get_seed_states(model)):
            variable.assign(keras.random.SeedGenerator().state.value)
        for variable in filter(is_deleted_variable, model.weights):
            variable.assign(np.zeros(variable.shape))


@contextmanager
def preserve_variables(model: keras.Model, variables: list[WeightVariable]) -> Iterator[None]:
    """Copy the values of `variables`, which belong to `model`, and assign them back on exit."""
    variables = [variable for variable in variables if not is_deleted_variable(variable)]
    values = [np.array(view_as_numpy(variable)) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        if variables:
            refresh_normalization(model)


def _get_normalization_layers(model: keras.Model) -> list[keras.layers.Normalization]:
    return [layer for layer in flatten_layers(model) if isinstance(layer, keras.layers.Normalization)]


def get_normalization_statistics(model: keras.Model) -> list[bytes]:
    """Return the bytes of each weight of the `Normalization` layers."""
    return [
        view_as_numpy(variable).tobytes()
        for layer in _get_normalization_layers(model)
        for variable in layer.weights
    ]


def refresh_normalization(model: keras.Model) -> None:
    """Make each `Normalization` layer recompute its cached mean and variance from its current weights."""
    for layer in _get_normalization_layers(model):
        layer.finalize_state()
