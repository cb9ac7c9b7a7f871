"""Samples a few values from each tensor, to detect changed weights at far less than a copy's cost."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, override

import torch
from torch import nn

from stopwatch_es.adapt.binding import ForwardPassDetector
from stopwatch_es.adapt.weak_reference import WeakReference
from stopwatch_es.weights.template import get_leaves_by_path
from stopwatch_es.weights.tree import Weights

from .copy_plan import is_dense
from .module_capture import get_local_tensor

SAMPLE_SIZE = 16
MAX_FULL_COMPARISON_SIZE = 4096  # a non-trainable entry with up to this many elements is not sampled
INTEGER_DTYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # in bytes
ROUNDING_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Fingerprint:
    """A sample of each tensor's values. It stays on their device, so that only a comparison synchronizes."""

    value_count = SAMPLE_SIZE  # per tensor

    def __init__(self, tensors: Iterable[object]) -> None:
        """Copy the values. No view of `tensors` is stored, since other code may swap or free them."""
        tensors = _get_local_tensors(tensors)
        # These reveal a change outside the sampled indices, unless it went through `.data`.
        self._identities = [
            (tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors
        ]
        # Inference mode has less overhead per operation, but views on a lazy device do not support it.
        with torch.inference_mode() if all(map(attrgetter("is_cpu"), tensors)) else torch.no_grad():
            samples = [_sample_values(tensor, self.value_count) for tensor in tensors]
            groups = [list(group) for _, group in groupby(samples, attrgetter("device", "dtype"))]
            chunks = [torch.cat(group).float() for group in groups] or [torch.empty(0)]
            self.values = torch.cat([chunk.to(chunks[0].device) for chunk in chunks]).nan_to_num()

    @override
    def __eq__(self, other: object) -> bool:
        """Return whether both fingerprints are of the same, unmodified tensors."""
        return (
            isinstance(other, Fingerprint)
            and self._identities == other._identities
            and self.is_close(other, 0)
        )

    def is_close(self, other: Fingerprint, tolerance: float = 1e-5) -> bool:
        """Return whether the sampled values are equal within the relative `tolerance`.

        The default allows for rounding, such as that of an average of equal values.
        """
        if self.values.shape != other.values.shape:
            return False
        return torch.allclose(self.values, other.values.to(self.values.device), rtol=tolerance, atol=0)

    def compute_weighted_sum(self) -> tuple[float, float]:
        """Return a weighted sum of the sampled values, and the scale on which to compare two such sums."""
        values = self.values.cpu().double()
        coefficients = torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu")
        return float(values @ coefficients), float(values.abs() @ coefficients)


class FrozenFingerprint(Fingerprint):
    """A fingerprint of frozen weights, large enough to tell rounding from a real change in each tensor."""

    value_count = 256

    def is_equal_up_to_rounding(
        self, tensors: Iterable[object], get_delta: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> bool:
        """Return whether `tensors` equal the sampled values, up to the rounding of LoRA merge and unmerge.

        Adding a delta and subtracting it again rounds in the tensor's dtype, and that error accumulates over
        many merges. `get_delta(tensor)` returns that delta, or None if nothing merges into the tensor. An
        error of less than half of it is closer to no merge than to a merge that was not undone. The two are
        compared in the L1 norm, since the rounding error is concentrated in a few elements.
        """
        tensors = _get_local_tensors(tensors)
        current = FrozenFingerprint(tensors)
        if (is_close := self.is_close(current)) or self.values.shape != current.values.shape:
            return is_close
        sizes = [min(tensor.numel(), self.value_count) for tensor in tensors]
        pairs = torch.stack([self.values.cpu(), current.values.cpu()]).split(sizes, 1)
        for (old, new), tensor in zip(pairs, tensors, strict=True):
            rounding = max(2 * torch.finfo(tensor.dtype).eps, 1e-5) if tensor.is_floating_point() else 0
            if torch.dist(old, new) <= rounding * old.norm():
                continue
            if (delta := get_delta(tensor)) is None:
                return False
            if torch.dist(old, new, 1) >= _sample_values(delta, self.value_count).float().cpu().norm(1) / 2:
                return False
        return True


def _get_local_tensors(leaves: Iterable[object]) -> list[torch.Tensor]:
    """Return the distinct tensors that can be sampled, with each sharded one replaced by its local shard."""
    distinct = {id(leaf): leaf for leaf in leaves}.values()
    local = map(get_local_tensor, distinct)
    return [leaf for leaf in local if is_dense(leaf) and not (leaf.is_meta or leaf.is_complex())]


def _get_sample_stride(size: int, value_count: int) -> int:
    """Return the distance between sampled indices. It is odd, so that they are not all in one column."""
    return max(size // value_count - 1, 0) | 1


@lru_cache(maxsize=1024)
def _get_sample_indices(size: int, value_count: int) -> torch.Tensor:
    """Return the flat indices of the sample of a tensor with `size` elements, on the CPU."""
    with torch.inference_mode(False):  # else they could not index a tensor that requires grad
        return torch.arange(min(size, value_count), device="cpu") * _get_sample_stride(size, value_count)


def _sample_values(tensor: torch.Tensor, value_count: int = SAMPLE_SIZE) -> torch.Tensor:
    """Return up to `value_count` evenly spaced elements of `tensor`. The result may be a view."""
    size = tensor.numel()
    # On a CPU, `take` is faster than a view and its later copy. Autocast would convert another dtype in full,
    # and `take` does not check for a freed storage.
    if tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous() and tensor.data_ptr():
        return tensor.take(_get_sample_indices(size, value_count))
    stride = _get_sample_stride(size, value_count)
    if tensor.is_contiguous():
        return tensor.as_strided((min(size, value_count),), (stride,))
    dimensions_by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(dimensions_by_stride).reshape(-1)[::stride][:value_count]


class _NonTrainableFingerprint:
    """A copy of a small tensor. For a larger one, a sample and, unless it is a parameter, a checksum."""

    _checksum: torch.Tensor | None = None

    def __init__(self, entry: torch.Tensor) -> None:
        tensor = entry.detach() if entry.requires_grad else entry
        if tensor.numel() <= MAX_FULL_COMPARISON_SIZE:
            self._values = tensor.clone()
            return
        tensor = tensor.resolve_conj().resolve_neg()
        self._values = _sample_values(tensor).clone()
        if not isinstance(entry, nn.Parameter):
            bits = (
                tensor.contiguous()
                .view(-1)
                .view(INTEGER_DTYPE_BY_SIZE.get(tensor.element_size(), torch.int64))
            )
            self._checksum = bits.sum(dtype=bits.dtype)

    @override
    def __eq__(self, earlier: object) -> bool:
        """Return whether the values equal `earlier`, or its rounding by a swap with a narrower dtype."""
        if not isinstance(earlier, _NonTrainableFingerprint) or self._values.shape != earlier._values.shape:
            return False
        earlier_values = earlier._values.to(self._values)
        if self._has_values(earlier_values):
            return self._checksum is None or bool(self._checksum == earlier._checksum)
        return earlier_values.is_floating_point() and any(
            self._has_values(earlier_values.to(dtype).to(earlier_values)) for dtype in ROUNDING_DTYPES
        )

    def _has_values(self, values: torch.Tensor) -> bool:
        """Return whether the stored values equal `values`, treating NaNs as equal."""
        if values.is_cpu and values.dtype in (torch.float32, torch.int64) and self._values.equal(values):
            return True  # the usual case, in one operation
        is_equal = self._values == values
        return bool(is_equal.all() or (is_equal | (self._values.isnan() & values.isnan())).all())


def _fingerprint_leaf(leaf: Weights) -> object:
    """Return an object whose `==` detects a change of `leaf`: sampled values, or the scalar itself.

    For any other type, return a new `object()`, so that the leaf always counts as changed.
    """
    leaf = get_local_tensor(leaf)
    if is_dense(leaf) and not leaf.is_meta:
        return _NonTrainableFingerprint(leaf)
    return leaf if isinstance(leaf, int | float | str | None) else object()


def fingerprint_entry(entry: Weights) -> list[object]:
    """Return an object per leaf of the non-trainable state dict `entry`, whose `==` detects a change."""
    if isinstance(entry, torch.Tensor):
        return [_fingerprint_leaf(entry)]
    return list(map(_fingerprint_leaf, get_leaves_by_path(entry).values()))


def split_by_trainability(model: object, reshard: bool = True) -> tuple[list[Any], dict[str, Any]]:
    """Return the trainable tensors of `model`, and its non-trainable entries by key.

    A pruning mask counts as trainable, with its parameter. With `reshard`, FSDP2 modules are resharded first.
    """
    trainable: list[Any] = []
    non_trainable: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False) if isinstance(model, nn.Module) else ():
        if reshard and type(module).__name__.startswith("FSDP") and hasattr(module, "reshard"):
            module.reshard()  # FSDP2 leaves the root unsharded after a forward pass
        prefix = f"{path}." if path else ""
        for name, entry in module._parameters.items():
            if entry is not None and (entry.requires_grad or name.endswith("_orig")):
                trainable.append(entry)
            elif entry is not None:
                non_trainable[prefix + name] = entry
        for name, buffer in module._buffers.items():
            if name.endswith("_mask") and f"{name.removesuffix('_mask')}_orig" in module._parameters:
                trainable.append(buffer)
            elif buffer is not None and name not in module._non_persistent_buffers_set:
                non_trainable[prefix + name] = buffer
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            non_trainable[prefix + "_extra_state"] = module.get_extra_state()
    return trainable, non_trainable


class ForwardHookDetector(ForwardPassDetector):
    """Detects a forward pass on other weights than the validated ones, with a global forward pre-hook.

    A hook on the layers themselves would be included in each copy and export of the model.
    """

    has_detected_pass = False

    def __init__(self, model: nn.Module, validated_fingerprint: object) -> None:
        self._model = WeakReference(model)
        self._validated_fingerprint = validated_fingerprint
        self._layer_ids = {id(layer) for layer in model.modules() if layer._parameters}
        self._hook = nn.modules.module.register_module_forward_pre_hook(self._compare_weights)

    @override
    def close(self) -> None:
        self._hook.remove()

    def _compare_weights(self, layer: nn.Module, inputs: object) -> None:
        """Set `has_detected_pass` if the model's trainable weights differ from the validated ones.

        This global forward pre-hook does nothing for another model's `layer`, in compiled code, or once the
        model has been garbage-collected.
        """
        if not torch.compiler.is_compiling() and id(layer) in self._layer_ids and self._model() is not None:
            trainable, _ = split_by_trainability(self._model(), reshard=False)
            self.has_detected_pass |= Fingerprint(trainable) != self._validated_fingerprint
            self._layer_ids = {id(layer)}  # one comparison per forward pass is enough
