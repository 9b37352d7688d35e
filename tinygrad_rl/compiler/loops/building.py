"""Making the ops of a program, which is simplified as it is built."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.compiler.loops.ir import SOURCES, Block, DType, Op, View, value_of, whole
from tinygrad_rl.compiler.loops.strides import (
    Shape,
    laid_out,
    memory_order,
)

#: Other floats are data, so that a new discount or learning rate needs no new machine code.
_LITERALS = (0.0, 0.5, 1.0, 2.0, math.inf)
#: Below this side, moving elements one by one is as quick as transposing blocks.
SMALLEST_BLOCK = 4


class LoopProgram:
    """Ops in the order of their making. Asked for the same op twice, it makes one."""

    def __init__(self) -> None:
        #: The whole step's comes first, and each comes before those inside it.
        self.blocks = [Block()]
        self._known: dict[Hashable, Op] = {}
        #: For each op that only makes a view contiguous, that view.
        self.originals: dict[Op, View] = {}

    def add(self, op: Op, key: Hashable = None) -> View:
        """Add an op. With a key for its detail, an equal op that is already there stands for it."""
        known = op if key is None else self._known.setdefault((*_head(op), key), op)
        if known is op:
            homes = [self.blocks[0], *[view.op.block for view in op.inputs]]
            op.block = op.block or max(filter(None, homes), key=lambda block: block.depth)
            op.block.ops.append(op)
            if op.kind not in (*SOURCES, "map", "reduce"):
                op.layout_age = len(self._known)
        return whole(known)

    def constant(self, value: Any, dtype: DType | None = None) -> View:
        """Return an array or a number that is the same on every call."""
        with np.errstate(all="ignore"):
            array = np.asarray(value).astype(dtype or np.result_type(value), order="C")
        shape, content = array.shape, array.tobytes()
        if array.size and content == content[: array.itemsize] * array.size:
            array, content = np.array(array.flat[0]), content[: array.itemsize]
        literal = not array.ndim and (array.dtype.kind != "f" or abs(array) in _LITERALS)
        op = Op("literal" if literal else "constant", array.shape, array.dtype, (), array)
        return self.add(op, content).broadcast(shape)

    def map(self, function: str, dtype: DType, *inputs: View, by_rows: bool = False) -> View:
        """Apply a function elementwise, and only once along axes where no input varies.

        Unless it is wanted ``by_rows``, the result is laid out as the largest input is. Of several,
        the oldest layout wins, so that gradients come to be stored as their values are.
        """
        shape = np.broadcast_shapes(*[x.shape for x in inputs])
        views = [x.broadcast(shape) for x in inputs]
        if (same := _shortcut(function, views)) is not None:
            return same
        lead, order = views[0], sorted({k for x in views for k in x.varying()})
        if len(order) > 1 and function != "take":
            lead = max(views, key=lambda x: (x.axes(x.varying()).size, -x.op.layout_age))
            order = order if by_rows else [k for k in memory_order(lead.strides) if k in order]
            views = [self.along_rows(x.axes(order)) for x in views]
        else:
            views = [x.axes(order) for x in views]
        op = Op("map", views[0].shape, dtype, tuple(views), function, None, lead.op.layout_age)
        return View(self.add(op, function).op, shape, laid_out(shape, order))

    def cast(self, x: View, dtype: DType) -> View:
        """Convert to a dtype."""
        if x.dtype == dtype:
            return x
        if x.op.kind in ("literal", "constant"):
            return self.constant(x.on(x.op.detail), dtype)
        return self.map("cast", dtype, x)

    def copy(self, x: View, block: Block | None = None) -> View:
        """Return a new array with the elements of a view, perhaps made in a certain block."""
        inner = x.axes([k for k, n in enumerate(x.shape) if n != 1])
        op = Op("map", inner.shape, x.dtype, (inner,), "cast", block)
        return whole(self.add(op).op, x.shape)

    def contiguous(self, x: View) -> View:
        """Return the same elements as one whole array."""
        if x.is_whole():
            return x
        key, rows = ("contiguous", x), self.along_rows(x)
        if key not in self._known:
            op = self._known[key] = (rows if rows.is_whole() else self.copy(rows)).op
            self.originals[op], op.layout_age = x, len(self._known)
        return whole(self._known[key], x.shape)

    def along_rows(self, x: View) -> View:
        """Transpose a view whose neighbours in memory are not along its last axis."""
        varying = x.varying()
        if len(varying) < 2 or not x.size or math.prod(x.shape[varying[-1] + 1 :]) > 1:
            return x
        inner = x.axes(varying).regrouped()
        if inner.strides[-1] == 1 or 1 not in inner.strides:
            return x
        if min(inner.shape[inner.strides.index(1)], inner.shape[-1]) < SMALLEST_BLOCK:
            return x
        op = self.add(Op("transpose", inner.shape, x.dtype, (inner,)), ()).op
        return View(op, x.shape, laid_out(x.shape, varying))

    def reshape(self, x: View, shape: Shape) -> View:
        """Give the elements another shape."""
        if x.is_whole():
            return whole(x.op, shape)
        return x.moved(lambda array: array.reshape(shape)) or whole(self.contiguous(x).op, shape)

    def reduce(self, function: str, x: View, axes: Sequence[int], shape: Shape) -> View:
        """Combine the elements along some axes, which leaves a given shape."""
        count = math.prod([x.shape[k] for k in axes])
        if count == 1:
            return self.reshape(x, shape)
        order = [k for k in memory_order(x.strides) if x.shape[k] != 1]
        stored = x.axes(order)
        zeroed = _times_zero(stored) if function == "add" and count == x.size else None
        if zeroed is not None and (factors := outer_factors(zeroed)):
            zero = self.constant(0, x.dtype)
            parts = [self.map("multiply", x.dtype, factor, zero) for factor in factors]
            sums = [self.reduce("add", part, [0], shape) for part in parts]
            return self.map("multiply", x.dtype, *sums)
        is_long = count > 4096 and zeroed is None
        if function == "add" and x.dtype == np.float32 and is_long:  # or rounding piles up
            total = self.reduce(function, self.cast(x, np.dtype(np.float64)), axes, shape)
            return self.cast(total, x.dtype)
        reduced, kept = tuple([k in axes for k in order]), [k for k in order if k not in axes]
        detail = (function, reduced)
        op = Op("reduce", x.axes(kept).shape, x.dtype, (stored,), detail, None, x.op.layout_age)
        result = View(self.add(op, detail).op, x.shape, laid_out(x.shape, kept))
        return result.axes(sorted(kept)).regrouped(shape)


def _factors(x: View) -> tuple[View, ...]:
    is_product = x.op.kind == "map" and x.op.detail == "multiply" and x.is_whole()
    return x.op.inputs if is_product else ()


def outer_factors(x: View) -> list[View]:
    """Return a column and a row if an array is their outer product, or else nothing."""
    if not _factors(x) or len(x.op.shape) != 2:
        return []
    column, row = sorted(_factors(x), key=lambda view: view.strides[1] != 0)
    return [] if column.strides[1] or row.strides[0] else [column.axes([0]), row.axes([1])]


def _times_zero(x: View) -> View | None:
    """Return g if x is g·0. Its sum is how the backward pass asks whether g is finite.

    That sum never rounds, and an outer product need not be written out for it.
    """
    factors = _factors(x)
    return factors[0] if factors and value_of(factors[1]) == 0 else None


def _head(op: Op) -> tuple[Hashable, ...]:
    return op.kind, op.shape, op.dtype, op.inputs


def _shortcut(function: str, views: list[View]) -> View | None:
    """Return the input that is the result, as in x·1. There is no x·0: that would hide a NaN."""
    first, last = value_of(views[0]), value_of(views[-1])
    if function == "where" and first is not None:
        return views[1] if first else views[2]
    if function == "multiply" and first == 1:
        return views[1]
    if (function in ("multiply", "divide") and last == 1) or (function == "subtract" and last == 0):
        return views[0]
    return None
