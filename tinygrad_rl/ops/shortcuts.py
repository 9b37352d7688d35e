"""Quicker ways to the same numbers, where NumPy's general route is slow on plain arrays.

Each takes the general route for anything else, so Tensors and traced values can pass through it.
"""

import functools
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_rl.operation import Value

#: Up to this many elements, a call's overhead outweighs its arithmetic.
SMALL = 4096
_ONES = {char: np.ones(SMALL, char) for char in "fd"}


def product(a: Value, b: Value) -> Value:
    """Return a @ b. For small matrices, dot takes half the time."""
    # dot treats a single element as a scale factor, and skips the product if it is 0.
    if type(a) is type(b) is ndarray and 1 < a.size <= SMALL and 1 < b.size <= SMALL:
        return a.dot(b) if a.ndim <= 2 and b.ndim <= 2 else np.matmul(a, b)
    return np.matmul(a, b)


def product_with_transpose(a: Value, b: Value) -> Value:
    """Return a @ bᵀ. For small matrices, BLAS is quicker if both are stored by columns."""
    if type(a) is ndarray and a.ndim == 2 and 1024 <= a.size <= SMALL and b.size >= 1024:
        a = np.asfortranarray(a)
    return product(a, b.mT)


@functools.lru_cache(maxsize=64)
def _filled(shape: tuple[int, ...], value: float, dtype: np.dtype[Any]) -> Value:
    return np.full(shape, value, dtype)


def bounded(extreme: np.ufunc, x: Value, bound: float) -> Value:
    """Return np.maximum or np.minimum of x and a number. They are vectorised only for arrays."""
    if x.size < 256 or type(x) is not ndarray or x.dtype.kind != "f":
        return extreme(x, bound)
    if x.size <= SMALL:
        return extreme(x, _filled(x.shape, bound, x.dtype))
    result = np.full_like(x, bound)
    return extreme(x, result, out=result)


def kept_where(flags: Value, g: Value, wanted: bool) -> Value:
    """Return g where the flags are as wanted, and 0 elsewhere."""
    if type(g) is type(flags) is ndarray and g.size > SMALL and np.isfinite(g).all():
        return g * (flags if wanted else ~flags)  # np.where is slow on flags that it cannot predict
    return np.where(flags, g, 0) if wanted else np.where(flags, 0, g)


def total(x: Value, axis: tuple[int, ...], keepdims: bool = True) -> Value:
    """Add up over axes. The rows or columns of a matrix go quickest as a product with ones."""
    if type(x) is ndarray and x.ndim == 2 and len(axis) == 1 and x.dtype.char in "fd":
        length = x.shape[axis[0]]
        if 1 < length <= SMALL:  # longer sums need NumPy's pairwise accuracy
            ones = _ONES[x.dtype.char][:length]
            sums = x.dot(ones) if axis[0] else ones.dot(x)
            return (sums[:, None] if axis[0] else sums[None]) if keepdims else sums
    return np.add.reduce(x, axis, keepdims=keepdims)  # type: ignore[call-overload]


def total_of_squares(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    """Add up x² over axes; along the last, with no array of squares in between."""
    if type(x) is ndarray and axis == (x.ndim - 1,) and x.shape[-1] <= SMALL:
        return np.vecdot(x, x, keepdims=keepdims)  # type: ignore[call-overload]
    return total(x * x, axis, keepdims)


def extremes(
    extreme: np.ufunc, x: Value, axis: tuple[int, ...], keepdims: bool, **start: Any
) -> Value:
    """Reduce by np.maximum or np.minimum. NumPy is slow on short rows, so make them columns."""
    if type(x) is ndarray and x.ndim == 2 and axis == (1,) and 0 < x.shape[1] <= 16 < len(x):
        result = extreme.reduce(x.T.copy(), **start)
        return result[:, None] if keepdims else result
    return extreme.reduce(x, axis, keepdims=keepdims, **start)
