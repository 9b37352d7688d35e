"""Operations that give the same elements another shape or order of axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_rl.errors import ShapeError
from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.operands import as_operand
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shortcuts import SMALL, inverse_order, total

Shape = tuple[int, ...]


def _broadcast(x: Value, shape: Shape) -> Value:
    if x.ndim > len(shape) or math.prod(shape) > SMALL:
        return np.broadcast_to(x, shape)
    filled = np.empty(shape, x.dtype)  # quicker to make than a view
    filled[...] = x
    return filled


_reshape = builtin(
    "reshape",
    lambda x, shape: x.reshape(shape) if shape else x.reshape(())[()],  # a scalar is quicker
    lambda g, y, x, shape: g.reshape(x.shape),
    kind="move",
)
_transpose = builtin(
    "transpose",
    lambda x, axes: x.transpose(axes),
    lambda g, y, x, axes: g.transpose(inverse_order(tuple(axes))),
    kind="move",
)
_broadcast_to = builtin("broadcast_to", _broadcast, lambda g, y, x, shape: g, kind="move")


def as_shape(shape: Any) -> Shape:
    """Return a number or a sequence of numbers as a tuple."""
    if type(shape) is tuple:
        return shape
    return tuple(map(int, shape)) if np.iterable(shape) else (shape,)


@implements(np.reshape)
def reshape(a: Value, shape: Any, order: str = "C") -> Value:
    """Give the elements a new shape, in row ("C") or column ("F") order."""
    if order == "F":
        return transpose(reshape(transpose(a), as_shape(shape)[::-1]))
    return _reshape(a, shape=as_shape(shape)) if order == "C" else NotImplemented


@implements(np.ravel)
def ravel(a: Value, order: str = "C") -> Value:
    """Return the elements as a vector."""
    return reshape(a, (a.size,), order)


@implements(np.transpose)
def transpose(a: Value, axes: Any = None) -> Value:
    """Permute the axes; by default, reverse them."""
    if axes is None:
        return _transpose(a, axes=tuple(range(a.ndim - 1, -1, -1)))
    return _transpose(a, axes=normalize_axis_tuple(axes, a.ndim))


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    """Exchange two axes."""
    order = list(range(a.ndim))
    i, j = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[i], order[j] = j, i
    return _transpose(a, axes=tuple(order))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Value) -> Value:
    """Exchange the last two axes."""
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Value, source: Any, destination: Any) -> Value:
    """Move axes to new places, and keep the others in order."""
    # NumPy does the move on an empty array whose axis k has length k.
    probe = np.empty(tuple(range(a.ndim)))
    return _transpose(a, axes=np.moveaxis(probe, source, destination).shape)


@implements(np.squeeze)
def squeeze(a: Value, axis: Any = None) -> Value:
    """Remove axes of length 1."""
    if axis is None:
        return _reshape(a, shape=tuple(n for n in a.shape if n != 1))
    axes = normalize_axis_tuple(axis, a.ndim)
    if any(a.shape[k] != 1 for k in axes):
        raise ShapeError(f"squeeze needs length 1 along axis {axis}, and got shape {a.shape}.")
    return _reshape(a, shape=tuple(n for k, n in enumerate(a.shape) if k not in axes))


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Any) -> Value:
    """Insert axes of length 1."""
    shape = list(a.shape)
    for k in sorted(normalize_axis_tuple(axis, a.ndim + len(as_shape(axis)))):
        shape.insert(k, 1)
    return _reshape(a, shape=tuple(shape))


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    """Repeat along new axes and axes of length 1."""
    return _broadcast_to(array, shape=as_shape(shape))


def unbroadcast(a: Value, shape: Shape) -> Value:
    """Undo a broadcast from a shape, by adding up the copies."""
    if extra := a.ndim - len(shape):
        a = total(a, tuple(range(extra)), False)
    if a.shape != shape:
        a = total(a, tuple([k for k, n in enumerate(shape) if n == 1]))
    return a


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any) -> tuple[Value, ...]:
    """Broadcast arrays to their common shape."""
    operands = [as_operand(a) for a in arrays]
    shape = np.broadcast_shapes(*(a.shape for a in operands))
    return tuple(broadcast_to(a, shape) for a in operands)


def with_rank(a: Any, rank: int) -> Value:
    """Add axes of length 1 as ``np.atleast_1d``, ``2d`` and ``3d`` do."""
    a = as_operand(a)
    if a.ndim >= rank:
        return a
    if rank == 3:
        return reshape(a, (*(1,) * (2 - a.ndim), *a.shape, 1))
    return reshape(a, (*(1,) * (rank - a.ndim), *a.shape))


def _at_least(rank: int, arrays: Sequence[Any]) -> Value:
    results = tuple(with_rank(a, rank) for a in arrays)
    return results[0] if len(results) == 1 else results


implements(np.atleast_1d)(lambda *arrays: _at_least(1, arrays))
implements(np.atleast_2d)(lambda *arrays: _at_least(2, arrays))
implements(np.atleast_3d)(lambda *arrays: _at_least(3, arrays))


@implements(np.full_like)
def full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    """Fill the shape and dtype of an array with a value, which keeps its gradient."""
    fill = as_operand(fill_value).astype(a.dtype if dtype is None else dtype)
    filled = broadcast_to(fill, a.shape if shape is None else shape)
    return filled.copy() if isinstance(filled, np.ndarray) else filled
