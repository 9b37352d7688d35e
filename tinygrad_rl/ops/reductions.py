"""Sums, extremes and statistics over axes."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_rl.operation import Axes, Value, builtin
from tinygrad_rl.ops.choices import where
from tinygrad_rl.ops.operands import as_operand, with_dtype
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import broadcast_to
from tinygrad_rl.ops.shortcuts import SMALL, extremes, laid_out_like, total

Axis: TypeAlias = int | tuple[int, ...] | None


class ReductionShape(NamedTuple):
    """What a reduction needs to know of its input's shape."""

    #: The result's shape with ``keepdims``.
    kept: tuple[int, ...]
    count_each: int
    #: The index of the first element that goes into each result.
    first: tuple[slice, ...]


@functools.lru_cache(maxsize=256)
def layout_of(shape: tuple[int, ...], axis: Axes) -> ReductionShape:
    """Work it out once: on a small array, that takes longer than the reduction."""
    return ReductionShape(
        tuple(1 if k in axis else n for k, n in enumerate(shape)),
        math.prod(shape[k] for k in axis),
        tuple(slice(1 if k in axis else None) for k in range(len(shape))),
    )


def axes_of(a: Value, axis: Axis) -> Axes:
    """Return any spelling of ``axis`` as a tuple of axes counted from the front."""
    if axis is None:
        return tuple(range(a.ndim))
    if type(axis) is int:
        # Like NumPy's reductions, let axis 0 or −1 of a scalar mean the scalar.
        return () if a.ndim == 0 and axis in (0, -1) else (normalize_axis_index(axis, a.ndim),)
    return normalize_axis_tuple(axis, a.ndim)


def keep_dims(reduced: Value, x: Value, axis: Axes) -> Value:
    """Put back the axes that a reduction of x removed, so that the result broadcasts against x."""
    if reduced.ndim in (0, x.ndim) or (axis == (0,) and type(reduced) is ndarray):
        return reduced
    return reduced.reshape(layout_of(x.shape, axis).kept)


def share_among_ties(g: Value, y: Value, x: Value, axis: Axes, keepdims: bool) -> Value:
    winners = x == keep_dims(y, x, axis)
    if type(y) is not ndarray or np.count_nonzero(np.isnan(y)):
        winners = winners | (x != x)  # a NaN always wins
    winners = winners.astype(g.dtype)
    return winners * (keep_dims(laid_out_like(g, y), x, axis) / total(winners, axis))


def _total(x: Value, axis: Axes, keepdims: bool) -> Value:
    if type(x) is ndarray and x.size > SMALL:
        return total(x, axis, keepdims)
    return np.add.reduce(x, axis, keepdims=keepdims)  # type: ignore[call-overload]


_sum = builtin(
    "sum",
    _total,
    lambda g, y, x, axis, keepdims: broadcast_to(keep_dims(g, x, axis), x.shape),
    kind="move",
    symbol="Σ",
)
largest = builtin(
    "max",
    functools.partial(extremes, np.maximum),
    share_among_ties,
    kind="reduction",
    selects=True,
)
_min = builtin(
    "min",
    functools.partial(extremes, np.minimum),
    share_among_ties,
    kind="reduction",
    selects=True,
)


def count_of(a: Value, axis: Axes) -> int:
    """Return how many elements go into each result of a reduction."""
    return layout_of(a.shape, axis).count_each


def merged_last(a: Value, axis: Axes) -> Value:
    """Return the array with the given axes merged into one, which comes last."""
    kept = [k for k in range(a.ndim) if k not in axis]
    return a.transpose((*kept, *axis)).reshape((*[a.shape[k] for k in kept], count_of(a, axis)))


@implements(np.sum)
def sum_(a: Value, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    """Add up over axes."""
    if dtype is not None:
        return sum_(a.astype(dtype), axis, keepdims=keepdims).astype(dtype)
    return _sum(a, axis=axes_of(a, axis), keepdims=keepdims)


@implements(np.max, np.amax)
def max_(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    """Return the largest element over axes. Ties share the gradient equally."""
    return largest(a, axis=axes_of(a, axis), keepdims=keepdims)


@implements(np.min, np.amin)
def min_(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    """Return the smallest element over axes. Ties share the gradient equally."""
    return _min(a, axis=axes_of(a, axis), keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    """Return the largest element minus the smallest."""
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@implements(np.mean)
def mean(a: Value, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    """Average over axes."""
    a, axes = with_dtype(a, dtype), axes_of(a, axis)
    if a.dtype.kind != "f":  # as NumPy does, add up in a type that cannot overflow
        return with_dtype(mean(a, axes, np.float64, keepdims=keepdims), dtype)
    if a.dtype.itemsize == 2:
        return mean(a, axes, np.float32, keepdims=keepdims).astype(a.dtype)
    return _sum(a, axis=axes, keepdims=keepdims) / count_of(a, axes)


@implements(np.average)
def average(a: Any, axis: Axis = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    """Return Σ w·a / Σ w."""
    a = as_operand(a)
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    weights = as_operand(weights)
    if weights.shape != a.shape:
        if type(axis) is not int or weights.shape != (a.shape[axis],):
            return NotImplemented
        weights = weights.reshape((-1, *(1,) * (a.ndim - 1 - axis % a.ndim)))
    weight = sum_(broadcast_to(weights, a.shape), axis, keepdims=keepdims)
    return sum_(a * weights, axis, keepdims=keepdims) / weight


@implements(np.nansum)
def nansum(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    """Add up all but the NaNs."""
    return sum_(where(np.isnan(a), 0, a), axis, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    """Average all but the NaNs."""
    sums = nansum(a, axis, keepdims=keepdims)
    return sums / sum_((~np.isnan(a)).astype(sums.dtype), axis, keepdims=keepdims)
