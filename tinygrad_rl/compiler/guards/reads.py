"""The record of what a step has read, as it was before the step could change it.

An object is outside the step if links and items lead to it from the step's function, its arguments
or a global. The others are the step's own, and need no guard.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_rl.compiler.guards.links import (
    ATOMS,
    MAPPINGS,
    MISSING,
    SEQUENCES,
    Link,
    attribute,
    attributes_of,
    class_attribute,
    contents_of,
    is_immutable,
    items_of,
)
from tinygrad_rl.compiler.tracing.origins import is_users
from tinygrad_rl.compiler.tracing.traced import Traced
from tinygrad_rl.core import Parameter, Setting, Tensor
from tinygrad_rl.core.notes.names import LayerName
from tinygrad_rl.operation import PRIMITIVES, Primitive

#: IPython's autoreload replaces these inside a function that stays the same object.
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")
_UNNAMED = "an object that it holds"


@dataclass
class Seen:
    """What the step has read of one object."""

    value: Any
    #: What messages call the object, once it is known to be outside the step.
    name: str | None = None
    links: dict[Link, Any] = field(default_factory=dict)
    #: Attributes that the step may have set, and has not read.
    stores: dict[Link, Any] = field(default_factory=dict)
    #: Whether the object was used as a whole, and if it is a container, what it held.
    whole: bool = False
    contents: Any = None
    #: Whether it is a Tensor, but no Parameter, whose gradient was used.
    has_graph: bool = False

    def held(self) -> Iterator[tuple[str, Any]]:
        """Yield the objects that the step may have reached through this one, with their names."""
        name = self.name or _UNNAMED
        for link, target in self.links.items():
            yield name if link.key in ("cell_contents", "__dict__") else link.key, target
        is_function = isinstance(self.value, types.FunctionType)
        names = self.value.__code__.co_freevars if is_function else ()
        for k, item in enumerate(items_of(self.value, self.contents) if self.whole else ()):
            yield names[k] if k < len(names) else name, item


def is_fixed(value: Any) -> bool:
    """Tell whether nothing behind an object needs watching."""
    cls = type(value)
    if issubclass(cls, ATOMS):
        return is_immutable(cls) or cls is LayerName
    if issubclass(cls, type):
        return is_immutable(value) or value is Traced
    if cls is Primitive:
        return PRIMITIVES.get(value.name) is value
    return cls in (Traced, types.CodeType, np.finfo, np.iinfo) or value is MISSING


def _is_engines(owner: Any, name: str) -> bool:
    """Tell an attribute of a Tensor or a Setting, unless the user or a subclass has added it."""
    if not issubclass(type(owner), (Tensor, Setting)) or name in attributes_of(owner):
        return False
    classes = type(owner).__mro__
    home = next((cls for cls in classes if name in vars(cls)), classes[0])
    return home is object or home.__module__.startswith("tinygrad_rl.")


class Reads:
    """All that one run of a step has read.

    ``vet`` is shown each object that a loose link leads to. What an ``earlier`` run has met too is
    outside the step, by whatever way it came.
    """

    def __init__(self, vet: Callable[[Any], None], earlier: Reads | None) -> None:
        self.seen: dict[int, Seen] = {}
        self._vet, self._earlier = vet, earlier.seen if earlier else {}
        #: Loose links start at a computed value, as in ``layers[i].bias``: at any object, then.
        self._loose: dict[tuple[Link, str], None] = {}
        self._used: list[Any] = []

    def outside(self) -> list[Seen]:
        """Return what was seen of the objects that were there before the step."""
        return [seen for seen in self.seen.values() if seen.name]

    def entry(self, value: Any) -> Seen:
        """Return the record of an object."""
        if id(value) not in self.seen:
            name = _UNNAMED if id(value) in self._earlier else None
            self.seen[id(value)] = Seen(value, name)
        return self.seen[id(value)]

    def add_root(self, value: Any, name: str = _UNNAMED) -> None:
        """Note that an object is outside the step, with all that it leads to."""
        unvisited = [(name, value)]
        while unvisited:
            name, value = unvisited.pop()
            if not is_fixed(value) and (seen := self.entry(value)).name in (None, _UNNAMED):
                is_new, seen.name = seen.name is None, name
                unvisited += seen.held() if is_new else ()

    def read(self, owner: Any, link: Link) -> Any:
        """Follow a link, and remember where it led the first time."""
        cls = type(owner)
        if _is_engines(owner, link.key):
            uses_graph = link.key in ("grad", "backward") and not isinstance(owner, Parameter)
            self.entry(owner).has_graph |= uses_graph
            self._read_tensor(owner, link)
            return MISSING
        value = link.follow(owner)
        if is_fixed(owner) or link in (seen := self.entry(owner)).links:
            return value
        seen.links[link] = seen.stores.pop(link, value)
        if seen.name:
            is_holder = link.key in ("cell_contents", "__dict__")
            self.add_root(seen.links[link], seen.name if is_holder else link.key)
        elif link.how == "attribute" and value is class_attribute(cls, link.key):
            self.read_root(cls, link)  # the object may be the step's own, but its class is not
        return value

    def read_root(self, owner: Any, link: Link) -> Any:
        """Follow a link from a module, a class or some globals."""
        self.add_root(owner)
        return self.read(owner, link)

    def _read_tensor(self, owner: Any, link: Link) -> None:
        """The trace itself sees the value and the gradient. This notes the rest."""
        if link.key == "name" and isinstance(owner, Tensor):
            self.entry(owner).links.setdefault(link, owner.name)
        member = class_attribute(type(owner), link.key)
        if isinstance(member, types.FunctionType):
            self.read_root(type(owner), link)

    def read_all(self, owner: Any) -> list[Any]:
        """Note that the step may read any attribute of an object, and return them."""
        if is_fixed(owner) or isinstance(owner, (Tensor, Setting)):
            return []
        names = {"__dict__": None} if hasattr(owner, "__dict__") else {}
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for name, member in () if is_immutable(cls) else vars(cls).items():
                is_data = not name.startswith(("__", "_abc_")) and not hasattr(member, "__get__")
                if is_data or isinstance(member, types.MemberDescriptorType):
                    names[name] = None
        if isinstance(owner, type):
            del names["__dict__"]
        found = [self.read(owner, attribute(name)) for name in names]
        for value in found:
            self.use(value)
        return found

    def read_loose(self, link: Link, how: str = "present") -> None:
        """Follow a link from every object that the step has used or will use.

        ``how`` is "present" if an object that lacks it would raise, "optional" if that would give
        a default, and "store" if the step sets it. "library" is "present" on a library's line.
        """
        if link.how == "attribute" and (link, how) not in self._loose:
            self._loose[link, how] = None
            for owner in list(self._used):
                self._read_loosely(owner, link, how)

    def _read_loosely(self, owner: Any, link: Link, how: str) -> None:
        if isinstance(owner, type) and issubclass(owner, (Tensor, Setting)):
            return  # its instances answer for it
        if _is_engines(owner, link.key):
            if how != "library":
                self._read_tensor(owner, link)
            return
        found = link.follow(owner)
        if isinstance(found, types.WrapperDescriptorType):
            return  # an operator of a C type is as safe as the object itself
        if how == "store":
            if link not in (seen := self.entry(owner)).links:
                seen.stores.setdefault(link, found)
        elif found is not MISSING or how == "optional":
            self.use(self.read(owner, link))
            self._vet(found)
            for name in found if link.key == "__match_args__" and found is not MISSING else ():
                self._read_loosely(owner, attribute(name), "present")

    def use(self, value: Any) -> None:
        """Note that the step may read all that an object holds, but for its attributes."""
        if is_fixed(value) or (seen := self.entry(value)).whole:
            return
        seen.whole, seen.contents = True, contents_of(value)
        if seen.name:
            for name, item in list(seen.held()):
                self.add_root(item, name)
        for item in items_of(value, seen.contents):
            self.use(item)
        if isinstance(value, operator.attrgetter):
            for name in ".".join(value.__reduce__()[1]).split("."):
                self.read_loose(attribute(name))
        elif isinstance(value, types.CellType):
            held = self.read(value, attribute("cell_contents"))
            # Of a dict or an array, one item or the shape may be all that the step needs.
            if not isinstance(held, (dict, np.ndarray, types.ModuleType)):
                self.use(held)
        elif isinstance(value, types.FunctionType):
            for name in _FUNCTION_PARTS if is_users(value.__code__) else ():
                if getattr(value, name) is not None:
                    self.use(self.read(value, attribute(name)))
        elif isinstance(value, Tensor) and not isinstance(value, Parameter):
            seen.links[attribute("requires_grad")] = value.requires_grad
        is_plain = is_immutable(type(value)) and isinstance(
            value, (np.ndarray, tuple, *MAPPINGS, *SEQUENCES)
        )
        if not is_plain:
            self._used.append(value)
            for link, how in list(self._loose):
                self._read_loosely(value, link, how)
