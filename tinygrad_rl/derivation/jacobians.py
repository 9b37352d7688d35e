"""The local derivatives of one operation, element by element.

Every slope comes from the operation's own rule. The classes differ only in how few calls of that
rule they need: one for an elementwise operation, and one for each row where nothing is known.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import share_of
from tinygrad_rl.ops.custom import CustomPrimitive
from tinygrad_rl.ops.matmul import matmul
from tinygrad_rl.ops.shapes import unbroadcast

Array: TypeAlias = NDArray[Any]
#: For some nodes, which of their elements depend on a variable.
Cone: TypeAlias = Mapping[Tensor, Array]


class Rows(NamedTuple):
    """A sparse Jacobian: element ``row[k]`` has slope ``slope[k]`` by element ``column[k]``."""

    row: Array
    column: Array
    slope: Array

    def where(self, keep: Array) -> Rows:
        return self if keep.all() else Rows(self.row[keep], self.column[keep], self.slope[keep])


# A scalar graph needs these for every node, so all nodes share one read-only copy.
#: The positions of a tensor of one element, and that element marked.
ONLY, MARKED = np.broadcast_to(0, 1), np.broadcast_to(True, ())
_UNIT, _ONE = Rows(ONLY, ONLY, np.broadcast_to(1.0, 1)), np.float64(1)


def identity_rows(elements: Array) -> Rows:
    """Return the Jacobian of some elements by themselves."""
    return _UNIT if elements is ONLY else Rows(elements, elements, np.ones(len(elements)))


def stacked(parts: Sequence[Rows]) -> Rows:
    """Return the entries of several Jacobians as one."""
    return parts[0] if len(parts) == 1 else Rows(*map(np.concatenate, zip(*parts, strict=True)))


def summed(rows: Rows) -> Rows:
    """Add up the entries that share a row and a column."""
    if len(rows.row) < 2:
        return rows
    width = int(rows.column.max()) + 1
    keys = rows.row * width + rows.column
    if (keys[1:] > keys[:-1]).all():
        return rows
    keys, inverse = np.unique(keys, return_inverse=True)
    return Rows(keys // width, keys % width, np.bincount(inverse, rows.slope))


def _positions(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


class Jacobian:
    """Any operation: its rule runs once for each row, on that row's cotangent."""

    def __init__(self, node: Tensor, prunes: bool = False) -> None:
        assert node.op is not None
        self.node, self.op, self.shape = node, node.op, node.shape
        #: Whether a slope of 0 means that the input was left out, and so is no connection at all.
        self.prunes = prunes
        #: The inputs to which a gradient can flow, by position.
        self.sources = {
            position: source
            for position, source in enumerate(node.inputs)
            if isinstance(source, Tensor) and node.op.has_rule(position) and not node.stopped
        }

    @cached_property
    def saved(self) -> tuple[Any, ...]:
        return self.node.saved

    def rule(self, position: int, g: Array) -> Array:
        """Run the operation's VJP for one input."""
        return np.asarray(share_of(self.node, g if g.ndim else g[()], position))

    def spread(self, cone: Cone) -> Array:
        """Mark the output elements that may depend on the marked input elements."""
        reached = np.zeros(self.shape, bool)
        for position, source in self.sources.items():
            if source in cone:
                reached |= self._spread(position, cone[source])
        return reached

    def _spread(self, position: int, marked: Array) -> Any:
        axis = self.node.params.get("axis")
        if self.op.kind != "reduction" or not isinstance(axis, tuple):
            return marked.any()
        lines = marked.any(axis, keepdims=True)
        return lines if marked.shape == self.shape else lines.reshape(self.shape)

    def cost(self, rows: Rows) -> int:
        """Return the work of ``pull``, beyond the entries that it gives."""
        if type(self) is not Jacobian:
            return 0
        return len(np.unique(rows.row)) * (300 + int(self.node.size) // 10)

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        """Turn slopes by this node's elements into slopes by the marked elements of an input."""
        parts = [identity_rows(np.arange(0))]
        order = np.argsort(rows.row, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(rows.row[order])) + 1):
            g = np.bincount(rows.column[group], rows.slope[group], self.node.size)
            part = self.rule(position, g.reshape(self.shape))
            part = part if part.shape == marked.shape else unbroadcast(part, marked.shape)
            columns = np.flatnonzero((part != 0) & marked)
            row = np.full(len(columns), rows.row[group[0]])
            parts.append(Rows(row, columns, np.ravel(part)[columns].astype(float)))
        return stacked(parts)


