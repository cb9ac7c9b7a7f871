"""Replays recorded values through a Monitor."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any, SupportsFloat

from .._monitor import Monitor


def replay(values: Iterable[SupportsFloat], *, steps: Iterable[int] | None = None, **options: Any) -> Monitor:
    """Feed recorded metric `values` to a new `Monitor` until it stops, and return that monitor.

    Args:
        values: The metric's value at each evaluation.
        steps: The step of each value; by default its index.
        **options: The keyword arguments of `Monitor`.

    Returns:
        The monitor, in its state at the stop or after the last value.

    Raises:
        TypeError: If an option or a value has the wrong type.
        ValueError: If an option is out of range, or only one of `values` and `steps` ends before the stop.

    Examples:
        >>> monitor = replay([0.9, 0.5, 0.6, 0.7, 0.4], patience=2)
        >>> monitor.stopped, monitor.best, monitor.history[-1]
        (True, 0.5, (3, 0.7))
    """
    monitor = Monitor(**options)
    monitor.checks_step_order = False  # the steps of a log may restart
    for value, step in zip(values, repeat(None) if steps is None else steps, strict=steps is not None):
        if monitor.should_stop(value, step=step):
            break
    return monitor
