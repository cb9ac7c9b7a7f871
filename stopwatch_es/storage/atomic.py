"""Atomic file replacement: after a kill or a power failure, a file is either complete or absent."""

import errno
import os
import platform
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

type ByteChunk = bytes | bytearray | memoryview

RENAME_TIMEOUT_SECONDS = 10
CHUNK_BYTES = 8 << 20
STALE_AGE_SECONDS = 7 * 24 * 3600  # no running write is idle for this long


@contextmanager
def reraise_with_path(path: os.PathLike[str]) -> Iterator[None]:
    """Re-raise an `OSError` with `path` as its filename, instead of a temporary path or none."""
    try:
        yield
    except OSError as error:
        if error.errno is None and str(path) in str(error):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def check_writable(path: Path) -> None:
    """Raise `OSError` unless a file can be created in the nearest existing parent of `path`.

    The probe file is removed again.
    """
    with reraise_with_path(path):
        with suppress(FileNotFoundError):
            path.stat()  # raises if the name is too long
        probe = _make_temporary_name(next(filter(Path.exists, path.parents), path.parent))
        probe.touch(exist_ok=False)  # not tempfile, which retries almost indefinitely on Windows
        probe.unlink()


def check_rename(directory: Path) -> None:
    """Raise `OSError` if the file system of `directory` does not implement rename, like some bucket mounts.

    Other errors are ignored, since they may be transient, and the first write reports them.
    """
    parent = next(filter(Path.exists, [directory, *directory.parents]), directory)
    try:
        with make_temporary_directory(parent) as probe_directory:
            (probe_directory / "source").touch(exist_ok=False)
            os.replace(probe_directory / "source", probe_directory / "destination")
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
            message = "This file system cannot rename files; pass the bucket's URL or another directory"
            raise OSError(error.errno, message, str(directory)) from error


@contextmanager
def make_temporary_path(path: Path) -> Iterator[Path]:
    """Yield a path with the name of `path`, in a temporary directory that is removed on exit.

    Missing parents of `path` are created. The temporary directory's name identifies this process.
    """
    with reraise_with_path(path):
        for directory in reversed([parent for parent in path.parents if not parent.is_dir()]):
            directory.mkdir(exist_ok=True)
            sync_to_disk(directory.parent)
        with make_temporary_directory(path.parent) as directory:
            yield directory / path.name


@contextmanager
def make_temporary_directory(parent: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yield a new directory in `parent`, whose name identifies this process, and remove it on exit."""
    directory = _make_temporary_name(parent)
    process_id = os.getpid()
    try:
        directory.mkdir(mode)
        yield directory
    finally:
        if os.getpid() == process_id:  # a forked child may finalize an open context of its parent
            shutil.rmtree(directory, ignore_errors=True)


def _make_temporary_name(directory: Path) -> Path:
    """Return a unique hidden `.tmp` path in `directory` that names this host and process. Create nothing."""
    return directory / f"{_get_host_prefix()}{os.getpid()}-{os.urandom(4).hex()}.tmp"


@contextmanager
def open_sequential_writer(path: Path) -> Iterator[Callable[[ByteChunk], None]]:
    """Create the file `path`, which must not exist, and yield a function that appends bytes to it.

    The write is neither atomic nor synced. Writeback starts after each chunk, so the caller's fsync has
    little to wait for.
    """
    written_bytes = submitted_bytes = 0

    def append(data: ByteChunk) -> None:
        """Write `data` to the file, and ask the OS to start flushing after every `CHUNK_BYTES` bytes."""
        nonlocal written_bytes, submitted_bytes
        for start in range(0, len(data), CHUNK_BYTES):
            written_bytes += file.write(data[start : start + CHUNK_BYTES])
            if written_bytes - submitted_bytes >= CHUNK_BYTES:
                start_writeback(file.fileno(), submitted_bytes, written_bytes - submitted_bytes)
                submitted_bytes = written_bytes

    with path.open("xb") as file:
        yield append


def start_writeback(descriptor: int, start: int, byte_count: int) -> None:
    """Ask Linux to start writing a byte range to disk, and to evict it from the page cache afterward."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, start, byte_count, os.POSIX_FADV_DONTNEED)


def remove_stale_temporary_files(directory: Path) -> None:
    """Remove the temporary files that killed processes left in `directory`.

    They are identified by process ID and age, since the file systems of clusters often have no locks.
    """
    for temporary_path in directory.glob(".stopwatch-*.tmp"):
        process_id = temporary_path.name.removeprefix(_get_host_prefix()).partition("-")[0]
        with suppress(OSError):
            if (
                _is_process_dead(process_id)
                or time.time() - temporary_path.stat().st_mtime > STALE_AGE_SECONDS
            ):
                shutil.rmtree(temporary_path, ignore_errors=True)
                temporary_path.unlink(missing_ok=True)


def _get_host_prefix() -> str:
    """Return a file name prefix that identifies this host, boot and PID namespace."""
    identity = platform.node()
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return f".stopwatch-{zlib.crc32(identity.encode()):08x}-"


def _is_process_dead(process_id: str) -> bool:
    """Return whether no local process has the PID `process_id`. On Windows or for a non-PID, return False."""
    if sys.platform != "win32" and process_id.isdecimal():  # on Windows, os.kill always kills
        try:
            os.kill(int(process_id), 0)
        except ProcessLookupError:
            return True
    return False


def link_or_copy(source: Path, path: Path) -> None:
    """Atomically create `path` as a hard link to `source`, or as a copy if linking fails."""
    with make_temporary_path(path) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:
            shutil.copyfile(source, temporary_path)
        sync_to_disk(temporary_path)
        rename_durably(temporary_path, path)


def rename_durably(temporary_path: Path, path: Path) -> None:
    """Rename an already synced file to `path`, retrying on `PermissionError`, and sync the directory."""
    deadline = time.monotonic() + RENAME_TIMEOUT_SECONDS
    while True:
        try:
            os.replace(temporary_path, path)
            break
        except PermissionError:  # on Windows, while a reader such as a virus scanner has the file open
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
    sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """Flush the file or directory at `path` to disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    if sys.platform == "win32":  # fsync needs write access, and text mode would remove a trailing 0x1A byte
        descriptor = os.open(path, os.O_RDWR | os.O_BINARY)
    else:
        descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync skips the drive cache
            with suppress(OSError):  # not every file system supports it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an advisory lock on `directory`, or proceed without it if it is unsupported or times out."""
    if sys.platform == "win32":
        yield
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        deadline = time.monotonic() + 1  # a saver holds it for one rename; other programs may for longer
        with suppress(OSError):
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.001)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked data loader may share the descriptor
        os.close(descriptor)
