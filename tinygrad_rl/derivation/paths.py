"""All paths from one element to the output: their sum, their number and the largest of them.

One sweep from the output finds, for each element, the sum and the largest of its paths. The largest
paths are then read off, so the cost grows with the graph and not with the number of paths.
"""

from __future__ import annotations

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from heapq import heappop, heappush
from typing import Any

import numpy as np

from tinygrad_rl.derivation.chain_rule import Working, product
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import slope_formula
from tinygrad_rl.derivation.jacobians import ONLY, Array, Rows
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.derivation.verification import rerun
from tinygrad_rl.typesetting.formula import ONE, Formula, Joined, Number, Partial, Words
from tinygrad_rl.typesetting.style import TEXT

#: The most slopes followed back from one quantity. Past it, the weakest elements are left out.
MOST_SLOPES = 3_000_000


@dataclass(frozen=True, eq=False)
class Factor:
    """One step of a path: ∂upper/∂lower."""

    upper: Element
    lower: Element
    value: float
    _graph: ElementGraph = field(repr=False)
    #: The two elements as the graph joins them, before quantities that are copies were merged.
    joined: tuple[Element, Element] = field(repr=False)

    @property
    def partial(self) -> Partial:
        """The step as the chain rule writes it: ∂y_11/∂z_11."""
        return Partial(self.upper.symbol, self.lower.symbol)

    @cached_property
    def formula(self) -> Formula:
        """What the step comes to: σ'(z_11). With no short formula, it is ``partial``."""
        upper, lower = self.joined
        formula = ONE if upper == lower else slope_formula(self._graph, upper, lower)
        return self.partial if isinstance(formula, Partial) else formula

    @property
    def symbol(self) -> str:
        """The formula as text."""
        return TEXT(self.formula)

    def __repr__(self) -> str:
        return f"<factor {self.symbol} = {self.value:.4g}>"


