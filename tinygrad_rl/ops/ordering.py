"""Sorting, and what follows from it. Each gradient goes back to the element that was moved."""

from typing import Any

import numpy as np

from tinygrad_rl.operation import Value
from tinygrad_rl.ops.choices import where
from tinygrad_rl.ops.indexing import take_along_axis
from tinygrad_rl.ops.operands import is_tensor
from tinygrad_rl.ops.reductions import Axis, axes_of, mean, merged_last
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import expand_dims


@implements(np.sort)
def sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    """Sort along an axis, or the flattened array."""
    return take_along_axis(a, np.argsort(a, axis=axis, kind=kind, stable=stable), axis)


@implements(np.partition)
def partition(a: Value, kth: Any, axis: int | None = -1, kind: Any = "introselect") -> Value:
    """Put element kth where a sort would, with none larger before it and none smaller after."""
    if not is_tensor(a):
        return NotImplemented
    # NumPy's partition and argpartition order each side differently, so match by rank.
    ranks = np.argsort(np.argsort(np.partition(a._plain(), kth, axis, kind), axis), axis)
    return take_along_axis(a, take_along_axis(np.argsort(a, axis), ranks, axis), axis)


@implements(np.median)
def median(a: Value, axis: Axis = None, *, keepdims: bool = False) -> Value:
    """Return the middle element, or the mean of the middle two."""
    axes = axes_of(a, axis)
    rows = sort(merged_last(a, axes))
    count = rows.shape[-1]
    middle = mean(rows[..., (count - 1) // 2 : count // 2 + 1], -1)
    result = where(np.isnan(rows).any(-1), np.nan, middle)
    return expand_dims(result, axes) if keepdims else result
