"""A checkpoint file's metadata and checksums, as specified in docs/file-format.md.

A built-in format is a zip archive with the metadata in its comment. An external format has a sidecar file.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from .._errors import CheckpointError, NoCheckpointError
from .._rule import Mode
from ..weights.tree import Weights
from . import atomic, zip_archive
from .format import Format
from .location import Location, get_storage, resolve_location
from .location import StrPath as StrPath
from .object_store import ObjectPath
from .record import Record

WriteFunction = Callable[[Weights, Path], object]
ReadFunction = Callable[[Path], Weights]

FORMAT_VERSION = 1
EXTERNAL_FORMAT = "other"
READ_HINT_BY_FORMAT = {
    ".npz": "read it with FileSaver(path).load()",
    ".pt": "read it with stopwatch_es.adapters.torch",
    EXTERNAL_FORMAT: "pass FileSaver the write= and read= functions of that format",
}


class FileMetadata(NamedTuple):
    """The format, run, evaluation and checksum of one checkpoint file."""

    format: str  # a format's suffix, or EXTERNAL_FORMAT
    run: str
    serial: int  # orders the files of one run
    mode: Mode
    value: float
    step: int
    crc: int = 0

    def to_dict(self) -> dict[str, object]:
        """Return the fields as the JSON object that a file stores. Reordering its keys changes the CRC."""
        return {
            "stopwatch_es": FORMAT_VERSION,
            "format": self.format,
            "run": self.run,
            "serial": self.serial,
            "mode": self.mode,
            "value": self.value,
            "step": self.step,
            "crc": self.crc,
        }

    def to_record(self) -> Record:
        """Return the record of the evaluation that the file's weights belong to."""
        return Record(self.value, self.step, self.mode, True)


def make_conflict_error(path: Location) -> CheckpointError:
    """Return the error for a file that another writer has replaced."""
    return CheckpointError(f"{path} was changed by another writer; give each run its own path")


def _make_corruption_error(path: Location) -> CheckpointError:
    return CheckpointError(f"{path} is corrupt: its contents do not match their checksums")


def get_sidecar_path[PathType: Location](path: PathType) -> PathType:
    """Return `<path>.stopwatch.json`, which holds the metadata of a file from a custom `write` function."""
    return cast(PathType, path.with_name(f"{path.name}.stopwatch.json"))


def write_checkpoint(
    path: Path, weights: object, writer: Format | WriteFunction, metadata: FileMetadata
) -> FileMetadata:
    """Write `weights` to the temporary file `path` and sync it. Return `metadata` with the file's CRC."""
    if isinstance(writer, Format):
        with atomic.open_sequential_writer(path) as append:
            metadata = metadata._replace(
                crc=zip_archive.write_archive(partial(writer.dump, weights), append, metadata.to_dict())
            )
    else:
        writer(weights, path)
        if (created_names := os.listdir(path.parent)) != [path.name] or not path.is_file():
            raise ValueError(
                f"write(weights, path) must create exactly one file, at path; got {created_names}"
            )
        metadata = _add_checksum(path, metadata, should_start_writeback=True)
    atomic.sync_to_disk(path)
    return metadata


def commit(temporary_path: Path, path: Location, metadata: FileMetadata) -> None:
    """Atomically replace `path` with the finished checkpoint at `temporary_path`.

    For a file from a custom `write` function, `metadata` is first written to a JSON sidecar file. That lists
    the metadata of both the new and the old file, so one entry matches at all times.
    """
    storage = get_storage(path)
    if metadata.format != EXTERNAL_FORMAT:
        storage.replace_file(temporary_path, path)
        return
    temporary_identity = get_storage(temporary_path).get_identity(temporary_path)
    entries = [{**metadata.to_dict(), "file": temporary_identity}]
    with suppress(FileNotFoundError, CheckpointError):
        entries.append({**read_metadata(path).to_dict(), "file": storage.get_identity(path)})
    _write_sidecar(temporary_path, path, entries)
    storage.replace_file(temporary_path, path)
    if isinstance(path, ObjectPath):  # without its new ETag, each `read_metadata` would download the object
        _write_sidecar(temporary_path, path, [{**metadata.to_dict(), "file": storage.get_identity(path)}])


