"""Chains of reads such as ``self.config["gamma"]``: found in bytecode, and then followed."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import threading
import types
import weakref
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()
_FORWARDING = (*weakref.ProxyTypes, threading.local)


class Link(NamedTuple):
    """One step from an object to another."""

    how: Literal["attribute", "item"]
    key: Hashable

    def follow(self, owner: Any) -> Any:
        """Return where the link leads, or MISSING. No code of the owner's runs."""
        if self.how == "item":
            if isinstance(owner, dict):
                return dict.get(owner, self.key, MISSING)
            return MISSING
        name = str(self.key)
        if isinstance(owner, types.CellType):
            return getattr(owner, name) if owner != types.CellType() else MISSING
        found = class_attribute(type(owner), name)
        if isinstance(found, (types.MemberDescriptorType, types.GetSetDescriptorType)):
            return getattr(owner, name, MISSING)
        if isinstance(owner, type):
            return class_attribute(owner, name)
        found = attributes_of(owner).get(name, found)
        if found is MISSING and isinstance(owner, _FORWARDING):
            return getattr(owner, name, MISSING)
        return found


def class_attribute(cls: type, name: str) -> Any:
    """Return what a class or one of its bases holds under a name, or MISSING."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def attributes_of(owner: Any) -> Any:
    """Return an object's own attributes."""
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


class Chain(NamedTuple):
    """A variable, a module or an unknown result, and the links that the code follows from it."""

    scope: Literal["local", "global", "module", "unknown"]
    root: str
    links: list[Link]


@functools.lru_cache(maxsize=4096)
def chains_of(code: types.CodeType) -> dict[int | None, list[Chain]]:
    """Return the chains that start on each line of a function."""
    by_line: dict[int | None, list[Chain]] = collections.defaultdict(list)
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    stored: set[tuple[int | None, str]] = set()
    chain = None
    for k, (this, after) in enumerate(itertools.pairwise([*instructions, instructions[-1]])):
        name, line = this.opname, this.positions and this.positions.lineno
        names = this.argval if isinstance(this.argval, tuple) else (this.argval,)
        if this.is_jump_target:
            chain = None
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"):
            if chain is None or name == "LOAD_SUPER_ATTR":
                by_line[line].append(chain := Chain("unknown", "", []))
            chain.links.append(Link("attribute", this.argval))
            chain = chain if name.startswith("LOAD") else None
        elif name == "MATCH_CLASS":
            taken = [*instructions[k - 1].argval, "__match_args__"]
            by_line[line].append(Chain("unknown", "", [Link("attribute", x) for x in taken]))
        elif name == "IMPORT_NAME":
            module, chain = "." * instructions[k - 2].argval + this.argval, None
            for member in instructions[k - 1].argval or ():
                by_line[line].append(Chain("module", module, [Link("attribute", member)]))
            by_line[line].append(Chain("module", module, []))
        elif name == "LOAD_CONST" and chain and _is_subscript(after) and type(this.argval) is str:
            chain.links.append(Link("item", this.argval))
        elif _is_subscript(this) and chain and chain.links and chain.links[-1].how == "item":
            continue
        elif name.endswith(("_GLOBAL", "_NAME", "_DEREF")) or "_FAST" in name:
            if name.startswith("STORE_FAST"):
                stored.add((line, names[0]))
            for root in names:
                scope: Any = "global" if name.endswith(("_GLOBAL", "_NAME")) else "local"
                # Where a line binds a name and then uses it, the value is not yet there to see.
                chain = Chain("unknown" if (line, root) in stored else scope, root, [])
                by_line[line].append(chain)
            chain = chain if "LOAD" in name else None
        else:
            chain = None
    return by_line


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
