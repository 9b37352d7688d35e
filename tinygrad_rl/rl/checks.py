"""Refusals that targets, Q-functions and learners share."""

import math
from typing import Any

import numpy as np

from tinygrad_rl import arguments
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.ops.operands import as_operand


def finite_reward(reward: Any) -> float:
    """Return one reward as a Python number."""
    try:
        number = reward if type(reward) is float else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ArgumentError(f"A reward must be one finite number, and got {reward!r:.60}.")
    return number


def flags(name: str, given: Any) -> Any:
    """Return bools. Any other number than 0 and 1 is a mistake, such as a misplaced discount."""
    values = given._plain() if isinstance(given, Tensor) else as_operand(given)
    if values.dtype.kind == "b":
        return values
    is_set = values != 0
    arguments.require(values == is_set, values, f"The {name} must be true or false")
    return is_set


def probabilities(name: str, given: Any) -> None:
    """Refuse rows that are no distribution."""
    values = given._plain() if isinstance(given, Tensor) else given
    rule, totals = f"{name} must be 0 or more and add up to 1 over the actions", values.sum(-1)
    arguments.require(values > -1e-3, values, rule)
    arguments.require(abs(totals - 1) < 0.01, totals, rule)


def positions(kind: str, values: Any, length: int) -> Any:
    """Return states or actions that are among 0 to length − 1. NumPy would wrap a negative one."""
    if type(values) is int:
        if 0 <= values < length:
            return values
    elif values.dtype.kind in "iu":
        return arguments.positions(values, length, kind)
    raise ArgumentError(f"{kind} must be integers from 0 to {length - 1}, and got {values!s:.60}.")
