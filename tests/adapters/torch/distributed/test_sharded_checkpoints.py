"""The best weights are saved into sharded checkpoints without a gather, and resume at any world size."""

import json

from stopwatch_es.adapt import Fit
from stopwatch_es.adapters.torch import EarlyStopping
from stopwatch_es.adapters.torch.distributed.sharded_checkpoint import ModelLocation, ShardedCheckpoints
from tests.adapters.torch.distributed import checkpoint_scenarios as scenarios
from tests.adapters.torch.distributed.helpers import assert_epoch_weights, make_model
from tests.adapters.torch.distributed.test_ranks import launch_scenarios
from tests.support import ROOT


def test_sharded_checkpoints_of_two_ranks_resume_on_three():
    saving_scenarios = [
        scenarios.check_lightning_saves_shards,
        scenarios.check_lightning_overwrites_last_checkpoint,
        scenarios.check_lightning_writes_shards_without_hard_links,
        scenarios.check_user_calls_get_full_weights,
        scenarios.check_lightning_resumes_without_frozen_weights,
        scenarios.check_lightning_resumes_with_gathered_best,
        scenarios.check_trainer_saves_shards,
        scenarios.check_trainer_with_full_weights,
        scenarios.check_stopper_in_dcp_checkpoint,
    ]
    launch_scenarios("two_ranks", 2, saving_scenarios)
    resuming_scenarios = [
        scenarios.check_lightning_resumes,
        scenarios.check_invalid_shards_raise_on_every_rank,
        scenarios.check_trainer_resumes,
    ]
    launch_scenarios("three_ranks", 3, resuming_scenarios)


def test_sample_of_two_ranks_resumes_in_one_process():
    directory, fit = ROOT / "tests/samples/v1/0.5/shards", Fit(EarlyStopping, "val_loss")
    state = json.loads((directory / "state.json").read_text())
    ShardedCheckpoints(fit).load_best(state, directory, model := make_model(), ModelLocation("", ""))
    fit.restore(model)
    assert (fit.stopper.best, fit.best_epoch, fit.stopper.counter) == (1, 1, 1)
    assert_epoch_weights(model.state_dict(), 1)
