"""A scan among the loops: its carries, its rows and its stacks, and which of them are needed.

Work that is the same at every step needs no pass of its own to leave the body: ``LoopProgram.add``
puts each op in the innermost block that its inputs come from.
"""

from collections.abc import Iterable

import numpy as np

from tinygrad_rl.compiler.loops.building import LoopProgram
from tinygrad_rl.compiler.loops.ir import BOOL, Block, Carry, Op, View, whole


def row_of(program: LoopProgram, block: Block, xs: View) -> View:
    """Return each step's row of an array. It is the array's own memory, from some place on."""
    row, step = xs.axes(range(1, len(xs.shape))), xs.strides[0]
    if not step or not row.size:
        return row
    spans = [(n - 1) * stride for n, stride in zip(row.shape, row.strides, strict=True)]
    first, size = sum(min(0, span) for span in spans), 1 + sum(map(abs, spans))
    rows = View(xs.op, (block.length, size), (step, 1), xs.offset + first)
    op = program.add(Op("row", (size,), xs.dtype, (rows,), block=block), block).op
    return row._replace(op=op, offset=-first)


def end_scan(program: LoopProgram, block: Block, carries: list[tuple[View, View, View]]) -> None:
    """Add the op that runs a block, given each carry's start and its views in the body."""
    for start, found, following in carries:
        block.carries[found.op] = Carry(program.copy(start, block.parent).op, following)
    block.op = program.add(Op("scan", (), BOOL, (), block, block.parent)).op


def stacked(block: Block, x: View) -> View:
    """Return a view of the body at all steps. What is kept already is not stored again."""
    shape = (block.length, *x.shape)
    if x.op.block is not block:
        return x.broadcast(shape)
    if not x.size:  # it must not name an op of the body, or what is made of it would go there
        return whole(Op("constant", shape, x.dtype, (), np.empty(shape, x.dtype), block.parent))
    if x.op.kind == "row":
        (rows,) = x.op.inputs
        return View(rows.op, shape, (rows.strides[0], *x.strides), rows.offset + x.offset)
    stored = whole(x.op)
    varying = [k for k, stride in enumerate(x.strides) if stride]
    if stored.size > x.axes(varying).size:  # or else all the views of an op share one stack
        stored = x.axes(varying)
        small = tuple([n if k in varying else 1 for k, n in enumerate(x.shape)])
        x = whole(x.op, small).broadcast(x.shape)
    if stored not in block.stacks:
        assert block.parent is not None
        stack = Op("stack", (block.length, stored.size), x.dtype, (), block, block.parent)
        block.parent.ops.insert(block.parent.ops.index(block.op), stack)  # type: ignore[arg-type]
        block.stacks[stored] = stack
    return View(block.stacks[stored], shape, (stored.size, *x.strides), x.offset)


def drop_dead_ops(program: LoopProgram, wanted: Iterable[Op]) -> None:
    """Keep only the ops, carries and stacks that are wanted or have an effect, and their inputs.

    A scan's inputs then become all that its body uses from outside.
    """
    needs: dict[Op, list[Op]] = {}
    for block in program.blocks[1:]:
        assert block.op is not None
        for found, (memory, following) in block.carries.items():
            needs[found], needs[memory] = [memory], [block.op, found, following.op]
        needs |= {stack: [block.op, view.op] for view, stack in block.stacks.items()}
    live: set[Op] = set()
    unvisited = [*wanted, *[op for block in program.blocks for op in block.ops if op.has_effect]]
    while unvisited:
        if (op := unvisited.pop()) not in live:
            live.add(op)
            unvisited += [*[view.op for view in op.inputs], *needs.get(op, ())]
            unvisited += [op.block.op] if op.block and op.block.op else []
    for block in reversed(program.blocks):
        block.ops = [op for op in block.ops if op in live]
        block.carries = {op: carry for op, carry in block.carries.items() if op in live}
        block.stacks = {view: stack for view, stack in block.stacks.items() if stack in live}
        if block.op is not None:
            used = [view.op for op in block.ops for view in op.inputs]
            used += [x for memory, view in block.carries.values() for x in (memory, view.op)]
            used += block.stacks.values()
            block.op.inputs = tuple([whole(x) for x in dict.fromkeys(used) if x.block is not block])
