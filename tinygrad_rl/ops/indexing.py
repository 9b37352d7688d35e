"""Reading elements by position, and its mirror image: adding them back in place."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_rl.errors import ShapeError
from tinygrad_rl.operation import Operand, Params, Primitive, Value, builtin, handler_of
from tinygrad_rl.ops.operands import as_operand, holds
from tinygrad_rl.ops.provenance import ORIGINS, origin_of, with_origin
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import Shape, broadcast_to, ravel
from tinygrad_rl.ops.shortcuts import SMALL, axes_by_stride, made_in_order

Index = tuple[Any, ...]

_BASIC = frozenset({int, slice, type(None), type(Ellipsis)})


def _can_repeat(index: Index) -> bool:
    for part in index:  # noqa: SIM110  (a generator would double the time of a small scatter)
        if type(part) not in _BASIC and part.ndim and part.dtype.kind != "b":
            return True
    return False


def _is_positions(part: Any) -> bool:
    return type(part) is ndarray and part.dtype.kind == "i"


def _add_rows(total: Value, rows: Value, update: Value) -> None:
    """Add whole rows, as for an embedding. np.add.at is many times quicker on one axis."""
    width = math.prod(total.shape[1:])
    starts = rows.astype(np.intp).reshape(-1, 1) * width
    np.add.at(total.reshape(-1), (starts + np.arange(width)).ravel(), update.ravel())


def _set_rows(total: Value, rows: Value, update: Value) -> tuple[Value, Value]:
    """Set rows, which is far quicker than to add them. Return those that a repeat overwrote."""
    rows, turns = rows.ravel(), np.arange(rows.size)
    update, last = update.reshape((rows.size, *total.shape[1:])), np.empty(len(total), np.intp)
    total[rows], last[rows] = update, turns
    lost = last[rows] != turns
    return rows[lost], update[lost]


def _scatter(*updates: Value, indices: Sequence[Index], shape: Shape) -> Value:
    first = updates[0]
    if first.size > SMALL and first.ndim == len(shape) and not any(map(_can_repeat, indices)):
        total = made_in_order(np.zeros, shape, first.dtype, axes_by_stride(first))
    else:
        total = np.zeros(shape, first.dtype)
    for k, index in enumerate(indices):
        if not _can_repeat(index):
            if k:
                total[index] += updates[k]
            else:
                total[index] = updates[k]
        elif len(index) == 1 and total.ndim > 1:
            rows, update = index[0], updates[k]
            if not k and update.size > max(SMALL, 16 * rows.size):
                rows, update = _set_rows(total, rows, update)
            _add_rows(total, rows, update)
        elif (
            updates[k].size > SMALL and len(index) == total.ndim and all(map(_is_positions, index))
        ):
            _add_rows(total.reshape(-1), np.ravel_multi_index(index, shape, "wrap"), updates[k])
        else:
            np.add.at(total, index, updates[k])
    return total


def index_arrays(params: Params) -> list[Operand]:
    """Return the operands in the index of a gather or a scatter, which are not among its inputs."""
    indices = (params["index"],) if "index" in params else params.get("indices", ())
    return [x for index in indices if type(index) is tuple for x in index if isinstance(x, Operand)]


class _Indexing(Primitive):
    """Under ``vmap``, an index may differ between the examples even where the array does not."""

    __slots__ = ()

    def __call__(self, *operands: Value, **params: Any) -> Value:
        indices = index_arrays(params)
        handler = handler_of([*operands, *[x for x in indices if x._rank]] if indices else operands)
        if handler is None:
            return self.forward(*operands, **params)
        return handler._apply(self, operands, params)


class SparseGradient:
    """The gradient of ``x[index]`` by x: zeros, but for some updates. Sums of them stay sparse.

    Written out at once, each would cost as much as all of x, and a loop over rows be quadratic.
    """

    __slots__ = ("dtype", "indices", "rest", "shape", "updates")

    def __init__(self, update: Value, index: Index, like: Value) -> None:
        self.updates, self.indices = [update], [index]
        self.shape, self.dtype = like.shape, like.dtype
        #: The sum of the dense gradients that have been added, or None.
        self.rest: Value = None

    def __add__(self, other: Value) -> "SparseGradient":
        """Return the sum, which uses this one up. Arrays may share memory, so none is edited."""
        if type(other) is SparseGradient:
            self.updates += other.updates
            self.indices += other.indices
            other = other.rest
        if other is not None:
            self.rest = other if self.rest is None else self.rest + other
        return self

    __radd__ = __add__
    __array_ufunc__ = None  # so that an array leaves the sum to us

    def dense(self) -> Value:
        """Write it out."""
        total = scatter(*self.updates, indices=tuple(self.indices), shape=self.shape)
        return total if self.rest is None else self.rest + total


def dense(gradient: Value) -> Value:
    """Return a gradient that may be sparse as an ordinary value."""
    return gradient.dense() if type(gradient) is SparseGradient else gradient


gather = builtin(
    "index",
    lambda x, index: x[index],
    lambda g, y, x, index: SparseGradient(g, index, x),
    kind="move",
    selects=True,
    cls=_Indexing,
)
#: Zeros of a shape, with each update added at its index.
scatter: Primitive = builtin(
    "scatter",
    _scatter,
    joint=lambda g, y, *updates, indices, shape: [gather(g, index=index) for index in indices],
    kind="move",
    cls=_Indexing,
)


def _snapshot(part: Any) -> Any:
    if type(part) is ndarray:
        return with_origin(part.copy(), origin_of(part)) if ORIGINS else part.copy()
    if type(part) is slice:
        start, stop, step = part.start, part.stop, part.step
        if type(start) in _BASIC and type(stop) in _BASIC and type(step) in _BASIC:
            return part
        return slice(*[None if n is None else operator.index(n) for n in (start, stop, step)])
    if type(part) in _BASIC:
        return part
    if holds(part, Operand):
        part = as_operand(part)
    if isinstance(part, Operand):
        return part._plain()
    positions = with_origin(np.array(part), origin_of(part))
    return positions if positions.size else positions.astype(np.intp)  # [] would be float


def as_index(index: Any) -> Index:
    """Return an index as a tuple that later edits of the user's arrays cannot reach."""
    return tuple(map(_snapshot, index)) if type(index) is tuple else (_snapshot(index),)


def along(axis: int, part: Any) -> Index:
    """Return the index that applies ``part`` to one axis, counted from the front."""
    return (*(slice(None),) * axis, part)


def scatter_add(x: Any, index: Any, values: Any) -> Value:
    """Return a copy of x with values added at an index. Repeated positions add up.

    >>> scatter_add(np.zeros(3), [2, 0, 2], [1.0, 2.0, 3.0])
    array([2., 0., 4.])
    """
    x, index = as_operand(x), as_index(index)
    picked = gather(x, index=index)
    if type(values) in (int, float):
        values = np.asarray(values, np.result_type(x.dtype, values))
    values = as_operand(values)
    try:
        updates = broadcast_to(values, picked.shape)
    except ValueError:
        raise ShapeError(
            f"scatter_add got values of shape {values.shape} for an index that picks "
            f"shape {picked.shape}. The values must broadcast to that."
        ) from None
    return x + scatter(updates, indices=(index,), shape=x.shape)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Value:
    """Pick positions along an axis, or from the flattened array."""
    a, positions = as_operand(a), _snapshot(indices)
    if axis is None:
        a, axis = ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    if np.result_type(getattr(positions, "dtype", int)).kind == "b":
        positions = positions.astype(np.intp)
    if mode == "wrap":
        positions = positions % a.shape[axis]
    elif mode == "clip":
        positions = np.clip(positions, 0, a.shape[axis] - 1)
    elif mode != "raise":
        return NotImplemented
    return gather(a, index=along(axis, positions))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    """Pick, from each line along an axis, the positions that are given for that line."""
    arr, positions = as_operand(arr), _snapshot(indices)
    if axis is None:
        arr, axis = ravel(arr), 0
    if np.ndim(positions) != arr.ndim:
        raise ShapeError(
            f"take_along_axis got an array of shape {arr.shape} and indices of shape "
            f"{np.shape(positions)}. They need the same number of axes: try indices[..., None]."
        )
    index: list[Any] = [None] if arr.ndim == 1 else list(np.indices(arr.shape, sparse=True))
    index[normalize_axis_index(axis, arr.ndim)] = positions
    return gather(arr, index=tuple(index))
