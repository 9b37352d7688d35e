"""The δ-recursion of a derivation as lines, with notes where they would not explain themselves."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad_rl.derivation.factors import definition
from tinygrad_rl.derivation.paths import Path
from tinygrad_rl.derivation.quantities import Quantity
from tinygrad_rl.derivation.recursion import PICKED, Recursion
from tinygrad_rl.typesetting.document import (
    Block,
    Equation,
    Equations,
    Prose,
    abridged,
)
from tinygrad_rl.typesetting.formula import (
    Formula,
    Partial,
    Symbol,
    split,
    symbols_in,
)
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.text import height_of

_LONGEST_WORKED = 74  # characters of a δ's formula and its numbers, past which the numbers go


class RecursionText:
    """Writes each line once. The largest of the ``paths`` gives examples."""

    def __init__(self, recursion: Recursion, paths: Sequence[Path]) -> None:
        self._recursion, self._paths = recursion, paths
        self._lines: dict[Quantity, Equation] = {}

    def blocks(self, room: int) -> list[Block]:
        """Return the recursion, with its middle left out until it fits so many lines."""
        recursion = self._recursion
        quantities = recursion.quantities()
        if not quantities:
            return []
        heading = ["From the output backward", *recursion.deltas.meaning(quantities), ":"]
        for most in range(max(room - 2, 3), 2, -1):
            lines = abridged(quantities, most, self._line)
            blocks = [Prose(heading, heading=True), Equations(lines), *_notes_on(lines, recursion)]
            if height_of(blocks) <= room:
                break
        return blocks

    def _line(self, quantity: Quantity) -> list[Equation]:
        if quantity not in self._lines:
            self._lines[quantity] = self._gradient_of(quantity)
        return [self._lines[quantity]]

    def _gradient_of(self, quantity: Quantity) -> Equation:
        """Return a line of the recursion, with a note where it would not explain itself."""
        recursion = self._recursion
        line = recursion.equation(quantity)
        formula, *worked = line.right
        if worked:
            element = quantity.at(recursion.sums.elements_of(quantity)[0])
            if sum(len(TEXT(step)) for step in line.right[:2] if step) > _LONGEST_WORKED:
                line = line._replace(right=[formula, worked[-1]])
            if quantity.invented and (meaning := definition(recursion.graph, element)):
                line = line._replace(note=["where ", element.symbol, " = ", meaning])
        elif recursion.sums.complete and _is_bare(
            formula, quantity.labelled(recursion.labels(quantity))
        ):
            # No one formula holds for all elements, so show that of the largest path.
            for element in (e for e in self._paths[0].elements if e.quantity is quantity):
                one, deltas = [k + 1 for k in element.index], recursion.deltas
                example = recursion.expression(quantity, one, deltas.sign_of(quantity)).formula
                if example and not _is_bare(example, element.symbol):
                    left = deltas.of(quantity, one)
                    if line.left == formula:  # with no δ, the general line would say nothing
                        return Equation(left, [example], ["and so on for the others"])
                    line = line._replace(note=["such as ", left, " = ", example])
        return line


def _is_bare(formula: Formula | None, symbol: Symbol) -> bool:
    """Tell whether a formula is just a ∂ by a symbol, which explains nothing."""
    factors = split(formula)[1] if formula else ()
    return len(factors) == 1 and isinstance(factors[0], Partial) and factors[0].bottom == symbol


def _notes_on(lines: Sequence[Equation], recursion: Recursion) -> list[Block]:
    """Say what the letters of a recursion mean, where that is not plain."""
    notes: list[str | Formula] = []
    if any(PICKED in (*s.subscript, *s.arguments) for s in symbols_in([x.left for x in lines])):
        notes += [Symbol(PICKED), " is the output that example ", Symbol("n"), " uses. "]
    for letter in recursion.constants.values():
        notes += [Symbol(letter), " is a constant with no name. "]
    return [Prose(["  ", *notes])] if notes else []
