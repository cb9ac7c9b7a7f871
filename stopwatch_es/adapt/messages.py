"""What a fit prints and warns about."""

import math
from collections.abc import Iterable

from .._errors import warn_user
from .console import print_line
from .metrics import escape_control_characters
from .stopper import Stopper

EPOCH_NOTE = "; epochs count from 1 here"  # as in a progress bar, and unlike `best_epoch`


def format_names(names: Iterable[object]) -> str:
    """Return `names` as one sorted, comma-separated string, with control characters escaped."""
    return escape_control_characters(", ".join(sorted(map(str, names))))


def print_stop(stopper: Stopper, steps_are_epochs: bool) -> None:
    """Print the step at which `stopper` stopped, and its reason."""
    step, _ = stopper.history[-1]
    if steps_are_epochs:
        print_line(f"Epoch {step + 1}: early stopping ({stopper.reason}){EPOCH_NOTE}")
    else:
        print_line(f"Step {step}: early stopping ({stopper.reason})")


def print_restore(stopper: Stopper, monitor: str, steps_are_epochs: bool, is_initial: bool) -> None:
    """Print the step or epoch of the best weights that are being restored, and their value of `monitor`.

    `is_initial` means that they are the weights from before the first training step.
    """
    step = stopper.best_step or 0
    origin = f"epoch {step + 1}" if steps_are_epochs else f"step {step}"
    score = f"{escape_control_characters(monitor)} {stopper.best:.6g}"
    note = EPOCH_NOTE if steps_are_epochs else ""
    print_line(f"Restoring the best weights, from {'the start' if is_initial else origin} ({score}){note}")


def warn_if_scheduler_cannot_act(
    stopper: Stopper, scheduler_patience: int, required_patience: float, ignored_count: int = 0
) -> None:
    """Warn if `stopper` would end the fit before it has trained at `ReduceLROnPlateau`'s lower rate.

    Args:
        stopper: The stopper that monitors the scheduler's metric.
        scheduler_patience: The scheduler's own `patience`, for the message.
        required_patience: The smallest patience of `stopper` that allows one epoch at the lower rate.
        ignored_count: The number of initial evaluations that the stopper never receives.
    """
    if stopper.patience is None or not stopper.communicator.is_rank_zero:
        return
    effective_patience = max(stopper.patience + stopper.warmup, stopper.min_evals - 1) + ignored_count
    if effective_patience < required_patience < math.inf:
        warn_user(
            f"early stopping with patience={stopper.patience} ends the fit before ReduceLROnPlateau with "
            f"patience={scheduler_patience} gets an epoch at its lower rate. Stop with "
            f"patience={math.ceil(required_patience)} or more"
        )
