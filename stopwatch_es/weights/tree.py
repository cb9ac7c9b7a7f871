"""Traverses and maps trees of weights.

A branch is a dict, list, tuple, named tuple, dataclass or, once JAX is loaded, any pytree node. Everything
else is a leaf. A path is the keys from the root down to a leaf.
"""

import copy
import dataclasses
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

type Weights = Any  # a tree whose leaves are arrays, or any other values
TreePath = tuple[Hashable, ...]
Children = list[tuple[Any, Any]]  # (key, child) pairs

DICT_TYPES = (dict, OrderedDict, defaultdict)
ARRAY_TYPE_NAMES = ("ndarray", "Tensor", "ArrayImpl")
SCALAR_TYPES = frozenset({int, float, bool, str, type(None)})
_is_pytree_by_type: dict[type, bool] = {}


class Leaf(NamedTuple):
    """A leaf's path, its value, and the branches above it from the root down."""

    path: TreePath
    value: Any
    parents: tuple[object, ...]


def format_path(path: TreePath) -> str:
    """Format `path` for an error message."""
    return repr("/".join(map(str, path)) or "the weights")


def get_children(node: object) -> Children | None:
    """Return the (key, child) pairs of a branch, or None for a leaf."""
    return _split_node(node)[0]


def _split_node(node: Any) -> tuple[Children | None, Any]:
    """Return a node's children (None for a leaf) and, for a pytree node, its JAX treedef."""
    node_type = type(node)
    if node_type in DICT_TYPES:
        return list(node.items()), None
    if node_type is list or node_type is tuple:
        return list(enumerate(node)), None
    if (
        node_type is int or node_type.__name__ in ARRAY_TYPE_NAMES
    ):  # most leaves; skips the slower checks below
        return None, None
    if _is_named_tuple(node):
        return list(zip(node._fields, node, strict=True)), None
    if _is_pytree(node):
        return _split_pytree(node)
    if dataclasses.is_dataclass(node_type) and not _has_custom_copy(node_type):
        fields = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        names = dict.fromkeys([*fields, *getattr(node, "__dict__", ())])
        return [(key, getattr(node, key)) for key in names], None
    return None, None


def iterate_leaves(tree: object, skip_shared: bool) -> Iterator[Leaf]:
    """Yield each leaf in depth-first order.

    A branch counts as a leaf if it is empty, is its own ancestor or, with `skip_shared`, was visited before.
    """
    seen: dict[int, object] = {}
    stack = [Leaf((), tree, ())]
    while stack:
        path, node, parents = leaf = stack.pop()
        children = get_children(node)
        if not children or (id(node) in seen and (skip_shared or any(node is parent for parent in parents))):
            yield leaf
        else:
            seen[id(node)] = node
            stack += [Leaf((*path, key), child, (*parents, node)) for key, child in reversed(children)]


def map_leaves(
    transform: Callable[[TreePath, Any], Any],
    node: Weights,
    memo: dict[int, Any] | None = None,
    path: TreePath = (),
) -> Weights:
    """Return a tree with the structure of `node`, whose leaves are `transform(path, leaf)`.

    Shared and cyclic branches are preserved, as by `copy.deepcopy`, whose `memo` this accepts.
    """
    children, treedef = _split_node(node)
    if children is None:
        return transform(path, node)
    if memo is None:
        memo = {}
    if id(node) in memo:
        return memo[id(node)]
    memo.setdefault(id(memo), []).append(node)  # keeps its id from being reused
    mapped_children = ((key, map_leaves(transform, child, memo, (*path, key))) for key, child in children)

    # A mutable branch is registered first, so that a cycle finds it.
    if type(node) in DICT_TYPES:
        new_node = memo[id(node)] = make_empty_dict_like(node)
        new_node.update(mapped_children)
    elif type(node) is list:
        new_node = memo[id(node)] = []
        new_node.extend(child for _, child in mapped_children)
    elif type(node) is tuple or _is_named_tuple(node):
        new_node = tuple.__new__(type(node), [child for _, child in mapped_children])
    elif treedef is not None:
        new_node = _rebuild_pytree(node, treedef, [child for _, child in mapped_children])
    else:
        new_node = memo[id(node)] = copy.copy(node)
        for key, child in mapped_children:
            object.__setattr__(new_node, key, child)  # the dataclass may be frozen
    return memo.setdefault(id(node), new_node)


