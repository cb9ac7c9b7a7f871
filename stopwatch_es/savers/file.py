"""The saver that stores the best weights in one file, and the validation of its path."""

import errno
import itertools
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, override

from .._errors import warn_user
from .._pickling import PickleState
from ..storage import checkpoint_file
from ..storage.checkpoint_file import FileMetadata, ReadFunction, StrPath, WriteFunction
from ..storage.format import Format
from ..storage.location import Location, get_storage, parse_location, resolve_location
from ..storage.record import Record
from ..weights.template import match_template
from ..weights.tree import Weights
from .disk import MISSING_FILE_HINT, DiskSaver, find_metadata

# The suffixes that imply a format. A file with any other suffix, or none, may be in any format.
EXTERNAL_SUFFIXES = """
    .pkl .pickle .joblib .dill .skops .json .ubj .yaml .yml .csv .txt .npy .mat .msgpack .eqx .cbm .onnx .gguf
    .keras .h5 .hdf5 .tflite .pb .safetensors .gz .bz2 .xz
"""
FORMAT_BY_SUFFIX = {".npz": ".npz", ".pt": ".pt", ".pth": ".pt", ".tar": ".pt"}  # torch's tutorials use .tar
FORMAT_BY_SUFFIX |= dict.fromkeys(EXTERNAL_SUFFIXES.split(), checkpoint_file.EXTERNAL_FORMAT)


def resolve_destination(path: StrPath) -> Location:
    """Return `path` as a URL or an absolute path without symlinks. Raise `ValueError` on a `{field}`."""
    location = resolve_location(path)
    if isinstance(location, Path):  # an existing directory may have braces in its name
        missing_paths = itertools.takewhile(lambda part: not part.exists(), [location, *location.parents])
        names = [part.name for part in missing_paths]
    else:
        names = location.url.split("/")
    for name in names:
        if field := re.search(r"{[\w/]+(:[^{}]*)?}", name):
            raise ValueError(
                f"path={str(path)!r} contains the placeholder {field[0]}, which is not substituted; "
                "pass a fixed name"
            )
    return location


def check_suffix(path: StrPath, formats: list[str], suggested_suffixes: str) -> None:
    """Raise `ValueError` if the suffix of `path` implies a format that is not in `formats`.

    An existing file in one of `formats` passes under any name, so that an old run can still resume.
    """
    if FORMAT_BY_SUFFIX.get(Path(path).suffix.lower(), formats[0]) in formats:
        return
    if (metadata := find_metadata(resolve_destination(path))) is None or metadata.format not in formats:
        raise ValueError(
            f"path={str(path)!r} has the suffix of a format that this saver does not write; "
            f"use {suggested_suffixes}, "
            "or pass FileSaver the write= and read= functions of that format"
        )


