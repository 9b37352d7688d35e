"""The loops of a matrix product, which keep a tile of the result in registers."""

import math
from typing import NamedTuple

from tinygrad_rl.compiler.codegen.nests import KernelWriter, position, vector_width
from tinygrad_rl.compiler.loops.ir import Op, View, whole


class Accumulator(NamedTuple):
    """One register of a tile. It holds part of a row, or the last few columns of several rows."""

    name: str
    rows: range
    column: int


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


class Tile:
    """The code of one product. A tile at an edge overlaps its neighbour, and is not cut."""

    def __init__(self, code: KernelWriter, op: Op) -> None:
        self._code, self._op = code, op
        *batch, m, n = op.shape
        self._outer = [f"n{axis}" for axis in range(len(batch))]
        self._width = width = vector_width(n, op.dtype.itemsize, code.processor.vector_bytes)
        rows, across = _best_tile(m, math.ceil(n / width), code.processor.registers)
        self._rows, self._columns = rows, min(across * width, n)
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

    def write_sums(self) -> None:
        """Write the loops, up to where a tile is complete."""
        code, (a, b) = self._code, self._op.inputs
        (*batch, m, n), k = self._op.shape, a.shape[-1]
        for name, count in zip(self._outer, batch, strict=True):
            code.open(f"for {name} in range({count}):")
        code.open(f"for lane in lanes({min(n, self._width)}, {self._width}):")
        code.open_blocks("left", n, self._columns)
        code.add("j = left + lane")
        code.open_blocks("i", m, self._rows)
        code.add(" = ".join(total.name for total in self.sums) + f" = {self._op.dtype}(0)")
        if self._rows == m:  # b is read once: start at its end, which other loops leave in cache
            code.open(f"for from_end in range({k}):")
            code.add(f"k = {k - 1} - from_end")
        else:
            code.open(f"for k in range({k}):")
        for column, total in {total.column: total for total in self.sums}.items():
            code.add(f"b{column} = {self._along(b, 'k', 0, total)}")
        for r in range(self._rows):
            code.add(f"a{r} = {code.buffer(a.op)}[{self._place(a, 'i', 'k', r, 0)}]")
            for name, rows, column in self.sums:
                if rows[-1] == r:
                    factor = self._by_row([f"a{row}" for row in rows])
                    code.add(f"{name} = multiply_add({factor}, b{column}, {name})")
        code.close()

    def element(self, view: View, total: Accumulator) -> str:
        """Return the expression for what a view of the result's shape has in a sum's place."""
        return self._by_row([self._along(view, "i", row, total) for row in total.rows])

    def store(self, op: Op, total: Accumulator, value: str) -> None:
        """Write a value to a sum's place in an array of the result's shape."""
        code, out = self._code, whole(op)
        if len(total.rows) == 1:
            code.add(f"{self.element(out, total)} = {value}")
            return
        first = self._place(out, "i", "left", total.rows[0], total.column)
        places = f"{code.buffer(op)}, {first}, {out.strides[-2]}"
        code.add(f"write_groups(lane, {self._group}, {places}, {value})")

    def _place(self, view: View, row: str, column: str, down: int, right: int) -> str:
        offset = view.offset + down * view.strides[-2] + right * view.strides[-1]
        return position([*self._outer, row, column], view.strides, offset)

    def _along(self, view: View, row: str, down: int, total: Accumulator) -> str:
        """Return the expression for a sum's columns in one row of a view."""
        buffer = self._code.buffer(view.op)
        if len(total.rows) == 1 or not view.strides[-1]:
            return f"{buffer}[{self._place(view, row, 'j', down, total.column)}]"
        first = self._place(view, row, "left", down, total.column)
        return f"read_group(lane, {self._group}, {buffer}, {first})"

    def _by_row(self, values: list[str]) -> str:
        if len(set(values)) == 1:
            return values[0]
        return f"by_group(lane, {self._group}, {', '.join(values)})"
