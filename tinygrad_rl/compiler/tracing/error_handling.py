"""The handling of errors that a program lacks: ``except`` clauses, and ``np.errstate``."""

import contextvars
import functools
import itertools
import sys
from types import CodeType
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.origins import is_in_try, origin_of, outward


def _find_state() -> contextvars.ContextVar[Any]:
    with np.errstate():
        return next(iter(contextvars.copy_context()))


#: The variable in which NumPy keeps ``errstate``. Reading it is far quicker than ``np.geterr()``.
ERROR_STATE = contextvars.Context().run(_find_state)


@functools.lru_cache(maxsize=16)
def are_ignored(state: Any) -> bool:
    """Tell whether a NaN or an overflow at most warns, given ``ERROR_STATE.get()``."""
    return set(np.geterr().values()) <= {"ignore", "warn"}


def require_float_errors_ignored() -> None:
    """Refuse to compile where a floating-point error has to be raised or reported."""
    if not are_ignored(ERROR_STATE.get()):
        raise refusals.run_eagerly("runs where NumPy is to raise or report floating-point errors")


def require_no_handler(caller: CodeType | None) -> None:
    """Refuse to compile inside a ``try`` of the step's. Frames from ``caller`` on are not its."""
    for frame in itertools.takewhile(lambda x: x.f_code is not caller, outward(sys._getframe(1))):
        if origin_of(frame.f_globals) == "user" and is_in_try(frame):
            raise refusals.run_eagerly("may catch an error that only some values raise")
