"""A dict of several components, such as models, optimizers and plain values, in place of one model."""

import copy

import pytest
import torch
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping, restore
from tests.adapters.torch.helpers import set_marker


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_components_are_saved_and_restored(path):
    def make_components():
        generator, discriminator = nn.Linear(2, 1), torch.compile(nn.Linear(1, 1), backend="eager")
        return {
            "g": generator,
            "d": discriminator,
            "optimizer": torch.optim.Adam([*generator.parameters(), *discriminator.parameters()]),
        }

    def train_step(components):
        components["d"](components["g"](torch.ones(2))).backward()
        components["optimizer"].step()

    def get_states(components):
        return [
            components["g"].state_dict(),
            components["d"].state_dict(),
            components["optimizer"].state_dict()["state"],
        ]

    components = make_components()
    with EarlyStopping(path_to_save=path) as stopper:
        for value in (2, 1, 3):
            train_step(components)
            stopper.should_stop(value, dict(components))
            if stopper.is_best:
                best_states = copy.deepcopy(get_states(components))
    for _ in range(2):  # training after a restore does not modify the snapshot
        torch.testing.assert_close(get_states(components), best_states)
        train_step(components)
        stopper.restore(components)
    if path:
        assert list(torch.load(path, weights_only=True)["d"]) == ["weight", "bias"]
        restore(new_components := make_components(), path)
        torch.testing.assert_close(get_states(new_components), best_states)


@pytest.mark.parametrize("change", ["a group", "a name"])
def test_components_change_raises_at_next_non_improvement(change):
    components = {"model": (model := nn.Linear(1, 1)), "optimizer": torch.optim.SGD([model.weight], 0.1)}
    (stopper := EarlyStopping()).should_stop(1, components)
    if change == "a group":
        components["optimizer"].add_param_group({"params": [model.bias]})
    else:
        components["average"] = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="other names or parameter groups"):
        stopper.should_stop(2, components)


@pytest.mark.parametrize(
    "component", [nn.Parameter(torch.ones(())), [nn.Linear(1, 1)], {"w": torch.ones(2)}, object()]
)
def test_component_that_cannot_be_restored_raises(component):
    with pytest.raises(TypeError, match="'part' cannot be restored"):
        EarlyStopping().should_stop(1, {"model": nn.Linear(1, 1), "part": component})


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_plain_values_are_loaded_but_not_restored(path):
    model, losses = nn.Linear(1, 1), []
    with EarlyStopping(path_to_save=path) as stopper:
        for epoch, value in enumerate([2, 1, 3]):
            losses.append(value)
            loss = set_marker(model, epoch)(torch.ones(1)).sum()
            plain_values = {
                "epoch": epoch,
                "losses": losses,
                "loss": loss,
                "random": torch.get_rng_state(),
                epoch: None,
            }
            stopper.should_stop(value, {"model": model, **plain_values})
    best_state = torch.load(path) if path else stopper.load()
    assert (model.bias.item(), best_state["epoch"], best_state["losses"], best_state["loss"]) == (
        1,
        1,
        [2, 1],
        2,
    )
