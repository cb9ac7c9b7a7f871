"""One stopper that is reused for several training runs, such as the folds of a cross-validation."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping
from tests.adapters.torch.helpers import get_markers, set_marker


@pytest.mark.parametrize(
    "scenario", ["epochs start over", "after a stop", "in a new context", "out of epochs"]
)
def test_second_fold_raises_until_reset(scenario):
    def train_fold(marker):
        model = set_marker(nn.Linear(1, 1), marker)
        with stopper if scenario == "in a new context" else nullcontext():
            for epoch, value in enumerate([marker, 8, 9]):
                stopper.should_stop(value, model, epoch if scenario == "epochs start over" else None)

    stopper = EarlyStopping(2 if scenario == "after a stop" else None)
    train_fold(1)
    with pytest.raises(ValueError, match=r"reset\(\)"):
        train_fold(2)
    stopper.reset()
    train_fold(2)
    assert get_markers(stopper.load()) == {2}


def test_second_fold_check_allows_continued_training():
    stopper, model = EarlyStopping(2), set_marker(nn.Linear(1, 1), 1)
    with stopper:
        for value in (1, 2):  # a fresh copy each epoch
            stopper.should_stop(value, model := copy.deepcopy(model))
        assert stopper.should_stop(3, model)
    with stopper:  # continued training, in a wrapper
        assert not stopper.should_stop(0, torch.compile(set_marker(model, 2)))
    stopper.load_state_dict(stopper.state_dict())
    with stopper:  # a resume
        stopper.should_stop(5, model := nn.Linear(1, 1), 0)
    assert get_markers(model) == {2}


def test_reset_leaves_previous_model_unchanged():
    first_model, second_model, stopper = nn.Linear(2, 1), nn.Linear(2, 1), EarlyStopping()
    expected_weight = first_model.weight.detach().clone()
    with stopper:
        stopper.should_stop(0.5, first_model)
    stopper.reset()
    with pytest.warns(UserWarning, match="no model to restore"), stopper:
        stopper.should_stop(0.4, second_model.state_dict())
    assert torch.equal(first_model.weight, expected_weight)
    assert torch.equal(stopper.load()["weight"], second_model.weight)


def test_reset_discards_frozen_keys_of_previous_model():
    first_model, second_model = nn.Linear(2, 1), nn.Linear(2, 1)
    second_model.weight.requires_grad_(False)
    stopper, other_stopper = EarlyStopping(trainable_only=True), EarlyStopping(trainable_only=True)
    stopper.should_stop(0.5, first_model)
    other_stopper.should_stop(0.5, second_model)
    expected_bias = second_model.bias.detach().clone()
    nn.init.zeros_(second_model.bias)
    stopper.reset()
    stopper.load_state_dict(other_stopper.state_dict())
    stopper.restore(second_model)
    assert torch.equal(second_model.bias, expected_bias)
