"""The arrays that a graph holds with no name: data, labels and masks."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.core.notes.calls import calls_of
from tinygrad_rl.core.notes.comparisons import COMPARISONS, Compared, may_be_edited
from tinygrad_rl.derivation.symbolic.simplify import ROWS
from tinygrad_rl.derivation.symbolic.terms import Term, TermTable
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.operation import Params, Value
from tinygrad_rl.ops.provenance import CASTS, Origin, origin_of
from tinygrad_rl.state.greedy import at_argmax

#: Data is called x, unless it is a target or a factor.
_BY_READER = {"subtract": "t", "huber_loss": "t", "logistic_loss": "t", "multiply": "c"}
_ON_FLAGS: dict[Any, Any] = {np.multiply: np.bitwise_and, np.add: np.bitwise_or}


class Constants:
    """Makes a term of each. What is data becomes an input, so that no formula has it baked in.

    A mask or an index is computed if its origin is known, and ``copies`` holds the terms for that.
    """

    def __init__(
        self, table: TermTable, nodes: Sequence[Tensor], copies: Mapping[Tensor, Tensor] | None
    ) -> None:
        self.table, self._nodes, self._copies = table, set(nodes), copies
        #: The letter, or the user's name, of each input that is no node of the graph.
        self.names: dict[Term, str] = {}
        self._letters = {
            x: _BY_READER[node.op.name]
            for node in nodes
            if node.op and node.op.name in _BY_READER
            for x in sources_of(node)
        }
        #: The inputs that may have been computed from the others, outside the graph.
        self.dependent: set[Term] = set()
        self._found: dict[int, Any] = {}
        values = {id(x) for node in nodes for x in (node.data, *node.saved)}
        # A Parameter may have been read while it had another value.
        read = [x for x in nodes if hasattr(x, "_read") and (x.op or x._read[1] in values)]
        # What an earlier recording followed has not left this graph.
        start = next((x.order for x in nodes if x.op), 0)
        notes = [x._read for x in read if x._read[0] > start or not x._read[2]]
        #: The nodes that were read during the forward pass, and not for a mask that is computed.
        self.escaped = {x for x in read if x._read[0] < nodes[-1].order}
        self.escaped -= {*nodes_of(*(x.inputs[1] for x in nodes if x.op is at_argmax))}
        #: When a value first left the graph, and when one did with nothing following it.
        self._first_read = min((k for k, _, _ in notes), default=np.inf)
        self._first_lost = min((k for k, _, followed in notes if not followed), default=np.inf)
        recorded = {None, *[x.order for x in nodes if x.op]}
        spans = [x for x in nodes if getattr(x, "unrecorded_since", None) not in recorded]
        self._unrecorded = [(x.unrecorded_since, x.unrecorded_until) for x in spans]
        #: For an index inside a loss, the call that was given it.
        self._calls = [(x, call) for x in nodes for call in calls_of(x) if "entropy" in call.name]

    def leaf(self, value: Value, name: str, *, dependent: bool = False) -> Term:
        """Return a new input."""
        term = self.table.leaf(value)
        self.names[term] = name
        self.dependent.update([term] * dependent)
        return term

    def may_depend(self, node: Tensor) -> bool:
        """Tell whether there is a sign that a leaf was computed from other tensors of the graph."""
        if node.op or node.requires_grad or isinstance(node, Parameter):
            return False
        first = self._first_lost if node.name else self._first_read
        if node.stopped or hasattr(node, "_origin") or node.order > first:
            return True
        is_mask = node.dtype.kind == "b" and not node.name
        return is_mask or any(since <= node.order <= until for since, until in self._unrecorded)

    def term_of(self, node: Tensor) -> Term:
        """Return the term of a constant node. One number is written out, unless it may change."""
        if (mask := self._computed(getattr(node, "_origin", None), node.data)) is not None:
            return mask
        if not node.ndim and node.dtype.kind != "b" and not self.may_depend(node):
            return self.table.lift(node.data)
        letter = self._letters.get(node, "x") if node.ndim else "c"
        letter = "m" if node.dtype.kind == "b" else letter
        return self.leaf(node.data, letter, dependent=self.may_depend(node))

    def _computed(self, origin: Origin | None, value: Value) -> Term | None:
        """Return the term of an array's origin, unless that is lost or the array was edited."""
        if origin and self._copies is not None:
            with contextlib.suppress(LookupError, RecursionError, UnsupportedError):
                term: Term = self._operand(origin)
                if np.array_equal(term.value, value):
                    return term
        return None

    def _operand(self, x: Any) -> Any:
        if isinstance(x, Compared):
            self.escaped.difference_update(_steps_of(x))
            if (node := x.node()) is not None:
                return self._tensor(node, x.value)
            if x.op is not None:
                return self.table.apply(x.op, [*map(self._operand, x.inputs)], x.params)
            if x.value is None:
                raise LookupError
            x = x.value
        if isinstance(x, Origin):
            if id(x) not in self._found:
                self._found[id(x)] = self._call(x)
            return self._found[id(x)]
        if isinstance(x, (np.ndarray, np.generic)):
            return self.leaf(x, "m" if x.dtype.kind == "b" else "c", dependent=True)
        return x

    def _call(self, origin: Origin) -> Term:
        if origin.site and may_be_edited(*origin.site):
            raise LookupError
        function, operands = origin.function, [*map(self._operand, origin.operands)]
        if origin.dtype.kind == "b":
            function = _ON_FLAGS.get(function, function)
        elif function not in COMPARISONS and function is not np.where:  # flags count as numbers
            operands = [
                x.astype(origin.dtype) if isinstance(x, Term) and x.dtype.kind == "b" else x
                for x in operands
            ]
        if not any(isinstance(x, Term) for x in operands):
            raise LookupError
        term: Term = operands[0] if function in CASTS else function(*operands, **origin.settings)
        return term if term.dtype == origin.dtype else term.astype(origin.dtype)

    def _tensor(self, node: Any, then: Value) -> Any:
        """Return the term of a compared tensor, which the result need not depend on otherwise."""
        if not isinstance(node, Tensor):
            return node
        if node in self._nodes:
            term = (self._copies or {})[node].data
        elif (term := self._found.get(id(node))) is None:
            term = self._found[id(node)] = self._beside_the_graph(node)
        if isinstance(node, Parameter) and not np.array_equal(term.value, then, equal_nan=True):
            raise LookupError  # it was assigned in between
        return term

    def _beside_the_graph(self, node: Tensor) -> Term:
        if node.op is not None:
            inputs = [*map(self._tensor, node.inputs, node.saved)]
            return self.table.apply(node.op, inputs, self.settings_of(node), node.data)
        if node.name or node.requires_grad:
            return self.leaf(node.data, node.name or "w", dependent=self.may_depend(node))
        return self.term_of(node)

    def settings_of(self, node: Tensor) -> Params:
        """Return a node's settings, with a term for each array in an index."""
        if "index" in node.params and node.op and node.op.kind == "move":
            return {"index": self._index(node, node.params["index"], node.saved[0].shape)}
        if "indices" in node.params and node.op and node.op.kind == "move":
            indices = tuple(self._index(node, x, node.shape) for x in node.params["indices"])
            return {**node.params, "indices": indices}
        return node.params

    def _index(self, node: Tensor, index: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
        arrays = [k for k, part in enumerate(index) if isinstance(part, (np.ndarray, np.generic))]
        parts = list(index)
        for k in arrays:
            if index[k].dtype.kind != "b":  # what a mask picks has no fixed shape
                parts[k] = self._computed(origin_of(index[k]), index[k])
        data = arrays[-1:] * (not any(isinstance(x, Term) for x in parts))
        for k in arrays:
            part = index[k]
            if isinstance(parts[k], Term):
                continue
            known = origin_of(part) is not None or part.dtype.kind == "b"
            if k not in data and not known and part.size in shape and _counts_rows(part):
                axis = int(np.argmax(part.shape)) if part.size > 1 else k
                parts[k] = self.table.make(ROWS, count=part.size, ndim=max(part.ndim - axis, 1))
            else:
                dependent = known or node.order > self._first_read
                parts[k] = self.leaf(part, self._name_of(node, part), dependent=dependent)
        return tuple(parts)

    def _name_of(self, node: Tensor, part: Value) -> str:
        for result, call in self._calls:
            if call.since < node.order <= result.order:
                given = trees.flatten((call.args[1:], call.kwargs.get("target")))
                return next((x.name for x in given if isinstance(x, Tensor) and x.name), "t")
        return "m" if part.dtype.kind == "b" else "a"


def _steps_of(compared: Compared) -> list[Any]:
    """Return a compared tensor, and the steps before it that were noted too."""
    before = (x for x in compared.inputs if isinstance(x, Compared))
    return [compared.node(), *(node for x in before for node in _steps_of(x))]


def _counts_rows(part: Value) -> bool:
    along_one_axis = part.ndim and part.dtype.kind in "iu" and part.size == max(part.shape)
    return bool(along_one_axis) and np.array_equal(part.ravel(), np.arange(part.size))
