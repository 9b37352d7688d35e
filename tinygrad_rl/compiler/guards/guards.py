"""Turning what a step read from outside into quick checks, and refusing what it changed there."""

from __future__ import annotations

import array
import functools
import keyword
import operator
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_rl.compiler.guards.chains import MISSING, Link, attributes_of, class_attribute
from tinygrad_rl.compiler.guards.watching import (
    ATOMS,
    GENERATORS,
    LAYOUT,
    MAPPINGS,
    SEQUENCES,
    Seen,
    Watcher,
    contents_of,
    items_of,
)
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.core.names import LayerName
from tinygrad_rl.operation import PRIMITIVES, Primitive

#: Up to this length, a container is checked item by item in the generated code.
_UNROLLED = 64


def outside_reads(watcher: Watcher, earlier: Watcher | None) -> list[tuple[str, Seen]]:
    """Return what was seen of the objects that were there before the step, each with a name.

    They are those that the step can reach, and those that an earlier run has met too.
    """
    found: dict[int, tuple[str, Seen]] = {}
    met = [seen.value for key, seen in watcher.seen.items() if earlier and key in earlier.seen]
    unvisited = [("an object that it holds", root) for root in (*met, *watcher.roots)]
    while unvisited:
        name, value = unvisited.pop()
        seen = watcher.seen.get(id(value))
        if seen is None or id(value) in found:
            continue
        found[id(value)] = name, seen
        if seen.whole:
            names = value.__code__.co_freevars if isinstance(value, types.FunctionType) else ()
            for k, item in enumerate(items_of(value, seen.contents)):
                unvisited.append((names[k] if k < len(names) else name, item))
        unvisited += [(_name(name, link), target) for link, target in seen.links.items()]
    return list(found.values())


def _name(owner: str, link: Link) -> str:
    return owner if link.key == "cell_contents" else str(link.key)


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
    elif target is MISSING or class_attribute(type(owner), str(link.key)) is target:
        delattr(owner, str(link.key))
    else:
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, str(link.key), target)


def undo_changes(reads: list[tuple[str, Seen]]) -> list[str]:
    """Put back all that the step has changed outside itself, and say what that was."""
    changes = []
    owners = {id(attributes_of(seen.value)): seen.value for _, seen in reads if seen.listed}
    for name, seen in reads:
        for link, target in _plain_links(seen):
            if not same(link.follow(seen.value), target):
                changes.append(f"it sets {_name(name, link)}")
                _restore_link(seen.value, link, target)
        if id(seen.value) in owners and seen.contents is not None:
            # As after net.eval() and net.train(): a new attribute that only repeats its class's.
            for key in seen.value.keys() - seen.contents.keys():
                if same(seen.value[key], class_attribute(type(owners[id(seen.value)]), key)):
                    del seen.value[key]
        if seen.contents is not None and not same_contents(seen.value, seen.contents):
            draws = isinstance(seen.value, GENERATORS)
            changes.append("it draws random numbers" if draws else f"it edits {name}")
            _restore_contents(seen.value, seen.contents)
    return changes


def _plain_links(seen: Seen) -> Iterator[tuple[Link, Any]]:
    """Leave out the attributes that cannot change, or that an object's contents decide."""
    value = seen.value
    sealed = isinstance(value, (tuple, *GENERATORS, functools.partial, types.MethodType))
    sealed = sealed or type(value) in (*MAPPINGS, np.ndarray, *SEQUENCES)
    for link, target in seen.links.items():
        is_layout = isinstance(value, np.ndarray) and link.key in LAYOUT
        is_free = not sealed and link.key not in ("__dict__", "__class__", "__weakref__")
        if isinstance(target, LayerName):
            continue  # what pictures call a tensor changes no value
        if link.how == "item" or is_layout or is_free:
            yield link, target


