"""Runs DeepSpeed ZeRO-3 on two CPU ranks. Only `make test-long` installs DeepSpeed and collects these."""

import pytest

from tests.adapters.torch.distributed.test_ranks import launch_scenarios
from tests.deepspeed import lightning_scenarios, loop_scenarios, transformers_scenarios


@pytest.mark.parametrize(
    "module",
    [loop_scenarios, transformers_scenarios, lightning_scenarios],
    ids=["loop", "trainer", "lightning"],
)
def test_zero3_scenarios_pass_on_two_ranks(module):
    scenarios = [value for name, value in vars(module).items() if name.startswith("check_")]
    assert scenarios
    launch_scenarios("run", 2, scenarios)
