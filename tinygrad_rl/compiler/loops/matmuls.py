"""Matrix products: which way to compute each. ``tiles.py`` writes their loops.

A "matmul" op is out[*outer, j] = Σ a[*outer, *summed] · b[*outer, *summed, j]. Rows are outer axes
along which b repeats. Vectors run along j, so a may have any strides, as the windows of a
convolution do.
"""

import math
from collections.abc import Sequence

import numpy as np

from tinygrad_rl.compiler.loops.building import SMALLEST_BLOCK, LoopProgram, outer_factors
from tinygrad_rl.compiler.loops.gathering import assemble
from tinygrad_rl.compiler.loops.ir import SOURCES, Block, Op, View, whole
from tinygrad_rl.compiler.loops.scanning import stacked
from tinygrad_rl.compiler.loops.strides import (
    Shape,
    common_shape,
    laid_out,
    memory_order,
    merged_shape,
)


def suits_blas(program: LoopProgram, a: View, b: View) -> bool:
    """Tell whether a product is better left to NumPy.

    BLAS copies blocks of the matrices into the cache, which pays if even the smallest is large.
    """
    if a.dtype.kind != "f" or not (a.size and b.size):
        return True
    m = math.prod(a.shape[:-1] if len(b.shape) <= 2 else a.shape[-2:-1])
    k, n = a.shape[-1], b.shape[-1] if len(b.shape) > 1 else 1
    least, middle, most = sorted((m, k, n))
    if least == 1:
        return k > 1 and middle * most > 2**21
    return least >= 32 and least * middle >= 2**17 and _original(program, a) is None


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
    out = math.prod(a.shape[:-1]) * n
    moves, moves_flipped = _moves(program, b, a), out + _moves(program, _flipped(a), b)
    if m >= 16 and (moves_flipped < moves or (n < 8 and a.strides[-2] == 1 and k >= 16)):
        return _flipped(_tiled(program, _flipped(b), _flipped(a)))
    return _tiled(program, a, b)


def _moves(program: LoopProgram, x: View, other: View) -> int:
    """Return how many elements are copied for each product, if vectors run along the rows of x."""
    is_hoisted = x.op.block and other.op.block and x.op.block.depth < other.op.block.depth
    is_ready = is_hoisted or (x.strides[-1] == 1 and _original(program, x) is None)
    return 0 if is_ready else x.axes(x.varying()).size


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
        axes = sorted({*b.varying(), len(b.shape) - 1})
        b = View(program.contiguous(b.axes(axes)).op, b.shape, laid_out(b.shape, axes))
    outer, (k, n) = a.shape[:-1], b.shape[-2:]
    b = View(b.op, (*outer, k, n), (*b.strides[:-2], 0, *b.strides[-2:]), b.offset)
    return program.reshape(_contraction(program, _uncopied(program, a), b, outer), (*outer, n))


def _contraction(program: LoopProgram, a: View, b: View, outer: Shape) -> View:
    """Add the op, with the fewest loops. The axes of a may split those of b."""
    b = b.regrouped((*a.shape, b.shape[-1]))
    rank = next(k for k in range(len(a.shape) + 1) if math.prod(a.shape[:k]) == math.prod(outer))
    outer, summed = (
        merged_shape(a.shape[part], a.strides[part], b.strides[:-1][part]) or (1,)
        for part in (slice(rank), slice(rank, None))
    )
    inputs = a.regrouped(outer + summed), b.regrouped(outer + summed + b.shape[-1:])
    return program.add(Op("matmul", outer + b.shape[-1:], a.dtype, inputs), ())


def _original(program: LoopProgram, x: View) -> View | None:
    """Return the view that x's array is a copy of. A mere transpose is better read as a copy."""
    original = program.originals.get(x.op)
    if original is None or (x.op.kind == "transpose" and original.size <= whole(original.op).size):
        return None
    return original.regrouped()


def _uncopied(program: LoopProgram, x: View) -> View:
    """Return the elements of a reshaped copy where they were before, with x's axes split to fit."""
    original = _original(program, x)
    stored = x.axes([k for k in memory_order(x.strides) if k in x.varying()])
    shape = original and stored.is_whole() and common_shape(stored.shape, original.shape)
    if not (original and shape):
        return x
    steps = original.regrouped(shape).strides
    pieces = list(zip(shape, steps, stored.regrouped(shape).strides, strict=True))
    axes = [
        piece
        for n, stride in zip(x.shape, x.strides, strict=True)
        for piece in [p[:2] for p in pieces if stride <= p[2] < stride * n] or [(n, 0)]
    ]
    lengths, strides = zip(*axes, strict=True)
    return View(original.op, lengths, strides, original.offset)


def summed_batch(program: LoopProgram, x: View, axes: Sequence[int], shape: Shape) -> View | None:
    """Return the sum of a product over some of its outer axes, as one longer product."""
    rank = len(x.shape) - 1
    if x.op.kind != "matmul" or not x.is_whole() or rank in axes or not axes:
        return None
    splits_its_axes = common_shape(x.op.shape, x.shape) == x.axes(x.varying()).shape
    if not splits_its_axes or x.op.shape[-1] != x.shape[-1]:
        return None
    a, b = x.op.inputs
    full = x.shape[:-1] + a.shape[len(x.op.shape) - 1 :]
    kept = [k for k in range(rank) if k not in axes]
    order = [*kept, *sorted(axes), *range(rank, len(full))]
    a, b = a.regrouped(full).axes(order), b.regrouped(full + x.shape[-1:]).axes([*order, len(full)])
    return program.reshape(_contraction(program, a, b, x.axes(kept).shape), shape)


def summed_steps(program: LoopProgram, block: Block, x: View) -> View | None:
    """Return the sum of a product over the steps of a scan, as one product after it."""
    if x.op.block is not block or x.op.kind not in ("matmul", "transpose"):
        return None
    if x.op.kind == "transpose":
        total = summed_steps(program, block, x.op.inputs[0])
        return total and x._replace(op=program.contiguous(total).op)
    rank = len(x.op.shape)
    a, b = (
        stacked(block, y).axes([*range(1, rank), 0, *range(rank, len(y.shape) + 1)])
        for y in x.op.inputs
    )
    return x._replace(op=_contraction(program, a, b, x.op.shape[:-1]).op)


def stack_rows(program: LoopProgram, block: Block) -> None:
    """Make one product of those that multiply single rows by the same matrix.

    It reads the matrix once, and no sum waits for its last update. A later product can join the
    first only if its row is known by then.
    """
    place = {op: -1 if op.kind in SOURCES else k for k, op in enumerate(block.ops)}
    groups: dict[View, list[Op]] = {}
    for op in block.ops:
        is_row = op.kind == "matmul" and op.inputs[0].shape[:-1] == op.shape[:-1] == (1,)
        if is_row and op.inputs[0].op.block is block:
            row, matrix = op.inputs
            group = groups.setdefault(matrix, [])
            if not group or place[row.op] < place[group[0]]:
                group.append(op)
    starts = {group[0]: group for group in groups.values() if len(group) > 1}
    ops, block.ops = block.ops, []
    for op in ops:
        if group := starts.get(op, []):
            rows, (k, n) = [member.inputs[0] for member in group], op.inputs[1].shape[1:]
            indices = [(slice(i, i + 1),) for i in range(len(rows))]
            together = assemble(program, (len(rows), k), "set", rows, indices, "")
            assert together is not None
            product = _tiled(program, together, op.inputs[1].axes([1, 2]))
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
