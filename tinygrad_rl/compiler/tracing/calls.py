"""Methods and statements as functions, so that a program can record them as calls."""

import copy
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing.program import NUMBERS
from tinygrad_rl.operation import Value


def identity_of(value: Value) -> Value:
    """Return the value."""
    return value


def item(array: Value) -> Any:
    """Return the only element, as a Python number."""
    return array if type(array) in NUMBERS else array.item()


def require(holds: Value, error: Exception) -> Value:
    """Raise a copy of an error, unless a flag is true."""
    if not holds:
        raise copy.copy(error)
    return holds


def with_item(array: Value, index: Any, value: Value) -> Value:
    """Return a copy after ``copy[index] = value``."""
    result = array.copy()
    result[index] = value
    return result


def cast(value: Value, dtype: Any) -> Value:
    """Return an array or a Python number as a NumPy value of a dtype."""
    return np.asarray(value).astype(dtype)[()]
