"""Reading a formula back as a number, so that one which is not true is never printed."""

import math
from typing import Any

import numpy as np

from tinygrad_rl.operation import PRIMITIVES
from tinygrad_rl.typesetting.formula import Call, Formula, Number, Power, Product, Sum, Symbol

#: Of the size of a formula's terms. Half precision rounds by less, and a wrong formula by more.
_TOLERANCE = 1e-2


class _UnreadableError(Exception):
    """A formula has a letter for many numbers, or a function that is not built in."""


@np.errstate(all="ignore")
def holds(formula: Formula, number: float) -> bool:
    """Tell whether a formula, as written, may give a number. One that cannot be read may."""
    try:
        value, size = _read(formula)
    except _UnreadableError:
        return True
    if math.isnan(value) or not math.isfinite(number):
        return not math.isfinite(number)
    return bool(abs(value - number) <= _TOLERANCE * (min(size, 1e300) + abs(number)) + 1e-6)


def _read(formula: Formula) -> tuple[Any, Any]:
    """Return the value, and what it would be if no terms cancelled."""
    match formula:
        case Number(value) | Symbol(value=value) if value is not None:
            return np.float64(value), abs(np.float64(value))
        case Sum(terms):
            values, sizes = zip(*map(_read, terms), strict=True)
            return sum(values), sum(sizes)
        case Product(coefficient, factors):
            values, sizes = zip(*map(_read, factors), strict=True)
            return coefficient * math.prod(values), abs(coefficient) * math.prod(sizes)
        case Power(base, exponent):
            (x, size), n = _read(base), _read(exponent)[0]
            return x**n, max(abs(x**n), size**n)
        case Call(name, arguments, primed):
            for op in PRIMITIVES.values():
                if op.symbol != name or op.kind != "elementwise" or type(op.vjp) is not tuple:
                    continue
                if len(arguments) == len(op.vjp):  # or else it is the reduction of the same name
                    inputs = [_read(argument)[0] for argument in arguments]
                    try:
                        y = op.forward(*inputs)
                        y = op.vjp[0](np.float64(1), y, *inputs) if primed and op.vjp[0] else y
                    except TypeError:  # it has settings
                        continue
                    return y, max(abs(y), 1e-2)
    raise _UnreadableError
