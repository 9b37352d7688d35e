"""Variance, standard deviation and the Euclidean norm."""

import functools
from typing import Any

import numpy as np

from tinygrad_rl.operation import Axes, Value, builtin
from tinygrad_rl.ops.operands import as_floats, with_dtype
from tinygrad_rl.ops.reductions import Axis, axes_of, count_of, keep_dims, layout_of
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shortcuts import constant, total, total_of_products


def _minus_mean(x: Value, axis: Axes) -> Value:
    return x - total(x, axis) / constant(count_of(x, axis) or 1, x)


def _deviations(x: Value, axis: Axes) -> Value:
    # The mean of equal values can round away from them; their distance from the first cannot.
    return _minus_mean(x - x[layout_of(x.shape, axis).first], axis)


def _sum_of_squares(x: Value, axis: Axes, keepdims: bool, divisor: float = 1) -> Value:
    squares = total_of_products(x, x, axis, keepdims)
    return squares if divisor == 1 else squares / divisor


def largest_size(x: Value, axis: Axes) -> Value:
    """Return a divisor that brings the largest element to 1, so that no power of it overflows."""
    size = abs(x).max(axis, keepdims=True) if x.size else np.ones((), x.dtype)
    return np.where((size > 0) & (size < np.inf), size, 1)


@functools.cache
def _least_square(dtype: np.dtype[Any]) -> float:
    """Return a sum of squares above which no term that counts has underflowed."""
    return float(np.finfo(dtype).tiny ** 0.5)


def _length(x: Value, axis: Axes, keepdims: bool) -> Value:
    if type(x) is np.ndarray and x.size:
        with np.errstate(over="ignore"):
            squares = total_of_products(x, x, axis, keepdims)
        low, high = squares.item(squares.argmin()), squares.item(squares.argmax())
        if _least_square(x.dtype) < low and high < np.inf:
            return np.sqrt(squares)
    scale = largest_size(x, axis)
    scaled = x / scale
    result = scale * np.sqrt(total_of_products(scaled, scaled, axis))
    return result if keepdims else result.squeeze(axis)[()]


def _length_rule(g: Value, y: Value, x: Value, axis: Axes, keepdims: bool) -> Value:
    return keep_dims(g, x, axis) * (x / keep_dims(np.where(y, y, np.inf), x, axis))


center = builtin(
    "center", _deviations, lambda g, y, x, axis: _minus_mean(g, axis), kind="reduction"
)
#: Σ x², over a divisor if one is given.
sum_of_squares = builtin(
    "sum_of_squares",
    _sum_of_squares,
    lambda g, y, x, axis, keepdims, divisor=1: keep_dims(g / (divisor / 2), x, axis) * x,
    kind="reduction",
    slopes=("2·{0}/{divisor}",),
)
#: sqrt(Σ x²). At the origin its gradient is 0.
length = builtin("norm", _length, _length_rule, kind="reduction", slopes=("{0}/{out}",))


@implements(np.var)
def var(
    a: Value, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    """Return Σ (a − mean)² / (n − ddof)."""
    a, axes = as_floats(with_dtype(a, dtype)), axes_of(a, axis)
    divisor = max(count_of(a, axes) - float(ddof), 0)
    return sum_of_squares(center(a, axis=axes), axis=axes, keepdims=keepdims, divisor=divisor)


@implements(np.std)
def std(
    a: Value, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    """Return the root of the variance. Equal values give 0, with gradient 0."""
    a, axes = as_floats(with_dtype(a, dtype)), axes_of(a, axis)
    divisor = max(count_of(a, axes) - float(ddof), 0)
    return length(center(a, axis=axes), axis=axes, keepdims=keepdims) / divisor**0.5
