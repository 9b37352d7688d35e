"""The values that a step, or the body of a scan, finds in the slots and leaves in them."""

from collections.abc import Hashable
from typing import Any

from tinygrad_rl.compiler.tracing import state
from tinygrad_rl.compiler.tracing.program import Node, Type
from tinygrad_rl.compiler.tracing.state import Slot
from tinygrad_rl.compiler.tracing.tape import TAPE
from tinygrad_rl.compiler.tracing.traced import Traced, lifted, new_input, node_of, running_tape
from tinygrad_rl.core import Parameter
from tinygrad_rl.core.node import next_order
from tinygrad_rl.operation import Value

#: What a slot holds: a value of the program, None, or a flag.
Content = Node | bool | None


def kind_of(content: Content) -> Type | bool | None:
    """Return ``Slot.kind`` for what a slot holds."""
    return content.type if isinstance(content, Node) else content


class SlotValues:
    """Holds the slots' values for the length of a trace."""

    def __init__(self) -> None:
        self.first_order = next_order()
        #: What was found in each slot that was read before it was written.
        self.reads: list[tuple[Slot, Content]] = []
        self.values: dict[Hashable, Value] = {}
        self._written: dict[Hashable, Slot] = {}
        self._local: dict[int, Any] = {}

    def is_local(self, owner: Any) -> bool:
        """Tell a Parameter or Setting that the traced code itself has made."""
        if isinstance(owner, Parameter):
            return getattr(owner, "order", self.first_order) >= self.first_order
        try:
            Slot(owner, "value").get()
        except AttributeError:
            self._local[id(owner)] = owner
        return id(owner) in self._local

    def found_in(self, slot: Slot) -> Value:
        """Return what a slot holds at the start."""
        if not isinstance(slot.kind(), Type):
            return slot.get()
        with running_tape().inside(None):
            return new_input(slot.get(), state.label_of(slot))

    def read(self, slot: Slot) -> Value:
        """Return what a slot holds now."""
        if self.is_local(slot.owner) or TAPE.get() is None:
            return slot.get()
        if slot.key not in self.values:
            value = content = self.values[slot.key] = self.found_in(slot)
            if isinstance(value, Traced):
                content, value.editable = value.node, slot.name == "_grad"
            self.reads.append((slot, content))
        return self.values[slot.key]

    def write(self, slot: Slot, value: Value) -> None:
        """Give a slot a new value."""
        if self.is_local(slot.owner):
            slot.set(value)
            return
        if slot.name == "requires_grad":
            value = bool(value)
        elif value is not None:
            value = lifted(value)
            if slot.name == "value" and not value.node.type.weak:
                value = value.item()  # a Setting holds a Python number
            value = Traced(node_of(value), value.sample, editable=slot.name == "_grad")
        self.values[slot.key], self._written[slot.key] = value, slot

    def writes(self) -> list[tuple[Slot, Content]]:
        """Return what is left in each slot that was written."""
        for slot, found in self.reads:
            if isinstance(found, Node) and getattr(self.values[slot.key], "node", 0) is not found:
                self._written[slot.key] = slot  # also by an edit in place, as in p.grad[0] = 0
        values = {key: self.values[key] for key in self._written}
        return [
            (self._written[key], value.node if isinstance(value, Traced) else value)
            for key, value in values.items()
        ]
