"""One step of a graph as formulas, where only some nodes have symbols: a picture's boxes."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.derivation.levels import Level
from tinygrad_rl.derivation.symbolic.index_form import adds_elements
from tinygrad_rl.derivation.symbolic.legend import legend
from tinygrad_rl.derivation.symbolic.spelling import Speller, shown_parts
from tinygrad_rl.derivation.symbolic.symbolic_pass import SymbolicPass
from tinygrad_rl.derivation.symbolic.terms import Term, behind
from tinygrad_rl.operation import Value
from tinygrad_rl.typesetting.document import Phrase
from tinygrad_rl.typesetting.formula import Call, Formula, Joined, Symbol, Words
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.symbols import symbol_of

#: A formula of more symbols and signs than this is not written.
_LONGEST = 120


class StepFormulas:
    """Writes each box of one picture in terms of the nearest boxes before it.

    ``boxes`` has their symbols. A ``transposed`` weight is written the other way round.
    ``constant`` writes an index or another array that is no box, in place of a letter.
    """

    def __init__(
        self,
        boxes: Mapping[Tensor, Formula],
        level: Level,
        transposed: Collection[Tensor] = (),
        constant: Callable[[Value], Formula] | None = None,
    ):
        self.boxes, self._level, self._transposed = boxes, level, transposed
        self._constant = constant
        #: The indices, masks and other arrays with no box that the formulas so far have used.
        self.constants: dict[Symbol, Value] = {}
        #: What their signs and functions mean, by its text.
        self.meanings: dict[str, Phrase] = {}

    @np.errstate(all="ignore")
    def value(self, node: Tensor) -> Formula | None:
        """Return what a box computes: y_0 w_1 + b_1."""
        trace, known = self._traced(node, {})
        return self._written(trace.terms[node], trace, known)

    @np.errstate(all="ignore")
    def shares(
        self,
        node: Tensor,
        g: Formula | None,
        more: Mapping[Tensor, Formula] | None = None,
    ) -> dict[Tensor, Formula | None]:
        """Return what a box sends back to each tracked box that it reads: y_0ᵀ g.

        g is the symbol of its own gradient, or None for the output, where that is 1. ``more`` has
        the symbols of stand-ins for boxes.
        """
        (trace, known), seed = self._traced(node, more or {}), None
        if g is not None:
            known[seed := trace.table.leaf(np.ones(node.shape))] = g
        if node in self.boxes and trace.terms[node].op is not None:
            known.setdefault(trace.terms[node], self.boxes[node])
        trace.backward(seed)
        sources = (x for x in trace.nodes if x in trace.variables)
        return {x: self._written(trace.gradients[x].args[0], trace, known) for x in sources}

    def _traced(
        self, node: Tensor, more: Mapping[Tensor, Formula]
    ) -> tuple[SymbolicPass, dict[Term, Formula]]:
        """Return the trace from a node back to the boxes, and the symbols of those."""
        given = {x: symbol for x, symbol in {**self.boxes, **more}.items() if x is not node}
        nodes = behind([node], lambda x: [] if x in given else sources_of(x))
        tracked = [x for x in nodes if x in given and x.requires_grad]
        trace = SymbolicPass(node, tracked, self._level, given=given, transposed=self._transposed)
        return trace, {trace.terms[x]: given[x] for x in trace.nodes if x in given}

    def _written(
        self, term: Term, trace: SymbolicPass, known: Mapping[Term, Formula]
    ) -> Formula | None:
        terms = behind([term], lambda x: [] if x in known else shown_parts(x))
        sizes: dict[Term, int] = {}
        for x in terms:
            sizes[x] = 1 if x in known else 1 + sum(sizes[part] for part in shown_parts(x))
        if sizes[term] > _LONGEST:
            return None
        symbols = dict(known)
        for x in terms:
            if x.form in ("given", "literal") and x not in known:
                name = next((node.name for node, t in trace.terms.items() if t is x), None)
                name = name or trace.constants.names.get(x, "c")
                symbols[x] = (
                    self._constant(x.value) if self._constant else self._letter(x.value, name)
                )
        top = set(term.args if adds_elements(term) else [term])
        top |= {x.args[0] for x in top if x.form == "unpatch"}
        for x in terms:
            if x.form == "contraction" and x not in known and x not in top:  # a Σ must come first
                parts = map(Speller(symbols), x.args)
                symbols[x] = Call("einsum", (Words(f'"{x.params["subscripts"]}"'), *parts))
        letters, formula = (
            ((), symbols[term]) if term in symbols else Speller(symbols).definition(term)
        )
        if letters:  # it gives one element, so say which
            formula = Joined((Words(f"at [{', '.join(map(TEXT, letters))}]: "), formula))
        for phrase in legend([x for x in terms if x not in known], TEXT(formula)):
            self.meanings["".join(map(TEXT, phrase))] = phrase
        return formula

    def _letter(self, value: Value, name: str) -> Symbol:
        """Return the symbol of an array: its name, numbered until that means nothing else.

        A prime would mislead, as a′ is the next action.
        """
        symbol, numbers = symbol_of(name), itertools.count(2)
        while True:
            box = next((node for node, own in self.boxes.items() if own == symbol), None)
            meant: Value = self.constants.setdefault(symbol, value) if box is None else box.data
            # A layer's box holds the array that it was given, but in the layer's precision.
            if np.shape(meant) == np.shape(value) and np.allclose(meant, value, 1e-6, 0, True):
                return symbol
            symbol = replace(symbol, subscript=(*symbol_of(name).subscript, next(numbers)))
