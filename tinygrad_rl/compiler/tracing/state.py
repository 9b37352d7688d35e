"""What a step changes: the slots of Parameters and Settings, and how a trace watches them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from tinygrad_rl.compiler.tracing.program import Type
from tinygrad_rl.core import Parameter, Setting
from tinygrad_rl.core.threads import mode_variable
from tinygrad_rl.operation import Value

_NAMES = {Parameter: ("_array", "_grad", "requires_grad"), Setting: ("value",)}
#: What reads and writes each slot, also while a trace has put a property in its place.
DESCRIPTORS: dict[str, Any] = {name: getattr(cls, name) for cls in _NAMES for name in _NAMES[cls]}


class Slot(NamedTuple):
    """One attribute of a Parameter or a Setting."""

    owner: Any
    name: str

    @property
    def key(self) -> tuple[int, str]:
        """What tells slots apart. A Parameter's own ``==`` compares elements."""
        return id(self.owner), self.name

    def get(self) -> Value:
        """Return the value, as eager code would read it."""
        try:
            return DESCRIPTORS[self.name].__get__(self.owner)
        except AttributeError:
            return take_back(self.owner, self.name)

    def set(self, value: Value) -> None:
        """Replace the value, as eager code would."""
        DESCRIPTORS[self.name].__set__(self.owner, value)

    def lend(self, refill: Callable[[Any], Value]) -> None:
        """Empty the slot. When Python next reads it, ``refill(owner)`` is called."""
        if not hasattr(Setting, "__getattr__"):  # only now, since it slows every attribute a little
            Parameter.__getattr__ = Setting.__getattr__ = take_back  # type: ignore[attr-defined]
        try:
            self.owner._lent[self.name] = refill
        except AttributeError:
            self.owner._lent = {self.name: refill}
        DESCRIPTORS[self.name].__delete__(self.owner)

    def can_lend(self) -> bool:
        """Tell whether the owner's class leaves ``__getattr__`` to us."""
        return getattr(type(self.owner), "__getattr__", take_back) is take_back

    def kind(self) -> Type | bool | None:
        """Return what a trace assumes of the value: its type, or that it is None or a flag."""
        value = self.get()
        if self.name == "requires_grad":
            return bool(value)
        return None if value is None else Type.of(value)


def take_back(owner: Any, name: str) -> Value:
    """Refill a slot that was lent. As ``__getattr__``, this runs only for one that is empty."""
    if name in DESCRIPTORS and name in getattr(owner, "_lent", ()):
        return owner._lent[name](owner)
    message = f"{type(owner).__name__!r} object has no attribute {name!r}"
    raise AttributeError(message, name=name, obj=owner)


def label_of(slot: Slot) -> str:
    """Return what generated code calls a slot."""
    if slot.name == "value":
        return "setting"
    name = slot.owner.name or ("weight" if Slot(slot.owner, "requires_grad").get() else "memory")
    return f"{name}_grad" if slot.name == "_grad" else str(name)


class Observer(Protocol):
    """Takes over the slots while a step is traced."""

    def read(self, slot: Slot) -> Value: ...
    def write(self, slot: Slot, value: Value) -> None: ...


OBSERVER: ContextVar[Observer | None] = mode_variable("observer", None)


def _property(name: str) -> property:
    def get(owner: Any) -> Value:
        observer, slot = OBSERVER.get(), Slot(owner, name)
        return slot.get() if observer is None else observer.read(slot)

    def put(owner: Any, value: Value) -> None:
        observer, slot = OBSERVER.get(), Slot(owner, name)
        if observer is None:
            slot.set(value)
        else:
            observer.write(slot, value)

    return property(get, put)


_PROPERTIES = {name: _property(name) for name in DESCRIPTORS}
_TRACING = threading.RLock()


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Show an observer every use of a slot in this context. Other threads go on as usual."""
    with _TRACING:
        token = OBSERVER.set(observer)
        before = {(cls, name): vars(cls).get(name) for cls in _NAMES for name in _NAMES[cls]}
        try:
            for cls, name in before:
                setattr(cls, name, _PROPERTIES[name])
            yield
        finally:
            OBSERVER.reset(token)
            for (cls, name), descriptor in before.items():
                if descriptor is None:
                    delattr(cls, name)
                else:
                    setattr(cls, name, descriptor)
