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


def draw(rng: np.random.Generator, method: str, /, *args: Any, **kwargs: Any) -> Value:
    """Call a method of a generator."""
    return getattr(np.random.Generator, method)(rng, *args, **kwargs)


def basic_draw(rng: np.random.Generator, method: str, /, *args: Any) -> Value:
    """Do ``draw`` in one of the four forms that native code has."""
    return draw(rng, method, *args)


def restart(rng: np.random.Generator, state: Any) -> bool:
    """Put a generator that the step makes in the state that it starts from."""
    rng.bit_generator.state = state
    return True


def _marker(name: str) -> Any:
    def marker(*args: Any) -> Any:
        raise AssertionError(f"{name} is part of a scan's structure, and cannot be called.")

    marker.__name__ = name
    return marker


#: In a scan's body: ``carried(start)`` is a carry as this step finds it, and ``row_of(xs)`` its x.
carried, row_of = _marker("carried"), _marker("row_of")
#: ``end_of_scan(scan, carries, next ones, length, reverse)`` stands where the scan runs.
end_of_scan = _marker("end_of_scan")
#: After it: ``final(end, carry)``, and ``stacked(end, node)`` for a node's values at all steps.
final, stacked = _marker("final"), _marker("stacked")
