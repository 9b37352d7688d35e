"""All that decides a model's output besides its ``state_dict``.

``describe`` writes it down as a tree of nodes, which docs/checkpoints.md lists.
"""

import enum
import functools
import numbers
import operator
from collections import deque
from collections.abc import Mapping
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.core import Parameter
from tinygrad_rl.core.notes.names import LayerName, Scope
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.state import contents
from tinygrad_rl.training.code_identity import identity_of, outside_data
from tinygrad_rl.training.plain_data import NotPlainError, pack

#: One key says what a node is: data, parameter, generator, tied or name. {} stands for a value
#: that has no bearing on the output, such as a file or a dtype.
Node = dict[str, Any]

CONTAINERS = (list, tuple, deque, dict)
_BOOKKEEPING = {"training", "_built", "_declared", "_path", "_given_names", "_output_name"}


def is_built_in(value: Any) -> bool:
    return isinstance(value, nn.Module) and type(value).__module__.startswith("tinygrad_rl.")


def _is_compiled_method(module: nn.Module, name: str) -> bool:
    """Recognise ``net.forward = tg.jit(net.forward)``, which changes no output."""
    value = vars(module)[name]
    if not type(value).__module__.startswith("tinygrad_rl.compiler"):
        return False
    method = getattr(type(module), name, None)
    return callable(method) and getattr(value, "__wrapped__", None) == MethodType(method, module)


def members_of(value: Any) -> Mapping[Any, Any]:
    """Return the parts of a value that its node describes."""
    if not isinstance(value, nn.Module):
        if (held := contents.parts(value)) is not None:
            return held
        attributes = getattr(value, "__dict__", {})  # a sparse matrix, or a fitted scaler
        return {name: x for name, x in attributes.items() if isinstance(x, np.ndarray)}
    internal = value._declared if is_built_in(value) else ()
    found = {
        name: x
        for name, x in vars(value).items()
        if not (name in _BOOKKEEPING or isinstance(x, (LayerName, Scope)))
        and not _is_compiled_method(value, name)
        and not (name.startswith("_") and name in internal)
    }
    if isinstance(value, nn.Sequential):
        found.pop("_steps", None)
        found |= value._steps | {"the steps": tuple(value._steps)}
    return found


def joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def describe(model: nn.Module) -> Node:
    """Return the tree of nodes for a model."""
    in_state_dict = set(model._stored().values())
    reads: Any = functools.cache(outside_data)
    seen: dict[int, tuple[str, Any]] = {}  # it holds each value, so that no id is used again

    def node(value: Any, path: str) -> Node:
        try:
            return {"data": pack(value)}
        except NotPlainError:
            pass
        if id(value) in seen:
            return {"tied": seen[id(value)][0]}
        if isinstance(value, (np.dtype, ModuleType)):
            return {}
        if isinstance(value, type):
            return {} if issubclass(value, (np.generic, float)) else {"name": value.__name__}
        if isinstance(value, enum.Enum):
            return {"name": f"{type(value).__name__}.{value.name}"}
        if isinstance(value, (numbers.Number, str, operator.itemgetter, operator.methodcaller)):
            return {"name": repr(value)}
        if isinstance(value, (set, frozenset)):
            held = contents.reachable(list(value)).values()
            if any(isinstance(x, Parameter) and x not in in_state_dict for x in held):
                raise ArgumentError(f"{path!r} is a set, so its weights have no names. Use a list.")
        if isinstance(value, np.ndarray):  # of objects, or with fields
            return {"name": "ndarray", "parts": {"items": node(value.tolist(), path)}}
        if isinstance(value, contents.GENERATORS):  # no tie: two layers may share one or not
            first = seen.setdefault(~id(value), (path, value))[0]
            return {"generator": contents.random_state(value), "first": first}
        seen[id(value)] = path, value
        if isinstance(value, Parameter):
            return {"parameter": None if value in in_state_dict else value.data}
        members = members_of(value)
        parts = {
            key: node(members[name], joined(path, key))
            for key, name in keys_of(value, members).items()
        }
        if all("data" in part or not part for part in parts.values()):
            del seen[id(value)]  # one ReLU used twice is as good as two
        if not (parts or callable(value) or contents.parts(value) is not None):
            return {}
        name, digest = identity_of(value)
        described: Node = {"name": name, "digest": digest, "parts": parts}
        if isinstance(value, nn.Module):
            described["late"] = sorted(vars(value).keys() - value._declared & parts.keys())
        if callable(value) and contents.is_users(type(value)):
            described["reads"] = reads(type(value))
        return described

    return node(model, "")


def keys_of(owner: Any, members: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the keys of some members, each by its key in the file, in the order of the visit."""
    keys: dict[Any, Any] = {}
    for position, key in enumerate(members if isinstance(owner, CONTAINERS) else sorted(members)):
        stored = _storable(key)
        keys[(stored, position) if stored in keys else stored] = key
    return keys


def _storable(key: Any) -> Any:
    """Return a dict's key as a file can hold it."""
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, tuple):
        return tuple(map(_storable, key))
    if isinstance(key, (str, int, float, np.number)):
        return key
    return getattr(key, "__name__", None) or str(getattr(key, "name", None) or type(key).__name__)
