"""The torch adapter's `.pt` and `.safetensors` files."""

import os
import shutil
import zipfile
from collections import UserDict, defaultdict
from contextlib import nullcontext
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from stopwatch_es import CheckpointError, TopKSaver, describe
from stopwatch_es.adapters.torch import EarlyStopping, restore
from tests.adapters.torch.helpers import TiedModel, get_markers, set_marker
from tests.support import (
    ROOT,
    limit_file_size,
)


@pytest.fixture
def saved_file():
    """Return a stopper that has saved once, and the path of its file."""
    (stopper := EarlyStopping(path_to_save="best.pt")).should_stop(1, nn.Linear(2, 2))
    return stopper, Path("best.pt")


def test_load_detects_flipped_bit_in_any_byte(saved_file):
    stopper, path = saved_file
    data = path.read_bytes()
    for offset in range(len(data)):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :])
        with pytest.raises(CheckpointError, match=path.name):
            stopper.load()


def test_load_rejects_truncated_foreign_and_newer_files(saved_file):
    stopper, path = saved_file
    data = path.read_bytes()
    np.savez("foreign.npz", a=1)
    truncated_contents = [b"", data[:-1], data[: len(data) // 2], data[50:]]
    for content in [*truncated_contents, b"text", data + b" ", Path("foreign.npz").read_bytes()]:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=path.name):
            stopper.load()
    path.write_bytes(data.replace(b'"stopwatch_es": 1', b'"stopwatch_es": 2'))
    with pytest.raises(CheckpointError, match=f"{path.name} has format version 2, newer"):
        stopper.load()


@pytest.mark.parametrize("path", ["best.pt", None])
def test_version_1_samples_load(path):
    """Format version 1 wrote the samples after the values 0.5, 0.25 and 0.75. Never regenerate them."""
    shutil.copytree(ROOT / "tests/samples/v1", ".", dirs_exist_ok=True)
    stopper, model = EarlyStopping(path_to_save=path), torch.nn.Linear(1, 1, bias=False)
    stopper.load_state_dict(torch.load("file-state.pt" if path else "memory-state.pt", weights_only=True))
    stopper.restore(model)
    assert (stopper.best, stopper.check_point, stopper.counter, model.weight.item()) == (0.25, 1, 1, 0.25)


def make_aliased_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("transposed", torch.rand(2, 3).T)
    model.register_buffer("part", model.transposed[0])
    model.register_buffer("flat", model[0].weight.detach().view(-1))
    return model


@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize("path", ["best.pt", "best.safetensors"])
def test_file_restores_without_stopper(path, in_context):
    stopper, model = EarlyStopping(path_to_save=path), make_aliased_model()
    with stopper if in_context else nullcontext():
        stopper.should_stop(0.5, torch.compile(model), 7)
    new_model = nn.DataParallel(make_aliased_model())
    assert restore(new_model, path) == describe(path) == (0.5, 7, "min", True)
    for state in (new_model.module.cpu().state_dict(), stopper.load()):
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
        assert (list(state), state._metadata) == (list(model.state_dict()), model.state_dict()._metadata)
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:900] + bytes([data[900] ^ 1]) + data[901:])
    with pytest.raises(CheckpointError, match="corrupt"):
        restore(make_aliased_model(), path)


def test_safetensors_loader_reads_tied_weights():
    def make_model():
        return nn.Sequential(layer := nn.Linear(3, 3), layer)

    EarlyStopping(path_to_save="best.safetensors").should_stop(1, model := make_model())
    safetensors.torch.load_model(new_model := make_model(), "best.safetensors")
    assert torch.equal(new_model[1].weight, model[0].weight)
    Path("plain").touch()
    assert os.stat("best.safetensors").st_mode == os.stat("plain").st_mode


def test_safetensors_rejects_non_tensor_at_first_save():
    with EarlyStopping(path_to_save="best.safetensors") as stopper, pytest.raises(TypeError, match="'note'"):
        stopper.should_stop(1, {"w": torch.ones(1), "note": "text"})


@pytest.mark.parametrize("entry", [np.ones(2), np.float64(1), {np.int64(1): 1}])
def test_extra_state_that_file_cannot_load_raises_at_first_save(entry):
    model = TiedModel()
    model.extra_state = {"note": entry}
    with pytest.raises(TypeError, match="'_extra_state'"), EarlyStopping(path_to_save="best.pt") as stopper:
        stopper.should_stop(1, model)
        pytest.fail("should_stop did not raise")
    (stopper := EarlyStopping()).should_stop(1, model)
    np.testing.assert_equal(stopper.load()["_extra_state"], model.extra_state)


@pytest.mark.parametrize("path", ["best.npz", "best.pkl", "best.keras"])
def test_suffix_of_other_format_raises(path):
    with pytest.raises(ValueError, match="this saver does not write"):
        EarlyStopping(path_to_save=path)


@pytest.mark.parametrize("container", [lambda state: defaultdict(dict, state), UserDict, MappingProxyType])
def test_mapping_of_any_type_round_trips(container):
    (stopper := EarlyStopping(path_to_save="best.pt")).should_stop(1, container({"w": torch.ones(1)}))
    assert stopper.load() == {"w": 1}


def test_view_is_written_without_its_whole_storage():
    EarlyStopping(path_to_save="best.pt").should_stop(1, {"w": torch.ones(1_000_000)[:2]})
    assert os.path.getsize("best.pt") < 10_000


def test_top_k_average_loads_into_model():
    stopper, model = EarlyStopping(saver=(saver := TopKSaver("top", 3))), nn.BatchNorm1d(1).half()
    for value, marker in [(2, 10_000), (1, 20_000), (3, 60_000)]:
        stopper.should_stop(value, set_marker(model, marker))
    model.load_state_dict(mean := saver.average())
    assert (mean["bias"].dtype, model.bias.item(), model.num_batches_tracked) == (torch.half, 30_000, 20_000)


def test_final_restore_does_not_read_file(monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    with EarlyStopping(path_to_save="best.pt") as stopper:
        stopper.should_stop(1, model := set_marker(nn.Linear(1, 1), 1))
        stopper.should_stop(2, set_marker(model, 2))
    assert model.bias.item() == 1


def test_file_has_crcs_when_torch_option_is_disabled():
    torch.serialization.set_crc32_options(False)
    try:
        EarlyStopping(path_to_save="best.pt").should_stop(1, TiedModel())
        assert torch.serialization.get_crc32_options() is False
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile("best.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("size_limit", [10, 5000, 100_000])
def test_write_failure_raises_os_error(size_limit):
    (stopper := EarlyStopping(path_to_save="best.pt")).should_stop(2, set_marker(nn.Linear(200, 200), 1))
    with limit_file_size(size_limit), pytest.raises(OSError, match=r"File too large.*best\.pt"):
        stopper.should_stop(1, nn.Linear(200, 200))
    assert (os.listdir(), get_markers(stopper.load())) == (["best.pt"], {1})


def test_write_failure_of_safetensors_raises_os_error_with_path():
    (stopper := EarlyStopping(path_to_save="best.safetensors")).should_stop(2, model := nn.Linear(200, 200))
    with limit_file_size(10_000), pytest.raises(OSError, match=r"File too large.*best\.safetensors"):
        stopper.should_stop(1, model)
    assert describe("best.safetensors").value == 2


def test_write_succeeds_on_sequential_mount(sequential_mount):
    EarlyStopping(path_to_save="best.pt").should_stop(2, model := nn.Linear(200, 200))
    assert describe("best.pt").value == 2 and sequential_mount
    assert torch.equal(torch.load("best.pt", weights_only=True)["weight"], model.weight)
