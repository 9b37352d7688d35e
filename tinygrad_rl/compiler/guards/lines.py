"""Following the chains of a line before it runs, and holding each value against the allow-list."""

from __future__ import annotations

import contextlib
import importlib
import operator
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl.compiler.guards import allowlist
from tinygrad_rl.compiler.guards.bytecode import Chain, Line
from tinygrad_rl.compiler.guards.links import (
    ATOMS,
    LAYOUT,
    MISSING,
    Link,
    attribute,
    class_attribute,
    items_of,
)
from tinygrad_rl.compiler.guards.probes import check_identity_test, check_probe
from tinygrad_rl.compiler.guards.reads import Reads, is_fixed
from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.origins import origin_of
from tinygrad_rl.compiler.tracing.traced import Traced
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import TraceError

_BY_NAME = (getattr, hasattr, setattr, delattr)
#: These are safe only where a line calls them itself, so that their arguments can be seen.
_PROBES = (*_BY_NAME, vars, type, id, operator.attrgetter, operator.methodcaller)
#: A line that uses one of these methods can reach any attribute of the objects on it.
_REFLECTION = {"__getattribute__", "__setattr__", "__delattr__", "__getstate__", "__reduce_ex__"}
_NAMES_AN_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")


class Stop(BaseException):
    """Ends a trace. It is no Exception, so that the step's own handlers let it pass."""


