"""Matrix products: which way to compute each. ``tiles.py`` writes their loops."""

import math

import numpy as np

from tinygrad_rl.compiler.loops.gathering import assemble
from tinygrad_rl.compiler.loops.ir import (
    SMALLEST_BLOCK,
    SOURCES,
    Block,
    LoopProgram,
    Op,
    View,
    outer_factors,
)


def suits_blas(a: View, b: View) -> bool:
    """Tell whether a product is better left to NumPy.

    BLAS blocks a large one for the caches, and can use several cores. A thin one gains little.
    """
    if a.dtype.kind != "f" or not (a.size and b.size):
        return True
    m = math.prod(a.shape[:-1] if len(b.shape) <= 2 else a.shape[-2:-1])
    k, n = a.shape[-1], b.shape[-1] if len(b.shape) > 1 else 1
    thinnest = min(m, k, n)
    return k > 1 and m * k * n > (2**21 if thinnest == 1 else 2**22 if thinnest >= 128 else 2**23)


def lower_product(program: LoopProgram, a: View, b: View, shape: tuple[int, ...]) -> View:
    """Return ``a @ b``, which has a given shape."""
    if len(b.shape) == 1:
        b = program.reshape(b, (*b.shape, 1))
    if len(b.shape) == 2 or len(a.shape) == 1:
        a = program.reshape(a, (a.size // a.shape[-1], a.shape[-1]))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.broadcast(batch + a.shape[-2:]), b.broadcast(batch + b.shape[-2:])
    return program.reshape(_product(program, a, b), shape)


def _flipped(x: View) -> View:
    rank = len(x.shape)
    return x.axes([*range(rank - 2), rank - 1, rank - 2])


def _product(program: LoopProgram, a: View, b: View) -> View:
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k == 1:
        return program.map("multiply", a.dtype, a, b)
    if n == 1 and m > 1:
        return _flipped(_product(program, _flipped(b), _flipped(a)))
    if m == 1 and (n == 1 or (b.strides[-2] == 1 and k >= SMALLEST_BLOCK)):
        return _dots(program, a, _flipped(b))
    if m >= 8 and n <= 4 and k >= 16 * n and a.strides[-1] == 1:  # a tile would idle most lanes
        return _dots(program, a, program.contiguous(_flipped(b)))
    # Tiles run along rows of b. Work on the transposed product where that moves less, or where
    # rows so short would leave most lanes idle.
    moves = 0 if b.strides[-1] == 1 else k * n
    moves_flipped = m * n + (0 if a.strides[-2] == 1 else m * k)
    if m >= 16 and (moves_flipped < moves or (n < 8 and a.strides[-2] == 1 and k >= 16)):
        return _flipped(_tiled(program, _flipped(b), _flipped(a)))
    return _tiled(program, a, b)


def _dots(program: LoopProgram, rows: View, columns: View) -> View:
    """Return the dot product of each row with each column, both given along the last axis."""
    (*batch, m, k), n = rows.shape, columns.shape[-2]
    rows, columns = (
        program.reshape(rows, (*batch, m, 1, k)),
        program.reshape(columns, (*batch, 1, n, k)),
    )
    terms = program.map("multiply", rows.dtype, rows, columns)
    return program.reduce("add", terms, [len(batch) + 2], (*batch, m, n))


def _tiled(program: LoopProgram, a: View, b: View) -> View:
    if b.strides[-1] != 1:
        b = program.contiguous(b)
    shape = (*a.shape[:-1], b.shape[-1])
    return program.add(Op("matmul", shape, a.dtype, (a, b)), ())


def stack_rows(program: LoopProgram, block: Block) -> None:
    """Make one product of those that multiply single rows by the same matrix.

    It reads the matrix once, and no sum waits for its last update. A later product can join the
    first only if its row is known by then.
    """
    place = {op: -1 if op.kind in SOURCES else k for k, op in enumerate(block.ops)}
    groups: dict[View, list[Op]] = {}
    for op in block.ops:
        if op.kind == "matmul" and op.shape[:-1] == (1,) and op.inputs[0].op.block is block:
            row, matrix = op.inputs
            group = groups.setdefault(matrix, [])
            if not group or place[row.op] < place[group[0]]:
                group.append(op)
    starts = {group[0]: group for group in groups.values() if len(group) > 1}
    ops, block.ops = block.ops, []
    for op in ops:
        if group := starts.get(op, []):
            rows, (k, n) = [member.inputs[0] for member in group], op.inputs[1].shape
            indices = [(slice(i, i + 1),) for i in range(len(rows))]
            stacked = assemble(program, (len(rows), k), "set", rows, indices, "")
            assert stacked is not None
            product = _tiled(program, stacked, op.inputs[1])
            for i, member in enumerate(group):  # each becomes a copy, which its users can fuse
                member.kind, member.detail, member.shape = "map", "cast", (n,)
                member.inputs = (View(product.op, (n,), (1,), i * n),)
        block.ops.append(op)


def factors_of(program: LoopProgram, x: View) -> View | None:
    """Return a column and a row, end to end, if a large array is their outer product.

    The gradient of a weight on one example is such an array. Few read it once the weight has been
    updated, and writing it out would take as long as the update.
    """
    if x.size < 1024 or not (parts := outer_factors(x)):
        return None
    m, n = x.op.shape
    return assemble(program, (m + n,), "set", parts, [(slice(m),), (slice(m, None),)], "")
