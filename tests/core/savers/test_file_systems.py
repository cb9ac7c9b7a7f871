"""Shared directories, missing locks, lost files, and the restrictions of other file systems."""

import errno
import fcntl
import os
import platform
import tempfile
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from stopwatch_es import CheckpointError, FileSaver, Monitor, TopKSaver, describe
from tests.core.savers.helpers import (
    make_file_monitor,
    make_json_monitor,
    observe_json_weights,
    read_marker,
)
from tests.support import get_marker, observe_values, run_python, stall_fsync

CRASHING_SCRIPT = """
import os, platform
from tests.core.savers.helpers import make_file_monitor
from tests.support import observe_values
platform.node = lambda: {host!r}
os.fsync = lambda descriptor: os._exit(0)
observe_values(make_file_monitor("other.npz"), [1])
"""


def test_cleanup_skips_partial_file_without_locks(monkeypatch):
    def fail_flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with make_file_monitor() as stalled_monitor, stall_fsync():
        observe_values(stalled_monitor, [1])
        while not list(Path().glob(".stopwatch-*.tmp/*")):
            time.sleep(0.001)
        run_python(
            "-c",
            "import fcntl; fcntl.flock = lambda *_: None\n" + CRASHING_SCRIPT.format(host=platform.node()),
        )
    assert read_marker() == 0


@pytest.mark.parametrize(
    ("host", "days", "should_remain"), [(platform.node(), 0, False), ("far", 1, True), ("far", 8, False)]
)
def test_cleanup_removes_temporary_file_only_if_stale(host, days, should_remain):
    run_python("-c", CRASHING_SCRIPT.format(host=host))
    (stale_path,) = Path().iterdir()
    os.utime(stale_path, (time.time() - days * 86400,) * 2)
    observe_values(make_file_monitor(), [1])
    assert stale_path.exists() == should_remain


@pytest.mark.parametrize(
    "url", ["unknown://bucket/best.npz", Path("unknown://bucket/best.npz"), "simplecache::memory://b/x"]
)
def test_path_rejects_unsupported_url(url):
    for make_saver in (FileSaver, lambda url: TopKSaver(url, 2)):
        with pytest.raises(ValueError, match="is a URL"):
            make_saver(url)


CORRUPTIONS = [
    os.remove,
    lambda path: os.truncate(path, 0),
    lambda path: os.truncate(path, os.path.getsize(path) - 5),
]


@pytest.mark.parametrize("corrupt", CORRUPTIONS, ids=["deleted", "emptied", "truncated"])
@pytest.mark.parametrize(
    "saver", [lambda: FileSaver("top/best.npz"), lambda: TopKSaver("top", 1), lambda: TopKSaver("top", 2)]
)
@pytest.mark.parametrize("in_context", [False, True])
def test_lost_file_is_detected_and_allows_later_save(corrupt, saver, in_context, caplog):
    monitor = Monitor(saver=saver())
    with monitor if in_context else nullcontext():
        observe_values(monitor, [2])
        monitor.state_dict()
        corrupt(*Path("top").iterdir())
        with nullcontext() if in_context else pytest.raises(CheckpointError, match="deleted or truncated"):
            monitor.state_dict()
        if in_context:  # where the weights are still in memory
            assert (
                "writing it again" in caplog.text
                and read_marker(max(Path("top").iterdir(), key=os.path.getsize)) == 0
            )
        observe_values(monitor, [1], start=1)
    assert get_marker(monitor.load()) == 1
    Monitor(saver=saver()).load_state_dict(monitor.state_dict())


def test_unknown_file_at_path_is_never_overwritten():
    observe_values(monitor := make_file_monitor(), [3])
    Path("best.npz").write_text("notes")
    observe_values(monitor, [2], start=1)
    assert (Path("best.1.npz").read_text(), read_marker()) == ("notes", 1)
    np.savez("best.npz", external=1)
    with pytest.raises(CheckpointError, match="another writer"):
        observe_values(monitor, [1], start=2)
    assert np.load("best.npz")["external"] == 1


def test_sync_uses_fullfsync_if_available(monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    observe_values(make_file_monitor(), [1])
    assert calls == [51, 51]


def test_rename_retries_after_permission_error(monkeypatch):
    failures = iter(range(3))

    def replace_with_sharing_violation(source, target, replace=os.replace):
        if next(failures, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_with_sharing_violation)
    observe_values(make_file_monitor(), [1])
    assert read_marker() == 0


@pytest.mark.filterwarnings("ignore:.*from an earlier run")
def test_concurrent_first_commits_keep_both_files(monkeypatch):
    def replace_late(*names, replace=os.replace):
        """Start the second run after the first found no file, and before the first renames its own."""
        monkeypatch.setattr(os, "replace", replace)
        second.start()
        second.join(0.3)
        replace(*names)

    second = threading.Thread(target=observe_values, args=(make_file_monitor(), [1], 1))
    first_monitor = make_file_monitor()
    monkeypatch.setattr(os, "replace", replace_late)
    observe_values(first_monitor, [1])
    second.join()
    assert sorted(map(read_marker, os.listdir())) == [0, 1]


def test_save_works_on_sequential_mount(sequential_mount):
    observe_values(make_file_monitor(), [2, 1])
    assert read_marker() == 1 == np.load("best.npz")["a"][0] and sequential_mount


def test_mount_without_rename_is_rejected_before_training_but_readable(monkeypatch):
    def fail_rename(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    observe_values(make_file_monitor("mount/earlier.npz"), [1])
    monkeypatch.setattr(os, "replace", fail_rename)
    for saver in (FileSaver("mount/run/best.npz"), TopKSaver("mount/top", 2)):
        with pytest.raises(OSError, match=r"cannot rename files; pass the bucket's URL.*mount"):
            Monitor(saver=saver)
    assert (read_marker("mount/earlier.npz"), os.listdir("mount")) == (0, ["earlier.npz"])


def test_save_works_without_chmod(monkeypatch):
    monkeypatch.setattr(os, "chmod", raise_permission_error)
    observe_json_weights(make_json_monitor(), 2, 1)
    assert describe("best.json").value == 1


def test_writability_check_tries_once(monkeypatch):
    attempts = []
    monkeypatch.setattr(os, "open", lambda *args: attempts.append(args) or raise_permission_error())
    monkeypatch.setattr(tempfile, "TemporaryFile", None)  # on Windows, it would go on trying
    with pytest.raises(PermissionError, match=r"best\.npz"):
        make_file_monitor()
    assert len(attempts) == 1


def test_writability_check_raises_on_missing_drive(monkeypatch):
    monkeypatch.setattr(Path, "exists", lambda path: False)  # on Windows, not even a root need exist
    with pytest.raises(FileNotFoundError, match=r"best\.npz"):
        make_file_monitor("nowhere/best.npz")


def raise_permission_error(*args, **options):
    raise PermissionError(errno.EPERM, "Operation not permitted")
