"""Which terms get a line of their own, and what each is called."""

import dataclasses
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.derivation.deltas import Deltas
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.levels import ToOpen, level_of
from tinygrad_rl.derivation.notation import Notation, notation_of
from tinygrad_rl.derivation.quantities import Quantity, free_letters
from tinygrad_rl.derivation.symbolic.index_form import adds_elements, is_contraction
from tinygrad_rl.derivation.symbolic.spelling import shown_parts
from tinygrad_rl.derivation.symbolic.symbolic_pass import SymbolicPass, is_activation
from tinygrad_rl.derivation.symbolic.terms import Term, behind
from tinygrad_rl.state.isolation import Isolation
from tinygrad_rl.typesetting.formula import Formula, Partial, Symbol
from tinygrad_rl.typesetting.symbols import symbol_of

MOST_NODES = 20_000
#: In symbols and signs: what is used twice gets a name from this size, and anything past that one.
_REPEATED, _LONGEST = 5, 24
#: What to fall back on where a letter is taken.
_LETTERS = {"z": "zas", "h": "hya", "w": "wθ", "x": "xc", "t": "tdy", "a": "aik", "p": "pπP"}
_LETTERS |= {"v": "vur", "g": "gd", "s": "sd", "m": "mM", "c": "cC"}
_EXACT = ("number", "reshape", "broadcast_to", "transpose", "index", "patches")
_BY_FORM = {"softmax": "p", "sqrt": "s", "literal": "c"}


def forward_trace(
    graph: ElementGraph, variables: Sequence[Tensor], opened: ToOpen, as_written: bool
) -> SymbolicPass:
    """Trace a forward pass: as the notation writes it, or as the arrays are stored."""
    deltas = Deltas(graph)
    named = [x for x in graph.quantities.values() if has_own_symbol(x) or x.node.stopped]
    return SymbolicPass(
        graph.root,
        variables,
        level_of(graph.nodes, variables, opened),
        named=[x.node for x in named],
        transposed=graph.transposed if as_written else (),
        negated={x.node for x in named if as_written and deltas.sign_of(x) < 0},
    )


@np.errstate(all="ignore")
def matrix_letters(root: Tensor, notation: str | Notation) -> dict[Tensor, Symbol]:
    """Return what the matrix form calls the tensors that have no name, if it takes this graph."""
    if root.size != 1 or len(nodes_of(root)) > MOST_NODES:
        return {}
    graph = ElementGraph(root, notation=notation, name=notation_of(notation).loss, only_kept=True)
    with Isolation({node.op for node in graph.nodes}):
        names = Names(graph, forward_trace(graph, [], (), as_written=True))
    lettered = (names.node_of.get(term) for term in names.symbols if term.form in ("line", "given"))
    return {x: names.symbol(x) for x in lettered if x is not None and not x.name}


