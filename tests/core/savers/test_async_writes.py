"""Background writes, and writes that fail."""

import os
import pickle
import shutil
import time

import pytest

from stopwatch_es import FileSaver, Monitor, TopKSaver, describe
from tests.core.savers.helpers import (
    LARGE_SIZE,
    make_file_monitor,
    read_marker,
)
from tests.support import (
    assert_no_thread_leak,
    get_marker,
    get_status,
    limit_file_size,
    make_weights,
    observe_values,
    stall_fsync,
)


@pytest.mark.parametrize("next_action", ["save", "reset"])
def test_failed_write_in_context_allows_later_save(next_action, caplog):
    monitor = make_file_monitor()
    with limit_file_size(LARGE_SIZE):
        with pytest.raises(KeyboardInterrupt), monitor:
            monitor.should_stop(2, make_weights(2, LARGE_SIZE))
            raise KeyboardInterrupt
        assert "may not be stored" in caplog.text
        with pytest.raises(OSError, match="File too large"):
            monitor.should_stop(1, make_weights(1, LARGE_SIZE))
        assert (monitor.best, get_marker(monitor.load())) == (2, 2)
        if next_action == "reset":
            monitor.reset()
        observe_values(monitor, [0])
        monitor.state_dict()
    assert read_marker() == get_marker(monitor.load()) == 0


def test_full_disk_keeps_best_and_names_file():
    monitor = make_file_monitor()
    observe_values(monitor, [2])
    before = get_status(monitor)
    with limit_file_size(LARGE_SIZE), pytest.raises(OSError, match=r"File too large.*best\.npz"):
        monitor.should_stop(1, make_weights(1, LARGE_SIZE))
    assert (get_status(monitor), os.listdir(), read_marker(), get_marker(monitor.load())) == (
        before,
        ["best.npz"],
        0,
        0,
    )


@pytest.mark.parametrize("saver", [lambda: FileSaver("best.npz"), lambda: TopKSaver(".", 2)])
@pytest.mark.parametrize(
    "next_action", [Monitor.state_dict, lambda m: m.should_stop(9), lambda m: m.__exit__(None, None, None)]
)
def test_failed_async_write_is_raised_and_retried(saver, next_action):
    with Monitor(saver=saver()) as monitor:
        observe_values(monitor, [2])
        monitor.state_dict()
        (earlier,) = os.listdir()
        with limit_file_size(LARGE_SIZE):
            monitor.should_stop(1, make_weights(1, LARGE_SIZE))
            assert (get_marker(monitor.load()), read_marker(earlier)) == (1, 0)
            with pytest.raises(OSError, match=r"File too large.*npz"):
                next_action(monitor)
            assert (monitor.best, get_marker(monitor.load())) == (1, 1)
    assert 1 in map(read_marker, os.listdir())


def test_async_write_supersedes_queued_job_without_blocking():
    written = []

    def write(tree, path):
        written.append(get_marker(tree))
        path.write_bytes(pickle.dumps(tree))

    saver = FileSaver("best.pkl", write=write, read=lambda path: pickle.loads(path.read_bytes()))
    with assert_no_thread_leak(), Monitor(saver=saver) as monitor:
        observe_values(monitor, [10]), saver.flush()  # the first file is read back
        with stall_fsync():
            observe_values(monitor, [9, 8, 7, 6], start=1)
            assert describe("best.pkl").step == 0
    assert written[-1] == get_marker(monitor.load()) == 4 and len(written) <= 3


def test_stop_waits_for_async_write():
    with Monitor(target=1, saver=FileSaver("best.npz")) as monitor, assert_no_thread_leak():
        assert monitor.should_stop(1, make_weights(5, 10 * LARGE_SIZE))
        assert read_marker() == 5


def test_load_in_context_needs_no_file():
    with make_file_monitor() as monitor:
        observe_values(monitor, [2, 1, 3])
        monitor.state_dict()
        shutil.move("best.npz", "away.npz")
        assert get_marker(monitor.load()) == 1
        shutil.move("away.npz", "best.npz")


def test_writer_thread_inherits_priority():
    priorities = []

    def write(tree, path):
        priorities.append(os.nice(0)), path.touch()

    with Monitor(saver=FileSaver("best.json", write=write, read=str)) as monitor:
        observe_values(monitor, [1])
        while not priorities:
            time.sleep(0.001)
    assert priorities == [os.nice(0)]
