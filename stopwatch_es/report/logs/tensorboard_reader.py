"""Reads the scalars in TensorBoard's event files."""

from pathlib import Path

from ..._errors import require_extra
from .rows import Row, Rows

KERAS_SUBDIRECTORIES = ("train", "validation")  # Keras writes one run to both, with the same tags


def read_event_rows(root: Path) -> Rows:
    """Yield a row for each scalar in the event file or directory `root`. Each subdirectory is a run."""
    files = sorted(filter(Path.is_file, root.rglob("*tfevents*"))) if root.is_dir() else [root]
    if not files:
        raise ValueError("the directory contains no TensorBoard event file; pass the path of a log file")
    with require_extra("tensorboard"):
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray

    for file in files:
        prefix = _get_column_prefix(file.parent, root)
        # The loader converts scalar summaries to tensors.
        for event_number, event in enumerate(EventFileLoader(str(file)).Load(), 1):
            for value in event.summary.value:
                if value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    scalar = make_ndarray(value.tensor)
                    if scalar.dtype.kind in "fiu":
                        cells = {prefix + value.tag: float(scalar), "step": event.step}
                        yield Row(f"event {event_number}", cells)


def _get_column_prefix(directory: Path, root: Path) -> str:
    """Return the prefix that turns a TensorBoard tag in `directory` into a column name.

    For `root`/run1/validation, it is "run1 - validation/". For `root` itself, it is usually "".
    """
    prefix = ""
    if directory.name in KERAS_SUBDIRECTORIES:
        prefix = f"{directory.name}/"
        directory = directory.parent
    return f"{directory.relative_to(root)} - {prefix}" if root in directory.parents else prefix
