"""Converts weights from host memory to the structure, array types and devices of a template."""

import sys
from functools import partial
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, override

from . import arrays
from .tree import (
    ARRAY_TYPE_NAMES,
    TreePath,
    Weights,
    format_path,
    get_children,
    is_flat_dict,
    iterate_leaves,
    map_leaves,
)


class LeafSpec:
    """A leaf's array type and device. It replaces the leaf in a template, and holds none of its memory."""

    def convert(self, value: Any) -> Any:
        """Return `value` with this spec's array type, on its device."""
        return value


class _NumpyLeafSpec(LeafSpec):
    @override
    def convert(self, value: Any) -> Any:
        if arrays.is_torch(value) or arrays.is_jax(value):
            return sys.modules["numpy"].asarray(value)
        return value


class _JaxLeafSpec(LeafSpec):
    def __init__(self, array: Any) -> None:
        self.key_kind = None
        if arrays.is_random_key(array):
            key_impl = sys.modules["jax"].random.key_impl  # it rejects abstract keys
            self.key_kind = array.dtype._impl if _is_abstract(array) else key_impl(array)
        self.is_weak = self.key_kind is None and array.weak_type  # adopts the other operand's dtype
        # An uncommitted array must stay uncommitted, so that JAX can move it to other operands' devices.
        self.sharding = array.sharding if getattr(array, "committed", True) else None

    @override
    def convert(self, value: Any) -> Any:
        jax = sys.modules["jax"]
        if self.key_kind is not None and not arrays.is_random_key(value):
            value = jax.random.wrap_key_data(jax.numpy.asarray(value), impl=self.key_kind)
        if self.is_weak and hasattr(value, "dtype"):
            weak = jax.numpy.full(value.shape, value.dtype.type(0).item())
            if weak.dtype == value.dtype:
                value = weak.at[...].set(value)
        if self.sharding is None:
            return jax.numpy.asarray(value)
        return jax.device_put(value, self.sharding)


