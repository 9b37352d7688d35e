"""Grouping ops into kernels that pass over memory once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tinygrad_rl.compiler.loops import language, math_library
from tinygrad_rl.compiler.loops.ir import SOURCES, Op, View
from tinygrad_rl.compiler.loops.strides import Shape, common_shape, laid_out, merged_shape

#: LLVM's time grows faster than the length of a function, so a longer chain is cut.
_LONGEST_KERNEL = 120
#: A product's tile has a copy of its maps for each register. That takes time to compile, so the
#: maps must be few and light, and the product must have enough elements to repay it.
_MOST_MAPS_IN_TILE, _SMALLEST_FUSED_PRODUCT = 4, 4096
#: Beside a longer sum the maps take no time, and a product that is alone can be split along it.
_LONGEST_FUSED_SUM = 512
_HEAVY = {*math_library.LONG, *language.C_LIBRARY, "take"}


@dataclass(eq=False)
class Kernel:
    """Ops that become one function. All are maps over one shape, but for the first or last."""

    ops: list[Op]
    #: The shape that its loops cover, or None if no other op can join them.
    shape: Shape | None

    @property
    def root(self) -> Op:
        return self.ops[-1]

    @property
    def work(self) -> int:
        return sum(op.work for op in self.ops)


def in_step(reader: Op, position: int) -> bool:
    """Tell whether an op reads each element of an input just as its loops reach that element."""
    view: View = reader.inputs[position]
    if reader.kind not in ("map", "reduce") or reader.detail == "take":
        return False
    return view.is_whole()


def result_strides(op: Op) -> Shape:
    """Return the strides of a reduction's result along the axes of its input."""
    return laid_out(op.inputs[0].shape, [k for k, gone in enumerate(op.detail[1]) if not gone])


def _loop_shape(op: Op) -> Shape | None:
    if op.kind not in ("map", "reduce") or not op.inputs[0].size:
        return None
    out = [result_strides(op)] if op.kind == "reduce" else []
    return merged_shape(op.inputs[0].shape, *[view.strides for view in op.inputs], *out)


def _shared(a: Shape | None, b: Shape | None) -> Shape | None:
    return None if a is None or b is None else common_shape(a, b)


def _in_one_shape(kernel: Kernel) -> Kernel:
    """Reshape a kernel's maps and its reduction to the shape of its loops."""
    shape = kernel.ops[0].shape if kernel.shape is None else kernel.shape
    for op in kernel.ops:
        if op.kind == "reduce":
            out = View(op, op.inputs[0].shape, result_strides(op)).regrouped(shape)
            op.shape = out.axes(out.varying()).shape
            op.detail = op.detail[0], tuple([not stride for stride in out.strides])
        elif op.kind == "map" and op.shape != shape:
            op.shape = shape
        else:
            continue
        op.inputs = tuple([view.regrouped(shape) for view in op.inputs])
    return kernel


def fuse(ops: list[Op], wanted: Iterable[Op]) -> list[Kernel]:
    """Return the kernels of some ops, in order. The wanted ops are written to memory.

    From the last op to the first, a map joins the earliest kernel that uses it, if that kernel can
    take each element as it is made.
    """
    kernels: list[Kernel] = []  # the last to run comes first
    users: dict[Op, list[tuple[int, bool]]] = defaultdict(list)
    for op in reversed(ops):
        if op.kind in SOURCES:
            continue
        uses = users.get(op, [])
        number = max((number for number, _ in uses), default=None)
        shape = _loop_shape(op)
        if (
            op.kind == "map"
            and number is not None
            and (shared := _shared(kernels[number].shape, shape)) is not None
            and len(kernels[number].ops) < _LONGEST_KERNEL
            and all(fusable for user, fusable in uses if user == number)
        ):
            kernels[number].shape = shared
        else:
            number = len(kernels)
            kernels.append(Kernel([], shape))
        kernels[number].ops.insert(0, op)
        for position, view in enumerate(op.inputs):
            users[view.op].append((number, in_step(op, position)))
    return list(map(_in_one_shape, _with_products(_joined(kernels[::-1]), set(wanted))))


def _joined(kernels: list[Kernel]) -> list[Kernel]:
    """Move each kernel of maps into its first user, or else its neighbour, if their loops agree.

    That gathers the several results of an update rule, and the many small kernels of scalars.
    """
    readers: dict[Op, list[Op]] = defaultdict(list)
    home = {op: number for number, kernel in enumerate(kernels) for op in kernel.ops}
    for op in home:
        for view in op.inputs:
            readers[view.op].append(op)
    result = []
    for number, kernel in enumerate(kernels):
        users = {home[reader] for op in kernel.ops for reader in readers[op]} - {number}
        if not users and len(kernel.ops) == 1 and kernel.shape:
            # A copy into a slot goes with the next reader of its source.
            others = readers[kernel.root.inputs[0].op][-_LONGEST_KERNEL:]
            users = {home[reader] for reader in others if home[reader] > number}
        for later in (min(users, default=number + 1), number + 1):
            if later < len(kernels) and _can_join(kernel, kernels[later]):
                kernels[later].ops[:0] = kernel.ops
                kernels[later].shape = _shared(kernel.shape, kernels[later].shape)
                home |= dict.fromkeys(kernel.ops, later)
                break
        else:
            result.append(kernel)
    return result


def _with_products(kernels: list[Kernel], wanted: set[Op]) -> list[Kernel]:
    """Let a product apply the maps that follow it, while each tile is still in registers.

    Tiles overlap, so a wanted op, which may be updated in place, is left out.
    """
    unread: dict[Op, Kernel] = {}
    moved = set()
    for kernel in kernels:
        sources = dict.fromkeys(view.op for op in kernel.ops for view in op.inputs)
        products = [unread.pop(op) for op in sources if op in unread]
        fitting = [x for x in products if x.root not in wanted and _fits_tile(x.root, kernel)]
        if fitting and wanted.isdisjoint(kernel.ops):
            moved.add(fitting[-1])
            kernel.ops, kernel.shape = [fitting[-1].root, *kernel.ops], None
        elif kernel.root.kind == "matmul":
            unread[kernel.root] = kernel
        if any(op in wanted for op in kernel.ops):  # or it could not overwrite a product's input
            unread = {op: x for op, x in unread.items() if x is kernel}
    return [kernel for kernel in kernels if kernel not in moved]


def _fits_tile(product: Op, kernel: Kernel) -> bool:
    views = [view for op in kernel.ops for view in op.inputs]
    return (
        _shared(product.shape, kernel.shape) == _shared(product.shape, product.shape)
        and math.prod(product.shape) >= _SMALLEST_FUSED_PRODUCT
        and product.inputs[0].size < _LONGEST_FUSED_SUM * math.prod(product.shape[:-1])
        and len(kernel.ops) <= _MOST_MAPS_IN_TILE
        and all(op.kind == "map" and op.detail not in _HEAVY for op in kernel.ops)
        and all(view.strides[-1] in (0, 1) for view in views)
        and all(view.is_whole() for view in views if view.op is product)
    )


def _can_join(first: Kernel, second: Kernel) -> bool:
    if first.root.kind != "map" or _shared(first.shape, second.shape) is None:
        return False
    made = set(first.ops)
    return len(made) + len(second.ops) <= _LONGEST_KERNEL and all(
        in_step(op, position)
        for op in second.ops
        for position, view in enumerate(op.inputs)
        if view.op in made
    )
