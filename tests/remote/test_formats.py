"""Every format and saver at a URL, and the functions that read their objects."""

import io
import os
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
import safetensors.torch
import torch

from stopwatch_es import CheckpointError, FileSaver, Monitor, TopKSaver, describe
from stopwatch_es.adapters.torch import EarlyStopping, restore
from stopwatch_es.report.cli import main
from tests.remote.helpers import LOSSES, make_monitor, read_marker
from tests.support import get_marker, make_weights, observe_values

TORCH_LOADERS = {".pt": lambda data: torch.load(io.BytesIO(data)), ".safetensors": safetensors.torch.load}


def make_model(marker):
    model = torch.nn.Linear(64, 64)
    torch.nn.init.constant_(model.weight, marker)
    return model


def train_torch_model(url):
    with EarlyStopping(patience=3, path_to_save=url) as stopper:
        for epoch, loss in enumerate(LOSSES[:3]):
            stopper.should_stop(loss, model := make_model(epoch), epoch)
    return stopper, model


def test_npz_object_opens_with_numpy(bucket, staging_directory):
    monitor = make_monitor(url := f"{bucket.url}/run/best.npz")
    assert observe_values(monitor, LOSSES) == 4
    assert get_marker(monitor.load()) == read_marker(url) == 1
    assert np.load(io.BytesIO(bucket.read_object("run/best.npz")))["a"].tolist() == [1] * 4
    assert bucket.list_keys() == ["run/best.npz"]
    assert os.listdir() == os.listdir(staging_directory) == []


def test_external_format_opens_with_its_library(bucket):
    monitor = make_monitor(url := f"{bucket.url}/best.joblib", write=joblib.dump, read=joblib.load)
    observe_values(monitor, LOSSES)
    assert get_marker(monitor.load()) == describe(url).step == 1
    assert get_marker(joblib.load(io.BytesIO(bucket.read_object("best.joblib")))) == 1
    assert bucket.list_keys() == ["best.joblib", "best.joblib.stopwatch.json"]


@pytest.mark.parametrize("suffix", TORCH_LOADERS)
def test_torch_object_restores_and_opens_with_its_library(bucket, suffix):
    train_torch_model(url := f"{bucket.url}/best{suffix}")
    record = restore(model := make_model(9), url)
    assert (record.value, record.step) == (0.3, 1)
    assert record == describe(url)
    assert model.weight.eq(1).all()
    assert TORCH_LOADERS[suffix](bucket.read_object(f"best{suffix}"))["weight"].eq(1).all()


@pytest.mark.parametrize("suffix", TORCH_LOADERS)
def test_corrupt_object_raises_and_leaves_model_unchanged(bucket, suffix):
    train_torch_model(url := f"{bucket.url}/best{suffix}")
    data = bytearray(bucket.read_object(f"best{suffix}"))
    data[len(data) // 2] ^= 1
    bucket.write_object(f"best{suffix}", bytes(data))
    with pytest.raises(CheckpointError, match=url):
        restore(model := make_model(9), url)
    assert model.weight.eq(9).all()
    with pytest.raises(CheckpointError, match=url):
        describe(url)


@pytest.mark.parametrize("suffix", TORCH_LOADERS)
def test_downloaded_objects_restore_as_local_files(bucket, suffix):
    train_torch_model(f"{bucket.url}/best{suffix}")
    for key in bucket.list_keys():
        Path(key).write_bytes(bucket.read_object(key))
    assert restore(model := make_model(9), f"best{suffix}").step == 1
    assert model.weight.eq(1).all()


def test_restore_does_not_report_object_without_metadata_as_corrupt(bucket):
    torch.save(make_model(1).state_dict(), buffer := io.BytesIO())
    bucket.write_object("plain.pt", buffer.getvalue())
    with pytest.raises(CheckpointError, match=f"{bucket.url}/plain.pt") as error:
        restore(make_model(9), f"{bucket.url}/plain.pt")
    assert "damaged" not in str(error.value) and "is corrupt" not in str(error.value)


@pytest.mark.parametrize("prefix", ["top", "top/", "top[1]", "run 7/top"])
def test_top_k_retains_k_objects(bucket, prefix):
    bucket.write_object(unrelated_key := f"{prefix.rstrip('/')}/notes.txt", b"unrelated")
    with Monitor(saver=(saver := TopKSaver(f"{bucket.url}/{prefix}", 2))) as monitor:
        observe_values(monitor, [0.9, 0.3, 0.8, 0.5])
    assert [describe(path).step for path in saver.paths] == [1, 3]
    assert get_marker(saver.average()) == 2
    keys = [str(path).removeprefix(f"{bucket.url}/") for path in saver.paths]
    assert bucket.list_keys() == sorted([*keys, unrelated_key])


def test_info_command_verifies_objects(bucket, capsys):
    observe_values(make_monitor(url := f"{bucket.url}/best.npz"), LOSSES)
    assert main(["info", url]) == 0
    output = capsys.readouterr().out
    assert url in output and "0.3" in output and "step 1" in output
    assert main(["info", f"{bucket.url}/missing.npz"]) == 1
    assert f"{bucket.url}/missing.npz" in capsys.readouterr().err


def test_pickled_monitor_continues_at_its_url(bucket):
    observe_values(monitor := make_monitor(url := f"{bucket.url}/best.npz"), [0.9])
    unpickled = pickle.loads(pickle.dumps(monitor))
    assert get_marker(unpickled.load()) == 0
    unpickled.should_stop(0.1, make_weights(1))
    assert read_marker(url) == 1
    assert bucket.list_keys() == ["best.npz"]


@pytest.mark.parametrize(
    "make_saver",
    [
        lambda url: FileSaver(f"{url}/best.npz"),
        lambda url: FileSaver(f"{url}/best.joblib", write=joblib.dump, read=joblib.load),
        lambda url: TopKSaver(url, 2),
    ],
    ids=["file", "sidecar", "top-k"],
)
def test_non_improving_evaluation_sends_no_request(server, bucket, make_saver):
    with Monitor(patience=None, saver=make_saver(bucket.url)) as monitor:
        observe_values(monitor, [0.5, 0.4])
        monitor.saver.flush()
        server.requests.clear()
        observe_values(monitor, [0.6, 0.7, 0.8], start=2)
        assert server.requests == []
        observe_values(monitor, [0.1], start=5)
    assert "PUT" in [request.method for request in server.requests]
