"""Running a recorded call on samples, which gives its result NumPy's shape, dtype and errors."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing.program import NUMBERS, replaced
from tinygrad_rl.compiler.tracing.tape import TAPE, Tape
from tinygrad_rl.operation import Value


def run_on_samples(tape: Tape, function: Callable[..., Any], call: Any, tracer: type) -> Any:
    """Return a call's result, with samples in the place of tracers.

    After a scan the samples are not the true values, and may be a singular matrix or an index out
    of range. Others are tried then. What the true values would raise, the program raises.
    """

    def attempt(value_of: Callable[[Any], Value]) -> Any:
        args, kwargs = replaced(call, tracer, value_of)
        return function(*replaced(args, np.random.Generator, copy.deepcopy), **kwargs)

    token = TAPE.set(None)  # what a function does to its samples is no part of the program
    try:
        return attempt(lambda x: x.sample)
    except Exception:
        for integer in () if tape.has_true_samples else (0, 1):
            try:
                return attempt(lambda x, integer=integer: _harmless(x.sample, integer))  # type: ignore[misc]
            except Exception:
                continue
        raise
    finally:
        TAPE.reset(token)


def _harmless(like: Value, integer: int) -> Value:
    """Return true flags, one integer, identity matrices or equal probabilities."""
    shape, dtype = np.shape(like), np.result_type(like)
    value: Any = integer if dtype.kind in "iu" else 1 / max((*shape[-1:], 1))
    if dtype.kind == "f" and len(shape) > 1 and shape[-1] == shape[-2]:
        value = np.eye(shape[-1])
    array = np.full(shape, value, dtype)
    return array.item() if type(like) in NUMBERS else array[()]
