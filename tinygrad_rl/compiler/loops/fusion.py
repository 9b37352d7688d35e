"""Grouping ops into kernels that pass over memory once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tinygrad_rl.compiler.loops import language, math_library
from tinygrad_rl.compiler.loops.ir import SOURCES, Op, Shape, View

#: LLVM's time grows faster than the length of a function, so a longer chain is cut.
_LONGEST_KERNEL = 120
#: A product's tile has a copy of its maps for each register. That takes time to compile, so the
#: maps must be few and light, and the product must have enough elements to repay it.
_MOST_MAPS_IN_TILE, _SMALLEST_FUSED_PRODUCT = 4, 4096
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

    def may_fail(self) -> bool:
        """Tell whether the step can end here. Ctrl-C can end a scan."""
        root = self.root
        return root.kind in ("check", "scan") or (root.kind == "numpy" and root.detail.may_fail)


def in_step(reader: Op, position: int) -> bool:
    """Tell whether an op reads each element of an input just as its loops reach that element."""
    view: View = reader.inputs[position]
    if reader.kind not in ("map", "reduce") or (reader.detail == "take" and position == 0):
        return False
    return view.is_whole()


def _loop_shape(op: Op) -> Shape | None:
    return op.shape if op.kind == "map" else op.inputs[0].shape if op.kind == "reduce" else None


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
        if not (
            op.kind == "map"
            and number is not None
            and kernels[number].shape == op.shape
            and len(kernels[number].ops) < _LONGEST_KERNEL
            and all(fusable for user, fusable in uses if user == number)
        ):
            number = len(kernels)
            kernels.append(Kernel([], _loop_shape(op)))
        kernels[number].ops.insert(0, op)
        for position, view in enumerate(op.inputs):
            users[view.op].append((number, in_step(op, position)))
    return _with_products(_joined(kernels[::-1]), set(wanted))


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
        for later in (min(users, default=number + 1), number + 1):
            if later < len(kernels) and _can_join(kernel, kernels[later]):
                kernels[later].ops[:0] = kernel.ops
                home |= dict.fromkeys(kernel.ops, later)
                break
        else:
            result.append(kernel)
    return result


def _with_products(kernels: list[Kernel], wanted: set[Op]) -> list[Kernel]:
    """Let a product apply the maps that follow it, while each tile is still in registers.

    Tiles overlap, so a wanted op, which may be updated in place, is left out.
    """
    result: list[Kernel] = []
    for kernel in kernels:
        product = result[-1].root if result else None
        if product and _fits_tile(product, kernel) and wanted.isdisjoint([product, *kernel.ops]):
            result[-1] = Kernel([product, *kernel.ops], None)
        else:
            result.append(kernel)
    return result


def _fits_tile(product: Op, kernel: Kernel) -> bool:
    views = [view for op in kernel.ops for view in op.inputs]
    uses = [view for view in views if view.op is product]
    return (
        product.kind == "matmul"
        and product.shape == kernel.shape
        and math.prod(product.shape) >= _SMALLEST_FUSED_PRODUCT
        and len(kernel.ops) <= _MOST_MAPS_IN_TILE
        and all(op.kind == "map" and op.detail not in _HEAVY for op in kernel.ops)
        and all(view.strides[-1] in (0, 1) for view in views)
        and bool(uses)
        and all(view.is_whole() for view in uses)
    )


def _can_join(first: Kernel, second: Kernel) -> bool:
    if first.root.kind != "map" or first.shape != second.shape:
        return False
    made = set(first.ops)
    return len(made) + len(second.ops) <= _LONGEST_KERNEL and all(
        in_step(op, position)
        for op in second.ops
        for position, view in enumerate(op.inputs)
        if view.op in made
    )
