"""Elementwise maths. In a rule, g is the gradient that has reached the output y."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.operation import Primitive, Rule, Value, builtin
from tinygrad_rl.ops.operands import as_floats, as_operand, real_dtype
from tinygrad_rl.ops.registry import implements

LN2, LN10 = math.log(2), math.log(10)


def ufunc(function: np.ufunc, *rules: Rule, forward: Any = None, **notation: Any) -> Primitive:
    """Declare the primitive behind one of NumPy's ufuncs."""
    op = builtin(function.__name__, forward or function, *rules, **notation)
    return implements(function)(op)


def flat(g: Value, y: Value, *inputs: Value, **params: Any) -> Value:
    """The rule of a step function: its slope is 0 wherever it has one."""
    return np.zeros(g.shape, g.dtype)


def _power_by_base(g: Value, y: Value, x: Value, n: Value) -> Value:
    if isinstance(n, (int, float)):
        return flat(g, y) if n == 0 else g * n * (x if n == 2 else x ** (n - 1))
    # At 0**0, lift the exponent so that the slope is 0 * 1 and not 0 * inf.
    return g * n * x ** (n - 1.0 + ((n == 0) & (x == 0)))


def _power_by_exponent(g: Value, y: Value, x: Value, n: Value) -> Value:
    return g * y * np.log(x * 1.0 + (x == 0))  # 0**n is flat in n


def _over_length_squared(side: Value, a: Value, b: Value) -> Value:
    length = np.hypot(a, b * 1.0)  # a² + b² itself can overflow, or round to 0
    return side / length / length


def _over_length(side: Value, length: Value) -> Value:
    return side / (length + (length == 0))  # like a norm, flat at the origin


# The operator module is several times quicker than a ufunc call on NumPy scalars.
add = ufunc(
    np.add,
    lambda g, y, a, b: g,
    lambda g, y, a, b: g,
    forward=operator.add,
    symbol="+",
    slopes=("1", "1"),
)
subtract = ufunc(
    np.subtract,
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g,
    forward=operator.sub,
    symbol="−",
    slopes=("1", "−1"),
)
multiply = ufunc(
    np.multiply,
    lambda g, y, a, b: g * b,
    lambda g, y, a, b: g * a,
    forward=operator.mul,
    symbol="×",
    slopes=("{1}", "{0}"),
)
divide = ufunc(
    np.divide,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -g * y / b,
    forward=operator.truediv,
    symbol="÷",
    slopes=("1/{1}", "−{0}/{1}^2"),
)
power = ufunc(
    np.power,
    _power_by_base,
    _power_by_exponent,
    forward=operator.pow,
    symbol="^",
    slopes=("{1}·{0}^({1}−1)", "{0}^{1}·log({0})"),
)
negative = ufunc(np.negative, lambda g, y, x: -g, forward=operator.neg, symbol="−", slopes=("−1",))
square = ufunc(np.square, lambda g, y, x: g * x * 2, forward=lambda x: x * x, slopes=("2·{0}",))
reciprocal = ufunc(np.reciprocal, lambda g, y, x: -g * y * y, slopes=("−1/{0}^2",))
# Adding 0 turns −0.0 into 0.0, so that the slope there is +inf.
sqrt = ufunc(np.sqrt, lambda g, y, x: g / (2 * y + 0.0), slopes=("1/(2·sqrt({0}))",))
cbrt = ufunc(np.cbrt, lambda g, y, x: g / (3 * y * y))
absolute = ufunc(np.absolute, lambda g, y, x: g * np.sign(x), symbol="abs", slopes=("sign({0})",))

exp = ufunc(np.exp, lambda g, y, x: g * y, slopes=("exp({0})",))
exp2 = ufunc(np.exp2, lambda g, y, x: g * y * LN2)
expm1 = ufunc(np.expm1, lambda g, y, x: g * np.exp(x), slopes=("exp({0})",))
log = ufunc(np.log, lambda g, y, x: g / x, slopes=("1/{0}",))
log2 = ufunc(np.log2, lambda g, y, x: g / (x * LN2))
log10 = ufunc(np.log10, lambda g, y, x: g / (x * LN10))
log1p = ufunc(np.log1p, lambda g, y, x: g / (1 + x), slopes=("1/(1+{0})",))

