"""ZeRO-3 in a plain loop. Each function runs on every rank."""

from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist

from stopwatch_es import TopKSaver
from stopwatch_es.adapters.torch import EarlyStopping, restore
from tests.adapters.torch.distributed.helpers import RANK, broadcast_from_rank_zero
from tests.deepspeed.helpers import (
    BEST_INDEX,
    VALUES,
    WIDTH,
    Network,
    assert_full_state,
    assert_restored,
    compute_outputs,
    deepspeed,
    forbid_gather,
    get_shared_directory,
    make_config,
    make_engine,
    run_step,
)
from tests.support import TwoMethodSaver


def train_past_best(engine, stopper, model=None):
    """Train for one step after the best, passing `model` or else `engine`. Return the best's outputs."""
    outputs = []
    for value in VALUES[: BEST_INDEX + 2]:
        run_step(engine)
        engine.offset.add_(1)
        outputs.append(compute_outputs(engine))
        stopper.should_stop(value, engine if model is None else model)
    assert not torch.equal(outputs[BEST_INDEX], outputs[-1])
    return outputs[BEST_INDEX]


def check_restore_under_each_configuration():
    cpu_offload = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    for dtype in (torch.float32, torch.bfloat16):
        for options in ({}, cpu_offload, {"zero_hpz_partition_size": 2}, {"sub_group_size": 5000}):
            engine = make_engine(dtype=dtype, **options)
            with EarlyStopping() as stopper:
                expected = train_past_best(engine, stopper)
            assert_restored(engine, expected)


def check_new_best_and_restore_do_not_gather():
    engine, stopper = make_engine(), EarlyStopping()
    for value in VALUES[:3]:
        run_step(engine)
        with forbid_gather():
            stopper.should_stop(value, engine)
    with forbid_gather():
        stopper.restore(engine)


def check_inner_module_and_dict_of_modules():
    for select_model in (lambda engine: engine.module, lambda engine: {"model": engine, "epoch": 0}):
        engine = make_engine(dtype=torch.bfloat16)
        with EarlyStopping() as stopper:
            expected = train_past_best(engine, stopper, select_model(engine))
        assert_restored(engine, expected)


def check_model_partitioned_at_construction():
    with deepspeed.zero.Init(config_dict_or_path=make_config()):
        model = Network()
    engine = make_engine(model)
    with EarlyStopping() as stopper:
        expected = train_past_best(engine, stopper)
    assert_restored(engine, expected)
    assert_full_state(stopper.load(), expected)


def check_parameter_frozen_after_best():
    """The optimizer still has a float32 master of it."""
    engine = make_engine(dtype=torch.bfloat16)
    with EarlyStopping() as stopper:
        expected = train_past_best(engine, stopper)
        engine.head.requires_grad_(False)
    assert_restored(engine, expected)


def check_state_dict_hook_that_detaches():
    def detach_entries(module, state, *_):
        state.update({key: value.detach() for key, value in state.items()})

    (model := Network()).register_state_dict_post_hook(detach_entries)
    engine = make_engine(model)
    with EarlyStopping() as stopper:
        expected = train_past_best(engine, stopper)
    assert_restored(engine, expected)


def check_savers_receive_full_state():
    custom_saver, top_k_saver = TwoMethodSaver(), TopKSaver("top", k=2)
    for options in ({}, {"path_to_save": "best.pt"}, {"saver": custom_saver}, {"saver": top_k_saver}):
        engine = make_engine(dtype=torch.bfloat16)
        with EarlyStopping(**options) as stopper:
            expected = train_past_best(engine, stopper)
        assert_restored(engine, expected)
        assert_full_state(stopper.load(), expected)
        stopper.restore(unsharded_model := Network().bfloat16())
        assert torch.equal(compute_outputs(unsharded_model), expected)
    if RANK == 0:
        assert_full_state(custom_saver.store["weights"], expected)
        assert_full_state(state := torch.load("best.pt", weights_only=True), expected)
        assert state["body.1.weight"].data_ptr() == state["body.2.weight"].data_ptr()
        top_k_states = [
            torch.load(path, weights_only=True) for path in get_shared_directory().glob("top/*.pt")
        ]
        assert [state["body.0.weight"].shape for state in top_k_states] == [state["body.0.weight"].shape] * 2
    dist.barrier()
    restore(engine := make_engine(dtype=torch.bfloat16), get_shared_directory() / "best.pt")
    assert_restored(engine, expected)