class _TorchLeafSpec(LeafSpec):
    def __init__(self, tensor: Any) -> None:
        self.device = "cpu" if tensor.is_meta else tensor.device
        self.is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
        self.requires_grad = tensor.requires_grad

    @override
    def convert(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        tensor = torch.as_tensor(value, device=self.device)
        if self.is_parameter and not isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor


def _is_abstract(leaf: object) -> bool:
    """Return whether `leaf` is a `jax.ShapeDtypeStruct`, as `jax.eval_shape` returns."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(leaf, jax.ShapeDtypeStruct)


def is_code(leaf: object) -> bool:
    """Return whether `leaf` is a function, class or dtype. Files omit those, as they hold no weights."""
    if isinstance(leaf, partial):
        bound = get_leaves_by_path([leaf.func, leaf.args, leaf.keywords]).values()
        return all(is_code(part) or isinstance(part, int | float | str | None) for part in bound)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(leaf, numpy.dtype | numpy.ufunc):
        return True
    is_jax_callable = callable(leaf) and type(leaf).__module__.partition(".")[0] in ("jax", "jaxlib")
    return is_jax_callable or isinstance(leaf, FunctionType | BuiltinFunctionType | type)


def _make_leaf_spec(leaf: object) -> LeafSpec:
    """Return the `LeafSpec` that converts values to the array type and device of `leaf`."""
    if isinstance(leaf, LeafSpec):
        return leaf
    if arrays.is_numpy(leaf):
        return _NumpyLeafSpec()
    if arrays.is_jax(leaf) or _is_abstract(leaf):
        return _JaxLeafSpec(leaf)
    if arrays.is_torch(leaf):
        return _TorchLeafSpec(leaf)
    return LeafSpec()


def make_template(weights: object) -> Weights:
    """Return `weights` with each array replaced by a `LeafSpec` of its array type and device.

    The result references no array, and can be passed to `match_template` as `like`.
    """
    return map_leaves(
        lambda _, leaf: leaf if leaf is None or is_code(leaf) else _make_leaf_spec(leaf), weights
    )


def dump_template(template: object) -> Weights:
    """Replace the leaf specs of `template` by namespaces, so that its pickle names no private class."""

    def dump_leaf(path: TreePath, leaf: object) -> object:
        """Return the attributes of a `LeafSpec` as a namespace, or any other `leaf` unchanged."""
        match leaf:
            case _NumpyLeafSpec():
                return SimpleNamespace(library="numpy")
            case _JaxLeafSpec():  # its sharding is left out, since devices cannot be pickled
                return SimpleNamespace(library="jax", key_kind=leaf.key_kind, is_weak=leaf.is_weak)
            case _TorchLeafSpec():
                flags = {"is_parameter": leaf.is_parameter, "requires_grad": leaf.requires_grad}
                return SimpleNamespace(library="torch", device=leaf.device, **flags)
        return SimpleNamespace(library=None) if isinstance(leaf, LeafSpec) else leaf

    return map_leaves(dump_leaf, template)


def parse_template(stored: object) -> Weights:
    """Rebuild the template that `dump_template` was given."""
    spec_types = {None: LeafSpec, "numpy": _NumpyLeafSpec, "jax": _JaxLeafSpec, "torch": _TorchLeafSpec}

    def parse_leaf(path: TreePath, leaf: object) -> object:
        """Convert a namespace back into a `LeafSpec`, and return any other `leaf` unchanged."""
        if not isinstance(leaf, SimpleNamespace):
            return leaf
        spec: LeafSpec = object.__new__(spec_types[leaf.library])
        vars(spec).update(vars(leaf), sharding=None)
        return spec

    return map_leaves(parse_leaf, stored)


def get_leaves_by_path(tree: Weights, skip_shared: bool = True) -> dict[TreePath, Any]:
    """Map paths to leaves, omitting empty branches. With `skip_shared`, visit a shared branch only once."""
    if is_flat_dict(tree):  # a typical state dict; skips the slower traversal
        return {(key,): leaf for key, leaf in tree.items()}
    return {
        leaf.path: leaf.value
        for leaf in iterate_leaves(tree, skip_shared)
        if get_children(leaf.value) is None
    }


def match_template(weights: object, like: object) -> Weights:
    """Return `weights` in the structure, array types and devices of `like`.

    Raises:
        ValueError: If a leaf is missing from either tree, or its shapes differ. The message names the leaf.
    """
    return _match_leaves(weights, get_leaves_by_path(weights), like)


def _match_leaves(weights: object, stored: dict[TreePath, Any], like: object) -> Weights:
    """Return the tree `like` with its leaves replaced by the converted leaves of `weights`.

    `stored` maps each path in `weights` to its leaf. Raise `ValueError` if the paths or shapes differ.
    """
    if stored.keys() != get_leaves_by_path(like).keys():
        stored = get_leaves_by_path(weights, skip_shared=False)  # perhaps only one of them shares a branch
        expected = get_leaves_by_path(like, skip_shared=False)
        if extra_paths := [path for path in expected if path not in stored]:
            raise ValueError(f"`like` has {format_path(extra_paths[0])}, which is not in the weights")
        if extra_paths := [path for path in stored if path not in expected]:
            raise ValueError(f"the weights have {format_path(extra_paths[0])}, which is not in `like`")
    return map_leaves(lambda path, template_leaf: _convert_leaf(stored[path], template_leaf, path), like)


def _convert_leaf(value: object, template_leaf: object, path: TreePath) -> object:
    """Convert `value` to the array type and device of `template_leaf`, and check its shape."""
    if value is None:
        if template_leaf is None or is_code(template_leaf):
            return template_leaf
        raise ValueError(f"`like` has data at {format_path(path)}, where the weights have none")
    value = _make_leaf_spec(template_leaf).convert(value)
    shape = getattr(template_leaf, "shape", None)
    if isinstance(shape, tuple) and (saved_shape := tuple(getattr(value, "shape", ()))) != shape:
        raise ValueError(
            f"{format_path(path)} was saved with shape {saved_shape}, and `like` has {tuple(shape)}"
        )
    return value


def try_match_template(weights: object, like: object) -> Weights:
    """Return `match_template(weights, like)`, or `weights` if `like` is None or does not match.

    This is for a template that the user did not pass, since a custom saver may return another structure.
    """
    if like is None:
        return weights
    stored = get_leaves_by_path(weights)
    try:
        matched = _match_leaves(weights, stored, like)
    except ValueError, TypeError:
        return weights
    # If no leaf or container changed, return the original, which still shares arrays with its object leaves.
    has_objects = not all(map(_is_array_or_scalar, stored.values()))
    return (
        weights if has_objects and _get_leaf_identities(matched) == _get_leaf_identities(weights) else matched
    )


def _is_array_or_scalar(leaf: object) -> bool:
    return type(leaf).__name__ in ARRAY_TYPE_NAMES or isinstance(leaf, int | float | str | None)


def _get_leaf_identities(tree: object) -> list[object]:
    """Return each leaf's `id` and its containers' types, to detect whether `tree` was converted."""
    leaves = (leaf for leaf in iterate_leaves(tree, skip_shared=True) if get_children(leaf.value) is None)
    return [(id(leaf.value), *map(type, leaf.parents)) for leaf in leaves]