class LineReader:
    """Records what the lines of one run read, and stops at the first that cannot be compiled."""

    def __init__(self, earlier: Reads | None) -> None:
        self.reads = Reads(self._vet_held, earlier)
        #: Why the step cannot be compiled, once that is known.
        self.objection: TraceError | None = None
        #: Whose line is being read.
        self._origin = "ours"
        # By id. They hold the objects, so that no id is used again.
        self._vetted: dict[tuple[int, bool, bool], Any] = {}
        self._opened: dict[int, Any] = {}

    def stop(self, objection: TraceError | None) -> None:
        """End the trace, if there is an objection."""
        if objection:
            self.objection = self.objection or objection
            raise Stop(objection)

    def read_roots(self, roots: Iterable[Any]) -> None:
        """Record the step's function and its arguments."""
        for root in roots:
            self.reads.add_root(root)
            self.reads.use(root)
            self._vet(root)

    def read(self, frame: types.FrameType, line: Line) -> None:
        """Record and vet a line that is about to run."""
        self._origin, variables = origin_of(frame.f_globals), frame.f_locals
        values = {x: self._follow(self._root(frame, variables, x), x) for x in line.chains}
        for chain, value in values.items():
            given = chain.arguments and [values.get(x, MISSING) for x in chain.arguments]
            if callable(value) and not chain.is_store:
                self._read_call(value, given)
            if self._origin == "user" and not chain.is_store:
                check_probe(value, given)
            if chain.links and chain.links[-1].key in _REFLECTION:
                first = variables.get(next(iter(frame.f_code.co_varnames), ""))
                for owner in (first, *values.values()):
                    self._read_all(owner)
            is_text = value is str or value is repr or value is format
            for other in values.values() if is_text else [value] if line.looks_inside else ():
                self._read_namespace(other)
        for operands in line.identity_tests if self._origin == "user" else ():
            check_identity_test(*[values.get(x, MISSING) for x in operands])

    def _root(self, frame: types.FrameType, variables: Mapping[str, Any], chain: Chain) -> Any:
        """Return where a chain starts, or MISSING if that is not known."""
        if chain.scope in ("constant", "local"):
            return chain.root if chain.scope == "constant" else variables.get(chain.root, MISSING)
        if chain.scope == "unknown":
            return MISSING
        if self._origin != "user":  # a library's globals are its own business
            found = frame.f_builtins.get(chain.root, MISSING) if chain.scope == "global" else None
            return None if found is MISSING or chain.root in frame.f_globals else found
        if chain.scope == "global":
            value = self.reads.read_root(frame.f_globals, Link("item", chain.root))
            if value is MISSING and not chain.is_store:
                return self.reads.read_root(frame.f_builtins, Link("item", chain.root))
            return value
        root: Any = frame.f_globals
        if chain.scope == "module":
            root = MISSING
            with contextlib.suppress(ImportError):  # imported here, it is no part of the step
                root = importlib.import_module(chain.root, frame.f_globals.get("__package__"))
        self.reads.add_root(root)
        return root

    def _follow(self, value: Any, chain: Chain) -> Any:
        """Record a chain's links, and return its end, or MISSING if that is not known."""
        reads, links = self.reads, chain.links
        while links and value is not MISSING:
            link, *links = links
            if isinstance(value, types.ModuleType):
                if origin_of(vars(value)) != "user":
                    getattr(value, link.key, None)  # it may load a submodule on first use
            elif link.how == "item" and isinstance(value, dict) and link.key in value:
                pass  # this item is all that the line needs
            elif not (isinstance(value, np.ndarray) and link.key in LAYOUT):
                reads.use(value)  # as in values.append(x) or array.sum()
                self._vet(value)
            if link.how == "item" and not isinstance(value, dict):
                value = MISSING
                break
            if isinstance(value, str) and not _NAMES_AN_ATTRIBUTE.search(value) and is_fixed(value):
                return None
            owner, value = value, reads.read(value, link)
            if _is_computed(owner, link, value) and (links or not callable(value)):
                reads.use(value)
                self._vet(value)
                value = MISSING
        for link in links:
            is_set = chain.is_store and link is chain.links[-1]
            how = "present" if self._origin == "user" else "library"
            if is_set or not (self._origin == "ours" and link.key == "__name__"):  # for messages
                reads.read_loose(link, "store" if is_set else how)
            if link.key in allowlist.UNSAFE_METHODS and self._origin == "user":
                self.stop(refusals.run_eagerly(f"calls .{link.key}, which jit cannot follow"))
        if not chain.is_store:
            reads.use(value)
            self._vet(value)
        return value

    def _read_call(self, function: Any, given: list[Any] | None) -> None:
        """Record the attributes that a call of ``getattr`` or its kin will reach."""
        owner, name = [*(given or []), MISSING, MISSING][:2]
        if function is type and len(given or ()) == 1 and owner is not MISSING:
            self.reads.add_root(type(owner))
            self.reads.use(type(owner))
            return
        if function is isinstance and self._origin == "user":  # __class__ can be assigned
            self._follow(owner, Chain(links=[attribute("__class__")]))
            return
        if function is operator.attrgetter or function is operator.methodcaller:
            names = (given or [MISSING])[: 1 if function is operator.methodcaller else None]
            if is_known := all(isinstance(x, str) for x in names):
                for name in ".".join(names).split("."):
                    self.reads.read_loose(attribute(name))
        elif function is not vars and not any(function is x for x in _BY_NAME):
            return
        elif is_known := isinstance(name, str):
            if owner is MISSING:
                is_array_test = self._origin == "ours" and name in LAYOUT
                self.reads.read_loose(attribute(name), "library" if is_array_test else "optional")
            else:
                self._follow(owner, Chain(links=[attribute(name)]))
                for other in [owner] if name in _REFLECTION else ():
                    self._read_all(other)
        elif is_known := owner is not MISSING and not isinstance(owner, types.ModuleType):
            self._read_all(owner)
        if not is_known and self._origin == "user":
            what = f"calls {function.__name__} in a way that jit cannot follow"
            self.stop(refusals.run_eagerly(what, "Put its arguments in variables first."))

    def _read_all(self, owner: Any) -> None:
        for value in self.reads.read_all(owner):
            self._vet_held(value)

    def _read_namespace(self, value: Any) -> None:
        """C code formats and compares a SimpleNamespace by all its attributes."""
        may_hold_one = type(value) in (types.SimpleNamespace, list, tuple, dict)
        if may_hold_one and id(value) not in self._opened:
            self._opened[id(value)] = value
            if type(value) is types.SimpleNamespace:
                self._read_all(value)
                value = vars(value)
            for inner in value.values() if type(value) is dict else value:
                self._read_namespace(inner)

    def _vet_held(self, value: Any, *, is_direct: bool = False) -> None:
        """Vet a value that no chain ends at, but that the step may get from one which it uses."""
        if self._origin != "ours" and any(value is probe for probe in _PROBES):
            self.stop(refusals.run_eagerly(f"may call {value.__name__} where jit cannot follow"))
        self._vet(value, is_direct=is_direct)

    def _vet(self, value: Any, *, is_direct: bool = True) -> None:
        """Stop unless a value is on the allow-list, with all that C code can take out of it."""
        if type(value) is Traced or isinstance(value, (Tensor, *ATOMS)) or value is MISSING:
            return
        seen = self.reads.seen.get(id(value))
        is_outside = bool(seen and seen.name) or isinstance(value, type)
        key = id(value), is_outside, self._origin == "ours"
        if key in self._vetted:
            return
        # A library is trusted with what it has made. Our own code can at worst call what it gets.
        is_at_risk = self._origin == "user" or (is_outside and not isinstance(value, type))
        if is_at_risk and (self._origin != "ours" or callable(value)):
            objection = allowlist.objection_to(value, is_outside=is_outside)
            if objection and not (is_direct or isinstance(objection, refusals.RunEagerly)):
                objection = refusals.run_eagerly(f"may use a {type(value).__name__} from outside")
            self.stop(objection)
        self._vetted[key] = value
        if seen and seen.whole and not isinstance(value, types.FunctionType):
            is_wrapper = is_direct and callable(value)
            for item in items_of(value, seen.contents):
                self._vet_held(item, is_direct=is_wrapper)


def _is_computed(owner: Any, link: Link, value: Any) -> bool:
    """Tell a method or a property, of which the code gets something other than the class holds."""
    is_inherited = link.how == "attribute" and value is class_attribute(type(owner), link.key)
    return is_inherited and hasattr(type(value), "__get__")
