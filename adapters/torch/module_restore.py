"""Loads a state dict into a torch module in place, so that its optimizer stays attached."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import nn

from stopwatch_es._state_dict import StateDict, StoredState
from stopwatch_es.weights.template import get_leaves_by_path
from stopwatch_es.weights.tree import TreePath, Weights, map_leaves

from . import zero3
from .distributed.flat_shards import FlatShard
from .distributed.shards import get_layout
from .formats import COPIER
from .module_capture import (
    find_owner_module,
    get_canonical_key,
    is_bitsandbytes,
    is_sharded,
    use_fsdp1_full_state_dict,
)
from .peft_support import update_rank_patterns

Shapes = dict[str, torch.Size | None]


def get_shapes(state: StoredState) -> Shapes:
    """Return the shape of each entry of `state`, or None for a lazy tensor or a non-tensor."""
    return {key: value.shape if _has_shape(value) else None for key, value in state.items()}


def find_shape_mismatch(model: nn.Module, shapes: Shapes, excluded_keys: Collection[str]) -> str | None:
    """Describe the keys and shapes in which saved weights differ from `model`, or return None.

    `shapes` has the shape of each saved entry. `excluded_keys` were deliberately not saved, and may be
    missing.
    """
    live = zero3.get_live_state(model)
    if shapes == get_shapes(live):
        return None
    placeholders = {
        key: None if shape is None else torch.empty(shape, device="meta") for key, shape in shapes.items()
    }
    live_keys = {get_canonical_key(model, key): key for key in live}
    return _describe_mismatches(
        model,
        live,
        live_keys,
        _match_pruning_keys(live_keys, placeholders),
        excluded_keys,
        check_sharded_shapes=False,
    )


def prepare_restore(
    model: nn.Module, state: StoredState, excluded_keys: Collection[str]
) -> Callable[[], None]:
    """Return a function that loads `state` into `model`, or raise if their keys or shapes differ.

    `excluded_keys` were deliberately not saved, and may be missing from `state`.
    """
    with use_fsdp1_full_state_dict(model):
        live = zero3.get_live_state(model)
    # A state dict that the user passed in was saved unchanged, perhaps with a wrapper's keys.
    get_saved_key = str if state.keys() == live.keys() else partial(get_canonical_key, model)
    live_keys = {get_saved_key(key): key for key in live}
    entries = _match_pruning_keys(live_keys, state)
    if mismatches := _describe_mismatches(
        model, live, live_keys, entries, excluded_keys, check_sharded_shapes=True
    ):
        raise ValueError(f"the best weights do not fit this model, which is unchanged: {mismatches}")

    metadata = getattr(state, "_metadata", {})
    versions = {key: dict(metadata.get(get_saved_key(key), {})) for key in getattr(live, "_metadata", {})}
    return partial(
        _load_entries, model, live, {live_keys[key]: value for key, value in entries.items()}, versions
    )


def _describe_mismatches(
    model: nn.Module,
    live: StoredState,
    live_keys: dict[str, str],  # maps each saved key to its key in `live`
    entries: StoredState,
    excluded_keys: Collection[str],
    check_sharded_shapes: bool,  # False where the entries may be only this rank's shards
) -> str | None:
    """List the keys and shapes in which the saved `entries` differ from `model`, or return None.

    `live` is the model's state dict, and `live_keys` maps each saved key to its key in `live`.
    `excluded_keys` may be missing from `entries`.
    """
    mismatches = [f"{key} is not in the model" for key in entries if key not in live_keys]
    for key, live_key in live_keys.items():
        target = live[live_key]
        shape = getattr(entries.get(key), "shape", None)
        if key not in entries:
            if key not in excluded_keys:
                mismatches.append(f"{key} was not saved")
        elif (
            _has_shape(target) and target.shape != shape and (check_sharded_shapes or not is_sharded(target))
        ):
            if _can_change_shape(model, live_key):
                continue
            mismatches.append(f"{key} was saved with shape {shape}, not {target.shape}")
    if len(mismatches) > 5:
        mismatches[5:] = [f"and {len(mismatches) - 5} more"]
    return "; ".join(mismatches) or None


def _match_pruning_keys(model_keys: Collection[str], state: StoredState) -> dict[str, Any]:
    """Return `state` with each entry pruned or unpruned, to match `model_keys`.

    Pruning splits `weight` into `weight_orig` and `weight_mask`, and `prune.remove` joins them again.
    """
    entries = dict(state)
    for key in model_keys:
        name = key.removesuffix("_orig")
        if key in entries:
            continue
        if f"{key}_orig" in entries and f"{key}_mask" in entries:
            entries[key] = entries.pop(f"{key}_orig") * entries.pop(f"{key}_mask")
        elif name in entries and f"{name}_mask" in model_keys:
            entries[key] = entries.pop(name)
            entries[f"{name}_mask"] = torch.ones_like(entries[key])
    return entries


def _load_entries(model: nn.Module, live: StoredState, entries: StateDict, versions: object) -> None:
    """Load the saved `entries` into `model` in place, including sharded and quantized parameters.

    `live` is the model's state dict, whose keys `entries` uses. `versions` becomes the `_metadata` that
    `load_state_dict` receives.
    """
    state: Any = OrderedDict()
    state._metadata = versions
    scales: dict[nn.Module, dict[str, Any]] = {}
    with zero3.modify_partitions(model):
        for key, value in entries.items():
            if isinstance(target := live[key], FlatShard):
                source = value if isinstance(value, FlatShard) else target.layout.distribute(value)
                target.to_local().copy_(source.to_local().detach())
    for key, value in entries.items():
        if isinstance(live[key], FlatShard):
            continue
        module, name = find_owner_module(model, key)
        if name not in module._parameters and not is_sharded(value):
            # A module may keep a reference to these, and the originals may be the saver's buffers.
            is_copied_in = name in module._buffers or is_sharded(live[key])
            value = COPIER.copy(value) if is_copied_in else copy_to_live_devices(value, live[key], model)
        if is_sharded(live[key]) and not is_sharded(value):
            value = get_layout(live[key]).distribute(value).cpu()
        if name not in module._parameters and is_bitsandbytes(module):
            scales.setdefault(module, {})[name] = value
        else:
            state[key] = value

    # A buffer that was made under inference mode can be written only there.
    has_inference_buffer = any(_has_shape(buffer) and buffer.is_inference() for buffer in model.buffers())
    with torch.inference_mode() if has_inference_buffer else nullcontext(), use_fsdp1_full_state_dict(model):
        unexpected_keys = model.load_state_dict(state, strict=False).unexpected_keys
        for module, module_scales in scales.items():
            _load_quantization_scales(module, module_scales)
    for parameter in model.parameters():  # ZeRO-1 and 2 train and save a copy of their own, in float32
        if hasattr(parameter, "set_full_hp_param"):
            parameter.set_full_hp_param(parameter.detach())
    update_rank_patterns(model)
    if unloaded_keys := [
        key for key in unexpected_keys if key in live and not COPIER.is_equal(state[key], live[key])
    ]:
        raise ValueError(
            f"the model saves {unloaded_keys[0]} and does not load it, so it is only partly restored. "
            "Make its load_state_dict() accept that key"
        )


def copy_to_live_devices(state: Weights, live: Weights, model: nn.Module | None = None) -> Weights:
    """Copy `state`, with each tensor on the device of the tensor at the same path in `live`.

    Any other tensor goes to the only device that `live`, or else `model`, uses. If there are several, it
    goes to the CPU.
    """
    devices = {
        path: leaf.device for path, leaf in get_leaves_by_path(live).items() if isinstance(leaf, torch.Tensor)
    }
    used_devices = set(devices.values()) or {
        parameter.device for parameter in (() if model is None else model.parameters())
    }
    default_device = used_devices.pop() if len(used_devices) == 1 else "cpu"

    def move_leaf(path: TreePath, leaf: object) -> object:
        """Move a tensor `leaf` to the device of the live tensor at `path`, or to the default device."""
        return leaf.to(devices.get(path, default_device)) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(move_leaf, COPIER.copy(state))


def _load_quantization_scales(module: Any, scales: dict[str, torch.Tensor]) -> None:
    """Set the scales of a bitsandbytes layer, whose `load_state_dict` ignores or rejects them."""
    if "SCB" in scales:
        live_scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
        live_scales.copy_(scales["SCB"])
    else:
        entries = {name.removeprefix("weight."): value for name, value in scales.items()}
        module.weight.quant_state = type(module.weight.quant_state).from_dict(entries, module.weight.device)
        module.quant_state = module.weight.quant_state


def _has_shape(value: object) -> TypeGuard[torch.Tensor | FlatShard]:
    """Return whether `value` is a `FlatShard`, or a tensor that is not lazy."""
    if isinstance(value, torch.Tensor):
        return not nn.parameter.is_lazy(value)
    return isinstance(value, FlatShard)


def _can_change_shape(model: nn.Module, key: str) -> bool:
    """Return whether the entry `key` is extra state or quantization state, whose shape may change."""
    module, name = find_owner_module(model, key)
    if name == "_extra_state" or name.startswith("weight.quant_state."):
        return True
    return type(module).__module__.startswith("torch.ao.quantization")
