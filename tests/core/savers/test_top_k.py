"""The files that `TopKSaver` keeps."""

import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from stopwatch_es import Monitor, TopKSaver
from tests.core.savers.helpers import (
    read_marker,
)
from tests.support import (
    make_weights,
    observe_values,
)


@pytest.mark.parametrize("in_context", [False, True])
def test_top_k_keeps_best_files_of_own_run(in_context):
    observe_values(Monitor(saver=(earlier := TopKSaver("top", 1))), [99], start=99)
    monitor = Monitor(mode="max", saver=(saver := TopKSaver("top", 3)))
    with monitor if in_context else nullcontext():
        for index, value in enumerate([1, 5, np.inf, 3, 5, 0, 4, np.nan, 4]):
            monitor.should_stop(value, make_weights(index), step=index // 2)
    assert [read_marker(path) for path in saver.paths] == [1, 4, 6]
    assert set(Path("top").resolve().iterdir()) == {*saver.paths, *earlier.paths}


@pytest.mark.parametrize("in_context", [False, True])
def test_top_k_keeps_repeated_step_once(in_context):
    observe_values(first := Monitor(saver=TopKSaver("top", 3)), [9, 8])
    state = first.state_dict()
    for noise in (0, 1e-9, -1e-9):
        (resumed := Monitor(saver=(saver := TopKSaver("top", 3)))).load_state_dict(state)
        with resumed if in_context else nullcontext():
            resumed.should_stop(5 + noise, make_weights(noise), 2)
    assert [read_marker(path) for path in saver.paths] == [-1e-9, 1, 0] and len(os.listdir("top")) == 3