def make_empty_dict_like(node: Any) -> Any:
    """Return an empty dict with the type and copied attributes of `node`, such as torch's `_metadata`."""
    if type(node) is dict:
        return {}
    if type(node) is defaultdict:
        return defaultdict(node.default_factory)
    new_node: OrderedDict[Hashable, object] = OrderedDict()
    for name, value in vars(node).items():
        if _is_scalar_table(value):
            vars(new_node)[name] = type(value)(zip(value, map(dict.copy, value.values()), strict=True))
        else:
            vars(new_node)[name] = map_leaves(lambda _, leaf: copy.deepcopy(leaf), value)
    return new_node


def _is_scalar_table(node: Any) -> bool:
    """Return whether `node` is a dict of dicts of scalars, which needs no recursion to be copied."""
    return (
        (type(node) is dict or (type(node) is OrderedDict and not vars(node)))
        and {dict}.issuperset(map(type, node.values()))
        and SCALAR_TYPES.issuperset(map(type, chain.from_iterable(map(dict.values, node.values()))))
    )


def is_flat_dict(node: Any) -> bool:
    """Return whether `node` is a dict whose values are all arrays."""
    return type(node) in DICT_TYPES and all(
        value_type.__name__ in ARRAY_TYPE_NAMES for value_type in set(map(type, node.values()))
    )


def _has_custom_copy(node_type: type) -> bool:
    """Return whether a dataclass customizes copying or pickling, or is also a dict or list."""
    names = ("__deepcopy__", "__getstate__", "__reduce__", "__reduce_ex__")
    methods = [getattr(node_type, name, None) for name in names]
    return issubclass(node_type, dict | list) or any(
        isinstance(method, FunctionType) and method.__module__ != "dataclasses" for method in methods
    )


def _is_named_tuple(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields") and not getattr(node, "__dict__", None)


def _is_pytree(node: object) -> bool:
    """Return whether JAX can flatten `node` and rebuild it with exactly the children that it is given.

    A node that converts its children would read a snapshot's buffers before the values are copied into them,
    so it counts as a leaf.
    """
    if type(node) not in _is_pytree_by_type:
        jax = sys.modules.get("jax")
        if jax is None or node is None or jax.tree_util.all_leaves([node]):
            return False
        children, treedef = _split_pytree(node)
        markers = [object() for _ in children]
        try:
            rebuilt_children = _split_pytree(treedef.unflatten(markers))[0]
            _is_pytree_by_type[type(node)] = [id(child) for _, child in rebuilt_children] == list(
                map(id, markers)
            )
        except Exception:
            _is_pytree_by_type[type(node)] = False
    return _is_pytree_by_type[type(node)]


def _rebuild_pytree(node: object, treedef: Any, children: list[object]) -> object:
    """Unflatten `treedef` with `children`, and deep-copy the mutable static data shared with `node`."""
    new_node = treedef.unflatten(children)
    original_attributes = getattr(node, "__dict__", {})
    for key, value in list(getattr(new_node, "__dict__", {}).items()):
        # JAX shares a node's static data, and a dict or list among it could change later.
        if (
            value is original_attributes.get(key)
            and not isinstance(value, Hashable)
            and id(value) not in map(id, children)
        ):
            vars(new_node)[key] = copy.deepcopy(value)
    return new_node


def _split_pytree(node: object) -> tuple[Children, Any]:
    """Flatten the JAX pytree `node` by one level, and return its (key, child) pairs and its treedef."""
    flatten = sys.modules["jax"].tree_util.tree_flatten_with_path
    pairs, treedef = flatten(node, is_leaf=lambda child: child is not node)
    return [(_unwrap_key(entry), child) for (entry,), child in pairs], treedef


def _unwrap_key(entry: object) -> object:
    """Return the name or index inside a JAX key path entry."""
    for attribute in ("key", "name", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return str(entry)
