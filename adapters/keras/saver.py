"""The saver for Keras's file formats, which only a model can write and read."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import override

import keras
import numpy as np

from stopwatch_es import FileSaver, MemorySaver, NoCheckpointError, Record
from stopwatch_es._pickling import PickleState
from stopwatch_es._state_dict import StateDict, StoredState
from stopwatch_es.adapt.weak_reference import WeakReference
from stopwatch_es.savers.staged_file import StagedFile, StagedFileCopier
from stopwatch_es.storage.checkpoint_file import StrPath
from stopwatch_es.weights.template import match_template
from stopwatch_es.weights.tree import Weights

from .private_api import flatten_layers
from .variables import get_torch_buffers, get_weight_variables, preserve_variables, view_as_numpy


def is_keras_file(path: StrPath) -> bool:
    """Return whether `path` ends in `.keras` or `.weights.h5`."""
    return os.fspath(path).endswith((".keras", ".weights.h5"))


def read_weights(model: keras.Model, path: Path) -> Weights:
    """Return the weights in a Keras file, by loading it into `model` and undoing the load."""
    optimizer = getattr(model, "optimizer", None)  # `load_weights` also sets its variables
    modified_variables = [
        *model.variables,
        *get_torch_buffers(model),
        *(optimizer.variables if optimizer else ()),
    ]
    with preserve_variables(model, modified_variables), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model.load_weights(str(path))
        return [np.array(view_as_numpy(variable)) for variable in get_weight_variables(model)]


class _ModelSerializer:
    """Writes and reads Keras files through a weakly referenced model, which it leaves unchanged."""

    model = WeakReference()

    def write(self, weights: Weights, path: Path) -> None:
        """Save the model to the Keras file `path` with `weights` assigned, then undo the assignment.

        If `weights` is a `StagedFile`, which this method wrote earlier, link it without using the model.
        """
        if isinstance(weights, StagedFile):
            weights.link_to(path)
            return
        model = self.model()
        pairs = zip(get_weight_variables(model), weights, strict=True)
        differing = [
            (variable, array)
            for variable, array in pairs
            if not np.array_equal(view_as_numpy(variable), array)
        ]
        with preserve_variables(model, [variable for variable, _ in differing]):  # as with EMA
            for variable, array in differing:
                variable.assign(np.array(array))  # JAX would alias the saver's buffer
            if path.name.endswith(".keras"):
                model.save(str(path))
            else:
                model.save_weights(str(path))

    def read(self, path: Path) -> Weights:
        """Return the weights in the Keras file `path`, or raise `NoCheckpointError` if no model is set."""
        if self.model() is None:
            raise NoCheckpointError(f"only a model can read {path}; use restore(model)")
        return read_weights(self.model(), path)


class KerasSaver(FileSaver):
    """Saves the best weights in a Keras file, and keeps a copy in memory.

    The copy is needed because Keras's files merge LoRA's adapters and store zeros for them.

    Keras writes the file from the live model, in the training thread. During a fit, the writer thread then
    computes its checksum, syncs it, and renames or uploads it.

    Args:
        path: The path or URL of the file. It ends in `.keras` or `.weights.h5`.
    """

    _verify_first_write = False

    def __init__(self, path: StrPath) -> None:
        self._serializer = _ModelSerializer()
        self._memory = MemorySaver()
        super().__init__(path, write=self._serializer.write, read=self._serializer.read)

    def set_model(self, model: keras.Model) -> None:
        """Set the model that writes and reads the file.

        Args:
            model: A built model. It is referenced weakly.
        """
        self._serializer.model = WeakReference(model)

    def _is_file_lossy(self) -> bool:
        """Return whether the model has LoRA layers, whose adapters a Keras file merges into the kernels."""
        return any(
            getattr(layer, "lora_enabled", False) for layer in flatten_layers(self._serializer.model())
        )

    def check_best_is_recoverable(self) -> None:
        """Check that the best weights can be loaded with their LoRA adapters.

        Raises:
            ValueError: If the model uses LoRA and the best weights are only in the file.
        """
        if self._memory.held() is None and self._is_file_lossy():
            raise ValueError(
                f"cannot resume: the best weights are only in {self.path}, where Keras has merged "
                "LoRA's adapters, so they could not be trained again. Start a new run; the file is kept"
            )

    @override
    def _submit(self, weights: Weights, record: Record | None) -> Weights:
        return self._writer.submit(StagedFileCopier(), weights, record)

    @override
    def _write(
        self, weights: Weights, record: Record, is_snapshot_valid: Callable[[], bool] = lambda: True
    ) -> None:
        if not isinstance(weights, StagedFile):
            super()._write(weights, record, is_snapshot_valid)
            return
        try:
            super()._write(weights, record, is_snapshot_valid)
        except FileNotFoundError:
            if not weights.is_committed:  # by a signal handler's `state_dict`, or just before Ctrl-C
                raise
        weights.mark_committed()

    @override
    def _get_best_job(self) -> None:
        """Return None, since a job holds a `StagedFile` instead of weights."""

    @override
    def _view_weights(self) -> Weights:
        return self._memory._view_weights() if self._memory.held() else self.load()

    @override
    def _stage_weights(self, weights: Weights) -> Weights:
        return self._memory._stage_weights(weights)

    @override
    def _get_best_in_memory(self) -> Weights:
        return (
            self._memory._view_weights()
            if self._memory.held() and self._serializer.model() is not None
            else None
        )

    @override
    def save(self, weights: Weights, record: Record) -> None:
        weights = self._stage_weights(weights)
        write = partial(self._serializer.write, weights)
        try:
            super().save(StagedFile(self.path, write) if self._is_async else weights, record)
        finally:
            if self.held() == record:
                self._memory.save(weights, record)

    @override
    def load(self, like: Weights = None) -> Weights:
        self.check_best_is_recoverable()
        self._writer.wait()
        weights = self._memory.load() if self._memory.held() else super().load()
        return weights if like is None else match_template(weights, like)

    @override
    def reset(self) -> None:
        super().reset()
        self._memory.reset()

    @override
    def end(self) -> None:
        self._memory.end()
        super().end()

    @override
    def state_dict(self) -> StateDict:
        return super().state_dict() | (self._memory.state_dict() if self._is_file_lossy() else {})

    @override
    def load_state_dict(self, state: StoredState, best: Record | None) -> Record | None:
        file_record = super().load_state_dict({key: state[key] for key in state.keys() - {"weights"}}, best)
        return self._memory.load_state_dict(state, best if "weights" in state else None) or file_record

    @override
    def _get_pickle_state(self) -> PickleState:
        return super()._get_pickle_state() | {"write": None, "read": None, "memory": self._memory}

    @override
    def _set_pickle_state(self, state: PickleState) -> None:
        self._serializer = _ModelSerializer()
        self._memory = state["memory"]
        super()._set_pickle_state(state | {"write": self._serializer.write, "read": self._serializer.read})
