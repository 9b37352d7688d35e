"""Finding what a step reads from outside itself: globals, closure names, attributes and items.

While the step is traced, each line that runs is looked up in its bytecode for chains such as
``self.config["gamma"]``, and each link of a chain is noted with the value that it had. The links
that can be reached from the step become guards, and one that the step itself changed is refused.
"""

from __future__ import annotations

import collections
import functools
import gc
import operator
import random
import sys
import types
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tinygrad_rl.compiler.chains import MISSING, Link, attributes_of, chains_of
from tinygrad_rl.compiler.refusals import LIBRARIES, PACKAGE
from tinygrad_rl.core import Parameter, Setting
from tinygrad_rl.operation import Operand, Primitive

MAPPINGS = (dict, types.MappingProxyType)
SEQUENCES = (list, collections.deque, set)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
ATOMS = (float, int, str, bytes, complex, type(None), np.generic, np.dtype, np.ufunc)
_ENGINE = ("numpy.", *[f"tinygrad_rl.{part}." for part in ("core", "ops", "compiler", "operation")])
#: Reading one of these is no use of an array's elements.
LAYOUT = ("shape", "dtype", "ndim", "size")
#: Code that uses one of these can read any attribute.
_REFLECTION = {"getattr", "hasattr", "setattr", "vars", "__dict__", "attrgetter", "asdict"}


