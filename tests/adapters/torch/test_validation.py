"""The cost, the references and the random state of the snapshot that is taken during a validation."""

import gc
import types

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from stopwatch_es.adapt import Fit
from stopwatch_es.adapt.randomness import preserve_random_state
from stopwatch_es.adapt.validation_snapshot import ValidationSnapshot
from stopwatch_es.adapters.torch import EarlyStopping, fingerprints
from stopwatch_es.adapters.torch.distributed.saver import DistributedSaver


@pytest.mark.parametrize("value", [0, 2], ids=["improvement", "no improvement"])
def test_validation_takes_one_state_dict_and_two_fingerprints(value, monkeypatch):
    def run_validation(value):
        fit.before_validation(), fit.during_validation()
        fit.observe({"val_loss": value}, fit.stopper.evaluation_count)

    model, calls = torch.nn.Linear(3, 3), []
    (fit := Fit(EarlyStopping, "val_loss")).begin(model)
    run_validation(1)
    model._register_state_dict_hook(lambda *_: calls.append("state_dict"))
    monkeypatch.setattr(
        fingerprints,
        "_sample_values",
        lambda *args, pick=fingerprints._sample_values: calls.append("view") or pick(*args),
    )
    run_validation(value)
    assert sorted(calls) == ["state_dict", *["view"] * 4]  # two tensors, before and during validation
    storage = torch.multiprocessing.reductions.StorageWeakRef(model.weight.untyped_storage())
    model.weight.data = torch.ones(3, 3)
    assert storage.expired()


@pytest.mark.parametrize("replacement", ["swap_tensors", "data"])
@pytest.mark.parametrize("rank", [None, 1])
def test_validation_holds_no_view_of_parameters(replacement, rank):
    model, stopper = nn.Linear(8, 8), EarlyStopping()
    if rank is not None:
        stopper.stage_weights = DistributedSaver(
            stopper.saver, types.SimpleNamespace(rank=rank)
        )._stage_weights
    validation = ValidationSnapshot(stopper)
    for hook in (validation.open, validation.take_snapshot, validation.await_late_metric):
        storage = StorageWeakRef(model.weight.untyped_storage())
        hook(model)
        if replacement == "swap_tensors":
            torch.utils.swap_tensors(model.weight, nn.Parameter(torch.randn(8, 8)))
        else:
            model.weight.data = torch.randn(8, 8)
        gc.collect()
        assert storage.expired()
    validation.close()


@pytest.mark.parametrize(
    ("device_type", "is_initialized", "expected_state"),
    [("mps", None, "before"), ("xpu", True, "before"), ("cuda", True, "before"), ("cuda", False, "after")],
)
def test_random_state_is_preserved_on_initialized_accelerator(
    device_type, is_initialized, expected_state, monkeypatch
):
    """The device module is a fake. `torch.mps` has no `is_initialized`."""
    states = {1: "before"}
    device_module = types.SimpleNamespace(
        is_available=lambda: True,
        get_rng_state=states.__getitem__,
        set_rng_state=lambda state, index: states.update({index: state}),
    )
    if is_initialized is not None:
        device_module.is_initialized = lambda: is_initialized
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_device_module", lambda _: device_module)
        patch.setattr(torch, device_type, device_module)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(device_type))
        patch.setattr(torch.accelerator, "current_device_index", lambda: 1)
        with preserve_random_state([]):
            states[1] = "after"
    assert states == {1: expected_state}