class FileSaver(DiskSaver):
    """Stores the best weights in one atomically replaced file: `.npz`, or `.pt` under the torch adapter.

    Args:
        path: The file, or a URL such as "s3://bucket/best.npz". Missing directories are created at the
            first save.
        if_exists: How to handle an existing file. With "backup", the first save moves it to a numbered
            name, and warns. With "overwrite", the first save replaces it. "error" raises immediately.
        write: A function `write(weights, path)` that writes an external format. Requires `read`.
        read: A function `read(path)` that returns the weights that `write` wrote.

    Raises:
        OSError: If `path` is not writable or not a regular file, or exists and `if_exists` is "error".
        ValueError: If `if_exists` is invalid, or `path` is an unsupported URL, contains a placeholder such
            as `{epoch}`, or has the suffix of an external format and `write` is None.
        TypeError: If only one of `write` and `read` is given, or either is not callable.

    Examples:
        >>> from stopwatch_es import Monitor
        >>> with Monitor(saver=FileSaver("best.npz")) as monitor:
        ...     stop = monitor.should_stop(0.5, {"bias": 0.25})
        >>> FileSaver("best.npz").load()
        {'bias': 0.25}
    """

    def __init__(
        self,
        path: StrPath,
        if_exists: Literal["backup", "overwrite", "error"] = "backup",
        *,
        write: WriteFunction | None = None,
        read: ReadFunction | None = None,
    ) -> None:
        if if_exists not in ("backup", "overwrite", "error"):
            raise ValueError(f"if_exists must be 'backup', 'overwrite' or 'error', got {if_exists!r}")
        if (write, read) != (None, None) and not (callable(write) and callable(read)):
            raise TypeError(f"write and read must both be callable or both be None, got {write=}, {read=}")
        self._if_exists = if_exists
        self._external_write = write
        self._external_read = read
        self.path = resolve_destination(path)
        if self.path.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise IsADirectoryError(errno.EISDIR, "Expected a file path, not a directory", str(self.path))
        if self.path.exists() and not self.path.is_file():
            raise OSError(errno.EINVAL, "Expected a regular file", str(self.path))
        # A symlink's own suffix counts.
        self._unresolved_path = (
            Path(path).expanduser().absolute() if isinstance(self.path, Path) else self.path
        )
        if write is None:
            check_suffix(self._unresolved_path, [".npz", ".pt"], ".npz or .pt")
        get_storage(self.path).check_writable(self.path)
        super().__init__(self.path.parent, 1)

    @override
    def attach(self, format: Format) -> None:
        if self._external_write is None:
            check_suffix(self._unresolved_path, [format.suffix], format.suffix)
        super().attach(format)

    @override
    def reset(self) -> None:
        self._writer.wait()
        self._check_if_exists()
        super().reset()

    @override
    def save(self, weights: Weights, record: Record) -> None:
        previous_record = self.held()
        if previous_record is None and self._if_exists == "backup" and self.path.exists():
            backup = self._find_unused_backup_path().name
            warn_user(f"{self.path} is from an earlier run and will be kept as {backup}")
        try:
            super().save(weights, record)
        except Exception:
            if not (self._external_write and self._is_async and self.held() == previous_record):
                raise
            self._save_blocking(
                weights, record
            )  # weights that cannot be copied can still be written directly

    @override
    def load(self, like: Weights = None) -> Weights:
        """Load the best weights. A saver without a monitor reads the file at `path`, from any run.

        Args:
            like: Weights whose structure, array types and devices the result should have.

        Returns:
            The weights, in host memory unless `like` is given.

        Raises:
            NoCheckpointError: If no weights have been saved.
            CheckpointError: If the file is corrupt, or another writer has replaced it.
            ValueError: If the keys or shapes of `like` differ from those of the weights.
        """
        if self.attached or self.held():
            weights = super().load()
        else:
            weights, _ = checkpoint_file.read_checkpoint(self.path, self._external_read or self.format)
        return weights if like is None else match_template(weights, like)

    @override
    def _get_pickle_state(self) -> PickleState:
        options = {"path": self.path, "unresolved_path": self._unresolved_path, "if_exists": self._if_exists}
        return super()._get_pickle_state() | options

    @override
    def _set_pickle_state(self, state: PickleState) -> None:
        super()._set_pickle_state(state)
        self.path = parse_location(state["path"])
        self._unresolved_path = parse_location(state["unresolved_path"])
        self._if_exists = state["if_exists"]

    def _check_if_exists(self) -> None:
        """Raise `FileExistsError` if the file exists and `if_exists` is "error"."""
        if self._if_exists == "error" and self.path.exists():
            raise FileExistsError(errno.EEXIST, "File exists and if_exists is 'error'", str(self.path))

    @override
    def _handle_existing_file(self) -> None:
        if not self.path.is_file():
            return
        if not self._files:
            self._check_if_exists()
            if self._if_exists == "backup":
                self._back_up_file()
        elif metadata := find_metadata(self.path):
            if metadata != self._files[0]:  # not just the run ID: two runs may resume from one state
                raise checkpoint_file.make_conflict_error(self.path)
        elif not self._external_write and _is_complete_zip(self.path):
            raise checkpoint_file.make_conflict_error(self.path)
        elif self._storage.read_head(self.path, 1):  # its owner is unknown
            self._back_up_file()

    def _iterate_backup_paths(self) -> Iterator[Location]:
        """Yield best.1.pt, best.2.pt and so on. `.weights.h5` counts as one suffix, as Keras requires."""
        suffix = ".weights.h5" if self.path.name.endswith(".weights.h5") else self.path.suffix
        stem = self.path.name.removesuffix(suffix)
        return (self.path.with_name(f"{stem}.{number}{suffix}") for number in itertools.count(1))

    def _find_unused_backup_path(self) -> Location:
        """Return the first of best.1.pt, best.2.pt and so on that does not exist, if `path` is best.pt."""
        return next(name for name in self._iterate_backup_paths() if not name.exists(follow_symlinks=False))

    def _back_up_file(self) -> None:
        """Keep the file at `path`, and its sidecar file if any, under an unused name such as best.1.pt."""
        backup = self._find_unused_backup_path()
        if (sidecar := checkpoint_file.get_sidecar_path(self.path)).exists():
            self._storage.copy_file(sidecar, checkpoint_file.get_sidecar_path(backup))
        self._storage.back_up_file(self.path, backup)

    @override
    def _get_file_path(self, metadata: FileMetadata) -> Location:
        return self.path

    @override
    def _find_run_files(self, run: str) -> list[FileMetadata]:
        return [metadata] if (metadata := find_metadata(self.path)) and metadata.run == run else []

    @override
    def _explain_missing_files(self, run: str) -> str:
        for backup in itertools.takewhile(lambda path: path.exists(), self._iterate_backup_paths()):
            if (metadata := find_metadata(backup)) and metadata.run == run:
                return f"a later run moved this run's file to {backup}; resume with that path"
        if not self.path.exists():
            return f"{self.path} is missing. {MISSING_FILE_HINT}"
        checkpoint_file.read_metadata(self.path)  # a damaged, foreign or newer file has its own error
        return f"{self.path} belongs to another run"


def _is_complete_zip(path: Location) -> bool:
    """Return whether `path` is a zip archive whose comment is empty or ends in "}", as complete JSON does.

    `is_zipfile` alone does not detect a truncated comment.
    """
    storage = get_storage(path)
    with storage.fetch_file(path) as local_path:
        return zipfile.is_zipfile(local_path) and storage.read_tail(path, 2).endswith((b"\0\0", b"}"))
