"""The frameworks' ZeRO-3 checkpoints store the best weights without a gather."""

from tests.adapters.torch.distributed.test_ranks import launch_scenarios
from tests.deepspeed import checkpoint_scenarios


def test_zero3_checkpoints_resume_without_gather():
    scenarios = [
        checkpoint_scenarios.check_lightning_saves_and_resumes_without_gather,
        checkpoint_scenarios.check_trainer_saves_and_resumes_without_gather,
    ]
    launch_scenarios("run", 2, scenarios)
