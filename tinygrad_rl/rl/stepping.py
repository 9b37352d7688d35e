"""Running a learner's step through ``jit`` where that is possible, and as it is elsewhere."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.errors import ArgumentError, TraceError

#: Compiling takes about as long as some thousands of eager calls, so a few calls are not worth it.
EAGER_CALLS = 2000


class Step:
    """A function that becomes compiled. Either way it gives the same results, to rounding.

    With ``jit=None`` it is compiled once it has been called often, if it can be traced.
    ``True`` compiles at once or raises, and ``False`` never compiles.
    """

    def __init__(self, function: Callable[..., Any], jit: bool | None) -> None:
        if jit not in (None, True, False):
            raise ArgumentError(f"jit must be True, False or None, and got {jit!r}.")
        self.function, self.jit = function, jit
        self._eager_calls_left = 0 if jit else EAGER_CALLS
        self._compiled: Any = None

    def compile_now(self) -> None:
        """Do not wait for many calls, since they are sure to come."""
        self._eager_calls_left = 0

    def __call__(self, *args: Any) -> Any:
        if self._compiled is not None or self._compile():
            try:
                return self._compiled(*args)
            except TraceError as error:
                self._give_up(error)
        with np.errstate(all="ignore"):  # the learner reports divergence, with its cause
            return self.function(*args)

    def scan(self, *columns: Any) -> Any:
        """Call the function on each row of the columns, and return its results."""
        if self._compiled is not None or self._compile():
            try:
                with np.errstate(all="ignore"):
                    return self._compiled.scan(*columns)
            except TraceError as error:
                self._give_up(error)
        return np.array([self(*row) for row in zip(*columns, strict=True)])

    def _compile(self) -> bool:
        self._eager_calls_left -= 1
        if self.jit is not False and self._eager_calls_left < 0:
            from tinygrad_rl.compiler import jit

            self._compiled = jit(self.function)
        return self._compiled is not None

    def _give_up(self, error: TraceError) -> None:
        if self.jit:
            raise error
        self.jit, self._compiled = False, None
        warnings.warn(f"Learning goes on without jit, more slowly. {error}", stacklevel=4)
