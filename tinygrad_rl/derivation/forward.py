"""The forward pass, written out: each number's formula, the numbers put in, and the result."""

from collections.abc import Sequence

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import definition
from tinygrad_rl.derivation.formula import (
    ZERO,
    Call,
    Formula,
    Number,
    Values,
    plus,
    times,
    with_numbers,
)
from tinygrad_rl.derivation.jacobians import Array
from tinygrad_rl.derivation.layout import Equations, Line, abridged
from tinygrad_rl.derivation.stops import Stop

#: A tensor of more elements than this gets one line, and so does each of a graph of many.
_MOST_ELEMENTS, _MOST_LINES = 4, 30
#: Of a matrix with more numbers than this, only the first row is written.
_MOST_NUMBERS = 16


def is_small(stops: Sequence[Stop]) -> bool:
    """Tell whether each element of some stops can have a line of its own."""
    sizes = [stop.value.size for stop in stops]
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


def _of_whole_tensor(graph: ElementGraph, stop: Stop) -> list[Formula]:
    """Return y_0·w_1 + b_1 or σ(z_1), or nothing if a stop is neither kind of step."""
    if dense := graph.dense(stop):
        product = times(dense.source.symbol, dense.weight.symbol)
        return [plus(product, dense.bias.symbol if dense.bias else ZERO)]
    sources, node = graph.sources(stop), stop.node
    if node.op and len(node.inputs) == 1 and len(graph.region(stop)) == 1 and sources:
        formula = definition(graph, stop.at(0)) if stop.value.size else None
        if isinstance(formula, Call) and sources[0].shape == stop.shape:
            return [Call(formula.name, (sources[0].symbol,))]
    return []


def forward_pass(graph: ElementGraph, only: Sequence[Stop] = ()) -> Equations:
    """Return the inputs of a graph, and how each stop, or only some, came from those before."""
    stops = [stop for stop in only or graph.stops.values() if not isinstance(stop.node, Parameter)]
    small = is_small([stop for stop in stops if stop.node.op])

    def lines_of(stop: Stop) -> list[Line]:
        if stop.value.size != 1 and not (small and stop.node.op):
            return [Line(stop.symbol, [*_of_whole_tensor(graph, stop), values_of(stop.value)])]
        lines = []
        for element in map(stop.at, range(stop.value.size)):
            formula = definition(graph, element)
            steps = [formula, with_numbers(formula)] if formula else []
            lines.append(Line(element.symbol, [*steps, Number(element.value)]))
        return lines

    return Equations(abridged(stops, _MOST_LINES, lines_of))
