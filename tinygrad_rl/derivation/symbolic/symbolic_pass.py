"""Runs backprop on a copy of a graph whose values are terms, which leaves its formulas."""

from collections import Counter
from collections.abc import Collection, Container
from functools import partial
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor, backpropagate
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.core.notes.calls import calls_of
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.derivation.levels import Level
from tinygrad_rl.derivation.quantities import values_seen
from tinygrad_rl.derivation.symbolic.algebra import compact, scale, spread
from tinygrad_rl.derivation.symbolic.constants import Constants
from tinygrad_rl.derivation.symbolic.poles import masks_a_pole
from tinygrad_rl.derivation.symbolic.restated import restate, standardized
from tinygrad_rl.derivation.symbolic.simplify import ROWS, simplify
from tinygrad_rl.derivation.symbolic.symbolic_rules import is_primed, on_terms
from tinygrad_rl.derivation.symbolic.terms import Term, TermTable, behind, is_number, values_of
from tinygrad_rl.operation import Primitive, Value
from tinygrad_rl.ops.elementwise import identity
from tinygrad_rl.ops.indexing import gather
from tinygrad_rl.state.greedy import at_argmax


class SymbolicPass:
    """The forward and the backward pass between a root and some variables, as terms.

    The ``named`` nodes get lines of their own, and so do those that a reader needs a name for. The
    nodes that are ``given`` are not looked behind, and then no other gets a line. A ``transposed``
    weight is written the other way round, and a ``negated`` node's line is minus its gradient.
    """

    def __init__(
        self,
        root: Tensor,
        variables: Collection[Tensor],
        level: Level,
        *,
        named: Collection[Tensor] = (),
        given: Container[Tensor] | None = None,
        transposed: Collection[Tensor] = (),
        negated: Collection[Tensor] = (),
    ) -> None:
        self.root, self.variables, self.table = root, set(variables), TermTable(simplify)
        self.table.columns = bool(transposed)
        self._given, self._transposed, self._negated = given or (), transposed, negated
        #: A restated step's new result, and the tensor behind each stand-in of that statement.
        self._same_as: dict[Tensor, Tensor] = {}
        self._values: dict[Tensor, Value] = {}
        self._order: dict[Tensor, tuple[int, int]] = {}
        self._named, self._level = {*named, *variables}, level
        self.nodes = sorted(behind([root, *variables], self._restated_sources), key=self._place)
        self._copies: dict[Tensor, Tensor] = {}
        self.constants = Constants(self.table, self.nodes, self._copies if given is None else None)
        #: The nodes that have lines, each with the letters to choose from if it has no name.
        self.lined: dict[Tensor, str] = {}
        #: The name of each step, by its result.
        self.steps: dict[Tensor, str] = {}
        if given is None:
            self.steps = level.step_names()
            self.lined = self._lined(level)
        #: The term of each node, and the line of its gradient if it has one.
        self.terms: dict[Tensor, Term] = {}
        self.gradients: dict[Tensor, Term] = {}
        #: When each variable's gradient was complete, as the order of a term.
        self.found_at: dict[Tensor, int] = {}
        #: Whether the backward pass clears what does not reach the result.
        self.is_careful = False
        self._primitives: dict[Primitive, Primitive] = {}
        self._values |= values_seen(self.nodes)
        for node in self.nodes:
            self._copies[node] = self._copy(node)

    def dependent_inputs(self) -> set[Term]:
        """Return the inputs that may have been computed from the others, outside the graph."""
        leaves = {self.terms[x] for x in self.nodes if self.constants.may_depend(x)}
        return self.constants.dependent | {x for x in leaves if x.form == "given"}

    def _place(self, node: Tensor) -> tuple[float, float]:
        return self._order.get(node, (node.order, np.inf))

    def _sources(self, node: Tensor) -> list[Tensor]:
        if node in self._same_as:
            return [self._same_as[node]]
        return [] if node in self._given else sources_of(node)

    def _restated_sources(self, node: Tensor) -> list[Tensor]:
        """Return what a node is computed from, once its step has been restated."""
        for call in () if node in self._order or node in self._given else calls_of(node):
            if self._level.is_opened(call):
                continue
            made = nodes_of(node, since=call.since)
            if any(x.op and (x in self._named or x in self._given) for x in made[:-1]):
                continue
            start = new_node(0.0).order
            result = restate(call, node, partial(self._stand_in, node, values_seen(made), start))
            if result is not None:
                self._order |= {x: (node.order, x.order) for x in nodes_of(result, since=start)}
                self._same_as[node] = result
                break
        return self._sources(node)

    def _stand_in(self, host: Tensor, seen: dict[Tensor, Value], start: int, x: Tensor) -> Tensor:
        if x.order > start:  # it was made just now, from a plain array
            self._order[x] = (host.order, 0)
        stand_in = new_node(seen.get(x, x.data))
        self._values.setdefault(x, stand_in.data)
        stand_in.requires_grad, self._same_as[stand_in] = True, x
        return stand_in

    def _lined(self, level: Level) -> dict[Tensor, str]:
        """Choose the nodes that get a line: where steps end, paths fork or an activation acts."""
        lined = dict.fromkeys([self.root, *self._named, *self.steps], "v")
        lined |= {x: "v" for x in level.opened - level.hidden if x.op and x.op.kind != "move"}
        readers = Counter(x for node in self.nodes for x in set(self._sources(node)))
        for node in (x for x in self.nodes if x.op and x.requires_grad):
            assert node.op is not None
            forks = readers[node] > 1 and node not in level.hidden and node not in self._order
            if forks and node.op.kind != "move":
                lined.setdefault(node, "v")
            if node.op is standardized:
                lined[node] = "x̂"
            elif is_activation(node) and node not in self._same_as:
                lined |= dict.fromkeys(sources_of(node), "z")
            elif node.op.name == "matmul":
                lined |= {x: "h" for x in sources_of(node) if is_activation(x)}
            elif node.op.name in ("softmax", "log_softmax"):
                lined |= dict.fromkeys(sources_of(node), "z")
        for node in self.nodes:  # of two names for one tensor, the later will do
            if node.op is identity and node.name and readers[x := node.inputs[0]] == 1:
                lined.pop(None if x in self.variables or x in self.steps else x, None)  # type: ignore[arg-type]
        return {x: letter for x, letter in lined.items() if x.op or x is self.root}

    def _copy(self, node: Tensor) -> Tensor:
        if node in self._same_as:
            same = self._same_as[node]
            copy = self._copies[same] if node.op else self._input(same, node.data)
        elif node.op is None or node in self._given:
            copy = self._leaf(node)
        else:
            copy = self._computed(node, node.op)
        term, flows = copy.data, copy.requires_grad and not node.stopped
        if node in self.lined and node.op:
            term = self.table.line(term, node.order, stands_in=not node.stopped)
        if node in self.variables or term is not copy.data or flows != copy.requires_grad:
            if node not in self._same_as and node.op:
                copy._array = term  # so that its rule reads its output by that name
            mark = Primitive(
                "line", identity.forward, (partial(self._mark, node),), "elementwise", ""
            )
            copy = new_node(term, mark if flows else None, (copy,) * flows, (copy.data,) * flows)
            copy.requires_grad = flows or node in self.variables
        self.terms.setdefault(node, term)
        return copy

    def _leaf(self, node: Tensor) -> Tensor:
        value = self._values.get(node, node.data)
        if node in self._transposed:
            self.terms[node] = self.table.leaf(value.T)
            return new_node(self.terms[node].T)
        if node.name or node.stopped or node in self._named or node in self._given:
            return new_node(self.table.leaf(value))
        if node.requires_grad or isinstance(node, Parameter):
            return new_node(self.table.leaf(value))
        return new_node(self.constants.term_of(node))

    def _computed(self, node: Tensor, op: Primitive) -> Tensor:
        inputs = tuple(map(self._input, node.inputs, node.saved))
        saved = [x.data if isinstance(x, Tensor) else x for x in inputs]
        params = self.constants.settings_of(node)
        if op is at_argmax:  # it is written as the index that it was
            index = _greedy_index(saved[1], **params)
            op, inputs, saved, params = gather, inputs[:1], saved[:1], {"index": index}
        # A user's function may be slow or have a memory, so it does not run again.
        known = node.data if type(op) is not Primitive else None
        if op not in self._primitives:
            self._primitives[op] = on_terms(op, self.table)
        if op is standardized:
            term = op.forward(*saved, **params)
        else:
            term = self.table.apply(op, saved, params, known)
        copy = new_node(term, self._primitives[op], inputs, saved, params)
        copy.requires_grad = node.dtype.kind == "f" and any(
            isinstance(x, Tensor) and x.requires_grad and op.has_rule(k)
            for k, x in enumerate(inputs)
        )
        return copy

    def _input(self, x: Value, saved: Value) -> Value:
        if not isinstance(x, Tensor):
            return x
        copy = self._copies[x]
        usual: Value = self._values.get(x, saved)
        if usual is saved or np.array_equal(usual, saved, equal_nan=True):
            return copy
        earlier = self.constants.leaf(saved, "w")  # a weight that was assigned between two uses
        copy = new_node(earlier, identity, (copy,), (copy.data,))
        copy.requires_grad = self._copies[x].requires_grad
        return copy

    def _mark(self, node: Tensor, g: Value, *values: Value) -> Any:
        """The rule of a line: it gives the gradient a line too, if that is worth reading."""
        g = self.table.lift(g)
        in_the_next = is_activation(node) or (node.op and node.op.name == "log_softmax")
        if node not in self.variables and (in_the_next or is_number(compact(g))):
            return g
        if node.op is None:
            return g
        sign = -1 if node in self._negated and node not in self.variables else 1
        self.gradients[node] = self.table.line(scale(sign, g), -node.order)
        return scale(sign, self.gradients[node])

    def backward(self, seed: Term | None = None, *, at_any_point: bool = False) -> None:
        """Find the gradient of each variable, from ∂root/∂root = 1 or from a seed.

        To hold ``at_any_point``, sqrt(relu(x)) gets its exact zeros even if this x is positive.
        """
        self.table.rearranges = True
        self.is_careful = at_any_point and masks_a_pole(self.nodes, self._sources)
        found = self._walk(seed)
        ends = (found.get(self._copies.get(x)) for x in self.variables)
        if not self.is_careful and any(np.isnan(values_of(g)).any() for g in ends if g is not None):
            self.is_careful, self.gradients = True, {}
            found = self._walk(seed)
        for node in self.variables:
            g = found.get(self._copies.get(node))
            g = spread(self.table.lift(0.0), node.shape) if g is None else self.table.lift(g)
            self.found_at[node] = g.order
            g = g.T if node in self._transposed else g
            self.gradients[node] = self.table.line(g, -node.order)

    def _walk(self, seed: Term | None) -> dict[Any, Value]:
        self.table.expects_nan, root = self.is_careful, self._copies[self.root]
        if seed is None:
            seed = spread(self.table.lift(1.0), root.shape)
        return backpropagate(root, seed) if root.requires_grad else {}


def _greedy_index(chooser: Any, keep: bool) -> tuple[Term, ...]:
    """Return the index of the largest element in each row of a term."""
    best = chooser.argmax(axis=-1, keepdims=True) if keep else np.argmax(chooser, axis=-1)
    rows = enumerate(chooser.shape[:-1])
    return (*(chooser.table.make(ROWS, count=n, ndim=best.ndim - k) for k, n in rows), best)


def is_activation(node: Tensor) -> bool:
    """Tell whether a node is a function such as tanh, or maximum(z, 0) in place of relu."""
    if node.op and node.op.name == "maximum":
        return any(np.ndim(x) == 0 and x == 0 for x in node.saved) and node.ndim > 0
    return is_primed(node.op)
