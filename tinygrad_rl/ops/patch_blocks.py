"""The products of ``convolution.py`` on plain arrays, a block of patches at a time.

A block stays in the cache, and the whole matrix of patches is never made. NumPy is quick only on
long runs of memory, so the channels come first there, and a large batch comes last. The results are
views in the usual order of axes, and what is computed from them keeps their layout.
"""

import functools
import math

import numpy as np

from tinygrad_rl.operation import Value
from tinygrad_rl.ops.shapes import Shape
from tinygrad_rl.ops.shortcuts import total
from tinygrad_rl.ops.sliding import LOOKED_UP, Window, added_at

#: A block has about this many elements, and enough columns to keep BLAS busy.
_BLOCK, _FEWEST_COLUMNS = 2**17, 512


class PatchBlocks:
    """The layout for one size of input. It treats the batch as an axis with a window of 1."""

    def __init__(self, x: Shape, w: Shape, window: Window) -> None:
        rank = len(x) - 2
        is_batch_last = x[0] >= 16 and 4 * x[0] > x[-1]
        self.order = (*range(1, rank + 2), 0) if is_batch_last else (1, 0, *range(2, rank + 2))
        self.back = tuple(map(self.order.index, range(rank + 2)))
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
        self.positions = None
        if max(math.prod(self.shape), math.prod(padded)) <= LOOKED_UP:
            self.positions = self._view(np.arange(math.prod(padded))).copy()

    def _view(self, padded: Value) -> Value:
        size = padded.itemsize
        return np.ndarray(self.shape, padded.dtype, padded, 0, [n * size for n in self.steps])

    def patches(self, x: Value) -> Value:
        """Return a view of all patches."""
        if not self.has_margins:
            return self._view(np.ascontiguousarray(x.transpose(self.order)))
        padded = np.zeros(self.padded, x.dtype)
        padded[self.inside] = x.transpose(self.order)
        return self._view(padded)

    def columns(self, g: Value) -> Value:
        """Return a matrix for each group, with a column for each place."""
        return np.ascontiguousarray(g.transpose(self.order)).reshape(self.output)

    def product(self, patches: Value, w: Value, *bias: Value) -> Value:
        """Return the convolution."""
        z, kernel = np.empty(self.output, np.result_type(patches, w, *bias)), w.reshape(self.kernel)
        for block, columns in self.blocks:
            np.matmul(kernel, patches[block].reshape(self.matrix), z[columns])
        for b in bias:
            z += b.reshape((*self.kernel[:-1], 1))
        return z.reshape((len(w), *self.places)).transpose(self.back)

    def by_kernel(self, g: Value, patches: Value) -> Value:
        """Return the kernel's share."""
        sums = None
        for block, columns in self.blocks:
            part = patches[block].reshape(self.matrix) @ g[columns].mT
            sums = part if sums is None else np.add(sums, part, sums)
        assert sums is not None
        return np.ascontiguousarray(sums.mT).reshape(self.w)

    def by_input(self, g: Value, w: Value) -> Value:
        """Return the input's share."""
        kernel = w.reshape(self.kernel).mT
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
        return total(g.reshape((self.w[0], -1)), (1,), False)


blocks_for = functools.lru_cache(maxsize=64)(PatchBlocks)
