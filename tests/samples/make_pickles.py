"""Builds the objects whose pickles are in `pickles/`.

To add a release's samples, run `python -m tests.samples.make_pickles OUTPUT_DIRECTORY` under that release.
Every object has observed 3, 1 and 2 with a patience of 2, and its best weights have the value 2.
"""

import os
import pickle
import sys
import threading
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from stopwatch_es import FileSaver, Monitor, Saver, TopKSaver, replay
from tests.samples.make import CURVE, run_lightning_fit, run_transformers_training

VALUES = CURVE[:3]
Weights = namedtuple("Weights", "bias")


class ListSaver(Saver):
    """A user's own saver."""

    def __init__(self):
        self.saved = []

    def save(self, weights, record):
        self.saved.append(self.format.copy(weights))

    def load(self):
        return self.format.copy(self.saved[-1])


class LabelledSaver(FileSaver):
    """A user's subclass with an attribute of its own."""

    def __init__(self, path):
        super().__init__(path)
        self.label = "fold 3"


class LockingSaver(FileSaver):
    """A user's subclass with its own pickling methods, which omit a lock."""

    def __init__(self, path):
        super().__init__(path)
        self.lock = threading.Lock()

    def __getstate__(self):
        state = dict(super().__getstate__())
        del state["lock"]
        return state

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


@dataclass(slots=True)
class SlotSaver(Saver):
    """A user's own saver that stores the weights in a slot."""

    weights: object = None

    def save(self, weights, record):
        self.weights = self.format.copy(weights)

    def load(self):
        return self.format.copy(self.weights)


class ArrayModel:
    stop_training = False
    bias = None

    def get_weights(self):
        return [self.bias]

    def set_weights(self, weights):
        (self.bias,) = weights


def write_pickle(weights, path):
    path.write_bytes(pickle.dumps(weights))


def read_pickle(path):
    return pickle.loads(path.read_bytes())


def make_monitor(make_saver, make_array=np.array):
    monitor = Monitor(patience=2, min_delta=0.25, saver=make_saver())
    for index, value in enumerate(VALUES):
        monitor.should_stop(value, Weights(make_array([index + 1.0])))
    return monitor


def make_jax_monitor():
    import jax.numpy as jnp

    return make_monitor(partial(FileSaver, "jax.npz"), jnp.array)


def make_torch_stopper(path):
    from stopwatch_es.adapters.torch import EarlyStopping

    stopper, model = EarlyStopping(2, path, min_delta=0.25, timeout=7), torch.nn.Linear(1, 1)
    for index, value in enumerate(VALUES):
        torch.nn.init.constant_(model.bias, index + 1)
        stopper.should_stop(value, model)
    return stopper


def make_plain_callback():
    from stopwatch_es.adapters.callback import EarlyStopping

    callback = EarlyStopping(patience=2, min_delta=0.25, strict=False)
    callback.set_model(model := ArrayModel())
    callback.on_train_begin()
    for index, value in enumerate(VALUES):
        model.bias = np.array([index + 1.0])
        callback.on_epoch_end(index, {"val_loss": value})
    callback.on_train_end()
    return callback


def make_callback_with_user_attributes():
    callback = make_plain_callback()
    callback._threshold, callback._best_path = 0.5, "best.npz"
    return callback


def make_keras_callback(path):
    import keras

    from stopwatch_es.adapters.keras import EarlyStopping

    def set_bias_and_loss(epoch, logs):
        model.layers[0].bias.assign([epoch + 1.0])
        logs["loss"] = CURVE[epoch]

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callback = EarlyStopping("loss", patience=2, path_to_save=path)
    script = keras.callbacks.LambdaCallback(on_epoch_end=set_bias_and_loss)
    backup = keras.callbacks.BackupAndRestore("backup")
    model.fit(np.ones((1, 1)), np.ones(1), epochs=3, callbacks=[script, callback, backup], verbose=0)
    return callback


def make_unused_lightning_callback():
    from stopwatch_es.adapters.lightning import EarlyStopping

    return EarlyStopping("val_accuracy", patience=4, target=0.9, restore_best_weights=False)


def make_unused_trainer_callback():
    from stopwatch_es.adapters.transformers import EarlyStoppingCallback

    return EarlyStoppingCallback(4, 0.5)


FACTORIES = {
    "monitor-memory": partial(make_monitor, lambda: None),
    "monitor-file": partial(make_monitor, partial(FileSaver, "monitor.npz", "overwrite")),
    "monitor-top-k": partial(make_monitor, partial(TopKSaver, "top", 2)),
    "monitor-external": partial(
        make_monitor, partial(FileSaver, "external.pkl", write=write_pickle, read=read_pickle)
    ),
    "monitor-own-saver": partial(make_monitor, ListSaver),
    "monitor-saver-subclass": partial(make_monitor, partial(LabelledSaver, "subclass.npz")),
    "monitor-locking-saver": partial(make_monitor, partial(LockingSaver, "locking.npz")),
    "monitor-slot-saver": partial(make_monitor, SlotSaver),
    "monitor-jax": make_jax_monitor,
    "replay": partial(replay, VALUES, patience=2),
    "torch-memory": partial(make_torch_stopper, None),
    "torch-file": partial(make_torch_stopper, "torch.pt"),
    "torch-safetensors": partial(make_torch_stopper, "torch.safetensors"),
    "callback": make_plain_callback,
    "callback-attributes": make_callback_with_user_attributes,
    "keras-memory": partial(make_keras_callback, None),
    "keras-file": partial(make_keras_callback, "keras.weights.h5"),
    "lightning": lambda: run_lightning_fit(3)[0],
    "lightning-unused": make_unused_lightning_callback,
    "transformers": lambda: run_transformers_training(3)[0],
    "transformers-unused": make_unused_trainer_callback,
}


class RelativePathPickler(pickle.Pickler):
    """Stores paths relative to the working directory, so that a sample finds its files anywhere."""

    def reducer_override(self, value):
        if isinstance(value, Path):
            return type(value), (os.path.relpath(value),)
        return NotImplemented


def write_samples(output_directory):
    os.makedirs(output_directory)
    os.chdir(output_directory)
    for name, make_object in FACTORIES.items():
        with suppress(ImportError):  # release 0.3 has no EarlyStoppingCallback
            value = make_object()
            with open(f"{name}.pickle", "wb") as file:
                RelativePathPickler(file).dump(value)


if __name__ == "__main__":
    from tests.samples import make_pickles  # a pickle must not name `__main__`

    make_pickles.write_samples(sys.argv[1])
