"""Monitors and request filters that the tests of object storage share."""

import os
import shutil
from pathlib import Path

from stopwatch_es import FileSaver, Monitor
from tests.support import get_marker

LOSSES = [0.9, 0.3, 0.6, 0.7, 0.8, 0.9, 0.9]  # with patience=3, index 1 is the best and index 4 stops


class PreemptionError(Exception):
    pass


def make_monitor(url, **options):
    return Monitor(patience=3, saver=FileSaver(url, **options))


def read_marker(url):
    return get_marker(FileSaver(url).load())


def fail_uploads(fault, key="best.npz"):
    """Return an argument for `intercept_requests` that applies `fault` to each upload of `key`."""
    return lambda request: fault if (request.method, request.key) == ("PUT", key) else None


def clear_working_directory():
    """Delete all local files, as a preemption does."""
    for path in map(Path, os.listdir()):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
