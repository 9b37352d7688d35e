"""Formulas for single elements, such as z[o, u] = Σ x[c, u + i]·w[o, c, i]."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tinygrad_rl.derivation.symbolic.restated import letters_of
from tinygrad_rl.derivation.symbolic.terms import Term
from tinygrad_rl.typesetting.formula import (
    Call,
    Formula,
    Joined,
    Number,
    Over,
    Position,
    Product,
    Sum,
    Symbol,
    Transposed,
    Values,
    Words,
)


@dataclass(frozen=True)
class Closed(Joined):
    """Parts that end in a bracket, and so need no other around them."""


def tight(formula: Formula) -> Formula:
    is_tight = isinstance(formula, (Symbol, Call, Closed, Transposed, Values))
    plain = isinstance(formula, Number) and formula.value >= 0
    return formula if is_tight or plain else Call("", (formula,))


def subscripted(formula: Formula, positions: Iterable[Formula]) -> Formula:
    """Return x[i, j]."""
    inside = [part for position in positions for part in (position, Words(", "))][:-1]
    if not inside:
        return formula
    return Closed((tight(formula), Words("["), *inside, Words("]")))


def is_contraction(term: Term) -> bool:
    """Tell whether a term is written element by element, as a Σ over letters."""
    return (term.args[0] if term.form == "unpatch" else term).form == "contraction"


def adds_elements(term: Term) -> bool:
    """Tell whether a term is a sum whose contractions all have its shape, and the same letters."""
    sums = list(filter(is_contraction, term.args)) if term.form == "addition" else []
    return len({*map(_result_letters, sums)}) == 1 and all(x.shape == term.shape for x in sums)


class IndexSpeller(ABC):
    """Writes terms with the symbols that some of them have, and contractions with letters."""

    def __init__(self, symbols: Mapping[Term, Formula]) -> None:
        self.symbols = symbols

    def __call__(self, term: Term) -> Formula:
        return self.symbols.get(term) or self.expanded(term)

    @abstractmethod
    def expanded(self, term: Term) -> Formula:
        """Return the formula of a whole term, even if it has a symbol."""

    def definition(self, term: Term) -> tuple[Sequence[Formula], Formula]:
        """Return the letters that the left side of a term's line needs, and its right side."""
        if term.form == "line" and (term := term.args[0]) in self.symbols:
            return (), self(term)
        addends = term.args if adds_elements(term) else [term]
        sums = [x for x in addends if is_contraction(x) and (x is term or x not in self.symbols)]
        if not sums:
            return (), self.expanded(term)
        letters = _result_letters(sums[0])
        parts = [self._element(x, letters, x is term) for x in addends]
        return [Symbol(k) for k in letters], Sum(tuple(parts)) if len(parts) > 1 else parts[0]

    def _element(self, term: Term, letters: str, whole: bool = False) -> Formula:
        """Return the element of a term at some letters, to which it may be broadcast."""
        if is_contraction(term) and (whole or term not in self.symbols):
            return self._sigma(term)
        if term.form == "patches" and term not in self.symbols:
            rank = len(term.params["kernel"])
            places, taps = letters[-2 * rank : -rank], letters[-rank:]
            moved = [_seen_at(term, k, places[k], taps[k]) for k in range(rank)]
            return subscripted(self(term.args[0]), [*map(Symbol, letters[: -2 * rank]), *moved])
        own = list(zip(letters[len(letters) - term.ndim :], term.shape, strict=True))
        long = [Symbol(k) for k, n in own if n != 1]
        is_vector = term.form == "reshape" and term.args[0].shape == (max(term.shape, default=0),)
        if is_vector and term not in self.symbols:
            return subscripted(self(term.args[0]), long or [Position(0)])
        fixed = term.form == "reshape" or term.ndim < len(letters)
        return subscripted(
            self(term), [Position(0) if fixed and n == 1 else Symbol(k) for k, n in own]
        )

    def _sigma(self, term: Term) -> Formula:
        core = term.args[0] if term.form == "unpatch" else term
        inputs, _ = letters_of(core.params["subscripts"])
        letters = _result_letters(term)
        factors = []
        for x, own in zip(core.args, inputs, strict=True):
            if term is core:
                factors.append(self._element(x, own) if x.form == "patches" else self._at(x, own))
            else:  # the places from which a window saw this element
                rank = len(term.params["kernel"])
                taps = letters_of(core.params["subscripts"])[1][-rank:]
                moved = {
                    place: _seen_from(term, k, place, taps[k])
                    for k, place in enumerate(letters[-rank:])
                }
                factors.append(subscripted(self(x), [moved.get(k, Symbol(k)) for k in own]))
        body = Product(1.0, tuple(factors)) if len(factors) > 1 else factors[0]
        summed = tuple(k for k in dict.fromkeys("".join(inputs)) if k not in letters)
        return Over(summed, body) if summed else body

    def _at(self, term: Term, letters: str) -> Formula:
        return subscripted(self(term), map(Symbol, letters))


def _result_letters(term: Term) -> str:
    if term.form == "unpatch":
        return _result_letters(term.args[0])[: -len(term.params["kernel"])]
    return letters_of(term.params["subscripts"])[1]


def _linear(*pairs: tuple[float, str], offset: float) -> Formula:
    terms = [Product(float(n), (Symbol(letter),)) for n, letter in pairs]
    return Sum((*terms, *[Number(float(offset))] * bool(offset)))


def _seen_at(term: Term, k: int, place: str, tap: str) -> Formula:
    stride, gap, (margin, _) = (term.params[key][k] for key in ("stride", "dilation", "padding"))
    return _linear((stride, place), (gap, tap), offset=-margin)


def _seen_from(term: Term, k: int, place: str, tap: str) -> Formula:
    stride, gap, (margin, _) = (term.params[key][k] for key in ("stride", "dilation", "padding"))
    moved = _linear((1, place), (-gap, tap), offset=margin)
    return moved if stride == 1 else Product(1 / stride, (moved,))
