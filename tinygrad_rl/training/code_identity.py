"""How a checkpoint, which holds no code, recognises a class or a function again."""

import dis
import functools
import sys
import zlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.nn import Module
from tinygrad_rl.state.contents import is_users, names_in, parts, reachable
from tinygrad_rl.training.plain_data import is_plain, pack
from tinygrad_rl.training.tagged_json import encode


def identity_of(value: Any) -> tuple[str, str | None]:
    """Return a name with no module in it, and a digest of the user's code that a call runs."""
    if isinstance(value, FunctionType) and is_users(value):
        name, used = value.__name__, ", ".join(sorted(set(names_in(value.__code__))))
        if name == "<lambda>":
            name = f"a lambda that uses {used}" if used else "a lambda"
        return name, _digest((value.__code__,))
    kind = type(value)
    if not is_users(kind):
        return str(getattr(value, "__name__", kind.__name__)), None
    if methods := _called_methods([kind]):
        return kind.__name__, _digest(tuple(method.__code__ for method in methods))
    return next(base for base in kind.__mro__ if not is_users(base)).__name__, None


def spelling(name: str) -> str:
    """Return one form for ``LeakyReLU`` and ``leaky_relu``."""
    return name.lower().replace("_", "")


def same_code(first: str | None, second: str | None) -> bool | None:
    """Compare two digests. Return None unless both are from one version of Python."""
    return first == second if first and second and first.split()[0] == second.split()[0] else None


def _called_methods(kinds: Iterable[type], also: Iterable[str] = ()) -> list[FunctionType]:
    """Return the user's methods that ``__call__`` mentions, directly or through others."""
    names, methods = ["__call__", *also], []
    bases = dict.fromkeys(base for kind in kinds for base in kind.__mro__)
    for name in names:
        for base in bases:
            method = vars(base).get(name)
            method = method.fget if isinstance(method, property) else method
            if isinstance(method := getattr(method, "__func__", method), FunctionType):
                names += [n for n in dict.fromkeys(names_in(method.__code__)) if n not in names]
                methods += [method] * is_users(method)
    return methods


def _users_functions(root: Any) -> list[FunctionType]:
    return [f for f in reachable(root).values() if isinstance(f, FunctionType) and is_users(f)]


def names_used_by(model: Module) -> set[str]:
    """Return the attributes and globals that the user's code may touch in a call of a model."""

    def names(root: Any) -> set[str]:
        return {name for f in _users_functions(root) for name in names_in(f.__code__)}

    kinds = {type(value) for value in reachable(model).values()}
    return names([model, *_called_methods(kinds, names(model))])


def outside_data(kind: type) -> dict[str, tuple[bool, int]]:
    """Return what a call reads from globals, outer variables and its class.

    Each has a CRC-32, after whether it must agree, as an array or an activation must. Anything
    else may be a counter or a log.
    """
    read: dict[str, Any] = {}
    for method in (methods := _called_methods([kind])):
        read |= {n: getattr(kind, n) for n in names_in(method.__code__) if hasattr(kind, n)}
        read |= parts(method) or {}
    found = {}
    for name, value in read.items():
        if is_plain(data := value.state_dict() if isinstance(value, Module) else value):
            text, arrays = encode(pack(data))
            crc = zlib.crc32(text.encode())
            for array in arrays.values():
                crc = zlib.crc32(array.reshape(-1).data, crc)
            found[name] = isinstance(value, (np.ndarray, Tensor)), crc
        if isinstance(value, type) or not callable(value) or any(value is m for m in methods):
            continue
        if helpers := _users_functions(value):
            version, digest = _digest(tuple(f.__code__ for f in helpers)).split()
            found[f"the {version} code of {name}"] = False, int(digest, 16)
        else:
            module = str(getattr(value, "__module__", None))
            must_agree = isinstance(value, np.ufunc) or module.startswith("tinygrad_rl")
            title = spelling(identity_of(value)[0])
            found[f"the function {name}"] = must_agree, zlib.crc32(title.encode())
    return found


@functools.lru_cache(256)
def _digest(codes: tuple[CodeType, ...]) -> str:
    text = repr([list(_operations(code)) for code in codes])
    return f"{sys.implementation.cache_tag} {zlib.crc32(text.encode()):08x}"


def _operations(code: CodeType) -> Iterator[Any]:
    """Yield what code does, without what depends on its file, its docstring or its local names."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield list(_operations(step.argval))
        elif step.opname == "KW_NAMES":
            yield code.co_consts[step.arg or 0]
        elif isinstance(step.argval, frozenset):
            yield sorted(map(repr, step.argval))
        elif step.opcode in dis.hasconst or step.opcode in dis.hasname:
            yield step.argval
        elif step.opcode in dis.hasfree:
            yield step.argval if step.opname.startswith("LOAD") else None
        elif step.opcode in dis.hasjrel:
            yield step.opname
        elif step.opname not in ("PUSH_NULL", "NOP", "EXTENDED_ARG", "COPY_FREE_VARS"):
            yield step.opname, step.arg
