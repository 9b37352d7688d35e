"""The program as a few kinds of loop over strided views. It is simplified as it is built."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tinygrad_rl.compiler.loops.strides import (
    Shape,
    laid_out,
    memory_order,
    merged_shape,
    row_major,
    strides_in,
)

DType: TypeAlias = np.dtype[Any]
#: given: an argument or a slot. literal: a number in the source. constant: data beside the source.
#: map: elementwise. assemble: pieces put or added into place. check: indices, if in range.
#: scan: runs a block. carry and row: what a step of it finds. stack: the memory for its ys.
Kind: TypeAlias = Literal[
    "given",
    "literal",
    "constant",
    "map",
    "reduce",
    "matmul",
    "transpose",
    "assemble",
    "check",
    "numpy",
    "draw",
    "scan",
    "carry",
    "row",
    "stack",
]
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
#: The kinds that take no work.
SOURCES = ("given", "literal", "constant", "carry", "row")
#: Other floats are data, so that a new discount or learning rate needs no new machine code.
_LITERALS = (0.0, 0.5, 1.0, 2.0, math.inf)
#: Below this side, moving elements one by one is as quick as transposing blocks.
SMALLEST_BLOCK = 4


@dataclass(eq=False, slots=True)
class Op:
    """Something that makes one contiguous array."""

    kind: Kind
    shape: Shape
    dtype: DType
    inputs: tuple[View, ...] = ()
    #: What the kind leaves open: the name of a function, the value of a constant.
    detail: Any = None
    #: Where it runs. ``LoopProgram.add`` decides that, unless it is given.
    block: Block | None = None
    #: When the order of its axes in memory was chosen. A map or a reduction keeps its input's.
    layout_age: int = 0

    @property
    def work(self) -> int:
        """A rough measure of its time, in which an operation on one element counts 1."""
        if self.kind == "matmul":
            return self.inputs[1].size // 4
        if self.kind in ("scan", "stack", *SOURCES):
            return 0
        return max([math.prod(self.shape), *[view.size for view in self.inputs]])

    @property
    def may_fail(self) -> bool:
        """Whether the step can end here. Ctrl-C can end a scan."""
        return self.kind in ("check", "scan") or (self.kind == "numpy" and self.detail.may_fail)

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if its result is not used."""
        return self.kind in ("check", "draw") or (self.kind == "numpy" and self.detail.has_effect)


class Carry(NamedTuple):
    """The copy of a carry's start, which each step overwrites, and what it writes there."""

    memory: Op
    following: View


@dataclass(eq=False)
class Block:
    """Ops in order: those of the whole step, or those that a scan repeats."""

    parent: Block | None = None
    length: int = 1
    reverse: bool = False
    depth: int = 0
    ops: list[Op] = field(default_factory=list)
    #: The op in the parent that runs it.
    op: Op | None = None
    carries: dict[Op, Carry] = field(default_factory=dict)
    #: For each view that is kept from every step, the op that holds them all.
    stacks: dict[View, Op] = field(default_factory=dict)


class View(NamedTuple):
    """Elements of an op's array. Strides and offset count elements."""

    op: Op
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> DType:
        return self.op.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_whole(self) -> bool:
        """Tell whether this is all of its op's array, in the same order."""
        if self.offset or self.size != math.prod(self.op.shape):
            return False
        pairs = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(n == 1 or stride == usual for n, stride, usual in pairs)

    def axes(self, order: Sequence[int]) -> View:
        """Keep some axes, in some order. The others stay at position 0."""
        shape, strides = (tuple([values[k] for k in order]) for values in self[1:3])
        return View(self.op, shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> View:
        """Repeat along new axes and axes of length 1."""
        own = [stride * (n != 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.op, shape, (0,) * (len(shape) - len(own)) + tuple(own), self.offset)

    def regrouped(self, shape: Shape | None = None) -> View:
        """Reshape to the fewest axes that need no copy, or to a shape that splits those."""
        shape = merged_shape(self.shape, self.strides) if shape is None else shape
        return View(self.op, shape, strides_in(shape, self.shape, self.strides), self.offset)

    def varying(self) -> list[int]:
        """Return the axes along which it does not just repeat."""
        return [k for k, n in enumerate(self.shape) if n == 0 or (n > 1 and self.strides[k])]

    def on(self, array: Any) -> Any:
        """Return these elements of the op's array."""
        strides = [stride * array.itemsize for stride in self.strides]
        if not self.size:
            return np.empty(self.shape, array.dtype)
        return np.ndarray(self.shape, array.dtype, array, self.offset * array.itemsize, strides)

    def moved(self, move: Callable[[Any], Any]) -> View | None:
        """Return the view that a NumPy function makes of this one, or None if it copies."""
        memory = np.empty(math.prod(self.op.shape), np.uint8)  # only its addresses are used
        result = move(self.on(memory))
        if not result.size:
            return View(self.op, result.shape, (0,) * result.ndim)
        if not np.may_share_memory(result, memory):
            return None
        offset = result.__array_interface__["data"][0] - memory.__array_interface__["data"][0]
        return View(self.op, result.shape, result.strides, offset).broadcast(result.shape)


def whole(op: Op, shape: Shape | None = None) -> View:
    """Return all of an op's array, in its own shape or another."""
    shape = op.shape if shape is None else shape
    return View(op, shape, row_major(shape))


def value_of(view: View) -> Any:
    """Return the number that fills a view, or None if that is not known."""
    known = view.op.kind in ("literal", "constant") and not view.op.shape
    return view.op.detail[()] if known else None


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
