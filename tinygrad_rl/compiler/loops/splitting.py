"""Splitting the kernels of a large step into parts, such as a few examples of the batch each.

Kernels whose parts need only the same part of one another form a group, which runs part by part.
What passes between them then stays in the cache, and threads can take parts with no waiting between
kernels. Parts depend on shapes alone, so results are the same on any number of threads.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from tinygrad_rl.compiler.loops.fusion import Kernel
from tinygrad_rl.compiler.loops.gathering import base_of
from tinygrad_rl.compiler.loops.ir import Op, View, whole
from tinygrad_rl.compiler.loops.strides import Shape

MOST_PARTS, MOST_THREADS = 32, 8
#: The least ``Kernel.work`` of a step that is split, of a group, and of a kernel that begins one.
LEAST_WORK = 2**23, 2**19, 2**15
#: A group ends rather than have fewer parts than this.
_ENOUGH_PARTS = 4
#: A group ends when this many kernels wait for it, so that planning takes linear time.
_MOST_WAITING = 300


class Cut(NamedTuple):
    """A way to split a kernel: along one axis of its loops."""

    axis: int
    length: int
    #: Whether the axis is summed over, so that each part has a result of its own to be added up.
    is_summed: bool
    #: How far each array moves on for one step along the axis.
    steps: dict[Op, int]
    #: The arrays of which a part touches more than its own share.
    shared: set[Op]
    #: The work that each part repeats.
    overhead: int


def _cuts(kernel: Kernel) -> list[Cut]:
    """Return the ways to split a kernel, the cheapest first."""
    first, root, alone = kernel.ops[0], kernel.root, len(kernel.ops) == 1
    axes: list[tuple[int, bool]] = []
    if first.kind == "matmul":
        axes = [(0, False), *[(len(first.shape) - 1, True)] * alone]
    elif root.kind == "reduce" and kernel.shape:
        axes = [(0, root.detail[1][0])]
        if alone and root.detail[1] == (True, False):  # or a total of parts would be split again
            axes = [*axes * (kernel.shape[0] > MOST_PARTS), (1, False)]
    elif root.kind in ("map", "transpose") or (root.kind == "assemble" and _fills_by_rows(root)):
        axes = [(0, False)] * bool(root.shape and math.prod(root.shape))
    cuts = [cut for axis, is_summed in axes if (cut := _cut(kernel, axis, is_summed))]
    if first.kind == "matmul" and first.inputs[0].size > 4 * math.prod(first.shape[:-1]) ** 2:
        return cuts[::-1]  # only a part of so long a sum fits in the cache
    return sorted(cuts, key=lambda cut: cut.overhead)


def _fills_by_rows(op: Op) -> bool:
    """Tell whether each row of an assembled array comes from the same row of each piece."""
    pieces, length = op.detail[1], op.shape[:1]
    if base_of(op) or any(piece.scattered for piece in pieces):
        return False
    places = [View(op, x.shape, *piece[:2]) for x, piece in zip(op.inputs, pieces, strict=True)]
    return all(x.shape and x.shape[:1] == length and _keeps_to_its_share(x, 0) for x in places)


def _keeps_to_its_share(x: View, axis: int) -> bool:
    spans = [(n - 1) * s for k, (n, s) in enumerate(zip(*x[1:3], strict=True)) if k != axis]
    low, high = (x.offset + sum(extreme(0, span) for span in spans) for extreme in (min, max))
    step = x.strides[axis]
    return step * x.shape[axis] == math.prod(x.op.shape) and low >= 0 and high < step


def _cut(kernel: Kernel, axis: int, is_summed: bool) -> Cut | None:
    root, length = kernel.root, kernel.ops[0].inputs[0].shape[axis]
    steps = {op: math.prod(op.shape) // length for op in kernel.ops}
    shared = {op.inputs[0].op for op in kernel.ops if op.detail == "take"}
    repeated = {root: 4 * math.prod(root.shape)} if is_summed else {}
    for view in (view for op in kernel.ops for view in op.inputs):
        step = view.strides[axis]
        if length < 2 or step < 0 or steps.setdefault(view.op, step) != step:
            return None
        if not _keeps_to_its_share(view, axis):
            shared.add(view.op)
            repeated[view.op] = view.axes([k for k in view.varying() if k != axis]).size
    return Cut(axis, length, is_summed, steps, shared, sum(repeated.values()))


def _resized(shape: Shape, axis: int, count: int) -> Shape:
    return (*shape[:axis], count, *shape[axis + 1 :])


@dataclasses.dataclass(eq=False)
class Group:
    """Kernels that run part by part. All are cut into the same slices, and a part has several."""

    cuts: dict[Kernel, Cut] = dataclasses.field(default_factory=dict)
    made: set[Op] = dataclasses.field(default_factory=set)
    shared: set[Op] = dataclasses.field(default_factory=set)
    work: int = 0
    slices: int = 0
    slices_in_part: int = 0
    parts: int = 0

    def admits(self, kernel: Kernel, cut: Cut, replaced: Mapping[Op, Op | None]) -> bool:
        """Tell whether a kernel can join, with no race between parts and at little cost."""
        slices = math.gcd(self.slices, cut.length)
        wanted = min(_ENOUGH_PARTS, max(self.slices, cut.length) if self.cuts else cut.length)
        return (
            self.made.isdisjoint(cut.shared)
            and self.shared.isdisjoint(map(replaced.get, kernel.ops))
            and (slices >= wanted or slices == self.slices)
            and _ENOUGH_PARTS * cut.overhead <= max(kernel.work // 4, self.work // 50)
        )

    def add(self, kernel: Kernel, cut: Cut) -> None:
        """Take a kernel in."""
        self.cuts[kernel], self.slices = cut, math.gcd(self.slices, cut.length)
        self.made.update(kernel.ops)
        self.shared |= cut.shared
        self.work += kernel.work

    def close(self) -> list[Kernel]:
        """Decide on the parts. Return the new kernels, which add up the results of the parts."""
        overhead = sum(cut.overhead for cut in self.cuts.values()) + 1000 * len(self.cuts)
        most = min(max(self.work // (16 * overhead), _ENOUGH_PARTS), MOST_PARTS, self.slices)
        even = [n for n in range(2, most + 1, 2) if self.slices % n == 0 and 3 * n > most]
        self.slices_in_part = math.ceil(self.slices / max(even, default=most))
        self.parts, totals = math.ceil(self.slices / self.slices_in_part), []
        for kernel, cut in self.cuts.items():
            if cut.is_summed:
                root, shape = kernel.root, (self.parts, math.prod(kernel.root.shape))
                kernel.ops[-1] = each = dataclasses.replace(root, shape=shape[:1] + root.shape)
                function = root.detail[0] if root.kind == "reduce" else "add"
                root.kind, root.detail, root.shape = "reduce", (function, (True, False)), shape[1:]
                root.inputs = (whole(each, shape),)
                totals.append(Kernel([root], shape))
        return totals

    def step(self, kernel: Kernel, op: Op) -> int:
        """Return how many elements further on each part finds an array."""
        cut = self.cuts[kernel]
        if cut.is_summed and op is kernel.root:
            return math.prod(op.shape[1:])
        return cut.steps[op] * cut.length // self.slices * self.slices_in_part

    def part_of(self, kernel: Kernel, slices: int) -> Kernel:
        """Return the kernel that does the first slices of one, with new ops in place of its own."""
        cut = self.cuts[kernel]
        count, new = cut.length // self.slices * slices, dict[Op, Op]()
        for op in kernel.ops:
            is_total = cut.is_summed and op is kernel.root
            inputs = [
                x._replace(op=new.get(x.op, x.op), shape=_resized(x.shape, cut.axis, count))
                for x in op.inputs
            ]
            shape = op.shape[1:] if is_total else _resized(op.shape, 0, count)
            new[op] = dataclasses.replace(op, shape=shape, inputs=tuple(inputs))
        return Kernel(list(new.values()), kernel.shape and _resized(kernel.shape, cut.axis, count))


def split(
    kernels: list[Kernel], replaced: Mapping[Op, Op | None]
) -> tuple[list[Kernel], dict[Kernel, Group]]:
    """Return the kernels in a new order, and the group of each that has one.

    A group grows until a large kernel cannot join. Small ones go before it, or wait until after it.
    Some ops may be written over an old value, as ``replaced`` says.
    """
    if sum(kernel.work for kernel in kernels) < LEAST_WORK[0]:
        return kernels, {}
    queue, done, groups = collections.deque(kernels), list[Kernel](), dict[Kernel, Group]()
    while queue:
        group, waiting = _next_group(queue, done, replaced)
        done += group.cuts
        if group.work >= LEAST_WORK[1] and group.cuts:
            groups |= dict.fromkeys(group.cuts, group)
            waiting[:0] = group.close()
        queue.extendleft(reversed(waiting))
    return done, groups


def _next_group(
    queue: collections.deque[Kernel], done: list[Kernel], replaced: Mapping[Op, Op | None]
) -> tuple[Group, list[Kernel]]:
    """Take kernels from the queue into a group, or before it. Return it, and those that wait."""
    group, waiting, unknown = Group(), list[Kernel](), set[Op]()
    keeps_order = False
    while queue and len(waiting) < _MOST_WAITING:
        kernel = queue.popleft()
        reads = {view.op for op in kernel.ops for view in op.inputs}
        # What has an effect, can fail or overwrites a value must not overtake another such kernel.
        is_ordered = kernel.root.kind in ("check", "draw", "numpy", "scan", "stack")
        writes = not replaced.keys().isdisjoint(kernel.ops)
        is_ready = reads.isdisjoint(unknown) and not (keeps_order and (is_ordered or writes))
        is_free, is_small = is_ready and reads.isdisjoint(group.made), kernel.work < LEAST_WORK[2]
        cuts = _cuts(kernel) if is_ready and not (is_free and is_small) else []
        if cut := next((x for x in cuts if group.admits(kernel, x, replaced)), None):
            group.add(kernel, cut)
            unknown.update([kernel.root] * cut.is_summed)
        elif not group.cuts or (is_free and not (cuts or writes or kernel.root.kind == "scan")):
            done.append(kernel)
        else:
            waiting.append(kernel)
            unknown.update(kernel.ops)
            keeps_order |= is_ordered or writes
            if kernel.root.kind == "scan" or (not is_small and 8 * kernel.work > group.work):
                break
    return group, waiting
