"""The lines of the forward and the backward pass, folded, each with its shape and its step."""

import itertools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.derivation.matrix.naming import Names
from tinygrad_rl.derivation.matrix.repetitions import Repetition, listed, runs_of, with_sigmas
from tinygrad_rl.derivation.questions import in_full
from tinygrad_rl.derivation.symbolic.index_form import subscripted
from tinygrad_rl.derivation.symbolic.spelling import Speller, shown_parts
from tinygrad_rl.derivation.symbolic.terms import Term, behind
from tinygrad_rl.typesetting.document import Equation, Phrase, abridged
from tinygrad_rl.typesetting.formula import Formula, Symbol, negated
from tinygrad_rl.typesetting.style import TEXT

#: Past this many lines in one pass, only the first and the last are written.
MOST_LINES = 80
#: From this many lines on, two that are alike are folded, and not only three.
_CROWDED = 16
MOST_NUMBERS = 12


class PassLines:
    """The equations ``forward`` and ``backward``. The ``valued`` terms get their numbers."""

    @np.errstate(all="ignore")
    def __init__(self, names: Names, *, fold: bool, valued: Container[Term]) -> None:
        self._names, self._graph, self._stops = names, names.graph, set(names.graph.stops)
        self._fold, self._valued = fold, valued
        layered = any(x.layer is not None for x in self._graph.quantities.values())
        repeats = any(isinstance(x, Symbol) and x.call for x in names.symbols.values())
        self.terms = behind([*names.forward, *names.backward], shown_parts)
        summed = "".join(x.params["subscripts"] for x in self.terms if x.form == "contraction")
        choices = "l" * (layered and not repeats) + "tkmnqrτλ"
        letters = names.free([x for x in choices if x not in summed])
        self._letter = next(letters)
        spell = Speller(names.symbols)
        passes = [
            (terms, [self._sides(spell, x) for x in terms])
            for terms in (names.forward, names.backward)
        ]
        runs = [self._runs(*one, least=3) for one in passes]
        if sum(map(len, runs)) >= _CROWDED or any(run.values for one in runs for run in one):
            runs = [self._runs(*one, least=2) for one in passes]
        self.forward, self.backward = (
            self._equations(terms, one) for (terms, _), one in zip(passes, runs, strict=True)
        )

    def _sides(self, spell: Speller, term: Term) -> tuple[Formula, ...]:
        """Return the left side of a term's line, and the steps on its right."""
        names = self._names
        letters, right = spell.definition(term)
        sides = [names.symbols[term]]
        if term in names.gradient_of and isinstance(sides[0], Symbol):  # a δ says what it is
            node = names.gradient_of[term]
            negative = self._graph.notation.negative_delta
            sides.append(negated(names.partial(node)) if negative else names.partial(node))
        if letters:
            sides = [subscripted(side, letters) for side in sides]
        return (*sides, with_sigmas(right, self._letter) if self._fold else right)

    def _runs(self, terms: Sequence[Term], sides: Sequence[Any], least: int) -> list[Repetition]:
        # A line with a Σ over the letter of the recursion stays apart.
        kinds = [
            k if f"{self._letter}=" in TEXT(line[-1]) else self.remark(term)
            for k, (term, line) in enumerate(zip(terms, sides, strict=True))
        ]
        runs = runs_of(sides, self._letter, least if self._fold else len(sides) + 1, kinds)
        results = {self._names.trace.gradients[node] for node in self._names.trace.variables}
        # A pair around a line that stands alone would use that line before it is written.
        alone = {run.places[0] for run in runs if run.values is None}
        pairs = (x for x in runs if len(x.places) == 2 and terms[x.places[0]] not in results)
        early = {k for x in pairs if not alone.isdisjoint(range(*x.places)) for k in x.places}
        runs = [x for x in runs if x.places[0] not in early]
        runs += [Repetition([k], sides[k]) for k in early]
        return sorted(runs, key=lambda run: run.places[-(terms[run.places[0]] in results)])

    def remark(self, term: Term) -> str:
        """Return which step a line is, or that the gradient stops there."""
        names = self._names
        node = names.node_of.get(term) if term.form in ("line", "given") else None
        if node is None:
            return ""
        step = names.trace.steps.get(node)
        stop = "held fixed: the gradient stops here" * (node in self._stops)
        return ", ".join(filter(None, [step, stop]))

    def _equations(self, terms: Sequence[Term], runs: Sequence[Repetition]) -> list[Equation]:
        def line(run: Repetition) -> list[Equation]:
            term, (left, *right) = terms[run.places[0]], run.formula
            has_value = term in self._valued or not term.ndim
            if run.values is None and has_value and np.isscalar(np.ravel(term.value)[0]):
                right.append(in_full(np.asarray(term.value)))
            return [Equation(left, right, self.note([terms[k] for k in run.places], run.values))]

        return abridged(runs, MOST_LINES if self._fold else len(runs), line)

    def note(self, terms: Sequence[Term], values: range | None) -> Phrase:
        """Return the shapes of some lines, their step, and the values of their letter."""
        shapes = [shape for shape, _ in itertools.groupby(map(_shape, terms))]
        if len(shapes) > 1 and len(terms) <= 3:  # one for each value that the letter takes
            shapes = list(map(_shape, terms))
        size = ", then ".join(shapes) if len(shapes) <= 3 else f"{shapes[0]} to {shapes[-1]}"
        size = size.replace("then length", "then")
        words = ", ".join(filter(None, [size, self.remark(terms[0])]))
        note: list[str | Formula] = [f"({words})"] if words else []
        if values is not None:
            note += [" " * bool(words) + "for ", Symbol(self._letter), f" = {listed(values)}"]
        return note

    def given(self) -> Phrase:
        """Return the sentence that lists the inputs and weights."""
        terms = self._names.given
        symbols = [self._names.symbols[term] for term in terms]
        least = 3 if self._fold else len(terms) + 1
        runs = runs_of(symbols, self._letter, least, [(self.remark(x), x.shape) for x in terms])
        parts: list[str | Formula] = ["Given "]
        for run in runs[:MOST_LINES]:
            members = [terms[k] for k in run.places]
            note = self.note(members, run.values)
            written = members[0].form == "literal" and members[0].size <= MOST_NUMBERS
            if run.values is None and (written or not members[0].ndim):
                parts += [run.formula, " = ", in_full(np.asarray(members[0].value))]
            else:
                parts.append(run.formula)
            parts += [*[" "] * bool(note), *note, "; " if run.values else ", "]
        more = len(runs) - MOST_LINES
        return [*parts[:-1], f" and {more:,} more." if more > 0 else "."]


def _shape(term: Term) -> str:
    return f"length {term.size}" if term.ndim == 1 else "×".join(map(str, term.shape))
