"""Watching a step as it is traced, with ``sys.settrace``.

Before a line runs, its chains are followed, and what they lead to is recorded and held against the
allow-list. So a step that cannot be compiled is stopped before it has any effect.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import operator
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from tinygrad_rl.compiler.guards import allowlist
from tinygrad_rl.compiler.guards.bytecode import Chain, Line, lines_of
from tinygrad_rl.compiler.guards.links import (
    ATOMS,
    LAYOUT,
    MISSING,
    Link,
    attribute,
    class_attribute,
    is_immutable,
    items_of,
)
from tinygrad_rl.compiler.guards.probes import check_identity_test, check_probe
from tinygrad_rl.compiler.guards.reads import Reads, is_fixed
from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.origins import origin_of
from tinygrad_rl.compiler.tracing.traced import Traced
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import TraceError

#: The engine reads nothing but its arguments, and what the trace itself sees.
_ENGINE = tuple(f"tinygrad_rl.{x}." for x in ("core", "ops", "compiler", "operation", "trees"))
_BY_NAME = (getattr, hasattr, setattr, delattr)
#: These are safe only where a line calls them itself, so that their arguments can be seen.
_PROBES = (*_BY_NAME, vars, type, id, operator.attrgetter, operator.methodcaller)
#: A line that uses one of these methods can reach any attribute of the objects on it.
_REFLECTION = {"__getattribute__", "__setattr__", "__delattr__", "__getstate__", "__reduce_ex__"}
#: C code calls these on its own: for an import, a new generator, a value that is kept anyway.
_INCIDENTAL = ("_handle_fromlist", "ModuleSpec.parent", "RLock", "cached_property.__get__")
_NAMES_AN_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")


class _Stop(BaseException):
    """Ends a trace. It is no Exception, so that the step's own handlers let it pass."""


class _Resume:
    """Turns watching on again, for the ``finally`` blocks that run after a stop.

    When a trace function raises, Python uninstalls it and then drops the frame's ``f_trace``.
    """

    def __init__(self, frame: types.FrameType) -> None:
        self._frame, self._local, self._global = frame, frame.f_trace, sys.gettrace()

    def __del__(self) -> None:
        sys.settrace(self._global)
        self._frame.f_trace = self._local


