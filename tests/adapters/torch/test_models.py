"""Models with unusual parameters: quantized, sparse, lazy, pruned, partitioned, or on a lazy device."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from stopwatch_es import Monitor
from stopwatch_es.adapters.torch import EarlyStopping
from tests.adapters.torch.helpers import get_markers, set_marker
from tests.support import (
    run_python,
)


@pytest.mark.filterwarnings("ignore")  # eager quantization is deprecated
def test_quantized_sparse_and_channels_last_tensors_are_restored(stopper):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.register_buffer(
        "image", torch.rand(1, 2, 3, 4).to(torch.bfloat16, memory_format=torch.channels_last)
    )
    expected_model = copy.deepcopy(model)
    stopper.should_stop(1, model)
    model[0].set_weight_bias(model[0].weight(), torch.full((4,), 9.0))
    model.sparse.mul_(0), model.image.mul_(0)
    stopper.restore(model)
    assert torch.equal(model(torch.ones(1, 4)), expected_model(torch.ones(1, 4)))
    assert torch.equal(model.sparse.to_dense(), torch.eye(2)) and torch.equal(
        model.image, expected_model.image
    )


def test_lazy_module_is_restored_but_not_saved_uninitialized():
    stopper = EarlyStopping()
    with pytest.raises(ValueError, match="lazy and never run"):
        stopper.should_stop(1, nn.LazyLinear(2))
    stopper.should_stop(1, set_marker(nn.Linear(3, 2), 1))
    stopper.restore(lazy_model := nn.LazyLinear(2))
    assert get_markers(lazy_model) == {1}


def test_inference_mode_tensors_are_saved_and_restored():
    stopper, model = EarlyStopping(), nn.Linear(1, 1)
    with torch.inference_mode():
        stopper.should_stop(4, model), stopper.should_stop(3, model)
    stopper.should_stop(2, model)  # reuses a buffer that was allocated in inference mode
    with torch.inference_mode():
        model.register_buffer("cache", torch.zeros(1))
        stopper.should_stop(1, set_marker(model, 1))
        set_marker(model, 5)
    stopper.restore(model)
    assert get_markers(model) == {1}


@pytest.mark.parametrize(("stage_count_at_best", "stage_count_at_end"), [(0, 1), (1, 1), (1, 2), (0, 2)])
def test_pruning_after_best_step_restores_best_outputs(stage_count_at_best, stage_count_at_end):
    def apply_stages(stages):
        for stage in stages:
            prune.remove(model, "weight") if stage else prune.l1_unstructured(model, "weight", 0.5)

    model, inputs = nn.Linear(4, 4), torch.ones(4)
    apply_stages(range(stage_count_at_best))
    with EarlyStopping() as stopper:
        stopper.should_stop(1, model)
        best_outputs = model(inputs)
        set_marker(model, 5)
        apply_stages(range(stage_count_at_best, stage_count_at_end))
    assert torch.equal(model(inputs), best_outputs)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("trainable_only", [False, True])
def test_bitsandbytes_layers_are_restored(bits, trainable_only):
    layers = importlib.import_module("bitsandbytes").nn

    def make_model(seed):
        torch.manual_seed(seed)
        if bits == 4:
            frozen_layer = layers.Linear4bit(64, 64, compute_dtype=torch.float32)
        else:
            frozen_layer = layers.Linear8bitLt(64, 64, has_fp16_weights=False)
        (model := nn.Sequential(frozen_layer.requires_grad_(False), nn.Linear(64, 1)).to("cpu"))(inputs)
        return model

    inputs = torch.ones(2, 64)
    model, other_model = make_model(0), make_model(0 if trainable_only else 1)
    with EarlyStopping(path_to_save="best.pt", trainable_only=trainable_only) as stopper:
        stopper.should_stop(1, model)
        best_outputs = model(inputs)
        stopper.should_stop(2, nn.Sequential(model[0], set_marker(model[1], 5)))
    set_marker(other_model[1], 5)
    stopper.restore(other_model)
    assert torch.equal(model(inputs), best_outputs) and torch.equal(other_model(inputs), best_outputs)
    assert (list(stopper.load()) == ["1.weight", "1.bias"]) == trainable_only


def test_conjugate_views_are_not_treated_as_tied():
    complex_tensor = torch.tensor([1 + 2j])
    state = {
        "a": complex_tensor.imag,
        "b": complex_tensor.conj().imag,
        "c": complex_tensor,
        "d": complex_tensor.conj(),
    }
    (stopper := EarlyStopping()).should_stop(1, state)
    assert [value.item() for value in stopper.load().values()] == [2, -2, 1 + 2j, 1 - 2j]


def check_snapshots_on_lazy_device():
    importlib.import_module("torch._lazy.ts_backend").init()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to("lazy")
    expected = {key: value.cpu().tolist() for key, value in model.state_dict().items()}
    for monitor, device in [(EarlyStopping(), "cpu"), (Monitor(), "lazy")]:
        monitor.should_stop(1, model.state_dict())
        assert {key: value.cpu().tolist() for key, value in monitor.load().items()} == expected
        assert (monitor.load()["0.bias"].device.type, monitor.saver.load()["0.bias"].is_cpu) == (device, True)

    class ExtraStateLinear(nn.Linear):
        def get_extra_state(self):
            return self.tensors

        def set_extra_state(self, state):
            self.tensors = state

    class Average:
        state_dict, load_state_dict = ExtraStateLinear.get_extra_state, ExtraStateLinear.set_extra_state

    components = {
        "model": ExtraStateLinear(1, 1).to("lazy"),
        "emptied": ExtraStateLinear(1, 1).to("lazy"),
        "average": Average(),
    }
    for name, component in components.items():
        component.tensors = [torch.ones(1).to("lazy"), torch.ones(1)][: 1 if name == "emptied" else 2]
    with EarlyStopping() as stopper:
        stopper.should_stop(1, components)
        components["emptied"].tensors = []
    devices = [[tensor.device.type for tensor in component.tensors] for component in components.values()]
    assert devices == [["lazy", "cpu"], ["lazy"], ["lazy", "cpu"]]


def test_lazy_device_without_data_pointers_is_supported():
    """The lazy backend can be initialized only once per process. It also replaces a GPU for `Monitor`."""
    run_python("-c", f"from {__name__} import *; check_snapshots_on_lazy_device()")


def test_zero_3_parameters_on_nvme_raise():
    """The parameter has DeepSpeed's attributes, since only the tests in tests/deepspeed install it."""
    model = nn.Linear(1, 1)
    vars(model.weight).update(ds_id=0, nvme_swapper=object())
    with pytest.raises(ValueError, match=r"ZeRO-3 .* offload_param\.device='nvme'"):
        EarlyStopping().should_stop(float("nan"), nn.Sequential(model))
