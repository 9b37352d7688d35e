"""NumPy's handling of floating-point errors. Compiled code can only ignore them."""

import contextvars
import functools
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import refusals


def _find_state() -> contextvars.ContextVar[Any]:
    with np.errstate():
        return next(iter(contextvars.copy_context()))


#: The variable in which NumPy keeps ``errstate``. Reading it is far quicker than ``np.geterr()``.
ERROR_STATE = contextvars.Context().run(_find_state)


@functools.lru_cache(maxsize=16)
def are_ignored(state: Any) -> bool:
    """Tell whether a NaN or an overflow at most warns, given ``ERROR_STATE.get()``."""
    return set(np.geterr().values()) <= {"ignore", "warn"}


def require_ignored() -> None:
    """Refuse to compile where a floating-point error has to be raised or reported."""
    if not are_ignored(ERROR_STATE.get()):
        raise refusals.run_eagerly("runs where NumPy is to raise or report floating-point errors")
