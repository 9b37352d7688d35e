"""What δ means in one graph. Wiering's is −∂E/∂net, so that a step adds α·δ·x."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.quantities import Quantity
from tinygrad_rl.typesetting.document import Phrase
from tinygrad_rl.typesetting.formula import (
    Formula,
    Label,
    Partial,
    Symbol,
    negated,
)
from tinygrad_rl.typesetting.symbols import symbol_of


class Deltas:
    """The letter and the sign of δ, and the symbol of each quantity's gradient."""

    def __init__(self, graph: ElementGraph) -> None:
        self.graph, letter = graph, graph.notation.delta
        self.sign = -1.0 if letter and graph.notation.negative_delta else 1.0
        taken = {quantity.symbol.base for quantity in graph.quantities.values()}
        #: None in a notation that has no δ.
        self.letter = letter and next((x for x in (letter, *"εη") if x not in taken), "δ′")
        self._sum = symbol_of(graph.notation.weighted_sum.replace("{l}", "l"))

    def of(self, quantity: Quantity, labels: Sequence[Label] | None) -> Formula:
        """Return δ_lj for a layer's sum, and ∂output/∂x for any other quantity."""
        symbol = quantity.symbol if labels is None else quantity.labelled(labels)
        if quantity.role != "z" or not self.letter:
            return Partial(self.graph.output.symbol, symbol)
        if symbol.base.rstrip("′") == self._sum.base:
            primes = symbol.base.removeprefix(self._sum.base)
            return dataclasses.replace(symbol, base=self.letter + primes)
        # A sum with a letter of its own, as Wiering's linear output unit: δ_O
        positions = symbol.subscript + symbol.arguments
        return dataclasses.replace(
            symbol, base=self.letter, subscript=(symbol.base,), arguments=positions
        )

    def is_inlined(self, quantity: Quantity) -> bool:
        """An activation has no equation of its own: it goes into the δ of its sum."""
        sources = self.graph.sources(quantity) if quantity.role == "y" else []
        return [source.role for source in sources] == ["z"]

    def sign_of(self, quantity: Quantity) -> float:
        return self.sign if quantity.role == "z" else 1.0

    def meaning(self, quantities: Sequence[Quantity]) -> Phrase:
        """Return ", with δ = …" if some quantities have a δ. It goes wherever one is printed."""
        if not self.letter or all(quantity.role != "z" for quantity in quantities):
            return []
        total = dataclasses.replace(self._sum, subscript=(*self._sum.subscript, "j"))
        total = Symbol(total.base) if self.graph.notation.names_by_depth else total
        slope = Partial(self.graph.output.symbol, total)
        delta = dataclasses.replace(total, base=self.letter)
        return [", with ", delta, " = ", negated(slope) if self.sign < 0 else slope]
