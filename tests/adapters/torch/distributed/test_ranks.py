"""Runs the rank scenarios in real processes, with gloo over loopback."""

import os
from contextlib import chdir
from pathlib import Path

import torch

from tests.adapters.torch.distributed import (
    lightning_scenarios,
    sharding_scenarios,
    stopper_scenarios,
    transformers_scenarios,
    worker,
)
from tests.adapters.torch.distributed.helpers import assert_epoch_weights, make_model
from tests.support import run_python

SCENARIOS_FOR_ANY_WORLD_SIZE = [
    stopper_scenarios.check_mean_value_decides,
    stopper_scenarios.check_non_improvement_uses_one_collective,
    stopper_scenarios.check_subgroups,
    stopper_scenarios.check_stop_restore_and_resume,
    stopper_scenarios.check_resume_with_newer_file,
    stopper_scenarios.check_errors_reach_every_rank,
    stopper_scenarios.check_validation_on_one_rank,
    stopper_scenarios.check_components_and_strided_buffer,
    sharding_scenarios.check_unsupported_sharding_raises_on_every_rank,
    sharding_scenarios.check_gathered_weights_are_offloaded,
    sharding_scenarios.check_fsdp1_gathers_only_trainable_weights,
    stopper_scenarios.check_call_on_one_rank_times_out,
]


def launch_scenarios(output_directory, world_size, scenarios):
    """Run `scenarios` under torchrun, and assert that each one passes on every rank."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world_size}"]
    names = [f"{scenario.__module__}:{scenario.__name__}" for scenario in scenarios]
    arguments = ["-m", "torch.distributed.run", *options, "-m", worker.__name__, *names]
    os.mkdir(output_directory)
    with chdir(output_directory):
        # FSDP2 would put every rank on a visible GPU.
        run_python(*arguments, timeout=400, CUDA_VISIBLE_DEVICES="")
        assert len(list(Path().glob("rank*/*/passed"))) == world_size * len(scenarios)


def test_stopper_runs_on_three_ranks_and_resumes_on_two():
    launch_scenarios("three_ranks", 3, SCENARIOS_FOR_ANY_WORLD_SIZE)
    model, path = make_model(), "three_ranks/rank0/check_stop_restore_and_resume/fully_shard-file"
    model.load_state_dict(torch.load(path, weights_only=True))
    assert_epoch_weights(model.state_dict(), 2)
    scenarios = [
        stopper_scenarios.check_resume_with_other_world_size,
        sharding_scenarios.check_tensor_subclass_shards,
        sharding_scenarios.check_shards_swapped_for_validation,
        *SCENARIOS_FOR_ANY_WORLD_SIZE,
    ]
    launch_scenarios("two_ranks", 2, scenarios)


def test_process_group_threads_exit_before_interpreter_shutdown():
    Path("job.py").write_text(
        "import atexit, os, time, torch.distributed as dist\n"
        "count_threads = lambda: len(os.listdir('/proc/self/task'))\n"
        "atexit.register(lambda: time.sleep(0.2) or print(during > before, count_threads() == before))\n"
        "from stopwatch_es.adapters.torch import EarlyStopping\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.barrier()\n"
        "before = count_threads()\n"
        "EarlyStopping().should_stop(1.0)\n"
        "during = count_threads()\n"
    )
    assert run_python("job.py").stdout.split() == ["True", "True"]


def test_callbacks_run_on_two_ranks():
    scenarios = [
        transformers_scenarios.check_transformers_stop_and_resume,
        lightning_scenarios.check_lightning_stop_and_resume,
        lightning_scenarios.check_lightning_with_ema,
        lightning_scenarios.check_lightning_with_judge_start,
        transformers_scenarios.check_transformers_with_judge_start,
    ]
    launch_scenarios("run", 2, scenarios)


def test_lightning_restores_and_resumes_with_fsdp2():
    launch_scenarios("run", 2, [lightning_scenarios.check_lightning_with_fsdp2])
