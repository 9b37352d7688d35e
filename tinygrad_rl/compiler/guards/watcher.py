"""Watching a step as it is traced, with ``sys.settrace``.

Before a line runs, its chains are followed, and what they lead to is recorded and held against the
allow-list. So a step that cannot be compiled is stopped before it has any effect.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Self

from tinygrad_rl.compiler.guards import allowlist
from tinygrad_rl.compiler.guards.bytecode import lines_of
from tinygrad_rl.compiler.guards.changes import undo_changes
from tinygrad_rl.compiler.guards.lines import LineReader, Stop
from tinygrad_rl.compiler.guards.links import (
    attribute,
    class_attribute,
    is_immutable,
)
from tinygrad_rl.compiler.guards.reads import Reads
from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.origins import origin_of
from tinygrad_rl.compiler.tracing.tape import UnlikeStepsError
from tinygrad_rl.compiler.tracing.traced import Traced
from tinygrad_rl.errors import TraceError

#: The engine reads nothing but its arguments, and what the trace itself sees.
_ENGINE = tuple(
    f"tinygrad_rl.{x}." for x in ("core", "ops", "compiler", "operation", "trees", "transforms")
)
#: C code calls these on its own: for an import, a new generator, a value that is kept anyway.
_INCIDENTAL = (
    "_handle_fromlist",
    "ModuleSpec.parent",
    "RLock",
    "cached_property.__get__",
    "_library_folders",
)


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
        self._lines = LineReader(earlier)
        self.reads, self._own_only = self._lines.reads, own_only
        #: A reader for the body of each scan that is running, to which the step is outside.
        self._bodies: list[LineReader] = []
        self.ran_users_code = False
        self._methods: set[tuple[type, types.CodeType]] = set()
        try:
            self._lines.read_roots([step, *arguments])
        except Stop as stop:
            raise stop.args[0] from None

    def __enter__(self) -> Self:
        self._outer, self._collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # or finalizers would run, and be taken for part of the step
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        sys.settrace(self._outer)
        if self._collecting:
            gc.enable()
        if self._lines.objection and not isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise self._lines.objection from None

    @contextlib.contextmanager
    def repeating(self, roots: Iterable[Any]) -> Iterator[None]:
        """Run the body of a scan. If it changes an object outside itself, undo that and object."""
        self._bodies.append(reader := LineReader(None))
        try:
            reader.read_roots(roots)
            yield
        except Stop:
            if self._lines.objection or not reader.objection:
                raise
        finally:
            self._bodies.pop()
            outside = reader.reads.outside()
            changes = undo_changes(outside)
        if reader.objection:
            raise UnlikeStepsError("uses an object whose changes cannot be seen, as an iterator")
        if changes:
            raise UnlikeStepsError(f"changes Python state: {changes[0]}")
        if any(seen.has_graph for seen in outside):
            raise UnlikeStepsError("uses the gradient of a Tensor that is no Parameter")

    def bodies_since(self, value: Any) -> int | None:
        """Return how many running bodies began after an object was made. None: before the step."""
        found = [x.reads.seen.get(id(value)) for x in (self._lines, *self._bodies)]
        is_outside = [bool(seen and seen.name) for seen in found]
        return None if is_outside[0] else sum(is_outside)

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        try:
            return self._on_line if self._enter(frame) else None
        except (Stop, TraceError):
            frame.f_trace = _Resume(frame)  # type: ignore[assignment]
            raise

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "line" and (line := lines_of(frame.f_code).get(frame.f_lineno)):
            try:
                for reader in (self._lines, *self._bodies):
                    reader.read(frame, line)
            except (Stop, TraceError):
                frame.f_trace = _Resume(frame)  # type: ignore[assignment]
                raise
        return self._on_line

    def _enter(self, frame: types.FrameType) -> bool:
        """Tell whether the lines of a call need watching."""
        module, caller = str(frame.f_globals.get("__name__")), frame.f_back
        if f"{module}.".startswith(_ENGINE):
            if caller and caller.f_trace and origin_of(caller.f_globals) == "user":
                self._read_method(frame)
            return False
        origin, code = origin_of(frame.f_globals), frame.f_code
        if origin == "numpy" or code.co_filename.startswith("<jit") or "namedtuple_" in module:
            return False
        if origin != "user" and code.co_qualname in _INCIDENTAL:
            return False
        if origin == "standard":
            name = allowlist.module_name(module)
            is_watched = caller is not None and caller.f_trace == self._on_line
            if name in allowlist.WATCHED_MODULES:
                return is_watched
            by_user = caller and is_watched and origin_of(caller.f_globals) != "ours"
            is_unseeded = is_watched and code.co_qualname.startswith("SystemRandom.")
            if (by_user and name not in allowlist.PURE_MODULES) or is_unseeded:
                self._lines.stop(
                    allowlist.objection_to_module(name, f"{module}.{code.co_qualname}")
                )
            return False
        if origin == "user" and self._own_only:
            place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            reason = f"The step calls {code.co_qualname} ({place}), which is not this package's."
            self._lines.stop(refusals.RunEagerly(reason))
        self.ran_users_code |= origin == "user"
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
