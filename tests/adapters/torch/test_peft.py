"""PEFT models whose base weights or configuration change during training."""

import peft
import pytest
import torch
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping, restore


def make_base_model(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 32)).to(dtype)


def make_lora_model(dtype):
    return peft.get_peft_model(make_base_model(dtype), peft.LoraConfig(r=4, target_modules=["0", "2"]))


def train_steps(model, step_count, after_step):
    """Fit a fixed random target, and call `after_step(step)` while the gradients are still set."""
    generator = torch.Generator().manual_seed(1)
    inputs, targets = torch.randn(2, 16, 32, generator=generator).to(next(model.parameters()).dtype)
    optimizer = torch.optim.Adam(
        [parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01
    )
    for step in range(step_count):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        after_step(step)


def train_with_merges(model, step_count):
    train_steps(model, step_count, lambda _: (model.merge_adapter(), model.unmerge_adapter()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("in_dict", [False, True])
def test_lora_merge_at_every_step_restores_best_adapter(dtype, in_dict):
    model, stopper = make_lora_model(dtype), EarlyStopping(patience=None)
    argument = {"model": model} if in_dict else model
    layer = model.base_model.model[0]
    train_with_merges(model, 5)
    stopper.should_stop(1, argument)
    best_base, best_adapter = layer.weight.clone(), layer.lora_B["default"].weight.clone()
    train_with_merges(model, 300)
    stopper.should_stop(2, argument)
    stopper.restore(argument)
    assert not torch.equal(layer.weight, best_base)
    assert torch.equal(layer.lora_B["default"].weight, best_adapter)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("change", ["merge", "fold", "fold and retrain", "fold one layer", "other layer"])
def test_lora_base_weight_change_raises(dtype, change):
    model, stopper = make_lora_model(dtype), EarlyStopping(patience=None)
    layers = model.base_model.model
    train_with_merges(model, 30)
    stopper.should_stop(1, model)
    train_with_merges(model, 5)
    if change == "merge":
        model.merge_adapter()
    elif change == "other layer":
        layers[3].weight.mul_(1.1)
    else:
        for layer in [layers[2]] if change == "fold one layer" else [layers[0], layers[2]]:
            layer.weight.add_(layer.get_delta_weight("default").detach())
            layer.reset_lora_parameters("default", True)
    if change == "fold and retrain":
        train_with_merges(model, 35)
    with pytest.raises(ValueError, match="have changed; pass trainable_only=False"):
        stopper.should_stop(2, model)


@pytest.mark.filterwarnings("ignore:The following rank_pattern keys", "ignore:Initializing zero-element")
@pytest.mark.parametrize("source", ["memory", "best.pt", "best.safetensors", "state_dict"])
@pytest.mark.parametrize(("best_step", "max_rank"), [(3, 16), (12, 16), (27, 2)])
def test_adalora_export_matches_best_weights(source, best_step, max_rank):
    schedule = {"init_r": 8, "target_r": 1, "tinit": 5, "tfinal": 5, "total_step": 30, "deltaT": 5}
    model = peft.get_peft_model(make_base_model(), peft.AdaLoraConfig(target_modules=["0", "2"], **schedule))
    stopper = EarlyStopping(patience=None, path_to_save=source if "." in source else None)
    inputs, outputs = torch.randn(4, 32), []

    def evaluate_model(step):
        model.base_model.update_and_allocate(step)
        outputs.append(model.base_model.model(inputs).detach())
        stopper.should_stop(abs(step - best_step), model, step)

    train_steps(model.base_model.model, 30, evaluate_model)
    if source == "state_dict":
        model.save_pretrained("last")  # removes the adapter's name from the keys of rank_pattern
        state, stopper = stopper.state_dict(), EarlyStopping(patience=None)
        stopper.load_state_dict(state)
    if "." in source:
        restore(model, source)
    else:
        stopper.restore(model)
    model.save_pretrained("adapter")
    exported = peft.PeftModel.from_pretrained(make_base_model(), "adapter").base_model.model
    torch.testing.assert_close(exported(inputs), outputs[best_step])
    assert sum(len(exported[index].lora_E["default"]) for index in (0, 2)) <= max_rank


def test_slowly_growing_adapter_is_not_mistaken_for_fold():
    """A slow, steady delta gives the most rounding error, since the errors of successive merges correlate."""
    torch.manual_seed(0)
    base_model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(60))).to(torch.bfloat16)
    model = peft.get_peft_model(base_model, peft.LoraConfig(r=4, target_modules=r"\d+"))
    (stopper := EarlyStopping(patience=None)).should_stop(1, model)
    layers = list(model.base_model.model)
    with torch.no_grad():
        for layer in layers:
            nn.init.normal_(layer.lora_B["default"].weight, std=0.15)
        weights = torch.stack([layer.weight for layer in layers])
        deltas = torch.stack([layer.get_delta_weight("default") for layer in layers])
        for fraction in torch.linspace(0, 1, 3000):
            weights.add_(fraction * deltas).sub_((fraction * deltas).to(weights.dtype))  # as PEFT does
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.copy_(weight)
    assert not stopper.should_stop(2, model) and stopper.counter == 1
