"""Rank scenarios for a URL. Each rank has its own working directory, and `BUCKET_URL` names the bucket."""

import os

import pytest
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from stopwatch_es.adapters.torch import EarlyStopping, restore
from tests.adapters.torch.distributed.helpers import assert_epoch_weights, make_model, observe_curve


def check_stop_restore_and_resume():
    for wrap in (DistributedDataParallel, fully_shard):
        url = f"{os.environ['BUCKET_URL']}/{wrap.__name__}.pt"
        with EarlyStopping(patience=2, path_to_save=url) as first:
            observe_curve(first, wrap(make_model()), [5, 3, 4])
            state = first.state_dict()

        model, unwrapped_model = wrap(make_model()), make_model()
        with EarlyStopping(patience=2, path_to_save=url) as resumed:
            resumed.load_state_dict(state)
            assert observe_curve(resumed, model, [6, 1], start=3) == 3
            resumed.restore(model)
        assert_epoch_weights(model.state_dict(), 1)
        assert restore(unwrapped_model, url).step == 1
        assert_epoch_weights(unwrapped_model.state_dict(), 1)


def check_denied_upload_raises_on_every_rank():
    stopper = EarlyStopping(path_to_save=f"{os.environ['BUCKET_URL']}/denied.pt")
    with pytest.raises((OSError, RuntimeError), match=r"denied\.pt"):
        observe_curve(stopper, make_model(), [5])
