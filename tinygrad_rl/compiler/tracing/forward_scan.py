"""Tracing ``tg.scan`` as a loop, wherever one run of its body can stand for all the steps.

Where it cannot, ``scan`` runs a step as plain Python, and asks again. So a first step that is
unlike the rest, as when it makes the gradients that they add to, stands before the loop.
"""

import contextlib
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.backward_scan import ScanPrimitive
from tinygrad_rl.compiler.tracing.bodies import Body
from tinygrad_rl.compiler.tracing.layered import Layers
from tinygrad_rl.compiler.tracing.observer import SlotValues, kind_of
from tinygrad_rl.compiler.tracing.program import Node
from tinygrad_rl.compiler.tracing.state import OBSERVER, Slot
from tinygrad_rl.compiler.tracing.tape import TAPE, UnlikeStepsError
from tinygrad_rl.compiler.tracing.traced import Traced, lifted, sample_of
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.operation import Value
from tinygrad_rl.transforms.scan import StepFunction, is_numeric

Tracking = list[bool | None]


class ScanTracer:
    """The ``LoopTracer`` of one trace. It tells ``unrolled`` why a scan is no loop."""

    def __init__(self, unrolled: list[str]) -> None:
        self._unrolled = unrolled

    def lifted(self, array: Any) -> Value:
        return array if TAPE.get() is None else lifted(array, editable=True)

    def loop(
        self, step: StepFunction, carry: Any, xs: Any, length: int, reverse: bool, is_last_try: bool
    ) -> tuple[Any, Any] | None:
        if (tape := TAPE.get()) is None:  # a function is running on its samples
            return None
        tracking = [Layers.of(x).tracking for x in trees.flatten(carry) if _is_data(x)]
        while True:
            start, before = len(tape.nodes), list(tracking)
            try:
                return _attempt(Body(length, reverse), step, carry, xs, tracking)
            except UnlikeStepsError as reason:
                tape.drop_since(start)
                if tracking == before:
                    if is_last_try:
                        self._unrolled.append(f"At {refusals.users_line()}, its function {reason}.")
                    return None


def _is_data(leaf: Any) -> bool:
    """Any other object in a carry has to come back as itself."""
    return is_numeric(leaf) and not isinstance(leaf, Parameter)


def _attempt(
    body: Body, step: StepFunction, carry: Any, xs: Any, tracking: list[Tracking]
) -> tuple[Any, Any]:
    """Trace the body. Where a carry comes back tracked, note that in ``tracking`` and give up."""
    tape, given = body.tape, trees.flatten(carry)
    slots, forms = _BodySlots(body), iter(tracking)
    roots = [step, *[x for x in given if not _is_data(x)]]
    given, xs = _seen(given), _seen(xs)
    token = OBSERVER.set(slots)
    try:
        with tape.inside(body.scan):
            found = [body.carry(x, next(forms)) if _is_data(x) else x for x in given]
            row = trees.map_leaves(body.row, xs)
            with tape.watch.repeating(roots) if tape.watch else contextlib.nullcontext():
                returned, y = _seen(step(trees.unflatten(carry, found), row))
            nexts = trees.flatten(returned)
            _require_alike(given, nexts, tracking)
            if any(getattr(x, "_grad", None) is not None for x in _tensors([found, row])):
                raise UnlikeStepsError("calls backward() through its carry or its x")
            written = slots.close()
    finally:
        OBSERVER.reset(token)

    data = [new for old, new in zip(given, nexts, strict=True) if _is_data(old)]
    finals = iter(body.close(data, trees.flatten(y), ScanPrimitive))
    for slot, node, value in written:
        slots.outer.write(slot, value if node is None else body.final(node, sample_of(value)))
    last = [next(finals) if _is_data(x) else x for x in given]
    return trees.unflatten(carry, last), trees.map_leaves(body.stacked, y)


def _seen(tree: Any) -> Any:
    """By way of an operation, the trace sees a tracked Tensor that comes from outside the step."""
    return trees.map_leaves(
        lambda x: +x if isinstance(x, Tensor) and _is_data(x) and x.requires_grad else x, tree
    )


def _tensors(tree: Any) -> list[Value]:
    return [x for x in trees.flatten(tree) if isinstance(x, Tensor) and _is_data(x)]


def _require_alike(given: list[Any], returned: list[Any], tracking: list[Tracking]) -> None:
    """Refuse a carry that comes back as another kind of value than the step was given."""
    pairs = list(zip(given, returned, strict=True))
    if not all(_is_data(new) if _is_data(old) else new is old for old, new in pairs):
        raise UnlikeStepsError("returns another object in its carry, which is no array")
    before, order = list(tracking), (None, False, True).index
    for k, (old, new) in enumerate([map(Layers.of, pair) for pair in pairs if _is_data(pair[0])]):
        is_bare_again = new.tensors[0] is None and tracking[k][0] is not None
        if old.type != new.type or old.levels != new.levels or is_bare_again:
            tracking[:] = before
            raise UnlikeStepsError("returns another kind of value in its carry")
        tracking[k] = [max(both, key=order) for both in zip(tracking[k], new.tracking, strict=True)]
    if tracking != before:
        raise UnlikeStepsError("returns a carry that has come to be tracked")


class _BodySlots(SlotValues):
    """Makes a carry of each slot that the body uses. Lowering drops those that do not change."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self._body = body
        self.outer: Any = OBSERVER.get()

    def found_in(self, slot: Slot) -> Value:
        with self._body.tape.inside(self._body.scan.parent):
            value = self.outer.read(slot)
        return value if value is None or slot.name == "requires_grad" else self._body.carried(value)

    def close(self) -> list[tuple[Slot, Node | None, Value]]:
        """Return each slot that the body writes, its carry if it has one, and a step's value."""
        found = {slot.key: content for slot, content in self.reads}
        written = []
        for slot, content in self.writes():
            if kind_of(found.get(slot.key, content)) != kind_of(content):
                raise UnlikeStepsError("leaves another kind of value in a Parameter than it finds")
            value, carry = self.values[slot.key], found.get(slot.key)
            if isinstance(value, Traced):
                carry = carry or self._body.carried(_zeros_like(value.sample)).node
                self._body.scan.carries[carry] = value.node  # type: ignore[index]
            written.append((slot, carry if isinstance(carry, Node) else None, value))
        return written


def _zeros_like(sample: Value) -> Value:
    return np.zeros_like(sample)[()] if hasattr(sample, "dtype") else type(sample)()
