"""The loops of each kind of kernel. Matrix products have a file of their own."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_rl.compiler.codegen.nests import KernelWriter, Nest, dtype_name, position
from tinygrad_rl.compiler.codegen.tiles import Accumulator, Tile
from tinygrad_rl.compiler.loops import language, math_library
from tinygrad_rl.compiler.loops.fusion import Kernel, result_strides
from tinygrad_rl.compiler.loops.gathering import base_of
from tinygrad_rl.compiler.loops.ir import DType, Op, View, whole
from tinygrad_rl.compiler.loops.planning import Allocation
from tinygrad_rl.compiler.loops.strides import row_major

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_PREFIX = {"negative": "-", "invert": "~"}
#: An expression that is used once stays inside its user's, up to this many characters.
_SHORT = 44


def write_kernel(
    code: KernelWriter,
    kernel: Kernel,
    buffers: Mapping[Op, Allocation],
    control: Mapping[str, Allocation],
) -> None:
    """Write the body of a kernel's function."""
    root = kernel.root
    if not math.prod(root.shape) or root.kind == "stack":
        return
    if kernel.ops[0].kind == "matmul":
        _write_tiles(code, kernel, buffers)
    elif root.kind == "transpose":
        _write_transpose(code, root)
    elif root.kind == "assemble":
        base = base_of(root)
        _write_assemble(code, root, is_in_place=base is not None and buffers[base] is buffers[root])
    elif root.kind == "draw":
        _write_draw(code, root)
    elif root.kind == "check":
        _write_check(code, root, control["fault"])
    else:
        _FusedLoop(code, kernel, buffers, control["last"]).write()


def _number(value: Any, dtype: DType) -> str:
    return f"{dtype_name(dtype)}({np.array(value, dtype).item()!r})"


def _element(nest: Nest, view: View) -> str:
    if view.op.kind == "literal":
        return _number(view.op.detail, view.dtype)
    return f"{nest.code.buffer(view.op)}[{nest.at(view.strides, view.offset)}]"


def _fill(code: KernelWriter, op: Op, value: str) -> None:
    nest = Nest(code, op.shape, [row_major(op.shape)], op.dtype.itemsize)
    nest.open()
    code.add(f"{_element(nest, whole(op))} = {value}")
    code.close(len(nest.loops))


def _applied(function: str, *operands: str) -> str:
    if function in _INFIX:
        return f"({operands[0]} {_INFIX[function]} {operands[1]})"
    if function in _PREFIX:
        return f"({_PREFIX[function]}{operands[0]})"
    listed = ", ".join(map(_bare, operands))
    if function in language.C_LIBRARY:
        return f'library("{function}", {listed})'
    return f"{'abs' if function == 'absolute' else function}({listed})"


def _mapped(op: Op, operands: list[str]) -> str:
    if op.detail != "cast":
        return _applied(op.detail, *operands)
    same = op.inputs[0].dtype == op.dtype
    return operands[0] if same else _applied(dtype_name(op.dtype), *operands)


def _bare(expression: str) -> str:
    """Drop the brackets that ``_applied`` puts around an operator."""
    return expression[1:-1] if expression.startswith("(") else expression


def _neutral(function: str, dtype: DType) -> str:
    """Return the value that a reduction starts from."""
    if function in ("add", "multiply"):
        return _number(function == "multiply", dtype)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return _number(low if function == "maximum" else high, dtype)
    ends = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    return _number(ends[function == "minimum"], dtype)