def _write_sidecar(temporary_path: Path, path: Location, entries: list[dict[str, object]]) -> None:
    """Write `entries` beside `temporary_path`, and atomically replace the sidecar file of `path` with it."""
    temporary_sidecar = get_sidecar_path(temporary_path)
    temporary_sidecar.write_text(json.dumps(entries), encoding="utf-8")
    with suppress(OSError):  # some libraries make their files private, and some mounts have no modes
        shutil.copymode(temporary_sidecar, temporary_path)
    atomic.sync_to_disk(temporary_sidecar)
    get_storage(path).replace_file(temporary_sidecar, get_sidecar_path(path))


def read_metadata(path: Location) -> FileMetadata:
    """Read the metadata from the zip comment or the sidecar file, without verifying the whole file.

    Raises:
        CheckpointError: If the metadata is missing, corrupt or from a newer release.
    """
    storage = get_storage(path)
    _, marker, rest = (tail := storage.read_tail(path, 8192)).rpartition(b'{"stopwatch_es":')
    try:
        if marker and rest.endswith(b"}"):
            metadata = parse_metadata(json.loads(marker + rest), path)
            if tail.endswith(zip_archive.encode_trailer(metadata.to_dict())):
                return metadata
        entries = json.loads(get_sidecar_path(path).read_bytes())
        metadata_entries = [parse_metadata(entry, path) for entry in entries]
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise _make_missing_metadata_error(path, tail) from None
    except ValueError, TypeError, KeyError, RecursionError:
        raise CheckpointError(f"the metadata of {path} is truncated or corrupt") from None
    identity = storage.get_identity(path)
    for metadata, entry in zip(metadata_entries, entries, strict=True):
        if entry.get("file") == identity:
            return metadata
    with storage.fetch_file(path) as local_path:
        for metadata in metadata_entries:  # the file was copied or changed
            if metadata.format == EXTERNAL_FORMAT and metadata == _add_checksum(local_path, metadata):
                return metadata
    raise _make_corruption_error(path)


def _make_missing_metadata_error(path: Location, tail: bytes) -> CheckpointError:
    """Return the error for a file that ends in `tail`, and has neither valid metadata nor a sidecar file.

    Only an empty file or an incomplete zip archive is reported as corrupt. Any other file may be valid.
    """
    signature = zip_archive.LOCAL_HEADER_SIGNATURE
    is_archive = signature.startswith(get_storage(path).read_head(path, len(signature)))
    if is_archive and not zip_archive.ends_without_metadata(tail):
        return CheckpointError(f"{path} is truncated or corrupt")
    return CheckpointError(
        f"{path} has no stopwatch_es metadata: FileSaver or TopKSaver did not write it, or its sidecar file "
        f"{get_sidecar_path(path).name} is missing. Load it with its format's own function, "
        "such as torch.load, numpy.load or model.load_weights"
    )


def parse_metadata(fields: dict[str, Any], path: Location) -> FileMetadata:
    """Convert a stored JSON object to `FileMetadata`. Raise `CheckpointError` if its version is newer."""
    if (version := fields["stopwatch_es"]) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, newer than {FORMAT_VERSION}; upgrade stopwatch_es"
        )
    return FileMetadata(
        *(fields[name] for name in ("format", "run", "serial", "mode", "value", "step", "crc"))
    )


def _add_checksum(path: Path, metadata: FileMetadata, should_start_writeback: bool = False) -> FileMetadata:
    """Return `metadata` with `crc` set to the CRC-32 of the file at `path` and of the other fields.

    With `should_start_writeback`, the OS is also asked to flush each chunk to disk as it is read.
    """
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            if should_start_writeback:  # so that the disk works while we check
                atomic.start_writeback(file.fileno(), file.tell() - len(chunk), len(chunk))
            crc = zlib.crc32(chunk, crc)
    return metadata._replace(crc=zlib.crc32(json.dumps(metadata._replace(crc=0).to_dict()).encode(), crc))


