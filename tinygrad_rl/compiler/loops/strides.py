"""Arithmetic on shapes and strides: which axes make one loop, and which shapes can share loops."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    """Return the strides of a contiguous array."""
    return tuple([math.prod(shape[k + 1 :]) * (n != 1) for k, n in enumerate(shape)])


def merged_axes(shape: Shape, all_strides: Sequence[Shape]) -> list[tuple[int, int]]:
    """Return the loops that cover a shape: for each, its length and the axis whose stride it has.

    Two axes make one loop if every array steps through them as through one.
    """
    loops: list[tuple[int, int]] = []
    for axis, n in enumerate(shape):
        if n == 1:
            continue
        if loops and all(strides[loops[-1][1]] == n * strides[axis] for strides in all_strides):
            n *= loops.pop()[0]
        loops.append((n, axis))
    return loops


def merged_shape(shape: Shape, *all_strides: Shape) -> Shape:
    """Return the lengths of the fewest loops that cover a shape."""
    return tuple([n for n, _ in merged_axes(shape, all_strides)])


@functools.lru_cache(maxsize=1024)
def common_shape(a: Shape, b: Shape) -> Shape | None:
    """Return the shape that both become when some axes are split, if there is one."""
    if math.prod(a) != math.prod(b):
        return None
    sizes = {size for x in (a, b) for size in itertools.accumulate(x[::-1], operator.mul)}
    steps = list(itertools.pairwise(sorted(sizes | {1}, reverse=True)))
    if any(outer % inner for outer, inner in steps):
        return None
    return tuple([outer // inner for outer, inner in steps])


@functools.lru_cache(maxsize=1024)
def strides_in(new: Shape, shape: Shape, strides: Shape) -> Shape:
    """Return the strides of a reshaped view. The new shape must split its merged shape."""
    axes = [axis for axis in zip(shape, row_major(shape), strides, strict=True) if axis[1]]
    return tuple([sum(step // own % n * s for n, own, s in axes) for step in row_major(new)])


def memory_order(strides: Shape) -> list[int]:
    """Return the axes from the widest stride to the narrowest. Those with none keep their place."""
    moving = sorted([k for k, s in enumerate(strides) if s], key=lambda k: -abs(strides[k]))
    return [moving.pop(0) if stride else k for k, stride in enumerate(strides)]


def laid_out(shape: Shape, order: Sequence[int]) -> Shape:
    """Return the strides of an array that stores some axes in some order, and repeats the rest."""
    steps = dict(zip(order, row_major(tuple([shape[k] for k in order])), strict=True))
    return tuple([steps.get(k, 0) for k in range(len(shape))])