sin = ufunc(np.sin, lambda g, y, x: g * np.cos(x), slopes=("cos({0})",))
cos = ufunc(np.cos, lambda g, y, x: -g * np.sin(x), slopes=("−sin({0})",))
tan = ufunc(np.tan, lambda g, y, x: g * (1 + y * y))
arcsin = ufunc(np.arcsin, lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)))
arccos = ufunc(np.arccos, lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)))
arctan = ufunc(np.arctan, lambda g, y, x: g / (1 + x * x))
sinh = ufunc(np.sinh, lambda g, y, x: g * np.cosh(x), slopes=("cosh({0})",))
cosh = ufunc(np.cosh, lambda g, y, x: g * np.sinh(x), slopes=("sinh({0})",))
tanh = ufunc(np.tanh, lambda g, y, x: g * (1 - y * y))
arcsinh = ufunc(np.arcsinh, lambda g, y, x: g / np.cosh(y))
arccosh = ufunc(np.arccosh, lambda g, y, x: g / np.sinh(y))
arctanh = ufunc(np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)))
arctan2 = ufunc(
    np.arctan2,
    lambda g, y, a, b: g * _over_length_squared(b, a, b),
    lambda g, y, a, b: -g * _over_length_squared(a, a, b),
)
hypot = ufunc(
    np.hypot,
    lambda g, y, a, b: g * _over_length(a, y),
    lambda g, y, a, b: g * _over_length(b, y),
)

sign = ufunc(np.sign, flat)
floor = ufunc(np.floor, flat)
ceil = ufunc(np.ceil, flat)
trunc = ufunc(np.trunc, flat)
rint = ufunc(np.rint, flat)
floor_divide = ufunc(np.floor_divide, flat, flat, symbol="//")
remainder = ufunc(np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b), symbol="%")
fmod = ufunc(np.fmod, lambda g, y, a, b: g, lambda g, y, a, b: g * np.rint((y - a) / b))

identity = builtin("identity", lambda x: x, lambda g, y, x: g, symbol="=", slopes=("1",))
cast = builtin("cast", lambda x, dtype: x.astype(dtype), lambda g, y, x, dtype: g, slopes=("1",))
#: The value alone. ``reason`` says what stopped the gradient, for pictures and reports.
stop_gradient = builtin("stop_gradient", lambda x, reason: x, None)

implements(np.positive, np.conjugate, np.real)(identity)
implements(np.copy)(lambda a, order="K": identity(a))
implements(np.fabs)(lambda x: absolute(as_floats(x)))
implements(np.fix)(trunc)
implements(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
implements(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))
implements(np.divmod)(lambda a, b: (floor_divide(a, b), remainder(a, b)))
implements(np.modf)(lambda x: (x - trunc(x), trunc(x)))
implements(np.float_power)(lambda x, n: power(as_operand(x).astype(np.float64), n))


@implements(np.astype)
def astype(x: Value, dtype: DTypeLike, order: str = "K", *, copy: bool = True) -> Value:
    """Cast. Integers and flags are steps of their input, so they carry no gradient."""
    dtype = real_dtype(dtype)
    if dtype == x.dtype and not copy:
        return x
    return cast(
        x if dtype.kind == "f" else stop_gradient(x, reason=f"astype({dtype})"), dtype=dtype
    )


@implements(np.round, np.around)
def round_(a: Value, decimals: int = 0) -> Value:
    """Round to a number of decimals, halves to even."""
    if a.dtype.kind != "f":
        return a if decimals >= 0 else astype(round_(a * 1.0, decimals), a.dtype)
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return rint(a)
    return rint(a * scale) / scale if decimals > 0 else rint(a / scale) * scale
