"""The `.npz` format, for trees of numpy and JAX arrays.

Each leaf is one `.npy` member. Its path and type are in that member's zip comment, which `np.load` ignores,
so the file has no members except the user's. Classes are never stored: a branch that is not a list, tuple or
OrderedDict is read back as a dict.

numpy is imported on first use, since a Monitor that saves no arrays does not need it.
"""

import json
import zipfile
from collections import OrderedDict
from importlib import import_module
from itertools import groupby
from typing import TYPE_CHECKING, Any, BinaryIO, override

from ..weights import arrays, tree
from ..weights.template import is_code
from ..weights.tree import Weights
from .format import Format
from .zip_archive import get_data_offset

if TYPE_CHECKING:
    from numpy.typing import NDArray

TypedPath = list[tuple[str, Any]]  # one (container name, key) pair per level, from the root
CONTAINER_BY_NAME: dict[str, type] = {cls.__name__: cls for cls in (dict, OrderedDict, list, tuple)}
MAX_DEPTH = 100
MAX_COMMENT_BYTES = 60_000  # the zip format's limit is 65,535


class NpzFormat(Format):
    """Stores a tree of arrays and scalars in a file that `np.load` can also read."""

    suffix = ".npz"

    @override
    def __reduce__(self) -> tuple[object, ...]:
        """Pickle this format as `Monitor.format`, so that no pickle names this class."""
        from .. import Monitor  # it imports this module

        return getattr, (Monitor, "format")

    @override
    def check(self, weights: object) -> None:
        _encode_members(weights)

    @override
    def dump(self, weights: object, file: BinaryIO) -> None:
        import numpy as np

        with zipfile.ZipFile(file, "w") as archive:
            for name, (comment, leaf, dtype) in _encode_members(weights).items():
                info = zipfile.ZipInfo(name + ".npy")
                info.comment = comment
                array = np.asarray(leaf, dtype)
                with archive.open(info, "w", force_zip64=True) as member:
                    # np.save would copy the bytes on their way into a zip member.
                    header = np.lib.format.header_data_from_array_1_0(array)
                    np.lib.format.write_array_header_1_0(member, header)
                    member.write(array.ravel("F" if header["fortran_order"] else "C").view(np.uint8).data)

    @override
    def parse(self, file: BinaryIO) -> Weights:
        import numpy as np

        leaves = []
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                typed_path, leaf_type = json.loads(info.comment)
                file.seek(get_data_offset(file, info))
                leaves.append(
                    (typed_path, _decode_leaf(leaf_type, np.lib.format.read_array(file, allow_pickle=False)))
                )
        return _rebuild_tree(leaves)


NPZ_FORMAT: Format = NpzFormat()


def _encode_members(weights: object) -> dict[str, tuple[bytes, object, Any]]:
    """Return the zip entry of each leaf of `weights`, as {name: (JSON comment, array, stored dtype)}.

    The comment holds the leaf's path and type. Raise if a key or leaf would not be read back unchanged.
    """
    members: dict[str, tuple[bytes, object, Any]] = {}
    for leaf in tree.iterate_leaves(weights, skip_shared=False):
        name = _make_member_name(leaf.path)
        leaf_type, array, dtype = _encode_leaf(leaf.value, name)
        typed_path = list(zip(map(_get_container_name, leaf.parents), leaf.path, strict=True))
        comment = json.dumps([typed_path, leaf_type]).encode()
        if (
            zipfile.ZipInfo(name).filename != name
            or name.encode(errors="replace").decode() != name
            or len(comment) > MAX_COMMENT_BYTES
            or not members.keys().isdisjoint([name, name + ".npy", name.removesuffix(".npy")])
        ):
            raise ValueError(
                f"cannot store the key {name!r:.200}: it is not a valid, unique .npz member name; rename it"
            )
        members[name] = (comment, array, dtype)
    return members


