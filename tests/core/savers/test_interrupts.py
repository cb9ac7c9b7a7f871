"""Ctrl-C, signal handlers and forks."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import pytest

from stopwatch_es import FileSaver, MemorySaver, Monitor, TopKSaver, describe
from stopwatch_es.savers.async_writer import AsyncWriter
from stopwatch_es.storage import checkpoint_file, zip_archive
from tests.support import get_marker, make_weights, observe_values, run_python, stall_fsync


def run_with_handler(point, action, handler, modules="stopwatch_es"):
    """Run `action`, and call `handler` at the signal check with index `point` in `modules`.

    Python checks for signals at the start of a function and on return from a C function.
    """
    points = itertools.count()

    def profile(frame, event, _):
        is_in_modules = frame.f_globals["__name__"].startswith(modules) and "<" not in frame.f_code.co_name
        if is_in_modules and event in ("call", "c_return") and next(points) == point:
            handler()

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)


def run_with_interrupt(point, action):
    """Run `action` with Ctrl-C at the signal check with index `point`. Return whether it was reached."""
    try:
        run_with_handler(point, action, partial(signal.default_int_handler, signal.SIGINT, None))
    except KeyboardInterrupt:
        return True
    return False


def make_saver(saver_type, directory):
    if saver_type == "memory":
        return MemorySaver()
    return FileSaver(f"{directory}/best.npz") if saver_type == "file" else TopKSaver(directory, 2)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("write_mode", ["blocking", "writer idle", "writer busy"])
@pytest.mark.parametrize("saver_type", ["memory", "file", "top-k"])
def test_interrupt_anywhere_in_save_leaves_consistent_state(saver_type, write_mode):
    outcomes = set()
    for point in itertools.count():
        monitor = Monitor(saver=make_saver(saver_type, f"{point}"))
        with nullcontext() if write_mode == "blocking" else monitor:
            with stall_fsync() if (write_mode, saver_type) == ("writer busy", "file") else nullcontext():
                observe_values(monitor, [9, 8])
                if write_mode == "writer idle":
                    monitor.state_dict()
                was_interrupted = run_with_interrupt(
                    point, lambda monitor=monitor: monitor.should_stop(7, make_weights(2))
                )
            assert get_marker(monitor.load()) == monitor.best_step == 9 - monitor.best
            state = monitor.state_dict()
            assert state["seen"] == len(monitor.history) == monitor.best_step + 1
            outcomes.add(monitor.best_step)
            observe_values(monitor, [0], start=9)  # the run can continue
        assert get_marker(monitor.load()) == 9
        if not was_interrupted:
            break
    assert outcomes == {1, 2}


@pytest.mark.parametrize("write_mode", ["blocking", "writer idle", "writer busy"])
@pytest.mark.parametrize("saver_type", ["memory", "file", "top-k"])
def test_signal_handler_gets_resumable_state_anywhere_in_save(saver_type, write_mode):
    best_steps = set()
    for point in itertools.count():
        monitor = Monitor(saver=make_saver(saver_type, f"{point}"))
        with nullcontext() if write_mode == "blocking" else monitor, ExitStack() as stack:
            if (write_mode, saver_type) == ("writer busy", "file"):
                stack.enter_context(stall_fsync())
            observe_values(monitor, [9, 8])
            if write_mode == "writer idle":
                monitor.state_dict()
            states = []

            def handler(monitor=monitor, states=states, point=point, stack=stack):
                stack.close()
                states.append(monitor.state_dict())
                if saver_type != "memory":  # the job dies here, so this is all that its next process finds
                    shutil.copytree(f"{point}", f"{point}-left", ignore=shutil.ignore_patterns(".*"))

            def save_and_wait(monitor=monitor, stack=stack):
                monitor.should_stop(7, make_weights(2))
                profile = sys.getprofile()
                sys.setprofile(None)
                stack.close()
                sys.setprofile(profile)
                monitor.state_dict()

            run_with_handler(point, save_and_wait, handler, ("stopwatch_es", "threading"))
        assert get_marker(monitor.load()) == monitor.best_step == 2
        if not states:
            break
        resumed = Monitor(saver=make_saver(saver_type, f"{point}-left"))
        resumed.load_state_dict(states[0])
        assert states[0]["seen"] == states[0]["best_step"] + 1
        assert get_marker(resumed.load()) == resumed.best_step == 9 - resumed.best >= states[0]["best_step"]
        best_steps.add(states[0]["best_step"])
    assert best_steps == {1, 2}


def test_signal_handler_cannot_load_during_save():
    class LoadsDuringCopy:
        def __deepcopy__(self, memo):
            with pytest.raises(RuntimeError, match="set a flag"):
                monitor.load()
            return "copied"

    observe_values(monitor := Monitor(), [3, 2])
    monitor.should_stop(1, [LoadsDuringCopy()])
    assert monitor.load() == ["copied"]


def test_interrupt_propagates_while_disk_stalls():
    monitor = Monitor(saver=FileSaver("best.npz"))
    with stall_fsync() as resume_event:
        fallback = threading.Timer(10, resume_event.set)  # a wait that ignored Ctrl-C would end only then
        fallback.start()
        with pytest.raises(KeyboardInterrupt), monitor:
            observe_values(monitor, [2, 1])
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        fallback.cancel()
        assert not resume_event.is_set() and not os.path.exists("best.npz")
    assert get_marker(monitor.load()) == get_marker(FileSaver("best.npz").load()) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_does_not_wait_for_parent_write():
    def run_child():
        assert (get_marker(monitor.load()), monitor.state_dict()["best"]) == (1, 1)

    with Monitor(saver=FileSaver("best.npz")) as monitor, stall_fsync():
        observe_values(monitor, [2, 1])
        process = multiprocessing.get_context("fork").Process(target=run_child)
        process.start()
        process.join(10)
        exit_code = process.exitcode
        process.kill()
    assert (exit_code, get_marker(monitor.load()), os.listdir()) == (0, 1, ["best.npz"])


def test_interrupted_process_completes_file_and_exits():
    script = (
        "from tests.support import *; from stopwatch_es import *\n"
        "monitor = Monitor(saver=FileSaver('best.npz')).__enter__()\n"
        "for step in range(3): monitor.should_stop(-step, make_weights(step, 5_000_000))\n"
        "raise KeyboardInterrupt"
    )
    assert "KeyboardInterrupt" in run_python("-c", script, check=False, timeout=60).stderr
    assert get_marker(FileSaver("best.npz").load()) == 2


def test_temporary_file_is_discarded_if_snapshot_was_reused(monkeypatch):
    """The thread picks its job in the instant after the loop has chosen that job's memory as the spare."""
    committed, reading, overwritten = [], threading.Event(), threading.Event()

    def write(tree, path):
        first = tree["a"][0]
        if first == 1:
            reading.set(), overwritten.wait(10)
        path.write_text(f"{first} {tree['b'][0][0, 0]}")

    def select_job_then_start_writer(keep_latest):
        chosen = AsyncWriter._select_reusable_job(writer, keep_latest)
        writer._is_latest_only = False  # as if the thread had looked for a newer job before there was one
        writer._write_lock.release()
        assert reading.wait(10)
        return chosen

    def commit(temporary_path, *args, commit=checkpoint_file.commit):
        committed.append(temporary_path.read_text())
        commit(temporary_path, *args)

    monkeypatch.setattr(checkpoint_file, "commit", commit)
    with Monitor(saver=FileSaver("best.txt", write=write, read=Path.read_text)) as monitor:
        observe_values(monitor, [9]), monitor.saver.flush()
        (writer := monitor.saver._writer)._write_lock.acquire()  # no thread can start on a job yet
        observe_values(monitor, [8, 7], start=1)
        writer._select_reusable_job = select_job_then_start_writer
        observe_values(monitor, [6], start=3)
        overwritten.set()
    assert committed == ["0.0 0.0", "2.0 2.0", "3.0 3.0"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("saver_type", ["file", "top-k"])
def test_forked_child_trains_with_parent_monitor(saver_type):
    def run_child():
        with monitor, stall_fsync():
            observe_values(monitor, [9, 8] if saver_type == "top-k" else [9, 8, 7])

    monitor = Monitor(saver=make_saver(saver_type, "run"))
    (process := multiprocessing.get_context("fork").Process(target=run_child)).start()
    process.join(20)
    assert sorted(describe(path).value for path in Path("run").iterdir()) == (
        [8, 9] if saver_type == "top-k" else [7]
    )


def test_failed_write_keeps_its_error_while_handling_interrupt():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(BaseException) as captured:
            zip_archive.write_archive(lambda file: os.stat("missing"), len, {})
    assert captured.type is FileNotFoundError
