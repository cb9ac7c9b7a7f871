"""Helpers that several test files share."""

import copy
import gc
import os
import resource
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stopwatch_es import Saver

ROOT = Path(__file__).parents[1]


class TwoMethodSaver(Saver):
    """What a user would write. The dict stands for a store that outlives the process."""

    def __init__(self, store=None):
        self.store = {} if store is None else store

    def save(self, weights, record):
        self.store["weights"] = copy.deepcopy(weights)

    def load(self):
        return copy.deepcopy(self.store["weights"])


def make_weights(marker, size=4):
    return {"a": np.full(size, float(marker)), "b": [np.full((2, 2), float(marker))]}


def get_marker(weights):
    """Return the marker that `make_weights` was given. Fail on a mix of two."""
    (marker,) = {*weights["a"].tolist(), *weights["b"][0].ravel().tolist()}
    return marker


def observe_values(monitor, values, start=0):
    """Observe each value with its index as the weights' marker. Return the index of the stop, or None."""
    for index, value in enumerate(values, start):
        if monitor.should_stop(value, make_weights(index)):
            return index
    return None


def get_status(monitor):
    return monitor.best, monitor.best_step, monitor.counter, monitor.is_best, monitor.reason, monitor.history


@contextmanager
def limit_file_size(size):
    """Writes past `size` bytes fail in the kernel, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def stall_fsync():
    """fsync hangs until the block ends or the event that it yields is set."""
    release, fsync = threading.Event(), os.fsync
    os.fsync = lambda descriptor: release.wait(30) and fsync(descriptor)
    try:
        yield release
    finally:
        release.set()
        os.fsync = fsync


@contextmanager
def assert_no_thread_leak():
    """Fails if a thread that was started in the block outlives it."""
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


@contextmanager
def use_temporary_directory():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        try:
            yield
        finally:
            os.chdir(before)


@contextmanager
def disable_garbage_collection():
    """What is in a reference cycle stays, as it does between two full collections."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def run_python(*args, check=True, timeout=600, **env):
    process = subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "PYTHONPATH": str(ROOT), **env},
    )
    assert not check or process.returncode == 0, process.stdout[-4000:] + process.stderr[-6000:]
    return process


def measure_peak_memory(action):
    """Return by how many bytes the process's resident memory peaked above its start. Linux only."""

    def read_status_bytes(name):
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = read_status_bytes("VmRSS")
    action()
    return read_status_bytes("VmHWM") - before
