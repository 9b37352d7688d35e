"""Convolution, as a product of the kernel and a matrix that has a patch for each place.

x has shape (batch, channels, *lengths), and w (outputs, channels in a group, *size). With P for the
patches, z = P w, so that ∂L/∂w = Pᵀ g, and ∂L/∂x is g wᵀ with the patches added back into place.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_rl.operation import Value
from tinygrad_rl.ops.compound import compound
from tinygrad_rl.ops.indexing import scatter
from tinygrad_rl.ops.operands import is_tracer, value_of
from tinygrad_rl.ops.patch_blocks import blocks_for
from tinygrad_rl.ops.patterns import pad, windows_along
from tinygrad_rl.ops.shapes import Shape
from tinygrad_rl.ops.sliding import Window


def _channels_last(x: Value) -> Value:
    return x.transpose((0, *range(2, x.ndim), 1))


def _channels_second(x: Value) -> Value:
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))


def _rows(x: Value, places: int, groups: int) -> Value:
    """Return a matrix for each group, with a row for each place. The channels are x's last axis."""
    count, channels = math.prod(x.shape[:places]), x.shape[-1] // groups
    taps = math.prod(x.shape[places:-1])
    if groups == 1 and is_tracer(value_of(x)):
        return x.reshape((count, taps * channels))
    if groups == 1:  # NumPy copies quickly only along the lines of an image, so store it by columns
        columns = x.transpose((*range(places, x.ndim), *range(places)))
        return columns.reshape((taps * channels, count)).T
    split = x.reshape((count, taps, groups, channels)).transpose((2, 0, 1, 3))
    return split.reshape((groups, count, taps * channels))


def _product(rows: Value, matrix: Value) -> Value:
    """Return rows @ matrix, stored as ``_rows`` would."""
    return rows @ matrix if is_tracer(value_of(rows)) else (matrix.mT @ rows.mT).mT