@dataclass(frozen=True, eq=False)
class Path:
    """One way by which a variable changes the output. Both tuples start at the output."""

    factors: tuple[Factor, ...]
    #: Every element on the way, also those that were merged into one quantity.
    elements: tuple[Element, ...] = field(repr=False)

    @property
    def value(self) -> float:
        """The product of the factors."""
        return math.prod(factor.value for factor in self.factors)

    def working(self, most: int) -> Working:
        """Return the product written out. Past ``most`` factors, those in the middle are one."""
        factors = self.factors
        start, end = min(max(most // 2, 1), 3), len(factors) - min(max((most - 1) // 2, 1), 3)
        if len(factors) <= most or end - start < 3:
            return product(list(map(_working, factors)))
        top, bottom = factors[start].upper.symbol, factors[end - 1].lower.symbol
        words = Joined(
            (Words(f"({end - start:,} factors, "), top, Words(" to "), bottom, Words(")"))
        )
        value = math.prod(factor.value for factor in factors[start:end])
        middle = Working(words, words, Number(value))
        return product([*map(_working, factors[:start]), middle, *map(_working, factors[end:])])


def _working(factor: Factor) -> Working:
    return Working(factor.partial, factor.formula, Number(factor.value))


_LEAST_LOG, _MOST_LOG = -1e4, 1e7
_TOTAL, _SIZE, _COUNT, _BEST = range(4)
_NO_PATHS = array("d", [0, 0, 0, -math.inf])


def _log_sizes(slopes: Array) -> Any:
    """Return log|slope|, kept finite: a path with a NaN comes first, and one with a 0 last."""
    return np.fmax(np.fmin(np.log(np.abs(slopes)), _MOST_LOG), _LEAST_LOG)


def _log_size(slope: float) -> float:
    return min(_MOST_LOG, math.log(abs(slope))) if slope else _LEAST_LOG


def _table(sums: array[float]) -> Array:
    """View the sums of a quantity as a row of totals, one of sizes, and so on."""
    return np.frombuffer(sums).reshape(-1, 4).T


def _extend(sums: array[float], rows: Rows, upper: array[float]) -> None:
    """Add to the sums of a quantity the paths that go on through one later quantity."""
    row, column, slopes = rows
    if len(row) == 1:  # plain floats are ten times as quick, and a scalar graph has no others
        above, here, slope = 4 * row.item(), 4 * column.item(), slopes.item()
        sums[here + _TOTAL] += slope * upper[above + _TOTAL]
        sums[here + _SIZE] += abs(slope) * upper[above + _SIZE]
        sums[here + _COUNT] += upper[above + _COUNT]
        sums[here + _BEST] = max(sums[here + _BEST], _log_size(slope) + upper[above + _BEST])
        return
    ours, theirs = _table(sums), _table(upper)
    np.add.at(ours[_TOTAL], column, slopes * theirs[_TOTAL][row])
    np.add.at(ours[_SIZE], column, np.abs(slopes) * theirs[_SIZE][row])
    np.add.at(ours[_COUNT], column, theirs[_COUNT][row])
    np.maximum.at(ours[_BEST], column, _log_sizes(slopes) + theirs[_BEST][row])


class PathSums:
    """The paths by which one variable reaches the output, added up without listing them."""

    @np.errstate(all="ignore")
    def __init__(self, graph: ElementGraph, variable: Element, budget: int = MOST_SLOPES) -> None:
        self.graph, self.variable, self.output = graph, variable, graph.output
        start = variable.quantity.node
        if self.output.quantity.node.order < start.order and start in graph.quantities:
            self.output = graph.quantities[graph.root].at(0)  # the variable may be a copy of it
        self.cone = graph.cone(variable)
        #: For each quantity on the way, the slopes of later ones by it. The output comes first.
        self.links: dict[Quantity, dict[Quantity, Rows]] = defaultdict(dict)
        #: False if there were too many slopes to follow them all.
        self.complete = True
        self._budget = budget
        # Four numbers for each element say what its paths to the output come to: their
        # total, the total of their sizes, their count, and the log size of the largest.
        self._onward: dict[Quantity, array[float]] = {}
        top, flat = self.output.quantity, self.output.flat
        if top.node in self.cone and self.cone[top.node].flat[flat]:
            self._onward[top] = _NO_PATHS * top.value.size
            _table(self._onward[top])[:, flat] = 1, 1, 1, 0
            if top is variable.quantity:
                self._onward[top] = array("d", [1, 1, 1, 0])
        for quantity in reversed(graph.quantities.values()):
            if quantity in self._onward and quantity is not variable.quantity:
                for lower, rows in self._slopes(quantity).items():
                    self.links[lower][quantity] = rows
                    if lower is variable.quantity and lower.value.size > 1:  # keep its one element
                        rows = rows._replace(column=np.zeros_like(rows.column))
                    if lower not in self._onward:
                        length = 1 if lower is variable.quantity else lower.value.size
                        self._onward[lower] = _NO_PATHS * length
                    _extend(self._onward[lower], rows, self._onward[quantity])
        #: The sum of the paths, the sum of their sizes, and their number.
        self.total, self.size, self.count, _ = self._onward.get(variable.quantity, _NO_PATHS)
        if not self.complete:
            self.total = graph.gradient(variable)
            self.size = max(self.size, abs(self.total))

    def elements_of(self, quantity: Quantity) -> Array:
        """Return the flat positions of a quantity that lie on a path."""
        if quantity is self.variable.quantity:
            return np.array([self.variable.flat])
        sums = self._onward[quantity]
        return ONLY if len(sums) == 4 else np.flatnonzero(_table(sums)[_COUNT])

    def _slopes(self, quantity: Quantity) -> dict[Quantity, Rows]:
        elements = self.elements_of(quantity)
        if len(elements) > 16:
            sample = elements[:: len(elements) // 8]
            work = self.graph.slopes(quantity, sample, self.cone)[1] / len(sample)
            if work * len(elements) > self._budget:
                self.complete = False
                moved = np.ravel(self._moved[quantity.node] - self._unmoved[quantity.node])
                promise = _table(self._onward[quantity])[_BEST][elements] + _log_sizes(
                    moved[elements]
                )
                most = max(int(self._budget / work / 4), 8)
                elements = np.sort(elements[np.argsort(-promise)[:most]])
        return self.graph.slopes(quantity, elements, self.cone)[0]

    @cached_property
    def _moved(self) -> dict[Any, Any]:
        return rerun(self.graph, self.variable, 1e-6)

    @property
    def _unmoved(self) -> dict[Any, Any]:
        reruns, quantity = self.graph.reruns, self.variable.quantity
        if quantity not in reruns:
            reruns[quantity] = rerun(self.graph, self.variable, 0.0)
        return reruns[quantity]

    def _steps_from(self, quantity: Quantity, flat: int, most: int) -> list[tuple[float, Any]]:
        """Return the most promising steps toward the output, as (log size, step), best first."""
        steps = []
        for upper, rows in self.links[quantity].items():
            sums = self._onward[upper]
            entries: Any = [0] if len(rows.row) == 1 and rows.column.item() == flat else []
            if len(rows.row) > 1:
                entries = np.flatnonzero(rows.column == flat)
                with np.errstate(all="ignore"):
                    sizes = _log_sizes(rows.slope[entries]) + _table(sums)[_BEST][rows.row[entries]]
                entries = entries[np.argsort(-sizes, kind="stable")[:most]]
            for k in entries:
                row, slope = rows.row.item(k), rows.slope.item(k)
                steps.append((_log_size(slope) + sums[4 * row + _BEST], (upper, row, slope)))
        return steps if len(steps) == 1 else sorted(steps, key=lambda pair: -pair[0])[:most]

    def largest(self, most: int) -> Iterator[Path]:
        """Yield up to ``most`` paths, the largest in size first."""
        tie_break = itertools.count()
        # A trail is (step, earlier trail). Each path leaves an earlier one at a single step.
        start = ((self.variable.quantity, self.variable.flat, 1.0), None)
        queue: list[tuple[float, int, Any]] = [(0.0, next(tie_break), start)] if self.count else []
        known: dict[tuple[Quantity, int], list[tuple[float, Any]]] = {}
        for _ in range(most):
            if not queue:
                return
            loss, _, trail = heappop(queue)
            while (here := trail[0][:2])[0] is not self.output.quantity:
                if here not in known:
                    known[here] = self._steps_from(here[0], here[1], most)
                (best, step), *others = known[here]
                for size, other in others:
                    heappush(queue, (loss + best - size, next(tie_break), (other, trail)))
                trail = (step, trail)
            yield self._path(trail)

    def _path(self, trail: Any) -> Path:
        elements, slopes = [], []
        while trail is not None:
            (quantity, flat, slope), trail = trail
            elements.append(quantity.at(flat))
            slopes.append(slope)
        steps = list(zip(elements, elements[1:], slopes, strict=False))
        real = [step for step in steps if self.graph.copied_from(step[0]) is None]
        real = real or [(self.variable, self.variable, 1.0)]
        # Copies merge into one quantity. It keeps the newest name that the user or a layer gave it.
        names = [self.output]
        for (_, lower, _), (upper, _, _) in itertools.pairwise(real):
            names.append(upper if lower.quantity.invented else lower)
        names.append(self.variable)
        factors = (
            Factor(names[k], names[k + 1], slope, self.graph, (upper, lower))
            for k, (upper, lower, slope) in enumerate(real)
        )
        return Path(tuple(factors), tuple(elements))


def path_sums(graph: ElementGraph, variable: Element, budget: int = MOST_SLOPES) -> PathSums:
    """Add up the paths. If that gives NaN, do it again without those that are left out."""
    sums = PathSums(graph, variable, budget)
    return PathSums(graph.pruned, variable, budget) if math.isnan(sums.total) else sums
