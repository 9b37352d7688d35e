"""The forward pass, written out: each number's formula, the numbers put in, and the result."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import definition
from tinygrad_rl.derivation.jacobians import Array
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.derivation.symbolic.index_form import Closed
from tinygrad_rl.derivation.symbolic.step_formulas import StepFormulas
from tinygrad_rl.derivation.symbolic.terms import behind
from tinygrad_rl.derivation.templates import setting_formula
from tinygrad_rl.ops.elementwise import stop_gradient
from tinygrad_rl.trees import flatten
from tinygrad_rl.typesetting.document import Equation, Equations, abridged
from tinygrad_rl.typesetting.formula import (
    Call,
    Formula,
    Joined,
    Number,
    Symbol,
    Values,
    Words,
    with_numbers,
)

#: A tensor of more elements than this gets one line, and so does each of a graph of many.
_MOST_ELEMENTS, _MOST_LINES = 4, 30
#: Of a matrix with more numbers than this, only the first row is written.
_MOST_NUMBERS = 16
#: The most operations in the formula of a whole tensor.
_MOST_OPERATIONS = 8
_OMITTED = Symbol("…")


def is_small(quantities: Sequence[Quantity], most: int = _MOST_LINES) -> bool:
    """Tell whether each element of some quantities can have a line of its own."""
    sizes = [quantity.value.size for quantity in quantities]
    return max(sizes, default=0) <= _MOST_ELEMENTS and sum(sizes) <= most


def values_of(array: Array) -> Formula:
    """Return the first numbers of an array as a list, row by row, or its only number."""
    array = np.squeeze(array)
    if array.ndim == 0:
        return Number(float(array))
    if array.ndim > 1 and array.size > _MOST_NUMBERS:
        shown = array[:1]
    else:
        shown = array if len(array) <= 6 else array[:4]
    rest = [Words(f"… {len(array) - len(shown):,} more")] if len(shown) < len(array) else []
    return Values((*map(values_of, shown), *rest))


def _if_short(array: Array) -> Formula:
    if np.ndim(array) == 0:
        return values_of(array)
    listed = setting_formula(array)
    return Symbol("const") if listed == Words("…") else Closed((listed,))


def whole_formula(
    graph: ElementGraph, quantity: Quantity, constant: Callable[[Array], Formula] = _if_short
) -> Formula:
    """Return how a whole tensor came from the quantities before it: σ(z_1), or var(x, axis=0).

    ``constant`` writes an array that has no name.
    """
    budget = itertools.count()

    def operand(x: Any) -> Formula:
        if isinstance(x, (list, tuple)) and any(isinstance(part, Tensor) for part in x):
            return Values((*map(operand, x[:3]), *[_OMITTED] * (len(x) > 3)))
        if isinstance(x, Tensor) and x in graph.quantities:
            return graph.quantities[x].symbol
        if isinstance(x, Tensor):
            return written(x) if x.op else constant(x.data)
        return constant(x) if isinstance(x, np.ndarray) else setting_formula(x)

    def written(node: Tensor) -> Formula:
        if call := graph.calls.get(node):
            if next(budget) > _MOST_OPERATIONS:
                return _OMITTED
            settings = [Joined((Words(f"{key}="), operand(x))) for key, x in call.kwargs.items()]
            given = [operand(x) for x in call.args]
            if node is quantity.node and not any(isinstance(x, Tensor) for x in flatten(call.args)):
                # A layer was given plain data, and made a named Tensor of it.
                given = [x.symbol for x in graph.sources(quantity) if x.is_computed] or given
            return Call(call.name, (*given, *settings))
        if node.op is stop_gradient and node.stopped == "detach":
            return Call("detach", (operand(node.inputs[0]),))
        boxes: dict[Tensor, Formula] = {}

        def inside(x: Tensor) -> list[Tensor]:
            if x is node:
                return sources_of(x)
            is_apart = x in graph.calls or (x.op is stop_gradient and x.stopped == "detach")
            if x in graph.quantities or is_apart or not x.op:
                boxes[x] = operand(x)
            elif next(budget) >= _MOST_OPERATIONS:
                boxes[x] = _OMITTED
            return [] if x in boxes else sources_of(x)

        behind([node], inside)
        boxes = {x: formula for x, formula in boxes.items() if not isinstance(formula, Number)}
        formula = StepFormulas(boxes, graph.level, graph.transposed, constant).value(node)
        return formula or Call(node.op.name if node.op else "", (_OMITTED,))

    return written(quantity.node)


def forward_equation(graph: ElementGraph, element: Element) -> Equation:
    """Return symbol = formula = numbers = value."""
    formula = definition(graph, element)
    numbers = formula and with_numbers(formula)
    return Equation(element.symbol, [formula, numbers, Number(element.value)])


def call_of(
    graph: ElementGraph,
    element: Element,
    formula: Formula | None,
    constant: Callable[[Array], Formula] = _if_short,
) -> Formula | None:
    """Return an element as part of the call that made it, unless its formula says it all."""
    quantity = element.quantity
    if quantity.node.op is None or (formula and quantity.node not in graph.calls):
        return None
    call = whole_formula(graph, quantity, constant)
    if quantity.value.size == 1:
        return call
    call = call if isinstance(call, Call) else Call("", (call,))
    return Joined((call, Symbol("", tuple(k + 1 for k in element.index))))


def forward_pass(
    graph: ElementGraph, only: Sequence[Quantity] = (), most: int = _MOST_LINES
) -> Equations:
    """Return the inputs of a graph, and how each quantity, or only some, came from those before."""
    quantities = [x for x in only or graph.quantities.values() if x.is_computed]
    small = is_small([x for x in quantities if x.node.op], most)

    def line_of(element: Element) -> Equation:
        line = forward_equation(graph, element)
        call = call_of(graph, element, line.right[0])
        return line._replace(right=[call, *line.right]) if call else line

    def lines_of(x: Quantity) -> list[Equation]:
        if x.value.size != 1 and not (small and x.node.op):
            formula = whole_formula(graph, x) if x.node.op else None
            return [Equation(x.symbol, [formula, values_of(x.value)])]
        return [line_of(x.at(flat)) for flat in range(x.value.size)]

    return Equations(abridged(quantities, most, lines_of))
