"""Primitives that users define, with the guards that built-in rules do not need."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.errors import ArgumentError, ShapeError, UnsupportedError
from tinygrad_rl.operation import Operand, Primitive, Rule, Value, handler_of
from tinygrad_rl.ops.operands import as_operand, as_weak_operand, is_tensor, real_array
from tinygrad_rl.ops.shapes import broadcast_to


class CustomPrimitive(Primitive):
    """A user's primitive. It takes lists and numbers as NumPy's functions do."""

    __slots__ = ()

    def __call__(self, *operands: Any, **params: Any) -> Value:
        if isinstance(self.vjp, tuple) and len(operands) != len(self.vjp):
            raise ArgumentError(
                f"{self.name} has {len(self.vjp)} VJP rule(s) and got {len(operands)} input(s). "
                "Give one rule for each input, and pass settings by keyword."
            )
        if any(isinstance(value, Operand) and value._rank for value in params.values()):
            raise ArgumentError(
                f"{self.name} got a Tensor by keyword, where no gradient can reach it. "
                "Pass it by position, or pass its .data."
            )
        settings = trees.map_leaves(_snapshot, params) if params else params
        return Primitive.__call__(self, *map(as_weak_operand, operands), **settings)


def _snapshot(setting: Any) -> Any:
    return setting.copy() if isinstance(setting, np.ndarray) else setting


def _call(function: Callable[..., Any], args: Sequence[Value], params: Any) -> Any:
    handler, args = handler_of(args), tuple(map(_read_only, args))
    return (
        function(*args, **params)
        if handler is None
        else handler._call_users(function, args, params)
    )


def _read_only(value: Value) -> Value:
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def _own(name: str, result: Any, given: Sequence[Value]) -> Value:
    """Copy what a user's function returned: it may be a buffer that the function reuses."""
    result = as_operand(result)
    if not isinstance(result, Operand):
        return real_array(result)
    if not is_tensor(result) or any(map(is_tensor, given)):
        return result
    if getattr(result, "requires_grad", False):
        raise ArgumentError(
            f"{name} uses a tracked Tensor that is not one of its inputs, so that no gradient "
            "could reach it. Pass it as an input, or use its .data."
        )
    return result._plain()


def _checked(name: str, position: int, gradient: Any, out: Value, x: Value) -> Value:
    """Return a rule's result, if the backward walk can bring it to the shape of its input."""
    if gradient is None or isinstance(gradient, tuple):
        raise ArgumentError(
            f"The VJP of {name} returned {'None' if gradient is None else 'a tuple'} for input "
            f"{position}. Return that input's gradient, or 0 if it has none."
        )
    gradient, shape = _own(name, gradient, [out]), np.shape(x)
    if gradient.ndim == 0:
        return broadcast_to(gradient, shape)
    spread = len(shape) <= out.ndim and all(
        n in (1, m) for n, m in zip(shape[::-1], out.shape[::-1], strict=False)
    )
    if gradient.shape == shape or (spread and gradient.shape == out.shape):
        return gradient
    raise ShapeError(
        f"The VJP of {name} returned shape {gradient.shape} for input {position}, which has "
        f"shape {shape}. Return the input's shape."
    )


def _run(name: str, rule: Rule, args: Sequence[Value], params: Any) -> Any:
    try:
        return _call(rule, args, params)
    except UnsupportedError as error:
        if not any(map(is_tensor, args)):
            raise
        raise UnsupportedError(
            f"The VJP of {name} cannot be differentiated again, which a gradient needs when it "
            "depends on a Parameter or an outer variable. For its value alone, call tg.grad under "
            f"tg.no_grad(). In the rule: {error}"
        ) from error


def _guard_one(name: str, position: int, rule: Rule) -> Rule:
    def guarded(g: Value, out: Value, *inputs: Value, **params: Any) -> Value:
        gradient = _run(name, rule, (g, out, *inputs), params)
        return _checked(name, position, gradient, out, inputs[position])

    return guarded


def _guard_joint(name: str, rule: Rule) -> Rule:
    def guarded(g: Value, out: Value, *inputs: Value, **params: Any) -> list[Value]:
        result = _run(name, rule, (g, out, *inputs), params)
        several = isinstance(result, tuple) or (isinstance(result, list) and len(inputs) > 1)
        gradients = result if several else (result,)
        if len(gradients) != len(inputs):
            raise ArgumentError(
                f"The VJP of {name} returned {len(gradients)} gradient(s) for {len(inputs)} "
                "input(s). Return a tuple with one for each, or give a tuple of rules."
            )
        return [
            _checked(name, position, 0.0 if gradient is None and several else gradient, out, x)
            for position, (gradient, x) in enumerate(zip(gradients, inputs, strict=True))
        ]

    return guarded


def primitive(
    name: str,
    forward: Callable[..., Any],
    vjp: Rule | Sequence[Rule | None],
    *,
    symbol: str | None = None,
    elementwise: bool = False,
) -> Primitive:
    """Define an operation by its value, ``forward(*inputs)``, and its ``vjp(g, out, *inputs)``.

    For several inputs, give a tuple of rules (None where no gradient flows), or one rule that
    returns a tuple. Keyword arguments of a call go to both functions as settings. Say
    ``elementwise=True`` if it is so: an element that does not reach the result then gets 0, even
    where its slope is inf.

    >>> softsign = primitive(
    ...     "softsign", lambda x: x / (1 + abs(x)), lambda g, out, x: g / (1 + abs(x)) ** 2
    ... )
    >>> softsign([1.0, 3.0])
    array([0.5 , 0.75])
    """
    rules = vjp if isinstance(vjp, Sequence) else [vjp]
    if not (callable(forward) and any(rules) and all(r is None or callable(r) for r in rules)):
        raise ArgumentError(
            f"The primitive {name!r} needs functions: forward(*inputs) and vjp(g, out, *inputs)."
        )

    def guarded_forward(*inputs: Value, **params: Any) -> Value:
        return _own(name, _call(forward, inputs, params), inputs)

    guarded = (
        tuple(rule and _guard_one(name, position, rule) for position, rule in enumerate(vjp))
        if isinstance(vjp, Sequence)
        else _guard_joint(name, vjp)
    )
    kind = "elementwise" if elementwise else "custom"
    return CustomPrimitive(name, guarded_forward, guarded, kind, symbol or name)  # type: ignore[arg-type]
