"""A real SIGINT during `should_stop`."""

import os
import random
import signal
import threading
import time

import pytest
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping
from tests.adapters.torch.helpers import get_markers, set_marker
from tests.support import (
    run_python,
)


def send_sigint_at_random_times(path):
    model, stopper = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))), EarlyStopping(None, path)
    stopper.should_stop(0, set_marker(model, 0))
    interrupt_count = 0
    for seed in range(40):
        delay = random.Random(seed).uniform(0.002, 0.02)
        timer = threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT])
        try:
            timer.start()
            while not timer.finished.is_set():
                stopper.should_stop(stopper.best - 1, set_marker(model, 1 - stopper.best))
            time.sleep(0.1)  # Python discards a KeyboardInterrupt that is raised in a finalizer
        except KeyboardInterrupt:
            interrupt_count += 1
        assert get_markers(stopper.load()) == {-stopper.best}
    assert interrupt_count > 30


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_sigint_leaves_best_value_and_weights_consistent(path):
    """Run in a subprocess, since SIGINT can leave torch's grad mode disabled."""
    run_python("-c", f"from {__name__} import *; send_sigint_at_random_times({path!r})")
