"""Variance and standard deviation, and the three steps that they share with norms."""

from typing import Any

import numpy as np

from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.operands import as_floats, with_dtype
from tinygrad_rl.ops.reductions import Axes, Axis, axes_of, count_of, keep_dims
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shortcuts import total, total_of_squares


def _minus_mean(x: Value, axis: Axes) -> Value:
    return x - total(x, axis) / max(count_of(x, axis), 1)


def _deviations(x: Value, axis: Axes) -> Value:
    # The mean of equal values can round away from them; their distance from the first cannot.
    first = x[tuple([slice(1) if k in axis else slice(None) for k in range(x.ndim)])]
    return _minus_mean(x - first, axis)


center = builtin(
    "center", _deviations, lambda g, y, x, axis: _minus_mean(g, axis), kind="reduction"
)
sum_of_squares = builtin(
    "sum_of_squares",
    total_of_squares,
    lambda g, y, x, axis, keepdims: keep_dims(2 * g, x, axis) * x,
    kind="reduction",
)
#: The square root of a sum of squares. At 0 its slope is 0, where that of sqrt is inf.
root = builtin("root", np.sqrt, lambda g, y, x: g * (y != 0) / (2 * y + (y == 0)))


@implements(np.var)
def var(
    a: Value, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    """Return Σ (a − mean)² / (n − ddof)."""
    a, axes = as_floats(with_dtype(a, dtype)), axes_of(a, axis)
    squares = sum_of_squares(center(a, axis=axes), axis=axes, keepdims=keepdims)
    return squares / max(count_of(a, axes) - float(ddof), 0)


@implements(np.std)
def std(
    a: Value, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    """Return the root of the variance. Equal values give 0, with gradient 0."""
    return root(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))
