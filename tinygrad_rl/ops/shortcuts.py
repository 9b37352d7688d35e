"""Quicker ways to the same numbers, where NumPy's general route is slow on plain arrays.

Each takes the general route for anything else, so Tensors and traced values can pass through it.
"""

import functools
import math
import operator
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_rl.operation import Axes, Operand, Value, handler_of
from tinygrad_rl.ops.operands import value_of

#: Up to this many elements, a call's overhead outweighs its arithmetic.
SMALL = 4096
_OPERATORS: dict[np.ufunc, Callable[[Value, Value], Value]] = {
    np.add: operator.add,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
}
_ONES = {char: np.ones(SMALL, char) for char in "fd"}

# glibc gives large blocks back to the system when they are freed, so that each step of training
# would pay for page faults, which can take longer than its arithmetic. It keeps blocks up to the
# largest size that it has seen freed, which may be 32 MB. No page of this one is ever touched.
np.empty(31 * 2**20, np.uint8)


def product(a: Value, b: Value) -> Value:
    """Return a @ b. For small matrices, dot takes half the time."""
    # dot treats a single element as a scale factor, and skips the product if it is 0.
    if type(a) is type(b) is ndarray and 1 < a.size <= SMALL and 1 < b.size <= SMALL:
        return a.dot(b) if a.ndim <= 2 and b.ndim <= 2 else np.matmul(a, b)
    if type(a) is type(b) is ndarray and a.ndim > b.ndim == 2 and a.size and a.flags.c_contiguous:
        rows = np.matmul(a.reshape((-1, a.shape[-1])), b) if a.shape[-1] == len(b) else a @ b
        return rows.reshape((*a.shape[:-1], b.shape[1]))  # one product, not one for each member
    return np.matmul(a, b)


def product_with_transpose(a: Value, b: Value) -> Value:
    """Return a @ bᵀ. For small matrices, BLAS is quicker if both are stored by columns."""
    if type(a) is ndarray and a.ndim == 2 and 1024 <= a.size <= SMALL and b.size >= 1024:
        a = np.asfortranarray(a)
    return product(a, b.mT)


@functools.lru_cache(maxsize=256)
def _filled(shape: tuple[int, ...], value: float, dtype: np.dtype[Any]) -> Value:
    return np.full(shape, value, dtype)


def constant(value: float, x: Value) -> Value:
    """Return a fixed number for arithmetic with x. NumPy is quicker if it is an array."""
    return _filled((), value, x.dtype) if type(x) is ndarray and x.dtype.kind == "f" else value


def into(ufunc: np.ufunc, fresh: Value, other: Value) -> Value:
    """Return a sum, product or quotient, in the memory of a ``fresh`` array that has its shape."""
    is_plain = type(fresh) is ndarray and not isinstance(other, Operand)
    if is_plain and (getattr(other, "dtype", fresh.dtype) is fresh.dtype):
        return ufunc(fresh, other, fresh)
    return _OPERATORS[ufunc](fresh, other)


def bounded(extreme: np.ufunc, x: Value, bound: float) -> Value:
    """Return np.maximum or np.minimum of x and a number. They are vectorised only for arrays."""
    if type(x) is not ndarray or x.dtype.kind != "f":
        return extreme(x, bound)
    if x.size <= 2 * SMALL:
        return extreme(x, _filled(x.shape, bound, x.dtype))
    return x.clip(bound, np.inf) if extreme is np.maximum else x.clip(-np.inf, bound)


def picked(flags: Value, a: Value, b: Value) -> Value:
    """Return ``np.where(flags, a, b)``, which is slow on flags that it cannot predict.

    Arithmetic on the bits has no branch, and passes an inf or a NaN on as it is.
    """
    is_plain = type(flags) is ndarray and flags.dtype.kind == "b"
    if not is_plain or max(flags.size, getattr(a, "size", 1), getattr(b, "size", 1)) <= SMALL:
        return np.where(flags, a, b)
    if handler_of((a, b)) is not None or (dtype := np.result_type(a, b)).char not in "fd":
        return np.where(flags, a, b)
    a, b = (np.asarray(x, dtype).view(f"i{dtype.itemsize}") for x in (a, b))
    if not (a.ndim or a):
        flags, a, b = ~flags, b, a
    if not (b.ndim or b):
        return (a * flags).view(dtype)
    bits = (a ^ b) * flags
    bits ^= b
    return bits.view(dtype)


