"""The two file formats: torch's own, and safetensors."""

import io
import json
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, override

import torch

from stopwatch_es import FileSaver, Format, Record
from stopwatch_es._errors import require_extra
from stopwatch_es._pickling import PickleState
from stopwatch_es.storage.checkpoint_file import StrPath
from stopwatch_es.weights.template import get_leaves_by_path
from stopwatch_es.weights.tree import Weights

from .copier import TorchCopier
from .copy_plan import is_dense

COPIER = TorchCopier()


@contextmanager
def _enable_checksums() -> Iterator[None]:
    """Make `torch.save` write CRCs in this context, even if the user has disabled them."""
    if torch.serialization.get_crc32_options():
        yield
        return
    try:
        torch.serialization.set_crc32_options(True)
        yield
    finally:
        torch.serialization.set_crc32_options(False)


class _DeferredErrorWriter:
    """A file wrapper that stores a write's exception in `error` instead of raising it.

    `torch.save` would hide the exception, or abort the process if it occurred in its destructor.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file: BinaryIO | None = file
        self.error: BaseException | None = None

    def write(self, data: bytes) -> None:
        """Write `data`, or store the first exception in `error` and ignore all later writes."""
        try:
            if self.file is not None:
                self.file.write(data)
        except BaseException as error:
            self.file = None
            self.error = error

    def flush(self) -> None:
        pass


class TorchFormat(Format):
    """The format of `torch.save`, restricted to what `torch.load(weights_only=True)` accepts."""

    suffix = ".pt"
    copier = COPIER

    @override
    def __reduce__(self) -> tuple[object, ...]:
        """Pickle this format as `EarlyStopping.format`, so that no pickle names this class."""
        from . import EarlyStopping  # it imports this module

        return getattr, (EarlyStopping, "format")

    @override
    def check(self, weights: Weights) -> None:
        entries = weights if type(weights) in (dict, OrderedDict) else {"the weights": weights}
        for key, value in entries.items():
            try:
                self._check_round_trip((key, value))
            except (pickle.PickleError, TypeError, AttributeError) as error:
                raise TypeError(
                    f"cannot store {key!r}: torch.load(weights_only=True) would reject it. "
                    "Use tensors and plain Python values there, not numpy's or your own classes"
                ) from error

    def _check_round_trip(self, value: Weights) -> None:
        """Save and load each leaf of an unusual type separately, so that tensors are never copied."""
        if type(value) in (dict, OrderedDict, list, tuple):
            for element in value.items() if isinstance(value, dict) else value:
                self._check_round_trip(element)
        elif type(value) not in (torch.Tensor, torch.nn.Parameter, str, int, float, bool, type(None)):
            torch.save(value, file := io.BytesIO())
            file.seek(0)
            self.parse(file)

    @override
    def dump(self, weights: Weights, file: BinaryIO) -> None:
        if not all(map(_can_write_without_copy, get_leaves_by_path(weights).values())):
            weights = COPIER.copy(weights)
        writer = _DeferredErrorWriter(file)
        try:
            with _enable_checksums():
                torch.save(weights, writer)  # type: ignore[arg-type]
        finally:
            writer.file = None
        if writer.error is not None:
            raise writer.error

    @override
    def parse(self, file: BinaryIO) -> Weights:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)


TORCH_FORMAT = TorchFormat()


def _can_write_without_copy(leaf: object) -> bool:
    """Return whether `leaf` is on the CPU, and is not a view of a larger storage.

    A file must open without the tensor's device, and must not contain the rest of a view's storage.
    """
    if is_dense(leaf):
        return bool(leaf.is_cpu and leaf.untyped_storage().nbytes() <= leaf.nbytes)
    return not isinstance(leaf, torch.Tensor) or leaf.is_cpu


def is_safetensors(path: StrPath) -> bool:
    """Return whether `path` has the suffix `.safetensors`, in any letter case."""
    return Path(path).suffix.lower() == ".safetensors"


class SafetensorsSaver(FileSaver):
    """The `FileSaver` that the torch adapter creates for a `path_to_save` that ends in `.safetensors`.

    Args:
        path: The file that stores the best weights, which must all be dense tensors.

    Raises:
        ModuleNotFoundError: If safetensors is not installed.
    """

    _verify_first_write = False

    def __init__(self, path: StrPath) -> None:
        with require_extra("safetensors"):
            import safetensors  # noqa: F401
        super().__init__(path, write=_write_safetensors, read=read_safetensors)

    @override
    def _get_pickle_state(self) -> PickleState:
        return super()._get_pickle_state() | {"write": None, "read": None}

    @override
    def _set_pickle_state(self, state: PickleState) -> None:
        super()._set_pickle_state(state | {"write": _write_safetensors, "read": read_safetensors})

    @override
    def save(self, weights: Weights, record: Record) -> None:
        for key, value in weights.items():
            if not is_dense(value):
                raise TypeError(
                    f"cannot store {key!r} of type {type(value).__name__}: a .safetensors file holds only "
                    "dense tensors. Use a path that ends in .pt"
                )
        super().save(weights, record)


def _write_safetensors(weights: Weights, path: Path) -> None:
    """Write `weights`, with a tied weight only under its first key, as safetensors' `save_model` does."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    package_metadata = {"keys": list(weights), "metadata": getattr(weights, "_metadata", {})}
    file_metadata = {"format": "pt", "stopwatch_es": json.dumps(package_metadata)}
    first_keys: dict[Hashable, str] = {}
    tensors = {}
    addresses = set()  # safetensors rejects two shapes over one storage
    for key, value in weights.items():
        first_key = first_keys.setdefault(COPIER.get_identity(value), key)
        if first_key != key:
            file_metadata[key] = first_key
        elif _can_write_without_copy(value) and value.is_contiguous() and value.data_ptr() not in addresses:
            addresses.add(value.data_ptr())
            tensors[key] = value.detach().resolve_conj().resolve_neg()
        else:
            tensors[key] = COPIER.copy(value).contiguous()
    try:
        save_file(tensors, str(path), file_metadata)
    except SafetensorError as error:  # its errno is only in the message
        if match := re.search(r"(?:os error|code:) (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise


def read_safetensors(path: Path) -> Weights:
    """Read the state dict that `SafetensorsSaver` wrote, with its key order, ties and `_metadata`."""
    with require_extra("safetensors"):
        from safetensors import safe_open

    with safe_open(str(path), "pt") as file:
        file_metadata = file.metadata()
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
    package_metadata = json.loads(file_metadata["stopwatch_es"])
    state: Any = OrderedDict(
        (key, tensors[key if key in tensors else file_metadata[key]]) for key in package_metadata["keys"]
    )
    state._metadata = package_metadata["metadata"]
    return state
