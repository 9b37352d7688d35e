"""A graph seen element by element: its stops, and the slopes that join them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.core import Tensor, as_tensor, backpropagate, seed_for
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.derivation import lookup
from tinygrad_rl.derivation.jacobians import (
    MARKED,
    Array,
    Cone,
    Copy,
    Jacobian,
    Rows,
    identity_rows,
    jacobian_of,
    stacked,
    summed,
)
from tinygrad_rl.derivation.stops import Element, Stop, stops_of
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.ops.elementwise import add, cast, identity
from tinygrad_rl.ops.matmul import matmul


class Dense(NamedTuple):
    """A stop that is ``source @ weight + bias``: weight[i, j] joins source i to its element j."""

    source: Stop
    weight: Stop
    bias: Stop | None


class ElementGraph:
    """The stops of all that a tensor was computed from. Making one changes nothing.

    ``keep`` makes stops of tensors that have no name, and ``name`` is for a root that has none.
    """

    def __init__(
        self,
        root: Tensor,
        *,
        notation: str = "yang-ying",
        keep: Collection[Tensor] = (),
        name: str = "f",
    ) -> None:
        self.root, self.notation = as_tensor(root), notation
        self._naming = (set(keep), name)
        self.nodes = nodes_of(self.root)
        #: The stop of each tensor that is one, oldest first.
        self.stops = stops_of(self.nodes, set(keep), notation, name)
        self._jacobians: dict[Tensor, Jacobian] = {}
        self._regions: dict[Stop, list[Tensor]] = {}
        #: All that follows a stop, run again in float64. Derivations by its elements share it.
        self.reruns: dict[Stop, dict[Tensor, Any]] = {}

    @cached_property
    def output(self) -> Element:
        """The one element of the root. With no name, it is the element that it was picked from."""
        seed_for(self.root)  # refuses a root of several elements, and says how to pick one
        element = self.stops[self.root].at(0)
        while element.stop.invented and (origin := self.copied_from(element)):
            element = origin
        return element

    @cached_property
    def gradients(self) -> dict[Tensor, Any]:
        """The gradient of the output at every node that it reaches, from one backward sweep."""
        return backpropagate(self.root, seed_for(self.root), within=set(self.nodes))

    def gradient(self, of: Stop | Element) -> Any:
        """Return ∂output/∂x: a number for an element, and an array for a stop."""
        if isinstance(of, Element):
            return float(self.gradient(of.stop)[of.index])
        found = self.gradients.get(of.node)
        return np.broadcast_to(0.0, of.shape) if found is None else np.asarray(found)

    def find(self, what: Any) -> Element:
        """Return the element for a name, a Tensor of one element, or a (tensor, index) pair."""
        if isinstance(what, Element):
            return what
        if isinstance(what, str):
            return self._named(what)
        tensor, index = tensor_and_index(what)
        stop = self.stops.get(tensor) or stops_of([tensor], (), "yang-ying", "x")[tensor]
        return stop[index]

    def _named(self, name: str) -> Element:
        stops = list(self.stops.values())
        if self.notation != "yang-ying" and not lookup.matches(stops, name):
            usual = stops_of(self.nodes, self._naming[0], "yang-ying", self._naming[1])
            if lookup.matches(list(usual.values()), name):
                element = lookup.find(list(usual.values()), name)
                return self.stops[element.stop.node][element.index]
        return lookup.find(stops, name)

    def jacobian(self, node: Tensor) -> Jacobian:
        """Return the local derivatives of one computed node."""
        if node not in self._jacobians:
            self._jacobians[node] = jacobian_of(node)
        return self._jacobians[node]

    def region(self, stop: Stop) -> list[Tensor]:
        """Return the steps that fold into a stop, oldest first and ending with its own node."""
        if stop not in self._regions:
            found = {stop.node} if stop.node.op else set()
            unvisited = list(found)
            while unvisited:
                for source in sources_of(unvisited.pop()):
                    if source.op and source not in self.stops and source not in found:
                        found.add(source)
                        unvisited.append(source)
            self._regions[stop] = sorted(found, key=lambda node: node.order)
        return self._regions[stop]

    def sources(self, stop: Stop) -> list[Stop]:
        """Return the stops from which a stop is computed, with no other stop between."""
        inputs = (source for node in self.region(stop) for source in sources_of(node))
        return [self.stops[node] for node in dict.fromkeys(inputs) if node in self.stops]

    def dense(self, stop: Stop) -> Dense | None:
        """Return the parts of a fully connected layer's sum, or None for any other stop."""
        node, bias = stop.node, None
        if node.op is add and len(sources_of(node)) == 2 and node.inputs[0] not in self.stops:
            node, bias = node.inputs[0], self.stops.get(node.inputs[1])
            if bias is None or bias.shape != stop.shape[-1:]:
                return None
        if node.op is not matmul:
            return None
        source, weight = map(self.stops.get, node.inputs)
        if source is None or weight is None or len(weight.shape) != 2:
            return None
        return Dense(source, weight, bias)

    def copied_from(self, element: Element) -> Element | None:
        """Return the element that this one merely selects or renames: Q is y_21."""
        node, flat = element.stop.node, element.flat
        while node.op is not None:
            position = 0
            if isinstance(jacobian := self.jacobian(node), Copy):
                position, flat = jacobian.origin(flat)
            elif node.op not in (identity, cast):
                return None
            if position < 0 or not isinstance(node := node.inputs[position], Tensor):
                return None
            if node in self.stops:
                return self.stops[node].at(flat)
        return None

    @np.errstate(all="ignore")
    def cone(self, element: Element, nodes: Iterable[Tensor] | None = None) -> dict[Tensor, Array]:
        """Mark what depends on an element, among all nodes or some, given oldest first."""
        marked = np.zeros(element.stop.shape, bool)
        marked[element.index] = True
        cone = {element.stop.node: marked}
        for node in self.nodes if nodes is None else nodes:
            if node not in cone and not cone.keys().isdisjoint(sources_of(node)):
                marked = self.jacobian(node).spread(cone)
                if marked is MARKED or marked.any():
                    cone[node] = marked
        return cone

    @np.errstate(all="ignore")
    def entries(self, element: Element) -> dict[Stop, Rows]:
        """Return the slopes of one element by all that it reads, also those that are 0."""
        nodes = [*self.region(element.stop), *(s.node for s in self.sources(element.stop))]
        everything = {node: np.ones(node.shape, bool) for node in nodes}
        return self.slopes(element.stop, np.array([element.flat]), everything)[0]

    def row(self, element: Element) -> dict[Stop, Array]:
        """Return the slopes of one element by each stop before it, in the shape of that stop."""
        return {
            stop: np.bincount(rows.column, rows.slope, stop.value.size).reshape(stop.shape)
            for stop, rows in self.entries(element).items()
        }

    def slopes(self, stop: Stop, elements: Array, cone: Cone) -> tuple[dict[Stop, Rows], int]:
        """Return the slopes of some elements by the stops before them, and the work that took.

        Unnamed steps fold: their slopes are multiplied along each way and added over the ways.
        The caller silences NumPy's warnings, once for its many calls.
        """
        parts = {stop.node: [identity_rows(elements)]}
        queue = [(-stop.node.order, stop.node)] if stop.node.op else []
        work = 0
        while queue:
            node = heappop(queue)[1]
            rows, jacobian = summed(stacked(parts.pop(node))), self.jacobian(node)
            for position, source in jacobian.sources.items():
                if source not in cone:
                    continue
                part = jacobian.pull(position, rows, cone[source])
                work += len(part.row) + jacobian.cost(rows)
                if len(part.row):
                    if source not in parts and source not in self.stops:
                        heappush(queue, (-source.order, source))
                    parts.setdefault(source, []).append(part)
        parts.pop(stop.node, None)
        return {self.stops[node]: summed(stacked(found)) for node, found in parts.items()}, work


