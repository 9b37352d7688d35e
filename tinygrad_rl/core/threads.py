"""Context variables that a new thread does not inherit.

On free-threaded Python a thread starts with a copy of its maker's context. A pool that began inside
``no_grad`` would then record no graph for the rest of its life.
"""

import sys
import threading
from contextvars import ContextVar, Token
from typing import Any, TypeVar, cast

_Value = TypeVar("_Value")


class _OwnThread:
    """A context variable whose value counts only in the thread that set it."""

    def __init__(self, name: str, default: Any) -> None:
        self._variable: ContextVar[Any] = ContextVar(name, default=(None, default))
        self._default = default
        self.reset = self._variable.reset

    def get(self) -> Any:
        owner, value = self._variable.get()
        return value if owner is None or owner is threading.current_thread() else self._default

    def set(self, value: Any) -> Token[Any]:
        return self._variable.set((threading.current_thread(), value))


def mode_variable(name: str, default: _Value) -> ContextVar[_Value]:
    """Return a variable that has its default in every new thread."""
    if getattr(sys.flags, "thread_inherit_context", False):
        return cast(ContextVar[_Value], _OwnThread(name, default))
    return ContextVar(name, default=default)
