"""One step of a graph as formulas, for a picture in which only some nodes are boxes."""

from collections.abc import Mapping

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.calls import calls_of
from tinygrad_rl.derivation.matrix.spelling import Speller, shown_parts
from tinygrad_rl.derivation.matrix.steps import Opened
from tinygrad_rl.derivation.matrix.terms import Term, behind
from tinygrad_rl.derivation.matrix.trace import Trace
from tinygrad_rl.typesetting.formula import Call, Formula, Words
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


def _written(term: Term, trace: Trace, known: Mapping[Term, Formula], name: str) -> Formula:
    terms = behind([term], shown_parts)
    symbols = dict(known)
    sizes: dict[Term, int] = {}
    for x in terms:
        sizes[x] = 1 + sum(sizes[part] for part in shown_parts(x))
        if x.form in ("given", "literal") and x not in symbols:
            own = next((node.name for node, t in trace.terms.items() if t is x), None)
            symbols[x] = symbol_of(own or trace.constants.names.get(x, "c"))
    if sizes[term] > _LONGEST:
        read = [symbols[x] for x in terms if x in symbols]
        return Call(name, (*read[:4], *[Words("…")] * (len(read) > 4)))
    return symbols.get(term) or Speller(symbols).definition(term)[1]


def _known(trace: Trace, symbols: Mapping[Tensor, Formula]) -> dict[Term, Formula]:
    given = (x for x in trace.nodes if x in symbols and x is not trace.root)
    return {trace.terms[x]: symbols[x] for x in given}


def _name(trace: Trace) -> str:
    return next((call.name for call in calls_of(trace.root)), "f")


@np.errstate(all="ignore")
def value_formula(node: Tensor, symbols: Mapping[Tensor, Formula], opened: Opened = ()) -> Formula:
    """Return a node in terms of the nearest nodes before it that have symbols: y_0 w_1 + b_1."""
    trace = _traced(node, symbols, opened)
    return _written(trace.terms[node], trace, _known(trace, symbols), _name(trace))


@np.errstate(all="ignore")
def share_formulas(
    node: Tensor, symbols: Mapping[Tensor, Formula], g: Formula | None, opened: Opened = ()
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
    return {
        x: _written(trace.gradients[x].args[0], trace, known, f"{_name(trace)}_vjp")
        for x in trace.nodes
        if x in trace.variables
    }
