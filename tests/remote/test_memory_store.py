"""URLs as paths, on fsspec's in-memory store."""

import copy
import errno
import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import Mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from stopwatch_es import CheckpointError, FileSaver, Monitor, NoCheckpointError, TopKSaver, describe
from stopwatch_es.report.cli import main
from tests.core.savers.helpers import (
    make_file_monitor,
    make_json_monitor,
    observe_json_weights,
    read_marker,
)
from tests.support import get_marker, observe_values

URL = "memory://bucket/best.npz"
SAVER_FACTORIES = [lambda: FileSaver(URL), lambda: TopKSaver("memory://bucket/top[1]", 2)]


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path_factory):
    """Yield an empty store, and check that the test leaves no local file."""
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("staging")))
    yield fsspec.filesystem("memory")
    assert os.listdir() == os.listdir(tempfile.tempdir) == []


def fail_uploads(monkeypatch, error, should_commit=False):
    def put_file(self, *paths, put_file=MemoryFileSystem.put_file):
        if should_commit:
            put_file(self, *paths)
        raise error

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_file)


@pytest.mark.parametrize("url", [URL, "memory://best.npz"])
def test_url_stores_best(url, store, capsys):
    with make_file_monitor(url) as monitor:
        observe_values(monitor, [3, 1, 2])
    assert (get_marker(monitor.load()), read_marker(url), describe(url).value) == (1, 1, 1)
    assert (str(monitor.saver.path), store.find("/")) == (url, [url.removeprefix("memory:/")])
    assert main(["info", url]) == 0
    assert capsys.readouterr().out.startswith(f"{url}: intact, value 1.0")


def test_top_k_deletes_surplus_objects(store):
    observe_values(Monitor(saver=(saver := TopKSaver("memory://bucket/top/", 2))), [4, 1, 3, 2])
    assert [describe(path).value for path in saver.paths] == [1, 2]
    assert len(store.find("/")) == 2


def test_external_format_is_backed_up_with_its_sidecar():
    observe_json_weights(make_json_monitor("memory://bucket/best.json"), 2, 1)
    with pytest.warns(UserWarning, match=r"kept as best\.1\.json"):
        observe_json_weights(make_json_monitor("memory://bucket/best.json"), 5)
    assert [describe(f"memory://bucket/{name}.json").value for name in ("best", "best.1")] == [5, 1]


def test_state_dict_downloads_no_object(monkeypatch):
    monitor = observe_json_weights(make_json_monitor("memory://bucket/best.json"), 2, 1)
    monkeypatch.setattr(MemoryFileSystem, "get_file", None)
    assert "memory" not in repr(monitor.state_dict())


def test_if_exists_applies_to_object(store):
    observe_values(make_file_monitor(URL), [1])
    with pytest.raises(FileExistsError, match=URL):
        FileSaver(URL, "error")
    observe_values(make_file_monitor(URL, if_exists="overwrite"), [5])
    assert (describe(URL).value, store.find("/")) == (5, ["/bucket/best.npz"])


@pytest.mark.parametrize("make_saver", SAVER_FACTORIES)
def test_resume_adopts_object_ahead_of_state(make_saver):
    observe_values(monitor := Monitor(saver=make_saver()), [3])
    state = monitor.state_dict()
    observe_values(monitor, [2], start=1)
    (resumed := Monitor(saver=make_saver())).load_state_dict(state)
    assert (resumed.best, get_marker(resumed.load())) == (2, 1)


@pytest.mark.parametrize("make_saver", SAVER_FACTORIES)
def test_resume_without_object_says_how_to_continue(make_saver, store):
    observe_values(monitor := Monitor(saver=make_saver()), [3])
    state = monitor.state_dict()
    store.store.clear()
    with pytest.raises(CheckpointError, match=r"missing.*Copy the run's files back, or start a new run"):
        Monitor(saver=make_saver()).load_state_dict(state)
    with pytest.raises(NoCheckpointError, match=URL):
        describe(URL)


@pytest.mark.parametrize("make_saver", SAVER_FACTORIES)
def test_pickle_stores_url_as_str(make_saver):
    observe_values(monitor := Monitor(saver=make_saver()), [3])
    data = pickle.dumps(monitor)
    assert b"object_store" not in data
    assert get_marker(copy.deepcopy(monitor).load()) == 0
    observe_values(loaded := pickle.loads(data), [2], start=1)
    assert get_marker(loaded.load()) == 1


