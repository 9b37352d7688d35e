"""One step of a graph as formulas, for a picture in which only some nodes are boxes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.calls import calls_of
from tinygrad_rl.derivation.matrix.legend import legend
from tinygrad_rl.derivation.matrix.spelling import Speller, shown_parts
from tinygrad_rl.derivation.matrix.steps import Opened
from tinygrad_rl.derivation.matrix.terms import Term, behind
from tinygrad_rl.derivation.matrix.trace import Trace
from tinygrad_rl.operation import Value
from tinygrad_rl.typesetting.document import Phrase
from tinygrad_rl.typesetting.formula import Call, Formula, Symbol, Words
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.symbols import symbol_of

#: A formula of more symbols and signs than this is written as a call of what it reads.
_LONGEST = 120


def _traced(node: Tensor, symbols: Mapping[Tensor, Formula], opened: Opened) -> Trace:
    def sources(x: Tensor) -> list[Tensor]:
        inputs = x.inputs if x is node or x not in symbols else ()
        return [source for source in inputs if isinstance(source, Tensor)]

    tracked = [x for x in behind([node], sources)[:-1] if x in symbols and x.requires_grad]
    return Trace(node, tracked, given=_Without(symbols, node), opened=opened)


class _Without:
    """The keys of a mapping but for one. A copy for each node would take quadratic time."""

    def __init__(self, symbols: Mapping[Tensor, Formula], node: Tensor) -> None:
        self._symbols, self._node = symbols, node

    def __contains__(self, x: object) -> bool:
        return x is not self._node and x in self._symbols


@dataclass
class Glossary:
    """What the formulas of one picture use besides its boxes. Writing a formula adds to it."""

    #: Indices, masks and other arrays that have no box.
    constants: dict[Symbol, Value] = field(default_factory=dict)
    #: What signs and functions mean, by its text.
    meanings: dict[str, Phrase] = field(default_factory=dict)

    def symbol_for(self, value: Value, name: str, boxes: Mapping[Tensor, Formula]) -> Symbol:
        """Return the symbol of a constant: its name, with primes until that means nothing else."""
        symbol = symbol_of(name)
        while symbol in boxes.values() or not _same(
            self.constants.setdefault(symbol, value), value
        ):
            symbol = replace(symbol, base=symbol.base + "′")
        return symbol


def _same(a: Value, b: Value) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=True)


def _written(
    term: Term,
    trace: Trace,
    known: Mapping[Term, Formula],
    name: str,
    boxes: Mapping[Tensor, Formula],
    glossary: Glossary,
) -> Formula:
    terms = behind([term], lambda x: [] if x in known else shown_parts(x))
    symbols = dict(known)
    sizes: dict[Term, int] = {}
    for x in terms:
        sizes[x] = 1 if x in known else 1 + sum(sizes[part] for part in shown_parts(x))
    if sizes[term] > _LONGEST:
        read = [symbols[x] for x in terms if x in symbols]
        return Call(name, (*read[:4], *[Words("…")] * (len(read) > 4)))
    for x in terms:
        if x.form in ("given", "literal") and x not in symbols:
            own = next((node.name for node, t in trace.terms.items() if t is x), None)
            own = own or trace.constants.names.get(x, "c")
            symbols[x] = glossary.symbol_for(x.value, own, boxes)
    formula = symbols.get(term) or Speller(symbols).definition(term)[1]
    for phrase in legend([x for x in terms if x not in known], TEXT(formula)):
        glossary.meanings["".join(map(TEXT, phrase))] = phrase
    return formula


def _known(trace: Trace, symbols: Mapping[Tensor, Formula]) -> dict[Term, Formula]:
    given = (x for x in trace.nodes if x in symbols and x is not trace.root)
    return {trace.terms[x]: symbols[x] for x in given}


def _name(trace: Trace) -> str:
    return next((call.name for call in calls_of(trace.root)), "f")


@np.errstate(all="ignore")
def value_formula(
    node: Tensor,
    symbols: Mapping[Tensor, Formula],
    opened: Opened = (),
    glossary: Glossary | None = None,
) -> Formula:
    """Return a node in terms of the nearest nodes before it that have symbols: y_0 w_1 + b_1."""
    trace = _traced(node, symbols, opened)
    known, glossary = _known(trace, symbols), glossary or Glossary()
    return _written(trace.terms[node], trace, known, _name(trace), symbols, glossary)


@np.errstate(all="ignore")
def share_formulas(
    node: Tensor,
    symbols: Mapping[Tensor, Formula],
    g: Formula | None,
    opened: Opened = (),
    glossary: Glossary | None = None,
) -> dict[Tensor, Formula]:
    """Return what a node sends back to each of those, if it is tracked: y_0ᵀ g.

    g is the symbol of the node's own gradient, or None for the output, where that is 1.
    """
    trace = _traced(node, symbols, opened)
    known, seed = _known(trace, symbols), None
    if g is not None:
        known[seed := trace.table.leaf(np.ones(node.shape))] = g
    if node in symbols and trace.terms[node].op is not None:
        known.setdefault(trace.terms[node], symbols[node])
    trace.backward(seed)
    name, glossary = f"{_name(trace)}_vjp", glossary or Glossary()
    return {
        x: _written(trace.gradients[x].args[0], trace, known, name, symbols, glossary)
        for x in trace.nodes
        if x in trace.variables
    }
