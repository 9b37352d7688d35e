"""A graph seen element by element: its quantities, and the slopes that join them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from heapq import heappop, heappush
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor, as_tensor, backpropagate, seed_for
from tinygrad_rl.core.expansion import expanded_nodes
from tinygrad_rl.core.graph import behind_stops, nodes_of, sources_of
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
from tinygrad_rl.derivation.levels import level_of
from tinygrad_rl.derivation.notation import DEFAULT, Notation, notation_of
from tinygrad_rl.derivation.quantities import Element, Quantity, quantities_of
from tinygrad_rl.derivation.stops import without_stops
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.ops.elementwise import cast, identity
from tinygrad_rl.state.recording import refuse_torch
from tinygrad_rl.typesetting.formula import Symbol


class ElementGraph:
    """The quantities of all that a tensor was computed from. Making one changes nothing.

    ``keep`` adds tensors that have no name, and ``name`` is for a root that has none. With
    ``only_kept`` no other step gets one. ``others`` are more outputs, which are not differentiated.
    ``opened`` names the calls whose steps are shown, or is True for all. ``letters`` has
    symbols for tensors with no name, in place of v_1 and u_1.
    """

    def __init__(
        self,
        root: Tensor,
        *,
        notation: str | Notation = DEFAULT,
        keep: Collection[Tensor] = (),
        name: str | None = None,
        others: Sequence[Tensor] = (),
        only_kept: bool = False,
        opened: bool | str | Collection[str] = (),
        letters: Mapping[Tensor, Symbol] | None = None,
    ) -> None:
        self.root, self.notation = as_tensor(root), notation_of(notation)
        self.nodes = nodes_of_all([self.root, *others])
        #: Of a recorded function, the nodes that reach an output only by way of a stop.
        self.behind = behind_stops(self.nodes, [self.root, *others])
        self.level = level_of(self.nodes, set(keep), opened)
        #: The results of the calls that are written as one step.
        self.calls = self.level.closed
        self._named_in = partial(
            quantities_of,
            self.nodes,
            {*keep, *others},
            root_name=name or ("f" if self.notation.loss == DEFAULT.loss else self.notation.loss),
            root=self.root,
            behind=self.behind,
            only_kept=only_kept,
            level=self.level,
            letters=letters,
        )
        #: The quantity of each tensor that is one, oldest first.
        self.quantities = self._named_in(self.notation)
        self.is_pruned = False
        self._jacobians: dict[Tensor, Jacobian] = {}
        self._regions: dict[Quantity, list[Tensor]] = {}
        #: All that follows a quantity, run again in float64. Derivations by its elements share it.
        self.reruns: dict[Quantity, dict[Tensor, Any]] = {}

    @cached_property
    def output(self) -> Element:
        """The one element of the root. With no name, it is the element that it was picked from."""
        seed_for(self.root)  # refuses a root of several elements, and says how to pick one
        element = self.quantities[self.root].at(0)
        while element.quantity.invented and (origin := self.copied_from(element)):
            element = origin
        return element

    @cached_property
    def gradients(self) -> dict[Tensor, Any]:
        """The gradient of the output at every node that it reaches, from one backward sweep."""
        within = {node for node in self.nodes if not (node.stopped or self.root.stopped)}
        return backpropagate(self.root, seed_for(self.root), within=within)

    @cached_property
    def transposed(self) -> set[Tensor]:
        """The weights that the notation writes the other way round."""
        return {x.node for x in self.quantities.values() if x.transposed and not x.node.op}

    @cached_property
    def stops(self) -> list[Tensor]:
        """The nodes that the gradient meets and does not pass, oldest first."""
        return [node for node in self.nodes if node.stopped and node not in self.behind]

    @cached_property
    def unstopped(self) -> ElementGraph:
        """The graph of a recorded function with its stops taken out, under the same names."""
        twins = without_stops(self.root)
        graph = ElementGraph(twins[self.root], notation=self.notation)
        graph.quantities = {
            twins[node]: dataclasses.replace(quantity, node=twins[node])
            for node, quantity in self.quantities.items()
            if node in twins
        }
        return graph

    @cached_property
    def pruned(self) -> ElementGraph:
        """The same graph with no connection where ``relu``, ``max`` and the like leave one out.

        Such a connection has slope 0, and is worth showing until it meets an inf: backprop gives
        exactly 0 there, and the product of the slopes is NaN.
        """
        graph = copy.copy(self)
        graph.is_pruned, graph._jacobians = True, {}
        return graph

    def gradient(self, of: Quantity | Element) -> Any:
        """Return ∂output/∂x: a number for an element, and an array for a quantity."""
        if isinstance(of, Element):
            return float(self.gradient(of.quantity)[of.index])
        found = self.gradients.get(of.node)
        return np.broadcast_to(0.0, of.shape) if found is None else np.asarray(found)

    def find(self, what: Any) -> Element:
        """Return the element for a name, a Tensor of one element, or a (tensor, index) pair."""
        if isinstance(what, Element):
            return what
        if isinstance(what, str):
            return self._named(what)
        tensor, index = tensor_and_index(picked_from(what, self.quantities))
        known = self.quantities.get(tensor)
        return (known or quantities_of([tensor], (), DEFAULT, "x", root=tensor)[tensor])[index]

    def _named(self, name: str) -> Element:
        quantities = list(self.quantities.values())
        ours = lookup.matches(quantities, name) if self.notation != DEFAULT else None
        if ours is not None and all(element.name != name for element in ours):
            # Typed loosely, w_211 could be Nielsen's w^2_11, which is another weight.
            usual = lookup.matches(list(self._named_in(DEFAULT).values()), name)
            if len(usual) == 1 and (not ours or usual[0].name == name):
                return self.quantities[usual[0].quantity.node][usual[0].index]
        return lookup.find(quantities, name)

    def jacobian(self, node: Tensor) -> Jacobian:
        """Return the local derivatives of one computed node."""
        if node not in self._jacobians:
            self._jacobians[node] = jacobian_of(node, self.is_pruned)
        return self._jacobians[node]

    def region(self, quantity: Quantity) -> list[Tensor]:
        """Return the steps that fold into a quantity, oldest first and ending with its own node."""
        if quantity not in self._regions:
            found = {quantity.node} if quantity.node.op else set()
            unvisited = list(found)
            while unvisited:
                for source in sources_of(unvisited.pop()):
                    if source.op and source not in self.quantities and source not in found:
                        found.add(source)
                        unvisited.append(source)
            self._regions[quantity] = sorted(found, key=lambda node: node.order)
        return self._regions[quantity]

    def sources(self, quantity: Quantity) -> list[Quantity]:
        """Return the quantities from which one is computed, with no other between."""
        inputs = (source for node in self.region(quantity) for source in sources_of(node))
        return [self.quantities[node] for node in dict.fromkeys(inputs) if node in self.quantities]

    def has_detour(self, upper: Quantity, lower: Quantity) -> bool:
        """Tell whether a quantity also reaches a later one by way of a third."""
        since = lower.node.order
        between = (x for x in self.sources(upper) if x.node.order > since and not x.node.stopped)
        return any(lower.node in set(nodes_of(x.node, since=since)) for x in between)

    def copied_from(self, element: Element) -> Element | None:
        """Return the element that this one merely selects or renames: Q is y_21."""
        node, flat = element.quantity.node, element.flat
        while node.op is not None and not node.stopped:
            if (step := _copied(node, flat, self.jacobian(node))) is None:
                return None
            node, flat = step
            if node in self.quantities:
                return self.quantities[node].at(flat)
        return None

    @np.errstate(all="ignore")
    def cone(self, element: Element, nodes: Iterable[Tensor] | None = None) -> dict[Tensor, Array]:
        """Mark what depends on an element, among all nodes or some, given oldest first."""
        marked = np.zeros(element.quantity.shape, bool)
        marked[element.index] = True
        cone = {element.quantity.node: marked}
        for node in self.nodes if nodes is None else nodes:
            if node not in cone and not cone.keys().isdisjoint(sources_of(node)):
                marked = self.jacobian(node).spread(cone)
                if marked is MARKED or marked.any():
                    cone[node] = marked
        return cone

    @np.errstate(all="ignore")
    def entries(self, element: Element, cone: Cone | None = None) -> dict[Quantity, Rows]:
        """Return the slopes of one element by all that it reads, or all in a cone, also if 0."""
        upper = element.quantity
        if cone is None:
            nodes = [*self.region(upper), *(source.node for source in self.sources(upper))]
            cone = {node: np.ones(node.shape, bool) for node in nodes}
        found = self.slopes(upper, np.array([element.flat]), cone)[0]
        if not self.is_pruned and any(np.isnan(rows.slope).any() for rows in found.values()):
            return self.pruned.entries(element, cone)
        return found

    def slope(self, upper: Element, lower: Element) -> float:
        """Return ∂upper/∂lower, with no other quantity between."""
        cone = self.cone(lower, self.region(upper.quantity))
        return float(sum(rows.slope.sum() for rows in self.entries(upper, cone).values()))

    def slopes(
        self, quantity: Quantity, elements: Array, cone: Cone
    ) -> tuple[dict[Quantity, Rows], int]:
        """Return the slopes of some elements by the quantities before them, and the work that took.

        Unnamed steps fold: their slopes are multiplied along each way and added over the ways.
        The caller silences NumPy's warnings, once for its many calls.
        """
        parts = {quantity.node: [identity_rows(elements)]}
        queue = [(-quantity.node.order, quantity.node)] if quantity.node.op else []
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
                    if source not in parts and source not in self.quantities:
                        heappush(queue, (-source.order, source))
                    parts.setdefault(source, []).append(part)
        parts.pop(quantity.node, None)
        return {self.quantities[x]: summed(stacked(found)) for x, found in parts.items()}, work


def nodes_of_all(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return some outputs and every step that they were computed by, oldest first."""
    found = [expanded_nodes(output) for output in outputs]
    return nodes_of(*outputs) if len(found) > 1 else found[0]