def verify_checkpoint(path: Location, metadata: FileMetadata, format: str) -> None:
    """Raise `CheckpointError` unless the file has `metadata`, is in `format` and matches its checksums."""
    with _fetch_verified_file(path, metadata, format):
        pass


@contextmanager
def _fetch_verified_file(path: Location, metadata: FileMetadata, format: str) -> Iterator[Path]:
    """Yield a local path for `path`. Raise if its `metadata`, its `format` or its checksum is wrong."""
    if read_metadata(path) != metadata:
        raise make_conflict_error(path)
    if metadata.format != format:
        format_name = "an external" if metadata.format == EXTERNAL_FORMAT else metadata.format
        raise CheckpointError(
            f"{path} is in {format_name} format; {READ_HINT_BY_FORMAT.get(metadata.format)}"
        )
    with get_storage(path).fetch_file(path) as local_path:
        if format == EXTERNAL_FORMAT:
            is_intact = metadata == _add_checksum(local_path, metadata)
        else:
            with local_path.open("rb") as file:
                is_intact = zip_archive.is_intact(file)
        if not is_intact:
            is_replaced = read_metadata(path) != metadata
            raise make_conflict_error(path) if is_replaced else _make_corruption_error(path)
        yield local_path


def read_weights(path: Location, metadata: FileMetadata, reader: Format | ReadFunction) -> Weights:
    """Verify that the file is intact and still has `metadata`, and return its weights."""
    format = reader.suffix if isinstance(reader, Format) else EXTERNAL_FORMAT
    with _fetch_verified_file(path, metadata, format) as local_path:
        if isinstance(reader, Format):
            with local_path.open("rb") as file:
                weights = reader.parse(file)
        else:
            weights = reader(local_path)
    if read_metadata(path) != metadata:
        raise make_conflict_error(path)
    return weights


def _locate_checkpoint(path: StrPath) -> tuple[Location, FileMetadata]:
    """Return the real path and the metadata of the file at `path`, or raise `NoCheckpointError` if absent."""
    file = resolve_location(path)
    if not file.exists():
        raise NoCheckpointError(f"there is no file at {file}")
    return file, read_metadata(file)


def read_checkpoint(path: StrPath, reader: Format | ReadFunction) -> tuple[Weights, Record]:
    """Verify and read a checkpoint file of any run. Unlike a saver, this needs no write permission.

    Args:
        path: The file's path or URL.
        reader: The file's built-in format, or the `read(path)` function of its external format.

    Returns:
        The weights and their record.

    Raises:
        NoCheckpointError: If `path` does not exist.
        CheckpointError: If the file is corrupt, from a newer release or in another format.
    """
    file, metadata = _locate_checkpoint(path)
    return read_weights(file, metadata, reader), metadata.to_record()


def describe(path: StrPath) -> Record:
    """Verify every byte of a checkpoint file and return its record, without importing a framework.

    Args:
        path: The path or URL of a file that this package wrote.

    Returns:
        The value, step and mode of the evaluation that the file's weights belong to.

    Raises:
        NoCheckpointError: If `path` does not exist.
        CheckpointError: If the file is corrupt, from a newer release or not written by this package.

    Examples:
        >>> from stopwatch_es import FileSaver, Monitor
        >>> stop = Monitor(saver=FileSaver("described.npz")).should_stop(0.5, {"bias": 0.25}, step=7)
        >>> describe("described.npz")
        Record(value=0.5, step=7, mode='min', is_best=True)
    """
    file, metadata = _locate_checkpoint(path)
    verify_checkpoint(file, metadata, metadata.format)
    return metadata.to_record()
