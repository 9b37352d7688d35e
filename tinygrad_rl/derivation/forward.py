"""The forward pass, written out: each number's formula, the numbers put in, and the result."""

from collections.abc import Sequence

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import definition
from tinygrad_rl.derivation.jacobians import Array
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.ops.elementwise import add
from tinygrad_rl.ops.matmul import matmul
from tinygrad_rl.typesetting.document import Equation, Equations, abridged
from tinygrad_rl.typesetting.formula import (
    Call,
    Formula,
    Number,
    Values,
    Words,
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
    rest = [Words(f"… {len(array) - len(shown):,} more")] if len(shown) < len(array) else []
    return Values((*map(values_of, shown), *rest))


def _of_whole_tensor(graph: ElementGraph, quantity: Quantity) -> Formula | None:
    """Return y_0·w_1 + b_1 or σ(z_1), or None if a quantity is neither kind of step."""
    sources, node = graph.sources(quantity), quantity.node
    steps = [step.op for step in graph.region(quantity)]
    if steps in ([matmul], [matmul, add]) and len(sources) == len(steps) + 1:
        x, w, *bias = (source.symbol for source in sources)
        return plus(times(x, w), *bias)
    if node.op and len(node.inputs) == 1 and len(steps) == 1 and sources:
        formula = definition(graph, quantity.at(0)) if quantity.value.size else None
        if isinstance(formula, Call) and sources[0].shape == quantity.shape:
            return Call(formula.name, (sources[0].symbol,))
    return None


def forward_equation(graph: ElementGraph, element: Element) -> Equation:
    """Return symbol = formula = numbers = value."""
    formula = definition(graph, element)
    numbers = formula and with_numbers(formula)
    return Equation(element.symbol, [formula, numbers, Number(element.value)])


def forward_pass(graph: ElementGraph, only: Sequence[Quantity] = ()) -> Equations:
    """Return the inputs of a graph, and how each quantity, or only some, came from those before."""
    quantities = [x for x in only or graph.quantities.values() if not isinstance(x.node, Parameter)]
    small = is_small([x for x in quantities if x.node.op])

    def lines_of(x: Quantity) -> list[Equation]:
        if x.value.size != 1 and not (small and x.node.op):
            return [Equation(x.symbol, [_of_whole_tensor(graph, x), values_of(x.value)])]
        return [forward_equation(graph, x.at(flat)) for flat in range(x.value.size)]

    return Equations(abridged(quantities, _MOST_LINES, lines_of))
