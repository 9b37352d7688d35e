"""All that decides a model's output besides its ``state_dict``.

``describe`` writes it down as a tree of nodes, which docs/checkpoints.md lists.
"""

import enum
from collections import deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.core import Parameter, contents
from tinygrad_rl.core.names import LayerName, Scope
from tinygrad_rl.training.code_identity import identity_of
from tinygrad_rl.training.plain_data import NotPlainError, pack

#: One key says what a node is: data, parameter, generator, tied or name. {} stands for a value
#: that has no bearing on the output, such as a file or a dtype.
Node = dict[str, Any]

CONTAINERS = (list, tuple, deque, dict)
_BOOKKEEPING = {"training", "_built", "_declared", "_path", "_given_names", "_output_name"}


def is_built_in(value: Any) -> bool:
    return isinstance(value, nn.Module) and type(value).__module__.startswith("tinygrad_rl.")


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
        if isinstance(value, np.ndarray):  # of objects, or with fields
            return {"name": "ndarray", "parts": {"items": node(value.tolist(), path)}}
        if isinstance(value, contents.GENERATORS):  # no tie: two layers may share one or not
            first = seen.setdefault(~id(value), (path, value))[0]
            return {"generator": contents.random_state(value), "first": first}
        seen[id(value)] = path, value
        if isinstance(value, Parameter):
            return {"parameter": None if value in in_state_dict else value.data}
        members = members_of(value)
        keys = members if isinstance(value, CONTAINERS) else sorted(members)
        parts = {
            storable_key(key): node(members[key], joined(path, storable_key(key))) for key in keys
        }
        if all("data" in part or not part for part in parts.values()):
            del seen[id(value)]  # one ReLU used twice is as good as two
        if not (parts or callable(value) or contents.parts(value) is not None):
            return {}
        described: Node = {**identity_of(value)._asdict(), "parts": parts}
        if isinstance(value, nn.Module):
            described["late"] = sorted(vars(value).keys() - value._declared & parts.keys())
        return described

    return node(model, "")


def storable_key(key: Any) -> Any:
    """Return a dict's key as a file can hold it."""
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, tuple):
        return tuple(map(storable_key, key))
    if isinstance(key, (str, int, float, np.number)):
        return key
    return getattr(key, "__name__", None) or str(getattr(key, "name", None) or type(key).__name__)
