"""Resuming a run from its files."""

import os
import shutil
from pathlib import Path

import pytest

from stopwatch_es import CheckpointError, FileSaver, Monitor, NoCheckpointError, TopKSaver
from tests.core.savers.helpers import (
    make_file_monitor,
    read_marker,
)
from tests.support import (
    get_marker,
    observe_values,
)


def test_resume_top_k_repeats_written_steps():
    values = [5, 4, 3, 3.5, 6]
    observe_values(first := Monitor(saver=TopKSaver("top", 3)), values[:1])
    state = first.state_dict()
    observe_values(first, values[1:4], start=1)
    min(Path("top").iterdir()).with_suffix(".json").write_text("a user's notes")
    resumed = Monitor(saver=(saver := TopKSaver("top", 3)))
    resumed.load_state_dict(state)
    observe_values(resumed, values[1:], start=1)
    assert [read_marker(path) for path in saver.paths] == [2, 3, 1]
    assert len(os.listdir("top")) == 4


def test_resume_adopts_newer_file_and_keeps_stop_step():
    values = [5, 4, 3, 6, 6, 6, 6]
    observe_values(first := make_file_monitor(), values[:1])
    state = first.state_dict()
    observe_values(first, values[1:3], start=1)
    resumed = make_file_monitor()
    resumed.load_state_dict(state)
    assert (resumed.best, resumed.best_step, resumed.counter) == (3, 2, 0)
    assert observe_values(resumed, values[1:], start=1) == 5
    assert (get_marker(resumed.load()), os.listdir()) == (2, ["best.npz"])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda: os.remove("best.npz"), "is missing"),
        (lambda: shutil.copy("old.npz", "best.npz"), "is behind"),
        (lambda: observe_values(make_file_monitor(if_exists="overwrite"), [0]), "belongs to another run"),
        (lambda: os.truncate("best.npz", 100), "is truncated"),
    ],
)
def test_resume_raises_without_matching_file(corrupt, message):
    observe_values(first := make_file_monitor(), [2])
    shutil.copy("best.npz", "old.npz")
    observe_values(first, [1])
    state, resumed = first.state_dict(), make_file_monitor()
    corrupt()
    with pytest.raises(CheckpointError, match=rf"best\.npz {message}"):
        resumed.load_state_dict(state)
    assert resumed.best is None


def test_resume_raises_with_other_saver_type():
    observe_values(in_memory := Monitor(), [1])
    with pytest.raises(ValueError, match="saved no file"):
        make_file_monitor().load_state_dict(in_memory.state_dict())


def test_resume_ignores_worse_file_if_best_has_no_weights():
    first = Monitor(saver=TopKSaver("top", 2))
    with pytest.warns(UserWarning, match="no weights"):
        first.should_stop(1)
    observe_values(first, [2])
    resumed = Monitor(saver=TopKSaver("top", 2))
    resumed.load_state_dict(first.state_dict())
    assert resumed.best == 1
    with pytest.raises(NoCheckpointError):
        resumed.load()


@pytest.mark.parametrize("next_action", ["saves", "waits"])
def test_resume_twice_from_one_state_raises_conflict(next_action):
    observe_values(first := Monitor(saver=FileSaver("best.npz")), [5])
    ahead, behind = Monitor(saver=FileSaver("best.npz")), Monitor(saver=FileSaver("best.npz"))
    for monitor in (ahead, behind):
        monitor.load_state_dict(first.state_dict())
    observe_values(ahead, [1], start=1)
    with pytest.raises(CheckpointError, match="another writer"):
        observe_values(behind, [4], start=2) if next_action == "saves" else behind.state_dict()
    assert get_marker(ahead.load()) == 1


@pytest.mark.filterwarnings("ignore:.*earlier run")
def test_resume_error_names_backup_path():
    observe_values(make_file_monitor(), [9])
    observe_values(original := make_file_monitor(), [1], start=5)
    state = original.state_dict()
    observe_values(make_file_monitor(), [9]), observe_values(make_file_monitor(), [9])
    with pytest.raises(CheckpointError, match=r"best\.2\.npz; resume with that path"):
        make_file_monitor().load_state_dict(state)
    (resumed := make_file_monitor("best.2.npz")).load_state_dict(state)
    assert get_marker(resumed.load()) == 5
