"""Rank scenarios for the stopper's decisions, its restores and resumes, and its errors."""

import os
from math import inf, nan

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from stopwatch_es import MemorySaver, TopKSaver
from stopwatch_es.adapters.torch import EarlyStopping
from tests.adapters.torch.distributed.helpers import (
    RANK,
    WORLD_SIZE,
    assert_epoch_weights,
    broadcast_from_rank_zero,
    is_sharded,
    make_model,
    observe_curve,
    set_epoch_weights,
)
from tests.support import limit_file_size

WRAPPERS = [nn.parallel.DistributedDataParallel, fully_shard]


STOPPER_CREATED_AT_IMPORT = EarlyStopping(2, timeout=60)  # precedes `init_process_group`


def check_mean_value_decides():
    curve = [[5, 4, 3, 0], [1, 4, 7, 0], [3, 4, 5, 0]][RANK]
    assert (
        observe_curve(STOPPER_CREATED_AT_IMPORT, make_model(), curve),
        STOPPER_CREATED_AT_IMPORT.best,
        STOPPER_CREATED_AT_IMPORT.best_step,
    ) == (2, 3, 0)
    stopper = EarlyStopping(None)
    for value in (nan if RANK else 0, inf if RANK else -inf, 1.7e308, 0.1):
        stopper.should_stop(value, epoch=RANK)
    assert repr(stopper.history) == repr([(0, nan), (0, nan), (0, 1.7e308), (0, 0.1)])


def check_non_improvement_uses_one_collective():
    stopper, model = EarlyStopping(path_to_save="best.pt"), make_model()
    stopper.should_stop(1, model)
    with torch.profiler.profile() as profile:
        stopper.should_stop(2, model)
    assert [event.name for event in profile.events() if "gloo:" in event.name] == ["gloo:all_gather"]


def check_subgroups():
    groups = [dist.new_group([0]), dist.new_group(list(range(1, WORLD_SIZE)))]
    with EarlyStopping(group=groups[RANK > 0], path_to_save="best.pt") as stopper:
        stopper.should_stop(RANK, model := set_epoch_weights(nn.Linear(1, 1), min(RANK, 1)))
    assert (stopper.best, model.bias.item()) == ((WORLD_SIZE / 2, 1000) if RANK else (0, 0))
    assert os.path.exists("best.pt") == (RANK < 2)
    with pytest.raises(ValueError, match="not a member"):
        EarlyStopping(group=groups[RANK == 0]).should_stop(1)


def check_stop_restore_and_resume():
    for wrap in WRAPPERS:
        for saver_type in ("memory", "file", "top-k"):
            name = f"{wrap.__name__}-{saver_type}"

            def make_stopper(patience, saver_type=saver_type, name=name):
                return EarlyStopping(
                    patience,
                    name if saver_type == "file" else None,
                    saver=TopKSaver(name, 2) if saver_type == "top-k" else None,
                )

            model = wrap(make_model())
            with make_stopper(2) as stopper:
                assert observe_curve(stopper, model, [5, 4, 3, 3.5, 9, 0]) == 4
            assert_epoch_weights(model.state_dict(), 2)
            assert_epoch_weights(state := stopper.load(), 2)
            assert is_sharded(state["0.weight"]) == (wrap is fully_shard)
            stopper.restore(unwrapped_model := make_model())
            assert_epoch_weights(unwrapped_model.state_dict(), 2)
            assert os.path.exists(name) == (RANK == 0 and saver_type != "memory")

            # Only the sharded weights in memory need every rank to build the state.
            state = stopper.state_dict() if RANK == 0 or name == "fully_shard-memory" else None
            if RANK == 0:
                torch.save(state, f"{name}.state")
            with make_stopper(4) as resumed:
                resumed.load_state_dict(broadcast_from_rank_zero(state))
                assert observe_curve(resumed, model, [9, 9, 0], start=5) == 6
            assert_epoch_weights(model.state_dict(), 2)


def check_resume_with_other_world_size():
    for saver_type in ("memory", "file"):
        name = f"../../../three_ranks/rank0/check_stop_restore_and_resume/fully_shard-{saver_type}"
        stopper, model = EarlyStopping(3, name if saver_type == "file" else None), fully_shard(make_model())
        stopper.load_state_dict(torch.load(f"{name}.state", weights_only=True))
        stopper.restore(model)
        assert_epoch_weights(model.state_dict(), 2)
        assert observe_curve(stopper, model, [9]) == 0


def check_resume_with_newer_file():
    stopper, model = EarlyStopping(path_to_save="best.pt"), make_model()
    observe_curve(stopper, model, [5])
    state = stopper.state_dict()
    observe_curve(stopper, model, [4], start=1)
    (resumed := EarlyStopping(path_to_save="best.pt")).load_state_dict(state)
    assert (resumed.best, resumed.check_point) == (4, 1)
    if RANK == 0:
        os.remove("best.pt")
    for failing_call in (resumed.load, lambda: resumed.load_state_dict(state)):
        with pytest.raises(OSError, match=r"best\.pt"):
            failing_call()


def check_errors_reach_every_rank():
    stopper, model = EarlyStopping(path_to_save="best.pt"), make_model(5000)
    with pytest.raises(TypeError, match="real number"):
        stopper.should_stop("bad" if RANK == 1 else 1, model)
    with pytest.raises(ValueError, match="some ranks passed a model"):
        stopper.should_stop(1, model if RANK else None)
    with pytest.raises(RuntimeError, match="different points"):
        stopper.should_stop(1, model) if RANK else stopper.load_state_dict(stopper.state_dict())
    with limit_file_size(100_000):
        with pytest.raises(OSError, match=r"best\.pt"):
            stopper.should_stop(1, model)
        assert stopper.history == []
        with pytest.raises(OSError, match=r"best\.pt"), stopper:
            stopper.should_stop(1, model)
    with pytest.raises(ValueError, match="cannot use distributed=False"):
        EarlyStopping(distributed=False).should_stop(1, fully_shard(make_model()))


def check_validation_on_one_rank():
    model = make_model()
    with EarlyStopping(2) as stopper:
        assert observe_curve(stopper, model, [value if RANK == 1 else None for value in (2, 1, 3, 3)]) == 3
        with pytest.raises(TypeError, match="real number"):
            stopper.should_stop(None, model)
    assert stopper.best == 1
    assert_epoch_weights(model.state_dict(), 1)


def check_components_and_strided_buffer():
    for wrap in WRAPPERS:
        model = wrap(make_model())
        (strided_module := nn.Module()).register_buffer(
            "one", torch.arange(5.0)[None, :][:, 4] + RANK
        )  # its stride is 5
        components = {
            "model": model,
            "odd": strided_module,
            "schedule": torch.amp.GradScaler("cpu", init_scale=2.0),
        }
        (saver := MemorySaver()).wants = lambda record: record.step == 0
        with EarlyStopping(saver=saver) as stopper:
            for epoch in range(2):
                set_epoch_weights(model, epoch)
                stopper.should_stop(epoch, components)
        assert_epoch_weights(model.state_dict(), 0)
        assert strided_module.one == 4


def check_call_on_one_rank_times_out():
    used_stopper = EarlyStopping(timeout=3)
    dist.barrier()
    used_stopper.should_stop(1)
    if RANK == 0:  # the other ranks wait in the barrier, as they would in their next backward pass
        for stopper in (used_stopper, EarlyStopping(timeout=1)):
            with pytest.raises(RuntimeError, match=r"timeout=\d seconds.*distributed=False"):
                stopper.should_stop(1)
        assert observe_curve(EarlyStopping(1, distributed=False), make_model(), [1, 2]) == 1
