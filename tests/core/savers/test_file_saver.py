"""`FileSaver`'s path, existing files and concurrent writers."""

import os
import stat
from contextlib import nullcontext
from pathlib import Path

import pytest

from stopwatch_es import CheckpointError, FileSaver, NoCheckpointError, Record, TopKSaver
from tests.core.savers.helpers import (
    CHILD_IMPORTS,
    make_file_monitor,
    read_marker,
)
from tests.support import (
    get_marker,
    make_weights,
    observe_values,
    run_python,
    stall_fsync,
)


def test_path_may_be_unusual_and_gets_default_permissions():
    observe_values(make_file_monitor("새 폴더/run [1]/최고 모델"), [1])
    (path,) = Path("새 폴더/run [1]").iterdir()
    Path("plain").touch()
    assert (path.name, path.stat().st_mode) == ("최고 모델", Path("plain").stat().st_mode)


def test_path_keeps_symlink_and_ignores_chdir(tmp_path):
    os.mkdir("elsewhere")
    os.symlink("elsewhere/real.npz", "link.npz")
    monitor = make_file_monitor("link.npz")
    os.chdir("elsewhere")
    observe_values(monitor, [2, 1])
    assert (tmp_path / "link.npz").is_symlink()
    assert (os.listdir(), read_marker("real.npz")) == (["real.npz"], 1)


@pytest.mark.parametrize("path", ["directory", "new/", "file/best.npz", "/proc/best.npz", "fifo", "n" * 300])
def test_path_raises_immediately_if_unwritable(path):
    os.mkdir("directory")
    os.mkfifo("fifo")
    Path("file").touch()
    with pytest.raises(OSError, match=path.strip("/")):
        FileSaver(path)


def test_constructor_rejects_invalid_arguments():
    Path("file").touch()
    with pytest.raises(OSError, match="file"):
        TopKSaver("file", 2)
    with pytest.raises(ValueError, match="k must be 1 or more"):
        TopKSaver("top", 0)
    with pytest.raises(ValueError, match="if_exists must be"):
        FileSaver("best.npz", if_exists="keep")
    with pytest.raises(ValueError, match="this saver does not write"):
        FileSaver("best.weights.h5")


def test_commit_syncs_file_before_rename_and_directory_after(monkeypatch):
    monitor = make_file_monitor()
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: (events.append(stat.S_ISDIR(os.fstat(fd).st_mode)), fsync(fd))
    )
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    observe_values(monitor, [1])
    assert events == [False, "rename", True]


@pytest.mark.parametrize("in_context", [False, True])
def test_if_exists_backup_numbers_earlier_files(in_context):
    Path("best.npz").write_text("someone's")
    monitor = make_file_monitor()
    for run in (1, 2):
        with (
            pytest.warns(UserWarning, match=rf"best\.{run}\.npz") as captured,
            monitor if in_context else nullcontext(),
        ):
            observe_values(monitor, [run + 1, run], start=10 * run)
        assert len(captured) == 1
        monitor.reset()
    assert (Path("best.1.npz").read_text(), read_marker("best.2.npz"), read_marker()) == ("someone's", 11, 21)


def test_if_exists_overwrite_replaces_and_error_raises():
    strict_monitor = make_file_monitor(if_exists="error")
    observe_values(make_file_monitor(), [1])
    for failing_call in (
        lambda: make_file_monitor(if_exists="error"),
        lambda: observe_values(strict_monitor, [0]),
        strict_monitor.reset,
    ):
        with pytest.raises(FileExistsError, match=r"best\.npz"):
            failing_call()
    observe_values(make_file_monitor(if_exists="overwrite"), [5], start=7)
    assert (os.listdir(), read_marker()) == (["best.npz"], 7)


def test_load_ignores_file_of_earlier_run():
    observe_values(make_file_monitor(), [1])
    with pytest.raises(NoCheckpointError):
        make_file_monitor().load()


def test_standalone_saver_keeps_last_weights():
    saver = FileSaver("best.npz")
    for step in (1, 2):
        saver.save(make_weights(step), Record(step, step, "min", False))
    assert get_marker(saver.load()) == read_marker() == 2


def test_conflict_is_detected_between_processes():
    first = make_file_monitor()
    observe_values(first, [2])
    run_python("-c", CHILD_IMPORTS + "observe_values(make_file_monitor(), [5], start=7)")
    for failing_call in (lambda: observe_values(first, [1]), first.load):
        with pytest.raises(CheckpointError, match=r"best\.npz was changed by another writer"):
            failing_call()
    assert (sorted(os.listdir()), read_marker("best.1.npz"), read_marker()) == (
        ["best.1.npz", "best.npz"],
        0,
        7,
    )


def test_cleanup_skips_temporary_file_of_live_process():
    with make_file_monitor() as stalled_monitor, stall_fsync() as resume_event:
        observe_values(stalled_monitor, [1])
        run_python("-c", CHILD_IMPORTS + "observe_values(make_file_monitor('other.npz'), [5])")
        resume_event.set()
    assert sorted(os.listdir()) == ["best.npz", "other.npz"]


def test_cleanup_skips_files_of_savers_in_same_directory():
    for run in range(200):
        with make_file_monitor(f"a{run}.npz") as first, make_file_monitor(f"b{run}.npz") as second:
            observe_values(first, [1]), observe_values(second, [1])
    assert len(os.listdir()) == 400


@pytest.mark.parametrize("path", ["w.{epoch:02d}-{val_loss:.2f}.npz", "{epoch}/best.npz"])
def test_path_rejects_placeholder_unless_it_exists(path):
    with pytest.raises(ValueError, match="is not substituted"):
        make_file_monitor(path)
    observe_values(make_file_monitor(), [1])
    os.renames("best.npz", path)
    assert read_marker(path) == 0
