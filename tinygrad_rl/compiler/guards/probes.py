"""The few questions that a tracer cannot answer as its value would: ``type``, ``id`` and ``is``.

MISSING stands for an operand that is computed on the line, and so may be a tracer.
"""

from typing import Any

import numpy as np

from tinygrad_rl.compiler.guards.links import MISSING
from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.leaves import is_input
from tinygrad_rl.compiler.tracing.tape import TAPE
from tinygrad_rl.compiler.tracing.traced import Traced
from tinygrad_rl.core import Tensor


def check_probe(function: Any, given: list[Any] | None) -> None:
    """Refuse to compile a call that would tell a tracer from its value."""
    if TAPE.get() is None:
        return  # a primitive is running on real arrays
    value = given[0] if given else MISSING
    if function is type or function is id:
        differs = value is MISSING or type(value) is Traced or (function is id and _varies(value))
    elif function is hasattr or function is getattr:
        # A tracer has the attributes of an array, also where it stands for a number.
        name = given[1] if given and len(given) > 1 else MISSING
        has_default = function is hasattr or len(given or "abc") == 3
        has_it = not isinstance(name, str) or hasattr(Traced, name)
        if type(value) is Traced:
            differs = has_default and has_it and not hasattr(value.sample, str(name))
        else:
            may_lack = str(name) in ("__len__", "__iter__") or _has_python_number(None)
            differs = value is MISSING and has_default and has_it and may_lack
    else:
        return
    if differs:
        what = f"calls {function.__name__}() on what may be a tracer, and not the value itself"
        raise refusals.run_eagerly(what, "isinstance answers as it does eagerly.")


def check_identity_test(left: Any, right: Any) -> None:
    """Refuse to compile ``left is right`` if the answer may be another on real values."""
    for a, b in ((left, right), (right, left)):
        if TAPE.get() is None or not (a is MISSING or _varies(a)):
            continue
        if type(b) is bool:
            differs = _has_python_number(bool) if a is MISSING else type(a) is Traced
        else:
            differs = a is not b and (b is MISSING or _varies(b) or is_input(b))
            differs = differs or a is b is MISSING
        if differs:
            raise refusals.run_eagerly("uses `is` on what may be a tracer", "Compare with ==.")


def _varies(value: Any) -> bool:
    """Tell a tracer, or a Tensor that holds one and is not a Parameter."""
    is_tensor = type(value) is Tensor and type(value.data) is Traced
    return is_tensor or type(value) is Traced


def _has_python_number(kind: type | None) -> bool:
    tape = TAPE.get()
    types = [node.type for node in tape.nodes if node.type.weak] if tape else []
    return any(kind is None or x.dtype == np.dtype(kind) for x in types)
