"""The interface of the operations that differ between a local file system and an object store."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path

type FileIdentity = list[int | str]


class Storage[PathType](ABC):
    """Atomically writes, and reads, the files at one type of path. It has no state."""

    @abstractmethod
    def check_writable(self, path: PathType) -> None:
        """Raise `OSError` unless a file can be created at `path`."""

    @abstractmethod
    def check_replaceable(self, directory: PathType) -> None:
        """Raise `OSError` if `replace_file` is not supported in `directory`."""

    @abstractmethod
    def make_temporary_path(self, path: PathType) -> AbstractContextManager[Path]:
        """Yield a local path with the name of `path`, in an empty directory that is removed on exit."""

    @abstractmethod
    def replace_file(self, temporary_path: Path, path: PathType) -> None:
        """Atomically replace `path` with a synced file in a directory from `make_temporary_path`."""

    @abstractmethod
    def fetch_file(self, path: PathType) -> AbstractContextManager[Path]:
        """Yield a local path with the name and the contents of `path`, for reading."""

    @abstractmethod
    def read_head(self, path: PathType, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes of `path`, or all bytes of a shorter file."""

    @abstractmethod
    def read_tail(self, path: PathType, byte_count: int) -> bytes:
        """Return the last `byte_count` bytes of `path`, or all bytes of a shorter file."""

    @abstractmethod
    def get_identity(self, path: PathType) -> FileIdentity:
        """Return JSON values that change when `path` is replaced, without reading its contents."""

    @abstractmethod
    def copy_file(self, source: PathType, destination: PathType) -> None:
        """Copy `source` to `destination`, not necessarily atomically."""

    @abstractmethod
    def back_up_file(self, source: PathType, destination: PathType) -> None:
        """Atomically create `destination` with the contents of `source`, which may be removed."""

    @abstractmethod
    def lock_directory(self, directory: PathType) -> AbstractContextManager[None]:
        """Exclude other savers from `directory`, if the storage has locks."""

    @abstractmethod
    def remove_stale_temporary_files(self, directory: PathType) -> None:
        """Remove the temporary files that killed processes had created for files in `directory`."""
