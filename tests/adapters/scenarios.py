"""What the generated scenarios share: a log of validations, and the checks of a run.

A program is a dict of a framework's own options. It runs once with the framework's callback and once with
this package's. The model writes each validation into a log, and nothing here uses the package's code.
"""

import gc
import json
import os
import random
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import disable_garbage_collection, use_temporary_directory

SCENARIO_COUNT = int(os.environ.get("SCENARIOS", 40))
x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
y = x[:, :2].sum(1, keepdims=True)


class KilledError(Exception):
    pass


class ValidationRecord(NamedTuple):
    position: int  # how far training had come
    value: float
    weights: dict


class ValidationLog(list):
    """The value depends on the position alone, so two runs can be compared whatever their weights."""

    def __init__(self, program):
        self.seed, self.slope = program["seed"], program["slope"]

    def get_value(self, position):
        return (random.Random(f"{self.seed} {position}").randrange(12) - self.slope * position) / 8

    def add_validation(self, position, weights):
        self.append(ValidationRecord(position, self.get_value(position), weights))
        return self[-1].value


def one_of(*choices):
    return st.sampled_from(choices)


def draw_scenarios(required, share=1, **optional):
    """Draws scenarios. An optional key that is left out keeps the framework's default."""
    curve = {"seed": st.integers(0, 999), "slope": one_of(0.5, 0, 2), "patience": st.integers(1, 4)}
    drawn = given(program=st.fixed_dictionaries(curve | required, optional=optional))
    quick = settings(
        max_examples=max(1, int(SCENARIO_COUNT * share)), phases=[Phase.generate]
    )  # each step of shrinking would be two fits

    def decorate(test):
        def run(program):
            gc.freeze()  # so that a collection need not look at the libraries' own objects
            try:
                with use_temporary_directory(), disable_garbage_collection():
                    test(program)
            finally:
                gc.collect()
                gc.unfreeze()

        run.__name__ = test.__name__
        return quick(drawn(run))

    return decorate


def select_options(program, *names):
    return {name: program[name] for name in names if name in program}


def shuffle_callbacks(program, callbacks):
    return random.Random(program["seed"]).sample(callbacks, len(callbacks))


def get_positions(validations):
    return [validation.position for validation in validations]


def compute_counters(validations, min_delta=0):
    """After each validation."""
    counts, reference = [], float("inf")
    for validation in validations:
        if validation.value < reference - min_delta:
            reference = validation.value
            counts.append(0)
        else:
            counts.append(counts[-1] + 1)
    return counts


def assert_observed(callback, validations):
    assert [value for _, value in callback.stopper.history] == [
        validation.value for validation in validations
    ]


def assert_is_best(weights, validations):
    np.testing.assert_equal(weights, min(validations, key=lambda validation: validation.value).weights)


def count_bytes(directory, pattern="*"):
    """A file with several names counts once."""
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(directory).rglob(pattern)}.values())


def check_judge_start(program, run, start):
    """Check a run with `judge_start`, whose initial weights have the position `start`.

    `run(options, kill_at)` resumes if it can, and returns the callback, the final weights and the validation
    log. The log's `resume_position` is the position that the run was resumed from.
    """
    with use_temporary_directory():
        _, _, reference_log = run({"patience": None}, None)
    options = {"judge_start": True} | select_options(program, "patience", "warmup", "path_to_save")
    full_log, kept = [], []
    for kill_at in (program.get("kill_at"), None):
        callback, weights, log = run(options, kill_at)
        callback.saver.flush()
        resumed_log = [
            record
            for record in full_log
            if log.resume_position is not None and record.position <= log.resume_position
        ]
        if not full_log:  # a resume within an epoch shuffles anew
            np.testing.assert_equal(log[1:], reference_log[: len(log) - 1])
        kept = [*(full_log if resumed_log and "path_to_save" in program else resumed_log), *log]
        full_log = [*resumed_log, *log]
        if weights is not None:
            break
    assert get_positions(full_log) == [start, *get_positions(reference_log)][: len(full_log)]
    in_warmup = get_positions(reference_log)[: program.get("warmup", 0)]
    counters = compute_counters([record for record in full_log if record.position not in in_warmup])
    assert max(counters[:-1], default=0) < program["patience"]
    assert counters[-1] == program["patience"] or len(full_log) > len(reference_log)
    kept = [record for record in kept if record.position not in in_warmup]
    assert_is_best(weights, kept)
    best = min(kept, key=lambda validation: validation.value)
    assert (callback.best_epoch == -1) == (best.position == start)
    reported = {name.partition("_")[2]: value for name, value in callback.best_metrics.items()}
    assert (reported["error"], reported["position"]) == (best.value, best.position) and np.isnan(
        reported["odd"]
    )
    json.dumps(callback.state_dict()["best_metrics"], allow_nan=False)


def draw_judge_start_scenarios(**optional):
    return draw_scenarios(
        {},
        share=0.4,
        warmup=st.integers(1, 2),
        kill_at=st.integers(1, 4),
        **optional,
    )


def is_freed(holder, collect):
    """Empties the list that holds the last reference to a model."""
    reference = weakref.ref(holder[0])
    holder.clear()
    if collect:
        gc.collect()
    return reference() is None


class MovingAverage:
    """A moving average of a torch model's state, with its buffers, that can swap values with it."""

    values = None
    is_swapped_in = False

    def update(self, model):
        live = [value for value in model.state_dict().values() if value.is_floating_point()]
        self.values = self.values or [value.clone() for value in live]
        for average, value in zip(self.values, live, strict=True):
            average.lerp_(value, 0.3)

    def swap(self, model):
        live = [value for value in model.state_dict().values() if value.is_floating_point()]
        for average, value in zip(self.values or (), live, strict=False):
            own = value.clone()
            value.data.copy_(average), average.copy_(own)
        self.is_swapped_in = not self.is_swapped_in
