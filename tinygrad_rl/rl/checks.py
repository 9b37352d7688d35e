"""Refusals that targets, Q-functions and learners share."""

import math
import numbers
from typing import Any

import numpy as np

from tinygrad_rl.errors import ArgumentError


def fraction(name: str, value: Any) -> float:
    """Return a number from 0 to 1."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must be a number from 0 to 1, and got {value!r}.")
    return float(value)


def count(name: str, value: Any, least: int = 1) -> int:
    """Return a whole number that is ``least`` or more. 5e4 counts as one."""
    if not isinstance(value, numbers.Real) or value % 1 or value < least:
        raise ArgumentError(f"{name} must be a whole number, {least} or more, and got {value!r}.")
    return int(value)  # type: ignore[call-overload, no-any-return]


def finite_reward(reward: Any) -> float:
    """Return one reward as a Python number."""
    try:
        number = reward if type(reward) is float else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ArgumentError(f"A reward must be one finite number, and got {reward!r:.60}.")
    return number


def all_finite(array: Any) -> bool:
    """Tell whether an array is free of inf and NaN. Counting is quicker than ``all()``."""
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)


def positions(kind: str, values: Any, length: int) -> None:
    """Refuse states or actions that are not among 0 to length − 1, where NumPy would wrap round."""
    if type(values) is int:
        valid = 0 <= values < length
    elif isinstance(values, (np.ndarray, np.generic)):
        valid = values.dtype.kind in "iu" and bool(np.all((values >= 0) & (values < length)))
    else:  # a traced value, whose range the compiled code checks
        valid = values.dtype.kind in "iu"
    if not valid:
        raise ArgumentError(
            f"{kind} must be an integer from 0 to {length - 1}, and got {values!r:.60}."
        )
