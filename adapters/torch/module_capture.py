"""Captures the state dict of a torch module, without the keys' segments that its wrappers add."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
import torch.distributed as dist
from torch import nn

from stopwatch_es.weights.tree import Weights

from . import zero3
from .distributed.flat_shards import FlatShard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

PARALLEL_WRAPPER_CLASSES = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
METADATA_KEY = "stopwatch_es"  # this package's entry in a state dict's `_metadata`


def get_canonical_key(model: nn.Module, key: str) -> str:
    """Return the state dict `key` without the segments that DDP, FSDP or `torch.compile` insert.

    For example, `module.fc.weight` becomes `fc.weight` under DDP. A real child named `module` is kept.
    """
    if "_mod" not in key and "module" not in key:
        return key
    segments: list[str] = []
    parent: nn.Module | None = model
    for segment in key.split("."):
        if not (
            segment in WRAPPER_ATTRIBUTES
            or (segment == "module" and _has_base_class_named(parent, *PARALLEL_WRAPPER_CLASSES))
        ):
            segments.append(segment)
        if parent is not None:
            parent = parent._modules.get(segment)
    return ".".join(segments)


def find_owner_module(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    """Return the innermost module on the path of the state dict key `key`, and the rest of the key."""
    name, dot, rest = key.partition(".")
    child = model._modules.get(name)
    if child is None or not dot:
        return model, key
    return find_owner_module(child, rest)


def is_bitsandbytes(module: nn.Module) -> bool:
    """Return whether `module` is a bitsandbytes layer."""
    return any(cls.__module__.startswith("bitsandbytes.") for cls in type(module).__mro__)


def is_fsdp1_shard(parameter: torch.Tensor) -> bool:
    """Return whether `parameter` is an FSDP1 flat parameter, or a view of one."""
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


def is_flat_parameter(parameter: torch.Tensor) -> bool:
    """Return whether FSDP1 or ZeRO-3 has flattened and sharded `parameter`."""
    return is_fsdp1_shard(parameter) or zero3.is_zero3_parameter(parameter)


def _has_base_class_named(module: object, *names: str) -> bool:
    """Return whether the class of `module`, or a base class, has one of `names`. This needs no import."""
    return any(cls.__name__ in names for cls in type(module).__mro__)


def is_sharded(leaf: object) -> TypeGuard[DTensor | FlatShard]:
    """Return whether `leaf` is a `FlatShard` or a DTensor, without the slow import of the latter."""
    return type(leaf) is FlatShard or (type(leaf).__name__ == "DTensor" and isinstance(leaf, torch.Tensor))


def get_local_tensor(leaf: Weights) -> Weights:
    """Return this rank's shard of `leaf`, or `leaf` itself if it is not sharded.

    Do not cache a shard, since each call may return another tensor.
    """
    if zero3.is_zero3_parameter(leaf):
        return zero3.get_partition(leaf)
    return leaf.to_local() if is_sharded(leaf) else leaf


def _is_fsdp1(module: nn.Module) -> bool:
    return _has_base_class_named(module, "FullyShardedDataParallel")


def find_unsupported_sharding(module: nn.Module) -> str | None:
    """Return an error message if `module` is sharded in a way that cannot be captured, or None."""
    if _is_fsdp1(module):
        return None
    for parameter in module.parameters(recurse=False):
        if zero3.is_zero3_parameter(parameter) and (option := zero3.find_unsupported_option(parameter)):
            return (
                f"the weights of a DeepSpeed ZeRO-3 model cannot be saved and restored with {option}. "
                "Remove that option, or use DeepSpeed's own checkpoints and pass no model or, to a callback, "
                "restore_best_weights=False"
            )
        if is_fsdp1_shard(parameter):
            return (
                "model is the module inside an FSDP1 wrapper, and has only this rank's shards. "
                "Pass the wrapper, or use FSDP2 or, in a callback, restore_best_weights=False"
            )
    return next(filter(None, map(find_unsupported_sharding, module.children())), None)


def get_excluded_entries(model: nn.Module, trainable_only: bool | None) -> dict[str, nn.Parameter | None]:
    """Return the frozen parameters to omit from the saved weights, by their key without wrappers.

    These are all frozen parameters if `trainable_only` is True, none if it is False, and those inside a PEFT
    model if it is None. Their quantization scales are listed too, with the value None.
    """
    prefixes: tuple[str, ...] = ()
    if trainable_only:
        prefixes = ("",)
    elif trainable_only is None and "peft" in sys.modules:
        peft_names = [name for name, module in model.named_modules() if _is_peft_model(module)]
        prefixes = tuple(f"{get_canonical_key(model, name)}.".lstrip(".") for name in peft_names)
    if not prefixes:
        return {}
    parameters = model.named_parameters(remove_duplicate=False)
    frozen: dict[str, nn.Parameter | None] = {
        get_canonical_key(model, key): value for key, value in parameters if not value.requires_grad
    }
    if "bitsandbytes" in sys.modules:  # a quantized weight's scales are excluded with it
        frozen |= {get_canonical_key(model, key): None for key in _get_frozen_scale_keys(model)}
    return {key: value for key, value in frozen.items() if key.startswith(prefixes)}


def _is_peft_model(module: nn.Module) -> bool:
    return bool(vars(module).get("peft_config") or vars(module).get("_peft_config"))


def _get_frozen_scale_keys(model: nn.Module) -> Iterator[str]:
    """Yield the state dict keys of the quantization scales of frozen bitsandbytes layers."""
    for name, module in model.named_modules(remove_duplicate=False):
        if is_bitsandbytes(module) and not module.weight.requires_grad:
            scale_keys = (key for key in module.state_dict() if key not in module._parameters)
            yield from (f"{name}.{key}".lstrip(".") for key in scale_keys)


def has_fsdp1(model: nn.Module) -> bool:
    """Return whether `model` or any submodule is an FSDP1 wrapper under an initialized process group."""
    return dist.is_available() and dist.is_initialized() and any(map(_is_fsdp1, model.modules()))


def use_fsdp1_full_state_dict(model: nn.Module, rank0_only: bool = False) -> AbstractContextManager[object]:
    """Return a context in which FSDP1 gathers its state dict one unit at a time, offloaded to the CPU.

    By default, FSDP1's state dict is a clone of the whole model on every rank's GPU.
    """
    if not has_fsdp1(model):
        return nullcontext()
    from torch.distributed import fsdp

    # On a CPU there is nothing to offload, and torch would free the memory that it then reads.
    units = filter(_is_fsdp1, model.modules())
    is_on_cpu = all(unit.compute_device == torch.device("cpu") for unit in units)
    options = fsdp.FullStateDictConfig(offload_to_cpu=not is_on_cpu, rank0_only=rank0_only)
    return fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, options)


def _gather_trainable_state(model: nn.Module) -> Weights:
    """Return an FSDP1 model's state dict with only trainable weights gathered; FSDP1's gathers them all."""
    live: Any = OrderedDict()
    live._metadata = {name: {"version": module._version} for name, module in model.named_modules()}
    for name, module in model.named_modules(remove_duplicate=False):
        module._save_to_state_dict(live, f"{name}.".lstrip("."), keep_vars=False)
    for name, unit in cast(Any, model).named_modules():  # an inner unit comes later, and overwrites
        if _is_fsdp1(unit) and any(flat_parameter.requires_grad for flat_parameter in unit.params):
            with unit.summon_full_params(unit, recurse=False, writeback=False):
                prefix = f"{name}._fsdp_wrapped_module".lstrip(".")
                for key, value in unit._fsdp_wrapped_module.named_parameters(prefix, remove_duplicate=False):
                    if value.requires_grad:
                        live[key] = value.detach().to("cpu", copy=True)
    return live


def capture_module(model: nn.Module, trainable_only: bool | None, rank0_only: bool = False) -> Weights:
    """Return the state dict of `model` without the key segments of wrappers, and without copying tensors.

    Frozen parameters are omitted if `trainable_only` is True or, inside a PEFT model, if it is None. With
    `rank0_only`, only rank 0 receives the weights of an FSDP1 model.
    """
    excluded = get_excluded_entries(model, trainable_only)
    has_original_names = excluded and not any(key.endswith("_flat_param") for key in excluded)
    if has_original_names and has_fsdp1(model):
        live = _gather_trainable_state(model)
    else:
        with use_fsdp1_full_state_dict(model, rank0_only):
            live = zero3.get_live_state(model)
    state: Any = OrderedDict()
    for live_key, value in live.items():
        key = get_canonical_key(model, live_key)
        if key in excluded:
            continue
        if nn.parameter.is_lazy(value) or getattr(value, "is_meta", False):
            raise ValueError(
                f"the model's entry {key!r} has no values: it is on the meta device, or lazy and never run. "
                "Materialize it, or run a forward pass first"
            )
        state[key] = value
    # A wrapper and its child have the same canonical key. The child's entry comes later, and overwrites.
    state._metadata = {
        get_canonical_key(model, key): entry for key, entry in getattr(live, "_metadata", {}).items()
    }
    if excluded:
        state._metadata[METADATA_KEY] = {"left_out": list(excluded)}
    return state
