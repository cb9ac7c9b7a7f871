"""Record which fit has written a best checkpoint, so that only its own run replaces the file."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


class Owner(NamedTuple):
    """The fit that has written a checkpoint, and the global step of the weights in it."""

    fit_id: str
    best_step: int


class OwnershipFile:
    """The sidecar file `.<name>.owner` of the checkpoint at `checkpoint_path`, local or remote.

    A key in the checkpoint is not sufficient. Reading it would unpickle the files of other jobs, and it
    could not reserve a name while the checkpoint is being written.
    """

    SUFFIX = ".owner"

    def __init__(self, checkpoint_path: str) -> None:
        self._filesystem, self._checkpoint_path = url_to_fs(checkpoint_path)
        self._directory, _, self._name = self._checkpoint_path.rpartition("/")
        self._path = f"{self._directory}/.{self._name}{self.SUFFIX}"

    @classmethod
    def find_paths(cls, base_path: str, is_match: Callable[[Owner], bool]) -> list[str]:
        """Return the checkpoint paths, among `base_path` and its `-vN` versions, that `is_match` accepts.

        `is_match` receives the `Owner` that each checkpoint's sidecar file records.
        """
        base = cls(base_path)
        if not base._filesystem.isdir(base._directory):
            return []
        prefix = "." + os.path.splitext(base._name)[0]
        names = [path.rpartition("/")[2] for path in base._filesystem.ls(base._directory, detail=False)]
        paths = [
            base_path.removesuffix(base._name) + name[1:].removesuffix(cls.SUFFIX)
            for name in sorted(names)
            if name.startswith(prefix) and name.endswith(cls.SUFFIX)
        ]
        return [path for path in paths if (owner := cls(path)._read_owner()) and is_match(owner)]

    def reserve(self, owner: Owner) -> bool:
        """Create the sidecar file for `owner`, which reserves the checkpoint's path, and return True.

        Return False if the checkpoint exists, or if another fit has reserved the path and not yet written it.
        """
        if self._filesystem.exists(self._checkpoint_path):
            return False
        if self._read_record().get("is_committed"):  # its checkpoint has been deleted since
            with suppress(FileNotFoundError):
                self._filesystem.rm(self._path)
        if self._filesystem.exists(self._path):
            return False
        is_local = isinstance(self._filesystem, LocalFileSystem)  # some others lack exclusive creation
        try:
            self._write_record(owner, "xb" if is_local else "wb", is_committed=False)
        except FileExistsError:
            return False
        return True

    def commit(self, owner: Owner) -> None:
        """Write `owner` to the sidecar file, and mark the checkpoint as completely written."""
        self._write_record(owner, "wb", is_committed=True)

    def _write_record(self, owner: Owner, mode: str, is_committed: bool) -> None:
        """Write `owner` and `is_committed` as JSON to the sidecar file, opened with the file `mode`."""
        record = {"fit_id": owner.fit_id, "best_step": owner.best_step, "is_committed": is_committed}
        self._filesystem.makedirs(self._directory, exist_ok=True)
        with self._filesystem.open(self._path, mode) as file:
            file.write(json.dumps(record).encode())

    def _read_record(self) -> dict[str, Any]:
        """Return the sidecar file's JSON object, or `{}` if the file is missing or partially written."""
        try:
            return dict(json.loads(self._filesystem.cat_file(self._path)))
        except OSError, TypeError, ValueError:
            return {}

    def _read_owner(self) -> Owner | None:
        """Return the fit ID and best step in the sidecar file, or None if it is missing or incomplete."""
        record = self._read_record()
        return Owner(record["fit_id"], record["best_step"]) if {*Owner._fields} <= record.keys() else None