def _make_member_name(path: tree.TreePath) -> str:
    """Return the name in the `.npz` file of the leaf at `path`, such as "layer/bias" or "arr_0".

    Raise if `path` is longer than `MAX_DEPTH`, or has a key that is neither a str nor an int.
    """
    if len(path) > MAX_DEPTH:
        raise ValueError(f"cannot store weights that are more than {MAX_DEPTH} levels deep in a .npz file")
    for key in path:
        if type(key) not in (str, int):
            raise TypeError(f"cannot store the key {key!r} in a .npz file: keys must be str or int")
    if not path:
        return "arr_0"
    if len(path) == 1 and type(path[0]) is int:
        return f"arr_{path[0]}"
    return "/".join(map(str, path))


def _get_container_name(branch: object) -> str:
    """Return the type name to store for `branch`: "list", "tuple", "OrderedDict", or else "dict"."""
    return type(branch).__name__ if type(branch) in CONTAINER_BY_NAME.values() else "dict"


def _encode_leaf(leaf: Any, name: str) -> tuple[str, object, Any]:
    """Convert one value of the weights to (type label for `_decode_leaf`, array to write, stored dtype).

    Raise an error that names `name` if a `.npz` file cannot hold the value exactly.
    """
    import numpy as np

    if leaf is None or is_code(leaf):
        return "NoneType", np.empty(0), float
    if (children := tree.get_children(leaf)) is not None:
        if children:
            raise ValueError(f"cannot store {name!r} in a .npz file: it contains itself")
        return _get_container_name(leaf), np.empty(0), float
    if type(leaf) in (bool, int, float, complex, str, bytes):
        array = np.asarray(leaf)
        if array.dtype.hasobject or repr(array.item()) != repr(leaf):
            raise ValueError(f"cannot store {name!r} in a .npz file: numpy cannot represent it exactly")
        return "python", array, array.dtype

    if arrays.is_jax(leaf):
        leaf = arrays.unwrap_random_key(leaf)
    elif type(leaf) not in (np.ndarray, np.memmap) and not isinstance(leaf, np.generic):
        hint = "pass FileSaver the write= and read= functions of its library"
        if arrays.is_torch(leaf):
            hint = "use stopwatch_es.adapters.torch"
        raise TypeError(
            f"cannot store {name!r}, a {type(leaf).__name__}, in a .npz file, "
            f"which holds trees of arrays and scalars; {hint}"
        )
    label = "scalar" if isinstance(leaf, np.generic) else "array"
    dtype = leaf.dtype
    if dtype.type.__module__ == "ml_dtypes" and np.can_cast(dtype, np.float32):
        return f"{label} {dtype.name}", leaf, np.float32  # exact; np.load lacks bfloat16
    if dtype.hasobject or dtype.kind not in "biufcmMSU" or dtype.type.__module__ != "numpy":
        raise TypeError(f"cannot store {name!r} in a .npz file: dtype {dtype} is not a built-in scalar dtype")
    return label, leaf, dtype


def _decode_leaf(leaf_type: str, array: NDArray[Any]) -> object:
    """Convert a stored `array` back to the value that `_encode_leaf` labeled as `leaf_type`."""
    if leaf_type == "NoneType":
        return None
    if leaf_type in CONTAINER_BY_NAME:
        return CONTAINER_BY_NAME[leaf_type]()
    if leaf_type == "python":
        return array.item()
    label, _, dtype = leaf_type.partition(" ")
    if dtype:
        array = array.astype(getattr(import_module("ml_dtypes"), dtype))
    return array[()] if label == "scalar" else array


def _rebuild_tree(leaves: list[tuple[TypedPath, object]]) -> object:
    """Rebuild nested dicts, lists and tuples from their (path, value) `leaves`, in depth-first order.

    A path has one (container type name, key) pair for each level of nesting.
    """
    typed_path, leaf = leaves[0]
    if not typed_path:
        return leaf
    children = {}
    for (_, key), group in groupby(leaves, lambda pair: pair[0][0]):
        children[key] = _rebuild_tree([(child_path[1:], child) for child_path, child in group])
    container = CONTAINER_BY_NAME[typed_path[0][0]]
    return container(children if issubclass(container, dict) else children.values())
