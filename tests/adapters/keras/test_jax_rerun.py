"""Reruns this directory's tests on JAX, in subprocesses, since a process has one Keras backend."""

from pathlib import Path

import keras
import pytest

from tests.support import run_python

TEST_FILES = set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)}
# These files take about half of the time, so that two workers finish together.
FIRST_SHARD = {
    Path(__file__).with_name(name)
    for name in ("test_run_continuation.py", "test_scenarios.py", "test_second_fit.py")
}


@pytest.mark.skipif(keras.config.backend() != "torch", reason="only the default backend's run starts it")
@pytest.mark.parametrize("paths", [FIRST_SHARD, TEST_FILES - FIRST_SHARD], ids=["first", "second"])
def test_keras_tests_pass_on_jax(paths):
    options = ["-q", "-p", "no:cacheprovider"]
    process = run_python("-m", "pytest", *options, *sorted(paths), KERAS_BACKEND="jax", SCENARIOS="10")
    assert " passed" in process.stdout
