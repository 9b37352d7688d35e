"""Writing LLVM instructions for numbers and for vectors of them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

BOOL, INT32, INT64, FLOAT64 = map(np.dtype, (np.bool_, np.int32, np.int64, np.float64))

#: The instruction for each operator: on floats, on signed integers and on unsigned ones.
_ARITHMETIC = {
    "Add": ("fadd", "add", "add"),
    "Sub": ("fsub", "sub", "sub"),
    "Mult": ("fmul", "mul", "mul"),
    "Div": ("fdiv", "sdiv", "udiv"),
    "BitAnd": ("", "and", "and"),
    "BitOr": ("", "or", "or"),
    "BitXor": ("", "xor", "xor"),
    "LShift": ("", "shl", "shl"),
    "RShift": ("", "ashr", "lshr"),
}
_COMPARISONS = {
    "Eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "NotEq": ("fcmp une", "icmp ne", "icmp ne"),
    "Lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "LtE": ("fcmp ole", "icmp sle", "icmp ule"),
    "Gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "GtE": ("fcmp oge", "icmp sge", "icmp uge"),
}
_FAMILY = {"f": 0, "i": 1, "u": 2, "b": 2}


def type_name(dtype: np.dtype[Any], width: int = 1) -> str:
    """Return LLVM's name for a number, or for a vector of them."""
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    name = f"i{bits}" if dtype.kind != "f" else "float" if bits == 32 else "double"
    return name if width == 1 else f"<{width} x {name}>"


class Register(NamedTuple):
    """A number, or a vector of ``width`` numbers."""

    name: str
    dtype: np.dtype[Any]
    width: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Pointer(NamedTuple):
    """A buffer."""

    name: str
    dtype: np.dtype[Any]


def constant(value: Any, dtype: np.dtype[Any]) -> Register:
    """Return a Python number as an operand."""
    if dtype.kind == "f":
        return Register("0x" + struct.pack(">d", dtype.type(value)).hex(), dtype)
    return Register(str(int(value)), dtype)