class _FusedLoop:
    """Maps over one shape, which may end in a reduction. Each turn loads, computes, then stores."""

    def __init__(
        self, code: KernelWriter, kernel: Kernel, buffers: Mapping[Op, Allocation], last: Allocation
    ) -> None:
        assert kernel.shape is not None
        self.code, self.root, self.buffers, self.last = code, kernel.root, buffers, last
        self.maps = [op for op in kernel.ops if op.kind == "map"]
        self.order = row_major(kernel.shape)
        made = set(self.maps)
        views = [view for op in kernel.ops for view in op.inputs]
        self.uses = collections.Counter(x.op if x.op in made else x for x in views)
        self.values: dict[Op | View, str] = {}
        self.named = 0

        strides = [self.order, *[view.strides for view in views]]
        if self.root.kind == "reduce":
            self.out = result_strides(self.root)
            strides.append(self.out)
        dtypes = [op.dtype for op in kernel.ops] + [view.dtype for view in views]
        itemsize = min((dtype.itemsize for dtype in dtypes if dtype.kind == "f"), default=8)
        is_across = self.root.kind == "reduce" and self.root.detail[1][-1]
        self.nest = Nest(code, kernel.shape, strides, itemsize, too_short=3 if is_across else 2)
        turns = self.nest.loops[-1][0] // self.nest.width if self.nest.loops else 0
        if turns >= 4 and any(op.detail in math_library.LONG for op in self.maps):
            self.nest.width *= 2  # two chains at a time keep the processor busier
        elif turns >= 16 and self.root.kind == "reduce" and len(self.maps) <= 2:
            self.nest.width *= 4  # each running total waits for its last update
        for op in self.maps:
            if op.detail == "take" and self.nest.varies_by_lane(op.inputs[1].strides):
                self.nest.width = 1

    def write(self) -> None:
        code, nest, root = self.code, self.nest, self.root
        tables = {op.inputs[0] for op in self.maps if op.detail == "take"}
        for view in self.uses:
            if not isinstance(view, View) or view in tables or view.op.kind == "literal":
                continue
            if nest.loops and not any(view.strides):  # the same throughout
                self.values[view] = self._variable(_element(nest, view))
        if any(self.buffers[op].last_row_only for op in self.maps if op in self.buffers):
            code.add(f"is_last_row = {code.parameter(self.last, 'last')}[0]")
        if root.kind == "map":
            nest.open()
            self._turn()
        else:
            self._reduce()

    def _reduce(self) -> None:
        """Write loops over the kept axes, around those that keep a total in a register."""
        code, nest, root = self.code, self.nest, self.root
        function, reduced = root.detail
        start = _neutral(function, root.dtype)
        out = f"{code.buffer(root)}[{nest.at(self.out)}]"
        summed = [k for k, (_, axis) in enumerate(nest.loops) if reduced[axis]]
        kept = [k for k in range(len(nest.loops)) if k not in summed]
        is_across, count = (
            len(nest.loops) - 1 in summed,
            math.prod(nest.loops[k][0] for k in summed),
        )
        if is_across:
            summed, kept = summed[-1:], sorted(kept + summed[:-1])
        elif summed and nest.loops[-1][0] > 4 * nest.width and count > 16:
            summed, kept = [], sorted(kept + summed)  # many long rows are best read in order
        in_memory = not summed or any(reduced[nest.loops[k][1]] for k in kept)
        if in_memory:
            _fill(code, root, start)
        nest.open(kept)
        total = "total" if summed else out
        if summed:
            code.add(f"total = {start}")
        nest.open(summed)
        self._turn(f"{total} = {{}}", function, total)
        if summed:
            code.close(len(summed))
            total = f"across({function}, total)" if is_across else total
            code.add(f"{out} = {_bare(_applied(function, out, total)) if in_memory else total}")

    def _turn(self, accumulate: str = "", function: str = "", total: str = "") -> None:
        code = self.code
        for op in self.maps:
            expression = self._expression(op)
            once = self.uses[op] == 1 and op not in self.buffers and len(expression) <= _SHORT
            self.values[op] = expression if once else self._variable(expression)
        if accumulate:
            term = self._operand(self.root.inputs[0])
            code.add(accumulate.format(_bare(_applied(function, total, term))))
        for last_row_only in (False, True):
            stored = [op for op in self.maps if op in self.buffers]
            stored = [op for op in stored if self.buffers[op].last_row_only == last_row_only]
            if last_row_only and stored:
                code.open("if is_last_row:")
            for op in stored:
                code.add(f"{code.buffer(op)}[{self.nest.at(self.order)}] = {self.values[op]}")
            code.close(bool(last_row_only and stored))

    def _variable(self, expression: str) -> str:
        self.named += 1
        self.code.add(f"v{self.named} = {_bare(expression)}")
        return f"v{self.named}"

    def _operand(self, view: View) -> str:
        known = self.values.get(view.op) or self.values.get(view)
        if known is None:
            known = _element(self.nest, view)
            if self.uses[view] > 1 and view.op.kind != "literal":
                known = self.values[view] = self._variable(known)
        return known

    def _expression(self, op: Op) -> str:
        if op.detail == "take":
            table, offsets = op.inputs
            place = self.nest.at(table.strides, table.offset, self._operand(offsets))
            return f"{self.code.buffer(table.op)}[{place}]"
        return _mapped(op, [self._operand(view) for view in op.inputs])


