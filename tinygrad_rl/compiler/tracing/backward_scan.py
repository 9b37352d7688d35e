"""The gradient of a compiled scan: a scan in the other direction, that walks back over the body."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import calls, refusals
from tinygrad_rl.compiler.tracing.bodies import Body, Cotangents, Port
from tinygrad_rl.compiler.tracing.layered import Layers
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.backward import Shares, pull_back, walk
from tinygrad_rl.core.masks import Masks
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.operation import Params, Primitive, Rule, Value
from tinygrad_rl.ops.indexing import dense

#: A node, a gradient for it, and flags for the elements that reach the result, or None for all.
Flow = tuple[Tensor, Value, Value]


class ScanPrimitive(Primitive):
    """The operation of a scan's node. It counts as selecting, since a last carry may go unused."""

    __slots__ = ("body", "positions")

    def __init__(self, body: Body, inputs: Sequence[Tensor]) -> None:
        super().__init__("scan", calls.identity_of, calls.identity_of, "scan", "scan", selects=True)
        self.body, self.positions = body, {x: k for k, x in enumerate(inputs)}

    def rules(self, args: Sequence[Value], params: Params) -> Sequence[Rule | None]:
        """An input that the results in use do not depend on has no rule, and so no gradient."""
        rules: list[Rule | None] = [None] * len(self.positions)
        for x, share, _ in _Backward(self.body, args[0], False, False).shares():
            earlier = rules[self.positions[x]]  # it may be both a start and closed over
            total = share if earlier is None else earlier() + share
            rules[self.positions[x]] = lambda *_, total=total: total
        return rules

    def pull_back_masked(self, node: Tensor, g: Value, mask: Value, differentiable: bool) -> Any:
        """Return each input's position, share and mask, by the careful walk."""
        flows = _Backward(self.body, g, True, differentiable).shares()
        return [(self.positions[x], share, reach) for x, share, reach in flows]


class _Backward:
    """One backward scan. Its carries are the gradients of the carries, and running sums."""

    def __init__(self, body: Body, given: Cotangents, careful: bool, differentiable: bool) -> None:
        self.forward, self.careful, self.differentiable = body, careful, differentiable
        self.of_finals = {k: (g, mask) for k, g, mask in given if isinstance(k, int)}
        self.of_stacks = [(port, g, mask) for port, g, mask in given if isinstance(port, Port)]
        self.live, self.within = body.reached_over_steps(
            [port.node for port, _, _ in self.of_stacks], self.of_finals
        )
        values = [x for _, *both in given for x in both]
        values += [x._array for x in self.within]
        values += [x for node in self.within if body.owns(node) for x in node._saved]
        levels = dict.fromkeys(level for x in values for level in Layers.of(x).levels)
        #: Under vmap, true for each example. With it, zeros are batched as later gradients are.
        self.examples = [level.batch(np.ones(level.size, bool)) for level in levels]
        self.body = Body(body.scan.length, not body.scan.reverse, [body, *body.twins])

    def shares(self) -> list[Flow]:
        """Return the share and the mask of each input of the forward scan."""
        forward, body = self.forward, self.body
        links = [forward.links[k] for k in self.live]
        nodes = [x.next if x.leaf is None else x.leaf for x in links]
        starts = [
            self._carried(x, self.of_finals.get(k)) for k, x in zip(self.live, nodes, strict=True)
        ]
        with body.tape.inside(body.scan):
            seeds = []
            for link, start in zip(links, starts, strict=True):
                found = [self._carry(x) for x in start]
                if link.next in self.within:
                    seeds.append((link.next, found[0], found[1] if self.careful else None))
            for (node, axis), g, mask in self.of_stacks:
                g = as_tensor(g) if self.differentiable else g
                seeds.append((node, body.row(g, axis), mask is not None and body.row(mask, axis)))
            flows = self._walk([(x, g, None if mask is False else mask) for x, g, mask in seeds])

            nexts = [
                part
                for link, x in zip(links, nodes, strict=True)
                for part in self._carried(x, flows.get(link.leaf))
            ]
            sums = [x for x, port in forward.sources.items() if x in flows and port.axis is None]
            rows = [
                x for x, port in forward.sources.items() if x in flows and port.axis is not None
            ]
            for x in sums:
                nexts += [self._running_sum(part) for part in flows[x] if part is not None]
        ys = [part for x in rows for part in flows[x] if part is not None]
        finals = iter(body.close(nexts, ys, ScanPrimitive))

        found = [(x.start, next(finals), next(finals) if self.careful else None) for x in links]
        found = [flow for flow, link in zip(found, links, strict=True) if link.leaf in flows]
        found += [(x, *[None if v is None else next(finals) for v in flows[x]]) for x in sums]
        for x in rows:
            outer, axis = forward.sources[x]
            stacks = [None if v is None else body.stacked(v) for v in flows[x]]
            found.append((outer, *[None if v is None else np.moveaxis(v, 0, axis) for v in stacks]))
        return [flow for flow in found if flow[0] is not None]

    def _carried(self, node: Any, flow: tuple[Value, Value] | None) -> list[Value]:
        """Return a carry's gradient, and its mask if there are masks, in one form for all steps."""
        g, mask = flow or (np.zeros(node.shape, node.dtype), np.zeros(node.shape, bool))
        parts = [g, np.ones(node.shape, bool) if mask is None else mask][: 1 + self.careful]
        for flag in self.examples:
            parts = [np.where(flag, x, x) for x in parts]
        return [as_tensor(parts[0]), *parts[1:]] if self.differentiable else parts

    def _carry(self, start: Value) -> Value:
        tracking = [True] * len(Layers.of(start).tensors) if isinstance(start, Tensor) else None
        return self.body.carry(start, tracking)

    def _running_sum(self, term: Value) -> Value:
        """Add a carry that sums a term over the steps, and return its next value."""
        layers = Layers.of(term)
        zeros = np.zeros(*layers.type[:2])
        start = functools.reduce(lambda x, level: level.batch(x), layers.levels[::-1], zeros)
        return self.body.carry(start, layers.tracking) + term

    def _walk(self, seeds: list[Flow]) -> dict[Any, tuple[Value, Value]]:
        """Walk back over one step. Return the gradient and the mask wherever the walk ends."""
        forward, inputs = self.forward, tuple([x for x, _, _ in seeds])
        root = new_node(None, _ROOT, inputs, [x._array for x in inputs])
        masks = Masks(root, None, self.within, self.differentiable)
        for x, _, mask in seeds:
            masks.add(x, mask)

        def step_back(node: Tensor, g: Value) -> Shares:
            if node is root:
                return [(position, seed) for position, (_, seed, _) in enumerate(seeds)]
            if not forward.owns(node):
                return []
            return masks.pull_back(node, g) if self.careful else pull_back(node, g, self.within)

        flows = {}
        for x, g in walk(root, None, step_back).items():
            if x is root or (x.op is not None and forward.owns(x)):
                continue
            if x not in forward.sources and not forward.owns(x):
                raise refusals.run_eagerly("switches requires_grad on after a scan has used it")
            reach = masks.reach[x] if self.careful else None
            flows[x] = g, None if reach is None else dense(reach) != 0
        return flows


#: Joins the results of a step, so that one walk starts from them all.
_ROOT = Primitive("step", calls.identity_of, calls.identity_of, "scan", "step")
