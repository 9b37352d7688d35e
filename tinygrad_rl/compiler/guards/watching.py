"""Finding what a step reads from outside itself: globals, closure names, attributes and items.

While the step is traced, each line that runs is looked up in its bytecode for chains such as
``self.config["gamma"]``, and each link of a chain is noted with the value that it had. The links
that can be reached from the step become guards, and one that the step itself changed is refused.
"""

from __future__ import annotations

import array
import collections
import functools
import gc
import importlib.util
import operator
import random
import sys
import types
import weakref
from collections.abc import Iterable, MappingView
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tinygrad_rl.compiler.guards.chains import MISSING, Link, attributes_of, chains_of
from tinygrad_rl.compiler.tracing.refusals import PACKAGE, is_standard, is_users
from tinygrad_rl.core import Parameter, Setting
from tinygrad_rl.operation import Operand, Primitive

MAPPINGS = (dict, types.MappingProxyType)
SEQUENCES = (list, collections.deque, set, bytearray, array.array)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
ATOMS = (float, int, str, bytes, complex, type(None), np.generic, np.dtype, np.ufunc)
_ENGINE = ("numpy.", *[f"tinygrad_rl.{part}." for part in ("core", "ops", "compiler", "operation")])
#: Reading one of these is no use of an array's elements.
LAYOUT = ("shape", "dtype", "ndim", "size")
#: Code that uses one of these can read any attribute.
_REFLECTION = {"getattr", "hasattr", "setattr", "vars", "__dict__", "attrgetter", "asdict"}
#: IPython's autoreload replaces these inside a function that stays the same object.
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")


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
    if isinstance(value, np.ndarray):
        return contents.flat if value.dtype == object else ()
    if isinstance(value, MappingView):
        return gc.get_referents(value)  # the only way from d.values() to d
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
        keyword_defaults = (value.__kwdefaults__ or {}).values()
        return *(value.__closure__ or ()), value.__defaults__, *keyword_defaults
    return (attributes_of(value).get("__wrapped__"),)  # as in another compiled step


def is_fixed(value: Any) -> bool:
    """Tell whether nothing behind an object needs watching."""
    if isinstance(value, (types.ModuleType, type)):
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        name = getattr(module, "__name__", "").partition(".")[0]
        return name in ("numpy", "tinygrad_rl") or name in sys.stdlib_module_names
    return isinstance(value, (*ATOMS, types.CodeType)) or value is MISSING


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
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        is_engine = f"{module}.".startswith(_ENGINE) or code.co_filename.startswith("<jit")
        if (
            is_engine
            or module.startswith("namedtuple_")
            or (is_standard(frame) and module != "collections")
        ):
            return None
        if code.co_argcount and is_users(code):
            self._read_special_method(type(frame.f_locals.get(code.co_varnames[0])), code)
        return self._on_line

    def _read_special_method(self, cls: type, code: types.CodeType) -> None:
        """No chain names the method behind ``net(x)`` or ``a * b``. Find it by its code."""
        for base in () if is_fixed(cls) else cls.__mro__:
            for name, member in list(vars(base).items()):
                is_running = isinstance(member, types.FunctionType) and member.__code__ is code
                if is_running and name.startswith("__"):
                    self._use(self._read_root(cls, Link("attribute", name)))

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        chains = chains_of(frame.f_code).get(frame.f_lineno) if event == "line" else None
        if not chains:
            return self._on_line
        variables = frame.f_locals
        reflects = any(
            chain.root in _REFLECTION or any(link.key in _REFLECTION for link in chain.links)
            for chain in chains
        )
        texts = frame.f_code.co_consts if reflects else ()
        named = [Link("attribute", x) for x in texts if type(x) is str and x.isidentifier()]
        if named and is_users(frame.f_code):  # as in map(attrgetter("gamma"), agents)
            self._read_anywhere(named)
        for scope, root, links in chains:
            if scope == "unknown":
                self._read_anywhere(links)
                continue
            if scope == "local":
                value = variables.get(root, MISSING)
            elif frame.f_code.co_filename.startswith(PACKAGE):
                continue
            elif scope == "module":
                value = self._imported(root, frame.f_globals.get("__package__"))
            elif root == "globals":
                value = MISSING
                for name in list(frame.f_globals):
                    if not name.startswith("_") or name in frame.f_code.co_consts:
                        self._use(self._read_root(frame.f_globals, Link("item", name)))
            else:
                value = self._read_root(frame.f_globals, Link("item", root))
            value = self._read_chain(value, links)
            if reflects and not is_fixed(value):
                self._entry(value).listed = bool(attributes_of(value))
                for name in (*attributes_of(value), *getattr(type(value), "__slots__", ())):
                    self._use(self._read(value, Link("attribute", name)))
                for link in named:
                    self._use(self._read(value, link))
        return self._on_line

    def _read_root(self, owner: Any, link: Link) -> Any:
        if link not in self._entry(owner).links:
            self.roots.append(owner)
        return self._read(owner, link)

    def _imported(self, name: str, package: str | None) -> Any:
        if name.startswith(".") and package:
            name = importlib.util.resolve_name(name, package)
        self.roots.append(module := sys.modules.get(name, MISSING))
        return module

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
        if (found := link.follow(owner)) is not MISSING:
            self._use(self._read(owner, link))
            for name in found if link.key == "__match_args__" else ():
                self._read_if_there(owner, Link("attribute", name))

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
            # Of a dict or an array, one item or the shape may be all that the step needs.
            if not isinstance(held, (dict, np.ndarray)):
                self._use(held)
        elif isinstance(value, types.FunctionType):
            for name in _FUNCTION_PARTS if is_users(value.__code__) else ():
                if getattr(value, name) is not None:
                    self._use(self._read(value, Link("attribute", name)))
        elif seen.contents is None and not isinstance(value, tuple):
            self._used.append(seen)
            for link in list(self.loose):
                self._read_if_there(value, link)
