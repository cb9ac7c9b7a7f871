"""The values that a fingerprint samples, in each dtype, layout and grad mode."""

import pytest
import torch
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping
from stopwatch_es.adapters.torch.fingerprints import Fingerprint, FrozenFingerprint, fingerprint_entry


@pytest.mark.parametrize("fingerprint_class", [Fingerprint, FrozenFingerprint])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (16,), (17,), (64, 64), (3, 5, 700)])
def test_sampled_indices_do_not_depend_on_dtype(fingerprint_class, shape):
    """float32 on a CPU is sampled with `take`, and everything else through a view."""
    tensor = torch.randn(shape)
    assert torch.equal(fingerprint_class([tensor]).values, fingerprint_class([tensor.double()]).values)


def test_fingerprint_detects_edit_through_data_in_any_grad_mode():
    parameter = nn.Parameter(torch.ones(41, 3))
    with torch.inference_mode():
        before = Fingerprint([parameter])
    with torch.autocast("cpu"), torch.device("meta"):
        assert Fingerprint([parameter]) == before
    parameter.data.mul_(2)
    assert Fingerprint([parameter]) != before
    assert torch.is_grad_enabled() and not before.values.requires_grad


def test_fingerprint_of_freed_storage_raises_instead_of_reading_it():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        Fingerprint([tensor])


@pytest.mark.parametrize("size", [3, 5000])
def test_entry_fingerprint_uses_values_of_conjugate_view(size):
    tensor = torch.randn(size, dtype=torch.complex64)
    assert fingerprint_entry(tensor.conj()) == fingerprint_entry(tensor.conj().resolve_conj())
    assert fingerprint_entry(tensor.conj()) != fingerprint_entry(tensor)


def test_model_fingerprint_equals_separate_fingerprints():
    model, binding = nn.BatchNorm1d(3), EarlyStopping().binding
    trainable, non_trainable = binding.fingerprint_model(model)
    assert trainable == binding.fingerprint_trainable(model)
    assert non_trainable == binding.fingerprint_non_trainable(model)
    model.running_mean += 1
    assert non_trainable != binding.fingerprint_model(model)[1]
