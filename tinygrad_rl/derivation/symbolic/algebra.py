"""Sums and elementwise products of terms, kept tidy: no factor of 1, and like terms gathered."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from tinygrad_rl.derivation.symbolic.terms import Term, is_number, operation
from tinygrad_rl.operation import PRIMITIVES, Value
from tinygrad_rl.ops.elementwise import cast
from tinygrad_rl.ops.shapes import Shape

#: Factors and their exponents.
Factors: TypeAlias = dict[Term, float]

#: A longer sum or product stays whole inside another, or a loop of them would take quadratic time.
_LONGEST = 8


def _multiplied(*factors: Value, coefficient: float, powers: Sequence[float]) -> Value:
    result: Value = None
    for x, n in zip(factors, powers, strict=True):
        x = x if abs(n) == 1 else np.power(x, abs(n))
        result = np.divide(1 if result is None else result, x) if n < 0 else _times(result, x)
    return result if coefficient == 1 else result * coefficient


def _times(a: Value, b: Value) -> Value:
    return b if a is None else a * b


PRODUCT = operation("product", _multiplied)
ADDITION = operation("addition", lambda first, *others: sum(others, first))
OUTER = operation("outer", np.outer)


def compact(x: Term) -> Term:
    """Return a term as it was before it was broadcast."""
    return x.args[0] if x.form == "broadcast_to" else x


def spread(x: Term, shape: Shape) -> Term:
    """Return a term broadcast to a shape."""
    x = compact(x)
    return x if x.shape == shape else x.table.make(PRIMITIVES["broadcast_to"], x, shape=shape)


def factored(x: Term) -> tuple[float, Factors]:
    """Return a term as a coefficient and factors, which may need broadcasting to its shape."""
    x = compact(x)
    if is_number(x) and math.isfinite(x.value):
        return float(x.value), {}
    if x.form == "product":
        return x.params["coefficient"], dict(zip(x.args, x.params["powers"], strict=True))
    return 1.0, {x if x.dtype.kind == "f" else x.table.make(cast, x, dtype=np.dtype(float)): 1}


def assembled(like: Term, coefficient: float, factors: Factors, shape: Any = None) -> Term:
    """Return the product of a coefficient and factors, in the table of another term."""
    table, factors = like.table, dict(factors)
    for root, n in list(factors.items()):
        if (
            root.form == "sqrt"
            and abs(n) >= 2
            and table.rearranges
            and root.args[0].form != "product"
        ):
            factors[root.args[0]] = factors.get(root.args[0], 0) + factors.pop(root) / 2
    factors = {x: n for x, n in factors.items() if n}
    if len(factors) == 2 and set(factors.values()) == {1}:
        a, b = factors
        if a.form == "reshape" and a.shape[1:] == (1,) and a.args[0].ndim == b.ndim == 1:
            factors = {table.make(OUTER, a.args[0], b): 1}
    if not factors or coefficient == 0:
        result = table.lift(coefficient + 0.0)
    elif coefficient == 1 and list(factors.values()) == [1]:
        (result,) = factors
    else:
        powers = tuple(factors.values())
        result = table.make(PRODUCT, *factors, coefficient=coefficient, powers=powers)
        result = table.known_as(result)
    return result if shape is None else spread(result, shape)


def product(*pairs: tuple[Term, float]) -> Term:
    """Multiply terms, each raised to a power."""
    coefficient, factors = 1.0, Factors()
    for x, n in pairs:
        number, own = factored(x)
        scaled = float(np.float64(number) ** n * coefficient)
        whole = abs(n) != 1 and own and (number != 1 or list(own.values()) != [1])
        in_range = 1e-200 < abs(scaled) < 1e200 or (number * coefficient == 0 and n > 0)
        if whole or len(own) > _LONGEST or not in_range:
            scaled, own = coefficient, {compact(x): 1}
        coefficient = scaled
        for factor, power in own.items():
            factors[factor] = factors.get(factor, 0) + power * n
    return assembled(pairs[0][0], coefficient, factors, _common_shape(x for x, _ in pairs))


def scale(number: float, x: Term) -> Term:
    """Return number · x."""
    return x if number == 1 else product((x.table.lift(number), 1), (x, 1))


def without_coefficient(x: Term) -> tuple[float, Term]:
    """Return the number in front of a term, and the rest."""
    if x.dtype.kind != "f":
        return 1.0, x
    coefficient, factors = factored(x)
    return (1.0, x) if coefficient == 1 else (coefficient, assembled(x, 1.0, factors, x.shape))


def addition(*terms: Term) -> Term:
    """Add terms. In a backward pass, what all of them share is factored out."""
    like, shape = terms[0], _common_shape(terms)
    gathered: dict[Any, tuple[float, Factors]] = {}
    for term in map(compact, terms):
        opens = term.form == "addition" and len(term.args) < _LONGEST
        for x in term.args if opens and term not in like.table.centered else [term]:
            coefficient, factors = factored(x)
            key = frozenset((id(factor), n) for factor, n in factors.items())
            gathered[key] = (coefficient + gathered.get(key, (0.0,))[0], factors)
    addends = [pair for pair in gathered.values() if pair[0]]
    if len(addends) < 2:
        return assembled(like, *(addends[0] if addends else (0.0, {})), shape)
    size, shared = _shared(addends) if like.table.rearranges else (1.0, {})
    if len(addends) == 2 and addends[0][0] / size < 0 < addends[1][0] / size:
        addends.reverse()
    rest = [
        assembled(like, number / size, {x: n for x, n in factors.items() if x not in shared})
        for number, factors in addends
    ]
    total = like.table.make(ADDITION, *rest)
    leads = any(x.size >= total.size and n > 0 for x, n in shared.items())
    return assembled(like, size, shared | {total: 1} if leads else {total: 1} | shared, shape)


def _shared(addends: Sequence[tuple[float, Factors]]) -> tuple[float, Factors]:
    """Return the number and the factors that all addends have."""
    (number, first), *others = addends
    shared = {x: n for x, n in first.items() if all(own.get(x) == n for _, own in others)}
    alike = all(math.isclose(abs(other), abs(number), rel_tol=1e-15) for other, _ in others)
    sign = -1.0 if all(other < 0 for other, _ in addends) else 1.0
    return sign * (abs(number) if alike else 1.0), shared


def as_ratio(number: float) -> tuple[float, float, bool]:
    """Return a positive number as it is best written: a/b, or if the flag is set a/√b."""
    ratio = Fraction(number).limit_denominator(10**7)
    if 0 < ratio.numerator < 100 and math.isclose(ratio, number, rel_tol=1e-14):
        if ratio.numerator == 1 or round(number, 4) != number:
            return float(ratio.numerator), float(ratio.denominator), False
    elif 1e-3 < number < 1 and math.isclose(round(number**-2), number**-2, rel_tol=1e-14):
        return 1.0, float(round(number**-2)), True
    return number, 1.0, False


def _common_shape(terms: Iterable[Term]) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in terms))
