"""Writing the guards: quick checks, run on each call, that all which a step read is as it was."""

import keyword
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_rl.compiler.guards.changes import changeable_links, same, same_contents
from tinygrad_rl.compiler.guards.links import (
    ATOMS,
    GENERATORS,
    MAPPINGS,
    MISSING,
    Link,
    attribute,
    class_attribute,
)
from tinygrad_rl.compiler.guards.reads import Seen
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.compiler.tracing.error_handling import ERROR_STATE, are_ignored
from tinygrad_rl.compiler.tracing.origins import origin_of
from tinygrad_rl.core.patches import PATCHES, CountsPatches, Patchable

#: Up to this length, a container is checked item by item in the generated code.
_UNROLLED = 64
#: Equal values of these types are the same object.
_UNIQUE = (bool, type(None), np.ufunc)


def write_guards(script: Script, reads: list[Seen]) -> None:
    """Add the lines that leave the script unless all that the step read is as it was."""
    counted: list[tuple[Any, Link, Any]] = []
    state = f"{script.name(ERROR_STATE.get)}()"
    conditions = [
        f"{state} is {script.name(ERROR_STATE.get())} or {script.name(are_ignored)}({state})"
    ]
    fixed = {id(part) for seen in reads for part in _fixed_parts(seen.value)}
    for seen in reads:
        owner = seen.value
        for link, target in () if id(owner) in fixed else changeable_links(seen):
            if isinstance(owner, Patchable) and link.key in vars(owner):
                _unshare_keys(vars(owner))
            elif _is_counted(owner, link):
                counted.append((owner, link, target))
                continue
            conditions.append(_condition(script, owner, link, target))
    if counted:
        _guard_counted(script, counted)
    for condition in dict.fromkeys(conditions):
        script.require(condition)
    for seen in reads:
        if seen.contents is not None and not isinstance(seen.value, GENERATORS):
            _guard_contents(script, seen.value, seen.contents)


def _fixed_parts(value: Any) -> Iterator[Any]:
    """Yield a function that this package defines once, and the cells of the ones it wraps."""
    if type(value) is types.FunctionType and origin_of(value.__globals__) == "ours":
        if "<locals>" not in value.__code__.co_qualname:
            yield value
        for cell in value.__closure__ or ():
            if type(attribute("cell_contents").follow(cell)) is types.FunctionType:
                yield cell


def _unshare_keys(attributes: dict[str, Any]) -> None:
    """Make an object's attributes quick to read, and leave them as they are.

    CPython 3.11 reads them slowly from a ``__dict__`` that shares its keys with other instances.
    ``popitem`` ends the sharing. No Python code runs before the item is back, so neither another
    thread nor Ctrl-C can come between.
    """
    attributes.update(map(dict.popitem, [attributes]))


def _is_counted(owner: Any, link: Link) -> bool:
    """Tell an attribute that comes from a class whose changes ``PATCHES`` counts."""
    for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if not isinstance(base, CountsPatches) or link.key in ("__dict__", "__class__"):
            break
        if link.key in vars(base):
            return not isinstance(vars(base)[link.key], types.MemberDescriptorType)
    return False


def _guard_counted(script: Script, links: list[tuple[Any, Link, Any]]) -> None:
    """Follow some links only after ``PATCHES`` has counted a change."""
    objects = {id(x): (x, vars(x), set[str]()) for x, _, _ in links if not isinstance(x, type)}
    checked = [-1]

    def recheck() -> bool:
        count = PATCHES[0]
        holds = all(vars(owner) is attributes for owner, attributes, _ in objects.values())
        if holds := holds and all(same(link.follow(x), target) for x, link, target in links):
            checked[0] = count
        return holds

    script.require(
        f"{script.name(PATCHES)}[0] is {script.name(checked)}[0] or {script.name(recheck)}()"
    )
    for owner, link, _ in links:
        if id(owner) in objects and link.key not in vars(owner):
            objects[id(owner)][2].add(link.key)
    # What is written straight into an object's __dict__ is not counted.
    for _, attributes, inherited in objects.values():
        name = script.name(attributes)
        if inherited:
            hides_none = f"{name}.keys().isdisjoint({script.name(inherited)})"
            script.require(f"len({name}) == {len(attributes)} or {hides_none}")


def guard_value(script: Script, expression: str, value: Any) -> None:
    """Require an expression to give the same value."""
    script.require(_is_same(script, expression, value))


def _is_same(script: Script, expression: str, value: Any) -> str:
    condition = f"{expression} is {script.name(value)}"
    if isinstance(value, (*ATOMS, tuple, types.MethodType)) and not isinstance(value, _UNIQUE):
        condition += f" or {script.name(same)}({expression}, {script.name(value)})"
    return condition


def _guard_contents(script: Script, value: Any, contents: Any) -> None:
    owner = script.name(value)
    if isinstance(value, np.ndarray):
        content = script.name(contents.tobytes())
        equal = f"{owner}.tobytes() == {content}"
        if type(value) is np.ndarray and value.flags.c_contiguous and value.dtype.kind in "fiub":
            equal = f"{content}.startswith({owner})"  # compares with no copy
        dtype = script.name(value.dtype)
        script.require(f"{owner}.shape == {value.shape} and {owner}.dtype is {dtype} and {equal}")
    elif not contents:
        script.require(f"not {owner}")
    elif len(contents) > _UNROLLED:
        script.require(f"{script.name(same_contents)}({owner}, {script.name(contents)})")
    else:
        _guard_items(script, owner, list(contents))
        if isinstance(value, MAPPINGS):
            _guard_items(script, f"{owner}.values()", list(contents.values()))


def _guard_items(script: Script, container: str, items: list[Any]) -> None:
    names = [f"item_{k}" for k in range(len(items))]
    script.add(f"{', '.join(names)}, = {container}")
    for name, item in zip(names, items, strict=True):
        guard_value(script, name, item)


def _condition(script: Script, owner: Any, link: Link, target: Any) -> str:
    """Return the quickest test that a link leads where it did, and runs no code of the user."""
    name, key, cls = script.name(owner), link.key, type(owner)
    if link.how == "item":
        if target is MISSING:
            return f"{key!r} not in {name}"
        if cls is dict:
            return _is_same(script, f"{name}[{key!r}]", target)
    elif key.isidentifier() and not keyword.iskeyword(key) and not _has_hook(cls, target):
        is_inherited = isinstance(owner, type) or class_attribute(cls, key) is target
        is_function = isinstance(target, types.FunctionType)
        if target is MISSING:
            return f"not hasattr({name}, {key!r})"
        if not (is_inherited and hasattr(type(target), "__get__")):
            return _is_same(script, f"{name}.{key}", target)
        if isinstance(owner, type) and (is_function or isinstance(target, property)):
            return _is_same(script, f"{name}.{key}", target)
        if is_function:
            is_same = _is_same(script, f"(method := {name}.{key}).__func__", target)
            return f"{is_same} and method.__self__ is {name}"
        if isinstance(target, property):
            return _is_same(script, f"{script.name(cls)}.{key}", target)
    return _is_same(script, f"{script.name(link.follow)}({name})", target)


def _has_hook(cls: type, target: Any) -> bool:
    """Tell whether reading an attribute would run Python code."""
    hook = "__getattr__" if target is MISSING else "__getattribute__"
    is_lazy = target is MISSING and issubclass(cls, types.ModuleType)
    return (
        is_lazy
        or isinstance(class_attribute(cls, hook), types.FunctionType)
        or (target is MISSING and hasattr(cls, hook))
    )
