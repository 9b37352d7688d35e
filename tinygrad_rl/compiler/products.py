"""Matrix products: which way to compute each, and the code of a tile that stays in registers."""

import math

import numpy as np

from tinygrad_rl.compiler.loops import SMALLEST_BLOCK, Op, Program, View, whole
from tinygrad_rl.compiler.nests import Code, position, vector_width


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


def lower_product(program: Program, a: View, b: View, shape: tuple[int, ...]) -> View:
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


def _product(program: Program, a: View, b: View) -> View:
    (*batch, m, k), n = a.shape, b.shape[-1]
    if k == 1:
        return program.map("multiply", a.dtype, a, b)
    if n == 1 and m > 1:
        return _flipped(_product(program, _flipped(b), _flipped(a)))
    if m == 1 and (n == 1 or (b.strides[-2] == 1 and k >= SMALLEST_BLOCK)):  # a dot for each column
        terms = program.map("multiply", a.dtype, a, _flipped(b))
        return program.reduce("add", terms, [len(batch) + 1], (*batch, 1, n))
    # Tiles run along rows of b. Work on the transposed product where that moves less, or where
    # rows so short would leave most lanes idle.
    moves = 0 if b.strides[-1] == 1 else k * n
    moves_flipped = m * n + (0 if a.strides[-2] == 1 else m * k)
    if m >= 16 and (moves_flipped < moves or (n < 8 and a.strides[-2] == 1 and k >= 16)):
        return _flipped(_tiled(program, _flipped(b), _flipped(a)))
    return _tiled(program, a, b)


def _tiled(program: Program, a: View, b: View) -> View:
    if b.strides[-1] != 1:
        b = program.contiguous(b)
    shape = (*a.shape[:-1], b.shape[-1])
    return program.add(Op("matmul", shape, a.dtype, (a, b)), ())


def _best_tile(m: int, vectors: int, registers: int) -> tuple[int, int]:
    """Return the rows and vectors of the tile that takes the fewest cycles for a whole product."""

    def cycles(tile: tuple[int, int]) -> float:
        rows, across = tile
        tiles = math.ceil(m / rows) * math.ceil(vectors / across)
        # Two multiply-adds or two loads start in each cycle, and a sum waits four for the last.
        return tiles * (max(rows * across / 2, (rows + across) / 2, 4) + (rows + across) / 8)

    fitting = [
        (rows, across)
        for across in range(1, min(vectors, 12) + 1)
        for rows in range(1, min(m, 12) + 1)
        if rows * across + (across if rows > 1 else 1) + 1 < registers
    ]
    return min(fitting, key=cycles)


def write_product(code: Code, op: Op) -> None:
    """Write the loops of a product. A tile at an edge overlaps its neighbour, and is not cut."""
    a, b = op.inputs
    (*batch, m, k), n = a.shape, b.shape[-1]
    width = vector_width(n, op.dtype.itemsize, code.processor.vector_bytes)
    rows, across = _best_tile(m, math.ceil(n / width), code.processor.registers)
    columns = min(across * width, n)
    shifts = [max(0, min(v * width, columns - width)) for v in range(across)]
    cells = [(r, v) for r in range(rows) for v in range(across)]
    outer = [f"n{axis}" for axis in range(len(batch))]

    def at(view: View, row: str, column: str, down: int = 0, right: int = 0) -> str:
        offset = view.offset + down * view.strides[-2] + right
        return f"{code.buffer(view.op)}[{position([*outer, row, column], view.strides, offset)}]"

    for name, count in zip(outer, batch, strict=True):
        code.open(f"for {name} in range({count}):")
    code.open(f"for lane in lanes({min(n, width)}, {width}):")
    code.open_blocks("left", n, columns)
    code.add("j = left + lane")
    code.open_blocks("i", m, rows)
    code.add(" = ".join(f"c{r}_{v}" for r, v in cells) + f" = {op.dtype}(0)")
    code.open(f"for k in range({k}):")
    for v, shift in enumerate(shifts):
        code.add(f"b{v} = {at(b, 'k', 'j', right=shift)}")
    for r in range(rows):
        code.add(f"a{r} = {at(a, 'i', 'k', down=r)}")
        for v in range(across):
            code.add(f"c{r}_{v} = multiply_add(a{r}, b{v}, c{r}_{v})")
    code.close()
    for r, v in cells:
        code.add(f"{at(whole(op), 'i', 'j', r, shifts[v])} = c{r}_{v}")
