"""What a compiled step may call and hold. Whatever is not named here makes it run eagerly.

Python code of the user's, or of an installed package, needs no entry: it is watched line by line.
The lists are for what cannot be watched, which is C code and the insides of libraries.
"""

import builtins
import collections
import enum
import functools
import operator
import random
import re
import sys
import types
import typing
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_rl.compiler.guards import links
from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.origins import origin_of
from tinygrad_rl.errors import TraceError


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Standard modules that compute from their arguments alone.
PURE_MODULES = _words(
    """abc array bisect cmath copyreg heapq itertools keyword math numbers operator re statistics
    typing"""
)
#: Standard modules that read the objects which they are given, and so are watched as they run.
WATCHED_MODULES = _words(
    "argparse collections contextlib copy dataclasses enum functools reprlib types weakref"
)
_EXCEPTIONS_TO_THEM = _words("NormalDist chdir kde_random redirect_stderr redirect_stdout suppress")
_BUILTINS = _words(
    """abs all any ascii bin bool bytearray bytes callable chr classmethod complex delattr dict
    divmod enumerate filter float format frozenset getattr hasattr hash hex id int isinstance
    issubclass iter len list map max min next object oct ord pow property range repr reversed round
    set setattr slice sorted staticmethod str sum super tuple type vars zip
    dict_items dict_keys dict_values mappingproxy NoneType"""
) | {name for name, x in vars(builtins).items() if type(x) is type and issubclass(x, BaseException)}
#: NumPy computes from its arguments alone, but for these: files, settings, clocks and seeds.
_IMPURE_NUMPY = _words(
    """DataSource datetime64 dump fromfile fromregex genfromtxt get_bit_generator get_printoptions
    get_state getbufsize geterr geterrcall info load loadtxt memmap open_memmap printoptions
    read_array save savetxt savez savez_compressed seed set_bit_generator set_printoptions set_state
    setbufsize seterr seterrcall show_config show_runtime spawn tofile write_array"""
)
#: Methods of safe values that are not safe. A template for ``format`` can name attributes.
UNSAFE_METHODS = _words("dump tofile format format_map")
#: A step that uses these would give another result each time, and so is refused.
_CHANGING = {"time": "reads a clock", "random": "draws random numbers"}

#: The C types whose instances cannot change, or change only where ``links`` can look.
_TRANSPARENT: tuple[Any, ...] = (
    *(*links.ATOMS, *links.MAPPINGS, *links.SEQUENCES, *links.GENERATORS, *links.FORWARDING),
    *(tuple, frozenset, range, slice, np.ndarray, re.Pattern, BaseException, weakref.ref),
    *(collections.abc.MappingView, functools.partial, property, staticmethod, classmethod),
    *(operator.attrgetter, operator.itemgetter, type(vars(links.Link)["key"])),
    *(types.SimpleNamespace, types.ModuleType, types.CellType, types.CodeType, types.MethodType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType),
    *(types.EllipsisType, types.NotImplementedType, np.finfo, np.iinfo, np.errstate, enum.Enum),
    *map(type, (np.s_, np.r_, np.c_, np.mgrid, np.ogrid)),
)
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def module_name(name: Any) -> str:
    """Return the public name of a standard module: ``operator`` for ``_operator``."""
    return str(name).partition(".")[0].lstrip("_")


def objection_to_module(module: str, what: str) -> TraceError:
    """Return why a step cannot be compiled that calls into a module which is on no list."""
    if module in _CHANGING and what != "time.sleep":
        return refusals.changed_state(f"at {refusals.users_line()} it {_CHANGING[module]}")
    return refusals.run_eagerly(f"uses {what}, which compiled code would not call again")


def objection_to(value: Any, *, is_outside: bool) -> TraceError | None:
    """Return why a step that uses a value cannot be compiled, or None if it can."""
    if isinstance(value, type):
        if all(map(_is_listed, _hidden_bases(value))):
            return None
        return refusals.run_eagerly(f"uses {_name(value)}, whose code jit cannot see")
    if isinstance(value, _TRANSPARENT) and type(value) is not random.SystemRandom:
        return None
    if not any(_hidden_bases(type(value))):
        return None
    if callable(value) and hasattr(value, "__name__"):
        if _is_listed_function(value):
            return None
        return objection_to_module(module_name(getattr(value, "__module__", "")), _name(value))
    if not is_outside:
        return None  # the step has made it, with functions that are listed
    if isinstance(value, Iterator) and not hasattr(value, "fileno"):
        return refusals.changed_state(f"at {refusals.users_line()} it uses up an iterator")
    return refusals.run_eagerly(f"uses a {_name(type(value))}, whose changes jit cannot see")


def _hidden_bases(cls: type) -> Iterator[type]:
    """Yield the bases whose methods are not watched: those written in C, and NumPy's."""
    for base in cls.__mro__[:-1]:
        members = vars(base).values()
        is_c = any(isinstance(x, _C_METHODS) and x.__objclass__ is base for x in members)
        if (is_c or links.is_immutable(base) or origin_of(_home(base)) == "numpy") and (
            base is not typing.Generic
        ):
            yield base


def _is_listed_function(function: Any) -> bool:
    if isinstance(function, types.FunctionType):
        origin = origin_of(function.__globals__)
        return origin in ("ours", "user") or _is_listed(function)
    owner = getattr(function, "__objclass__", getattr(function, "__self__", None))
    if owner is None or isinstance(owner, types.ModuleType):
        return _is_listed(function)
    cls = owner if isinstance(owner, type) else type(owner)
    is_safe = function.__name__ not in UNSAFE_METHODS | _IMPURE_NUMPY
    return is_safe and (issubclass(cls, _TRANSPARENT) or all(map(_is_listed, _hidden_bases(cls))))


def _is_listed(member: Any) -> bool:
    """Tell whether a library's function or class is known to be safe."""
    origin, name = origin_of(_home(member)), member.__name__
    if origin != "standard":
        return origin == "ours" or (origin == "numpy" and name not in _IMPURE_NUMPY)
    module = module_name(_home(member)["__name__"])
    if module == "builtins":
        return name in _BUILTINS or member in (types.FunctionType, types.MethodType, types.CellType)
    return module in PURE_MODULES | WATCHED_MODULES and name not in _EXCEPTIONS_TO_THEM


def _home(member: Any) -> dict[str, Any]:
    """Return the globals of the module that defines a function or a class."""
    if isinstance(member, types.FunctionType):
        return member.__globals__  # its __module__ may be that of a function which it wraps
    module = sys.modules.get(str(getattr(member, "__module__", None)))
    return vars(module) if module else {}


def _name(member: Any) -> str:
    module, name = getattr(member, "__module__", None), getattr(member, "__qualname__", "")
    name = name or member.__name__
    return name if module in (None, "builtins", "__main__") else f"{module.lstrip('_')}.{name}"
