"""Leaving a rare branch out of a program, such as the backward pass that masks a NaN.

The program checks that the branch was not needed. If it was, the call stops before any weight has
changed, and is made again by a program that was traced with the branch.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from tinygrad_rl.core.threads import mode_variable

#: Whether the running trace takes every rare branch.
CAREFUL: ContextVar[bool] = mode_variable("careful", False)


class MispredictionError(Exception):
    """A call needs a branch that its program leaves out. The user never sees this error."""


@contextlib.contextmanager
def careful() -> Iterator[None]:
    """Make the traces in this context take every rare branch."""
    token = CAREFUL.set(True)
    try:
        yield
    finally:
        CAREFUL.reset(token)
