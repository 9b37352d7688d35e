"""One operation as a formula: its ``slopes`` with the operands put in, and its settings."""

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.typesetting.formula import (
    Call,
    Formula,
    Joined,
    Number,
    Words,
    negated,
    plus,
    raised,
    times,
)

#: The settings that a formula does not mention: those that say where, and the usual ones.
_UNSPOKEN = ("axis", "keepdims", "reason", "dtype")
_USUAL = {"slope": 0.01, "divisor": 1}

ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "add": plus,
    "sum": plus,
    "subtract": lambda a, b: plus(a, negated(b)),
    "multiply": times,
    "prod": times,
    "divide": lambda a, b: times(a, raised(b, Number(-1))),
    "power": raised,
    "negative": negated,
    "square": lambda x: raised(x, Number(2)),
    "reciprocal": lambda x: raised(x, Number(-1)),
    "identity": lambda x: x,
    "cast": lambda x: x,
}
_IN_PYTHON = str.maketrans({"^": "**", "·": "*", "−": "-", "{": "", "}": ""})
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.USub: "negative",
}


class NoFormulaError(Exception):
    """A value or a slope has no formula that is short enough to read."""


@functools.cache
def parsed(template: str) -> ast.expr:
    source = re.sub(r"{(?=\d)", "x", template)
    return ast.parse(source.translate(_IN_PYTHON), mode="eval").body


def filled(tree: ast.expr, operand: Callable[[str], Formula]) -> Formula:
    """Return the formula for a primitive's slope template, with its operands put in."""
    match tree:
        case ast.Name(id=name):
            return operand(name)
        case ast.Constant(value=int(value) | float(value)):
            return Number(value)
        case ast.BinOp(left, op, right):
            return ARITHMETIC[_OPERATORS[type(op)]](filled(left, operand), filled(right, operand))
        case ast.UnaryOp(op, inner):
            return ARITHMETIC[_OPERATORS[type(op)]](filled(inner, operand))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return Call(name, tuple(filled(argument, operand) for argument in arguments))
    raise NoFormulaError


def settings_of(node: Tensor) -> tuple[Formula, ...]:
    """Return the settings without which a call would not say what it computes: delta=2."""
    settings = {key: x for key, x in node.params.items() if key not in _UNSPOKEN}
    return tuple(
        Joined((Words(f"{key}="), setting_formula(x)))
        for key, x in settings.items()
        if key not in _USUAL or np.any(x != _USUAL[key])
    )


def setting_formula(value: Any) -> Formula:
    """Return a plain argument of a call, cut short if it is long."""
    value = (
        value.tolist() if isinstance(value, (np.ndarray, np.generic)) and value.size < 9 else value
    )
    if type(value) in (int, float):
        return Number(value)
    plain = value is None or isinstance(value, (bool, str, tuple, list, slice))
    return Words(repr(value) if plain and len(repr(value)) <= 30 else "…")


def elementwise_slope(node: Tensor, position: int, operand: Callable[[str], Formula]) -> Formula:
    """Return the slope by one input. ``operand`` gives the formulas of "x0", "x1" and "out"."""
    assert node.op is not None
    settings = {**_USUAL, **node.params}
    if node.op.slopes:
        template = parsed(node.op.slopes[position])
        return filled(template, lambda x: Number(settings[x]) if x in settings else operand(x))
    if len(node.inputs) == 1:
        return Call(node.op.symbol, (operand("x0"), *settings_of(node)), primed=True)
    raise NoFormulaError
