"""Formulas as small trees, and the algebra that keeps them tidy: 0.5·2·x is x."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tinygrad_rl.trees import flatten, map_leaves

#: A position counted from 1, or a letter that stands for any.
Label: TypeAlias = int | str


@dataclass(frozen=True)
class Formula:
    """A piece of mathematics. A ``Style`` spells it."""


@dataclass(frozen=True)
class Symbol(Formula):
    """The name of one number, such as ``critic.z_21⁽³⁾#2``."""

    base: str
    subscript: tuple[Label, ...] = ()
    #: Positions that are written in brackets, as in w_IH(1, 2).
    arguments: tuple[Label, ...] = ()
    #: Which member of a batch.
    example: Label | None = None
    #: Which network, where several use this name.
    scope: str | None = None
    #: Which use, where one network gives this name several times.
    call: int | None = None
    value: float | None = field(default=None, compare=False)
    #: What stands above as part of the name, as it was typed: "2", "(1)" or "³".
    superscript: str = ""
    #: Whether the subscript was typed before it, as plain text then has it too.
    subscript_first: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Number(Formula):
    value: float


@dataclass(frozen=True)
class Position(Number):
    """A number in an index, counted from 0."""


@dataclass(frozen=True)
class Transposed(Formula):
    """A matrix with its rows as columns. Its base needs no brackets."""

    base: Formula


@dataclass(frozen=True)
class Words(Formula):
    """Plain words inside mathematics."""

    text: str


@dataclass(frozen=True)
class Call(Formula):
    """f(x), or f'(x) if primed."""

    name: str
    arguments: tuple[Formula, ...]
    primed: bool = False


@dataclass(frozen=True)
class Joined(Formula):
    """Parts side by side, such as a call and a subscript: softmax(z_2)_1."""

    parts: tuple[Formula, ...]


@dataclass(frozen=True)
class Sum(Formula):
    terms: tuple[Formula, ...]


@dataclass(frozen=True)
class Product(Formula):
    coefficient: float
    factors: tuple[Formula, ...]


@dataclass(frozen=True)
class Power(Formula):
    base: Formula
    exponent: Formula


@dataclass(frozen=True)
class Partial(Formula):
    """∂top/∂bottom."""

    top: Symbol
    bottom: Symbol


@dataclass(frozen=True)
class Over(Formula):
    """Σ of a body over some letters."""

    letters: tuple[str, ...]
    body: Formula


@dataclass(frozen=True)
class Infix(Formula):
    """Operands that stay apart and in order, as the factors of a chain rule do."""

    operands: tuple[Formula, ...]
    sign: str = "·"


@dataclass(frozen=True)
class Values(Formula):
    """The numbers or rows of an array."""

    numbers: tuple[Formula, ...]


@dataclass(frozen=True)
class Blank(Formula):
    """A line on which a student writes an answer."""


ZERO, ONE, BLANK = Number(0.0), Number(1.0), Blank()


def split(formula: Formula) -> tuple[float, tuple[Formula, ...]]:
    """Return a formula as a coefficient and the factors that it multiplies."""
    if isinstance(formula, Number):
        return formula.value, ()
    if isinstance(formula, Product):
        return formula.coefficient, formula.factors
    return 1.0, (formula,)


def times(*formulas: Formula) -> Formula:
    """Multiply. Numbers gather in front, and −(a − b) becomes b − a."""
    coefficient = 1.0
    exponents: dict[Formula, float] = {}
    for formula in formulas:
        number, parts = split(formula)
        coefficient *= number
        for part in parts:
            base, exponent = part, 1.0
            if isinstance(part, Power) and isinstance(part.exponent, Number):
                base, exponent = part.base, part.exponent.value
            exponents[base] = exponents.get(base, 0) + exponent
    factors = [raised(base, Number(n)) for base, n in exponents.items() if n]
    for k, factor in enumerate(factors):
        if coefficient < 0 and isinstance(factor, Sum) and split(factor.terms[-1])[0] < 0:
            factors[k] = plus(*map(negated, reversed(factor.terms)))
            coefficient = -coefficient
    if coefficient == 0 or not factors:
        return Number(coefficient)
    if coefficient == 1 and len(factors) == 1:
        return factors[0]
    return Product(coefficient, tuple(factors))


def negated(formula: Formula) -> Formula:
    """Return −formula."""
    return times(Number(-1.0), formula)


def plus(*formulas: Formula) -> Formula:
    """Add. Like terms gather, so x + x is 2·x."""
    coefficients: dict[tuple[Formula, ...], float] = {}
    for formula in formulas:
        for term in formula.terms if isinstance(formula, Sum) else (formula,):
            number, factors = split(term)
            coefficients[factors] = coefficients.get(factors, 0) + number
    terms = [times(Number(n), *factors) for factors, n in coefficients.items() if n]
    if len(terms) == 2 and split(terms[0])[0] < 0 < split(terms[1])[0]:
        terms.reverse()
    return Sum(tuple(terms)) if len(terms) > 1 else terms[0] if terms else ZERO


def raised(base: Formula, exponent: Formula) -> Formula:
    """Return base to the power of exponent."""
    if exponent == ONE:
        return base
    if exponent == ZERO:
        return ONE
    if isinstance(exponent, Number) and abs(exponent.value) == 0.5:
        return raised(Call("sqrt", (base,)), Number(2 * exponent.value))
    if isinstance(exponent, Number) and exponent.value in (-1, 2, -2):
        if isinstance(base, Number) and 1e-100 < abs(base.value) < 1e100:
            return Number(base.value**exponent.value)
        if isinstance(base, Power) and isinstance(base.exponent, Number):
            return raised(base.base, Number(base.exponent.value * exponent.value))
    return Power(base, exponent)


def chained(*formulas: Formula) -> Formula:
    """Multiply, and tidy nothing. With no factors, that is 1."""
    factors = [
        factor
        for formula in formulas
        for factor in (formula.operands if isinstance(formula, Infix) else (formula,))
    ]
    return Infix(tuple(factors)) if len(factors) > 1 else factors[0] if factors else ONE


def _is_symbol(part: Any) -> bool:
    return isinstance(part, Symbol)


def symbols_in(formulas: Any) -> list[Symbol]:
    """Return the symbols of a formula, or of several, from left to right."""
    return list(filter(_is_symbol, flatten(formulas, _is_symbol)))


def replaced(formula: Formula, change: Callable[[Symbol], Formula]) -> Any:
    """Return a formula with each of its symbols changed, and nothing tidied."""
    return map_leaves(lambda x: change(x) if _is_symbol(x) else x, formula, _is_symbol)


def with_numbers(formula: Formula) -> Any:
    """Return a formula with each symbol's value in its place: w·x becomes 0.3·1."""
    if any(symbol.value is None for symbol in symbols_in(formula)):
        return formula  # a letter stands for many numbers
    return replaced(formula, lambda symbol: Number(symbol.value or 0.0))
