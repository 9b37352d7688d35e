"""The concatenate, stack and split families."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_rl.errors import ShapeError
from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.indexing import along, gather
from tinygrad_rl.ops.operands import as_operand, with_dtype
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import ravel, reshape, with_rank
from tinygrad_rl.ops.shortcuts import SMALL, axes_by_stride, made_in_order


def _cut(a: Value, bounds: Iterable[int | None], axis: int) -> list[Value]:
    return [gather(a, index=along(axis, slice(*ends))) for ends in itertools.pairwise(bounds)]


def _separate(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    return _cut(g, itertools.accumulate((part.shape[axis] for part in parts), initial=0), axis)


def _stacked(*parts: Value, axis: int) -> Value:
    first = parts[0]
    if axis or type(first) is not np.ndarray or first.size <= SMALL or first.flags.c_contiguous:
        return np.stack(parts, axis) if axis else np.array(parts)
    order = (0, *[k + 1 for k in axes_by_stride(first)])  # the parts keep their layout
    result = made_in_order(np.empty, (len(parts), *first.shape), np.result_type(*parts), order)
    return np.stack(parts, out=result)


_concatenate = builtin(
    "concatenate", lambda *parts, axis: np.concatenate(parts, axis), joint=_separate, kind="move"
)
stacked = builtin(
    "stack",
    _stacked,
    joint=lambda g, y, *parts, axis: [g[along(axis, k)] for k in range(len(parts))],
    kind="move",
)


@implements(np.concatenate)
def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, dtype: Any = None) -> Value:
    """Join arrays along an axis that they have."""
    parts = [with_dtype(as_operand(a), dtype) for a in arrays]
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    if parts[0].ndim == 0:
        raise ShapeError("concatenate got scalars, which have no axis to join on. Use np.stack.")
    return _concatenate(*parts, axis=normalize_axis_index(axis, parts[0].ndim))


@implements(np.stack)
def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: Any = None) -> Value:
    """Join arrays of one shape along a new axis."""
    parts = [with_dtype(as_operand(a), dtype) for a in arrays]
    return stacked(*parts, axis=normalize_axis_index(axis, parts[0].ndim + 1))


@implements(np.hstack)
def hstack(tup: Iterable[Any]) -> Value:
    """Join side by side."""
    parts = [with_rank(a, 1) for a in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@implements(np.column_stack)
def column_stack(tup: Iterable[Any]) -> Value:
    """Join side by side, with each vector as a column."""
    parts = [as_operand(a) for a in tup]
    return concatenate([reshape(a, (a.size, 1)) if a.ndim < 2 else a for a in parts], 1)


implements(np.vstack)(lambda tup: concatenate([with_rank(a, 2) for a in tup], 0))
implements(np.dstack)(lambda tup: concatenate([with_rank(a, 3) for a in tup], 2))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements(np.unstack)
def unstack(x: Value, *, axis: int = 0) -> tuple[Value, ...]:
    """Return the slices along an axis."""
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(gather(x, index=along(axis, k)) for k in range(x.shape[axis]))


@implements(np.array_split)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """Cut at given positions, or into a number of nearly equal parts."""
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        return _cut(ary, [0, *map(int, indices_or_sections), None], axis)
    count = int(indices_or_sections)
    if count <= 0:
        raise ShapeError(f"Cannot split into {count} parts. Give a positive number.")
    size, longer = divmod(ary.shape[axis], count)
    return _cut(ary, [k * size + min(k, longer) for k in range(count + 1)], axis)


@implements(np.split)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """Cut at given positions, or into a number of equal parts."""
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ShapeError(
            f"split cannot cut axis {axis} of shape {ary.shape} into {indices_or_sections} equal "
            "parts. Use np.array_split."
        )
    return parts


implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
implements(np.hsplit)(
    lambda ary, indices_or_sections: split(ary, indices_or_sections, min(ary.ndim - 1, 1))
)
