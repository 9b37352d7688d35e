"""The loops of a matrix product, which keep a tile of the result in registers."""

import functools
import itertools
import math
from typing import NamedTuple

from tinygrad_rl.compiler.codegen.nests import KernelWriter, position, vector_width
from tinygrad_rl.compiler.loops.ir import Op, View, whole
from tinygrad_rl.compiler.loops.strides import Shape, row_major

#: Rounding piles up in a float32 sum of many more terms.
_MOST_TERMS = 1024
#: The first cache's size, and the distance at which addresses compete for the same few lines.
_CACHE_BYTES, _PERIOD_BYTES = 2**15, 2**12
#: The most that a product keeps on the stack.
_PANEL_BYTES = 2**16


class Accumulator(NamedTuple):
    """One register of a tile. It holds part of a row, or the last few columns of several rows."""

    name: str
    rows: range
    column: int


@functools.lru_cache(maxsize=256)
def _best_tile(rows: Shape, vectors: int, registers: int) -> tuple[Shape, int]:
    """Return the sides of the tile that takes the fewest cycles: along each axis of rows, and in
    vectors. It covers part of one axis, and all of those that follow."""

    def cycles(tile: tuple[Shape, int]) -> float:
        down, across = math.prod(tile[0]), tile[1]
        pairs = zip((*rows, vectors), (*tile[0], across), strict=True)
        tiles = math.prod(math.ceil(n / side) for n, side in pairs)
        # Two multiply-adds or two loads start in each cycle, and a sum waits four for the last.
        return tiles * (max(down * across / 2, (down + across) / 2, 4) + (down + across) / 8)

    sides = [
        (*[1] * axis, side, *rows[axis + 1 :])
        for axis, n in enumerate(rows)
        for side in range(1, (n if n <= 14 else 12) + 1)
    ]
    fitting = [
        (tile, across)
        for across in range(1, min(vectors, 12) + 1)
        for tile in sides
        if (down := math.prod(tile)) <= 14
        and down * across + (across if down > 1 else 1) + 1 < registers
    ]
    return min(fitting, key=cycles)


