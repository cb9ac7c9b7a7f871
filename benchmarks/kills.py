"""SIGKILLs a process that saves without pause, at a random moment, and inspects what is left.

python -m benchmarks.kills [--kills 1000] [--megabytes 17] [--storage local|s3]

The S3 cases upload to moto's server, which this process starts on 127.0.0.1.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import joblib
import numpy as np
import safetensors.torch
import torch

from stopwatch_es import FileSaver, Monitor, TopKSaver, describe
from stopwatch_es.adapters.torch import EarlyStopping
from tests.remote.environment import isolate_cloud_configuration
from tests.remote.server import run_s3_server


class Case(NamedTuple):
    suffix: str
    saver_type: str
    write_mode: str
    storage: str = "local"


WRITE_MODES = ["blocking", "background"]
CASES = [
    *itertools.starmap(Case, itertools.product([".npz", ".pt"], ["file", "top-k"], WRITE_MODES)),
    *itertools.starmap(Case, itertools.product([".safetensors", ".joblib"], ["file"], WRITE_MODES)),
    *itertools.starmap(Case, itertools.product([".keras", ".weights.h5"], ["file"], ["background"])),
    Case(".pt", "file", "background", "s3"),
    Case(".npz", "top-k", "blocking", "s3"),
    Case(".safetensors", "file", "blocking", "s3"),
    Case(".weights.h5", "file", "background", "s3"),
]
TENSOR_COUNT = 16

os.environ.setdefault("KERAS_BACKEND", "torch")
process_context = multiprocessing.get_context("forkserver")
process_context.set_forkserver_preload(
    ["stopwatch_es.adapters.torch", "stopwatch_es.adapters.keras", "joblib", "s3fs"]
)


class Result(NamedTuple):
    error: str | None
    during_write: bool


def make_keras_model(size):
    import keras

    towers = [
        keras.layers.Dense(size, use_bias=False, kernel_initializer="zeros") for _ in range(TENSOR_COUNT)
    ]
    return keras.Model(x := keras.Input((1,)), [tower(x) for tower in towers])


def make_monitor(case, location, size):
    """Return a monitor that saves to the directory or URL `location`, and a function that fills weights."""
    suffix, saver_type = case.suffix, case.saver_type
    path = f"{location}/best{suffix}"
    if suffix in (".keras", ".weights.h5"):
        from stopwatch_es.adapters import keras

        callback, model = keras.EarlyStopping(path_to_save=path), make_keras_model(size)
        callback.set_model(model)
        callback.on_train_begin()
        return (
            callback.stopper,
            lambda n: model.set_weights([np.full((1, size), n, "f4")] * TENSOR_COUNT) or model,
        )

    options = {"saver": TopKSaver(location, 3)} if saver_type == "top-k" else {"path_to_save": path}
    if suffix in (".pt", ".safetensors"):
        tensors = {str(n): torch.zeros(size) for n in range(TENSOR_COUNT)}
        return EarlyStopping(**options), lambda n: {key: value.fill_(n) for key, value in tensors.items()}
    functions = {"write": joblib.dump, "read": joblib.load} if suffix == ".joblib" else {}
    arrays = {str(n): np.zeros(size, "f4") for n in range(TENSOR_COUNT)}
    monitor = Monitor(saver=options.get("saver") or FileSaver(path, **functions))
    return monitor, lambda n: {key: value.fill(n) or value for key, value in arrays.items()}


def save_forever(case, location, size, pipe, last_saved_step, directory, port):
    """Save a new best at every step, with weights that all equal the step."""
    if port:
        isolate_cloud_configuration(port)  # the fork server's environment may predate the S3 server
        tempfile.tempdir = str(directory)
    monitor, make_weights = make_monitor(case, location, size)
    with monitor if case.write_mode == "background" else nullcontext():
        for step in itertools.count():
            monitor.should_stop(-step, make_weights(step))
            last_saved_step.value = step
            if step == 0:
                pipe.send(monitor.state_dict())


def load_arrays(path, suffix, size):
    """Load the arrays at `path` with the format's own library."""
    if suffix in (".keras", ".weights.h5"):
        (model := make_keras_model(size)).load_weights(path)
        return model.get_weights()
    loaders = {
        ".npz": np.load,
        ".pt": torch.load,
        ".safetensors": safetensors.torch.load_file,
        ".joblib": joblib.load,
    }
    return list(loaders[suffix](path).values())