def contiguous(x: Value) -> Value:
    """Return x, stored by rows. That pays where BLAS is to read a small matrix many times."""
    return np.ascontiguousarray(x) if type(x) is ndarray else x


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Value:
    """Like ``np.empty``, but a large array starts on a cache line. BLAS is quicker there."""
    if (size := math.prod(shape)) <= SMALL:
        return np.empty(shape, dtype)
    memory = np.empty(size * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def axes_by_stride(x: Value) -> Axes:
    """Return the axes of a plain array, from the longest step through memory to the shortest."""
    return _by_stride(x.strides)


@functools.lru_cache(maxsize=256)
def _by_stride(strides: tuple[int, ...]) -> Axes:
    return tuple(sorted(range(len(strides)), key=lambda k: -abs(strides[k] or math.inf)))


@functools.lru_cache(maxsize=256)
def inverse_order(order: Axes) -> Axes:
    """Return the permutation of axes that undoes another."""
    return tuple(map(order.index, range(len(order))))


def made_in_order(make: Callable[..., Any], shape: Any, dtype: Any, order: Axes) -> Value:
    """Return ``make(shape, dtype)``, with its axes laid out in memory in an order."""
    return make([shape[k] for k in order], dtype).transpose(inverse_order(order))


def laid_out_like(g: Value, y: Value) -> Value:
    """Return g in the layout of y. Arithmetic on arrays of two layouts is several times slower."""
    if g.size <= SMALL or g.shape != y.shape:
        return g
    own, wanted = value_of(g), value_of(y)
    if not type(own) is type(wanted) is ndarray or axes_by_stride(own) == axes_by_stride(wanted):
        return g
    turned = g.transpose(order := axes_by_stride(wanted))
    return turned.reshape(-1).reshape(turned.shape).transpose(inverse_order(order))


class _Runs(NamedTuple):
    """A reduction of an array whose memory runs over (reduced, kept, reduced)."""

    order: Axes
    lengths: tuple[int, int, int]
    axis: Axes
    #: The result's shape, in that order.
    kept: tuple[int, ...]

    def of(self, x: Value) -> Value:
        return x.transpose(self.order).reshape(self.lengths)

    def result(self, values: Value, keepdims: bool) -> Value:
        """Return one value for each kept element, in the shape of the reduction."""
        result = values.reshape(self.kept).transpose(inverse_order(self.order))
        return result if keepdims else result.squeeze(self.axis)[()]


def _runs(x: Value, axis: Axes) -> _Runs | None:
    """Return the runs of a large plain array of floats, if it has no gaps and no more runs."""
    if type(x) is not ndarray or x.size <= SMALL or x.dtype.char not in "fd":
        return None
    runs = _runs_in(x.shape, axes_by_stride(x), axis)
    return runs if runs and x.transpose(runs.order).flags.c_contiguous else None


@functools.lru_cache(maxsize=256)
def _runs_in(shape: tuple[int, ...], order: Axes, axis: Axes) -> _Runs | None:
    long = [k for k in order if shape[k] > 1]
    lengths = [math.prod(shape[k] for k in run) for _, run in groupby(long, axis.__contains__)]
    lengths = lengths if long[-1] in axis else [*lengths, 1]
    before, kept, after = [1, 1, *lengths][-3:]
    if len(lengths) > 3 or before * after == 1:
        return None
    return _Runs(
        order, (before, kept, after), axis, tuple([1 if k in axis else shape[k] for k in order])
    )


def _pieces(length: int) -> int:
    """Return a length that divides another and is short enough to add up with little rounding."""
    return length if length <= SMALL else math.gcd(length, 1024)


def total(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    """Add up over axes. Rows and columns go quickest as a product with ones."""
    if type(x) is ndarray and x.ndim == 2 and len(axis) == 1 and x.dtype.char in "fd":
        length = x.shape[axis[0]]
        if 1 < length <= SMALL:  # longer sums need NumPy's pairwise accuracy
            ones = _ONES[x.dtype.char][:length]
            sums = x.dot(ones) if axis[0] else ones.dot(x)
            return (sums[:, None] if axis[0] else sums[None]) if keepdims else sums
    if x.size > SMALL and (runs := _runs(x, axis)):
        before, kept, after = runs.lengths
        if after == 1:
            sums = np.ones(before, x.dtype).dot(runs.of(x)[..., 0])
            return runs.result(sums, keepdims)
        if (piece := _pieces(after)) >= min(after, 16):
            sums = runs.of(x).reshape((-1, piece)).dot(_ONES[x.dtype.char][:piece])
            return runs.result(_of_pieces(sums, before, kept), keepdims)
    return np.add.reduce(x, axis, keepdims=keepdims)  # type: ignore[call-overload]


def _of_pieces(sums: Value, before: int, kept: int) -> Value:
    return sums if sums.size == kept else sums.reshape((before, kept, -1)).sum((0, 2))


def total_of_products(a: Value, b: Value, axis: Axes, keepdims: bool = True) -> Value:
    """Add up a · b over axes; along rows, with no array of products in between."""
    if type(a) is type(b) is ndarray and a.shape == b.shape:
        if axis == (a.ndim - 1,) and a.shape[-1] <= SMALL:
            return np.vecdot(a, b, keepdims=keepdims)  # type: ignore[call-overload]
        if len(axis) == a.ndim and a.size <= SMALL and not keepdims:
            return np.vdot(a, b)
        runs = _runs(a, axis) if a.strides == b.strides else None
        if runs and (piece := _pieces(runs.lengths[2])) >= 16:
            sums = np.vecdot(*[runs.of(x).reshape((-1, piece)) for x in (a, b)])
            return runs.result(_of_pieces(sums, *runs.lengths[:2]), keepdims)
    return total(a * b, axis, keepdims)


def extremes(extreme: np.ufunc, x: Value, axis: Axes, keepdims: bool, **start: Any) -> Value:
    """Reduce by np.maximum or np.minimum. NumPy is slow on rows, unless they are very long."""
    if type(x) is ndarray and x.ndim == 2 and axis == (1,) and 0 < x.shape[1] <= 16 < len(x):
        result = extreme.reduce(x.T.copy(), **start)
        return result[:, None] if keepdims else result
    if x.size > SMALL and (runs := _runs(x, axis)) and runs.lengths[0] == 1 and x.flags.writeable:
        rows = runs.of(x)[0]  # argmax takes a NaN for the largest too
        best = rows.argmax(1) if extreme is np.maximum else rows.argmin(1)
        values = rows.take(best + np.arange(0, x.size, rows.shape[1]))
        return runs.result(extreme(values, start["initial"]) if start else values, keepdims)
    return extreme.reduce(x, axis, keepdims=keepdims, **start)
