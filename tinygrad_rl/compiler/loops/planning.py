"""Deciding where each array lives, and what can be updated in place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tinygrad_rl.compiler.loops.fusion import Kernel, fuse, in_step
from tinygrad_rl.compiler.loops.gathering import base_of
from tinygrad_rl.compiler.loops.ir import SOURCES, Block, Op, View, whole
from tinygrad_rl.compiler.loops.lowering import Lowering
from tinygrad_rl.compiler.loops.matmuls import factors_of
from tinygrad_rl.compiler.loops.scanning import drop_dead_ops
from tinygrad_rl.compiler.loops.splitting import MOST_THREADS, Group, split
from tinygrad_rl.compiler.tracing.program import Node, Type
from tinygrad_rl.compiler.tracing.state import label_of
from tinygrad_rl.compiler.tracing.trace import Trace

#: From this many bytes on, copying an array takes longer than binding a NumPy call to it anew.
_LARGE = 2**16
#: For each op, the number of each kernel that reads it, and whether it does so in step.
_Readers: TypeAlias = dict[Op, list[tuple[int, bool]]]


@dataclass(eq=False)
class Allocation:
    """Memory that the generated function is given."""

    #: A port is an argument or a result, whose address changes from call to call.
    #: A row is part of another allocation, and moves on at each step of a scan.
    role: Literal["port", "slot", "constant", "scratch", "control", "row"]
    label: str
    type: Type
    #: The Slot, the constant's array, where the scratch starts, or a view of all the rows.
    place: Any = None
    #: Whether nothing reads it during a scan, so that only the last row has to write it.
    last_row_only: bool = False
    #: Whether it lasts only for one part of a group, so that a thread uses its own for every part.
    is_per_thread: bool = False

    @property
    def size(self) -> int:
        """The bytes that it takes, up to the start of the next aligned buffer."""
        size = math.prod(self.type.shape) * self.type.dtype.itemsize
        return 8 if size <= 8 else -(-size // 64) * 64


class MemoryPlan:
    """A trace's kernels in order, and the buffer of each op that is kept in memory."""

    def __init__(self, trace: Trace) -> None:
        written = [node for _, node in trace.writes if isinstance(node, Node)]
        lowering = Lowering(trace.nodes, written + [result.node for result in trace.results])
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
        top = self._program.blocks[0]
        self._carries = {x.memory for block in self._program.blocks for x in block.carries.values()}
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
                targets[self._maker_of(view, targets, top)] = buffer
        taken = {*targets, *self._shared}
        for result in trace.results:
            self.ports.append(Allocation("port", "result", result.node.type))
            maker = self._maker_of(views[result.node], taken, top)
            targets[maker] = self.ports[-1]
            taken.add(maker)

        drop_dead_ops(self._program, targets)
        self._store_while_reading(targets)
        #: The kernels of each scan's body.
        self.bodies: dict[Block, list[Kernel]] = {}
        self.groups: dict[Kernel, Group] = {}
        self.scratch_bytes = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        old = {op: given.get(x.place.key) for op, x in targets.items() if x.role == "slot"}
        self.kernels = self._schedule(top, targets, old)

    def _keep_ports_from_numpy(self, below: float) -> None:
        """Give NumPy calls copies of the ports below some size, so that they can be bound once.

        Binding runs Python code, where Ctrl-C could stop a step that has changed half its weights.
        """

        def is_copied(op: Op) -> bool:
            return math.prod(op.shape) * op.dtype.itemsize < below

        program, top = self._program, self._program.blocks[0]
        calls = [op for block in program.blocks for op in block.ops if op.kind == "numpy"]
        self._shared: set[Op] = set()
        copies: dict[Op, Op] = {}
        others, top.ops = top.ops, []
        for op in calls:
            for view in op.inputs:
                buffer = self.buffers.get(view.op)
                is_port = buffer is not None and buffer.role == "port"
                if is_port and is_copied(view.op) and view.op not in copies:
                    copies[view.op] = program.copy(whole(view.op)).op
            op.inputs = tuple([x._replace(op=copies.get(x.op, x.op)) for x in op.inputs])
            self._shared |= set(filter(is_copied, [op, *[view.op for view in op.inputs]]))
        top.ops += others

    def _store_while_reading(self, targets: dict[Op, Allocation]) -> None:
        """Have a slot that must wait for a check written by a later loop that reads it anyway.

        A gradient waits so, and the update of its weight reads it.
        """
        top = self._program.blocks[0]
        safe_from = max((k + 1 for k, op in enumerate(top.ops) if op.may_fail), default=0)
        early, later = set(top.ops[:safe_from]), top.ops[safe_from:]
        del top.ops[safe_from:]
        for op in later:
            top.ops.append(op)
            for view in op.inputs if op.kind == "map" else ():
                buffer = targets.get(view.op)
                if buffer and buffer.role == "slot" and view.op in early and view.is_whole():
                    targets[self._program.copy(view).op] = targets.pop(view.op)

    def _maker_of(self, view: View, taken: Container[Op], block: Block) -> Op:
        """Return an op whose own array is the view, so that it can write straight to a target."""
        op = view.op
        if op.block is block and op.kind not in (*SOURCES, "stack") and view.is_whole():
            if op not in taken and op not in self._carries:
                return op
        elif block.parent is None and (copy := self._program.contiguous(view).op) is not op:
            return copy if copy not in taken else self._program.copy(view).op
        return self._program.copy(view, block).op

    def _schedule_body(self, block: Block) -> None:
        """Plan a scan's body, which writes each carry over the old one, and a row of each stack."""
        targets: dict[Op, Allocation] = {}
        old: dict[Op, Op | None] = {}
        for op in block.ops:
            if op.kind == "row":
                self.buffers[op] = Allocation("row", "row", Type(op.shape, op.dtype), op.inputs[0])
        calls = [op for op in block.ops if op.kind == "numpy"]
        taken = {*calls, *[view.op for op in calls for view in op.inputs]}
        for view, stack in block.stacks.items():
            maker = self._maker_of(view, taken, block)
            if view.op.kind == "carry":  # saved first, the carry can be updated in place
                block.ops.remove(maker)
                block.ops.insert(0, maker)
            targets[maker] = Allocation("row", "row", Type(view.shape, view.dtype), whole(stack))
            taken.add(maker)
        for found, (memory, following) in block.carries.items():
            maker = self._maker_of(following, targets, block)
            targets[maker] = self.buffers[found] = self.buffers[memory]
            old[maker] = found
        self.bodies[block] = self._schedule(block, targets, old)

    def _schedule(
        self, block: Block, targets: dict[Op, Allocation], old: dict[Op, Op | None]
    ) -> list[Kernel]:
        """Return a block's kernels, and give its ops memory. Some targets replace an old value."""
        kernels, groups = split(fuse(block.ops, targets), old)
        self.groups |= groups
        readers: _Readers = defaultdict(list)
        for number, kernel in enumerate(kernels):
            for op in kernel.ops:
                for position, view in enumerate(op.inputs):
                    readers[view.op].append((number, in_step(op, position)))
        self._place_targets(kernels, readers, targets, old)
        self._place_others(kernels, readers)
        return kernels

    def _place_targets(
        self,
        kernels: list[Kernel],
        readers: _Readers,
        targets: dict[Op, Allocation],
        replaced: dict[Op, Op | None],
    ) -> None:
        """Write in place if no later kernel needs the old value, or can fail for a slot."""
        number_of = {op: number for number, kernel in enumerate(kernels) for op in kernel.ops}
        safe_from = max((k + 1 for k, x in enumerate(kernels) if x.root.may_fail), default=0)
        for op, buffer in targets.items():
            number, old = number_of[op], replaced.get(op)
            in_place = all(
                reader < number or (reader == number and fusable and op.kind == "map")
                for reader, fusable in readers.get(old or _NOTHING, ())
            )
            if buffer.role != "slot" and (chain := _updates(op, old, readers, number_of, targets)):
                self.buffers |= dict.fromkeys(chain, buffer)
                continue
            if buffer.role == "slot":
                in_place = in_place and number >= safe_from
                if old is not None and self.buffers[old].type == buffer.type:
                    buffer = self.buffers[old]
                elif old is None and not safe_from and op.kind == "map":
                    buffer.last_row_only = all(k == number for k, _ in readers.get(op, ()))
            if not in_place:
                op, source = self._program.copy(whole(op)).op, op
                readers[source].append((len(kernels), False))
                kernels.append(Kernel([op], op.shape))
            self.buffers[op] = buffer

    def _place_others(self, kernels: list[Kernel], readers: _Readers) -> None:
        """Give scratch memory to what passes between kernels, and reuse it."""
        ending: dict[int, list[Allocation]] = defaultdict(list)
        passing: dict[int, list[Allocation]] = defaultdict(list)
        groups = [self.groups.get(kernel) for kernel in kernels]
        ends: dict[Group | None, int] = {
            group: number for number, group in enumerate(groups) if group
        }
        spare: dict[Type, list[Allocation]] = defaultdict(list)
        for number, (kernel, group) in enumerate(zip(kernels, groups, strict=True)):
            for op in kernel.ops:
                for source in (view.op for view in op.inputs):
                    if source.kind in ("constant", "literal") and source not in self.buffers:
                        like = Type(source.shape, source.dtype)
                        self.buffers[source] = Allocation(
                            "constant", "constant", like, source.detail
                        )
                last = max((reader for reader, _ in readers.get(op, ())), default=number)
                is_passed_on = op.kind == "map" or op is not kernel.root
                if op.kind == "scan":
                    self._schedule_body(op.detail)
                elif op in self.buffers or (is_passed_on and last == number):
                    continue
                elif group and last <= ends[group]:
                    like = Type((min(group.parts, MOST_THREADS), group.step(kernel, op)), op.dtype)
                    if not spare[like]:
                        spare[like].append(self._scratch(like, is_per_thread=True))
                        ending[ends[group]] += spare[like]
                    self.buffers[op] = spare[like].pop()
                    passing[last].append(self.buffers[op])
                else:
                    self.buffers[op] = self._scratch(Type(op.shape, op.dtype))
                    # A later part of a group still reads what an earlier one has finished with.
                    ending[ends.get(groups[last], last)].append(self.buffers[op])
            for buffer in passing.pop(number, ()):
                spare[buffer.type].append(buffer)
            if group and number == ends[group]:
                spare.clear()
            for buffer in ending.pop(number, ()):
                self._free[buffer.size].append(buffer.place)

    def _scratch(self, like: Type, *, is_per_thread: bool = False) -> Allocation:
        buffer = Allocation("scratch", "t", like, is_per_thread=is_per_thread)
        if self._free[buffer.size]:
            buffer.place = self._free[buffer.size].pop()
        else:
            buffer.place = self.scratch_bytes + -self.scratch_bytes % min(buffer.size, 64)
            self.scratch_bytes = buffer.place + buffer.size
        return buffer


def _updates(
    op: Op, old: Op | None, readers: _Readers, number_of: dict[Op, int], targets: Container[Op]
) -> list[Op]:
    """Return the edits that lead from a carry to its next value, if none needs a copy."""
    chain = [op]
    while (base := base_of(chain[-1])) and max(readers[base])[0] == number_of[chain[-1]]:
        if base is old:
            return chain
        if base in targets or base not in number_of:
            break
        chain.append(base)
    return []


_NOTHING = Op("given", (), np.dtype(bool))
