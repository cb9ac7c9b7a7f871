"""Rejected, lost and killed uploads."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import pytest

from stopwatch_es import CheckpointError, FileSaver, Monitor, TopKSaver, describe
from tests.remote.helpers import fail_uploads, make_monitor, read_marker
from tests.remote.server import TIMEOUT_SECONDS, Fault
from tests.support import ROOT, get_marker, observe_values

UNCOMMITTED_FAULTS = [Fault.DENY, Fault.FAIL, Fault.DROP_REQUEST]
JOBLIB_FUNCTIONS = {"write": joblib.dump, "read": joblib.load}


@pytest.mark.parametrize("fault", UNCOMMITTED_FAULTS)
def test_failed_background_upload_raises_and_preserves_best(server, bucket, staging_directory, fault):
    observe_values(monitor := make_monitor(url := f"{bucket.url}/best.npz"), [0.9])
    previous_object = bucket.read_object("best.npz")
    with server.intercept_requests(fail_uploads(fault)), pytest.raises(OSError, match=url), monitor:
        observe_values(monitor, [0.5], start=1)
    assert bucket.read_object("best.npz") == previous_object
    assert (monitor.best, get_marker(monitor.load())) == (0.5, 1)
    assert os.listdir(staging_directory) == []
    monitor.state_dict()  # retries the upload
    assert read_marker(url) == 1


@pytest.mark.parametrize("fault", UNCOMMITTED_FAULTS)
def test_failed_blocking_upload_raises_and_retains_previous_best(server, bucket, fault):
    observe_values(monitor := make_monitor(url := f"{bucket.url}/best.npz"), [0.9])
    with server.intercept_requests(fail_uploads(fault)), pytest.raises(OSError, match=url):
        observe_values(monitor, [0.5], start=1)
    assert (monitor.best, get_marker(monitor.load()), read_marker(url)) == (0.9, 0, 0)
    observe_values(monitor, [0.4], start=2)
    assert read_marker(url) == 2


@pytest.mark.parametrize("key", ["best.joblib", "best.joblib.stopwatch.json"])
def test_failed_upload_leaves_object_and_sidecar_consistent(server, bucket, key):
    observe_values(monitor := make_monitor(url := f"{bucket.url}/best.joblib", **JOBLIB_FUNCTIONS), [0.9])
    with server.intercept_requests(fail_uploads(Fault.DENY, key)), pytest.raises(PermissionError):
        observe_values(monitor, [0.5], start=1)
    assert describe(url).step == get_marker(FileSaver(url, **JOBLIB_FUNCTIONS).load()) == 0
    assert (monitor.best, get_marker(monitor.load())) == (0.9, 0)


def test_single_lost_request_is_retried(server, bucket):
    monitor, faults = make_monitor(url := f"{bucket.url}/best.npz"), [Fault.DROP_REQUEST]
    with server.intercept_requests(
        lambda request: faults.pop() if faults and request.method == "PUT" else None
    ):
        observe_values(monitor, [0.9])
    assert (faults, read_marker(url)) == ([], 0)


def test_upload_with_lost_response_becomes_best(server, bucket):
    observe_values(monitor := make_monitor(url := f"{bucket.url}/best.npz"), [0.9])
    with server.intercept_requests(fail_uploads(Fault.DROP_RESPONSE)), pytest.raises(OSError, match=url):
        observe_values(monitor, [0.5], start=1)
    assert (monitor.best, get_marker(monitor.load()), read_marker(url)) == (0.5, 1, 1)


@pytest.mark.parametrize("fault", [Fault.DENY, Fault.FAIL])
def test_failed_read_is_not_reported_as_missing_or_corrupt_object(server, bucket, fault):
    observe_values(monitor := make_monitor(url := f"{bucket.url}/best.npz"), [0.9])
    state, resumed = monitor.state_dict(), make_monitor(url)
    with server.intercept_requests(lambda request: fault):
        for read in (monitor.load, monitor.state_dict, lambda: resumed.load_state_dict(state)):
            with pytest.raises(OSError, match=url) as error:
                read()
            assert not isinstance(error.value, (FileNotFoundError, CheckpointError))
    resumed.load_state_dict(state)
    assert get_marker(resumed.load()) == 0


def test_denied_deletion_does_not_end_top_k_run(server, bucket):
    with server.intercept_requests(lambda request: Fault.DENY if request.method == "DELETE" else None):
        observe_values(Monitor(saver=(saver := TopKSaver(bucket.url, 2))), [0.9, 0.8, 0.7])
    assert [describe(path).step for path in saver.paths] == [2, 1]


TRAINING_SCRIPT = """
import json, pathlib, sys
from stopwatch_es import FileSaver, Monitor
from tests.support import make_weights

with Monitor(saver=FileSaver(sys.argv[1])) as monitor:
    monitor.should_stop(0.9, make_weights(0))
    pathlib.Path("state.json").write_text(json.dumps(monitor.state_dict()))
    monitor.should_stop(0.5, make_weights(1, size=int(sys.argv[2]) // 8))
    print("returned", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("byte_count", [40_000_000, 110_000_000], ids=["single request", "multipart"])
def test_sigkill_during_upload_preserves_previous_object(server, bucket, staging_directory, byte_count):
    """The upload exceeds the socket buffers, so the server then receives a truncated request."""
    url, upload_started, process_killed = f"{bucket.url}/best.npz", threading.Event(), threading.Event()

    def block_large_upload(request):
        if request.byte_count > 1_000_000:
            upload_started.set()
            process_killed.wait(TIMEOUT_SECONDS)

    command = [sys.executable, "-c", TRAINING_SCRIPT, url, str(byte_count)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        server.intercept_requests(block_large_upload),
        subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **options) as process,
    ):
        try:
            assert process.stdout.readline() == "returned\n"
            assert upload_started.wait(TIMEOUT_SECONDS)
            assert describe(url).step == 0
        finally:
            process.kill()
            process.wait()
            process_killed.set()
    server.wait_until_idle()
    assert os.listdir(staging_directory) != []

    resumed = make_monitor(url)
    resumed.load_state_dict(json.loads(Path("state.json").read_text()))
    assert resumed.best_step == get_marker(resumed.load()) == 0
    assert bucket.list_keys() == ["best.npz"]
    assert os.listdir(staging_directory) == []


def test_outage_after_committed_upload_is_not_reported_as_another_writer(server, bucket):
    observe_values(monitor := make_monitor(url := f"{bucket.url}/best.npz"), [0.9])
    uploads = []

    def fail_from_first_upload(request):
        if request.method == "PUT":
            uploads.append(request)
            return Fault.DROP_RESPONSE
        return Fault.FAIL if uploads else None

    with server.intercept_requests(fail_from_first_upload), pytest.raises(OSError, match=url):
        observe_values(monitor, [0.5], start=1)
    assert get_marker(monitor.load()) == monitor.best_step
    observe_values(monitor, [0.4], start=2)
    assert get_marker(monitor.load()) == read_marker(url) == 2
    assert bucket.list_keys() == ["best.npz"]
