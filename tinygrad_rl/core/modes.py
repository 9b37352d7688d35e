"""The per-context modes: whether graphs are recorded, and who watches the operations."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from tinygrad_rl.core.threads import mode_variable
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.operation import Params, Primitive, Value

Interceptor: TypeAlias = Callable[[Primitive, tuple[Value, ...], Params], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

RECORDING: ContextVar[bool] = mode_variable("recording", True)
INTERCEPTOR: ContextVar[Interceptor | None] = mode_variable("interceptor", None)
#: While ``tg.grad`` runs a function: the values that it has copied into leaves.
COPIES: ContextVar[list[Any] | None] = mode_variable("copies", None)
#: Inside ``tg.watch``: who is told of each backward pass, call of a module and compiled step.
WATCH: ContextVar[Any] = mode_variable("watch", None)
# The open blocks of this context, as (token, rest). A _Mode holds none, so threads can share one.
_OPEN: ContextVar[Any] = mode_variable("open_modes", None)


class _Mode(contextlib.ContextDecorator):
    """Gives a mode a value, inside a ``with`` block or a decorated function."""

    def __init__(self, mode: ContextVar[Any], value: Any) -> None:
        self._mode, self._value = mode, value

    def __call__(self, function: _Function) -> _Function:
        lazy = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
        if any(test(function) for test in lazy):
            raise UnsupportedError(
                "The body of a generator or an async function runs after the call has returned, "
                "so a decorator cannot cover it. Use a with block inside it."
            )
        return super().__call__(function)

    def __enter__(self) -> None:
        _OPEN.set((self._mode.set(self._value), _OPEN.get()))

    def __exit__(self, *error: object) -> None:
        token, rest = _OPEN.get()
        _OPEN.set(rest)
        token.var.reset(token)


def no_grad() -> _Mode:
    """Record no graph inside a ``with`` block or a decorated function."""
    return _Mode(RECORDING, False)


def enable_grad() -> _Mode:
    """Record graphs again, inside ``no_grad``."""
    return _Mode(RECORDING, True)


def intercept(handler: Interceptor) -> contextlib.AbstractContextManager[None]:
    """Send each operation on Tensors to ``handler(op, operands, params)``.

    The handler returns the resulting Tensor, usually by calling ``apply`` with those arguments.
    What it calls goes to the handler that was there before, so handlers nest.
    """
    outer = INTERCEPTOR.get()

    def interceptor(op: Primitive, operands: tuple[Value, ...], params: Params) -> Any:
        with _Mode(INTERCEPTOR, outer):
            return handler(op, operands, params)

    return _Mode(INTERCEPTOR, interceptor)
