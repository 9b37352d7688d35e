"""The body of a scan, traced once: the values that enter and leave it, and its place in the graph.

To the graph outside, a whole scan is one node, and each result is a node on that one. Its rule is
another scan, in the other direction, whose body is the ordinary backward walk over this body. That
one has a place in the graph in turn, which gives every order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.compiler.tracing import method_calls
from tinygrad_rl.compiler.tracing.layered import Layers
from tinygrad_rl.compiler.tracing.program import Node, Scan, Type
from tinygrad_rl.compiler.tracing.traced import Traced, lifted, node_of, running_tape, sample_of
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.modes import RECORDING
from tinygrad_rl.core.node import next_order
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.operation import Primitive, Value
from tinygrad_rl.transforms.batched import Batched, BatchLevel


class Port(NamedTuple):
    """How a node of the body meets a node outside: as its rows along an axis, or else whole."""

    node: Tensor
    axis: Any = None


class BodyLink(NamedTuple):
    """A carry in one graph: where it starts, the leaf that a step finds, and what it returns."""

    start: Tensor | None
    leaf: Tensor | None
    next: Tensor | None


class Body:
    """A scan that is being traced, and afterwards what its gradient needs."""

    def __init__(self, length: int, reverse: bool, twins: Sequence[Body] = ()) -> None:
        self.tape, self.twins = running_tape(), twins
        self.scan: Scan = Scan(
            self.tape.scan, length, reverse, len(self.tape.nodes), [x.scan for x in twins]
        )
        self._first_order, self._last_order = next_order(), math.inf
        self._carries: list[tuple[Node, Layers, Layers]] = []
        self.links: list[BodyLink] = []
        #: For each node at which a walk over the body ends, the node outside that it stands for.
        self.sources: dict[Tensor, Port] = {}
        #: The scan as one node, in the ordinary graph and in that of each vmap around it.
        self._nodes: dict[BatchLevel | None, Tensor] = {}

    # Values enter while the tape is inside the scan.

    def carry(self, start: Value, tracking: Sequence[bool | None] | None = None) -> Value:
        """Return what a step finds of a carry."""
        layers = Layers.of(start)
        bottom = self.carried(layers.bottom)
        self._carries.append((bottom.node, layers, found := layers.around(bottom, tracking)))
        return found.value

    def carried(self, start: Value) -> Traced:
        """Do ``carry`` for a value with no graph. It stays as it is, unless ``scan`` is told."""
        with self.tape.inside(self.scan.parent):
            given = node_of(start) if isinstance(start, Traced) else _private(start)
        node = self.tape.note(self.scan, Type.of(sample_of(start)), method_calls.carried, given)
        self.scan.carries[node] = node
        with self.tape.inside(self.scan):
            return Traced(node, sample_of(start), editable=True)

    def row(self, xs: Value, axis: int = 0) -> Value:
        """Return a step's row of some xs."""
        layers = Layers.of(xs)
        with self.tape.inside(self.scan.parent):
            rows = _moved(lifted(layers.bottom), len(layers.levels) + axis, 0)
            sample, given = rows.sample[-self.scan.reverse], node_of(rows)
        node = self.tape.note(self.scan, Type.of(sample), method_calls.row_of, given)
        row = layers.around(Traced(node, sample))
        for depth, (outer, leaf) in enumerate(zip(layers.tensors, row.tensors, strict=True)):
            if outer is not None and leaf is not None and leaf.requires_grad:
                self.sources[leaf] = Port(outer, depth + axis)
        return row.value

    # They leave once the tape is outside it again.

    def close(
        self, nexts: Sequence[Value], ys: Iterable[Value], op_for: Callable[..., Primitive]
    ) -> list[Value]:
        """End the scan, given what a step returns. Return the last value of each carry."""
        scan, returned = self.scan, [Layers.of(x) for x in nexts]
        with self.tape.inside(scan):
            for (node, start, found), new in zip(self._carries, returned, strict=True):
                scan.carries[node] = node_of(lifted(new.bottom))
                self.links += map(BodyLink, start.tensors, found.tensors, new.tensors)
        carries = (scan, list(scan.carries), list(scan.carries.values()), scan.length, scan.reverse)
        scan.end = self.tape.note(scan.parent, Type.of(True), method_calls.end_of_scan, *carries)
        self.tape.has_true_samples, self._last_order = False, next_order()

        roots = [x for y in (*returned, *map(Layers.of, ys)) for x in y.tensors if x is not None]
        graphs: dict[BatchLevel | None, list[Tensor]] = {}
        for x in self.reached(roots):
            graphs.setdefault(_level_of(x), []).append(x)
            if not self.owns(x):
                twin = next((twin for twin in self.twins if twin.owns(x)), None)
                self.sources[x] = Port(x) if twin is None else Port(twin.stacked(x), 0)
        for level, nodes in graphs.items():
            live, within = self.reached_over_steps(nodes, ())
            outside = [self.sources[x].node for x in within if x in self.sources]
            outside += [first for k in live if (first := self.links[k].start) is not None]
            inputs = tuple(dict.fromkeys(outside))
            saved = [x._array for x in inputs]
            self._nodes[level] = new_node(np.float64(0), op_for(self, inputs), inputs, saved)

        finals, links = [], iter(range(len(self.links)))
        for (node, _, _), new in zip(self._carries, returned, strict=True):
            last = new.around(self.final(node, sample_of(new.bottom)))
            finals.append(self._as_result(last, [next(links) for _ in last.tensors]))
        return finals

    def final(self, carry: Node, sample: Value) -> Traced:
        """Return the last value of a carry, with no graph."""
        node = self.tape.note(
            self.scan.parent, carry.type, method_calls.final, self.scan.end, carry
        )
        return Traced(node, sample, editable=True)

    def stacked(self, value: Value) -> Value:
        """Return what a value of the body has been at each step."""
        layers = Layers.of(value)
        with self.tape.inside(self.scan):
            row = lifted(layers.bottom)
        with self.tape.inside(self.scan.parent):
            node = self.tape.stacked(self.scan, row.node)
            rows = Traced(node, np.broadcast_to(row.sample, node.type.shape), editable=True)
            rows = _moved(rows, 0, len(layers.levels))
        stack = layers.around(rows, [x and RECORDING.get() for x in layers.tracking])
        return self._as_result(stack, list(map(Port, layers.tensors, range(len(layers.tensors)))))  # type: ignore[arg-type]

    def _as_result(self, layers: Layers, origins: Sequence[int | Port]) -> Value:
        """Put a result's tracked leaves on the scan's node. Each is a link's end or a stack."""
        for leaf, origin in reversed(list(zip(layers.tensors, origins, strict=True))):
            if leaf is not None and leaf.requires_grad:
                scan = self._nodes[_level_of(leaf)]
                new_node(leaf._array, RESULT, (scan,), (scan._array,), {"origin": origin}, leaf)
        return layers.value

    # The body's graph.

    def owns(self, x: Tensor) -> bool:
        """Tell a node of the body. A stack may be asked for long after its scan."""
        order = x.inputs[0].order if x.op is RESULT else x.order
        return bool(self._first_order < order < self._last_order)

    def reached(self, roots: Iterable[Tensor | None]) -> dict[Tensor, None]:
        """Return the nodes that a gradient can flow to from some, as far as the first outside."""
        found: dict[Tensor, None] = {}
        unvisited = list(roots)
        while unvisited:
            x = unvisited.pop()
            if isinstance(x, Tensor) and x not in found and (x in self.sources or x.requires_grad):
                found[x] = None
                if x.op is not None and self.owns(x):
                    unvisited += [y for k, y in enumerate(x.inputs) if x.op.has_rule(k)]
        return found

    def reached_over_steps(
        self, roots: list[Tensor], links: Iterable[int]
    ) -> tuple[list[int], dict[Tensor, None]]:
        """Return the links and the nodes that a gradient flows through, from some of each."""
        live = set(links)
        while True:
            within = self.reached([*roots, *[self.links[k].next for k in sorted(live)]])
            more = {k for k, link in enumerate(self.links) if link.leaf in within} - live
            if not more:
                return sorted(live), within
            live |= more


class Cotangents(list[tuple[int | Port, Value, Value]]):
    """The gradient of a scan's node: the origin, gradient and mask of each result in use."""

    shape, dtype = (), np.dtype(np.float64)

    def __add__(self, other: Any) -> Cotangents:  # type: ignore[override]
        return Cotangents([*self, *other])


class _Result(Primitive):
    __slots__ = ()

    def pull_back_masked(self, node: Tensor, g: Value, mask: Value, differentiable: bool) -> Any:
        return [(0, Cotangents([(node.params["origin"], g, mask)]), None)]


RESULT = _Result(
    "scan result",
    method_calls.identity_of,
    (lambda g, y, scan, origin: Cotangents([(origin, g, None)]),),
    "scan",
    "scan",
)


def _level_of(x: Tensor) -> BatchLevel | None:
    return x._array.level if type(x._array) is Batched else None


def _private(value: Value) -> Value:
    return value.copy() if isinstance(value, np.ndarray) else value


def _moved(x: Value, source: int, destination: int) -> Value:
    return x if source == destination else np.moveaxis(x, source, destination)