def picked_from(what: Any, nodes: Container[Tensor]) -> Any:
    """Follow a number such as w[1], which is a new node, back to where it stands among some."""
    if not isinstance(what, (Tensor, tuple)) or (isinstance(what, Tensor) and what.size != 1):
        return what
    node, index = tensor_and_index(what)
    flat = int(np.ravel_multi_index(index, node.shape)) if index else 0
    while node not in nodes and node.op and not node.stopped and (step := _copied(node, flat)):
        node, flat = step
    found = node in nodes or not node.op
    return (node, tuple(map(int, np.unravel_index(flat, node.shape)))) if found else what


def _copied(node: Tensor, flat: int, jacobian: Jacobian | None = None) -> tuple[Tensor, int] | None:
    """Return the input and the element of it that an element is a copy of, if it is one."""
    position, jacobian = 0, jacobian or jacobian_of(node, prune=False)
    if isinstance(jacobian, Copy):
        position, flat = jacobian.origin(flat)
    elif node.op not in (identity, cast):
        return None
    source = node.inputs[position]
    return (source, flat) if position >= 0 and isinstance(source, Tensor) else None


def tensor_and_index(what: Any) -> tuple[Tensor, tuple[int, ...]]:
    """Return the tensor and the NumPy index that a caller means by ``t`` or ``(t, index)``."""
    pair = isinstance(what, (tuple, list)) and len(what) == 2
    tensor, index = what if pair else (what, None)
    if not isinstance(tensor, Tensor):
        refuse_torch(tensor, "A derivation")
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
