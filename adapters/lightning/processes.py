"""What the callback sends to other processes: DataLoader workers, and the main process of `ddp_spawn`."""

import os
import tempfile
from copy import deepcopy
from functools import partial
from typing import Any, override
from uuid import uuid4
from weakref import WeakValueDictionary

import torch

from stopwatch_es import MemorySaver
from stopwatch_es._pickling import is_pickling_for_child_process
from stopwatch_es._state_dict import StoredState
from stopwatch_es.adapt import Fit

from . import private_api
from .packages import Trainer

_channels: WeakValueDictionary[str, ResultChannel] = WeakValueDictionary()


def copy_without_weights(fit: Fit) -> Fit:
    """Deep-copy `fit` to send it to another process, with an empty `MemorySaver` and no process group."""
    stopper: Any = fit.stopper
    replacements = {id(stopper.saver): MemorySaver(), id(stopper.group): None}
    return deepcopy(fit, replacements)


class CallbacksByStateKey(dict[str, Any]):
    """The callbacks of a Trainer's last fits. A child process does not receive them, or their weights."""

    @override
    def __reduce__(self) -> tuple[object, ...]:
        items = () if is_pickling_for_child_process() else self.items()
        return CallbacksByStateKey, (), None, None, iter(items)


def get_last_fit_callbacks(trainer: Trainer) -> CallbacksByStateKey:
    """Return the dict, stored on `trainer`, of the callback that last ran a fit under each `state_key`.

    `configure_callbacks` creates a new callback for each Trainer call, so a callback cannot store that.
    """
    callbacks: CallbacksByStateKey = vars(trainer).setdefault("_stopwatch_es", CallbacksByStateKey())
    return callbacks


class ResultChannel:
    """Carries a fit's state from rank zero to the main process, which receives no hook from Lightning.

    Lightning returns one pickled message. Unpickling the added part loads the state into `fit`.
    """

    def __init__(self, fit: Fit | None, key: str | None = None) -> None:
        self._fit = fit
        self.key = key or uuid4().hex
        _channels[self.key] = self

    def send_result(self, trainer: Trainer, fit: Fit) -> None:
        """Add the state of `fit` to the results of a spawn-based strategy. Every rank must call this."""
        if private_api.has_multiprocessing_launcher(trainer):
            result = (fit.state_dict(), fit.stopped_epoch)
            if trainer.is_global_zero:
                private_api.add_launcher_result(trainer, self.key, _Message(self.key, result))

    def receive_result(self, state: StoredState, stopped_epoch: int) -> None:
        """Load the `state` and `stopped_epoch` of a child process's finished fit."""
        if (fit := self._fit) is not None:
            fit.load_finished_fit(state, stopped_epoch)


class _Message:
    """Delivers `result` to the channel with `key` in the process that unpickles it."""

    def __init__(self, key: str, result: object) -> None:
        self._key = key
        self._result = result

    @override
    def __reduce__(self) -> tuple[object, ...]:
        """Write the result to a temporary file, and pickle only its path.

        Lightning reads its pipe after the sender has exited, so a full pipe would deadlock.
        """
        with tempfile.NamedTemporaryFile(prefix="stopwatch_es-", delete=False) as file:
            torch.save(self._result, file)
        return partial(_deliver_result, self._key), (file.name,)


def _deliver_result(key: str, path: str) -> None:
    """Load the fit result at `path` into this process's `ResultChannel` with `key`, and delete the file."""
    try:
        if (channel := _channels.get(key)) is not None:  # `configure_callbacks` runs only in the child
            channel.receive_result(*torch.load(path, "cpu", weights_only=False))
    finally:
        os.remove(path)
