"""The attributes and methods that all callbacks have."""

from typing import TYPE_CHECKING, override

from .._descriptors import ReadOnlyAttribute
from .._pickling import Picklable, PickleState
from .._state_dict import StateDict, StoredState
from ..savers.base import Saver
from ..storage.checkpoint_file import StrPath
from .binding import Model
from .fit import Fit
from .fit_state import get_scalar_metrics
from .metrics import escape_control_characters
from .stopper import Stopper

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Callback(Picklable):
    """The base of a framework's callback. A subclass sets `fit`, and calls it from the framework's hooks.

    Args:
        monitor: The name of the metric to monitor.
        mode: "min" or "max". "auto" asks the framework or reads the metric's name, and raises if neither
            gives the direction.
        verbose: 1 prints the stop and the restore; 2 also prints each evaluation.
        restore_best_weights: Whether the fit ends on the best weights. The default, None, restores them
            unless another component sets the final weights. True raises in that case, and False only stops.
        strict: Whether to raise if a validation lacks the metric and no earlier one has reported it.
        judge_start: Whether to validate before the first step, so that the initial weights can be the best.
    """

    fit: Fit

    stopper = ReadOnlyAttribute[Stopper]("fit.stopper")
    """The `Monitor` that decides when to stop."""
    best = ReadOnlyAttribute[float | None]("stopper.best")
    """The best value of the metric, or None."""
    best_epoch = ReadOnlyAttribute[int | None]("fit.best_epoch")
    """The epoch of `best`, counted from 0. It is -1 for the initial weights."""
    best_metrics = ReadOnlyAttribute[dict[str, float]]("fit.best_metrics")
    """Every scalar metric that was reported with `best`."""
    stopped_epoch = ReadOnlyAttribute[int]("fit.stopped_epoch")
    """The epoch in which this callback stopped the fit, counted from 0. It is 0 if it did not."""

    mode = ReadOnlyAttribute[str]("stopper.mode")
    patience = ReadOnlyAttribute[int | None]("stopper.patience")
    min_delta = ReadOnlyAttribute[float]("stopper.min_delta")
    relative = ReadOnlyAttribute[bool]("stopper.relative")
    baseline = ReadOnlyAttribute[float | None]("stopper.baseline")
    warmup = ReadOnlyAttribute[int]("stopper.warmup")
    min_evals = ReadOnlyAttribute[int]("stopper.min_evals")
    target = ReadOnlyAttribute[float | None]("stopper.target")
    divergence = ReadOnlyAttribute[float | None]("stopper.divergence")
    path_to_save = ReadOnlyAttribute[StrPath | None]("stopper.path_to_save")
    saver = ReadOnlyAttribute[Saver]("stopper.saver")
    verbose = ReadOnlyAttribute[int]("fit.options.verbose")
    strict = ReadOnlyAttribute[bool]("fit.options.strict")
    judge_start = ReadOnlyAttribute[bool]("fit.options.judge_start")

    @property
    def monitor(self) -> str:
        """The name of the monitored metric. Assigning another name starts a new run."""
        return self.fit.monitor

    @monitor.setter
    def monitor(self, name: str) -> None:
        self.fit.monitor = name

    @property
    def restore_best_weights(self) -> bool:
        """Whether the best weights are loaded into the model at the end of the fit.

        By default, this is False if another callback or the trainer sets the final weights, and else True.
        """
        return self.fit.restore_best_weights

    @restore_best_weights.setter
    def restore_best_weights(self, value: bool | None) -> None:
        self.fit.request_restore(value)

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a framework's checkpoint. It is part of the stored format."""
        return f"stopwatch_es.EarlyStopping({self.monitor}){self.fit.name_suffix}"

    def restore(self, model: Model = None) -> None:
        """Load the best weights into a model. This also works after Ctrl-C.

        Args:
            model: The model to modify; by default that of the last fit.

        Raises:
            NoCheckpointError: If no weights are stored.
            ValueError: If there is no model, or the weights do not match it.
        """
        self.fit.restore(model)

    # The annotations are quoted so that `inspect.signature` works without matplotlib.
    def plot(self, ax: "Axes | None" = None) -> "Axes":  # noqa: UP037
        """Plot the metric with its best value, the non-improving evaluations and the stop.

        Args:
            ax: The matplotlib axes to draw on; by default those of a new figure.

        Returns:
            The axes.

        Raises:
            ModuleNotFoundError: If the `plot` extra is not installed.
        """
        unit = "epoch" if self.fit.options.steps_are_epochs else "step"
        return self.stopper.plot(ax, metric=escape_control_characters(self.monitor), unit=unit)

    def get_summary(self) -> StateDict:
        """Summarize the run for a log or an experiment tracker.

        Returns:
            The stopper's `get_summary()`, plus `monitor`, `best_epoch` and `best_metrics`. It is strict JSON,
            so a metric that is not finite is a string.
        """
        return self.stopper.get_summary() | {
            "monitor": self.monitor,
            "best_epoch": self.best_epoch,
            "best_metrics": get_scalar_metrics(self.best_metrics),
        }

    def state_dict(self) -> StateDict:
        """Return the state that `load_state_dict` needs to resume this run.

        Returns:
            The stopper's `state_dict()`, plus the best epoch and its metrics.
        """
        return self.fit.state_dict()

    def load_state_dict(self, state_dict: StoredState) -> None:
        """Load the best value, the counters and the saver's state, so that the next fit resumes that run.

        Args:
            state_dict: The result of `state_dict`.

        Raises:
            ValueError: If the state has another mode, or is from a newer release.
            CheckpointError: If the run's file is missing, corrupt or another run's.
        """
        self.fit.load_state_dict(state_dict)

    @override
    def _get_pickle_state(self) -> PickleState:
        return {"fit": self.fit}

    @override
    def _set_pickle_state(self, state: PickleState) -> None:
        self.fit = state["fit"]