def check_resume():
    engine, stopper = make_engine(dtype=torch.bfloat16), EarlyStopping()
    expected = train_past_best(engine, stopper)
    engine.save_checkpoint(get_shared_directory())
    state = broadcast_from_rank_zero(stopper.state_dict())
    assert_full_state(state["saver"]["weights"], expected)

    engine = make_engine(dtype=torch.bfloat16)
    engine.load_checkpoint(get_shared_directory())
    with EarlyStopping() as stopper:
        stopper.load_state_dict(state)
        run_step(engine)
        stopper.should_stop(VALUES[-1], engine)
    assert_restored(engine, expected)


def check_trainable_only():
    engine = make_engine()
    with EarlyStopping(trainable_only=True) as stopper:
        expected = train_past_best(engine, stopper)
    assert_restored(engine, expected)
    assert stopper.load().keys() == Network().state_dict().keys() - {"frozen.weight", "frozen.bias"}
    with deepspeed.zero.GatheredParameters(engine.frozen.weight, modifier_rank=0):
        engine.frozen.weight.add_(1)
    with pytest.raises(ValueError, match="weights that were frozen"):
        stopper.should_stop(VALUES[-1], engine)


def check_lora():
    def make_model():
        return peft.get_peft_model(Network(), peft.LoraConfig(target_modules=["0"], modules_to_save=["head"]))

    engine = make_engine(make_model(), torch.bfloat16)
    with EarlyStopping() as stopper:
        expected = train_past_best(engine, stopper)
    assert_restored(engine, expected)
    state, unsharded_model = stopper.load(), make_model().bfloat16()
    trainable = {name for name, parameter in unsharded_model.named_parameters() if parameter.requires_grad}
    assert state.keys() == trainable | {"base_model.model.offset"}
    unsharded_model.load_state_dict(state, strict=False)
    assert torch.equal(compute_outputs(unsharded_model), expected)


def check_adalora_rank_pattern():
    config = peft.AdaLoraConfig(target_modules=["0"], init_r=4, target_r=2, total_step=10)
    engine = make_engine(model := peft.get_peft_model(Network(), config))
    with EarlyStopping() as stopper:
        run_step(engine)
        stopper.should_stop(1, engine)
        model.peft_config["default"].rank_pattern = {"body.0.lora_E.default": [True, False, True, False]}
    assert model.peft_config["default"].rank_pattern == {"body.0.lora_E.default": [True] * 4}


def check_other_shape_raises():
    stopper = EarlyStopping()
    stopper.should_stop(1, make_engine())
    (model := Network()).head = torch.nn.Linear(3, WIDTH)  # the same number of weights
    with pytest.raises(ValueError, match=r"head\.weight was saved with shape"):
        stopper.restore(make_engine(model))


def check_unsupported_options_raise():
    """NVMe offload needs a compiled extension, so this sets the attributes by which DeepSpeed records it."""
    engine = make_engine()
    with (
        patch.object(engine.head.weight, "nvme_swapper", object()),
        pytest.raises(ValueError, match=r"offload_param\.device='nvme'"),
    ):
        EarlyStopping().should_stop(1, engine)
    with (
        patch.object(engine.optimizer, "swap_optimizer", True),
        pytest.raises(ValueError, match=r"offload_optimizer\.device='nvme'"),
    ):
        EarlyStopping().should_stop(1, engine)
    with pytest.raises(ValueError, match="distributed=False"):
        EarlyStopping(distributed=False).should_stop(1, engine)
    own_group, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match="over 2 of the ranks, but the stopper's group has 1"):
        EarlyStopping(group=own_group).should_stop(1, engine)


def check_quantized_partitions_raise():
    """DeepSpeed's quantizer needs a compiled extension, so it is a mock."""
    (model := Network()).frozen = torch.nn.Linear(1024, 1024).requires_grad_(False)
    with patch("deepspeed.runtime.zero.partition_parameters.get_weight_quantizer") as get_quantizer:
        get_quantizer().quantize = lambda partition: (partition.to(torch.int8), torch.ones(1))
        engine = make_engine(model, torch.bfloat16, zero_quantized_nontrainable_weights=True)
    with pytest.raises(ValueError, match="zero_quantized_nontrainable_weights=True"):
        EarlyStopping().should_stop(1, engine)