def test_corrupt_object_is_detected(store):
    observe_values(make_file_monitor(URL), [1])
    (data := bytearray(store.cat_file(URL)))[100] ^= 4
    store.pipe_file(URL, data)
    with pytest.raises(CheckpointError, match=f"{URL} is corrupt"):
        describe(URL)


def test_failed_upload_keeps_previous_object_and_best(monkeypatch):
    observe_values(monitor := make_file_monitor(URL), [2])
    fail_uploads(monkeypatch, RuntimeError("connection reset"))
    with pytest.raises(OSError, match=f"connection reset.*{URL}"), monitor:
        observe_values(monitor, [1], start=1)
    assert (describe(URL).step, get_marker(monitor.load())) == (0, 1)


def test_lost_response_is_not_reported_as_conflict(monkeypatch):
    observe_values(monitor := make_file_monitor(URL), [3])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no response"):
        fail_uploads(patch, TimeoutError("no response"), should_commit=True)
        observe_values(monitor, [2], start=1)
    assert (monitor.best, get_marker(monitor.load())) == (2, 1)
    observe_values(monitor, [1], start=2)
    assert read_marker(URL) == 2


@pytest.mark.parametrize("make_saver", SAVER_FACTORIES)
@pytest.mark.parametrize("should_commit", [False, True])
def test_upload_with_unknown_outcome_keeps_its_weights(make_saver, should_commit, monkeypatch):
    def put_file(self, *paths, put_file=MemoryFileSystem.put_file):
        if should_commit:
            put_file(self, *paths)
        patch.setattr(MemoryFileSystem, "cat_file", Mock(side_effect=TimeoutError))
        raise TimeoutError("no response")

    observe_values(monitor := Monitor(saver=make_saver()), [3])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no response"):
        patch.setattr(MemoryFileSystem, "put_file", put_file)
        observe_values(monitor, [1], start=1)
    assert (monitor.best, get_marker(monitor.load())) == (1, 1)
    observe_values(monitor, [2], start=2)
    (resumed := Monitor(saver=make_saver())).load_state_dict(monitor.state_dict())
    assert (resumed.best, get_marker(resumed.load())) == (1, 1)


@pytest.mark.parametrize("make_saver", SAVER_FACTORIES)
@pytest.mark.parametrize(
    ("error", "message"), [(PermissionError("Access Denied"), "Denied"), (FileNotFoundError(), "such bucket")]
)
def test_constructor_raises_if_upload_fails(make_saver, error, message, monkeypatch):
    fail_uploads(monkeypatch, error)
    with pytest.raises(type(error), match=f"{message}.*memory://bucket/"):
        make_saver()


def test_full_temporary_directory_is_named():
    def write(weights, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="set TMPDIR"):
        observe_json_weights(make_json_monitor("memory://bucket/best.json", write=write), 1)


def test_error_omits_password_of_endpoint(monkeypatch):
    fail_uploads(
        monkeypatch, RuntimeError(f"cannot connect to http://user:{(password := 'hunter2')}@127.0.0.1/")
    )
    with pytest.raises(OSError, match=r"http://127\.0\.0\.1/") as raised:
        FileSaver(URL)
    assert password not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("memory://key:secret@bucket/best.npz", "credentials"),
        ("memory://secret@bucket/best.pkl", "credentials"),
        ("memory://bucket/best.npz?token=secret", "credentials"),
        ("unknown://key:secret@127.0.0.1/best.npz", "unsupported scheme unknown://"),
        ("simplecache::memory://secret/best.npz", "unsupported scheme"),
        (Path("memory://secret/best.npz"), "pass it as a str"),
    ],
)
def test_invalid_url_is_rejected_without_being_printed(url, message):
    for use_url in (FileSaver, lambda url: TopKSaver(url, 2), describe):
        with pytest.raises(ValueError, match=message) as raised:
            use_url(url)
        assert "secret" not in str(raised.value)


def test_url_with_placeholder_is_rejected():
    with pytest.raises(ValueError, match="placeholder"):
        FileSaver("memory://bucket/{epoch}/best.npz")


def test_missing_fsspec_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ModuleNotFoundError, match=r"fsspec.*stopwatch_es\[remote\]"):
        FileSaver(URL)


def test_missing_store_package_is_named(monkeypatch):
    def get_filesystem_class(scheme):
        raise ImportError

    monkeypatch.setattr(fsspec, "get_filesystem_class", get_filesystem_class)
    with pytest.raises(ModuleNotFoundError, match="need the package s3fs"):
        FileSaver("s3://bucket/best.npz")
