"""Captures and restores a model: a module, a dict of stateful objects, or a bare state dict.

A stateful object has `state_dict` and `load_state_dict`, as a module, an optimizer or a scheduler does.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Number
from typing import Protocol, TypeGuard

from torch import Tensor, nn

from stopwatch_es.adapt.binding import Model
from stopwatch_es.weights.template import get_leaves_by_path
from stopwatch_es.weights.tree import Weights

from .formats import COPIER
from .module_capture import METADATA_KEY, capture_module, find_unsupported_sharding
from .module_restore import copy_to_live_devices, prepare_restore

type ModuleName = str | None  # a key in a dict of stateful objects; None if the model is itself a module
type ExcludedKeys = Mapping[ModuleName, Collection[str]]


class Stateful(Protocol):
    """An object whose state can be saved and loaded."""

    def state_dict(self) -> Weights:
        """Return the object's state."""

    def load_state_dict(self, state: Weights, /) -> object:
        """Replace the object's state."""


def _is_stateful(value: object) -> TypeGuard[Stateful]:
    """Return whether `value` has both `state_dict` and `load_state_dict`."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_metadata(value: object) -> bool:
    """Return whether a restore may skip `value`, as it does an epoch, a loss or torch's RNG state.

    Each leaf must be a plain scalar, a non-floating-point tensor, or a scalar tensor that is not trainable.
    """
    return all(
        not (leaf.is_floating_point() and (leaf.ndim or (leaf.requires_grad and leaf.is_leaf)))
        if isinstance(leaf, Tensor)
        else isinstance(leaf, Number | str | bytes | None)
        for leaf in get_leaves_by_path(value).values()
    )


def get_stateful_objects(model: object) -> dict[str, Stateful]:
    """Return the items of a dict `model` that have `state_dict` and `load_state_dict`, or else `{}`."""
    items = model.items() if isinstance(model, Mapping) else ()
    return {name: value for name, value in items if _is_stateful(value)}


def get_modules(model: Model) -> dict[ModuleName, nn.Module]:
    """Return the modules in a dict `model` by key, or `{None: model}` if it is itself a module."""
    if isinstance(model, nn.Module):
        return {None: model}
    return {name: value for name, value in model.items() if isinstance(value, nn.Module)}


def get_parameters(model: Model) -> list[nn.Parameter]:
    """Return the parameters of all modules of `model`."""
    return [parameter for module in get_modules(model).values() for parameter in module.parameters()]


def get_param_group_sizes(model: Model) -> dict[str, list[int]]:
    """Return the size of each of `param_groups` by object name, with an empty list for a non-optimizer."""
    return {
        name: [len(group["params"]) for group in getattr(stateful, "param_groups", ())]
        for name, stateful in get_stateful_objects(model).items()
    }


def check_model(model: object) -> bool:
    """Raise if the weights of `model` cannot be saved, and return whether they can be loaded into it.

    The result is False for a bare state dict, and True for a module or a dict of stateful objects.
    """
    if not isinstance(model, nn.Module | Mapping):
        raise TypeError(f"model must be a torch.nn.Module or a state dict, got {type(model).__name__}")
    if isinstance(model, Mapping):
        if not get_stateful_objects(model):
            return False
        for name, value in model.items():
            if not (_is_stateful(value) or _is_metadata(value)):
                raise TypeError(
                    f"the model's entry {name!r} cannot be restored: {type(value).__name__} has no "
                    "load_state_dict(). Pass an object that has one, or remove the entry"
                )
    for module in get_modules(model).values():
        if message := find_unsupported_sharding(module):
            raise ValueError(message)
    return True


def read_excluded_keys(weights: Weights) -> ExcludedKeys:
    """Return the keys of the frozen parameters that were omitted from `weights`, by module name.

    They are listed in each state dict's `_metadata`. The name None stands for `weights` itself.
    """
    return {
        name: set(getattr(state, "_metadata", {}).get(METADATA_KEY, {}).get("left_out", ()))
        for name, state in [(None, weights), *weights.items()]
    }


def capture_state(model: Model, trainable_only: bool | None, rank0_only: bool = True) -> Weights:
    """Return the state dict of `model`, or a dict of its objects' state dicts, without copying tensors.

    `trainable_only` omits frozen parameters; None omits only those of a PEFT model. With `rank0_only`, only
    rank 0 receives the weights of an FSDP1 model.
    """
    if isinstance(model, nn.Module):
        return capture_module(model, trainable_only, rank0_only)
    if _is_stateful(model):
        return model.state_dict()
    if objects := get_stateful_objects(model):
        states = {name: capture_state(value, trainable_only, rank0_only) for name, value in objects.items()}
        return {**model, **states}
    return model if type(model) in (dict, OrderedDict) else dict(model)


def restore_state(model: object, weights: Weights, excluded_keys: ExcludedKeys) -> None:
    """Load `weights`, which may lack `excluded_keys`, into `model` after checking all of its modules."""
    if isinstance(model, nn.Module):
        prepare_restore(model, weights, excluded_keys.get(None, ()))()
        return
    if not (objects := get_stateful_objects(model)):
        raise TypeError(f"model must be a torch.nn.Module or a dict of them, got {type(model).__name__}")
    if missing_names := [name for name in objects if name not in weights]:
        raise ValueError(
            f"model has the entry {missing_names[0]!r}, but the best weights do not. Pass only entries that "
            f"were saved: {list(weights)!r:.200}"
        )
    loaders: list[Callable[[], object]] = []
    for name, stateful in objects.items():
        if isinstance(stateful, nn.Module):
            loaders.insert(0, prepare_restore(stateful, weights[name], excluded_keys.get(name, ())))
        else:
            loaders.append(partial(_load_state_copy, stateful, weights[name]))
    for load in loaders:
        load()


def _load_state_copy(stateful: Stateful, state: Weights) -> None:
    """Load a copy of `state`, since `stateful` may keep references to the tensors that it is given."""
    is_optimizer = hasattr(stateful, "param_groups")  # moves the tensors to its parameters' devices itself
    stateful.load_state_dict(
        COPIER.copy(state) if is_optimizer else copy_to_live_devices(state, stateful.state_dict())
    )
