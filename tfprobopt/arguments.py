"""Checks of constructor arguments, with errors that name the argument."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np


def convert_numpy_scalar(value: Any) -> Any:
    """Returns the Python value of a NumPy scalar or 0-d array, and any other value as it is."""
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and not value.ndim else value


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Returns the element of `choices` that `value` stands for."""
    plain = convert_numpy_scalar(value)
    for choice in choices:
        if isinstance(plain, type(choice)) and plain == choice:
            return choice
    raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")


def number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, closed: bool = False
) -> float:
    """Returns `value` if it lies above `low`, or at `low` if `closed`, and below `high`."""
    value = convert_numpy_scalar(value)
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and (low < value < high or (closed and value == low))):
        interval = f"{'[' if closed else '('}{low:g}, {high:g})"
        raise ValueError(f"`{name}` must be a number in {interval}. Received: {name}={value!r}")
    return float(value)


def integer(name: str, value: Any, least: int) -> int:
    value = convert_numpy_scalar(value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(
            f"`{name}` must be an integer of at least {least}. Received: {name}={value!r}"
        )
    return int(value)


def rate(value: Any) -> Any:
    """A learning rate: a schedule, a callable or a number."""
    return value if callable(value) else number("learning_rate", value, closed=True)
