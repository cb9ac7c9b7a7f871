"""The torch stopper's interface: `should_stop`, `load`, the context manager and the options."""

import numpy as np
import pytest
import torch
from torch import nn

from stopwatch_es import NoCheckpointError
from stopwatch_es.adapters.torch import EarlyStopping
from tests.adapters.torch.helpers import TiedModel, get_markers, set_marker
from tests.support import (
    TwoMethodSaver,
)


def test_loop_stops_and_loads_best_weights(stopper):
    model = TiedModel()
    with pytest.raises(NoCheckpointError):
        _ = stopper.check_point
    for epoch, loss in enumerate([3, 1, 2, 2, 0], 1):
        if stopper.should_stop(loss, set_marker(model, epoch), epoch):
            break
    assert (epoch, stopper.check_point) == (4, 2)
    state = stopper.load()
    assert state._metadata == model.state_dict()._metadata
    assert state["first.weight"].data_ptr() == state["module.weight"].data_ptr()
    model.load_state_dict(state)
    assert get_markers(model) == {2}
    set_marker(model, 9)
    assert get_markers(stopper.load(weights_only=True)) == {2}


def test_context_restores_unless_body_raises(stopper):
    model = TiedModel()
    with pytest.raises(KeyError), stopper:
        stopper.should_stop(1, set_marker(model, 1))
        raise KeyError(set_marker(model, 2))
    assert get_markers(model) == {2}
    with stopper:
        stopper.should_stop(2, model)
    assert get_markers(model) == {1}


def test_context_warns_without_saved_weights():
    with pytest.warns(UserWarning, match="keeps its last weights"), EarlyStopping() as stopper:
        stopper.should_stop(float("nan"), model := set_marker(TiedModel(), 1))
        set_marker(model, 2)
    assert get_markers(model) == {2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8], ids=str
)
def test_should_stop_accepts_loss_tensor(dtype):
    stopper = EarlyStopping()
    stopper.should_stop(torch.ones(1, dtype=dtype, requires_grad=dtype.is_floating_point) * 2)
    assert (type(stopper.best), stopper.best) == (float, 2)


def test_should_stop_accepts_step_or_epoch():
    model, stopper = nn.Linear(2, 1), EarlyStopping()
    stopper.should_stop(0.5, model, step=3)
    assert stopper.best_step == 3
    stopper.should_stop(0.4, model, epoch=5)
    assert stopper.best_step == 5
    with pytest.raises(TypeError, match="epoch=6 and step=60"):
        stopper.should_stop(0.3, model, 6, step=60)


def test_misuse_raises_with_hint():
    for invalid_call in (
        lambda: EarlyStopping().should_stop(TiedModel(), 0.9),
        lambda: EarlyStopping(eps=0.1),
    ):
        with pytest.raises(TypeError, match='mode="max", min_delta=eps'):
            invalid_call()
    with pytest.raises(TypeError, match="Module or a state dict, got int"):
        EarlyStopping().should_stop(0.9, 3)
    with pytest.raises(ValueError, match="not both"):
        EarlyStopping(3, "best.pt", saver=TwoMethodSaver())


def test_load_applies_template():
    model, stopper = nn.Linear(2, 1), EarlyStopping()
    stopper.should_stop(0.5, model)
    template = {name: np.zeros_like(tensor.numpy()) for name, tensor in model.state_dict().items()}
    for weights in (stopper.load(template), stopper.load(like=template), stopper.load(True, like=template)):
        assert isinstance(weights["weight"], np.ndarray)
        assert weights["weight"].tolist() == model.weight.tolist()
    with pytest.raises(TypeError, match="like="):
        stopper.load(template, like=template)


def test_load_accepts_weights_only():
    model, stopper = nn.Linear(2, 1), EarlyStopping()
    stopper.should_stop(0.5, model)
    for weights in (stopper.load(True), stopper.load(False), stopper.load(weights_only=True)):
        torch.testing.assert_close(weights, model.state_dict())


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_state_dict_round_trips_with_weights_only(path):
    (stopper := EarlyStopping(2, path)).should_stop(1, set_marker(TiedModel(), 1))
    stopper.should_stop(float("nan"), TiedModel())
    torch.save(stopper.state_dict(), "state.pt")
    (resumed := EarlyStopping(2, path)).load_state_dict(torch.load("state.pt", weights_only=True))
    assert (resumed.should_stop(2, TiedModel()), get_markers(resumed.load())) == (True, {1})


def test_saver_wants_can_be_set_on_instance():
    (saver := TwoMethodSaver()).wants = lambda record: True
    stopper = EarlyStopping(saver=saver)
    stopper.should_stop(1, set_marker(TiedModel(), 1)), stopper.should_stop(2, set_marker(TiedModel(), 2))
    assert get_markers(saver.load()) == {2}


def test_missing_process_group_raises_with_several_processes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="one of 2 processes"):
        EarlyStopping().should_stop(1)
    assert not EarlyStopping(distributed=False).should_stop(1)


def test_verbose_prints_status(capsys):
    stopper = EarlyStopping(3, verbose=True)
    stopper.should_stop(0.5, epoch=1), stopper.should_stop(0.75, epoch=2)
    assert capsys.readouterr().out.splitlines()[1] == "step 2: value 0.75, best 0.5 at step 1, 1 of 3 misses"
    with pytest.raises(TypeError, match="real number"):
        stopper.should_stop(None)
