"""The forward pass, written out: each number's formula, the numbers put in, and the result."""

from collections.abc import Sequence

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import definition
from tinygrad_rl.derivation.jacobians import Array
from tinygrad_rl.derivation.quantities import Quantity
from tinygrad_rl.typesetting.document import Equation, Equations, abridged
from tinygrad_rl.typesetting.formula import (
    ZERO,
    Call,
    Formula,
    Number,
    Values,
    plus,
    times,
    with_numbers,
)

#: A tensor of more elements than this gets one line, and so does each of a graph of many.
_MOST_ELEMENTS, _MOST_LINES = 4, 30
#: Of a matrix with more numbers than this, only the first row is written.
_MOST_NUMBERS = 16


def is_small(quantities: Sequence[Quantity]) -> bool:
    """Tell whether each element of some quantities can have a line of its own."""
    sizes = [quantity.value.size for quantity in quantities]
    return max(sizes, default=0) <= _MOST_ELEMENTS and sum(sizes) <= _MOST_LINES


def values_of(array: Array) -> Formula:
    """Return the first numbers of an array as a list, row by row, or its only number."""
    array = np.squeeze(array)
    if array.ndim == 0:
        return Number(float(array))
    if array.ndim > 1 and array.size > _MOST_NUMBERS:
        shown = array[:1]
    else:
        shown = array if len(array) <= 6 else array[:4]
    return Values(tuple(map(values_of, shown)), len(array) - len(shown))


def _of_whole_tensor(graph: ElementGraph, quantity: Quantity) -> list[Formula]:
    """Return y_0·w_1 + b_1 or σ(z_1), or nothing if a quantity is neither kind of step."""
    if dense := graph.dense(quantity):
        product = times(dense.source.symbol, dense.weight.symbol)
        return [plus(product, dense.bias.symbol if dense.bias else ZERO)]
    sources, node = graph.sources(quantity), quantity.node
    if node.op and len(node.inputs) == 1 and len(graph.region(quantity)) == 1 and sources:
        formula = definition(graph, quantity.at(0)) if quantity.value.size else None
        if isinstance(formula, Call) and sources[0].shape == quantity.shape:
            return [Call(formula.name, (sources[0].symbol,))]
    return []


def forward_pass(graph: ElementGraph, only: Sequence[Quantity] = ()) -> Equations:
    """Return the inputs of a graph, and how each quantity, or only some, came from those before."""
    quantities = [
        quantity
        for quantity in only or graph.quantities.values()
        if not isinstance(quantity.node, Parameter)
    ]
    small = is_small([quantity for quantity in quantities if quantity.node.op])

    def lines_of(quantity: Quantity) -> list[Equation]:
        if quantity.value.size != 1 and not (small and quantity.node.op):
            return [
                Equation(
                    quantity.symbol, [*_of_whole_tensor(graph, quantity), values_of(quantity.value)]
                )
            ]
        lines = []
        for element in map(quantity.at, range(quantity.value.size)):
            formula = definition(graph, element)
            steps = [formula, with_numbers(formula)] if formula else []
            lines.append(Equation(element.symbol, [*steps, Number(element.value)]))
        return lines

    return Equations(abridged(quantities, _MOST_LINES, lines_of))
