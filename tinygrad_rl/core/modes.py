"""The two per-context modes: whether graphs are recorded, and who watches the operations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, TypeAlias

from tinygrad_rl.operation import Params, Primitive, Value

Interceptor: TypeAlias = Callable[[Primitive, tuple[Value, ...], Params], Any]

RECORDING: ContextVar[bool] = ContextVar("recording", default=True)
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


class _Mode(contextlib.ContextDecorator):
    """Gives a mode a value, inside a ``with`` block or a decorated function."""

    def __init__(self, mode: ContextVar[Any], value: Any) -> None:
        self._mode, self._value = mode, value
        self._tokens: list[Token[Any]] = []

    def _recreate_cm(self) -> _Mode:
        return _Mode(self._mode, self._value)  # each call of a decorated function gets its own

    def __enter__(self) -> None:
        self._tokens.append(self._mode.set(self._value))

    def __exit__(self, *error: object) -> None:
        self._mode.reset(self._tokens.pop())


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
