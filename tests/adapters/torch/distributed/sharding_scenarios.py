"""Rank scenarios for models that FSDP1 or FSDP2 shards."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import fully_shard

from stopwatch_es.adapt import Fit
from stopwatch_es.adapters.torch import EarlyStopping, restore
from tests.adapters.torch.distributed.helpers import (
    RANK,
    WORLD_SIZE,
    assert_epoch_weights,
    is_sharded,
    make_model,
    set_epoch_weights,
)


def check_unsupported_sharding_raises_on_every_rank():
    model = make_model()
    model[2].bias.data += RANK == WORLD_SIZE - 1
    with pytest.raises(ValueError, match="different parameters"):
        EarlyStopping().should_stop(1, model)
    for use_orig_params in (False, True):
        inner_module = nn.Linear(4, 4)
        wrapper = fsdp.FullyShardedDataParallel(
            inner_module, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(ValueError, match="inside an FSDP1 wrapper"):
            EarlyStopping().should_stop(1, inner_module)
        with torch.no_grad(), EarlyStopping() as stopper:
            best_outputs = wrapper(torch.ones(4))
            stopper.should_stop(1, wrapper)
            for parameter in wrapper.parameters():
                parameter += 1
        assert torch.equal(wrapper(torch.ones(4)), best_outputs)


def check_gathered_weights_are_offloaded():
    """On a CPU, only the offloading that is requested from torch can be observed."""
    wrapper = fsdp.FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    assert bool(EarlyStopping().binding.capture(wrapper)) == (RANK == 0)
    state_dict_configs = []
    wrapper.compute_device = torch.device("cuda")
    wrapper.state_dict = lambda: (
        state_dict_configs.append(wrapper.get_state_dict_type(wrapper).state_dict_config) or {}
    )
    wrapper.load_state_dict = lambda *_, **__: SimpleNamespace(unexpected_keys=wrapper.state_dict())
    with EarlyStopping() as stopper:
        stopper.should_stop(1, wrapper), stopper.should_stop(2, wrapper)
    assert {config.offload_to_cpu for config in state_dict_configs} == {True}

    offloaded_ids, loaded_shards = set(), []
    for path in (None, "best.pt"):
        model = fully_shard(make_model())
        model._register_load_state_dict_pre_hook(
            lambda state, *_: loaded_shards.extend(filter(is_sharded, state.values()))
        )
        with pytest.MonkeyPatch.context() as patch, EarlyStopping(path_to_save=path) as stopper:
            patch.setattr(type(model[0].weight), "cpu", lambda shard: offloaded_ids.add(id(shard)) or shard)
            stopper.should_stop(1, model)
        assert loaded_shards and set(map(id, loaded_shards)) <= offloaded_ids


def check_fsdp1_gathers_only_trainable_weights():
    def record_all_gather(tensors, *args, all_gather=dist.all_gather, **options):
        gathered_sizes.append(sum(map(len, tensors)))
        return all_gather(tensors, *args, **options)

    def wrap_module(module):
        return fsdp.FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)

    torch.manual_seed(0)
    adapter, base = wrap_module(nn.Linear(50, 3)), nn.Linear(50, 50).requires_grad_(False)
    model = wrap_module(nn.Sequential(nn.BatchNorm1d(50), wrap_module(nn.Sequential(base, adapter))))
    optimizer, inputs, outputs = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 50), []
    (fit := Fit(EarlyStopping, "val_loss", trainable_only=True)).begin(model)
    for step, value in enumerate([2, 1, 3]):
        optimizer.zero_grad(), model.train()(inputs).square().mean().backward(), optimizer.step()
        fit.before_validation()
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            outputs.append(model.eval()(inputs))
            gathered_sizes = []
            patch.setattr(dist, "all_gather", record_all_gather)
            fit.during_validation(), fit.observe({"val_loss": value}, step)
        assert 0 < sum(gathered_sizes) < 500 or not fully_shard  # the base has 2,550 values
    fit.end()
    with torch.no_grad():
        torch.testing.assert_close(model(inputs), outputs[1])


def check_shards_swapped_for_validation():
    for path in (None, "../../best.safetensors"):
        fit = Fit(EarlyStopping, "val_loss", path_to_save=path)
        fit.begin(model := fully_shard(make_model()))
        for step, value in enumerate([3, 2, 1, 4]):
            set_epoch_weights(model, 50 + step)
            fit.before_validation()
            set_epoch_weights(model, step)
            fit.during_validation()
            set_epoch_weights(model, 50 + step)
            fit.observe({"val_loss": value}, step)
        fit.end()
        assert_epoch_weights(model.state_dict(), 2)
    restore(new_model := fully_shard(make_model()), path)
    assert_epoch_weights(new_model.state_dict(), 2)


def check_tensor_subclass_shards():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16 * WORLD_SIZE, bias=False) for _ in range(3)))
    expected = [parameter.tolist() for parameter in model.parameters()]
    convert_to_float8_training(
        model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    )
    for path in (None, "best.pt"):
        with EarlyStopping(path_to_save=path) as stopper:
            stopper.should_stop(1, model if path else fully_shard(model))
            for parameter in model.parameters():
                parameter.data.mul_(0)
        assert [(parameter.full_tensor() + 0).tolist() for parameter in model.parameters()] == expected
