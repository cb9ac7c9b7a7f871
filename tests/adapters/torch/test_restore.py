"""Restoring into plain and wrapped models, and rejecting models that do not match the snapshot."""

import pytest
import torch
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping
from tests.adapters.torch.helpers import TiedModel, get_markers, set_marker


def compile_child(model):
    model.norm = torch.compile(model.norm)
    return model


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, nn.DataParallel, compile_child, lambda model: torch.compile(nn.DataParallel(model))],
)
def test_wrapped_model_saves_canonical_keys(wrap):
    stopper, wrapped_model, unwrapped_model = (
        EarlyStopping(path_to_save="best.pt"),
        wrap(TiedModel()),
        TiedModel(),
    )
    stopper.should_stop(1, set_marker(wrapped_model, 1))
    state = torch.load("best.pt", weights_only=True)
    unwrapped_model.load_state_dict(state)
    assert (get_markers(unwrapped_model), state._metadata) == ({1}, unwrapped_model.state_dict()._metadata)
    for model in (wrapped_model, unwrapped_model):
        stopper.restore(set_marker(model, 5))
        assert get_markers(model) == {1}


def test_averaged_model_keeps_module_prefix():
    (stopper := EarlyStopping()).should_stop(1, model := torch.optim.swa_utils.AveragedModel(nn.Linear(1, 1)))
    assert list(stopper.load()) == list(model.state_dict())


def test_state_dict_argument_restores_into_compiled_model():
    (stopper := EarlyStopping()).should_stop(
        1, set_marker(model := torch.compile(TiedModel()), 1).state_dict()
    )
    stopper.restore(set_marker(model, 5))
    assert get_markers(model) == {1}


def test_restore_keeps_optimizer_attached():
    model = set_marker(nn.Linear(1, 1), 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    (stopper := EarlyStopping()).should_stop(1, model)
    stopper.restore(set_marker(model, 5))
    model(torch.ones(1)).backward()
    optimizer.step()
    assert get_markers(model) == {0}


@pytest.mark.parametrize(
    ("last_layer", "message"),
    [
        (nn.Linear(1, 2), "1.weight was saved with shape"),
        (nn.ReLU(), "not in the model"),
        (nn.BatchNorm1d(1), "not saved"),
    ],
)
def test_restore_validates_before_modifying_model(last_layer, message):
    (stopper := EarlyStopping()).should_stop(
        1, set_marker(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), 1)
    )
    mismatched_model = set_marker(nn.Sequential(nn.Linear(1, 1), last_layer), 5)
    with pytest.raises(ValueError, match=message):
        stopper.restore(mismatched_model)
    assert get_markers(mismatched_model) == {5}


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.Linear(1, 2), "saved with shape"),
        (nn.ReLU(), "not in the model"),
        (nn.BatchNorm1d(1), "not saved"),
    ],
)
def test_model_change_raises_at_next_non_improvement(layer, cause, in_dict, resumed):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    argument = {"model": model} if in_dict else model
    (stopper := EarlyStopping()).should_stop(2, argument)
    if resumed:
        stopper.load_state_dict(stopper.state_dict())
        stopper.should_stop(3, argument)
    model[1] = layer
    with pytest.raises(ValueError, match=f"has changed since best_step=0.*{cause}"):
        stopper.should_stop(3, argument)
    assert not stopper.should_stop(1, argument) and not stopper.should_stop(
        3, argument
    )  # the new best matches


def test_restore_raises_for_entry_that_module_does_not_load():
    class ScaledModule(nn.Module):
        scale = torch.ones(1)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "scale"] = self.scale

    (stopper := EarlyStopping()).should_stop(1, model := ScaledModule())
    stopper.restore(model)
    model.scale = torch.zeros(1)
    with pytest.raises(ValueError, match="saves scale and does not load it"):
        stopper.restore(model)


def test_restore_updates_deepspeed_master_weights():
    """The engine is a fake with DeepSpeed's attribute names, since the tests do not install DeepSpeed."""

    class DeepSpeedEngine(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = nn.Linear(2, 1, bias=False)
            self.module.weight.set_full_hp_param = master_weight.copy_

    master_weight = torch.zeros(1, 2)
    (stopper := EarlyStopping()).should_stop(1, engine := DeepSpeedEngine())
    nn.init.zeros_(engine.module.weight)
    stopper.restore(engine)
    assert master_weight.any() and torch.equal(master_weight, stopper.load()["weight"])
