"""A window that slides over the last axes, and the pooling of what it sees."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_rl.operation import Value
from tinygrad_rl.ops.compound import compound
from tinygrad_rl.ops.indexing import Index, gather, scatter
from tinygrad_rl.ops.joining import stacked
from tinygrad_rl.ops.operands import is_tracer, value_of
from tinygrad_rl.ops.reductions import largest, mean, share_among_ties
from tinygrad_rl.ops.shapes import Shape, broadcast_to
from tinygrad_rl.ops.shortcuts import axes_by_stride, made_in_order

#: Up to this many elements, looking each up is quicker than a slice for each place in the window.
LOOKED_UP = 8192


class Window(NamedTuple):
    """A window's measures along each axis. A tap is one place in it."""

    size: Shape
    stride: Shape
    dilation: Shape
    #: How much padding goes before and after.
    margins: tuple[tuple[int, int], ...]

    @property
    def span(self) -> Shape:
        """From the first tap to the last."""
        return tuple([d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True)])

    @property
    def is_tiling(self) -> bool:
        """Whether the windows lie side by side."""
        return self.size == self.stride == self.span

    def padded(self, lengths: Shape) -> Shape:
        """Return the lengths of an image with its margins."""
        return tuple([n + sum(m) for n, m in zip(lengths, self.margins, strict=True)])

    def cuts(self, padded: Shape) -> tuple[Index, ...]:
        """Return, for each tap, the index of what it sees as the window moves."""
        along_each = [
            [slice(tap * gap, n - (size - 1 - tap) * gap, step) for tap in range(size)]
            for n, size, step, gap in zip(padded, *self[:3], strict=True)
        ]
        return tuple(itertools.product(*along_each))


@functools.lru_cache(maxsize=64)
def _taps_of(shape: Shape, window: Window) -> tuple[tuple[Index, ...], Any]:
    """Return each tap's index, and for small images the flat positions that those pick."""
    cuts = tuple([(..., *cut) for cut in window.cuts(shape[-len(window.size) :])])
    if math.prod(shape) * max(len(cuts) / math.prod(window.stride), 1) > LOOKED_UP:
        return cuts, None
    positions = np.arange(math.prod(shape)).reshape(shape)
    return cuts, np.array([positions[cut] for cut in cuts])


def _taps(x: Value, window: Window) -> Value:
    """Stack, on one or more new first axes, the images that the taps see."""
    cuts, positions = _taps_of(x.shape, window)
    if positions is not None and type(x) is ndarray:
        return x.take(positions)
    if positions is not None and type(value_of(x)) is ndarray:
        return gather(x.reshape((x.size,)), index=(positions,))
    if window.is_tiling and is_tracer(value_of(x)):
        return _tiles(x, window.size)
    return stacked(*[x[cut] for cut in cuts], axis=0)


def _tiles(x: Value, size: Shape) -> Value:
    """Return the taps as a view. Compiled loops read that quickly, where NumPy does not."""
    first = x.ndim - len(size)
    pairs = [(n // k, k) for n, k in zip(x.shape[first:], size, strict=True)]
    if (covered := tuple([n * k for n, k in pairs])) != x.shape[first:]:
        x = x[..., *map(slice, covered)]
    x = x.reshape((*x.shape[:first], *itertools.chain(*pairs)))
    return x.transpose((*range(first + 1, x.ndim, 2), *range(first), *range(first, x.ndim, 2)))


def _overlapped(g: Value, shape: Shape, window: Window) -> Value:
    """Add the gradient of each tap back where it came from."""
    cuts, positions = _taps_of(shape, window)
    if positions is not None and type(g) is ndarray:
        return added_at(positions, g, shape)
    if not (window.is_tiling and type(g) is ndarray):
        return scatter(*g.reshape((len(cuts), *g.shape[-len(shape) :])), indices=cuts, shape=shape)
    make = np.empty if g.size == math.prod(shape) else np.zeros
    result = made_in_order(make, shape, g.dtype, axes_by_stride(g[0]))
    for cut, part in zip(cuts, g, strict=True):  # no two meet, and to copy is quicker than to add
        result[cut] = part
    return result


def added_at(positions: Value, values: Value, shape: Shape) -> Value:
    """Return a plain array of zeros, with values added at flat positions."""
    sums = np.zeros(math.prod(shape), values.dtype)
    np.add.at(sums, positions.ravel(), values.ravel())
    return sums.reshape(shape)


def _tap_axes(taps: Value, x: Value) -> Shape:
    return (0,) if taps.ndim == x.ndim + 1 else (0, 1)


def _max_pool(x: Value, window: Window) -> tuple[Value, Any]:
    taps = _taps(x, window)
    y = largest(taps, axis=_tap_axes(taps, x), keepdims=False)
    return y, (y, taps)


def _max_pool_shares(g: Value, by_products: Callable[[], Any], x: Value, window: Window) -> Any:
    y, taps = by_products()
    shares = share_among_ties(g, y, taps, _tap_axes(taps, x), False)
    return [lambda: _overlapped(shares, x.shape, window)]


def _mean_pool(x: Value, window: Window) -> tuple[Value, Any]:
    taps = _taps(x, window)
    return mean(taps, _tap_axes(taps, x)), None


def _mean_pool_shares(g: Value, by_products: Callable[[], Any], x: Value, window: Window) -> Any:
    count = math.prod(window.size)
    return [lambda: _overlapped(broadcast_to(g / count, (count, *g.shape)), x.shape, window)]


#: These take images that have their margins already.
max_pool = compound("max_pool", _max_pool, _max_pool_shares, kind="reduction", selects=True)
mean_pool = compound("mean_pool", _mean_pool, _mean_pool_shares, kind="reduction")
