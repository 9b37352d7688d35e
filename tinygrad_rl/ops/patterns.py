"""Operations that copy elements in a pattern: tiles, shifts, borders, diagonals and windows."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.choices import where
from tinygrad_rl.ops.indexing import along, gather, scatter, take
from tinygrad_rl.ops.joining import concatenate
from tinygrad_rl.ops.operands import as_operand
from tinygrad_rl.ops.reductions import sum_
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import as_shape, broadcast_to, moveaxis, ravel, reshape
from tinygrad_rl.ops.shortcuts import SMALL


def _window_view(x: Value, size: int, axis: int, step: int = 1, gap: int = 1) -> Value:
    view = sliding_window_view(x, size and gap * (size - 1) + 1, axis)
    return view[along(axis, slice(None, None, step))][..., ::gap]


def _overlap_windows(
    g: Value, y: Value, x: Value, size: int, axis: int, step: int = 1, gap: int = 1
) -> Value:
    """Add the windows back, in as few slices as possible: by offset, or by window."""
    count = y.shape[axis]
    if count < size:
        g, count, size, step, gap = g.swapaxes(axis, -1), size, count, gap, step
    if not size:
        return np.zeros(x.shape, g.dtype)
    reach = (count - 1) * step + 1
    indices = tuple(along(axis, slice(k * gap, k * gap + reach, step)) for k in range(size))
    return scatter(*[g[..., k] for k in range(size)], indices=indices, shape=x.shape)


def _rolled(x: Value, shift: int, axis: int) -> Value:
    cut = -shift % max(x.shape[axis], 1)
    return np.concatenate([x[along(axis, slice(cut, None))], x[along(axis, slice(cut))]], axis)


#: A window begins at every ``step``-th element, and its own elements are ``gap`` apart.
windows_along = builtin("windows", _window_view, _overlap_windows, kind="move")
_roll = builtin("roll", _rolled, lambda g, y, x, shift, axis: _rolled(g, -shift, axis), kind="move")


@implements(sliding_window_view)
def windows(x: Value, window_shape: Any, axis: Any = None) -> Value:
    """Return every window of a shape. The window's own axes come last."""
    sizes = as_shape(window_shape)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    if len(sizes) != len(axes):
        raise ShapeError(
            f"sliding_window_view got a window of shape {sizes} for {len(axes)} axes of an array "
            f"of shape {x.shape}. Give one length for each axis, or say which axis."
        )
    for size, k in zip(sizes, axes, strict=True):
        x = windows_along(x, size=size, axis=k)
    return x


@implements(np.roll)
def roll(a: Value, shift: Any, axis: Any = None) -> Value:
    """Shift elements along axes; those that fall off the end come back at the start."""
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    is_one = type(shift) is type(axis) is int
    for steps, k in [(shift, axis)] if is_one else np.broadcast(shift, axis):
        a = _roll(a, shift=int(steps), axis=normalize_axis_index(k, a.ndim))
    return a


@implements(np.flip)
def flip(m: Value, axis: Any = None) -> Value:
    """Reverse the order along axes."""
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return gather(m, index=tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim)))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Value, k: int = 1, axes: Any = (0, 1)) -> Value:
    """Turn by k quarters, from the first of two axes towards the second."""
    first, second = normalize_axis_tuple(axes, m.ndim)
    turned = flip(m, [(), second, (first, second), first][k % 4])
    return turned.swapaxes(first, second) if k % 2 else turned


@implements(np.tile)
def tile(A: Any, reps: Any) -> Value:
    """Repeat the whole array along each axis."""
    a, counts = as_operand(A), as_shape(reps)
    rank = max(a.ndim, len(counts))
    counts, lengths = ((1,) * (rank - len(given)) + given for given in (counts, a.shape))
    pairs = list(zip(counts, lengths, strict=True))
    spaced = reshape(a, tuple(n for length in lengths for n in (1, length)))
    copies = broadcast_to(spaced, tuple(n for pair in pairs for n in pair))
    return reshape(copies, tuple(count * length for count, length in pairs))