def write_guards(script: Script, reads: list[tuple[str, Seen]]) -> None:
    """Add the lines that leave the script unless all that the step read is as it was."""
    for _, seen in reads:
        value, contents = seen.value, seen.contents
        if _is_ours(value):
            continue
        if seen.links:
            _unshare_keys(value)
        for link, target in _plain_links(seen):
            _guard_link(script, value, link, target)
        if seen.listed:
            script.require(f"len({script.name(value)}.__dict__) == {len(attributes_of(value))}")
        if contents is None or isinstance(value, GENERATORS):
            continue
        owner = script.name(value)
        if isinstance(value, np.ndarray):
            content = script.name(contents.tobytes())
            equal = f"{owner}.tobytes() == {content}"
            if (
                type(value) is np.ndarray
                and value.flags.c_contiguous
                and value.dtype.kind in "fiub"
            ):
                equal = f"{content}.startswith({owner})"  # compares with no copy
            script.require(
                f"{owner}.shape == {value.shape} and {owner}.dtype is {script.name(value.dtype)}"
                f" and {equal}"
            )
        elif 0 < len(contents) <= _UNROLLED:
            if isinstance(value, MAPPINGS):
                _guard_items(script, owner, list(contents))
                _guard_items(script, f"{owner}.values()", list(contents.values()))
            else:
                _guard_items(script, owner, contents)
        else:
            script.require(f"{script.name(same_contents)}({owner}, {script.name(contents)})")


def _unshare_keys(owner: Any) -> None:
    """Make an object's attributes quick to read again, and leave them as they are.

    Once ``__dict__`` has been looked at, CPython 3.11 reads attributes slowly for as long as that
    dict shares its keys with other instances. ``popitem`` ends the sharing. No Python code runs
    before the item is back, so neither another thread nor Ctrl-C can come between.
    """
    attributes = attributes_of(owner)
    if type(attributes) is dict and attributes and not isinstance(owner, types.ModuleType):
        attributes.update(map(dict.popitem, [attributes]))


def _guard_items(script: Script, container: str, items: list[Any]) -> None:
    names = [f"item_{k}" for k in range(len(items))]
    script.add(f"{', '.join(names)}, = {container}")
    for name, item in zip(names, items, strict=True):
        guard_value(script, name, item)


def guard_value(script: Script, expression: str, value: Any) -> None:
    """Require an expression to give the same value."""
    condition = f"{expression} is {script.name(value)}"
    if (
        isinstance(value, (*ATOMS, tuple, types.MethodType))
        and value is not None
        and type(value) is not bool
    ):
        condition += f" or {script.name(same)}({expression}, {script.name(value)})"
    script.require(condition)


def _guard_link(script: Script, owner: Any, link: Link, target: Any) -> None:
    name, key = script.name(owner), str(link.key)
    if link.how == "item":
        if target is MISSING:
            script.require(f"{script.name(key)} not in {name}")
        else:
            guard_value(script, f"{name}[{script.name(key)}]", target)
        return
    # A plain attribute read is by far the quickest check, but it would run a property.
    is_method = hasattr(type(target), "__get__") and _is_inherited(owner, key, target)
    plain = key.isidentifier() and not keyword.iskeyword(key) and not isinstance(owner, type)
    if is_method and _is_ours(target):
        return
    if plain and target is MISSING and not hasattr(type(owner), "__getattr__"):
        script.require(f"not hasattr({name}, {key!r})")
    elif plain and is_method and isinstance(target, types.FunctionType):
        guard_value(script, f"{name}.{key}.__func__", target)
    elif plain and is_method and isinstance(target, property):
        guard_value(script, f"type({name}).{key}", target)
    elif target is not MISSING and ((plain and not is_method) or _is_class_constant(owner, target)):
        guard_value(script, f"{name}.{key}", target)
    else:
        guard_value(script, f"{script.name(link.follow)}({name})", target)


def _is_inherited(owner: Any, name: str, target: Any) -> bool:
    return isinstance(owner, type) or class_attribute(type(owner), name) is target


def _is_class_constant(owner: Any, target: Any) -> bool:
    as_it_is = isinstance(target, types.FunctionType) or not hasattr(type(target), "__get__")
    return isinstance(owner, type) and as_it_is


def _is_ours(target: Any) -> bool:
    """Tell a function, property or primitive of this package, which no one replaces or edits."""
    if isinstance(target, Primitive):
        return PRIMITIVES.get(target.name) is target
    function = target.fget if isinstance(target, property) else target
    is_code = isinstance(function, (types.FunctionType, staticmethod, classmethod))
    return is_code and str(function.__module__).startswith("tinygrad_rl.")