def _from_rows(rows: Value, shape: Shape, taps: int = 1) -> Value:
    """Undo ``_rows``."""
    if rows.ndim == 3:
        rows = rows.reshape((*rows.shape[:2], taps, rows.shape[2] // taps)).transpose((1, 2, 0, 3))
    return rows.reshape(shape)


def _kernel_rows(w: Value, groups: int) -> Value:
    """Return a matrix for each group, with a row for each output."""
    return _channels_last(w).reshape((*[groups] * (groups > 1), len(w) // groups, w.size // len(w)))


def _patches(x: Value, window: Window) -> Value:
    """Return a view of shape (batch, *places, *size, channels)."""
    x, rank = _channels_last(x), x.ndim - 2
    if any(map(any, window.margins)):
        x = pad(x, [(0, 0), *window.margins, (0, 0)])
    for axis, (size, step, gap) in enumerate(zip(*window[:3], strict=True), 1):
        spacing = {"step": step, "gap": gap} if max(step, gap) > 1 else {}
        x = windows_along(x, size=size, axis=axis, **spacing)
    return x.transpose((*range(rank + 1), *range(rank + 2, x.ndim), rank + 1))


def _is_depthwise(x: Value, w: Value) -> bool:
    """Tell whether each channel has a kernel of its own. That is quickest with no matrices."""
    return w.shape[1] == 1 < len(w) == x.shape[1]


def _correlated(x: Value, w: Value, window: Window) -> Value:
    patches, places, groups = _patches(x, window), x.ndim - 1, x.shape[1] // w.shape[1]
    if _is_depthwise(x, w):
        terms = patches * np.moveaxis(w[:, 0], 0, -1)
        return _channels_second(terms.sum(tuple(range(places, terms.ndim - 1))))
    rows = _product(_rows(patches, places, groups), _kernel_rows(w, groups).mT)
    return _channels_second(_from_rows(rows, (*patches.shape[:places], len(w))))


def _by_kernel(g: Value, x: Value, w: Value, window: Window) -> Value:
    places, groups = x.ndim - 1, x.shape[1] // w.shape[1]
    if _is_depthwise(x, w):
        terms = _patches(x, window) * _channels_last(g)[..., *[None] * (places - 1), :]
        return np.moveaxis(terms.sum(tuple(range(places))), -1, 0)[:, None]
    sums = _rows(_patches(x, window), places, groups).mT @ _rows(_channels_last(g), places, groups)
    return _channels_second(sums.mT.reshape((len(w), *window.size, w.shape[1])))


def _by_flipped_kernel(g: Value, x: Value, w: Value, window: Window) -> Value:
    """Return the input's share where that is a convolution too, and else None."""
    sides = zip(window.span, window.margins, strict=True)
    rest = tuple([(span - 1 - before, span - 1 - after) for span, (before, after) in sides])
    if max(window.stride) > 1 or min(map(min, rest)) < 0:
        return None
    turned = w.reshape((x.shape[1] // w.shape[1], -1, *w.shape[1:])).swapaxes(1, 2)
    flipped = turned.reshape((x.shape[1], -1, *w.shape[2:]))[
        ..., *[slice(None, None, -1)] * len(rest)
    ]
    return _convolve(g, flipped, window=window._replace(margins=rest))[0]


def _by_input(g: Value, x: Value, w: Value, window: Window) -> Value:
    rank, groups = x.ndim - 2, x.shape[1] // w.shape[1]
    taps, padded = math.prod(window.size), window.padded(x.shape[2:])
    if _is_depthwise(x, w):
        patches = _channels_last(g)[..., None, :] * w.reshape((len(w), taps)).T
    else:
        rows = _product(_rows(_channels_last(g), rank + 1, groups), _kernel_rows(w, groups))
        patches = _from_rows(rows, (len(x), *g.shape[2:], taps, x.shape[1]), taps)
    total = scatter(
        *[patches[..., k, :] for k in range(taps)],
        indices=tuple([(slice(None), *cut) for cut in window.cuts(padded)]),
        shape=(len(x), *padded, x.shape[1]),
    )
    inside = [slice(m[0], m[0] + n) for m, n in zip(window.margins, x.shape[2:], strict=True)]
    return _channels_second(total[:, *inside])


def _convolve(x: Value, w: Value, *bias: Value, window: Window) -> tuple[Value, Any]:
    if type(x) is type(w) is ndarray and x.size and all(type(b) is ndarray for b in bias):
        blocks = blocks_for(x.shape, w.shape, window)
        patches = blocks.patches(x)
        return blocks.product(patches, w, *bias), (blocks, patches)
    z = _correlated(x, w, window)
    return z + bias[0].reshape((-1, *[1] * (x.ndim - 2))) if bias else z, None


def _shares(
    g: Value, by_products: Callable[[], Any], x: Value, w: Value, *bias: Value, window: Window
) -> Any:
    blocks = None
    if type(g) is type(x) is type(w) is ndarray and (kept := by_products()):
        blocks, patches = kept
        g = blocks.laid_out(g)

    def by_input() -> Value:
        # NumPy must copy the patches of g. That pays unless g is tiny, or far larger than x.
        pays = len(w) <= 4 * x.shape[1] and (blocks is None or blocks.positions is None)
        flips = pays or is_tracer(value_of(g))
        if flips and (share := _by_flipped_kernel(g, x, w, window)) is not None:
            return share
        return blocks.by_input(g, w) if blocks else _by_input(g, x, w, window)

    return [
        by_input,
        lambda: blocks.by_kernel(g, patches) if blocks else _by_kernel(g, x, w, window),
        lambda: blocks.by_bias(g) if blocks else np.sum(g, (0, *range(2, g.ndim))),
    ][: 2 + len(bias)]


convolution = compound("convolution", _convolve, _shares, kind="linalg", is_compiled_whole=True)
