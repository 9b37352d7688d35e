"""The products of ``convolution.py`` on plain arrays, a block of patches at a time.

A block stays in the cache, and the whole matrix of patches is never made. NumPy is quick only on
long runs of memory, so the channels come first there, and a large batch comes last. The results are
views in the usual order of axes, and what is computed from them keeps their layout.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_rl.operation import Value
from tinygrad_rl.ops.shapes import Shape
from tinygrad_rl.ops.shortcuts import aligned_empty, contiguous, inverse_order, total
from tinygrad_rl.ops.sliding import LOOKED_UP, Window, added_at

#: A block has about this many elements, and enough columns to keep BLAS busy.
_BLOCK, _FEWEST_COLUMNS = 2**17, 512
#: BLAS does a product of up to this many terms in place, where it first copies a larger one.
_IN_PLACE = 10**6


class PatchBlocks:
    """The layout for one size of input. It treats the batch as an axis with a window of 1."""

    def __init__(self, x: Shape, w: Shape, window: Window) -> None:
        rank = len(x) - 2
        is_batch_last = x[0] >= 16 and 4 * x[0] > x[-1]
        self.order = (*range(1, rank + 2), 0) if is_batch_last else (1, 0, *range(2, rank + 2))
        self.back = inverse_order(self.order)
        padded = (*x[:2], *window.padded(x[2:]))
        self.padded = tuple([padded[k] for k in self.order])
        starts = (0, 0, *[before for before, _ in window.margins])
        self.inside = tuple([slice(starts[k], starts[k] + x[k]) for k in self.order])
        self.has_margins = padded != x

        # The patches have the axes (channels, *size, *places), and these steps through memory.
        steps = [math.prod(self.padded[k + 1 :]) for k in self.back]
        spans, strides = (1, 1, *window.span), (1, 1, *window.stride)
        self.places = tuple([(padded[k] - spans[k]) // strides[k] + 1 for k in self.order[1:]])
        self.shape = (x[1], *window.size, *self.places)
        taps = [step * gap for step, gap in zip(steps[2:], window.dilation, strict=True)]
        self.steps = (steps[1], *taps, *[steps[k] * strides[k] for k in self.order[1:]])
        self.taps = [(slice(None), *tap) for tap in np.ndindex(window.size)]

        groups = x[1] // w[1]
        self.w, self.kernel = w, (*[groups] * (groups > 1), w[0] // groups, math.prod(w[1:]))
        self.matrix = (*self.kernel[:-2], self.kernel[-1], -1)
        self.output = (*self.kernel[:-1], math.prod(self.places))
        line = math.prod(self.places[1:])
        lines = max(max(_BLOCK // (x[1] * len(self.taps)), _FEWEST_COLUMNS) // line, 1)
        #: For each block, its index in the patches and in the matrix of outputs.
        self.blocks = [
            (
                (*[slice(None)] * (rank + 1), slice(k, k + lines)),
                (..., slice(k * line, (k + lines) * line)),
            )
            for k in range(0, self.places[0], lines)
        ]
        widest = min(_IN_PLACE // math.prod(self.kernel[-2:]), line)
        #: How many columns of a block to multiply at a time, or 0 for all.
        self.piece = max((n for n in range(64, widest + 1, 16) if line % n == 0), default=0)
        self.positions = None
        if max(math.prod(self.shape), math.prod(padded)) <= LOOKED_UP:
            self.positions = self._view(np.arange(math.prod(padded))).copy()

    def _view(self, padded: Value) -> Value:
        size = padded.itemsize
        return np.ndarray(self.shape, padded.dtype, padded, 0, [n * size for n in self.steps])

    def _copies(self, patches: Value) -> Iterator[tuple[Value, Any]]:
        """Yield each block as a matrix, with its columns. The next one overwrites it."""
        if self.positions is not None and len(self.blocks) == 1:
            yield patches.reshape(self.matrix), ...
            return
        memory = aligned_empty((patches[self.blocks[0][0]].size,), patches.dtype)
        for block, columns in self.blocks:
            view = patches[block]
            copy = memory[: view.size].reshape(view.shape)
            copy[...] = view
            yield copy.reshape(self.matrix), columns

    def _in_pieces(self, matrix: Value) -> Value:
        """Return a view with the pieces of the columns on a new first axis."""
        pieces = matrix.reshape((*matrix.shape[:-1], -1, self.piece))
        return pieces.swapaxes(0, 1) if matrix.ndim == 2 else pieces.transpose((2, 0, 1, 3))

    def patches(self, x: Value) -> Value:
        """Return a view of all patches."""
        if not self.has_margins:
            return self._view(np.ascontiguousarray(x.transpose(self.order)))
        padded = np.zeros(self.padded, x.dtype)
        padded[self.inside] = x.transpose(self.order)
        return self._view(padded)

    def laid_out(self, g: Value) -> Value:
        """Return a gradient in the layout of the output."""
        return np.ascontiguousarray(g.transpose(self.order)).transpose(self.back)

    def _columns(self, g: Value) -> Value:
        return g.transpose(self.order).reshape(self.output)

    def product(self, patches: Value, w: Value, *bias: Value) -> Value:
        """Return the convolution."""
        z = aligned_empty(self.output, np.result_type(patches, w, *bias))
        kernel = contiguous(w.reshape(self.kernel))
        for matrix, columns in self._copies(patches):
            both = matrix, z[columns]
            np.matmul(kernel, *(map(self._in_pieces, both) if self.piece else both))
        for b in bias:
            z += b.reshape((*self.kernel[:-1], 1))
        return z.reshape((len(w), *self.places)).transpose(self.back)

    def by_kernel(self, g: Value, patches: Value) -> Value:
        """Return the kernel's share."""
        g, sums = self._columns(g), None
        for left, columns in self._copies(patches):
            right = g[columns]
            if self.piece and math.prod(self.kernel[-2:]) <= 1024:  # or else the sum costs more
                part = (self._in_pieces(left) @ self._in_pieces(right).mT).sum(0)
            else:
                part = left @ right.mT
            sums = part if sums is None else np.add(sums, part, sums)
        assert sums is not None
        return np.ascontiguousarray(sums.mT).reshape(self.w)

    def by_input(self, g: Value, w: Value) -> Value:
        """Return the input's share."""
        g, kernel = self._columns(g), w.reshape(self.kernel).mT
        if self.positions is not None:
            padded = added_at(self.positions, kernel @ g, self.padded)
        else:
            padded = np.zeros(self.padded, np.result_type(g, w))
            patches = self._view(padded)
            for block, columns in self.blocks:
                sums = patches[block]
                parts = (kernel @ g[columns]).reshape(sums.shape)
                for tap in self.taps:  # the patches overlap, but what one tap sees does not
                    view = sums[tap]
                    view += parts[tap]
        return (padded[self.inside] if self.has_margins else padded).transpose(self.back)

    def by_bias(self, g: Value) -> Value:
        """Return the share of the bias."""
        return total(self._columns(g).reshape((self.w[0], -1)), (1,), False)


blocks_for = functools.lru_cache(maxsize=64)(PatchBlocks)
