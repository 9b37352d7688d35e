"""Checks that ``fit``, ``sweep`` and the plots share."""

import numbers
from typing import Any

from tinygrad_rl.errors import ArgumentError


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return a count as an int. 1e4 passes; 2.5, True and anything below ``least`` do not."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and float(value).is_integer() and value >= least):
        raise ArgumentError(f"{name} must be a whole number, {least} or more, and got {value!r}.")
    return int(value)