def contents_of(value: Any) -> Any:
    """Return a snapshot of what a mutable container holds, or None for any other object."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, MAPPINGS):
        return dict(value)
    if isinstance(value, SEQUENCES):
        return list(value)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if type(value) is random.Random else None


def items_of(value: Any, contents: Any) -> Iterable[Any]:
    """Return the objects that are read with a container, a method or a partial function."""
    if isinstance(value, MAPPINGS):
        return list(contents.values())
    if isinstance(value, (tuple, *SEQUENCES)):
        return value if contents is None else contents
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.BuiltinMethodType):  # as in: from random import random
        return (value.__self__,)
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, Primitive):
        return value.forward, value.vjp
    if isinstance(value, types.FunctionType):
        return (
            *(value.__closure__ or ()),
            value.__defaults__,
            *(value.__kwdefaults__ or {}).values(),
        )
    return (attributes_of(value).get("__wrapped__"),)  # as in another compiled step


def is_fixed(value: Any) -> bool:
    """Tell whether nothing behind an object needs watching."""
    if isinstance(value, (types.ModuleType, type)):
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        name = getattr(module, "__name__", "").partition(".")[0]
        return name in ("numpy", "tinygrad_rl") or name in sys.stdlib_module_names
    return isinstance(value, ATOMS) or value is MISSING


@dataclass
class Seen:
    """What the step has read of one object, as it was before the step could change it."""

    value: Any
    links: dict[Link, Any] = field(default_factory=dict)
    #: Whether the object was used as a whole, and if it is a container, what it held.
    whole: bool = False
    contents: Any = None
    #: Whether its attributes were listed, so that a new one matters too.
    listed: bool = False
    #: Whether it is a Tensor, but no Parameter, whose gradient was used.
    has_graph: bool = False


class Watcher:
    """A context in which every read by the running Python code is noted."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.seen: dict[int, Seen] = {}
        #: Attributes that were read from the result of a call or a subscript: of any object, then.
        self.loose: set[Link] = set()
        #: The objects that the step can reach with no link: its own arguments, and globals.
        self.roots = list(roots)
        self._used: list[Seen] = []
        for root in self.roots:
            self._use(root)

    def __enter__(self) -> Self:
        self._outer, self._collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # or finalizers would run, and be taken for part of the step
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *error: object) -> None:
        sys.settrace(self._outer)
        if self._collecting:
            gc.enable()

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        module = str(frame.f_globals.get("__name__"))
        file = frame.f_code.co_filename
        standard = module.partition(".")[0] in sys.stdlib_module_names and file.startswith(
            LIBRARIES
        )
        unwatched = standard or f"{module}.".startswith(_ENGINE) or file.startswith("<jit")
        return None if unwatched and module != "collections" else self._on_line

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        chains = chains_of(frame.f_code).get(frame.f_lineno) if event == "line" else None
        if not chains:
            return self._on_line
        variables = frame.f_locals
        reflects = any(
            chain.root in _REFLECTION or any(link.key in _REFLECTION for link in chain.links)
            for chain in chains
        )
        for scope, root, links in chains:
            if scope == "unknown":
                self._read_anywhere(links)
                continue
            if scope == "local":
                value = variables.get(root, MISSING)
            elif frame.f_code.co_filename.startswith(PACKAGE):
                continue
            else:
                if id(frame.f_globals) not in self.seen:
                    self.roots.append(frame.f_globals)
                value = self._read(frame.f_globals, Link("item", root))
            value = self._read_chain(value, links)
            if reflects and not is_fixed(value):
                self._entry(value).listed = bool(attributes_of(value))
                for name in (*attributes_of(value), *getattr(type(value), "__slots__", ())):
                    self._use(self._read(value, Link("attribute", name)))
                for name in frame.f_code.co_consts:
                    if type(name) is str and name.isidentifier():
                        self._use(self._read(value, Link("attribute", name)))
        return self._on_line

    def _read_chain(self, value: Any, links: list[Link]) -> Any:
        for position, link in enumerate(links):
            if is_fixed(value):
                self._use_library(value, links[position:])
                break
            if link.how == "item" and not isinstance(value, dict):
                self._read_anywhere(links[position:])
                break
            is_layout = isinstance(value, np.ndarray) and link.key in LAYOUT
            if link.how == "attribute" and not is_layout:
                self._use(value)  # as in values.append(x) or array.sum()
            owner, value = value, self._read(value, link)
            if value is MISSING and link.how == "item":
                self._use(owner)
            if value is MISSING or hasattr(type(value), "__get__"):  # a property computes it
                self._read_anywhere(links[position + 1 :])
                break
        self._use(value)
        return value

    def _use_library(self, module: Any, links: list[Link]) -> None:
        """All that can change behind a library's function is a generator, as in np.random.rand."""
        for link in links:
            if isinstance(module, types.ModuleType):
                module = getattr(module, str(link.key), None)
        if isinstance(generator := getattr(module, "__self__", None), GENERATORS):
            self.roots.append(generator)
            self._use(generator)

    def _read(self, owner: Any, link: Link) -> Any:
        if isinstance(owner, (Operand, Setting)) and link.key not in attributes_of(owner):
            if link.key in ("grad", "backward") and not isinstance(owner, Parameter):
                self._entry(owner).has_graph = True
            return MISSING  # the trace itself sees these
        value = link.follow(owner)
        self._entry(owner).links.setdefault(link, value)
        return value

    def _entry(self, value: Any) -> Seen:
        if id(value) not in self.seen:
            self.seen[id(value)] = Seen(value)
        return self.seen[id(value)]

    def _read_anywhere(self, links: list[Link]) -> None:
        for link in links:
            if link.how == "attribute" and link not in self.loose:
                self.loose.add(link)
                for seen in list(self._used):
                    self._read_if_there(seen.value, link)

    def _read_if_there(self, owner: Any, link: Link) -> None:
        if link.follow(owner) is not MISSING:
            self._use(self._read(owner, link))

    def _use(self, value: Any) -> None:
        """Note that the step may read all that an object holds, but for its attributes."""
        if is_fixed(value) or (isinstance(value, Operand) and not attributes_of(value)):
            return
        seen = self._entry(value)
        if seen.whole:
            return
        seen.whole, seen.contents = True, contents_of(value)
        for item in items_of(value, seen.contents):
            self._use(item)
        if isinstance(value, operator.attrgetter):
            names = ".".join(value.__reduce__()[1]).split(".")
            self._read_anywhere([Link("attribute", name) for name in names])
        elif isinstance(value, types.CellType):
            held = self._read(value, Link("attribute", "cell_contents"))
            if not isinstance(
                held, (dict, np.ndarray)
            ):  # one item or the shape may be all it needs
                self._use(held)
        elif seen.contents is None and not isinstance(value, (tuple, types.FunctionType)):
            self._used.append(seen)
            for link in list(self.loose):
                self._read_if_there(value, link)