class Names:
    """The symbols of a trace, and its lines in the order of reading."""

    def __init__(self, graph: ElementGraph, trace: SymbolicPass) -> None:
        self.graph, self.trace = graph, trace
        #: The node whose value a term is, and the node whose gradient it is.
        self.node_of = {term: node for node, term in reversed(trace.terms.items())}
        self.gradient_of = {term: node for node, term in trace.gradients.items()}
        root = trace.terms[trace.root]
        variables = sorted(trace.variables, key=lambda node: node.order)
        results = [trace.gradients[node] for node in variables]
        forward = set(behind([root, *(trace.terms[x] for x in variables)], shown_parts))
        terms = sorted({*forward, *behind(results, shown_parts)}, key=lambda term: term.order)
        named = _worth_a_name(terms)

        self.given = [x for x in named if x.op is None]
        self.forward = [x for x in named if x.op is not None and x in forward]
        self.backward = [x for x in named if x.op is not None and x not in forward]
        # A weight's gradient is read right after the last term that it needs.
        ends = {trace.gradients[x]: trace.found_at[x] + 0.5 for x in variables if not x.op}
        self.backward.sort(key=lambda x: ends.get(x, x.order))

        self.symbols: dict[Term, Formula] = {}
        self._taken: set[str] = set()
        self._invented_sums: set[Term] = set()
        self._name_values([x for x in named if x not in self.gradient_of], forward)
        self.output = self.symbol(trace.root)
        self._name_gradients([x for x in named if x in self.gradient_of])

    def symbol(self, node: Tensor) -> Symbol:
        """Return the symbol of a node that has one."""
        return self.symbols[self.trace.terms[node]]  # type: ignore[return-value]

    def partial(self, node: Tensor) -> Partial:
        """Return ∂output/∂node."""
        return Partial(self.output, self.symbol(node))

    def free(self, letters: Sequence[str]) -> Iterator[str]:
        """Yield those of some letters that no symbol has, and then the first with primes."""
        return free_letters(letters, self._taken)

    def _name_values(self, terms: list[Term], forward: set[Term]) -> None:
        nameless: dict[tuple[bool, str, Any], list[Term]] = defaultdict(list)
        shapes = Counter(term.shape for term in terms if term.form == "given")
        for term in terms:
            node = self.node_of.get(term) if term.form in ("line", "given") else None
            quantity = self.graph.quantities.get(node) if node is not None else None
            if quantity and has_own_symbol(quantity):
                self.symbols[term] = _with_block_above(quantity.symbol)
            else:  # the inputs of many time steps are one family, apart from any other data
                family = term.form == "given" and shapes[term.shape] > 2 and term.shape
                nameless[node is None, self._letter(term, node, term in forward), family].append(
                    term
                )
        self._taken = {x.base for x in self.symbols.values() if isinstance(x, Symbol)}
        self._taken |= {
            k for x in forward if x.form == "contraction" for k in x.params["subscripts"]
        }
        # Nodes choose first, so that a picture can letter them alike without the backward pass.
        for (_, letter, _), group in sorted(
            nameless.items(), key=lambda item: (item[0][0], item[0][1] in _LETTERS, not item[0][2])
        ):
            symbol = symbol_of(letter)
            symbol = dataclasses.replace(
                symbol, base=next(self.free(_LETTERS.get(letter, [symbol.base])))
            )
            self._taken.add(symbol.base)
            self._invented_sums.update(group if letter == "z" else ())
            for k, term in enumerate(group[::-1] if letter == "g" else group, 1):
                below = (*symbol.subscript, *[k] * (len(group) > 1))
                self.symbols[term] = dataclasses.replace(symbol, subscript=below)
            if letter == "z":
                self._name_after_gates(set(group), symbol.base)

    def _name_after_gates(self, sums: set[Term], letter: str) -> None:
        """Where sums lead to gates with several names, that of f_t is z^f_t, and not z_{4t−2}."""
        terms = self.trace.terms
        gates: dict[Term, Symbol] = {}
        for node in filter(is_activation, self.trace.nodes):
            gate = self.symbols.get(terms[node])
            if node.name and isinstance(gate, Symbol) and not (gate.superscript or gate.scope):
                gates |= {terms[x]: gate for x in sources_of(node) if terms[x] in sums}
        if len(gates) == len(sums) and len({gate.base for gate in gates.values()}) > 1:
            for term, gate in gates.items():
                self.symbols[term] = dataclasses.replace(gate, base=letter, superscript=gate.base)

    def _letter(self, term: Term, node: Tensor | None, is_forward: bool) -> str:
        if term in self.trace.constants.names:
            return self.trace.constants.names[term]
        if node is None:
            return _BY_FORM.get(term.form, "v" if is_forward else "g")
        if node.op is not None or node.name:
            return node.name or self.trace.lined.get(node, "v")
        return "w" if isinstance(node, Parameter) else "x"

    def _name_gradients(self, terms: list[Term]) -> None:
        deltas, quantities = Deltas(self.graph), self.graph.quantities
        layered = any(quantity.role == "z" for quantity in quantities.values())
        for term in terms:
            node = self.gradient_of[term]
            self.symbols[term] = self.partial(node)
            if not deltas.letter or node in self.trace.variables:
                continue
            if node in quantities and quantities[node].role == "z":
                self.symbols[term] = _with_block_above(deltas.of(quantities[node], None))  # type: ignore[arg-type]
            elif not layered and self.trace.terms[node] in self._invented_sums and deltas.sign > 0:
                self.symbols[term] = dataclasses.replace(self.symbol(node), base=deltas.letter)
            elif deltas.sign > 0 and _is_one_letter(symbol := self.symbol(node)):
                self.symbols[term] = Symbol(deltas.letter, (symbol.base,))


def _is_one_letter(symbol: Symbol) -> bool:
    return symbol == Symbol(symbol.base[:1]) and symbol.base.isalpha()


def has_own_symbol(quantity: Quantity) -> bool:
    """Tell whether a tensor has a name, or a part that gives it one, as a target has."""
    return not (quantity.invented and quantity.symbol.subscript)


def _with_block_above(symbol: Symbol) -> Symbol:
    """Write the number of a block in a Sequential above a name, where 3.w_1 would mislead."""
    if not (symbol.scope or "").isdigit() or symbol.superscript:
        return symbol
    above = f"({symbol.scope})"
    return dataclasses.replace(symbol, scope=None, superscript=above, subscript_first=True)


def _worth_a_name(terms: list[Term]) -> list[Term]:
    """Return the terms that have lines or are given, and those that repeat or make a line long."""
    uses = Counter(part for term in terms for part in shown_parts(term))
    named = {x for x in terms if x.form in ("line", "given", "literal")}
    lines_of = {x.args[0] for x in terms if x.form == "line" and uses[x.args[0]] == 1}
    sizes: dict[Term, int] = {}

    widest: dict[Term, int] = {}

    def size(term: Term) -> int:
        """A long list is folded, so only its largest members count."""
        parts = shown_parts(term)
        own = sorted((1 if x in named else sizes[x] for x in parts), reverse=True)
        if term.form != "addition":
            return 1 + sum(own[:3])
        widest[term] = max(1 if x in named else widest.get(x, sizes[x]) for x in parts)
        return 1 + min(sum(own), 2 * widest[term])

    for term in terms:
        parts = [x for x in shown_parts(term) if x not in named]
        if term.form not in ("line", "unpatch") and not (adds_elements(term) and term in lines_of):
            named.update(filter(is_contraction, parts))
        if term.form == "np.equal":  # worked out anew, a side could round another way
            named.update(x for x in parts if x.form not in _EXACT)
        for part in heapq.nlargest(8, parts, key=sizes.__getitem__):
            goes_on = term.form == "line" or term.form == part.form == "addition"
            if not goes_on and sizes[part] >= _REPEATED and size(term) > _LONGEST:
                named.add(part)
        sizes[term] = size(term)
        repeats = uses[term] > 1 and (sizes[term] >= _REPEATED or term.form == "softmax")
        if repeats and term.form != "patches":
            named.add(term)
    return [term for term in terms if term in named]
