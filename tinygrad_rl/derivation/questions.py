"""The parts of an exercise: what is given, and lines that end in a blank.

They are written from the graph's structure and its leaves alone, so they cannot hold an answer.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import definition
from tinygrad_rl.derivation.forward import call_of, is_small, values_of, whole_formula
from tinygrad_rl.derivation.jacobians import Array
from tinygrad_rl.derivation.quantities import Quantity, free_letters
from tinygrad_rl.typesetting.document import Block, Equation, Equations, Prose, abridged
from tinygrad_rl.typesetting.formula import (
    BLANK,
    Formula,
    Joined,
    Number,
    Product,
    Sum,
    Symbol,
    Values,
    Words,
)
from tinygrad_rl.typesetting.symbols import symbol_of

#: A given tensor is written in full up to this many numbers, and each by name up to so many.
_MOST_GIVEN, _MOST_NAMED = 100, 36
_MOST_LINES = 80


def is_given(node: Tensor) -> bool:
    """Tell whether a value went into the graph. A TD target is worked out from its parts."""
    return node.op is None and not hasattr(node, "backup")


def in_full(array: Array) -> Formula:
    """Return all numbers of an array, unless nobody would work with so many by hand."""
    if np.size(array) > _MOST_GIVEN:
        return values_of(array)
    return Values(tuple(map(in_full, array))) if np.ndim(array) else Number(float(array))


def blank_if_number(side: Formula | None) -> Formula | None:
    """Return a blank for a result, and a formula as it is."""
    return BLANK if isinstance(side, (Number, Values)) else side


def given(graph: ElementGraph) -> list[Block]:
    """Return the inputs and weights, a line for each tensor."""
    leaves = [x for x in graph.quantities.values() if is_given(x.node)]
    blocks: list[Block] = [Prose(["Given:"], heading=True)]
    for x in leaves[:_MOST_LINES]:
        if 0 < x.value.size <= _MOST_NAMED:
            elements = map(x.at, range(x.value.size))
            stated = [Joined((e.symbol, Words(" = "), Number(e.value))) for e in elements]
            blocks.append(
                Prose([part for one in stated for part in (one, ",   ")][:-1], listed=True)
            )
        else:
            values = in_full(x.value.T if x.transposed else x.value)
            blocks.append(Equations([Equation(x.symbol, [values])]))
    more = len(leaves) - _MOST_LINES
    return blocks + [Prose([f"and {more:,} more tensors."], listed=True)] * (more > 0)


def forward_questions(graph: ElementGraph, only: Iterable[Quantity] = ()) -> list[Block]:
    """Return the formula of each computed quantity, or only of some, with a blank for its value."""
    quantities = [x for x in only or graph.quantities.values() if not is_given(x.node)]
    small = is_small(quantities)
    letter = next(free_letters("cC", {x.symbol.base for x in graph.quantities.values()}))
    arrays: dict[Symbol, Array] = {}

    def constant(array: Array) -> Formula:
        """Data with no name gets a letter, as the reader needs all its numbers."""
        if np.size(array) == 1:
            return values_of(array)
        known = (symbol for symbol, x in arrays.items() if np.array_equal(x, array))
        arrays[symbol := next(known, Symbol(letter, (len(arrays) + 1,)))] = array
        return symbol

    def lines_of(x: Quantity) -> list[Equation]:
        if x.node.op is None:
            return target_question(graph, x)
        if x.value.size != 1 and not small:
            return [Equation(x.symbol, [whole_formula(graph, x, constant), BLANK])]
        # The formula of one element of np.where names just the branch that was taken.
        chooses = any(node.op and node.op.name == "where" for node in graph.region(x))
        lines = []
        for element in map(x.at, range(x.value.size)):
            formula = None if chooses else definition(graph, element)
            sides = [call_of(graph, element, formula, constant), formula, BLANK]
            lines.append(Equation(element.symbol, sides))
        return lines

    lines = abridged(quantities, _MOST_LINES, lines_of)
    data = [Equation(symbol, [in_full(array)]) for symbol, array in arrays.items()]
    return [Equations([*data, *lines])] if lines else []


def problem(graph: ElementGraph) -> list[Block]:
    """Return what is given, and the forward pass to fill in."""
    blocks = [*given(graph), Prose(["Forward pass:"], heading=True), *forward_questions(graph)]
    stops = [
        x.symbol for x in graph.quantities.values() if x.node.stopped and x.node not in graph.behind
    ]
    return [*blocks, *(Prose(["The gradient stops at ", x, "."]) for x in stops[:_MOST_LINES])]


def asked(lefts: Sequence[Formula], blanks: int = 2) -> Equations:
    """Return lines with nothing but blanks on the right: by default, for a formula and a number."""
    return Equations(abridged(lefts, _MOST_LINES, lambda x: [Equation(x, [BLANK] * blanks)]))


def target_question(graph: ElementGraph, target: Quantity) -> list[Equation]:
    """Return a TD target whose steps were not recorded, and the parts that it is made of."""
    backup, notation = target.node.backup, graph.notation
    names = symbol_of(notation.reward), symbol_of(notation.discount), Symbol(backup.name)
    parts = dict(zip(names, backup, strict=False))
    formula: Formula = Sum((names[0], Product(1.0, names[1:])))
    if np.any(backup.terminated):
        parts[ended := Symbol("terminated")] = backup.terminated
        goes_on = Sum((Number(1), Product(-1.0, (ended,))))
        formula = Sum((names[0], Product(1.0, (goes_on, *names[1:]))))
    lines = [Equation(name, [in_full(np.asarray(values))]) for name, values in parts.items()]
    return [*lines, Equation(target.symbol, [formula, BLANK])]