class Termwise(Jacobian):
    """Each output element reads one line of terms from each input, with a slope by each term.

    A subclass says only where the lines lie.
    """

    def lines(self, position: int, array: Array) -> Array:
        """View an array shaped as one input so that it broadcasts to (*output's shape, terms)."""
        raise NotImplementedError

    @cached_property
    def _slopes(self) -> dict[int, Array]:
        return {}

    @cached_property
    def _numbered(self) -> list[Array]:
        return [self.lines(k, _positions(np.shape(value))) for k, value in enumerate(self.saved)]

    def slopes(self, position: int) -> Array:
        """Return the slope by each term. One call of the rule gives them all."""
        if position not in self._slopes:
            self._slopes[position] = self.lines(position, self.rule(position, np.ones(self.shape)))
        return self._slopes[position]

    def columns(self, position: int, element: int) -> Any:
        """Return the elements of an input that one output element reads."""
        return self._picked(self._numbered[position], element)

    def _picked(self, lines: Array, elements: Any) -> Any:
        if lines.shape[:-1] == self.shape:
            return lines.reshape(self.node.size, lines.shape[-1])[elements]
        lines = np.broadcast_to(lines, self.shape + lines.shape[-1:])
        return lines[np.unravel_index(elements, self.shape)]

    def _spread(self, position: int, marked: Array) -> Any:
        lines = self.lines(position, marked)
        return (lines & (self.slopes(position) != 0) if self.prunes else lines).any(-1)

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        columns, slopes = self._numbered[position], self.slopes(position)
        if columns.shape[-1] > 1:  # keep only the terms that are marked in some line
            terms = np.flatnonzero(self.lines(position, marked).any(tuple(range(columns.ndim - 1))))
            entries = len(rows.row) * len(terms)
            if entries > 1e5 and entries > 2 * len(np.unique(rows.row)) * marked.size:
                return super().pull(position, rows, marked)  # few rows, and each of them dense
            columns, slopes = columns[..., terms], slopes[..., terms]
        columns, slopes = self._picked(columns, rows.column), self._picked(slopes, rows.column)
        keep = marked.ravel()[columns] & (slopes != 0) if self.prunes else marked.ravel()[columns]
        row, slopes = np.repeat(rows.row, columns.shape[-1]), rows.slope[:, None] * slopes
        return Rows(row, columns.ravel(), slopes.ravel()).where(keep.ravel())


class Reduction(Termwise):
    """A line runs along the axes that are reduced, as in a sum or a max."""

    def lines(self, position: int, array: Array) -> Array:
        axes = sorted(self.node.params["axis"])
        length = math.prod(array.shape[k] for k in axes)
        return np.moveaxis(array, axes, range(-len(axes), 0)).reshape(*self.shape, length)


class MatrixProduct(Termwise):
    """A line is a row of a or a column of b, and its slopes are the line of the other side."""

    def lines(self, position: int, array: Array) -> Array:
        if array.ndim == 1:
            return array
        lines = array.swapaxes(-1, -2) if position else array
        return np.expand_dims(lines, -2 - position) if self.saved[1 - position].ndim > 1 else lines

    def slopes(self, position: int) -> Array:
        return self.lines(1 - position, self.saved[1 - position])


class Elementwise(Termwise):
    """A line is the one element that was broadcast to that place."""

    def lines(self, position: int, array: Array) -> Array:
        return array[..., None]


class Scalar(Elementwise):
    """One number from single numbers, where work on arrays would cost more than the rule does."""

    def spread(self, cone: Cone) -> Array:
        return ~MARKED if cone.keys().isdisjoint(self.sources.values()) else MARKED

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        slope = share_of(self.node, _ONE, position)
        return rows if slope == 1 else Rows(rows.row, rows.column, rows.slope * slope)


class Copy(Jacobian):
    """Each output element is a copy of one input element. Moving their numbers shows which."""

    _sorted: tuple[Rows, Array, Array] | None = None

    @cached_property
    def _origins(self) -> tuple[Array, Array]:
        values = self.saved
        starts = np.cumsum([1, *map(np.size, values)])  # 0 is left for padding
        numbered = [_positions(np.shape(v)) + s for v, s in zip(values, starts, strict=False)]
        return np.ravel(self.op.forward(*numbered, **self.node.params)), starts

    def origin(self, element: int) -> tuple[int, int]:
        """Return the input, or −1 for padding, and the element of it that was copied."""
        numbers, starts = self._origins
        position = int(np.searchsorted(starts, numbers[element], "right")) - 1
        return position, int(numbers[element] - starts[position])

    def spread(self, cone: Cone) -> Array:
        marks = [
            cone[x].ravel() if isinstance(x, Tensor) and x in cone else np.zeros(np.size(v), bool)
            for x, v in zip(self.node.inputs, self.saved, strict=True)
        ]
        return np.concatenate([[False], *marks])[self._origins[0]].reshape(self.shape)

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        numbers, starts = self._origins
        if len(starts) > 2:  # sort once for all inputs, or a stack of many is quadratic
            if self._sorted is None or self._sorted[0] is not rows:
                order = np.argsort(numbers[rows.column], kind="stable")
                self._sorted = (rows, order, numbers[rows.column[order]])
            first, last = np.searchsorted(self._sorted[2], starts[position : position + 2])
            rows = Rows(*(part[self._sorted[1][first:last]] for part in rows))
        columns = numbers[rows.column] - starts[position]
        rows = Rows(rows.row, columns, rows.slope).where(columns >= 0)
        return rows.where(marked.ravel()[rows.column])


def jacobian_of(node: Tensor, prune: bool) -> Jacobian:
    """Return the quickest kind of Jacobian that is right for a node.

    A branch that ``where`` did not take is never a connection. With ``prune``, neither is what
    any other choice leaves out, such as the input of a dead ``relu``.
    """
    op = node.op
    assert op is not None
    prunes = op.selects and (prune or op.name == "where")
    if op is matmul:
        return MatrixProduct(node)
    if op.kind == "elementwise" and not isinstance(op, CustomPrimitive):
        return Elementwise(node, prunes) if node.shape or prunes else Scalar(node)
    if op.kind in ("move", "reduction") and "keepdims" in node.params:
        return Reduction(node, prunes)
    if op.kind == "move":
        copies = op.forward(*[np.ones(np.shape(v), int) for v in node.saved], **node.params)
        return Copy(node) if np.max(copies, initial=0) <= 1 else Jacobian(node)
    guess = Elementwise(node, prunes)
    return guess if _acts_elementwise(guess) else Jacobian(node)


@np.errstate(all="ignore")
def _acts_elementwise(guess: Elementwise) -> bool:
    """Tell whether a rule merely scales each element of its cotangent."""
    g = np.random.default_rng(0).uniform(1, 2, guess.shape)
    # Not only its sources: a step under no_grad has none, and its formula is still written.
    inputs = enumerate(guess.node.inputs)
    positions = [k for k, x in inputs if isinstance(x, Tensor) and guess.op.has_rule(k)]
    for position in positions:
        part, shape = guess.rule(position, g), np.shape(guess.saved[position])
        fits = all(n in (1, m) for n, m in zip(shape[::-1], guess.shape[::-1], strict=False))
        if part.shape != guess.shape or len(shape) > len(guess.shape) or not fits:
            return False
        if not np.allclose(part, g * guess.slopes(position)[..., 0], 1e-6, 0, True):
            return False
    return bool(positions)
