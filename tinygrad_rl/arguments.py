"""Checks on the plain settings that any part may be given: counts, numbers and flags."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from tinygrad_rl.errors import ArgumentError


def whole(name: str, value: Any, least: int = 1) -> int:
    """Return a size or a count as an int."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number, {least} or more, and got {value!r}.")
    return int(value)


def finite(name: str, value: Any) -> float:
    """Return a number as a Python float, which cannot widen a float32."""
    is_number = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    if not (is_number and math.isfinite(value)):
        raise ArgumentError(f"{name} must be a finite number, and got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Return a number above 0."""
    if finite(name, value) <= 0:
        raise ArgumentError(f"{name} must be above 0, and got {value!r}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """Return a number from 0 to 1."""
    if not 0 <= finite(name, value) <= 1:
        raise ArgumentError(f"{name} must be from 0 to 1, and got {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Return True or False, and refuse what only happens to have a truth value."""
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentError(f"{name} must be True or False, and got {value!r}.")
    return bool(value)
