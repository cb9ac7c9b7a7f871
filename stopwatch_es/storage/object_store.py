"""Object stores, through fsspec. A file is written to the local disk, and then uploaded in one call."""

import _thread
import errno
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import starmap
from pathlib import Path, PurePosixPath
from typing import Any, override

from .._errors import require_extra
from . import atomic
from .base import FileIdentity, Storage

# The schemes whose upload is atomic, and the package that implements each. fsspec's sftp, ftp, smb and hdfs
# truncate the destination first. adlfs does not convert a negative offset, and does not wait for a copy.
PACKAGE_BY_SCHEME = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "memory": "fsspec"}


@dataclass(frozen=True)
class ObjectPath:
    """The URL of an object or a prefix, with the subset of `Path`'s methods that the savers use."""

    url: str

    def __fspath__(self) -> str:
        return self.url

    @override
    def __str__(self) -> str:
        return self.url

    @override
    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Pickle the URL as a `str`, so that no pickle names this class."""
        return str, (self.url,)

    def __truediv__(self, name: str) -> ObjectPath:
        return ObjectPath(f"{self.url}/{name}")

    @property
    def scheme(self) -> str:
        """The part of the URL before "://"."""
        return self.url.partition(":")[0]

    @property
    def name(self) -> str:
        """The part of the URL after the last slash."""
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The last extension of `name`, with its dot."""
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> ObjectPath:
        """The part of the URL before the last slash."""
        return ObjectPath(self.url.rpartition("/")[0])

    def with_name(self, name: str) -> ObjectPath:
        """Return the URL of the object `name` under the same prefix."""
        return self.parent / name

    def _fetch_type(self) -> str | None:
        """Return "file", "directory", or None if nothing exists at the URL.

        fsspec's `exists`, `isfile` and `isdir` are not used, since they return False on a network error.
        """
        with suppress(FileNotFoundError), _open_filesystem(self) as filesystem:
            return str(filesystem.info(self.url)["type"])
        return None

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Return whether the URL is an object or the prefix of one. `follow_symlinks` has no effect."""
        return self._fetch_type() is not None

    def is_file(self) -> bool:
        """Return whether the URL is an object."""
        return self._fetch_type() == "file"

    def is_dir(self) -> bool:
        """Return whether the URL is a bucket or the prefix of an object."""
        is_bucket = self.scheme != "memory" and self.url.count("/") == 2
        return is_bucket or self._fetch_type() == "directory"

    def read_bytes(self) -> bytes:
        """Download the object into memory."""
        with _open_filesystem(self) as filesystem:
            return bytes(filesystem.cat_file(self.url))

    def unlink(self) -> None:
        """Delete the object."""
        with _open_filesystem(self) as filesystem:
            filesystem.rm_file(self.url)

    def glob(self, pattern: str) -> list[ObjectPath]:
        """Return the objects directly under this prefix whose names match `pattern`.

        fsspec's `glob` is not used, since it would also expand brackets in the prefix.
        """
        with suppress(FileNotFoundError), _open_filesystem(self) as filesystem:
            names = [key.rpartition("/")[2] for key in filesystem.ls(self.url, detail=False)]
            return [self / name for name in names if fnmatchcase(name, pattern)]
        return []


@contextmanager
def _open_filesystem(path: ObjectPath) -> Iterator[Any]:
    """Yield fsspec's client for `path`, and re-raise its errors as an `OSError` that names the URL.

    fsspec caches the client per process. It is never stored here, so savers can be forked and pickled.
    """
    with require_extra("remote"):
        import fsspec

    try:
        filesystem_class = fsspec.get_filesystem_class(path.scheme)
    except ImportError as error:
        package = PACKAGE_BY_SCHEME[path.scheme]
        raise ModuleNotFoundError(
            f"{path.scheme}:// URLs need the package {package}; install it", name=package
        ) from error
    try:
        yield filesystem_class(use_listings_cache=False)  # a cached listing would miss new objects
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", path.url) from error
    except Exception as error:  # botocore's connection errors are not OSErrors
        code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        message = re.sub(r"(?<=://)[^/\s]*@", "", str(error))  # an endpoint's URL may contain a password
        cause = error if message == str(error) else None
        raise OSError(code, f"{type(error).__name__}: {message}", path.url) from cause


class ObjectStorage(Storage[ObjectPath]):
    """Stores files as objects. It never calls `open(url, "wb")`, which commits partial data on an error."""

    @override
    def check_writable(self, path: ObjectPath) -> None:
        with self.make_temporary_path(path) as temporary_path, atomic.reraise_with_path(path):
            temporary_path.touch()
            probe = path.with_name(temporary_path.parent.name)
            try:
                self.replace_file(temporary_path, probe)
            except FileNotFoundError as error:
                raise FileNotFoundError(errno.ENOENT, "No such bucket; create it first") from error
        with suppress(PermissionError):  # FileSaver works without the permission to delete
            probe.unlink()

    @override
    def check_replaceable(self, directory: ObjectPath) -> None:
        """Do nothing, since every supported store replaces an object atomically."""

    @override
    @contextmanager
    def make_temporary_path(self, path: ObjectPath) -> Iterator[Path]:
        parent = Path(tempfile.gettempdir())
        try:
            with atomic.make_temporary_directory(parent, mode=0o700) as directory:
                yield directory / path.name
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            message = f"No space in {parent} for a local copy; set TMPDIR to a larger directory"
            raise OSError(error.errno, message, path.url) from error

    @override
    def replace_file(self, temporary_path: Path, path: ObjectPath) -> None:
        """Upload `temporary_path`, and wait for the upload even after Ctrl-C.

        fsspec does not cancel an interrupted upload, which could then overwrite a later one.
        """
        upload: Future[None] = Future()

        def upload_file() -> None:
            """Upload the file, and store the outcome in `upload`."""
            try:
                with _open_filesystem(path) as filesystem:
                    filesystem.put_file(str(temporary_path), path.url)
                upload.set_result(None)
            except BaseException as error:
                upload.set_exception(error)

        thread_ids: list[int] = []
        try:
            # One call starts the thread and records it. `Thread.start` can deadlock in a signal handler.
            thread_ids.extend(starmap(_thread.start_new_thread, [(upload_file, ())]))
            upload.result()
        finally:
            if thread_ids:
                upload.exception()

    @override
    @contextmanager
    def fetch_file(self, path: ObjectPath) -> Iterator[Path]:
        with self.make_temporary_path(path) as local_path:
            with _open_filesystem(path) as filesystem:
                filesystem.get_file(path.url, str(local_path))
            yield local_path

    @override
    def read_head(self, path: ObjectPath, byte_count: int) -> bytes:
        return self._read_range(path, 0, byte_count)

    @override
    def read_tail(self, path: ObjectPath, byte_count: int) -> bytes:
        return self._read_range(path, -byte_count, None)

    def _read_range(self, path: ObjectPath, start: int, end: int | None) -> bytes:
        """Download the bytes `[start:end]` of the object `path`."""
        with _open_filesystem(path) as filesystem:
            try:
                return bytes(filesystem.cat_file(path.url, start=start, end=end))
            except OSError as error:  # S3 rejects any range of an empty object
                if error.errno == errno.EINVAL and filesystem.size(path.url) == 0:
                    return b""
                raise

    @override
    def get_identity(self, path: ObjectPath) -> FileIdentity:
        with _open_filesystem(path) as filesystem:
            info = filesystem.info(path.url)
            return [info.get("ETag") or info.get("etag") or filesystem.ukey(path.url), info["size"]]

    @override
    def copy_file(self, source: ObjectPath, destination: ObjectPath) -> None:
        with _open_filesystem(source) as filesystem:
            filesystem.cp_file(source.url, destination.url)

    @override
    def back_up_file(self, source: ObjectPath, destination: ObjectPath) -> None:
        self.copy_file(source, destination)

    @override
    def lock_directory(self, directory: ObjectPath) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def remove_stale_temporary_files(self, directory: ObjectPath) -> None:
        atomic.remove_stale_temporary_files(Path(tempfile.gettempdir()))
