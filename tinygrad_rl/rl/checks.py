"""Refusals that targets, Q-functions and learners share."""

import math
from typing import Any

import numpy as np

from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn import arguments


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


def positions(kind: str, values: Any, length: int) -> Any:
    """Return states or actions that are among 0 to length − 1. NumPy would wrap a negative one."""
    if type(values) is int:
        if 0 <= values < length:
            return values
    elif values.dtype.kind in "iu":
        return arguments.positions(values, length, kind)
    raise ArgumentError(f"{kind} must be integers from 0 to {length - 1}, and got {values!s:.60}.")
