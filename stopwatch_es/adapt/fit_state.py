"""What a `Fit` adds to its stopper: options, a status and stored state."""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Literal, NamedTuple

from .._checks import check_real
from .._state_dict import StateDict, StoredState, dump_number

AutoMode = Literal["auto", "min", "max"]
type Metrics = Mapping[str, object]


class FitOptions(NamedTuple):
    """The fixed options of a `Fit`, which documents them."""

    mode: AutoMode
    framework_knows_mode: bool
    steps_are_epochs: bool
    verbose: int
    strict: bool
    judge_start: bool
    has_saver: bool  # whether the user gave `saver` or `path_to_save`


class FitStatus(Enum):
    """Where a `Fit` is in the framework's life cycle."""

    IDLE = auto()  # before the first fit, or after an interrupted one
    RUNNING = auto()
    FINISHED = auto()


class FitState(NamedTuple):
    """The part of a callback's `state_dict()` that its stopper does not have."""

    last_evaluation_id: int | None = None
    best_epoch: int | None = None
    best_metrics: Mapping[str, float | str] = {}
    has_weight_swap: bool = False  # whether something swapped other weights into the model for a validation
    validation_sizes: list[int] | None = None  # the lengths of the validation datasets, if known
    expected_start: float | None = None  # what a fit's initial weights must score to continue the run
    is_start_pending: bool = False  # whether the next evaluation is that of the initial weights


FIELD_BY_STORED_KEY = {
    "judged_at": "last_evaluation_id",
    "best_epoch": "best_epoch",
    "best_metrics": "best_metrics",
    "saw_swap": "has_weight_swap",
    "validation_sizes": "validation_sizes",
    "expected_start": "expected_start",
    "awaits_start": "is_start_pending",
}


def dump_fit_state(state: FitState) -> StateDict:
    """Convert `state` to strict JSON, under the keys of the stored format."""
    stored = {key: getattr(state, field) for key, field in FIELD_BY_STORED_KEY.items()}
    return stored | {"best_metrics": dict(state.best_metrics)}


def parse_fit_state(stored: StoredState) -> FitState:
    """Build a `FitState` from a dict that `dump_fit_state` returned. Missing keys get their defaults."""
    state = FitState(**{field: stored[key] for key, field in FIELD_BY_STORED_KEY.items() if key in stored})
    if stored.get("finished") and "expected_start" not in stored:  # as release 0.4.0 stored it
        return state._replace(expected_start=stored["best"])
    return state


def get_scalar_metrics(metrics: Metrics) -> dict[str, float | str]:
    """Return the metrics that are single numbers, as strict JSON: a non-finite one becomes a string."""
    scalars: dict[str, float | str] = {}
    for name, value in metrics.items():
        with suppress(TypeError, ValueError):
            scalars[str(name)] = dump_number(check_real(name, value))
    return scalars
