"""The arrays that a graph holds with no name: data, labels and masks."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.calls import calls_of
from tinygrad_rl.core.comparisons import Compared, comparisons_of
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.derivation.matrix.simplify import ROWS
from tinygrad_rl.derivation.matrix.terms import Table, Term, behind
from tinygrad_rl.operation import Params, Value

#: A mask is used within so many nodes of its comparison, and an index of its argmax. An older one
#: that fits may do so by chance.
_NEAR, _NEXT = 64, 2
#: Data is called x, unless it is a target or a factor.
_BY_READER = {"subtract": "t", "huber_loss": "t", "logistic_loss": "t", "multiply": "c"}


class Constants:
    """Makes a term of each. What is data becomes an input, so that no formula has it baked in."""

    def __init__(self, table: Table, nodes: Sequence[Tensor]) -> None:
        self.table = table
        #: The letter, or the user's name, of each input that is no node of the graph.
        self.names: dict[Term, str] = {}
        self._letters = {
            x: _BY_READER[node.op.name]
            for node in nodes
            if node.op and node.op.name in _BY_READER
            for x in sources_of(node)
        }
        notes = {note.order: note for node in nodes for note in comparisons_of(node)}
        self._comparisons = [notes[order] for order in sorted(notes)]
        #: The masks that were recognised, and their parts.
        self.masks: set[Term] = set()
        #: For an index inside a loss, the call that was given it.
        self._calls = [(x, call) for x in nodes for call in calls_of(x) if "entropy" in call.name]

    def leaf(self, value: Value, name: str) -> Term:
        """Return a new input."""
        term = self.table.leaf(value)
        self.names[term] = name
        return term

    def term_of(self, node: Tensor, terms: Mapping[Tensor, Term]) -> Term:
        """Return the term of a constant node. One number is written out."""
        if (mask := self._mask(node, terms)) is not None:
            return mask
        if not node.ndim and node.dtype.kind != "b":
            return self.table.lift(node.data)
        return self.leaf(node.data, "m" if node.dtype.kind == "b" else self._letters.get(node, "x"))

    def _mask(self, node: Tensor, terms: Mapping[Tensor, Term]) -> Term | None:
        """Return the comparison that gave a constant, if just one of the latest fits it."""
        if not node.ndim and node.dtype.kind != "b":
            return None
        found = [x for x in self._latest(node, _NEAR, terms) if x.dtype.kind == "b"]
        found = [x for x in found if x.shape == node.shape]
        pairs = itertools.combinations([x for x in found if x not in self.masks], 2)
        masks = [*found, *[~x for x in found], *[x for a, b in pairs for x in (a & b, a | b)]]
        fitting = {x for x in masks if np.array_equal(x.value, node.data)}
        if len(fitting) != 1:
            return None
        self.masks.update(behind(fitting, lambda x: x.parts if x.dtype.kind == "b" else []))
        return fitting.pop().astype(node.dtype, copy=False)  # type: ignore[no-any-return]

    def _latest(self, node: Tensor, near: int, terms: Mapping[Tensor, Term]) -> Iterator[Term]:
        """Yield the comparisons that were made shortly before a node."""
        end = bisect.bisect(self._comparisons, node.order, key=lambda note: note.order)
        for note in self._comparisons[max(end - 4, 0) : end]:
            with contextlib.suppress(LookupError):
                if node.order - note.order <= near:
                    operands = [self._operand(x, terms) for x in note.operands]
                    settings = {
                        key: x for key, x in note.settings.items() if x is not None or key == "axis"
                    }
                    yield note.function(*operands, **settings)

    def _operand(self, x: Any, terms: Mapping[Tensor, Term]) -> Any:
        if not isinstance(x, Compared):
            return self.leaf(np.array(x), "c") if np.ndim(x) else x
        node = x.node()
        if node is not None and node in terms:
            return terms[node]
        if x.op is not None:
            return self.table.apply(x.op, [self._operand(y, terms) for y in x.inputs], x.params)
        if node is None or node.requires_grad:
            raise LookupError
        return self.leaf(node.data, node.name or "c") if node.ndim or node.name else node.item()

    def settings_of(self, node: Tensor, terms: Mapping[Tensor, Term]) -> Params:
        """Return a node's settings, with a term for each array in an index."""
        if "index" in node.params and node.op and node.op.kind == "move":
            return {"index": self._index(node, node.params["index"], terms)}
        if "indices" in node.params and node.op and node.op.kind == "move":
            indices = tuple(self._index(node, index, terms) for index in node.params["indices"])
            return {**node.params, "indices": indices}
        return node.params

    def _index(self, node: Tensor, index: Any, terms: Mapping[Tensor, Term]) -> tuple[Any, ...]:
        arrays = [k for k, part in enumerate(index) if isinstance(part, (np.ndarray, np.generic))]
        parts, data = list(index), arrays[-1:]
        # Labels can equal an argmax by chance, so only one made for this very index counts.
        for found in self._latest(node, _NEXT, terms) if arrays else ():
            for k in arrays[::-1] if found.dtype.kind == "i" else ():
                if found.size == index[k].size and np.array_equal(
                    np.ravel(found.value), index[k].ravel()
                ):
                    parts[k], data = found.reshape(index[k].shape), []
                    break
        for k in arrays:
            part = index[k]
            if parts[k] is not part:
                continue
            if k not in data and _counts_rows(part):
                axis = int(np.argmax(part.shape)) if part.size > 1 else k
                parts[k] = self.table.make(ROWS, count=part.size, ndim=max(part.ndim - axis, 1))
            else:
                parts[k] = self.leaf(part, self._name_of(node, part))
        return tuple(parts)

    def _name_of(self, node: Tensor, part: Value) -> str:
        for result, call in self._calls:
            if call.since < node.order <= result.order:
                given = trees.flatten((call.args[1:], call.kwargs.get("target")))
                return next((x.name for x in given if isinstance(x, Tensor) and x.name), "t")
        return "m" if part.dtype.kind == "b" else "a"


def _counts_rows(part: Value) -> bool:
    along_one_axis = part.ndim and part.dtype.kind in "iu" and part.size == max(part.shape)
    return bool(along_one_axis) and np.array_equal(part.ravel(), np.arange(part.size))
