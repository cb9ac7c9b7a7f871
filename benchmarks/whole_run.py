"""The overhead that saving the best weights adds to whole runs, with the host idle or busy during training.

An epoch's work is a sleep, as beside a GPU, or matrix products on all cores. It is timed by itself, so the
rest of a run is the time that the loop spent in hooks, checkpoints and restores. What a variant adds to that
is its *wait*. The *whole* also includes the time that its background work took from training.
"""

import contextlib
import gc
import io
import os
import random
import shutil
import time

import numpy as np
import torch

from . import runs

MODELS = {"21 MB in 400 tensors": (200, 160), "120 MB in 12 tensors": (6, 2240)}  # layers, width
FRAMEWORKS = {
    "lightning_fit": runs.make_lightning_variants,
    "transformers_fit": runs.make_transformers_variants,
    "keras_fit": runs.make_keras_variants,
    "keras_archive": runs.make_keras_archive_variants,
    "torch_loop": runs.make_torch_variants,
    "jax_loop": runs.make_jax_variants,
}
MAX_ROUNDS = int(os.environ.get("ROUNDS", 9))
ONLY = os.environ.get("ONLY", "")  # words that a row's title must have


class Workload:
    """A model shape, a validation curve, and simulated epochs that last `seconds` each."""

    def __init__(self, layers, width, curve, seconds, is_busy):
        self.layers, self.width, self.curve = layers, width, [float(value) for value in curve]
        self.training_seconds = 0.0
        self._seconds, self._matrix = seconds, torch.ones(512, 512)
        self._product_count = (
            round(seconds / min(self._time_products(20) for _ in range(5)) * 20) if is_busy else 0
        )

    def _time_products(self, count):
        start = time.perf_counter()
        for _ in range(count):
            self._matrix @ self._matrix
        return time.perf_counter() - start

    def run_epoch(self):
        start = time.perf_counter()
        self._time_products(self._product_count) if self._product_count else time.sleep(self._seconds)
        self.training_seconds += time.perf_counter() - start


def time_variant(workload, variant):
    """Run `variant`, and return the seconds outside training and in total."""
    os.mkdir("run"), os.chdir("run"), os.sync(), gc.collect()
    workload.training_seconds = 0.0
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        variant()
    total_seconds = time.perf_counter() - start
    os.chdir(".."), shutil.rmtree("run")
    return total_seconds - workload.training_seconds, total_seconds


def measure_overhead(make_variants, workload):
    """Return each variant's mean added wait and total time with standard errors, and the round count.

    After one warm-up round, the variants alternate until each wait's error is under 5% of the larger of that
    wait and the baseline's.
    """
    variants = make_variants(workload)
    gc.collect(), gc.freeze()  # otherwise one variant pays for collecting the libraries' objects
    rounds = []
    for count in range(1 + MAX_ROUNDS):
        # Shuffle, since a variant inherits the warm pages of the previous one.
        order = random.Random(count).sample(list(variants), len(variants))
        durations = {name: time_variant(workload, variants[name]) for name in order}
        times = np.array([durations[name] for name in variants])
        rounds += [times[1:] - times[0]] * (count > 0)
        if count >= 4 or count == MAX_ROUNDS:
            means, errors = np.mean(rounds, 0), np.std(rounds, 0, ddof=1) / np.sqrt(count)
            if (errors[:, 0] < 0.05 * np.maximum(means[0, 0], means[:, 0])).all():
                break
    gc.unfreeze()
    return dict(zip(list(variants)[1:], zip(means, errors, strict=True), strict=True)), count


def benchmark_whole_runs():
    cases = {
        f"{name}, {model}, host {host}": (make_variants, shape, host == "busy")
        for name, make_variants in FRAMEWORKS.items()
        for model, shape in MODELS.items()
        for host in ("idle", "busy")
    }
    for title, (make_variants, shape, is_busy) in cases.items():
        if not all(word in title for word in ONLY.split()):
            continue
        overheads, count = measure_overhead(
            make_variants, Workload(*shape, [9, 8, 9, 7, 9, 6, 9, 9], 0.15, is_busy)
        )
        baseline = next(iter(overheads.values()))[0]
        print(f"\n{title}, {count} rounds: added wait and whole, in ms and as a ratio to the baseline")
        for name, (means, errors) in overheads.items():
            cells = (
                f"{mean * 1e3:6.0f} ±{error * 1e3:3.0f} {ratio:5.2f}"
                for mean, error, ratio in zip(means, errors, means / baseline, strict=True)
            )
            print(f"  {name:28}", *cells, sep="   ", flush=True)
