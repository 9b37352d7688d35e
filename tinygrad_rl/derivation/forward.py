"""The forward pass, written out: each number's formula, the numbers put in, and the result."""

from collections.abc import Sequence

from tinygrad_rl.core import Parameter
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import definition
from tinygrad_rl.derivation.formula import Formula, Number, Values, with_numbers
from tinygrad_rl.derivation.jacobians import Array
from tinygrad_rl.derivation.layout import Equations, Line, abridged
from tinygrad_rl.derivation.stops import Stop

#: A tensor of more elements than this gets one line, and so does each of a graph of many.
_MOST_ELEMENTS, _MOST_LINES = 4, 30


def is_small(stops: Sequence[Stop]) -> bool:
    """Tell whether each element of some stops can have a line of its own."""
    sizes = [stop.value.size for stop in stops]
    return max(sizes, default=0) <= _MOST_ELEMENTS and sum(sizes) <= _MOST_LINES


def values_of(array: Array) -> Formula:
    """Return the first numbers of an array as a list, or its only number."""
    flat = array.ravel()
    if flat.size == 1:
        return Number(float(flat[0]))
    shown = flat if flat.size <= 6 else flat[:4]
    return Values(tuple(Number(float(x)) for x in shown), flat.size - shown.size)


def forward_pass(graph: ElementGraph, only: Sequence[Stop] = ()) -> Equations:
    """Return the inputs of a graph, and how each stop, or only some, came from those before."""
    stops = [stop for stop in only or graph.stops.values() if not isinstance(stop.node, Parameter)]
    small = is_small([stop for stop in stops if stop.node.op])

    def lines_of(stop: Stop) -> list[Line]:
        if stop.value.size != 1 and not (small and stop.node.op):
            return [Line(stop.symbol, [values_of(stop.value)])]
        lines = []
        for element in map(stop.at, range(stop.value.size)):
            formula = definition(graph, element)
            steps = [formula, with_numbers(formula)] if formula else []
            lines.append(Line(element.symbol, [*steps, Number(element.value)]))
        return lines

    return Equations(abridged(stops, _MOST_LINES, lines_of))
