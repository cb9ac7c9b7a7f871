"""`if_exists`, other writers, and resuming from an object."""

import json
import threading

import joblib
import pytest

from stopwatch_es import CheckpointError, FileSaver, Monitor, TopKSaver, describe
from tests.remote.helpers import make_monitor, read_marker
from tests.remote.server import TIMEOUT_SECONDS
from tests.support import get_marker, observe_values

SAVER_FACTORIES = {
    "file": lambda url: FileSaver(f"{url}/best.npz"),
    "sidecar": lambda url: FileSaver(f"{url}/best.joblib", write=joblib.dump, read=joblib.load),
    "top-k": lambda url: TopKSaver(f"{url}/top[1]", 2),
}


@pytest.mark.parametrize(("name", "suffix"), [("file", ".npz"), ("sidecar", ".joblib")])
def test_existing_object_is_backed_up_by_default(bucket, name, suffix):
    observe_values(first := Monitor(saver=SAVER_FACTORIES[name](bucket.url)), [0.5])
    state, backup_url = first.state_dict(), f"{bucket.url}/best.1{suffix}"
    with pytest.warns(UserWarning, match=f"best.1{suffix}"):
        observe_values(Monitor(saver=SAVER_FACTORIES[name](bucket.url)), [0.9])
    assert (describe(backup_url).value, describe(f"{bucket.url}/best{suffix}").value) == (0.5, 0.9)
    with pytest.raises(CheckpointError, match=backup_url):
        Monitor(saver=SAVER_FACTORIES[name](bucket.url)).load_state_dict(state)


def test_if_exists_overwrite_replaces_object(bucket):
    observe_values(make_monitor(url := f"{bucket.url}/best.npz"), [0.5])
    observe_values(make_monitor(url, if_exists="overwrite"), [0.9], start=7)
    assert (read_marker(url), bucket.list_keys()) == (7, ["best.npz"])


def test_if_exists_error_raises_before_training(bucket):
    observe_values(make_monitor(url := f"{bucket.url}/best.npz", if_exists="error"), [0.5])
    with pytest.raises(FileExistsError, match=url):
        FileSaver(url, if_exists="error")


def test_object_replaced_by_another_run_raises_and_is_preserved(bucket):
    observe_values(first := make_monitor(url := f"{bucket.url}/best.npz"), [0.5])
    observe_values(make_monitor(url, if_exists="overwrite"), [0.9], start=7)
    for action in (first.load, first.state_dict, lambda: observe_values(first, [0.1], start=1)):
        with pytest.raises(CheckpointError, match="another writer"):
            action()
    assert read_marker(url) == 7


def test_concurrent_upload_is_detected_by_overwritten_run(server, bucket):
    first, second = make_monitor(url := f"{bucket.url}/best.npz"), make_monitor(url)
    upload_started, first_committed = threading.Event(), threading.Event()

    def delay_first_upload(request):
        if request.method == "PUT" and not upload_started.is_set():
            upload_started.set()
            first_committed.wait(TIMEOUT_SECONDS)

    with server.intercept_requests(delay_first_upload), second:
        observe_values(second, [0.9], start=7)
        assert upload_started.wait(TIMEOUT_SECONDS)
        observe_values(first, [0.5])
        first_committed.set()
    assert (read_marker(url), bucket.list_keys()) == (7, ["best.npz"])
    with pytest.raises(CheckpointError, match="another writer"):
        first.state_dict()


def test_deleted_object_is_uploaded_again_from_memory(bucket):
    with make_monitor(url := f"{bucket.url}/best.npz") as monitor:
        observe_values(monitor, [0.9, 0.5])
        monitor.saver.flush()
        bucket.delete_object("best.npz")
    assert read_marker(url) == 1


@pytest.mark.parametrize("make_saver", SAVER_FACTORIES.values(), ids=SAVER_FACTORIES)
def test_resume_adopts_object_that_is_ahead_of_state(bucket, make_saver):
    observe_values(first := Monitor(saver=make_saver(bucket.url)), [0.9, 0.8])
    state = json.dumps(first.state_dict())
    observe_values(first, [0.4], start=2)
    key_count = len(bucket.list_keys())

    resumed = Monitor(saver=make_saver(bucket.url))
    resumed.load_state_dict(json.loads(state))
    assert (resumed.best, resumed.best_step, get_marker(resumed.load())) == (0.4, 2, 2)
    observe_values(resumed, [0.6, 0.3], start=2)
    assert (resumed.best, get_marker(resumed.load())) == (0.3, 3)
    assert len(bucket.list_keys()) == key_count


def test_resume_names_missing_object(bucket):
    observe_values(first := make_monitor(url := f"{bucket.url}/best.npz"), [0.9])
    state = first.state_dict()
    bucket.delete_object("best.npz")
    with pytest.raises(CheckpointError, match=rf"(?s){url} is missing.*new run"):
        make_monitor(url).load_state_dict(state)
