"""NumPy's elementwise functions, in the language of generated code.

The translator reads this file and inlines each function where it is used. None of them branches,
so all run on whole vectors, and NaN and inf come out as they do in NumPy.
"""

import math

from tinygrad_rl.compiler.loops.language import (
    Number,
    bits_of,
    copysign,
    floor,
    from_bits,
    inf,
    is_single,
    library,
    like,
    multiply_add,
    nan,
    quotient,
    rint,
    where,
)

#: The functions that are long chains of steps, each of which waits for the last.
LONG = ("exp", "expm1", "log", "log1p", "logaddexp", "tanh")

# ln 2 in two parts. The first is so short that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058e-4
LN2, ROOT2 = math.log(2), math.sqrt(2)
# Taylor series, highest power first: (exp(r) − 1 − r) / r², and (atanh(s) − s) / s³ in s².
EXP_DOUBLE = tuple(1 / math.factorial(k) for k in range(13, 1, -1))
ATANH_DOUBLE = tuple(1 / k for k in range(21, 1, -2))
EXP_SINGLE, ATANH_SINGLE = EXP_DOUBLE[-6:], ATANH_DOUBLE[-4:]
TINY_SINGLE, TINY_DOUBLE = 2.0**-126, 2.0**-1022


def add(a: Number, b: Number) -> Number:
    return a + b


def multiply(a: Number, b: Number) -> Number:
    return a * b


def maximum(a: Number, b: Number) -> Number:
    return where((a > b) | (a != a), a, b)


def minimum(a: Number, b: Number) -> Number:
    return where((a < b) | (a != a), a, b)


def sign(x: Number) -> Number:
    return where(x > 0, like(x, 1), where(x < 0, like(x, 0) - 1, abs(x)))


def isnan(x: Number) -> Number:
    return x != x


def isinf(x: Number) -> Number:
    return abs(x) == inf


def isfinite(x: Number) -> Number:
    return abs(x) < inf


def signbit(x: Number) -> Number:
    return bits_of(x) < 0


def _polynomial(x: Number, coefficients: tuple[float, ...]) -> Number:
    total = like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


def _limited(x: Number, low: float, high: float) -> Number:
    return where(x > high, high, where(x < low, low, x))


def _two_to(n: Number) -> Number:
    """Return 2^n for a whole n. The sum has the biased n in its lowest bits."""
    biased = bits_of(n + (2.0**23 + 127 if is_single(n) else 2.0**52 + 1023))
    return from_bits(biased << (23 if is_single(n) else 52))


def _expm1_of_rest(x: Number, n: Number) -> Number:
    """Return exp(x − n ln 2) − 1."""
    r = multiply_add(n, -LN2_LOW, multiply_add(n, -LN2_HIGH, x))
    return multiply_add(_polynomial(r, EXP_SINGLE if is_single(x) else EXP_DOUBLE), r * r, r)


def exp(x: Number) -> Number:
    is_zero = x < (-105 if is_single(x) else -750)  # as a masked score is. Underflow is slow.
    most = 89 if is_single(x) else 710
    x = where(is_zero, 0, where(x > most, most, x))
    n = rint(x * (1 / LN2))
    half = floor(n * 0.5)  # 2^n itself may be out of range where the result is not
    return where(is_zero, 0, (1 + _expm1_of_rest(x, n)) * _two_to(half) * _two_to(n - half))


def _expm1_of_moderate(x: Number) -> Number:
    n = rint(x * (1 / LN2))
    scale = _two_to(n)
    return multiply_add(scale, _expm1_of_rest(x, n), scale - 1)


def expm1(x: Number) -> Number:
    return where(x > 40, exp(x), _expm1_of_moderate(_limited(x, -40, 40)))


def tanh(x: Number) -> Number:
    e = _expm1_of_moderate(where(abs(x) > 20, 40, 2 * abs(x)))
    return copysign(e / (e + 2), x)


def log(x: Number) -> Number:
    digits = 23 if is_single(x) else 52
    small = x < (TINY_SINGLE if is_single(x) else TINY_DOUBLE)
    bits = bits_of(where(small, x * 2.0**digits, x))
    n = (bits - bits_of(like(x, 1 / ROOT2))) >> digits
    f = from_bits(bits - (n << digits)) - 1  # x = (1 + f)·2^n, where 1 + f is within √2 of 1
    s = f / (f + 2)
    series = s * s * _polynomial(s * s, ATANH_SINGLE if is_single(x) else ATANH_DOUBLE)
    rest = multiply_add(-s, multiply_add(series, -2, f), f)  # 2 atanh(s), as 2s = f − s·f
    k = like(x, n) - where(small, like(x, digits), 0)
    result = multiply_add(k, LN2_HIGH, multiply_add(k, LN2_LOW, rest))
    return where((x > 0) & (x < inf), result, where(x == 0, -inf, where(x < 0, nan, x)))


def log1p(x: Number) -> Number:
    u = 1 + x
    return where((u == 1) | (u == inf), x, log(u) * (x / (u - 1)))  # undoes the rounding of u


def logaddexp(a: Number, b: Number) -> Number:
    return where(a == b, a + LN2, maximum(a, b) + log1p(exp(-abs(a - b))))


def _overshoots(rest: Number, b: Number) -> Number:
    """Tell whether a division that rounded towards 0 has rounded up."""
    return (rest != 0) & ((rest < 0) != (b < 0))


def remainder(a: Number, b: Number) -> Number:
    rest = library("fmod", a, b)
    return where(_overshoots(rest, b), rest + b, where(rest == 0, copysign(rest, b), rest))


def floor_divide(a: Number, b: Number) -> Number:
    rest = library("fmod", a, b)
    return where(b == 0, a / b, rint((a - rest) / b - like(a, _overshoots(rest, b))))


def integer_floor_divide(a: Number, b: Number) -> Number:
    # The processor traps on a divisor of 0, and on the lowest integer over −1.
    minus_one = (b < 0) & (b + 1 == 0)
    whole = where(minus_one, -a, quotient(a, where((b == 0) | minus_one, 1, b)))
    return where(b == 0, 0, whole - like(a, _overshoots(a - whole * b, b)))


def integer_remainder(a: Number, b: Number) -> Number:
    return where(b == 0, 0, a - integer_floor_divide(a, b) * b)
