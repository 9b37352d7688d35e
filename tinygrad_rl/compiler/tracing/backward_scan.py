"""The gradient of a compiled scan: a scan in the other direction, that walks back over the body."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import method_calls, refusals
from tinygrad_rl.compiler.tracing.bodies import Body, BodyLink, Cotangents, Port
from tinygrad_rl.compiler.tracing.layered import Layers
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.backward import Shares, pull_back, walk
from tinygrad_rl.core.masks import Masks
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.operation import Operand, Params, Primitive, Rule, Value
from tinygrad_rl.ops.indexing import Index, SparseGradient, dense, scatter

#: A node, a gradient for it, and flags for the elements that reach the result, or None for all.
Flow = tuple[Any, Value, Value]
Later = Callable[[], Value]


class ScanPrimitive(Primitive):
    """The operation of a scan's node. It counts as selecting, since a last carry may go unused."""

    __slots__ = ("body", "positions")

    def __init__(self, body: Body, inputs: Sequence[Tensor]) -> None:
        super().__init__(
            "scan", method_calls.identity_of, method_calls.identity_of, "scan", "scan", selects=True
        )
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
        self._nexts, self._ys, self._finals = list[Value](), list[Value](), list[Value]()

    def shares(self) -> list[Flow]:
        """Return the share and the mask of each input of the forward scan."""
        forward, body = self.forward, self.body
        links = [forward.links[k] for k in self.live]
        starts = [self._carried(forward.links[k], self.of_finals.get(k)) for k in self.live]
        with body.tape.inside(body.scan):
            found = [[self._carry(x) for x in start] for start in starts]
            seeds = [
                (link.next, parts[0], parts[1] if self.careful else None)
                for link, parts in zip(links, found, strict=True)
                if link.next in self.within
            ]
            for (node, axis), g, mask in self.of_stacks:
                row = body.row(as_tensor(g) if self.differentiable else g, axis)
                seeds.append((node, row, None if mask is None else body.row(mask, axis)))
            flows = self._walk(seeds)

            # What leaves the loop is given as functions, to call once it is closed.
            leaving: list[tuple[Any, list[Later]]] = []
            for link in links:
                lasts = [self._last(x) for x in self._carried(link, flows.get(link.leaf))]
                if link.start is not None and link.leaf in flows:
                    leaving.append((link.start, lasts))
            for x, (outer, axis) in forward.sources.items():
                parts = [part for part in flows.get(x, ()) if part is not None]
                if parts:
                    later = [self._sum(v) if axis is None else self._rows(v, axis) for v in parts]
                    leaving.append((outer, later))
        self._finals = body.close(self._nexts, self._ys, ScanPrimitive)
        return [(x, g(), mask[0]() if mask else None) for x, (g, *mask) in leaving]

    def _last(self, following: Value) -> Later:
        """Give the next carry in turn its next value."""
        position = len(self._nexts)
        self._nexts.append(following)
        return lambda: self._finals[position]

    def _rows(self, row: Value, axis: int) -> Later:
        """Keep a value from every step, along an axis."""
        self._ys.append(row := dense(row))
        return lambda: np.moveaxis(self.body.stacked(row), 0, axis)

    def _sum(self, term: Value) -> Later:
        """Add up a value over the steps."""
        if type(term) is SparseGradient:
            return self._sparse_sum(term)
        layers = Layers.of(term)
        zeros = np.zeros(*layers.type[:2])
        start = functools.reduce(lambda x, level: level.batch(x), layers.levels[::-1], zeros)
        return self._last(self.body.carry(start, layers.tracking) + term)

    def _sparse_sum(self, term: SparseGradient) -> Later:
        """Keep the updates for ``table[i]``, so that a step does not cost as much as the table."""
        parts = [] if term.rest is None else [self._sum(term.rest)]
        for update, index in zip(term.updates, term.indices, strict=True):
            places = [k for k, part in enumerate(index) if type(part) is not slice]
            picks = [index[k] for k in places]
            if _are_positions(picks) and places[-1] - places[0] < len(places):
                shape = np.broadcast_shapes(*map(np.shape, picks))
                rows = [self._rows(np.broadcast_to(x, shape), 0) for x in picks]
                updates = self._rows(update, places[0])
                parts.append(functools.partial(_scattered, updates, index, places, rows, term))
            else:
                parts.append(self._sum(SparseGradient(update, index, term).dense()))
        return lambda: functools.reduce(operator.add, [part() for part in parts])

    def _carried(self, link: BodyLink, flow: tuple[Value, Value] | None) -> list[Value]:
        """Return a carry's gradient, and its mask if there are masks, in one form for all steps."""
        node: Any = link.next if link.leaf is None else link.leaf
        g, mask = flow or (np.zeros(node.shape, node.dtype), np.zeros(node.shape, bool))
        parts = [g, np.ones(node.shape, bool) if mask is None else dense(mask) != 0][
            : 1 + self.careful
        ]
        for flag in self.examples:
            parts = [np.where(flag, x, x) for x in parts]
        return [as_tensor(parts[0]), *parts[1:]] if self.differentiable else parts

    def _carry(self, start: Value) -> Value:
        tracking = [True] * len(Layers.of(start).tensors) if isinstance(start, Tensor) else None
        return self.body.carry(start, tracking)

    def _walk(self, seeds: list[Flow]) -> dict[Any, tuple[Value, Value]]:
        """Walk back over one step. Return the gradient and the mask wherever the walk ends."""
        forward, inputs = self.forward, tuple([x for x, _, _ in seeds])
        root = new_node(None, _ROOT, inputs, [x._array for x in inputs])
        masks = Masks(root, None, self.within, self.differentiable)
        for x, _, mask in seeds:
            masks.add(x, mask)

        sparse: dict[Tensor, Value] = {}

        def step_back(node: Tensor, g: Value) -> Shares:
            if node is root:
                return [(position, seed) for position, (_, seed, _) in enumerate(seeds)]
            if not forward.owns(node):
                return []
            shares = masks.pull_back(node, g) if self.careful else pull_back(node, g, self.within)
            for position, share in shares:  # the walk would write these out
                if not forward.owns(x := node.inputs[position]) and type(share) is SparseGradient:
                    sparse[x] = sparse[x] + share if x in sparse else share
            return [
                x
                for x in shares
                if type(x[1]) is not SparseGradient or forward.owns(node.inputs[x[0]])
            ]

        flows, grads = {}, walk(root, None, step_back)
        for x, share in sparse.items():
            grads[x] = share + grads.get(x)
        for x, g in grads.items():
            if x is root or (x.op is not None and forward.owns(x)):
                continue
            if x not in forward.sources and not forward.owns(x):
                raise refusals.run_eagerly("switches requires_grad on after a scan has used it")
            flows[x] = g, masks.reach[x] if self.careful else None
        return flows


def _are_positions(parts: list[Any]) -> bool:
    """Tell integers that change from step to step, with no None, Ellipsis or mask among them."""
    kinds = {"i" if type(x) is int else getattr(x, "dtype", np.dtype(bool)).kind for x in parts}
    return kinds <= {"i", "u"} and any(isinstance(x, Operand) for x in parts)


def _scattered(
    updates: Later, index: Index, places: list[int], rows: list[Later], like: SparseGradient
) -> Value:
    whole = (*index[: places[0]], *[row() for row in rows], *index[places[-1] + 1 :])
    return scatter(updates(), indices=(whole,), shape=like.shape)


#: Joins the results of a step, so that one walk starts from them all.
_ROOT = Primitive("step", method_calls.identity_of, method_calls.identity_of, "scan", "step")