def _write_tiles(code: KernelWriter, kernel: Kernel, buffers: Mapping[Op, Allocation]) -> None:
    """Write a product, and the maps that take each of its sums from a register."""
    product, *maps = kernel.ops
    tile = Tile(code, product)
    loaded: dict[str, str] = {}

    def operand(view: View, total: Accumulator) -> str:
        if view.op.kind == "literal":
            return _number(view.op.detail, view.dtype)
        element = tile.element(view, total)
        if element not in loaded:  # a bias is read once for all the rows of a tile
            loaded[element] = f"u{len(loaded)}"
            code.add(f"{loaded[element]} = {element}")
        return loaded[element]

    tile.write_sums()
    for total in tile.sums:
        values = {product: total.name}
        for number, op in enumerate(maps, 1):
            operands = [values.get(view.op) or operand(view, total) for view in op.inputs]
            values[op] = f"v{number}"
            code.add(f"v{number} = {_bare(_mapped(op, operands))}")
        for op, value in values.items():
            if op in buffers:
                tile.store(op, total, value)


def _write_check(code: KernelWriter, op: Op, fault: Allocation) -> None:
    (indices,), length = op.inputs, op.detail.length
    nest = Nest(code, op.shape, [indices.strides, row_major(op.shape)], None)
    nest.open()
    code.add(f"index = {_element(nest, indices)}")
    code.open(f"if (index < {-length}) | (index >= {length}):")
    code.add(f"{code.parameter(fault, 'fault')}[0] = index")
    code.add("return True")
    code.close()
    code.add(f"{_element(nest, whole(op))} = where(index < 0, index + {length}, index)")
    code.close(len(nest.loops))
    code.add("return False")


def _write_draw(code: KernelWriter, op: Op) -> None:
    addresses, *bounds = op.inputs
    out, count, nest = code.buffer(op), math.prod(op.shape), Nest(code, (), [], None)
    call = f"c_call({code.buffer(addresses.op)}[0], {code.buffer(addresses.op)}[1]"
    if op.detail == "integers":
        low, high = [_element(nest, x) for x in bounds]
        code.add(f"{call}, {low}, {high} - {low}, {count}, 0, {out})")
    elif op.detail == "permutation":  # Fisher and Yates's shuffle, from the back
        code.add(f"for i in range({count}): {out}[i] = i")
        code.open(f"for k in range({count - 1}):")
        code.add(f"i = {count - 1} - k")
        code.add(f"j = {call}, i)")
        for line in (f"held = {out}[i]", f"{out}[i] = {out}[j]", f"{out}[j] = held"):
            code.add(line)
    else:
        code.add(f"{call}, {count}, {out})")


def _write_assemble(code: KernelWriter, op: Op, *, is_in_place: bool) -> None:
    mode, pieces = op.detail
    if mode == "add":
        _fill(code, op, _number(0, op.dtype))
    inputs = iter(op.inputs[is_in_place:])
    for strides, offset, scattered in pieces[is_in_place:]:
        views = [next(inputs) for _ in range(1 + scattered)]
        if not views[0].size:
            continue
        nest = Nest(code, views[0].shape, [strides, *[x.strides for x in views]], op.dtype.itemsize)
        place = nest.at(strides, offset, _element(nest, views[1]) if scattered else "")
        if not nest.varies_by_lane(strides):  # two lanes might add to the same place
            nest.width = 1
        nest.open()
        target, value = f"{code.buffer(op)}[{place}]", _element(nest, views[0])
        code.add(f"{target} = {target} + {value}" if mode == "add" else f"{target} = {value}")
        code.close(len(nest.loops))


def _write_transpose(code: KernelWriter, op: Op) -> None:
    (source,), out = op.inputs, row_major(op.shape)
    down, across = source.strides.index(1), len(out) - 1
    fits = code.processor.vector_bytes // max(op.dtype.itemsize, 4)
    size = 1 << (min(op.shape[down], op.shape[across], fits).bit_length() - 1)
    indices = [f"i{axis}" for axis in range(len(out))]
    for axis, name in enumerate(indices):
        code.open_blocks(name, op.shape[axis], size if axis in (down, across) else 1)
    read = position(indices, source.strides, source.offset)
    code.add(
        f"transpose_block({code.buffer(op)}, {position(indices, out)}, {out[down]}, "
        f"{code.buffer(source.op)}, {read}, {source.strides[-1]}, {size})"
    )