def tensor_and_index(what: Any) -> tuple[Tensor, tuple[int, ...]]:
    """Return the tensor and the NumPy index that a caller means by ``t`` or ``(t, index)``."""
    pair = isinstance(what, (tuple, list)) and len(what) == 2
    tensor, index = what if pair else (what, None)
    if not isinstance(tensor, Tensor):
        raise ArgumentError(
            'Say what to differentiate by with a name such as "w_111", a Tensor of one element, '
            f"or (tensor, index). Got {type(tensor).__name__}."
        )
    if index is None and tensor.size == 1:
        return tensor, (0,) * tensor.ndim
    parts = tuple(index) if isinstance(index, (tuple, list)) else (index,)
    lengths = zip(parts, tensor.shape, strict=False)
    valid = all(isinstance(k, (int, np.integer)) and -n <= k < n for k, n in lengths)
    if not valid or len(parts) != tensor.ndim:
        given = "no index" if index is None else f"the index {index}"
        raise ShapeError(
            f"{tensor.name or 'The tensor'} has shape {tensor.shape}, and got {given}. Pick one "
            f"element, counted from 0, as in (tensor, {(0,) * tensor.ndim})."
        )
    return tensor, tuple(int(k) % n for k, n in zip(parts, tensor.shape, strict=True))
