"""Loops that read and write by index: every index becomes a view, plus offsets that are data."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.compiler.loops.building import LoopProgram
from tinygrad_rl.compiler.loops.ir import BOOL, INT64, Op, View, whole
from tinygrad_rl.compiler.loops.strides import Shape, laid_out, memory_order


class Located(NamedTuple):
    """The elements that an index picks: each is ``offsets`` further on than the view says."""

    view: View
    offsets: View | None


class RangeCheck(NamedTuple):
    """The detail of an op that refuses an index out of range."""

    length: int
    axis: int
    line: str
    #: What to raise in place of an IndexError.
    error: Exception | None = None


class Piece(NamedTuple):
    """Where one input of an assembled array goes. If scattered, the next input is its offsets."""

    strides: Shape
    offset: int
    scattered: bool


def _is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or isinstance(part, slice)


def locate(program: LoopProgram, x: View, index: Sequence[Any], line: str) -> Located | None:
    """Return where ``x[index]`` is, by NumPy's rules, or None for a form that has no loop."""
    parts: list[Any] = []
    for part in index:
        if isinstance(part, View) or _is_basic(part) or np.result_type(part) != BOOL:
            parts.append(part)
        elif np.ndim(part):
            parts += np.nonzero(part)
        else:
            return None
    closed: list[Any] = parts if any(part is Ellipsis for part in parts) else [*parts, Ellipsis]
    if not any(isinstance(part, View) or np.ndim(part) for part in parts):
        plain = tuple([part if _is_basic(part) else operator.index(part) for part in closed])
        view = x.moved(lambda array: array[plain])
        return view and Located(view, None)

    view = x.moved(lambda array: array[tuple([p if _is_basic(p) else slice(None) for p in closed])])
    if view is None or not view.size:
        return None
    picked: dict[int, View] = {}
    axis = added = 0
    for part in closed:
        if not _is_basic(part):
            check = RangeCheck(view.shape[axis], axis - added, line)
            picked[axis] = _offsets(program, part, check, view.strides[axis])
        axis += len(view.shape) - len(closed) + 1 if part is Ellipsis else 1
        added += part is None
    offsets, *others = picked.values()
    for other in others:
        offsets = program.map("add", INT64, offsets, other)

    # Index arrays that stand side by side keep their place. Otherwise their axes come first.
    places = [k for k, part in enumerate(parts) if not _is_basic(part)]
    at = min(picked) if places[-1] - places[0] < len(places) else 0
    rest = view.axes([k for k in range(len(view.shape)) if k not in picked])
    shape = rest.shape[:at] + offsets.shape + rest.shape[at:]
    strides = rest.strides[:at] + (0,) * len(offsets.shape) + rest.strides[at:]
    spread = (0,) * at + offsets.strides + (0,) * (len(rest.shape) - at)
    return Located(
        View(x.op, shape, strides, view.offset), View(offsets.op, shape, spread, offsets.offset)
    )


def _offsets(program: LoopProgram, positions: Any, check: RangeCheck, stride: int) -> View:
    if not isinstance(positions, View):
        return program.constant(np.asarray(positions, INT64) % check.length * stride, INT64)
    op = Op("check", positions.shape, INT64, (program.cast(positions, INT64),), check)
    checked = program.add(op, check.length)
    return program.map("multiply", INT64, checked, program.constant(stride, INT64))


def assemble(
    program: LoopProgram, shape: Shape, mode: str, values: list[View], indices: Any, line: str
) -> View | None:
    """Return the array in which each value is set at its index, or added there to zeros."""
    dtype, order = values[0].dtype, _order_for(len(shape), values, indices)
    target = View(Op("given", shape, dtype), shape, laid_out(shape, order))
    inputs, pieces = [], []
    for value, index in zip(values, indices, strict=True):
        found = locate(program, target, index, line)
        if found is None or (mode == "add" and dtype == BOOL):
            return None
        view, offsets = found
        value = value.broadcast(view.shape)
        if len(values) == 1 and offsets is None and view.is_whole():
            return program.reshape(value, shape)
        if offsets is None:
            loops = memory_order(view.strides)
            view, value = view.axes(loops), program.along_rows(value.axes(loops))
        inputs += [value, *([offsets] if offsets else [])]
        pieces.append(Piece(view.strides, view.offset, offsets is not None))
    op = Op("assemble", target.axes(order).shape, dtype, tuple(inputs), (mode, tuple(pieces)))
    return target._replace(op=program.add(op, op.detail).op)


def _order_for(rank: int, values: list[View], indices: Any) -> list[int]:
    """Return the order in which to store the axes of an array that is put together from slices."""
    value, index = max(
        zip(values, indices, strict=True), key=lambda x: x[0].axes(x[0].varying()).size
    )
    first, order = list(index), list(range(rank))
    if not all(type(part) in (slice, int) or part is ... for parts in indices for part in parts):
        return order
    at = first.index(...) if ... in first else len(first)
    first[at : at + 1] = [slice(None)] * (rank - len(first) + (... in first))
    sliced = [k for k, part in enumerate(first) if type(part) is slice]
    if 2 < len(sliced) == len(value.shape):
        for k, own in zip(sliced, memory_order(value.strides), strict=True):
            order[k] = sliced[own]
    return order


def updated(program: LoopProgram, x: View, index: Any, value: View, line: str) -> View | None:
    """Return a copy of x with a value set at an index."""
    found = locate(program, whole(Op("given", x.shape, x.dtype)), index, line)
    if found is None or len(value.shape) > len(found.view.shape):
        return None
    return assemble(program, x.shape, "set", [x, value], [(...,), index], line)


def base_of(op: Op) -> Op | None:
    """Return the array that an op is an updated copy of, if it may be updated in place instead."""
    if op.kind != "assemble" or op.detail[0] != "set":
        return None
    base, *others = op.inputs
    is_copy = base.shape == op.shape and base.is_whole() and base.op.kind != "literal"
    return base.op if is_copy and all(x.op is not base.op for x in others) else None


def first_extreme(
    program: LoopProgram, function: str, x: View, axes: Sequence[int], shape: Shape
) -> View:
    """Return argmax or argmin: the first position that holds the extreme, or a NaN."""
    kept = tuple([1 if k in axes else n for k, n in enumerate(x.shape)])
    along = tuple([n if k in axes else 1 for k, n in enumerate(x.shape)])
    count = math.prod(along)
    extreme = program.reduce(function, x, axes, kept)
    hit = program.map("equal", BOOL, x, extreme)
    hit = program.map("bitwise_or", BOOL, hit, program.map("not_equal", BOOL, x, x))
    numbers = program.constant(np.arange(count, dtype=INT64).reshape(along))
    candidates = program.map("where", INT64, hit, numbers, program.constant(count, INT64))
    return program.reduce("minimum", candidates, axes, shape)
