"""The package's exceptions, and helpers for its warnings and import errors."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# A warning skips the stack frames of these packages, so that it points at the user's line.
LIBRARY_PACKAGES = (
    "stopwatch_es",
    "stopwatch_es.adapters",
    "keras",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "accelerate",
)


class NoCheckpointError(ValueError):
    """The best weights were requested, but none are stored."""


class CheckpointError(OSError, ValueError):
    """A checkpoint file is missing, corrupt, from a newer release, or not the one that this run wrote."""


def warn_user(message: str) -> None:
    """Issue a `UserWarning` at the first stack frame outside this package and the training frameworks."""
    packages = [sys.modules[name] for name in LIBRARY_PACKAGES if name in sys.modules]
    directories = [directory for package in packages for directory in getattr(package, "__path__", ())]
    warnings.warn(message, skip_file_prefixes=tuple(directory + os.sep for directory in directories))


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raise a `ModuleNotFoundError` from the `with` body with a hint to install the pip extra `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This feature needs the extra stopwatch_es[{extra}]: install the missing package, "
            f"or reinstall stopwatch_es with [{extra}] added",
            name=error.name,
        ) from error
