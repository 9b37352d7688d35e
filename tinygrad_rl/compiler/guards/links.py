"""Links from one object to another, and the kinds of object that hold others."""

from __future__ import annotations

import array
import collections
import functools
import gc
import random
import threading
import types
import weakref
from collections.abc import Iterable, MappingView
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_rl.operation import Primitive

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()
ATOMS = (float, int, str, bytes, complex, type(None), np.generic, np.dtype, np.ufunc)
MAPPINGS = (dict, types.MappingProxyType)
SEQUENCES = (list, collections.deque, set, bytearray, array.array)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
FORWARDING = (*weakref.ProxyTypes, threading.local)
#: Reading one of these is no use of an array's elements.
LAYOUT = ("shape", "dtype", "ndim", "size")
_IMMUTABLE_TYPE = 1 << 8


class Link(NamedTuple):
    """One step from an object to another."""

    how: Literal["attribute", "item"]
    key: str

    def follow(self, owner: Any) -> Any:
        """Return where the link leads, or MISSING. No code of the owner's runs."""
        if self.how == "item":
            return dict.get(owner, self.key, MISSING) if isinstance(owner, dict) else MISSING
        found = class_attribute(type(owner), self.key)
        if isinstance(found, (types.MemberDescriptorType, types.GetSetDescriptorType)):
            try:
                return found.__get__(owner)
            except (AttributeError, ValueError):  # an empty slot or cell
                return MISSING
        if isinstance(owner, type):
            own = class_attribute(owner, self.key)
            return found if own is MISSING else own
        if hasattr(type(found), "__get__") and type(found) is not types.FunctionType:
            is_first = hasattr(type(found), "__set__")
            return found if is_first else attributes_of(owner).get(self.key, found)
        # Not through __dict__: once that is asked for, Python reads the attributes more slowly.
        get = getattr if isinstance(owner, FORWARDING) else object.__getattribute__
        try:
            value = get(owner, self.key)
        except AttributeError:
            return MISSING
        is_bound = type(value) is types.MethodType and value.__self__ is owner
        return found if is_bound and value.__func__ is found else value


def attribute(name: str) -> Link:
    """Return the link ``owner.name``."""
    return Link("attribute", name)


def class_attribute(cls: type, name: str) -> Any:
    """Return what a class or one of its bases holds under a name, or MISSING."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return MISSING


def attributes_of(owner: Any) -> Any:
    """Return an object's own attributes."""
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


def is_immutable(cls: type) -> bool:
    """Tell a class, such as list, to which nothing can be added."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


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
    """Return the objects that C code can take out of a container or a wrapper, with no link."""
    if isinstance(value, MAPPINGS):
        factory = value.default_factory if isinstance(value, collections.defaultdict) else None
        return *contents, *contents.values(), factory
    if isinstance(value, (tuple, frozenset, *SEQUENCES)):
        return value if contents is None else contents
    if isinstance(value, np.ndarray):
        return contents.flat if value.dtype == object else ()
    if isinstance(value, MappingView):
        return gc.get_referents(value)  # the only way from d.values() to d
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
        return () if isinstance(value.__self__, types.ModuleType) else (value.__self__,)
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, Primitive):
        return value.forward, value.vjp
    if isinstance(value, types.FunctionType):
        keyword_defaults = (value.__kwdefaults__ or {}).values()
        return *(value.__closure__ or ()), value.__defaults__, *keyword_defaults
    return (attribute("__wrapped__").follow(value),)  # as in another compiled step
