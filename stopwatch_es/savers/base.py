"""The interface between a Monitor and the storage of its best weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, override

from .._pickling import Picklable, PickleState
from ..storage.format import Format
from ..storage.npz import NPZ_FORMAT
from ..storage.record import Record
from ..weights.template import dump_template, parse_template
from ..weights.tree import Weights


class Saver(Picklable, ABC):
    """A strategy for storing weights. Implement `save` and `load`; every other hook is optional.

    Examples:
        >>> from stopwatch_es import Monitor
        >>> class KeepAll(Saver):
        ...     def __init__(self):
        ...         self.bests = []
        ...     def save(self, weights, record):
        ...         self.bests.append(self.format.copy(weights))
        ...     def load(self):
        ...         return self.format.copy(self.bests[-1])
        >>> monitor = Monitor(saver=KeepAll())
        >>> monitor.should_stop(0.5, [1, 2])
        False
        >>> monitor.load()
        [1, 2]
    """

    format: Format = NPZ_FORMAT
    """Copies, writes and reads the type of weights that the monitor passes."""

    attached: bool = False
    """Whether a monitor uses this saver."""

    like: Weights = None
    """A template of the monitor's weights: their structure, array types and devices."""

    @override
    def __init_subclass__(cls, **kwargs: object) -> None:
        """Disable the built-in fast paths, which would bypass a subclass's `save`, `load` or `state_dict`."""
        super().__init_subclass__(**kwargs)
        methods = (cls.save, cls.load, cls.state_dict)
        if not all(method.__module__.startswith("stopwatch_es.") for method in methods):
            for name in ("_view_weights", "_stage_weights", "_get_checkpoint_state"):
                if getattr(cls, name).__module__.startswith("stopwatch_es."):
                    setattr(cls, name, getattr(Saver, name))

    @abstractmethod
    def save(self, weights: Weights, record: Record) -> None:
        """Store weights, either completely or not at all.

        Args:
            weights: The live weights. Copy or write them before returning, since training modifies them.
            record: The evaluation that the weights belong to.
        """

    @abstractmethod
    def load(self) -> Weights:
        """Load the best saved weights.

        Returns:
            Weights that share no memory with the stored ones.

        Raises:
            NoCheckpointError: If no weights have been saved.
        """

    def wants(self, record: Record) -> bool:
        """Return whether to `save` the weights of `record`. Called for each finite value after warm-up.

        Args:
            record: The current evaluation.

        Returns:
            Whether to save the evaluation's weights. The default is `record.is_best`.
        """
        return record.is_best

    def held(self) -> Record | None:
        """Return the record (value and step) of the stored best weights, or None if it is unknown.

        The monitor calls this after `save` raised, since Ctrl-C can arrive after the weights were stored.

        Returns:
            The record of the weights that `load` would return, or None if it is unknown.
        """
        return None

    def attach(self, format: Format) -> None:
        """Mark this saver as used by a monitor, and store that monitor's `format`.

        Args:
            format: The format of the monitor's weights, which becomes `self.format`.

        Raises:
            ValueError: If this saver is already attached to a monitor.
        """
        if self.attached:
            raise ValueError("saver already serves another monitor; create a new saver for each monitor")
        self.format, self.attached = format, True

    def reset(self) -> None:
        """Forget the previous run's best weights. `Monitor.reset` calls this; the default does nothing."""

    def begin(self) -> None:
        """Allow `save` to finish in the background until `end`. Called on entering `with monitor:`."""

    def check(self) -> None:
        """Raise the error of any failed background save. Each `should_stop` in `with monitor:` calls this."""

    def flush(self) -> None:
        """Wait for background work and raise its error, if any. Called when `should_stop` returns True."""

    def end(self) -> None:
        """Finish all background saves, by default with `flush`. Called on any exit from `with monitor:`."""
        self.flush()

    def state_dict(self) -> dict[str, Any]:
        """Wait for background work, and return this saver's state.

        Returns:
            The state that `load_state_dict` needs. The default is empty.
        """
        self.flush()
        return {}

    def load_state_dict(self, state: Mapping[str, Any], best: Record | None) -> Record | None:
        """Restore this saver from `state`, and return the record of the best weights that it now holds.

        An override that raises must leave the saver unchanged.

        Args:
            state: The result of `state_dict`.
            best: The record whose weights the resumed monitor expects, or None if it expects none.

        Returns:
            The record of the best weights that are actually stored. The default returns `best`, and so
            assumes that the weights outlived the process unchanged.
        """
        return best

    def _view_weights(self) -> Weights:
        """Return the best weights, possibly without a copy, for immediate read-only use."""
        return self.load()

    def _stage_weights(self, weights: Weights) -> Weights:
        """Return a host-memory copy of `weights`, which a later `save` can store after they have changed."""
        return self.format.copy(weights)

    def _get_checkpoint_state(self, live: Weights) -> dict[str, Any]:
        """Return `state_dict()` for a training checkpoint that is serialized immediately.

        `live` is the model's current weights, which that checkpoint also holds. An override may therefore
        reference them, or its own buffers, instead of making a copy.
        """
        return self.state_dict()

    @override
    def _get_pickle_state(self) -> PickleState:
        return {"format": self.format, "attached": self.attached, "like": dump_template(self.like)}

    @override
    def _set_pickle_state(self, state: PickleState) -> None:
        self.format = state["format"]
        self.attached = state["attached"]
        self.like = parse_template(state["like"])
