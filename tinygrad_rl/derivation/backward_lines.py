"""The backward pass of a sheet: the gradient of each step, from the output on."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad_rl.derivation.deltas import Deltas
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.forward import is_small, values_of
from tinygrad_rl.derivation.paths import path_sums
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.derivation.questions import asked
from tinygrad_rl.derivation.recursion import Recursion
from tinygrad_rl.typesetting.document import (
    Block,
    Equation,
    Equations,
    Prose,
    abridged,
)
from tinygrad_rl.typesetting.formula import (
    Number,
)


class BackwardLines:
    """Works out each element of a small graph, for a sheet with so many ``weights``."""

    def __init__(self, graph: ElementGraph, weights: int) -> None:
        self.graph, self._deltas = graph, Deltas(graph)
        size = sum(x.value.size for x in graph.quantities.values() if x.node.op)
        self._is_small = size <= 400 and len(graph.nodes) <= 200 and weights <= 100
        self._quantities = [
            quantity
            for quantity in reversed(graph.quantities.values())
            if quantity.node.op and quantity.node.order < graph.output.quantity.node.order
            if not self._deltas.is_inlined(quantity) and quantity.node not in graph.behind
            if quantity.value.size and not quantity.node.stopped
        ]
        meaning = self._deltas.meaning(self._quantities)
        self._heading = Prose(["Backward pass", *meaning, ":"], heading=True)

    def equation(self, element: Element) -> Equation | None:
        """Return an element's gradient in terms of the δ after it, if the graph is small."""
        if not self._is_small or element == self.graph.output:
            return None
        sums = path_sums(self.graph, element)
        return Recursion(sums).equation(element.quantity) if sums.count else None

    def _general_lines(self, quantities: Sequence[Quantity]) -> dict[Quantity, Equation]:
        """Return the δ-recursion with letters, as the paths from the first input meet it."""
        inputs = [x for x in self.graph.quantities.values() if x.role == "y" and x.value.size]
        inputs = [x for x in inputs if x.node not in self.graph.behind]
        if not inputs:
            return {}
        recursion, lines = Recursion(path_sums(self.graph, inputs[0].at(0))), {}
        for quantity in (x for x in recursion.quantities() if x in quantities):
            left, (formula, *_), *_ = recursion.equation(quantity)
            if not recursion.constants and left != formula:
                lines[quantity] = Equation(left, [formula])
        return lines

    def blocks(self) -> list[Block]:
        """Return each gradient with its formula and its numbers."""
        graph, deltas, quantities = self.graph, self._deltas, self._quantities
        small = is_small(quantities)
        general = {} if small else self._general_lines(quantities[:30])

        def line_of(element: Element) -> Equation:
            left = deltas.of(element.quantity, [k + 1 for k in element.index])
            value = deltas.sign_of(element.quantity) * graph.gradient(element)
            return self.equation(element) or Equation(left, [Number(value)])

        def lines_of(x: Quantity) -> list[Equation]:
            if small:
                return [line_of(x.at(flat)) for flat in range(x.value.size)]
            left, values = deltas.of(x, None), values_of(deltas.sign_of(x) * graph.gradient(x))
            if x in general and general[x].left == left:
                return [Equation(left, [*general[x].right, values])]
            return [*([general[x]] if x in general else []), Equation(left, [values])]

        return [self._heading, Equations(abridged(quantities, 30, lines_of))] if quantities else []

    def questions(self) -> list[Block]:
        """Return the same gradients, to be filled in."""
        deltas, quantities = self._deltas, self._quantities
        lefts = [deltas.of(x, None) for x in quantities]
        if is_small(quantities):
            elements = (x.at(flat) for x in quantities for flat in range(x.value.size))
            lefts = [deltas.of(e.quantity, [k + 1 for k in e.index]) for e in elements]
        return [self._heading, asked(lefts)] if lefts else []