class Builder:
    """The instructions of one function."""

    def __init__(self, declarations: set[str]) -> None:
        self.lines: list[str] = []
        self.declarations = declarations
        self._count = 0
        self._masks: dict[tuple[int, int], Register] = {}
        self.block = ""
        self.start(self.fresh())

    def fresh(self) -> str:
        """Return an unused name."""
        self._count += 1
        return f"%n{self._count}"

    def start(self, block: str) -> None:
        """Begin a basic block."""
        self.lines.append(f"{block[1:]}:")
        self.block = block

    def jump(self) -> str:
        """End the block with a jump to a new one, and return that one's name."""
        block = self.fresh()
        self.lines.append(f"br label {block}")
        return block

    def table_entry(self, position: int, dtype: np.dtype[Any]) -> Pointer:
        """Return a buffer whose address is in the table."""
        entry = self.emit(f"getelementptr ptr, ptr %table, i64 {position}", INT64)
        return Pointer(self.emit(f"load ptr, ptr {entry.name}", INT64).name, dtype)

    def emit(self, instruction: str, dtype: np.dtype[Any], width: int = 1) -> Register:
        """Add an instruction, and return its result."""
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Register(name, dtype, width)

    def shuffle(self, a: Register, b: Register | None, picks: Sequence[int]) -> Register:
        """Pick lanes from two vectors. With no second one, it is zeros."""
        other = b or Register("zeroinitializer", a.dtype, a.width)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {k}' for k in picks)}>"
        return self.emit(f"shufflevector {a}, {other}, {mask}", a.dtype, len(picks))

    def lane(self, x: Register, k: int) -> Register:
        """Return one lane of a vector."""
        return x if x.width == 1 else self.emit(f"extractelement {x}, i32 {k}", x.dtype)

    def vector(self, numbers: Sequence[Register], width: int) -> Register:
        """Return a vector that starts with some numbers. Its other lanes repeat the first."""
        result = self.widened(numbers[0], width)
        for k, x in enumerate(numbers[1:], 1):
            result = self.emit(f"insertelement {result}, {x}, i32 {k}", x.dtype, width)
        return result

    def mask(self, count: int, width: int) -> Register:
        """Return flags for the first lanes of a vector, made once at the start of the function.

        The count is hidden behind a volatile load. Where LLVM 22 can see which lanes are unused,
        it narrows the code around them, and has been seen to get that wrong.
        """
        if (count, width) not in self._masks:
            body, self.lines = self.lines, []
            self.declarations.add(f"@count.{count} = internal constant i32 {count}")
            limit = self.emit(f"load volatile i32, ptr @count.{count}", INT32)
            lanes = Register(f"<{', '.join(f'i32 {k}' for k in range(width))}>", INT32, width)
            self._masks[count, width] = self.operate("Lt", lanes, limit)
            body[1:1], self.lines = self.lines, body
        return self._masks[count, width]

    def widened(self, x: Register, width: int) -> Register:
        """Repeat a number in every lane."""
        if x.width == width:
            return x
        if not x.name.startswith("%"):
            return Register(f"splat ({x})", x.dtype, width)
        first = self.emit(
            f"insertelement {type_name(x.dtype, width)} poison, {x}, i32 0", x.dtype, width
        )
        return self.shuffle(first, None, [0] * width)

    def matched(self, *values: Any) -> list[Register]:
        """Give operands one width. Python numbers take the dtype of the others."""
        typed = [x for x in values if isinstance(x, Register)]
        dtype, width = typed[0].dtype if typed else INT64, max([1, *[x.width for x in typed]])
        operands = [x if isinstance(x, Register) else constant(x, dtype) for x in values]
        return [self.widened(x, width) for x in operands]

    def operate(self, operator: str, a: Any, b: Any) -> Register:
        """Apply a binary operator, given by its name in ``ast``."""
        a, b = self.matched(a, b)
        table = _COMPARISONS if operator in _COMPARISONS else _ARITHMETIC
        instruction = table[operator][_FAMILY[a.dtype.kind]]
        dtype = BOOL if table is _COMPARISONS else a.dtype
        return self.emit(f"{instruction} {a}, {b.name}", dtype, a.width)

    def select(self, condition: Register, a: Any, b: Any) -> Register:
        """Choose, lane by lane."""
        a, b = self.matched(a, b)
        width = max(condition.width, a.width)
        a, b = self.widened(a, width), self.widened(b, width)
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, width)

    def call(self, function: str, *args: Register) -> Register:
        """Call a function whose result has the type of its arguments."""
        x = args[0]
        if function.startswith("llvm."):
            function += f".{f'v{x.width}' if x.width > 1 else ''}f{8 * x.dtype.itemsize}"
        self.declarations.add(f"declare {x.type} @{function}({', '.join(a.type for a in args)})")
        return self.emit(f"call {x.type} @{function}({', '.join(map(str, args))})", *x[1:])

    def convert(self, x: Any, dtype: np.dtype[Any]) -> Register:
        """Cast, as NumPy does."""
        if not isinstance(x, Register):
            return constant(x, dtype)
        old, new = x.dtype.kind, dtype.kind
        if type_name(x.dtype) == type_name(dtype):
            return x._replace(dtype=dtype)
        if new == "b":
            return self.operate("NotEq", x, 0)
        if old == "f" and new != "f":
            # As in C, so that a NaN gives what NumPy gives: an index that is far out of range.
            whole = INT32 if np.can_cast(dtype, INT32) else dtype if dtype.itemsize == 8 else INT64
            how = "fptoui" if whole.kind == "u" else "fptosi"
            result = self.emit(f"{how} {x} to {type_name(whole, x.width)}", whole, x.width)
            return self.convert(self.emit(f"freeze {result}", whole, x.width), dtype)
        wider = old == "b" or dtype.itemsize > x.dtype.itemsize
        if old == "f":
            how = "fpext" if wider else "fptrunc"
        elif new == "f":
            how = "sitofp" if old == "i" else "uitofp"
        else:
            how = "trunc" if not wider else "sext" if old == "i" else "zext"
        return self.emit(f"{how} {x} to {type_name(dtype, x.width)}", dtype, x.width)

    def reinterpret(self, x: Register, kind: str) -> Register:
        """Read the same bits as a float or as an integer."""
        dtype = np.dtype(f"{kind}{x.dtype.itemsize}")
        return self.emit(f"bitcast {x} to {type_name(dtype, x.width)}", dtype, x.width)

    def address(self, buffer: Pointer, index: Any) -> str:
        """Return the place of an element."""
        element = f"i{8 * buffer.dtype.itemsize}"
        position = self.convert(index, INT64)
        return self.emit(f"getelementptr {element}, ptr {buffer.name}, {position}", INT64).name

    def _masked(self, action: str, x: Register, parameters: str, result: str) -> str:
        """Declare LLVM's masked load or store for the type of x, and return its name."""
        kind = "f" if x.dtype.kind == "f" else "i"
        name = f"@llvm.masked.{action}.v{x.width}{kind}{8 * x.dtype.itemsize}.p0"
        self.declarations.add(f"declare {result} {name}({parameters})")
        return name

    def load(self, buffer: Pointer, index: Any, count: int = 1, width: int = 1) -> Register:
        """Read ``count`` neighbours into the first lanes of a vector."""
        x = Register("zeroinitializer", _as_stored(buffer.dtype), width)
        address = self.address(buffer, index)
        instruction = f"load {x.type}, ptr {address}, align 1"
        if count < width:
            mask = self.mask(count, width)
            name = self._masked("load", x, f"ptr, i32, {mask.type}, {x.type}", x.type)
            instruction = f"call {x.type} {name}(ptr {address}, i32 1, {mask}, {x})"
        return self.convert(self.emit(instruction, x.dtype, width), buffer.dtype)

    def store(self, buffer: Pointer, index: Any, x: Register, count: int = 1) -> None:
        """Write the first ``count`` lanes to neighbouring places."""
        x, address = self.convert(x, _as_stored(buffer.dtype)), self.address(buffer, index)
        instruction = f"store {x}, ptr {address}, align 1"
        if count < x.width:
            mask = self.mask(count, x.width)
            name = self._masked("store", x, f"{x.type}, ptr, i32, {mask.type}", "void")
            instruction = f"call void {name}({x}, ptr {address}, i32 1, {mask})"
        self.lines.append(instruction)

    def transposed(self, rows: list[Register]) -> list[Register]:
        """Return the columns of a square block. Each round of interleaving moves one index bit."""
        size, half = len(rows), len(rows) // 2
        low = [k // 2 + size * (k % 2) for k in range(size)]
        for _ in range(size.bit_length() - 1):
            rows = [
                self.shuffle(rows[k], rows[k + half], [pick + shift for pick in low])
                for k in range(half)
                for shift in (0, half)
            ]
        return rows


def _as_stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype
