"""From generated Python to LLVM's assembly. ``language.py`` describes the part of Python used."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.compiler.codegen.instructions import (
    BOOL,
    FLOAT64,
    INT32,
    INT64,
    Builder,
    Pointer,
    Register,
    constant,
    type_name,
)
from tinygrad_rl.compiler.loops import language, math_library

_FOLDED: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
}
_LLVM_FUNCTIONS = {
    **{name: f"llvm.{name}" for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    "multiply_add": "llvm.fmuladd",
}


#: A light loop over up to this many vectors is written out, as counting would take as long.
_UNROLLED = 6


class Lanes(NamedTuple):
    """An index that is ``first`` in lane 0, and grows by ``step`` from lane to lane."""

    first: Any
    step: int


@functools.cache
def _formulas() -> dict[str, ast.FunctionDef]:
    tree = ast.parse(inspect.getsource(math_library))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def _is_light(body: list[ast.stmt]) -> bool:
    nodes = list(itertools.islice((x for statement in body for x in ast.walk(statement)), 151))
    called = {node.id for node in nodes if isinstance(node, ast.Name)}
    return len(nodes) <= 150 and not called & {*math_library.LONG, "library"}


def _assigned(body: list[ast.stmt]) -> Iterator[str]:
    for line in body:
        if isinstance(line, ast.For):
            yield from _assigned(line.body)
        elif isinstance(line, ast.Assign):
            yield from (x.id for x in line.targets if isinstance(x, ast.Name))


def translate(source: str) -> str:
    """Return a module whose function ``step`` takes the table of its buffers' addresses."""
    declarations: set[str] = set()
    definitions = [
        _Function(declarations).define(node)
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
    ]
    return "\n".join([*sorted(declarations), *definitions])


class _Function:
    """Translates one function. Values are Registers, Lanes, Pointers or Python constants."""

    def __init__(self, declarations: set[str]) -> None:
        self.code = Builder(declarations)
        self.variables: dict[str, Any] = {}
        #: In ``step``: where each buffer's address is in the table, and its dtype.
        self.table: dict[str, tuple[int, np.dtype[Any]]] = {}
        #: Inside a ``lanes`` loop: how wide a vector is, and how many of its lanes are in use.
        self.width = self.active = 1

    def define(self, node: ast.FunctionDef) -> str:
        numbers = [arg.arg for arg in node.args.args if arg.annotation is None]
        buffers = node.args.args[len(numbers) :]
        dtypes = {arg.arg: np.dtype(self.value(arg.annotation)) for arg in buffers}
        if node.name == "step" or numbers:  # a function that runs in parts has a table too
            self.table = {name: (k, dtype) for k, (name, dtype) in enumerate(dtypes.items())}
            self.variables = {name: Register(f"%{name}", INT64) for name in numbers}
            head = (
                f"i64 @{node.name}({', '.join(['ptr %table', *map(str, self.variables.values())])})"
            )
        else:
            self.variables = {name: Pointer(f"%{name}", dtype) for name, dtype in dtypes.items()}
            head = f"internal i64 @{node.name}({', '.join(f'ptr %{name}' for name in dtypes)})"
        self.run(node.body)
        return "\n".join([f"define {head} nounwind {{", *self.code.lines, "ret i64 0\n}"])

    def run(self, statements: list[ast.stmt]) -> None:
        code = self.code
        for statement in statements:
            match statement:
                case ast.Assign(targets, expression):
                    value = self.value(expression)
                    for target in targets:
                        self.assign(target, value)
                case ast.Expr(expression):
                    self.value(expression)
                    if self.table:  # LLVM's time grows faster than the length of a block
                        code.start(code.jump())
                case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [count]), body):
                    self.loop(name, self.value(count), body)
                case ast.For(ast.Name(name), ast.Call(ast.Name("lanes"), args), body):
                    self.vector_loop(name, body, *map(self.value, args))
                case ast.For(ast.Name(name), constants, body):
                    for item in self.value(constants):
                        self.variables[name] = item
                        self.run(body)
                case ast.If(test, body):
                    condition, then, after = self.value(test), code.fresh(), code.fresh()
                    condition = code.convert(condition, BOOL)
                    code.lines.append(f"br {condition}, label {then}, label {after}")
                    code.start(then)
                    self.run(body)
                    code.lines.append(f"br label {after}")
                    code.start(after)
                case ast.Return(status):
                    code.lines.append(f"ret {code.convert(self.value(status), INT64)}")
                    code.start(code.fresh())
                case _:
                    raise NotImplementedError(ast.unparse(statement))

    def carried_by(self, body: list[ast.stmt]) -> list[str]:
        """Return the variables that pass from one turn of a loop to the next, as vectors."""
        names = [name for name in _assigned(body) if name in self.variables]
        for name in names:
            self.variables[name] = self.code.widened(self.variables[name], self.width)
        return list(dict.fromkeys(names))

    def turn(self, name: str, index: Any, body: list[ast.stmt]) -> None:
        """Translate a loop's body once. The variables that it brings in end with it."""
        known = set(self.variables)
        self.variables[name] = index
        self.run(body)
        self.variables = {key: x for key, x in self.variables.items() if key in known}

    def loop(self, name: str, count: int, body: list[ast.stmt], width: int = 1) -> None:
        code, carried = self.code, self.carried_by(body)
        if count <= 1 or (
            count <= (_UNROLLED if width > 1 else 3) and self.width > 1 and _is_light(body)
        ):
            for first in range(0, count * width, width):
                self.turn(name, Lanes(first, 1) if width > 1 else first, body)
            return
        before, head, after = code.block, code.jump(), code.fresh()
        code.start(head)
        starts = [constant(0, INT64), *[self.variables[key] for key in carried]]
        index, *current = phis = [x._replace(name=code.fresh()) for x in starts]
        self.variables |= dict(zip(carried, current, strict=True))
        self.turn(name, Lanes(index, 1) if width > 1 else index, body)
        ends = [code.operate("Add", index, width), *[self.variables[key] for key in carried]]
        more = code.operate("NotEq", ends[0], count * width)
        code.lines.append(f"br {more}, label {head}, label {after}")
        top = code.lines.index(f"{head[1:]}:") + 1
        code.lines[top:top] = [
            f"{phi.name} = phi {phi.type} [{start.name}, {before}], [{end.name}, {code.block}]"
            for phi, start, end in zip(phis, starts, ends, strict=True)
        ]
        code.start(after)

    def vector_loop(self, name: str, body: list[ast.stmt], count: int, width: int) -> None:
        self.width = self.active = width
        self.loop(name, count // width, body, width)
        if rest := count % width:
            self.active = rest
            before = {key: self.variables[key] for key in self.carried_by(body)}
            self.turn(name, Lanes(count - rest, 1), body)
            for key, old in before.items():  # the lanes past the end keep their totals
                in_use = self.code.mask(rest, width)
                self.variables[key] = self.code.select(in_use, self.variables[key], old)
        self.width = self.active = 1

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
            return
        assert isinstance(target, ast.Subscript)
        buffer, index = self.value(target.value), self.value(target.slice)
        value = self.code.convert(value, buffer.dtype)
        if isinstance(index, Lanes) and index.step == 1:
            self.code.store(buffer, index.first, self.code.widened(value, self.width), self.active)
        else:
            for k, position in enumerate(self.positions(index)):
                self.code.store(buffer, position, self.code.lane(value, k))

    def positions(self, index: Any) -> list[Any]:
        """Return the index of each lane that is in use."""
        if isinstance(index, Lanes):
            return [self.operate("Add", index.first, k * index.step) for k in range(self.active)]
        return [index]

    def read(self, buffer: Any, index: Any) -> Any:
        if isinstance(buffer, tuple) and not isinstance(buffer, Pointer):
            return buffer[index]
        if isinstance(index, slice):
            return Pointer(self.code.address(buffer, index.start), buffer.dtype)
        if not isinstance(index, Lanes):
            return self.code.load(buffer, index)
        if index.step == 1:
            return self.code.load(buffer, index.first, self.active, self.width)
        if 1 < index.step <= 4 <= self.active:  # read what lies between too, and pick
            picks = [min(k, self.active - 1) * index.step for k in range(self.width)]
            span = self.code.load(buffer, index.first, picks[-1] + 1, picks[-1] + 1)
            return self.code.shuffle(span, None, picks)
        numbers = [self.code.load(buffer, position) for position in self.positions(index)]
        return self.code.vector(numbers, self.width)

    def operate(self, name: str, a: Any, b: Any) -> Any:
        if isinstance(b, Lanes):
            a, b = b, a  # indices are made of sums and products only
        if isinstance(a, Lanes):
            return Lanes(self.operate(name, a.first, b), a.step * b if name == "Mult" else a.step)
        if isinstance(a, Register) or isinstance(b, Register):
            return self.code.operate(name, a, b)
        return _FOLDED[name](a, b)

    def value(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                if name in self.variables:
                    return self.variables[name]
                if name in self.table:
                    return self.code.table_entry(*self.table[name])
                return getattr(math_library if hasattr(math_library, name) else language, name)
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return self.operate(type(op).__name__, self.value(a), self.value(b))
            case ast.UnaryOp(ast.Invert(), operand):
                x = self.value(operand)
                return self.code.operate("BitXor", x, 1 if x.dtype == BOOL else -1)
            case ast.UnaryOp(ast.USub(), operand):
                x = self.value(operand)
                return self.code.operate("Sub", -0.0, x) if isinstance(x, Register) else -x
            case ast.IfExp(test, a, b):
                return self.value(a if self.value(test) else b)
            case ast.Slice(first, last):
                return slice(first and self.value(first), last and self.value(last))
            case ast.Subscript(buffer, index):
                return self.read(self.value(buffer), self.value(index))
            case ast.Call(ast.Name("in_parts"), [pool, ast.Name(function), *args]):
                return self.call("in_parts", self.value(pool), function, *map(self.value, args))
            case ast.Call(ast.Name(name), args):
                return self.call(name, *map(self.value, args))
        raise NotImplementedError(node and ast.unparse(node))

    def call(self, name: str, *args: Any) -> Any:
        code = self.code
        if name in _formulas():
            return self.inline(_formulas()[name], args)
        if name in _LLVM_FUNCTIONS:
            return code.call(_LLVM_FUNCTIONS[name], *code.matched(*args))
        if built_in := getattr(self, f"_{name}", None):
            return built_in(*args)
        if hasattr(language, name):
            return code.convert(args[0], np.dtype(getattr(language, name)))
        return code.emit(f"call i64 @{name}({', '.join(f'ptr {x.name}' for x in args)})", INT64)

    def inline(self, function: ast.FunctionDef, args: tuple[Any, ...]) -> Any:
        outer = self.variables
        self.variables = {arg.arg: x for arg, x in zip(function.args.args, args, strict=True)}
        *body, last = function.body
        assert isinstance(last, ast.Return)
        self.run(body)
        result, self.variables = self.value(last.value), outer
        return result

    # The built-ins of the language.

    def _empty(self, size: int, dtype: Any) -> Pointer:
        room = self.code.emit(f"alloca [{size} x {type_name(np.dtype(dtype))}], align 64", INT64)
        return Pointer(room.name, np.dtype(dtype))

    def _where(self, condition: Register, a: Any, b: Any) -> Register:
        return self.code.select(condition, a, b)

    def _min(self, a: Any, b: Any) -> Any:
        if isinstance(a, int):
            return min(a, b)
        return self.code.select(self.code.operate("Lt", a, b), a, b)

    def _abs(self, x: Register) -> Register:
        if x.dtype.kind == "f":
            return self.code.call("llvm.fabs", x)
        return self.code.select(self.operate("Lt", x, 0), self.operate("Sub", 0, x), x)

    def _quotient(self, a: Register, b: Register) -> Register:
        return self.code.operate("Div", a, b)

    def _is_single(self, x: Register) -> bool:
        return x.dtype.itemsize == 4

    def _like(self, x: Register, value: Any) -> Register:
        return self.code.convert(value, x.dtype)

    def _bits_of(self, x: Register) -> Register:
        return self.code.reinterpret(x, "i")

    def _from_bits(self, n: Register) -> Register:
        return self.code.reinterpret(n, "f")

    def _across(self, combine: Callable[..., Any], total: Register) -> Register:
        while (half := total.width // 2) > 1:
            halves = [self.code.shuffle(total, None, range(k, k + half)) for k in (0, half)]
            total = self.call(combine.__name__, *halves)
        if total.width == 2:
            total = self.call(combine.__name__, self.code.lane(total, 0), self.code.lane(total, 1))
        return total

    def _library(self, name: str, *args: Any) -> Register:
        code = self.code
        operands = code.matched(*args)
        dtype, width = operands[0][1:]
        results = [
            code.call(
                language.C_LIBRARY[name],
                *[code.convert(code.lane(x, k), FLOAT64) for x in operands],
            )
            for k in range(min(width, self.active))
        ]
        return code.convert(code.vector(results, width), dtype)

    def _transpose_block(self, *args: Any) -> None:
        out, start, out_step, source, first, step, size = args
        rows = [
            self.code.load(source, self.operate("Add", first, k * step), size, size)
            for k in range(size)
        ]
        for k, column in enumerate(self.code.transposed(rows)):
            self.code.store(out, self.operate("Add", start, k * out_step), column, size)

    def _by_group(self, lane: Lanes, size: int, *values: Register) -> Register:
        code = self.code
        result, *later = [code.widened(x, self.width) for x in values]
        for k, value in enumerate(later, 1):
            result = code.select(code.mask(k * size, self.width), result, value)
        return result

    def _read_group(self, lane: Lanes, size: int, source: Pointer, first: Any) -> Register:
        group = self.code.load(source, first, size, size)
        return self.code.shuffle(group, None, [k % size for k in range(self.width)])

    def _write_groups(self, lane: Lanes, size: int, *args: Any) -> None:
        out, first, step, value = args
        value = self.code.widened(self.code.convert(value, out.dtype), self.width)
        for k in range(self.width // size):
            group = self.code.shuffle(value, None, range(k * size, (k + 1) * size))
            self.code.store(out, self.operate("Add", first, k * step), group, size)

    def _in_parts(self, pool: Pointer, function: str, parts: int, *buffers: Pointer) -> None:
        code, table = self.code, self.read(pool, slice(2, None))
        for k, buffer in enumerate(buffers):
            code.lines.append(f"store ptr {buffer.name}, ptr {code.address(table, k)}")
        run, threads = code.load(pool, 0), code.load(pool, 1)
        self._c_call(run, threads, Pointer(f"@{function}", INT64), table, parts)

    def _interrupted(self) -> Register:
        self.code.declarations.add("declare i32 @PyErr_CheckSignals()")
        return self.code.emit("call i32 @PyErr_CheckSignals()", INT32)

    def _c_call(self, address: Register, *args: Any) -> Register:
        code = self.code
        function = code.emit(f"inttoptr {address} to ptr", INT64).name
        words = [f"ptr {x.name}" if type(x) is Pointer else code.convert(x, INT64) for x in args]
        return code.emit(f"call i64 {function}({', '.join(map(str, words))})", INT64)

    def _numpy_call(self, calls: Pointer, number: int) -> Register:
        code = self.code
        code.declarations |= {
            "declare i64 @PyObject_CallNoArgs(i64)",
            "declare void @Py_DecRef(i64)",
        }
        result = code.emit(f"call i64 @PyObject_CallNoArgs({code.load(calls, number)})", INT64)
        code.lines.append(f"call void @Py_DecRef({result})")
        return code.operate("Eq", result, 0)
