"""The local derivatives of one operation, element by element.

Every slope comes from the operation's own rule. The classes differ only in how few calls of that
rule they need: one for an elementwise operation, and one for each row where nothing is known.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import pull_back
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
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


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
            if isinstance(source, Tensor) and node.op.has_rule(position)
        }

    @cached_property
    def saved(self) -> tuple[Any, ...]:
        return self.node.saved

    def rule(self, position: int, g: Array) -> Array:
        """Run the operation's VJP for one input."""
        return np.asarray(pull_back(self.node, g if g.ndim else g[()], position))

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


class Elementwise(Jacobian):
    """Each output element has one slope by each input, and one call of the rule gives them all."""

    @cached_property
    def _slopes(self) -> dict[int, Array]:
        return {}

    def slopes(self, position: int) -> Array:
        """Return each output element's slope by one input, flattened."""
        if position not in self._slopes:
            self._slopes[position] = self.rule(position, np.ones(self.shape)).ravel()
        return self._slopes[position]

    def columns(self, position: int, elements: Any) -> Any:
        """Return the elements of an input that were broadcast to some output elements."""
        shape = np.shape(self.saved[position])
        if shape == self.shape:
            return elements
        return np.broadcast_to(_positions(shape), self.shape).flat[elements]

    def _spread(self, position: int, marked: Array) -> Any:
        return marked & (self.slopes(position) != 0).reshape(self.shape) if self.prunes else marked

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        if self.prunes:
            rows = rows.where(self.slopes(position)[rows.column] != 0)
        columns = self.columns(position, rows.column)
        slopes = rows.slope * self.slopes(position)[rows.column]
        return Rows(rows.row, columns, slopes).where(marked.ravel()[columns])


class Scalar(Elementwise):
    """One number from single numbers, where work on arrays would cost more than the rule does."""

    def spread(self, cone: Cone) -> Array:
        return ~MARKED if cone.keys().isdisjoint(self.sources.values()) else MARKED

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        slope = pull_back(self.node, _ONE, position)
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


class Reduction(Jacobian):
    """Each input element counts toward one output element, as in a sum or a max."""

    @cached_property
    def owners(self) -> Array:
        """For each input element, the output element that it counts toward."""
        shape, axis = self.saved[0].shape, self.node.params["axis"]
        kept = tuple(1 if k in axis else length for k, length in enumerate(shape))
        return np.broadcast_to(_positions(kept), shape).ravel()

    @cached_property
    def slopes(self) -> Array:
        return self.rule(0, np.ones(self.shape)).ravel()

    def _counted(self, marked: Array) -> Array:
        return marked & (self.slopes != 0).reshape(marked.shape) if self.prunes else marked

    def _spread(self, position: int, marked: Array) -> Any:
        return self._counted(marked).any(self.node.params["axis"]).reshape(self.shape)

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        members = np.flatnonzero(self._counted(marked))
        members = members[np.argsort(self.owners[members], kind="stable")]
        first, last = (np.searchsorted(self.owners[members], rows.column + k) for k in (0, 1))
        entry = np.repeat(np.arange(len(first)), last - first)
        columns = members[np.arange(len(entry)) + (last - np.cumsum(last - first))[entry]]
        return Rows(rows.row[entry], columns, rows.slope[entry] * self.slopes[columns])


class MatrixProduct(Jacobian):
    """The slope of a·b by an element of one side is the matching element of the other."""

    @cached_property
    def _numbered(self) -> list[Array]:
        return [_positions(value.shape) for value in self.saved]

    def _lines(self, position: int, array: Array) -> Array:
        """View an operand as (..., line, k), where k is the axis that is summed over."""
        if array.ndim == 1:
            return array[None]
        return array.swapaxes(-1, -2) if position else array

    def line(self, position: int, array: Array, elements: Any, terms: Any = slice(None)) -> Array:
        """Return, from an array shaped as one operand, the line behind each output element."""
        a, b = (self._lines(k, value) for k, value in enumerate(self.saved))
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        *member, i, j = np.unravel_index(elements, (*batch, a.shape[-2], b.shape[-2]))
        lines = self._lines(position, array)[..., terms]
        lines = np.broadcast_to(lines, batch + lines.shape[-2:])
        return lines[(*member, j if position else i)]  # type: ignore[no-any-return]

    def columns(self, position: int, elements: Any, terms: Any = slice(None)) -> Array:
        """Return the elements of one operand that each output element sums over."""
        return self.line(position, self._numbered[position], elements, terms)

    def _spread(self, position: int, marked: Array) -> Any:
        if marked.ndim == 1:
            return marked.any()
        return marked.any(-1 - position, keepdims=self.saved[1 - position].ndim > 1)

    def pull(self, position: int, rows: Rows, marked: Array) -> Rows:
        lines = self._lines(position, marked)
        terms = np.flatnonzero(lines.any(tuple(range(lines.ndim - 1))))
        entries = len(rows.row) * len(terms)
        if entries > 1e5 and entries > 2 * len(np.unique(rows.row)) * marked.size:
            return super().pull(position, rows, marked)  # few rows, and each of them dense
        columns = self.columns(position, rows.column, terms).ravel()
        others = self.line(1 - position, self.saved[1 - position], rows.column, terms)
        slopes = (rows.slope[:, None] * others).ravel()
        return Rows(np.repeat(rows.row, len(terms)), columns, slopes).where(marked.ravel()[columns])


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
    for position in guess.sources:
        part, shape = guess.rule(position, g), np.shape(guess.saved[position])
        fits = all(n in (1, m) for n, m in zip(shape[::-1], guess.shape[::-1], strict=False))
        if part.shape != guess.shape or len(shape) > len(guess.shape) or not fits:
            return False
        if not np.allclose(part.ravel(), g.ravel() * guess.slopes(position), 1e-6, 0, True):
            return False
    return True
