"""The stored form of a Monitor's state: strict JSON with a format version."""

import math
from collections.abc import Mapping
from typing import Any

from ._checks import check_bool, check_finite, check_integer
from ._rule import Mode, State

VERSION = 1
NON_FINITE = ("nan", "inf", "-inf")

type History = list[tuple[int, float]]
type StateDict = dict[str, Any]
type StoredState = Mapping[str, Any]


def dump_number(value: float) -> float | str:
    """Return `value` as strict JSON: unchanged if it is finite, and otherwise as "nan", "inf" or "-inf"."""
    return value if math.isfinite(value) else str(value)


def _parse_number(name: str, stored: object) -> float:
    """Convert the result of `dump_number` back to a float, or raise an error that names `name`."""
    return float(str(stored)) if stored in NON_FINITE else check_finite(name, stored)


def dump_history(history: History) -> StateDict:
    """Return the entry that stores `history` in a state, or no entry if it is empty.

    `torch.distributed.checkpoint.load` requires each key of a new monitor's state, and the checkpoints of
    releases before 0.5 lack this one.
    """
    return {"history": [[step, dump_number(value)] for step, value in history]} if history else {}


def parse_history(stored: StoredState) -> History:
    """Return the (step, value) pairs of a state, which has none if it is from before release 0.5."""
    pairs = stored.get("history", ())
    return [(check_integer("history", step), _parse_number("history", value)) for step, value in pairs]


def dump_state(mode: Mode, state: State, kept: bool, saver_state: StoredState) -> StateDict:
    """Build the dict that `Monitor.state_dict` returns. `kept` is whether the best weights are stored.

    Its keys are part of the stored format.
    """
    return {
        "version": VERSION,
        "mode": mode,
        "seen": state.evaluation_count,
        "last": None if state.last is None else dump_number(state.last),
        "reference": state.reference,
        "counter": state.counter,
        "best": state.best,
        "best_step": state.best_step,
        "is_best": state.is_best,
        "kept": kept,
        "saver": saver_state,
    }


def parse_state(mode: Mode, stored: StoredState) -> tuple[State, bool, StoredState]:
    """Return (state, whether the best weights are stored, saver state) from a dict of `dump_state`.

    Raise if `stored` is malformed, is from a newer release, or was saved with a mode other than `mode`.
    """
    if not isinstance(stored, Mapping):
        raise TypeError(f"expected the dict that state_dict() returned, got {type(stored).__name__}")

    def read_optional_number(key: str) -> float | None:
        """Return `stored[key]` as a finite float or None, or raise if it is neither."""
        return None if stored[key] is None else check_finite(key, stored[key])

    try:
        if check_integer("version", stored["version"], 1) > VERSION:
            raise ValueError(
                f"this state has format version {stored['version']}, newer than {VERSION}; "
                "upgrade stopwatch_es"
            )
        if stored["mode"] != mode:
            raise ValueError(f"this state was saved with mode={stored['mode']!r}, not mode={mode!r}")
        state = State(
            evaluation_count=check_integer("seen", stored["seen"], 0),
            last=None if stored["last"] is None else _parse_number("last", stored["last"]),
            reference=read_optional_number("reference"),
            counter=check_integer("counter", stored["counter"], 0),
            best=read_optional_number("best"),
            best_step=None if stored["best"] is None else check_integer("best_step", stored["best_step"]),
            is_best=check_bool("is_best", stored["is_best"]),
        )
        return state, check_bool("kept", stored["kept"]), dict(stored["saver"])
    except KeyError as error:
        raise ValueError(f"expected the dict that state_dict() returned; this one lacks {error}") from None
