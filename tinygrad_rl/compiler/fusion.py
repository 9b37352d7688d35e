"""Dropping dead ops, and grouping the others into kernels that pass over memory once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tinygrad_rl.compiler.loops import SOURCES, Op, Shape, View

#: LLVM's time grows faster than the length of a function, so a longer chain is cut.
_LONGEST_KERNEL = 120


@dataclass(eq=False)
class Kernel:
    """Ops that become one function. All but the last are maps over the same shape."""

    ops: list[Op]
    #: The shape that its loops cover, or None if no other op can join them.
    shape: Shape | None

    @property
    def root(self) -> Op:
        return self.ops[-1]

    def may_fail(self) -> bool:
        """Tell whether the step can end here."""
        root = self.root
        return root.kind == "check" or (root.kind == "numpy" and root.detail.may_fail)


def in_step(reader: Op, position: int) -> bool:
    """Tell whether an op reads each element of an input just as its loops reach that element."""
    view: View = reader.inputs[position]
    if reader.kind not in ("map", "reduce") or (reader.detail == "take" and position == 0):
        return False
    return view.is_whole()


def _loop_shape(op: Op) -> Shape | None:
    return op.shape if op.kind == "map" else op.inputs[0].shape if op.kind == "reduce" else None


def fuse(ops: list[Op], wanted: Iterable[Op]) -> list[Kernel]:
    """Return the kernels that compute the wanted ops, in order.

    From the last op to the first, a map joins the earliest kernel that uses it, if that kernel can
    take each element as it is made.
    """
    live = set(wanted)
    kernels: list[Kernel] = []  # the last to run comes first
    users: dict[Op, list[tuple[int, bool]]] = defaultdict(list)
    for op in reversed(ops):
        has_effect = op.kind == "check" or (op.kind == "numpy" and op.detail.has_effect)
        if op.kind in SOURCES or not (op in live or op in users or has_effect):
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
    return _joined(kernels[::-1])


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
