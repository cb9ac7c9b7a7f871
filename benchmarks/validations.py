"""Times the callback's hooks in one validation of a real fit, against a bare copy of the weights."""

import contextlib
import inspect
import io
import statistics
import time
from collections import defaultdict
from functools import partial, wraps
from unittest import mock

import torch

from . import runs
from .timing import print_timings
from .whole_run import MODELS, Workload

# Alternates between non-improving and best values.
CURVE = [99 - epoch if epoch % 2 else 99 for epoch in range(40)]
OTHER_HOOKS = ("state_dict", "_save_checkpoint_state", "_update_non_trainable")  # not named `on_*`


@contextlib.contextmanager
def time_hooks(callback_class, epoch_seconds):
    """Add the time spent in each hook of `callback_class` to the last entry of `epoch_seconds`."""
    depth = 0  # a hook that another one calls is not counted again

    def wrap_with_timer(hook):
        @wraps(hook)
        def call(*args, **options):
            nonlocal depth
            depth += 1
            start = time.perf_counter()
            try:
                return hook(*args, **options)
            finally:
                depth -= 1
                if depth == 0:
                    epoch_seconds[-1] += time.perf_counter() - start

        return call

    with contextlib.ExitStack() as stack:
        for name, hook in inspect.getmembers(callback_class, inspect.isfunction):
            if (name.startswith("on_") or name in OTHER_HOOKS) and hook.__module__.startswith("stopwatch_es"):
                stack.enter_context(mock.patch.object(callback_class, name, wrap_with_timer(hook)))
        yield


def measure_hooks(make_variants, callback_class, shape):
    workload, epoch_seconds, times = Workload(*shape, CURVE, 0, is_busy=False), [0.0], defaultdict(list)
    model = runs.make_network(workload)
    buffers = [value.clone() for value in model.state_dict().values()]

    def run_epoch():
        start = time.perf_counter()
        torch._foreach_copy_(buffers, list(model.state_dict().values()))
        times["bare"].append(time.perf_counter() - start)
        epoch_seconds.append(0.0)

    workload.run_epoch = run_epoch
    with (
        time_hooks(callback_class, epoch_seconds),
        contextlib.redirect_stdout(out := io.StringIO()),
        contextlib.redirect_stderr(out),
    ):
        make_variants(workload)["stopwatch_es, in memory"]()
    times |= {"no improvement": epoch_seconds[5:-1:2], "a new best": epoch_seconds[6:-1:2]}
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def benchmark_validations():
    # A checkpoint of a non-improving epoch frees the spare buffer, and one of a best compares the weights.
    without_checkpoints = partial(runs.make_lightning_variants, enable_checkpointing=False)
    for name, make_variants, adapter in [
        ("Lightning", without_checkpoints, runs.lightning_adapter),
        ("Lightning with a checkpoint each epoch", runs.make_lightning_variants, runs.lightning_adapter),
        ("transformers", runs.make_transformers_variants, runs.transformers_adapter),
    ]:
        for title, shape in MODELS.items():
            times = measure_hooks(make_variants, adapter.EarlyStopping, shape)
            print_timings(f"{name}, {title}", times, "bare")
