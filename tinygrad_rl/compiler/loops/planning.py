"""Deciding where each array lives, and what can be updated in place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tinygrad_rl.compiler.loops.fusion import Kernel, fuse, in_step
from tinygrad_rl.compiler.loops.ir import SOURCES, Op, View, whole
from tinygrad_rl.compiler.loops.lowering import Lowering
from tinygrad_rl.compiler.loops.matmuls import factors_of
from tinygrad_rl.compiler.tracing.program import Node, Type
from tinygrad_rl.compiler.tracing.state import label_of
from tinygrad_rl.compiler.tracing.trace import Trace

#: From this many bytes on, copying an array takes longer than binding a NumPy call to it anew.
_LARGE = 2**16


@dataclass(eq=False)
class Allocation:
    """Memory that the generated function is given."""

    #: A port is an argument or a result, whose address changes from call to call.
    role: Literal["port", "slot", "constant", "scratch", "control"]
    label: str
    type: Type
    #: The Slot, the constant's array, or where the scratch starts.
    place: Any = None
    #: Whether nothing reads it during a scan, so that only the last row has to write it.
    last_row_only: bool = False

    @property
    def size(self) -> int:
        """The bytes that it takes, up to the start of the next aligned buffer."""
        size = math.prod(self.type.shape) * self.type.dtype.itemsize
        return 8 if size <= 8 else -(-size // 64) * 64


class MemoryPlan:
    """A trace's kernels in order, and the buffer of each op that is kept in memory."""

    def __init__(self, trace: Trace) -> None:
        lowering = Lowering(trace.nodes)
        self._program, views = lowering.program, lowering.views
        self.buffers: dict[Op, Allocation] = {}
        self.ports = [Allocation("port", node.label, node.type) for node in trace.arguments]
        for argument, port in zip(trace.arguments, self.ports, strict=True):
            self.buffers[views[argument].op] = port
        given: dict[Hashable, Op] = {}
        for slot, node in trace.reads:
            if isinstance(node, Node):
                given[slot.key] = views[node].op
                self.buffers[views[node].op] = Allocation("slot", node.label, node.type, slot)
        self._keep_ports_from_numpy(math.inf if trace.writes else _LARGE)

        targets: dict[Op, Allocation] = {}
        #: For each gradient that is kept as a column and a row, the length of the column.
        self.factored: dict[Hashable, int] = {}
        updated = {id(slot.owner) for slot, _ in trace.writes if slot.name == "_array"}
        for slot, node in trace.writes:
            if isinstance(node, Node) and views[node] != whole(given.get(slot.key, _NOTHING)):
                view = views[node]
                is_spent = slot.name == "_grad" and id(slot.owner) in updated
                if (
                    is_spent
                    and slot.key not in given
                    and (factors := factors_of(self._program, view))
                ):
                    self.factored[slot.key], view = view.op.shape[0], factors
                buffer = Allocation(
                    "slot", label_of(slot), node.type._replace(shape=view.shape), slot
                )
                targets[self._maker_of(view, targets)] = buffer
        taken = {*targets, *self._shared}
        for result in trace.results:
            self.ports.append(Allocation("port", "result", result.node.type))
            maker = self._maker_of(views[result.node], taken)
            targets[maker] = self.ports[-1]
            taken.add(maker)

        self.kernels = fuse(self._program.ops, targets)
        self._readers: dict[Op, list[tuple[int, bool]]] = defaultdict(list)
        for number, kernel in enumerate(self.kernels):
            for op in kernel.ops:
                for position, view in enumerate(op.inputs):
                    self._readers[view.op].append((number, in_step(op, position)))
        self._place_targets(targets, given)
        self.scratch_bytes = self._place_others()

    def _keep_ports_from_numpy(self, below: float) -> None:
        """Give NumPy calls copies of the ports below some size, so that they can be bound once.

        Binding runs Python code, where Ctrl-C could stop a step that has changed half its weights.
        """

        def is_copied(op: Op) -> bool:
            return math.prod(op.shape) * op.dtype.itemsize < below

        program, ops = self._program, self._program.ops
        self._shared: set[Op] = set()
        copies: dict[Op, Op] = {}
        program.ops = []
        for op in ops:
            if op.kind == "numpy":
                for view in op.inputs:
                    buffer = self.buffers.get(view.op)
                    is_port = buffer is not None and buffer.role == "port"
                    if is_port and is_copied(view.op) and view.op not in copies:
                        copies[view.op] = program.copy(whole(view.op)).op
                op.inputs = tuple([x._replace(op=copies.get(x.op, x.op)) for x in op.inputs])
                self._shared |= set(filter(is_copied, [op, *[view.op for view in op.inputs]]))
            program.ops.append(op)

    def _maker_of(self, view: View, taken: Container[Op]) -> Op:
        """Return an op whose own array is the view, so that it can write straight to a target."""
        op = view.op
        if op.kind in SOURCES or op in taken or not view.is_whole():
            copy = self._program.contiguous(view).op
            is_new = copy is not op and copy not in taken
            return copy if is_new else self._program.copy(view).op
        return op

    def _place_targets(self, targets: dict[Op, Allocation], given: dict[Hashable, Op]) -> None:
        """Write a slot in place if no later kernel can fail or needs the old value; else copy."""
        number_of = {op: number for number, kernel in enumerate(self.kernels) for op in kernel.ops}
        safe_from = max((k + 1 for k, x in enumerate(self.kernels) if x.may_fail()), default=0)
        for op, buffer in targets.items():
            number, in_place = number_of[op], True
            if buffer.role == "slot":
                old = given.get(buffer.place.key)
                in_place = number >= safe_from and all(
                    reader < number or (reader == number and fusable and op.kind == "map")
                    for reader, fusable in self._readers.get(old or _NOTHING, ())
                )
                if old is not None and self.buffers[old].type == buffer.type:
                    buffer = self.buffers[old]
                elif old is None and not safe_from and op.kind == "map":
                    buffer.last_row_only = all(k == number for k, _ in self._readers.get(op, ()))
            if not in_place:
                op, source = self._program.copy(whole(op)).op, op
                self._readers[source].append((len(self.kernels), False))
                self.kernels.append(Kernel([op], op.shape))
            self.buffers[op] = buffer

    def _place_others(self) -> int:
        """Give scratch memory to what passes between kernels, and reuse it. Return the total."""
        free: dict[int, list[int]] = defaultdict(list)
        ending: dict[int, list[Allocation]] = defaultdict(list)
        total = 0
        for number, kernel in enumerate(self.kernels):
            for op in kernel.ops:
                for source in (view.op for view in op.inputs):
                    if source.kind in ("constant", "literal") and source not in self.buffers:
                        like = Type(source.shape, source.dtype)
                        self.buffers[source] = Allocation(
                            "constant", "constant", like, source.detail
                        )
                last = max((reader for reader, _ in self._readers.get(op, ())), default=number)
                is_passed_on = op.kind == "map" or op is not kernel.root
                if op in self.buffers or (is_passed_on and last == number):
                    continue
                buffer = self.buffers[op] = Allocation("scratch", "t", Type(op.shape, op.dtype))
                if free[buffer.size]:
                    buffer.place = free[buffer.size].pop()
                else:
                    buffer.place = total + -total % min(buffer.size, 64)
                    total = buffer.place + buffer.size
                ending[last].append(buffer)
            for buffer in ending.pop(number, ()):
                free[buffer.size].append(buffer.place)
        return total


_NOTHING = Op("given", (), np.dtype(bool))
