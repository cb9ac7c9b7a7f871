"""A file that only the training thread can write, and that the writer thread then commits."""

import os
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import override

from ..storage.location import Location, get_storage
from ..weights.copier import Copier, Snapshot
from ..weights.tree import Weights


class StagedFile:
    """A temporary file that replaces the weights in a write job. It is removed when it is garbage-collected.

    Args:
        destination: The path that the file will be committed to.
        write: A function that creates the file at the path that it receives. It is called immediately.
    """

    def __init__(self, destination: Location, write: Callable[[Path], object]) -> None:
        self.is_committed = False
        with ExitStack() as stack:
            self._path = stack.enter_context(get_storage(destination).make_temporary_path(destination))
            write(self._path)
            self._remove_file = weakref.finalize(self, stack.pop_all().close)

    def link_to(self, path: Path) -> None:
        """Create `path` as a hard link to this file, or as a copy. A failed commit can so be retried."""
        try:
            os.link(self._path, path)
        except OSError:
            shutil.copyfile(self._path, path)

    def mark_committed(self) -> None:
        """Set `is_committed`, and remove the temporary file."""
        self.is_committed = True
        self._remove_file()


class StagedFileCopier(Copier):
    """Passes a `StagedFile` to the writer thread without copying it."""

    @override
    def make_snapshot(self, weights: Weights, spare: Snapshot | None) -> Snapshot:
        # A queued snapshot that has buffers can be superseded without waiting for the write in progress.
        return Snapshot(weights, [weights], None)