class Tile:
    """The code of one product. A tile at an edge overlaps its neighbour, and is not cut."""

    def __init__(self, code: KernelWriter, op: Op) -> None:
        self._code, self._op = code, op
        (*outer, n), (a, b) = op.shape, op.inputs
        self._outer = [f"i{axis}" for axis in range(len(outer))]
        self._summed = [f"k{axis}" for axis in range(len(a.shape) - len(outer))]
        self._batch = max((k + 1 for k in range(len(outer)) if b.strides[k]), default=0)
        self._width = width = vector_width(n, op.dtype.itemsize, code.processor.vector_bytes)
        of_rows = (*[1] * self._batch, *outer[self._batch :])
        self._sides, across = _best_tile(of_rows, math.ceil(n / width), code.processor.registers)
        #: How far each row is from the tile's first, along each outer axis.
        self._rows = list(itertools.product(*map(range, self._sides)))
        rows, self._columns = len(self._rows), min(across * width, n)
        shifts = [max(0, min(v * width, self._columns - width)) for v in range(across)]

        # Where a row's last vector would be mostly overlap, four rows share one.
        self._group = width // 4
        shares = width < self._columns == n and 0 < n % width <= self._group
        shares = shares and rows % 4 == 0 and self._group > 1
        self.sums = []
        for r in range(rows):
            for v, shift in enumerate(shifts):
                if not shares or v < across - 1:
                    self.sums.append(Accumulator(f"c{r}_{v}", range(r, r + 1), shift))
                elif r % 4 == 3:
                    self.sums.append(Accumulator(f"c{r}_{v}", range(r - 3, r + 1), n - self._group))
        self._is_packed = not shares and self._repays_packing()

    def _repays_packing(self) -> bool:
        """Tell whether the columns of b that many tiles read would push each other out of cache.

        They do where its rows lie a large power of two apart, as in a layer of 256 units.
        """
        op, b, rank = self._op, self._op.inputs[1], len(self._outer)
        terms, row = math.prod(b.shape[rank:-1]), self._columns * op.dtype.itemsize
        apart = math.gcd(b.strides[-2] * op.dtype.itemsize, _PERIOD_BYTES)
        tiles = math.prod(op.shape[self._batch : rank]) // len(self._rows)
        is_crowded = apart >= 2 * row and terms * apart >= _CACHE_BYTES
        return is_crowded and tiles >= 8 and terms * row <= _PANEL_BYTES

    def _write_panel(self, counts: Shape) -> None:
        """Copy those columns to where they lie side by side."""
        code, b = self._code, self._op.inputs[1]
        for name, count in zip(self._summed, counts, strict=True):
            code.open(f"for {name} in range({count}):")
        for column, total in {total.column: total for total in self.sums}.items():
            code.add(f"{self._in_panel(column)} = {self._along(b, 0, total, self._summed)}")
        code.close(len(counts))

    def _in_panel(self, column: int) -> str:
        shape = (*self._op.inputs[0].shape[len(self._outer) :], self._columns)
        return f"panel[{position([*self._summed, 'lane'], row_major(shape), column)}]"

    def write_sums(self) -> None:
        """Write the loops, up to where a tile is complete."""
        code, a = self._code, self._op.inputs[0]
        *outer, n = self._op.shape
        counts = a.shape[len(outer) :]
        if self._is_packed:
            size = math.prod(counts) * self._columns
            code.add(f"panel = empty({size}, {self._op.dtype})")
        blocks = list(zip(self._outer, outer, self._sides, strict=True))
        for block in blocks[: self._batch]:
            code.open_blocks(*block)
        code.open(f"for lane in lanes({min(n, self._width)}, {self._width}):")
        code.open_blocks("left", n, self._columns)
        code.add("j = left + lane")
        if self._is_packed:
            self._write_panel(counts)
        for block in blocks[self._batch :]:
            code.open_blocks(*block)
        if self._op.dtype.itemsize == 4 and math.prod(counts) > 2 * _MOST_TERMS:
            self._write_in_blocks(counts)
            return
        # If b is read once, start at its end, which other loops leave in cache.
        is_one_tile = len(self._rows) == math.prod(outer[self._batch :])
        loops = zip(self._summed, counts, strict=True)
        self._write_terms([(k, n, f"{n - 1} - {{}}" if is_one_tile else "") for k, n in loops])

    def _write_in_blocks(self, counts: Shape) -> None:
        """Write a long float32 sum as short ones, which are added up in float64."""
        code, names = self._code, [total.name for total in self.sums]
        axis = max(k for k in range(len(counts)) if math.prod(counts[k:]) > _MOST_TERMS)
        size = _MOST_TERMS // math.prod(counts[axis + 1 :])
        blocks, rest = divmod(counts[axis], size)
        loops = [(k, n, "") for k, n in zip(self._summed, counts, strict=True)]
        code.add(" = ".join(f"all_{name}" for name in names) + " = float64(0)")
        for k, n, _ in loops[:axis]:
            code.open(f"for {k} in range({n}):")
        for turns, count, first in [(blocks, size, 0), (1, rest, blocks * size)][: 1 + bool(rest)]:
            code.open(f"for block in range({turns}):")
            block = self._summed[axis], count, f"{size} * block + {{}} + {first}"
            self._write_terms([block, *loops[axis + 1 :]])
            for name in names:
                code.add(f"all_{name} = all_{name} + float64({name})")
            code.close()
        code.close(axis)
        for name in names:
            code.add(f"{name} = float32(all_{name})")

    def _write_terms(self, loops: list[tuple[str, int, str]]) -> None:
        """Write sums from 0. A loop has an index, a length, and perhaps the index's formula."""
        code, (a, b) = self._code, self._op.inputs
        code.add(" = ".join(total.name for total in self.sums) + f" = {self._op.dtype}(0)")
        for name, count, formula in loops:
            code.open(f"for {name}{'_turn' * bool(formula)} in range({count}):")
            if formula:
                code.add(f"{name} = {formula.format(f'{name}_turn')}")
        for column, total in {total.column: total for total in self.sums}.items():
            in_b = self._along(b, 0, total, self._summed)
            code.add(f"b{column} = {self._in_panel(column) if self._is_packed else in_b}")
        for r in range(len(self._rows)):
            code.add(f"a{r} = {code.buffer(a.op)}[{self._place(a, r, self._summed)}]")
            for name, rows, column in self.sums:
                if rows[-1] == r:
                    factor = self._by_row([f"a{row}" for row in rows])
                    code.add(f"{name} = multiply_add({factor}, b{column}, {name})")
        code.close(len(loops))

    def element(self, view: View, total: Accumulator) -> str:
        """Return the expression for what a view of the result's shape has in a sum's place."""
        return self._by_row([self._along(view, row, total, []) for row in total.rows])

    def store(self, op: Op, total: Accumulator, value: str) -> None:
        """Write a value to a sum's place in an array of the result's shape."""
        code, out = self._code, whole(op)
        if len(total.rows) == 1:
            code.add(f"{self.element(out, total)} = {value}")
            return
        first = self._place(out, total.rows[0], ["left"], total.column)
        places = f"{code.buffer(op)}, {first}, {out.shape[-1]}"
        code.add(f"write_groups(lane, {self._group}, {places}, {value})")

    def _place(self, view: View, row: int, inner: list[str], right: int = 0) -> str:
        down = sum(n * stride for n, stride in zip(self._rows[row], view.strides, strict=False))
        offset = view.offset + down + right * view.strides[-1]
        return position([*self._outer, *inner], view.strides, offset)

    def _along(self, view: View, row: int, total: Accumulator, summed: list[str]) -> str:
        """Return the expression for a sum's columns in one row of a view."""
        buffer = self._code.buffer(view.op)
        if len(total.rows) == 1 or not view.strides[-1]:
            return f"{buffer}[{self._place(view, row, [*summed, 'j'], total.column)}]"
        first = self._place(view, row, [*summed, "left"], total.column)
        return f"read_group(lane, {self._group}, {buffer}, {first})"

    def _by_row(self, values: list[str]) -> str:
        if len(set(values)) == 1:
            return values[0]
        return f"by_group(lane, {self._group}, {', '.join(values)})"
