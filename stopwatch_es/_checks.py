"""Argument checks, which convert what users pass into plain Python values."""

import math
import operator
from contextlib import suppress
from numbers import Real
from reprlib import repr as short_repr
from typing import Any

from ._rule import Options


def check_real(name: str, value: object) -> float:
    """Convert a real scalar or a one-element tensor to a float, or raise an error that names `name`."""
    if isinstance(value, float):
        return float(value)
    number: Any = value
    if not hasattr(number, "item") and hasattr(number, "numpy"):  # TensorFlow, Keras variables
        number = number.numpy()
    if hasattr(number, "item"):
        shape = getattr(number, "shape", ())
        if shape and math.prod(shape) != 1:
            raise ValueError(f"{name} must be a single number, got shape {tuple(shape)}; take its mean first")
        # Unlike float(), item() does not warn on a tensor that requires grad. On np.ma.masked it returns 0.
        number = None if type(number).__name__ == "MaskedConstant" else number.item()
    if type(number) is not float and (isinstance(number, bool) or not isinstance(number, Real)):
        raise TypeError(f"{name} must be a real number or a one-element tensor, got {short_repr(value)}")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} must be a number that fits in a float") from None


def check_integer(name: str, value: object, minimum: int | None = None) -> int:
    """Convert an integer of at least `minimum` to an int, or raise an error that names `name`."""
    number = None
    if not isinstance(value, bool):
        with suppress(TypeError):
            number = operator.index(value)  # type: ignore[arg-type]
    if number is None:
        raise TypeError(f"{name} must be an integer, got {short_repr(value)}")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be {minimum} or more, got {number}")
    return number


def check_bool(name: str, value: object) -> bool:
    """Convert a Python or numpy bool to a bool, or raise an error that names `name`."""
    if type(value).__name__ not in ("bool", "bool_"):
        raise TypeError(f"{name} must be True or False, got {short_repr(value)}")
    return bool(value)


def check_finite(name: str, value: object, minimum: float = -math.inf) -> float:
    """Convert a finite number of at least `minimum` to a float, or raise an error that names `name`."""
    number = check_real(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, got {number}")
    if number < minimum:
        raise ValueError(f"{name} must be {minimum} or more, got {number}")
    return number


def _check_threshold(name: str, value: object) -> float | None:
    """Convert the option `name` to a float or None, or raise on NaN or a non-number. Infinity is valid."""
    if value is None:
        return None
    number = check_real(name, value)
    if math.isnan(number):
        raise ValueError(f"{name} must be a number or None, got nan")
    return number


def check_options(options: Options) -> Options:
    """Convert each option to its plain Python type, or raise an error that names the invalid one."""
    if not isinstance(options.mode, str) or options.mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', got {short_repr(options.mode)}")
    return Options(
        mode="min" if options.mode == "min" else "max",  # a plain str, also from an enum or np.str_
        patience=None if options.patience is None else check_integer("patience", options.patience, 0),
        min_delta=check_finite("min_delta", options.min_delta, 0),
        relative=check_bool("relative", options.relative),
        baseline=None if options.baseline is None else check_finite("baseline", options.baseline),
        warmup=check_integer("warmup", options.warmup, 0),
        min_evals=check_integer("min_evals", options.min_evals, 0),
        target=_check_threshold("target", options.target),
        divergence=_check_threshold("divergence", options.divergence),
    )
