"""The two per-context modes: whether graphs are recorded, and who watches the operations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from tinygrad_rl.operation import Params, Primitive, Value

Interceptor: TypeAlias = Callable[[Primitive, tuple[Value, ...], Params], Any]

RECORDING: ContextVar[bool] = ContextVar("recording", default=True)
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextlib.contextmanager
def _set(mode: ContextVar[Any], value: Any) -> Iterator[None]:
    token = mode.set(value)
    try:
        yield
    finally:
        mode.reset(token)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """Record no graph inside a ``with`` block or a decorated function."""
    return _set(RECORDING, False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """Record graphs again, inside ``no_grad``."""
    return _set(RECORDING, True)


def intercept(handler: Interceptor) -> contextlib.AbstractContextManager[None]:
    """Send each operation on Tensors to ``handler(op, operands, params)``.

    The handler returns the resulting Tensor, usually by calling ``apply`` with those arguments.
    What it calls goes to the handler that was there before, so handlers nest.
    """
    outer = INTERCEPTOR.get()

    def interceptor(op: Primitive, operands: tuple[Value, ...], params: Params) -> Any:
        with _set(INTERCEPTOR, outer):
            return handler(op, operands, params)

    return _set(INTERCEPTOR, interceptor)
