"""The chain rule: ∂L/∂x is the sum, over the uses u of x, of ∂L/∂u · ∂u/∂x.

Every derivation, sheet, picture and page multiplies and adds its steps here.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import slope_formula
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.formula import (
    ZERO,
    Formula,
    Joined,
    Number,
    Over,
    Partial,
    Sum,
    Symbol,
    Words,
    chained,
)


class Working(NamedTuple):
    """One expression in the three forms of a lecture: ∂ by ∂, as formulas, and as numbers.

    A form is None where it has nothing to say, and then a product leaves it out.
    """

    partials: Formula | None
    formula: Formula | None
    numbers: Formula | None


def product(factors: Sequence[Working]) -> Working:
    """Multiply steps, and keep their order."""
    return Working(*(chained(*filter(None, form)) for form in zip(*factors, strict=True)))


def total(terms: Sequence[Working]) -> Working:
    """Add steps. The sum has a form only if each term has it."""
    forms = zip(*terms, strict=True) if terms else [[ZERO]] * 3
    return Working(*(_added(form) if all(form) else None for form in forms))


def _added(terms: Sequence[Formula]) -> Formula:
    """A Σ goes last, where it cannot seem to take in the next term."""
    ordered = sorted(terms, key=lambda term: isinstance(term, Over) + 2 * isinstance(term, Words))
    return terms[0] if len(terms) == 1 else Sum(tuple(ordered))


def in_sum(what: str, value: float) -> Formula:
    """Return one term that stands for many: (61 others, sum = 0.184)."""
    return Joined((Words(f"({what}, sum = "), Number(value), Words(")")))


class Use(NamedTuple):
    """An element that reads another, and its slope by that other as a number and a formula."""

    user: Element
    slope: float
    formula: Formula


def use_of(graph: ElementGraph, element: Element, user: Element) -> Use:
    """Return how one element is used by another, with no other quantity between."""
    return Use(user, graph.slope(user, element), slope_formula(graph, user, element))


def gradient_equation(
    graph: ElementGraph,
    element: Element,
    uses: Iterable[Use],
    name: Callable[[Element], Symbol] = attrgetter("symbol"),
) -> Equation:
    """Return an element's gradient as the sum over some uses, with one more term for the rest."""
    gradient, terms, values = graph.gradient(element), [], []
    for use in uses:
        partial, upstream = Partial(graph.output.symbol, name(use.user)), graph.gradient(use.user)
        local = Working(None, use.formula, Number(use.slope))
        terms.append(product([Working(None, partial, Number(upstream)), local]))
        if math.isnan(upstream * use.slope) and not math.isnan(gradient):
            terms[-1] = terms[-1]._replace(numbers=Words("0 (left out)"))
        else:
            values.append(upstream * use.slope)
    rest = gradient - sum(values)
    if terms and abs(rest) > 1e-4 * sum(map(abs, values)) + 1e-12:
        terms.append(Working(None, Words("…"), in_sum("other uses", rest)))
    steps = total(terms)[1:] if terms else ()
    return Equation(Partial(graph.output.symbol, name(element)), [*steps, Number(gradient)])
