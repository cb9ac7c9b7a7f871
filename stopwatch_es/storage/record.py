"""The evaluation that stored weights belong to."""

from typing import NamedTuple

from .._rule import Mode


class Record(NamedTuple):
    """The evaluation that a set of weights belongs to.

    Attributes:
        value: The monitored metric's value.
        step: The step of the evaluation.
        mode: "min" if lower values are better, or "max" if higher values are.
        is_best: Whether `value` was the best so far, at the time of that evaluation.
    """

    value: float
    step: int
    mode: Mode
    is_best: bool