def fetch_checkpoints(case, directory, bucket):
    """Return the local file of each checkpoint by its path or URL. Objects are downloaded to `directory`."""
    if bucket is None:
        return {path: path for path in directory.glob(f"[!.]*{case.suffix}")}
    keys = [key for key in bucket.list_keys() if key.endswith(case.suffix)]
    for key in keys:
        (directory / key).write_bytes(bucket.read_object(key))
    return {f"{bucket.url}/{key}": directory / key for key in keys}


def verify_checkpoints(case, directory, bucket, size, state, last_saved_step):
    """Assert that every file is one complete step with its record, and that the run resumes."""
    steps = []
    for path, local_path in fetch_checkpoints(case, directory, bucket).items():
        record, arrays = describe(path), load_arrays(local_path, case.suffix, size)
        assert len(arrays) == TENSOR_COUNT
        assert all((array == record.step).all() for array in arrays), "a mix of steps"
        assert record.value == -record.step
        steps.append(record.step)
    assert steps, "no file"
    assert case.write_mode == "background" or max(steps) >= last_saved_step, "a finished save is missing"
    # The function keeps a Keras model alive.
    resumed, _make_weights = make_monitor(case, bucket.url if bucket else directory, size)
    resumed.load_state_dict(state)
    best = resumed.load()
    assert resumed.best_step == max(steps) == (best[0] if isinstance(best, list) else best["0"]).max()
    assert not list(directory.glob(".*")), "a temporary file outlived the resume"


def kill_while_saving(case, seed, megabytes):
    """Kill a saving process after a random delay, and return the result of verifying its files."""
    size = int(megabytes * 1e6 / 4 / TENSOR_COUNT)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server, bucket, location, port, max_delay_seconds = None, None, directory, None, 0.15
        if case.storage == "s3":
            server = stack.enter_context(run_s3_server())
            bucket = stack.enter_context(server.create_bucket())
            location, port = bucket.url, server.port
            max_delay_seconds = 0.3 + 0.05 * megabytes  # spans more than one upload
        (pipe, child_pipe), last_saved_step = process_context.Pipe(), process_context.RawValue("q")
        child = process_context.Process(
            target=save_forever, args=(case, location, size, child_pipe, last_saved_step, directory, port)
        )
        child.start()
        child_pipe.close()
        try:
            state = pipe.recv()
            time.sleep(random.Random(seed).uniform(0, max_delay_seconds))
            assert child.is_alive()
        finally:
            child.kill()
            child.join()
        if server:
            server.wait_until_idle()
            stack.enter_context(mock.patch.object(tempfile, "tempdir", str(directory)))  # as in the child
        during_write = any(directory.glob(".*"))
        try:
            verify_checkpoints(case, directory, bucket, size, state, last_saved_step.value)
        except Exception as error:
            return Result(repr(error), during_write)
        return Result(None, during_write)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--megabytes", type=float, default=17)
    parser.add_argument("--storage", choices=["local", "s3"], help="run only this storage's cases")
    args = parser.parse_args()
    cases = [case for case in CASES if args.storage in (None, case.storage)]
    kills, during_write, lost = Counter(), Counter(), Counter()
    for seed, case in zip(range(args.kills), itertools.cycle(cases)):
        result = kill_while_saving(case, seed, args.megabytes)
        kills[case] += 1
        during_write[case] += result.during_write
        if result.error:
            lost[case] += 1
            print(case, seed, result.error)
    for case in cases:
        print(
            f"{' '.join(case):36} {kills[case]} kills, {during_write[case]} in mid-write, {lost[case]} lost"
        )
    print(
        f"best lost in {lost.total()} of {kills.total()} kills, {during_write.total()} of them in mid-write"
    )
    raise SystemExit(bool(lost))


if __name__ == "__main__":
    main()
