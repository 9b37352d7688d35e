"""All that a model holds, wherever it keeps it: finding it and copying it."""

import copy
import dataclasses
import functools
import random
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Self

import numpy as np

from tinygrad_rl.core.parameter import Parameter
from tinygrad_rl.core.tensor import Tensor

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SCALARS = frozenset({type(None), bool, int, float, str})
#: Set on types that are written in C or Cython, which may name no module file.
_IMMUTABLE_TYPE = 1 << 8


class Composite:
    """An object whose attributes are all part of it, and so are the functions among them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy also a function like ``lambda x: self.layer(x)``, which Python would share."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        _copy_closures(self, memo)
        state: Any = copy.deepcopy(self.__getstate__(), memo)
        if hasattr(twin, "__setstate__"):
            twin.__setstate__(state)
        else:
            for attributes in state if isinstance(state, tuple) else [state]:  # a pair, with slots
                for name, value in (attributes or {}).items():
                    object.__setattr__(twin, name, value)
        return twin


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    ours, numpys = Path(__file__).parents[1], Path(np.__file__).parents[1]
    folders = (paths["stdlib"], paths["purelib"], paths["platlib"], ours, numpys)
    return tuple(str(Path(folder, "_"))[:-1] for folder in folders)


def is_users(code: type | FunctionType | ModuleType) -> bool:
    """Tell whether a class, function or module is the user's: not ours, nor a library's."""
    if isinstance(code, FunctionType):
        return not code.__code__.co_filename.startswith(_library_folders())
    if isinstance(code, type) and code.__flags__ & _IMMUTABLE_TYPE:
        return False
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__
    if name == "__main__":  # also where its file is that of a profiler or a debugger
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not (name in sys.builtin_module_names or file.startswith(_library_folders()))


def is_record(value: Any) -> bool:
    """Tell whether an object is only a bundle of named values, as a configuration is."""
    return isinstance(value, (SimpleNamespace, Namespace)) or dataclasses.is_dataclass(type(value))


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that some code mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def captured(function: FunctionType) -> dict[str, Any]:
    """Return a function's closure and defaults, by name."""
    code, defaults = function.__code__, function.__defaults__ or ()
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    last_names = reversed(code.co_varnames[: code.co_argcount])
    return (
        {name: cell.cell_contents for name, cell in cells if cell != CellType()}
        | dict(zip(last_names, reversed(defaults), strict=False))
        | (function.__kwdefaults__ or {})
    )


def _globals_of(function: FunctionType) -> dict[str, Any]:
    import dis

    found, codes = {}, [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                found[step.argval] = function.__globals__[step.argval]
    return found


def parts(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container, an object or a function holds, by key, or None for a leaf."""
    if type(value) in SCALARS or isinstance(value, (Tensor, type, ModuleType)):
        return None
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, FunctionType) and is_users(value):
        return _globals_of(value) | captured(value)
    if isinstance(value, Composite) or is_record(value) or is_users(type(value)):
        state = object.__getstate__(value)  # a pair, if there are slots
        attributes = getattr(value, "__dict__", {})
        return attributes | state[1] if type(state) is tuple else attributes
    if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, np.ndarray):
        return {"__self__": value.__self__}
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return None if wrapped is None else {"__wrapped__": wrapped}


def reachable(root: Any, look: Callable[[Any], Mapping[Any, Any] | None] = parts) -> dict[int, Any]:
    """Return a value and all that it holds at any depth, by id, except numbers and text."""
    found, waiting = {}, [root]
    while waiting:
        value = waiting.pop()
        if type(value) not in SCALARS and id(value) not in found:
            found[id(value)] = value
            waiting += (look(value) or {}).values()
    return found


def random_state(rng: Any) -> Any:
    """Return the state of one of the ``GENERATORS``."""
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return rng.getstate() if isinstance(rng, random.Random) else rng.get_state(legacy=False)


def set_random_state(rng: Any, state: Any) -> None:
    """Undo ``random_state``."""
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    else:
        (rng.setstate if isinstance(rng, random.Random) else rng.set_state)(state)


def _without_globals(value: Any) -> Mapping[Any, Any] | None:
    return captured(value) if isinstance(value, FunctionType) else parts(value)


def rebound(function: Any, owner: Composite, twins: dict[int, Any]) -> Any:
    """Return a function with what it has captured replaced by its twins, which are given by id."""
    if twins.keys().isdisjoint(reachable(function, _without_globals)):
        return function
    memo = dict(twins)
    _copy_closures(owner, memo)
    return copy.deepcopy(function, memo)


def _copy_closures(owner: Composite, memo: dict[int, Any]) -> None:
    """Enter in ``memo`` a copy of each function that has captured a part of the owner."""
    held = reachable(owner, lambda value: None if type(value) is FunctionType else parts(value))
    own = {key for key, value in held.items() if isinstance(value, (Composite, Parameter))}

    def leads_back(value: Any) -> bool:
        return not own.isdisjoint(reachable(value, _without_globals))

    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if id(value) in held or leads_back(value) else value

    functions = [
        f
        for f in reachable(owner, _without_globals).values()
        if type(f) is FunctionType and id(f) not in memo and leads_back(f)
    ]
    for f in functions:  # all exist before any is filled, since they may capture each other
        cells = tuple(CellType() for _ in f.__closure__ or ())
        twin = FunctionType(f.__code__, f.__globals__, closure=cells)
        memo[id(f)] = functools.update_wrapper(twin, f)
    for f in functions:
        memo[id(f)].__dict__ = {name: copied(value) for name, value in vars(f).items()}
        copy_captured(f, memo[id(f)], copied)


def copy_captured(function: FunctionType, twin: FunctionType, copied: Callable[[Any], Any]) -> None:
    """Fill the defaults and the closure of a function's twin with copies."""
    twin.__defaults__ = tuple(map(copied, function.__defaults__ or ()))
    twin.__kwdefaults__ = {k: copied(x) for k, x in (function.__kwdefaults__ or {}).items()}
    for cell, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
        if cell != CellType():  # or else the variable has no value yet
            new.cell_contents = copied(cell.cell_contents)
