"""Telling whether what a step read has changed, and putting back what the step itself changed."""

import array
import functools
import operator
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_rl.compiler.guards.links import (
    ATOMS,
    GENERATORS,
    LAYOUT,
    MAPPINGS,
    MISSING,
    SEQUENCES,
    Link,
    attribute,
    class_attribute,
    contents_of,
    is_immutable,
)
from tinygrad_rl.compiler.guards.reads import Seen
from tinygrad_rl.compiler.tracing.generators import HOOKS
from tinygrad_rl.core.notes.names import LayerName

_SEALED = (
    tuple,
    np.ndarray,
    functools.partial,
    types.MethodType,
    types.BuiltinFunctionType,
    *GENERATORS,
    *MAPPINGS,
    *SEQUENCES,
)


def same(a: Any, b: Any) -> bool:
    """Tell whether a step would compute the same from one value as from another."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, types.MethodType):
        return bool(a == b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, ATOMS) and bool(a == b) and (bool(a) or repr(a) == repr(b))  # −0.0


def same_contents(value: Any, contents: Any) -> bool:
    """Tell whether a container still holds what it did."""
    if isinstance(value, np.ndarray):
        same_type = value.shape == contents.shape and value.dtype == contents.dtype
        return bool(same_type and value.tobytes() == contents.tobytes())
    if isinstance(value, GENERATORS):
        return _frozen(contents_of(value)) == _frozen(contents)  # type: ignore[no-any-return]
    if isinstance(value, MAPPINGS):
        return same_contents(list(value), list(contents)) and same_contents(
            list(value.values()), list(contents.values())
        )
    return len(value) == len(contents) and (
        all(map(operator.is_, value, contents)) or all(map(same, value, contents))
    )


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return [_frozen(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _restore_contents(value: Any, contents: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = contents
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = contents
    elif isinstance(value, np.random.RandomState):
        value.set_state(contents)
    elif isinstance(value, random.Random):
        value.setstate(contents)
    elif isinstance(value, array.array):
        value[:] = array.array(value.typecode, contents)
    else:
        value.clear()
        (value.update if isinstance(value, (dict, set)) else value.extend)(contents)


def _restore_link(owner: Any, link: Link, target: Any) -> None:
    if link.how == "item":
        owner.pop(link.key) if target is MISSING else owner.update({link.key: target})
    elif target is MISSING or class_attribute(type(owner), link.key) is target:
        delattr(owner, link.key)
    else:
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, link.key, target)


def undo_changes(reads: list[Seen]) -> list[str]:
    """Put back all that the step has changed outside itself, and say what that was."""
    changes = []
    owners = {id(seen.links.get(attribute("__dict__"))): seen.value for seen in reads}
    # Classes go first, since their instances show their changes too.
    for seen in sorted(reads, key=lambda seen: not isinstance(seen.value, type)):
        for link, target in (*changeable_links(seen), *seen.stores.items()):
            if link.key != "__dict__" and not same(link.follow(seen.value), target):
                changes.append(f"it sets {seen.name if link.key == 'cell_contents' else link.key}")
                _restore_link(seen.value, link, target)
    for seen in reads:
        if id(seen.value) in owners and isinstance(seen.value, dict) and seen.whole:
            # As after net.eval() and net.train(): a new attribute that only repeats its class's.
            for key in seen.value.keys() - seen.contents.keys():
                if same(seen.value[key], class_attribute(type(owners[id(seen.value)]), key)):
                    del seen.value[key]
        if seen.contents is not None and not same_contents(seen.value, seen.contents):
            draws = isinstance(seen.value, GENERATORS)
            changes.append("it draws random numbers" if draws else f"it edits {seen.name}")
            _restore_contents(seen.value, seen.contents)
    return changes


def changeable_links(seen: Seen) -> Iterator[tuple[Link, Any]]:
    """Leave out the attributes that cannot change, or that an object's contents decide."""
    value = seen.value
    is_sealed = isinstance(value, _SEALED) and (
        is_immutable(type(value)) or type(value) in GENERATORS
    )
    for link, target in seen.links.items():
        is_layout = isinstance(value, np.ndarray) and link.key in LAYOUT
        is_derived = isinstance(value, np.ndarray) and hasattr(np.ndarray, link.key)
        is_view = link.key == "__dict__" and type(target) is not dict
        if isinstance(target, LayerName) or is_view or link.key == "__weakref__":
            continue  # what pictures call a tensor changes no value
        if target is HOOKS.get(link.key, MISSING) is not MISSING:
            continue  # the trace itself has put it there, in the base of a user's generator
        if link.how == "item" or is_layout or not (is_sealed or is_derived):
            yield link, target
