"""The torch stopper's `model=` option, and its output beside a progress bar."""

import copy
import pickle
import sys

import pytest
from torch import nn
from tqdm import tqdm

from stopwatch_es.adapters.torch import EarlyStopping


def train_with_curve(stopper, model, curve):
    """Set the bias to each epoch's index before its evaluation."""
    for epoch, loss in enumerate(curve):
        nn.init.constant_(model.bias, epoch)
        stopper.should_stop(loss)


@pytest.mark.parametrize("as_dict", [False, True])
def test_model_option_is_saved_and_restored(as_dict):
    model = nn.Linear(1, 1)
    with EarlyStopping(model={"model": model} if as_dict else model) as stopper:
        train_with_curve(stopper, model, [3, 1, 2])
    assert model.bias.item() == 1
    nn.init.zeros_(model.bias)
    stopper.restore()
    assert model.bias.item() == 1


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_resume_with_nothing_left_to_train_restores_model_option(path):
    model = nn.Linear(1, 1)
    train_with_curve(first := EarlyStopping(2, path, model=model), model, [3, 1, 2, 2])
    with EarlyStopping(2, path, model=model) as resumed:
        resumed.load_state_dict(first.state_dict())
    assert model.bias.item() == 1


def test_model_option_is_restored_from_passed_state_dicts():
    model = nn.Linear(1, 1)
    with EarlyStopping(model=model) as stopper:
        for epoch, loss in enumerate([3, 1, 2]):
            nn.init.constant_(model.bias, epoch)
            stopper.should_stop(loss, model.state_dict())
    assert model.bias.item() == 1


def test_resume_from_pickle_with_nothing_left_to_train_restores_model_option():
    stopper = EarlyStopping(model=nn.Linear(1, 1))
    train_with_curve(stopper, stopper.model, [3, 1, 2])
    with pickle.loads(pickle.dumps(stopper)) as resumed:
        assert resumed.model.bias.item() == 2
    assert resumed.model.bias.item() == 1


def test_restore_prefers_evaluated_model_to_model_option():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    expected = first.bias.item()
    stopper = EarlyStopping(model=first)
    for epoch, loss in enumerate([3, 1, 2]):
        nn.init.constant_(second.bias, epoch)
        stopper.should_stop(loss, second)
    stopper.restore()
    assert (first.bias.item(), second.bias.item()) == (expected, 1)


def test_subclass_may_assign_model_before_and_after_init():
    class BoundStopping(EarlyStopping):
        def __init__(self, model):
            self.model = model
            super().__init__()
            assert self.model is model
            self.model = model

    with BoundStopping(model := nn.Linear(1, 1)) as stopper:
        train_with_curve(stopper, model, [3, 1, 2])
    assert model.bias.item() == 1


def test_model_option_survives_reset_and_deepcopy():
    stopper = EarlyStopping(model=nn.Linear(1, 1))
    stopper.reset()
    with copy.deepcopy(stopper) as duplicate:
        train_with_curve(duplicate, duplicate.model, [3, 1, 2])
    assert duplicate.model.bias.item() == 1 and duplicate.model is not stopper.model


@pytest.mark.parametrize("model", [nn.Linear(1, 1).state_dict(), "best.pt"])
def test_model_option_rejects_what_cannot_be_restored(model):
    with pytest.raises(TypeError, match=r"^model "):
        EarlyStopping(model=model)


def test_verbose_line_does_not_share_its_line_with_tqdm_bar(capsys):
    stopper = EarlyStopping(verbose=True)
    for loss in tqdm([2.0, 1.0], file=sys.stdout):
        stopper.should_stop(loss)
    visible_lines = [line.rpartition("\r")[2] for line in capsys.readouterr().out.split("\n")]
    assert [line.partition(":")[0] for line in visible_lines[:2]] == ["step 0", "step 1"]
