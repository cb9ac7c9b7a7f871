"""`trainable_only=True`, which excludes frozen parameters from the snapshot."""

import pytest
import torch
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping, module_restore, restore
from tests.adapters.torch.helpers import get_markers, set_marker


def test_trainable_only_excludes_frozen_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1, bias=False))
    model[:2].requires_grad_(False)
    (stopper := EarlyStopping(trainable_only=True)).should_stop(1, torch.compile(set_marker(model, 1)))
    assert list(stopper.load()) == ["1.running_mean", "1.running_var", "1.num_batches_tracked", "2.weight"]
    stopper.restore(set_marker(model, 5))
    assert (get_markers(model[0]), get_markers(model[2])) == ({5}, {1})
    model.requires_grad_(True)  # their values at the best step were not saved
    (resumed := EarlyStopping(trainable_only=True)).load_state_dict(stopper.state_dict())
    for tested_stopper in (stopper, resumed):
        with pytest.raises(ValueError, match=r"0\.weight was not saved"):
            tested_stopper.restore(model)


def test_restore_allows_missing_keys_only_in_trainable_only_file():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
    EarlyStopping(path_to_save="part.pt", trainable_only=True).should_stop(1, model)
    EarlyStopping(path_to_save="short.pt").should_stop(1, model[:1])
    restore(new_model := nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), "part.pt")
    assert new_model[0].bias == model[0].bias
    with pytest.raises(ValueError, match=r"1\.weight was not saved"):
        restore(model, "short.pt")


@pytest.mark.parametrize("resumed", [False, True])
def test_frozen_weight_change_raises_at_next_non_improvement(resumed):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
    (stopper := EarlyStopping(trainable_only=True)).should_stop(2, model)
    stopper.should_stop(1, set_marker(model, 1))
    if resumed:
        state, stopper = stopper.state_dict(), EarlyStopping(trainable_only=True)
        stopper.load_state_dict(state)
        stopper.should_stop(3, model)
    model[1].weight.data += 1  # as an EMA teacher's update does
    with pytest.raises(ValueError, match="trainable_only=False"):
        stopper.should_stop(3, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_frozen_weight_rounding_by_merge_and_unmerge_is_allowed(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 1)).to(dtype)
    frozen_weight = model[:2].requires_grad_(False)[0].weight
    (stopper := EarlyStopping(patience=None, trainable_only=True)).should_stop(1, model)
    initial_weight = frozen_weight.clone()
    for _ in range(50):
        frozen_weight.add_(delta := 0.02 * torch.randn(64, 64).to(dtype)).sub_(delta)
        stopper.should_stop(2, model)
    assert not torch.equal(frozen_weight, initial_weight) and stopper.counter == 50
    frozen_weight.mul_(1.1)
    with pytest.raises(ValueError, match="have changed"):
        stopper.should_stop(2, model)


def test_frozen_key_comparisons_grow_linearly(monkeypatch):
    class CountingKey(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    model, comparisons = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(100))), []
    model[1:].requires_grad_(False)
    (stopper := EarlyStopping(trainable_only=True)).should_stop(1, model)
    monkeypatch.setattr(module_restore, "get_canonical_key", lambda _, key: CountingKey(key))
    stopper.should_stop(2, model)
    assert 100 < len(comparisons) < 1000
