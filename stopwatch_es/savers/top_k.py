"""The saver that stores the k best weights, one file each."""

from typing import override

from .._checks import check_integer
from .._errors import NoCheckpointError
from .._rule import compute_improvement
from ..storage.checkpoint_file import FileMetadata, StrPath
from ..storage.location import Location
from ..storage.record import Record
from ..weights.template import try_match_template
from ..weights.tree import Weights
from .disk import DiskSaver, find_metadata
from .file import resolve_destination


class TopKSaver(DiskSaver):
    """Stores the `k` best weights in `directory`, one file each. Other runs' files are not modified.

    Args:
        directory: The directory of the files or a URL such as "s3://bucket/run". A directory is created at
            the first save.
        k: The number of files to keep.

    Raises:
        OSError: If `directory` is not writable.
        ValueError: If `k` is less than 1, or `directory` is an unsupported URL or contains a placeholder.

    Examples:
        >>> from stopwatch_es import Monitor
        >>> saver = TopKSaver("checkpoints", k=2)
        >>> monitor = Monitor(saver=saver)
        >>> for loss in [0.9, 0.25, 0.75]:
        ...     stop = monitor.should_stop(loss, {"bias": loss})
        >>> [path.name.split("-")[-1] for path in saver.paths]
        ['step1.npz', 'step2.npz']
        >>> saver.average()
        {'bias': 0.5}
    """

    def __init__(self, directory: StrPath, k: int) -> None:
        super().__init__(resolve_destination(directory), check_integer("k", k, 1))
        self._storage.check_writable(self._directory / "any")

    @property
    def paths(self) -> list[Location]:
        """The paths of this run's files, best first. Reading this waits for pending writes."""
        self._writer.wait()
        return [self._get_file_path(metadata) for metadata in self._files[: self._k]]

    def average(self) -> Weights:
        """Average the stored weights, reading one file at a time.

        Returns:
            The element-wise mean. Leaves that are not floating point come from the best weights.

        Raises:
            NoCheckpointError: If no weights have been saved.
            CheckpointError: If a file is corrupt, or another writer has replaced it.
            ValueError: If a leaf has different shapes in the files.
        """
        from ..weights.mean import compute_mean  # it imports numpy

        self.flush()
        self._writer.release_snapshots(keep=None)
        if not self._files:
            raise NoCheckpointError("no weights have been saved")
        return try_match_template(compute_mean(map(self._read_weights, self._files[: self._k])), self.like)

    @override
    def wants(self, record: Record) -> bool:
        best_records = self._get_best_records()
        competitors = [stored for stored in best_records if stored.step == record.step] or best_records[
            self._k - 1 :
        ]
        return all(
            compute_improvement(record.mode, record.value, competitor.value) > 0 for competitor in competitors
        )

    @override
    def _get_file_path(self, metadata: FileMetadata) -> Location:
        return self._directory / f"{metadata.run}-{metadata.serial:04d}-step{metadata.step}{metadata.format}"

    @override
    def _find_run_files(self, run: str) -> list[FileMetadata]:
        metadata_by_path = {
            path: find_metadata(path) for path in self._directory.glob(f"{run}-*-step*{self._format_name}")
        }
        return [
            metadata
            for path, metadata in metadata_by_path.items()
            if metadata and path == self._get_file_path(metadata)
        ]