class Watcher:
    """A context in which all that the running Python code touches is recorded and vetted.

    With ``own_only``, any code of the user's ends the trace.
    """

    def __init__(
        self, step: Any, arguments: Iterable[Any], earlier: Reads | None, *, own_only: bool
    ) -> None:
        self.reads = Reads(self._vet_held, earlier)
        self._own_only = own_only
        self._objection: TraceError | None = None
        self._vetted: dict[tuple[int, bool, bool], Any] = {}
        self._opened: dict[int, Any] = {}
        self._methods: set[tuple[type, types.CodeType]] = set()
        #: Whose line is being read.
        self._origin = "ours"
        for root in (step, *arguments):
            self.reads.add_root(root)
            self.reads.use(root)
            with contextlib.suppress(_Stop):
                self._vet(root)
        if self._objection:
            raise self._objection

    def __enter__(self) -> Self:
        self._outer, self._collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # or finalizers would run, and be taken for part of the step
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        sys.settrace(self._outer)
        if self._collecting:
            gc.enable()
        if self._objection and not isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise self._objection from None

    def _stop(self, objection: TraceError | None) -> None:
        if objection:
            self._objection = self._objection or objection
            raise _Stop

    # The events

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        module, caller = str(frame.f_globals.get("__name__")), frame.f_back
        if f"{module}.".startswith(_ENGINE):
            if caller and caller.f_trace and origin_of(caller.f_globals) == "user":
                self._read_method(frame)
            return None
        try:
            return self._on_line if self._enter(frame, module) else None
        except (_Stop, TraceError):
            frame.f_trace = _Resume(frame)  # type: ignore[assignment]
            raise

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "line" and (line := lines_of(frame.f_code).get(frame.f_lineno)):
            try:
                self._read_line(frame, line)
            except (_Stop, TraceError):
                frame.f_trace = _Resume(frame)  # type: ignore[assignment]
                raise
        return self._on_line

    def _enter(self, frame: types.FrameType, module: str) -> bool:
        """Tell whether the lines of a call need watching."""
        origin, code, caller = origin_of(frame.f_globals), frame.f_code, frame.f_back
        if origin == "numpy" or code.co_filename.startswith("<jit") or "namedtuple_" in module:
            return False
        if origin == "standard":
            if code.co_qualname in _INCIDENTAL:
                return False
            name = allowlist.module_name(module)
            is_watched = caller is not None and caller.f_trace == self._on_line
            if name in allowlist.WATCHED_MODULES:
                return is_watched
            by_user = caller and is_watched and origin_of(caller.f_globals) != "ours"
            is_unseeded = is_watched and code.co_qualname.startswith("SystemRandom.")
            if (by_user and name not in allowlist.PURE_MODULES) or is_unseeded:
                self._stop(allowlist.objection_to_module(name, f"{module}.{code.co_qualname}"))
            return False
        if origin == "user" and self._own_only:
            place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            reason = f"The step calls {code.co_qualname} ({place}), which is not this package's."
            self._stop(refusals.RunEagerly(reason))
        self._read_method(frame)
        return True

    def _read_method(self, frame: types.FrameType) -> None:
        """No chain names the method behind ``net(x)`` or ``super().f()``. Find it by its code."""
        code = frame.f_code
        cls = type(frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None)
        if (cls, code) in self._methods or cls is Traced:
            return
        self._methods.add((cls, code))
        for base in () if is_immutable(cls) else cls.__mro__:
            for name, member in list(vars(base).items()):
                if isinstance(member, types.FunctionType) and member.__code__ is code:
                    is_overridden = class_attribute(cls, name) is not member
                    if is_overridden or name.startswith("__"):
                        owner = base if is_overridden else cls
                        self.reads.use(self.reads.read_root(owner, attribute(name)))

    # One line

    def _read_line(self, frame: types.FrameType, line: Line) -> None:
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
            reads.read_loose(link, "store" if is_set else how)
            if link.key in allowlist.UNSAFE_METHODS and self._origin == "user":
                self._stop(refusals.run_eagerly(f"calls .{link.key}, which jit cannot follow"))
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
        if function is operator.attrgetter or function is operator.methodcaller:
            names = (given or [MISSING])[: 1 if function is operator.methodcaller else None]
            if is_known := all(isinstance(x, str) for x in names):
                for name in ".".join(names).split("."):
                    self.reads.read_loose(attribute(name))
        elif function is not vars and not any(function is x for x in _BY_NAME):
            return
        elif is_known := isinstance(name, str):
            if owner is MISSING:
                self.reads.read_loose(attribute(name), "optional")
            else:
                self._follow(owner, Chain(links=[attribute(name)]))
                for other in [owner] if name in _REFLECTION else ():
                    self._read_all(other)
        elif is_known := owner is not MISSING and not isinstance(owner, types.ModuleType):
            self._read_all(owner)
        if not is_known and self._origin == "user":
            what = f"calls {function.__name__} in a way that jit cannot follow"
            self._stop(refusals.run_eagerly(what, "Put its arguments in variables first."))

    def _read_all(self, owner: Any) -> None:
        for value in self.reads.read_all(owner):
            self._vet_held(value)

    def _read_namespace(self, value: Any) -> None:
        """C code formats and compares a SimpleNamespace by all its attributes."""
        if (
            type(value) in (types.SimpleNamespace, list, tuple, dict)
            and id(value) not in self._opened
        ):
            self._opened[id(value)] = value
            if type(value) is types.SimpleNamespace:
                self._read_all(value)
                value = vars(value)
            for inner in value.values() if type(value) is dict else value:
                self._read_namespace(inner)

    def _vet_held(self, value: Any, *, is_direct: bool = False) -> None:
        """Vet a value that no chain ends at, but that the step may get from one which it uses."""
        if self._origin != "ours" and any(value is probe for probe in _PROBES):
            self._stop(refusals.run_eagerly(f"may call {value.__name__} where jit cannot follow"))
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
        # Our own code does nothing with what it is given but to compute with it or call it.
        is_called = is_outside and callable(value) and not isinstance(value, type)
        if self._origin == "user" or (
            is_called if self._origin == "ours" else bool(seen and seen.name)
        ):
            objection = allowlist.objection_to(value, is_outside=is_outside)
            if objection and not (is_direct or isinstance(objection, refusals.RunEagerly)):
                objection = refusals.run_eagerly(f"may use a {type(value).__name__} from outside")
            self._stop(objection)
        self._vetted[key] = value
        if seen and seen.whole and not isinstance(value, types.FunctionType):
            is_wrapper = is_direct and callable(value)
            for item in items_of(value, seen.contents):
                self._vet_held(item, is_direct=is_wrapper)


def _is_computed(owner: Any, link: Link, value: Any) -> bool:
    """Tell a method or a property, of which the code gets something other than the class holds."""
    is_inherited = link.how == "attribute" and value is class_attribute(type(owner), link.key)
    return is_inherited and hasattr(type(value), "__get__")
