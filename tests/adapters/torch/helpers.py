"""Models and saver options that the torch adapter's tests share."""

from torch import nn

from stopwatch_es import TopKSaver
from tests.support import (
    TwoMethodSaver,
)

SAVER_OPTIONS = {
    "memory": dict,
    "file": lambda: {"path_to_save": "최고 best.pt"},
    "top-k": lambda: {"saver": TopKSaver("top", 2)},
    "user": lambda: {"saver": TwoMethodSaver()},
}


class TiedModel(nn.Module):
    """A model with buffers, tied weights, extra state, and a child that is named `module`."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.module = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.module.weight = self.first.weight
        self.extra_state = {"epochs": [0]}

    def forward(self, inputs):
        return self.module(self.norm(self.first(inputs)))

    def get_extra_state(self):
        return self.extra_state

    def set_extra_state(self, state):
        self.extra_state = state


def set_marker(model, marker):
    """Fill every state dict entry of `model` with `marker`, and return `model`."""
    for value in model.state_dict().values():
        if isinstance(value, dict):
            value["epochs"][0] = marker
        else:
            value.fill_(marker)
    return model


def get_markers(model):
    """Return the set of all values in a model or a state dict."""
    state = model.state_dict() if isinstance(model, nn.Module) else model
    return {
        element
        for entry in state.values()
        for element in (entry["epochs"] if isinstance(entry, dict) else entry.flatten().tolist())
    }