@implements(np.repeat)
def repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    """Repeat each element along an axis, or each element of the flattened array."""
    if axis is None or a.ndim == 0:
        a, axis = ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    if np.ndim(repeats):
        return take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spaced = reshape(a, (*before, length, 1, *after))
    copies = broadcast_to(spaced, (*before, length, int(repeats), *after))
    return reshape(copies, (*before, length * int(repeats), *after))


@implements(np.pad)
def pad(array: Value, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Value:
    """Add a border: a constant, or copies by mode "edge", "reflect", "symmetric" or "wrap"."""
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        return NotImplemented
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(k, array.ndim): w for k, w in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(k, 0), 2) for k in range(array.ndim)]
    given = np.asarray(pad_width)
    if given.dtype.kind not in "iu" or (given < 0).any():
        raise ArgumentError(f"pad needs whole widths of 0 or more, and got {pad_width}.")
    widths = broadcast_to(given, (array.ndim, 2)).tolist()
    if mode != "constant":
        for axis, width in enumerate(widths):
            if any(width):
                array = take(array, np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
        return array
    if type(constant_values) in (int, float) and constant_values == 0:
        sides = list(zip(widths, array.shape, strict=True))
        inside = tuple(slice(before, before + n) for (before, _), n in sides)
        return scatter(array, indices=(inside,), shape=tuple(sum(w) + n for w, n in sides))
    values = broadcast_to(as_operand(constant_values).astype(array.dtype), (array.ndim, 2))
    for axis, width in enumerate(widths):
        before, after = (
            broadcast_to(values[axis, side], (*array.shape[:axis], n, *array.shape[axis + 1 :]))
            for side, n in enumerate(width)
        )
        array = concatenate([before, array, after], axis)
    return array


def _diagonal_index(rows: int, columns: int, offset: int) -> tuple[Any, Any]:
    row, column = max(-offset, 0), max(offset, 0)
    length = min(rows - row, columns - column)
    return np.arange(row, row + length), np.arange(column, column + length)


@implements(np.diagonal)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """Return a diagonal of two axes, as a new last axis."""
    if a.ndim < 2:
        raise ShapeError(f"A diagonal needs two axes, and got shape {a.shape}.")
    if (a.ndim, axis1, axis2) != (2, 0, 1):
        a = moveaxis(a, (axis1, axis2), (-2, -1))
    return gather(a, index=(..., *_diagonal_index(a.shape[-2], a.shape[-1], offset)))


@implements(np.diag)
def diag(v: Value, k: int = 0) -> Value:
    """Return the matrix with a vector on its diagonal, or the diagonal of a matrix."""
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, and got shape {v.shape}.")
    n = v.shape[0] + abs(k)
    return scatter(v, indices=(_diagonal_index(n, n, k),), shape=(n, n))


@implements(np.trace)
def trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    """Add up a diagonal."""
    return sum_(diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.diagflat)(lambda v, k=0: diag(ravel(v), k))
implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


_small_triangle = functools.lru_cache(maxsize=64)(np.tri)


def _lower_triangle(m: Value, k: int) -> Value:
    make = _small_triangle if m.size <= SMALL else np.tri
    return make(m.shape[-2:][0], m.shape[-1], k, bool)


def _zero(m: Value) -> Value:
    return False if m.dtype.kind == "b" else 0


@implements(np.tril)
def tril(m: Value, k: int = 0) -> Value:
    """Keep the elements on and below a diagonal."""
    return where(_lower_triangle(m, k), m, _zero(m))


@implements(np.triu)
def triu(m: Value, k: int = 0) -> Value:
    """Keep the elements on and above a diagonal."""
    return where(_lower_triangle(m, k - 1), _zero(m), m)
