"""Formulas as small trees, and the algebra that keeps them tidy: 0.5·2·x is x."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

#: A position counted from 1, or a letter that stands for any.
Label: TypeAlias = int | str


@dataclass(frozen=True)
class Formula:
    """A piece of mathematics. ``str`` gives it as text, and ``typeset`` has the other forms."""

    def __str__(self) -> str:
        from tinygrad_rl.typesetting.style import TEXT

        return TEXT(self)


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


@dataclass(frozen=True)
class Number(Formula):
    value: float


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
class Entry(Formula):
    """One element of a function of a whole vector: softmax(z_2)_1."""

    call: Call
    #: A symbol with no name, whose subscript is the position.
    position: Symbol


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
    """A product whose factors stay apart and in order, as the chain rule gives them."""

    factors: tuple[Formula, ...]


@dataclass(frozen=True)
class Values(Formula):
    """The first numbers or rows of an array, and how many more it has."""

    numbers: tuple[Formula, ...]
    more: int = 0


ZERO, ONE = Number(0.0), Number(1.0)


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
    """Return one flat Infix. With no factors, that is 1."""
    factors = [
        factor
        for formula in formulas
        for factor in (formula.factors if isinstance(formula, Infix) else (formula,))
    ]
    return Infix(tuple(factors)) if len(factors) > 1 else factors[0] if factors else ONE


def symbols_in(formula: Any) -> Iterator[Symbol]:
    """Yield the symbols of a formula, from left to right."""
    if isinstance(formula, Symbol):
        yield formula
    elif isinstance(formula, (Formula, tuple)):
        for part in formula if isinstance(formula, tuple) else vars(formula).values():
            yield from symbols_in(part)


def replaced(formula: Any, change: Callable[[Symbol], Formula]) -> Any:
    """Return a formula with each of its symbols changed, and nothing tidied."""
    if isinstance(formula, Symbol):
        return change(formula)
    if isinstance(formula, tuple):
        return tuple(replaced(part, change) for part in formula)
    if isinstance(formula, Formula):
        parts = {name: replaced(part, change) for name, part in vars(formula).items()}
        return dataclasses.replace(formula, **parts)
    return formula


def with_numbers(formula: Formula) -> Formula:
    """Return a formula with each symbol's value in its place: w·x becomes 0.3·1."""
    if any(symbol.value is None for symbol in symbols_in(formula)):
        return formula  # a letter stands for many numbers
    result: Formula = replaced(formula, lambda symbol: Number(symbol.value or 0.0))
    return result
