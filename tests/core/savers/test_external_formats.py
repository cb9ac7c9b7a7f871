"""External formats, through `write=` and `read=`, and inspecting a file with `describe`."""

import json
import os
import shutil
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest

from stopwatch_es import CheckpointError, FileSaver, Monitor, NoCheckpointError, Record, describe
from tests.core.savers.helpers import (
    make_json_monitor,
    observe_json_weights,
    read_json,
    write_json,
)
from tests.support import ROOT, observe_values, run_python


@pytest.mark.parametrize("in_context", [False, True])
def test_external_file_is_unmodified_and_resumes(in_context):
    with (first := make_json_monitor()) if in_context else nullcontext(first := make_json_monitor()):
        state = observe_json_weights(first, 3).state_dict()
        observe_json_weights(first, 2, 4)
    assert Path("best.json").read_text() == '{"w": 2}'
    shutil.copytree(".", "moved", copy_function=shutil.copyfile)
    (resumed := make_json_monitor("moved/best.json")).load_state_dict(state)
    assert (resumed.best, resumed.load(), describe("moved/best.json")) == (
        2,
        {"w": 2},
        Record(2, 1, "min", True),
    )
    assert observe_json_weights(resumed, 1).load() == {"w": 1}


def test_external_write_is_async_unless_weights_cannot_be_copied():
    calls = []

    def record_write(weights, path):
        calls.append((threading.current_thread() is threading.main_thread(), path.name))
        write_json({"w": weights["w"]}, path)

    with make_json_monitor("best.tar.gz", write=record_write) as monitor:
        observe_json_weights(monitor, 2).state_dict()
        monitor.should_stop(1, {"w": 1, "handle": threading.Lock()})
        assert monitor.load() == {"w": 1}
    assert calls == [(False, "best.tar.gz"), (True, "best.tar.gz")]


def test_sidecar_matches_old_file_after_exit_between_renames(monkeypatch):
    def exit_before_replace(source, target, replace=os.replace):
        if Path(target).name == "best.json":
            raise SystemExit
        replace(source, target)

    monitor = observe_json_weights(make_json_monitor(), 3)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", exit_before_replace)
        for value in (2, 1):
            with pytest.raises(SystemExit):
                observe_json_weights(monitor, value)
    shutil.copytree(".", "copied", copy_function=shutil.copyfile)
    assert describe("best.json").value == describe("copied/best.json").value == monitor.load()["w"] == 3


@pytest.mark.parametrize("name", ["best.json", "best.json.stopwatch.json"])
def test_flipped_bit_never_changes_weights_or_record(name):
    observe_json_weights(make_json_monitor(), 25)
    original_bytes, outcomes = Path(name).read_bytes(), set()
    for offset in range(len(original_bytes)):
        Path(name).write_bytes(
            original_bytes[:offset] + bytes([original_bytes[offset] ^ 1]) + original_bytes[offset + 1 :]
        )
        try:
            outcomes.add(describe("best.json"))
        except CheckpointError:
            outcomes.add("rejected")
    # The sidecar's "file" entry only speeds up the lookup, so a flipped bit in it is harmless.
    assert outcomes == ({"rejected"} if name == "best.json" else {"rejected", Record(25, 0, "min", True)})


def test_backup_includes_sidecar():
    observe_json_weights(make_json_monitor(), 1)
    with pytest.warns(UserWarning, match="earlier run"):
        observe_json_weights(make_json_monitor(), 5)
    assert (describe("best.1.json").value, describe("best.json").value) == (1, 5)


def test_missing_sidecar_is_reported_and_allows_later_save():
    monitor = observe_json_weights(make_json_monitor(), 2)
    os.remove("best.json.stopwatch.json")
    with pytest.raises(CheckpointError, match=r"its sidecar file best\.json\.stopwatch\.json is missing"):
        describe("best.json")
    assert (observe_json_weights(monitor, 1).load(), read_json(Path("best.1.json"))) == ({"w": 1}, {"w": 2})


def test_conflict_is_detected_for_external_format():
    first = observe_json_weights(make_json_monitor(), 2)
    observe_json_weights(make_json_monitor(if_exists="overwrite"), 5)
    for failing_call in (lambda: observe_json_weights(first, 1), first.load, first.state_dict):
        with pytest.raises(CheckpointError, match="another writer"):
            failing_call()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"read": None}, TypeError, "must both be callable"),
        ({"read": lambda path: 1 / 0}, ZeroDivisionError, "division"),
        ({"write": lambda weights, path: None}, ValueError, "must create exactly one file"),
        ({"write": lambda weights, path: path.mkdir()}, ValueError, "must create exactly one file"),
        ({"write": lambda weights, path: (path.touch(), path.with_name("more").touch())}, ValueError, "more"),
    ],
)
def test_invalid_write_or_read_raises_at_first_save(options, error, message):
    with pytest.raises(error, match=message):
        observe_json_weights(make_json_monitor(**options), 1)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "name", ["a.pkl", "a.joblib", "a.JSON", "a.pt", "a.pth.tar", "a.safetensors", "a.keras"]
)
def test_suffix_of_other_format_is_rejected(name):
    with pytest.raises(ValueError, match="write= and read="):
        Monitor(saver=FileSaver(name))


def test_suffix_of_other_format_is_accepted_for_existing_file():
    shutil.copy(ROOT / "tests/samples/v1/best.npz", "best.pkl")
    monitor = Monitor(saver=FileSaver("best.pkl"))
    monitor.load_state_dict(json.loads((ROOT / "tests/samples/v1/npz-state.json").read_text()))
    assert monitor.load()["w"].tolist() == FileSaver("best.pkl").load()["w"].tolist() == [0.25, 1]


def test_sidecar_sample_opens():
    assert describe(ROOT / "tests/samples/v1/other/best.json") == Record(0.25, 1, "min", True)


def test_describe_and_info_import_no_framework():
    observe_values(Monitor(mode="max", saver=FileSaver("best.npz")), [0.5])
    Path("cut.npz").write_bytes(Path("best.npz").read_bytes()[:-9])
    torch_file = ROOT / "tests/samples/v1/best.pt"
    script = (
        f"import sys, stopwatch_es as s; print(s.describe({str(torch_file)!r}).step, 'torch' in sys.modules)"
    )
    assert run_python("-c", script).stdout.split() == ["1", "False"]
    with pytest.raises(NoCheckpointError):
        describe("absent.npz")
    result = run_python("-m", "stopwatch_es", "info", "cut.npz", "best.npz", torch_file, check=False)
    assert (result.returncode, result.stderr.count("\n"), "cut.npz is truncated" in result.stderr) == (
        1,
        1,
        True,
    )
    assert result.stdout.splitlines() == [
        "best.npz: intact, value 0.5 (max) at step 0",
        f"{torch_file}: intact, value 0.25 (min) at step 1",
    ]
