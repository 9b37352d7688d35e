"""Quicker ways to the same numbers, where NumPy's general route is slow on plain arrays.

Each takes the general route for anything else, so Tensors and traced values can pass through it.
"""

import functools
from typing import Any

import numpy as np

from tinygrad_rl.operation import Value

#: Up to this many elements, a call's overhead outweighs its arithmetic.
SMALL = 4096


def product(a: Value, b: Value) -> Value:
    """Return a @ b. For small matrices, dot takes half the time."""
    # dot treats a single element as a scale factor, and skips the product if it is 0.
    if type(a) is type(b) is np.ndarray and 1 < a.size <= SMALL and 1 < b.size <= SMALL:
        return a.dot(b) if a.ndim <= 2 and b.ndim <= 2 else np.matmul(a, b)
    return np.matmul(a, b)


def bounded(extreme: np.ufunc, x: Value, bound: float) -> Value:
    """Return np.maximum or np.minimum of x and a number. They are vectorised only for arrays."""
    if type(x) is np.ndarray and x.size >= 1024 and x.dtype.kind == "f":
        result = np.empty_like(x)
        result.fill(bound)
        return extreme(x, result, out=result)
    return extreme(x, bound)


@functools.lru_cache(maxsize=64)
def _ones(length: int, dtype: np.dtype[Any]) -> Value:
    return np.ones(length, dtype)


def _suits_blas(x: Value, axis: tuple[int, ...]) -> bool:
    return (
        type(x) is np.ndarray
        and x.ndim == 2
        and len(axis) == 1
        and x.dtype.char in "fd"
        and 1 < x.shape[axis[0]] <= SMALL  # longer sums need NumPy's pairwise accuracy
    )


def total(x: Value, axis: tuple[int, ...], keepdims: bool = True) -> Value:
    """Add up over axes. The rows or columns of a matrix go quickest as a product with ones."""
    if not _suits_blas(x, axis):
        return np.add.reduce(x, axis, keepdims=keepdims)  # type: ignore[call-overload]
    ones = _ones(x.shape[axis[0]], x.dtype)
    sums = x.dot(ones) if axis[0] else ones.dot(x)
    if not keepdims:
        return sums
    return sums[:, None] if axis[0] else sums[None]


def total_of_squares(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    """Add up x² over axes; along rows, with no array of squares in between."""
    if axis == (1,) and _suits_blas(x, axis):
        return np.vecdot(x, x, keepdims=keepdims)  # type: ignore[call-overload]
    return total(x * x, axis, keepdims)
