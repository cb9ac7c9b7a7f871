"""The storage of files on a local or mounted file system."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import override

from . import atomic
from .base import FileIdentity, Storage


class LocalStorage(Storage[Path]):
    """Writes each file beside its destination, and then renames it."""

    @override
    def check_writable(self, path: Path) -> None:
        atomic.check_writable(path)

    @override
    def check_replaceable(self, directory: Path) -> None:
        atomic.check_rename(directory)

    @override
    def make_temporary_path(self, path: Path) -> AbstractContextManager[Path]:
        return atomic.make_temporary_path(path)

    @override
    def replace_file(self, temporary_path: Path, path: Path) -> None:
        atomic.rename_durably(temporary_path, path)

    @override
    def fetch_file(self, path: Path) -> AbstractContextManager[Path]:
        return nullcontext(path)

    @override
    def read_head(self, path: Path, byte_count: int) -> bytes:
        with path.open("rb") as file:
            return file.read(byte_count)

    @override
    def read_tail(self, path: Path, byte_count: int) -> bytes:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - byte_count))
            return file.read()

    @override
    def get_identity(self, path: Path) -> FileIdentity:
        """Return the inode, size and mtime, which survive a rename."""
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]

    @override
    def copy_file(self, source: Path, destination: Path) -> None:
        shutil.copyfile(source, destination)

    @override
    def back_up_file(self, source: Path, destination: Path) -> None:
        """Hard-link `source` to `destination`, or rename it if that fails."""
        try:
            os.link(source, destination)
        except OSError:
            os.rename(source, destination)

    @override
    def lock_directory(self, directory: Path) -> AbstractContextManager[None]:
        return atomic.lock_directory(directory)

    @override
    def remove_stale_temporary_files(self, directory: Path) -> None:
        atomic.remove_stale_temporary_files(directory)
