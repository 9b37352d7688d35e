"""Functions of sampled curves: grids, interpolation, convolution, areas and slopes."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.choices import where
from tinygrad_rl.ops.indexing import take
from tinygrad_rl.ops.operands import as_floats, as_operand, as_weak_operand, value_of, with_dtype
from tinygrad_rl.ops.patterns import flip, pad, windows
from tinygrad_rl.ops.registry import implements_for_reals


@implements_for_reals(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """Return evenly spaced values."""
    if dtype is not None and np.dtype(dtype).kind != "f":
        return NotImplemented
    start, stop = as_weak_operand(start) * 1.0, as_weak_operand(stop) * 1.0
    span, steps = stop - start, operator.index(num) - bool(endpoint)
    if num < 0:
        raise ArgumentError(f"linspace needs num of 0 or more, and got {num}.")
    step = span / max(steps, 1)
    counts = np.arange(num, dtype=span.dtype).reshape(-1, *[1] * span.ndim)
    values = where(counts == max(steps, 1), stop, counts * step + start)  # the end is exact
    values = with_dtype(np.moveaxis(values, 0, axis) if axis else values, dtype)
    return (values, step if steps > 0 else np.nan) if retstep else values


@implements_for_reals(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    """Join the points (xp, fp) by lines, and read them at x. A knot has the slope to its right."""
    x, xp, fp = (as_operand(a).astype(np.float64, copy=False) for a in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(
            f"interp needs xp and fp as vectors of one length, and got {xp.shape} and {fp.shape}."
        )
    if period is not None:
        if period == 0:
            raise ArgumentError("interp needs a period that is not 0.")
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = take(xp, order), take(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    # Outside the knots, both ends of the line are the same knot.
    passed = np.searchsorted(value_of(xp), value_of(x), "right")
    low, high = np.maximum(passed - 1, 0), np.minimum(passed, len(xp) - 1)
    x_low, f_low, outside = take(xp, low), take(fp, low), low == high
    share = where(outside & (x == x), 0, x - x_low) / where(outside, 1, take(xp, high) - x_low)
    rise = take(fp, high) - f_low
    y = f_low + share * where((share == 0) & ~np.isfinite(rise), 0, rise)
    y = y if left is None else where(x < xp[0], left, y)
    return y if right is None else where(x > xp[-1], right, y)


def _vectors(name: str, *given: Any) -> list[Value]:
    vectors = [np.atleast_1d(as_operand(x)) for x in given]
    if any(x.ndim != 1 or not x.size for x in vectors):
        shapes = " and ".join(str(x.shape) for x in vectors)
        raise ShapeError(f"{name} needs two vectors that are not empty, and got shapes {shapes}.")
    return vectors


def _slide(signal: Value, kernel: Value, mode: str) -> Value:
    """Return the product of a kernel with each window of a signal that is no shorter."""
    size = len(kernel)
    margins = {"full": (size - 1, size - 1), "same": (size // 2, (size - 1) // 2), "valid": (0, 0)}
    if mode not in margins:
        raise ArgumentError(f'mode must be "full", "same" or "valid", and got {mode!r}.')
    return windows(pad(signal, margins[mode]), size) @ kernel


@implements_for_reals(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Value:
    """Return y[n] = Σ a[m] · v[n − m]."""
    kernel, signal = sorted(_vectors("convolve", v, a), key=len)
    return _slide(signal, flip(kernel), mode)


@implements_for_reals(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Value:
    """Return y[k] = Σ a[n + k] · v[n]."""
    a, v = _vectors("correlate", a, v)
    return _slide(a, v, mode) if len(a) >= len(v) else flip(_slide(v, a, mode))


@implements_for_reals(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    """Return the area under the lines that join the samples."""
    y = as_operand(y)
    if x is None:
        widths = as_weak_operand(dx)
    else:
        x = as_operand(x)
        widths = np.diff(x, axis=axis if x.ndim > 1 else 0)
        if x.ndim == 1:
            widths = widths.reshape(-1, *[1] * (y.ndim - 1 - normalize_axis_index(axis, y.ndim)))
    before = (slice(None),) * normalize_axis_index(axis, y.ndim)
    return (widths * (y[*before, 1:] + y[*before, :-1]) / 2.0).sum(axis)


def _slopes(f: Value, spacing: Any, edge_order: int) -> Value:
    """Differentiate along the last axis: the slope of the parabola through each three samples."""
    count, spacing = f.shape[-1], as_operand(spacing)
    if count <= edge_order or spacing.shape not in ((), (count,)):
        raise ShapeError(
            f"gradient needs {edge_order + 1} or more samples along an axis, and one spacing or a "
            f"position for each. It got {count} samples and a spacing of shape {spacing.shape}."
        )
    h = np.diff(as_floats(spacing)) if spacing.ndim else np.broadcast_to(spacing, count - 1)
    h = h.astype(f.dtype, copy=False)
    chords = np.diff(f) / h
    left, right, span = chords[..., :-1], chords[..., 1:], h[:-1] + h[1:]
    inner = (
        (left * h[1:] + right * h[:-1]) / span
        if spacing.ndim
        else (f[..., 2:] - f[..., :-2]) / span
    )
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        bend = (right - left) / span
        first, last = first - bend[..., :1] * h[0], last + bend[..., -1:] * h[-1]
    return np.concatenate([first, inner, last], -1)


@implements_for_reals(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Estimate the slopes of samples along each axis, by finite differences."""
    f = as_floats(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(spacings) < 2 and not any(map(np.ndim, spacings)):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ArgumentError(
            f"gradient needs a spacing for each of {len(axes)} axes and an edge_order of 1 or 2, "
            f"and got {len(spacings)} and {edge_order}."
        )
    slopes = tuple(
        _slopes(f.swapaxes(k, -1), spacing, edge_order).swapaxes(k, -1)
        for k, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes
