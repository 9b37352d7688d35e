"""The program as a few kinds of loop over strided views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tinygrad_rl.compiler.loops.strides import (
    Shape,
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


@dataclass(eq=False, slots=True, repr=False)  # a repr would spell out every path to its inputs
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


@dataclass(eq=False, repr=False)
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
