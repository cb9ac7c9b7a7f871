"""Snapshots that reuse the plan and buffers of an earlier one, and their comparison with live weights."""

import importlib
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from stopwatch_es.adapters.torch.formats import COPIER
from tests.support import run_python


def take_snapshot(weights, spare=None):
    if spare is not None:
        spare.release_weights()
    snapshot = COPIER.make_snapshot(weights, spare)
    snapshot.fill()
    return snapshot


def assert_is_copy(snapshot, weights):
    assert type(snapshot.weights) is type(weights) and list(snapshot.weights) == list(weights)
    for key, source in weights.items():
        torch.testing.assert_close(snapshot.weights[key], source.cpu(), rtol=0, atol=0)
        assert snapshot.weights[key].data_ptr() != source.data_ptr()


def test_plan_is_reused_while_only_values_change(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    spare = take_snapshot(model.state_dict())
    monkeypatch.setattr(type(COPIER), "allocate_buffer", lambda *_: pytest.fail("planned again"))
    model[0].weight.data = torch.randn(3, 3)
    snapshot = take_snapshot(model.state_dict(), spare)
    assert snapshot.buffers is spare.buffers
    assert snapshot.weights["0.weight"] is snapshot.weights["2.weight"]
    assert_is_copy(snapshot, model.state_dict())


CHANGES = {  # each takes three 2x2 tensors; returns the new state dict and its number of distinct tensors
    "tie removed": lambda a, b, c: ({"x": a, "y": b, "z": c}, 3),
    "tie added": lambda a, b, c: ({"x": a, "y": a.detach(), "z": a.detach()}, 1),
    "tie moved": lambda a, b, c: ({"x": a, "y": b, "z": b.detach()}, 2),
    "tie transposed": lambda a, b, c: ({"x": a, "y": a.T, "z": c}, 3),
    "tie conjugated": lambda a, b, c: ({"x": a, "y": a.conj(), "z": c}, 3),
    "strides": lambda a, b, c: ({"x": a.T, "y": a.T, "z": c[:1].expand(2, 2)}, 2),
    "broadcastable shape": lambda a, b, c: ({"x": a, "y": a, "z": c[:1]}, 2),
    "dtype": lambda a, b, c: ({"x": a, "y": a, "z": c.to(torch.complex128)}, 2),
    "entry added": lambda a, b, c: ({"x": a, "y": a, "z": c, "w": b}, 3),
    "entry removed": lambda a, b, c: ({"x": a, "y": a}, 1),
    "entry renamed": lambda a, b, c: ({"x": a, "y": a, "w": c}, 2),
    "entries reordered": lambda a, b, c: ({"z": c, "y": a, "x": a}, 2),
    "dict type": lambda a, b, c: (OrderedDict(x=a, y=a, z=c), 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_snapshot_follows_changed_state_dict(change):
    tied, other = torch.randn(2, 2, 2, dtype=torch.complex64)
    original = {"x": tied, "y": tied.detach(), "z": other}
    changed, buffer_count = CHANGES[change](*torch.randn(3, 2, 2, dtype=torch.complex64))
    snapshot = take_snapshot(changed, take_snapshot(original))
    assert_is_copy(snapshot, changed)
    assert len(set(map(id, snapshot.weights.values()))) == len(snapshot.buffers) == buffer_count
    assert_is_copy(take_snapshot(original, snapshot), original)


def check_snapshot_after_device_change():
    importlib.import_module("torch._lazy.ts_backend").init()
    snapshot = None
    for device in ["cpu", "lazy", "cpu", *["cuda", "cpu"] * torch.cuda.is_available()]:
        weights = {key: torch.randn(2, 2).to(device) for key in "xy"}  # lazy tensors all have address 0
        snapshot = take_snapshot(weights, snapshot)
        assert_is_copy(snapshot, weights)


def test_snapshot_follows_changed_device():
    """Run in a subprocess, since the lazy backend can be initialized only once."""
    run_python("-c", f"from {__name__} import *; check_snapshot_after_device_change()")


@pytest.mark.parametrize("entry", [3, [1, 2], torch.eye(2).to_sparse()], ids=["scalar", "list", "sparse"])
def test_snapshot_copies_entry_that_is_no_longer_dense(entry):
    spare = take_snapshot({"x": torch.ones(2), "y": torch.ones(2, 2)})
    snapshot = take_snapshot({"x": torch.zeros(2), "y": entry}, spare)
    torch.testing.assert_close(snapshot.weights, {"x": torch.zeros(2), "y": entry})
    assert entry == 3 if type(entry) is int else snapshot.weights["y"] is not entry


@pytest.mark.parametrize("entry", [{"version": 7}, {"version": 7, "keys": ["bias"]}], ids=["flat", "nested"])
def test_reused_plan_copies_current_metadata(entry):
    model = nn.Linear(2, 2)
    spare, state = take_snapshot(model.state_dict()), model.state_dict()
    state._metadata[""] = entry
    metadata = take_snapshot(state, spare).weights._metadata
    assert type(metadata) is OrderedDict and metadata == {"": entry}
    assert metadata[""] is not entry
    assert "keys" not in entry or metadata[""]["keys"] is not entry["keys"]


def test_filled_snapshot_does_not_reference_live_memory():
    weights = {"x": torch.ones(2)}
    storage = StorageWeakRef(weights["x"].untyped_storage())
    snapshot = take_snapshot(weights, take_snapshot(weights))
    weights.clear()
    assert storage.expired() and snapshot.weights["x"].tolist() == [1, 1]


@pytest.mark.parametrize("make_view", [torch.t, torch.conj, torch._neg_view])
def test_comparison_uses_values_of_view_and_not_its_memory(make_view):
    tensor = torch.randn(3, 3, dtype=torch.complex64)
    view = make_view(tensor)
    assert not COPIER.is_equal(COPIER.copy({"x": tensor}), {"x": view})
    assert COPIER.is_equal(COPIER.copy({"x": view}), {"x": view})


@pytest.mark.parametrize("size", [0, 1, 3, 8])
def test_comparison_treats_identical_nans_as_equal(size):
    weights = {"x": torch.full((size,), torch.nan)}
    assert COPIER.is_equal(COPIER.copy(weights), weights)
