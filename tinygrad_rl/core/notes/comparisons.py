"""Notes on the comparisons that are made of Tensors: see ``ops/provenance.py``."""

import dis
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.core.node import next_order
from tinygrad_rl.core.notes.unrecorded import NotedNode
from tinygrad_rl.core.threads import mode_variable
from tinygrad_rl.operation import NO_PARAMS, Operand, Params, Primitive, Value
from tinygrad_rl.ops.compound import Compound
from tinygrad_rl.ops.provenance import ORIGINS, Origin, as_noted, followed, with_origin

#: The shapes of their results do not depend on the numbers.
COMPARISONS = frozenset(
    getattr(np, name)
    for names in (
        "greater greater_equal less less_equal equal not_equal isclose isnan isinf isfinite",
        "signbit argmax argmin argsort any all logical_and logical_or logical_xor logical_not",
        "bitwise_and bitwise_or bitwise_xor invert",
    )
    for name in names.split()
)
#: True while a function is recorded for a derivation.
FOLLOWING: ContextVar[bool] = mode_variable("following", False)
#: How many steps of a compared value are described.
_DEPTH = 3
_DISPATCH = ("tinygrad_rl.ops.interface", "tinygrad_rl.core.conversions")


class Compared(NamedTuple):
    """A compared tensor, with its last steps: no graph holds the abs(x) of abs(x) < 1."""

    node: Callable[[], Any]
    #: For a leaf, what it was then.
    value: Value = None
    op: Primitive | None = None
    inputs: Sequence[Any] = ()
    params: Params = NO_PARAMS


def note_comparison(
    result: Value, function: Callable[..., Any], operands: Sequence[Any], settings: Params
) -> Value:
    """Return the result of a comparison, with a note of its origin."""
    following = FOLLOWING.get()
    for x in operands:
        if isinstance(x, NotedNode) and (following or x.requires_grad or getattr(x, "name", None)):
            break
    else:
        return result
    if isinstance(result, Operand):
        return result
    order = next_order()
    parts = [_described(x, _DEPTH, order, following) for x in operands]
    if following:
        return followed(result, Origin(function, parts, settings, result.dtype))
    caller = sys._getframe(2)
    while caller.f_back and caller.f_globals.get("__name__") in _DISPATCH:
        caller = caller.f_back
    site = caller.f_code, caller.f_lasti
    return with_origin(result, Origin(function, parts, settings, result.dtype, site))


def note_reading(x: NotedNode, order: int, is_followed: bool = False) -> None:
    """Note that something left the graph here, so that later constants may depend on it."""
    if not hasattr(x, "_read") or x._read[1] != id(x._array):
        x._read = order, id(x._array), is_followed


def note_exit(x: Any, depth: int = _DEPTH) -> None:
    """Note a Python number that is taken of a result. The h of h.sum().item() may be in a graph."""
    if depth and isinstance(x, NotedNode) and x.op:
        note_reading(x, next_order())
        for source in x.inputs:
            note_exit(source, depth - 1)


def _described(x: Any, depth: int, order: int, keep: bool) -> Any:
    """Describe an operand. Unless it is to ``keep`` them, a note holds no graph or older note."""
    if not isinstance(x, NotedNode):
        return x if type(x) in (int, float) else as_noted(x)
    note_reading(x, order, keep)
    node = (lambda: x) if keep else weakref.ref(x)
    if x.op is None:
        return Compared(node, x._array.copy() if id(x._array) in ORIGINS else x._array)
    if not depth or len(x.inputs) > 2 or type(x.op) is Compound:
        return Compared(node)
    inputs = [_described(y, depth - 1, order, keep) for y in x.inputs]
    if any(isinstance(part, np.ndarray) for part in x.params.get("index", ())):
        return Compared(node)
    return Compared(node, None, x.op, inputs, x.params)


@functools.lru_cache(maxsize=64)
def may_be_edited(code: CodeType, offset: int) -> bool:
    """Tell whether code hands a result out, or edits it by name, as in ``m &= n`` or ``m[i] = v``.

    A plain array does not show an edit that happened to change nothing.
    """
    steps = [x for x in dis.get_instructions(code) if x.offset > offset]

    def names(step: dis.Instruction) -> set[str]:
        given = step.argval if type(step.argval) is tuple else (step.argval,)
        return {x for x in given if type(x) is str}

    def line(step: dis.Instruction) -> int | None:
        return step.positions and step.positions.lineno

    if not steps[0].opname.startswith("STORE_"):
        return steps[0].opname == "RETURN_VALUE" or steps[1].opname == "STORE_ATTR"
    name = names(steps[0])
    lines = {line(x) for x in steps if names(x) & name}
    return any(
        (a.opname == "BINARY_OP" and a.argrepr.endswith("=") and names(b) & name)
        or (b.opname == "RETURN_VALUE" and names(a) & name)
        or (b.opname in ("STORE_SUBSCR", "STORE_SLICE") and line(b) in lines)
        for a, b in itertools.pairwise(steps)
    )
