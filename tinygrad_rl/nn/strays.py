"""Refusing Parameters that a Module holds where it does not look, and which would never learn."""

import functools
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from tinygrad_rl.core import Parameter
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.state.contents import SCALARS, Composite, is_users, parts

_SETS = (set, frozenset)
_HOLDERS = (Parameter, Composite, list, tuple, deque, dict, SimpleNamespace, Namespace, *_SETS)


def refuse_strays(members: list[tuple[str, Any]]) -> None:
    """Refuse a Parameter that is not frozen, and is held by a network's members but is not one."""
    known = {id(member) for _, member in members}
    modules = [(path, member) for path, member in members if isinstance(member, Composite)]
    for prefix, module in modules:
        for name, value in vars(module).items():
            if id(value) in known or name in ("_declared", "_scope") or not _may_hold(type(value)):
                continue
            held = list(_held(f"{prefix}.{name}".lstrip("."), value, known))
            # An object that leads back here is an owner, such as an agent with other networks.
            if any(item is module or item is members[0][1] for _, item in held):
                continue
            for path, item in held:
                if isinstance(item, Parameter) and item.requires_grad and id(item) not in known:
                    raise UnsupportedError(
                        f"The Parameter at .{path} would never learn: a Module does not look for "
                        "its parameters in sets, dataclasses or plain objects. Hold it in a list, "
                        "a dict or an nn.Module, or freeze it if it is not meant to learn."
                    )


def _held(path: str, root: Any, known: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield a value and what it holds, without going into members or functions."""
    seen, waiting = set(), [(path, root)]
    while waiting:
        path, value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if id(value) not in known and _may_hold(type(value)):
            items = dict(enumerate(value)) if isinstance(value, _SETS) else parts(value) or {}
            if not SCALARS.issuperset(map(type, items.values())):  # a quick look at a long log
                waiting += [(f"{path}.{key}", item) for key, item in items.items()]


def _is_holder(kind: type) -> bool:
    return issubclass(kind, _HOLDERS) or is_dataclass(kind) or is_users(kind)


_may_hold: Callable[[type], bool] = functools.lru_cache(_is_holder)
