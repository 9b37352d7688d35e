"""Writing one function of generated code: its buffers, its nested loops and their indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tinygrad_rl.compiler.loops.ir import DType, Op
from tinygrad_rl.compiler.loops.strides import Shape, merged_axes

if TYPE_CHECKING:
    from tinygrad_rl.compiler.codegen.machine import Processor


def dtype_name(dtype: DType) -> str:
    """Return what generated code calls a dtype."""
    return "bool_" if dtype.kind == "b" else dtype.name


def vector_width(count: int, itemsize: int, vector_bytes: int) -> int:
    """Return how many lanes a loop of some length gets: a power of two."""
    return max(1, min(vector_bytes // max(itemsize, 4), 1 << (count - 1).bit_length()))


def position(indices: Sequence[str], strides: Sequence[int], offset: int = 0) -> str:
    """Return the expression for a place in a buffer."""
    terms = [
        name if stride == 1 else f"{stride} * {name}"
        for name, stride in zip(indices, strides, strict=True)
        if stride
    ]
    return " + ".join([*terms, str(offset)] if offset or not terms else terms)


class KernelWriter:
    """The body of a function, and the buffers that it takes."""

    def __init__(self, processor: Processor, buffer_of: Callable[[Op], Any]) -> None:
        self.processor, self._buffer_of = processor, buffer_of
        self.lines: list[str] = []
        self.parameters: dict[Any, str] = {}
        self.depth = 1

    def buffer(self, op: Op) -> str:
        """Return the name of the parameter that holds an op's array."""
        return self.parameter(self._buffer_of(op))

    def parameter(self, buffer: Any, name: str | None = None) -> str:
        """Return the name under which the function gets a buffer."""
        return self.parameters.setdefault(buffer, name or f"x{len(self.parameters)}")

    def add(self, line: str) -> None:
        """Add a line to the innermost open block."""
        self.lines.append("    " * self.depth + line)

    def open(self, line: str) -> None:
        """Begin a block."""
        self.add(line)
        self.depth += 1

    def close(self, blocks: int = 1) -> None:
        """End blocks."""
        self.depth -= blocks

    def open_blocks(self, name: str, length: int, size: int) -> None:
        """Begin a loop over the starts of blocks. The last block ends where the length does."""
        if length == size:
            self.add(f"{name} = 0")
            return
        if size == 1:
            self.open(f"for {name} in range({length}):")
            return
        self.open(f"for {name}_block in range({math.ceil(length / size)}):")
        start = f"{size} * {name}_block"
        self.add(f"{name} = {f'min({start}, {length - size})' if length % size else start}")


class Nest:
    """Loops over a shape. The innermost runs on vectors, unless ``itemsize`` is None.

    A last axis that is ``too_short`` to fill a vector changes places with a long one before it.
    """

    def __init__(
        self,
        code: KernelWriter,
        shape: Shape,
        all_strides: Sequence[Shape],
        itemsize: int | None,
        too_short: int = 0,
    ) -> None:
        self.code, self.loops = code, merged_axes(shape, all_strides)
        if len(self.loops) > 1 and self.loops[-1][0] <= too_short and 7 <= self.loops[-2][0] <= 256:
            self.loops[-2:] = self.loops[:-3:-1]
        self.names = [f"i{k}" for k in range(len(self.loops))]
        self.width = 1
        if self.loops and itemsize:
            self.width = vector_width(self.loops[-1][0], itemsize, code.processor.vector_bytes)

    def open(self, loops: Sequence[int] | None = None) -> None:
        """Begin the loops, or some of them in some order."""
        for k in range(len(self.loops)) if loops is None else loops:
            name, count = self.names[k], self.loops[k][0]
            vectors = name == self.names[-1] and self.width > 1
            turns = f"lanes({count}, {self.width})" if vectors else f"range({count})"
            self.code.open(f"for {name} in {turns}:")

    def at(self, strides: Shape, offset: int = 0, further: str = "") -> str:
        """Return where the present element is in an array, or ``further`` on by an expression."""
        steps = [strides[axis] for _, axis in self.loops]
        return position([further, *self.names], [bool(further), *steps], offset)

    def varies_by_lane(self, strides: Shape) -> bool:
        """Tell whether the innermost loop moves through an array."""
        return bool(self.loops and strides[self.loops[-1][1]])
