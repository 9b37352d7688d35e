"""The Σ and δ-recursion form: δ_1j = σ'(z_1j) · Σ_k w_2jk · δ_2k.

A formula with letters is found by writing it for several elements and seeing which positions move
together. Where they share no form, the step stays a plain ∂a/∂b, which is always true.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.chain_rule import Working, product, total
from tinygrad_rl.derivation.deltas import Deltas
from tinygrad_rl.derivation.factors import DIRECT, Writer, one_step, slope_formula
from tinygrad_rl.derivation.jacobians import Array, Rows
from tinygrad_rl.derivation.paths import PathSums
from tinygrad_rl.derivation.quantities import Quantity
from tinygrad_rl.trees import flatten, map_leaves, unflatten
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.formula import (
    ONE,
    Call,
    Formula,
    Label,
    Number,
    Over,
    Partial,
    Words,
    negated,
    replaced,
)

Labels: TypeAlias = Sequence[Label]

#: A sum of up to this many terms is written out.
_MOST_TERMS = 3
#: The letter for the one output that each example of a batch uses, such as its action.
PICKED = "a"


def _axes(quantity: Quantity, flat: Array) -> list[Array]:
    return list(np.unravel_index(flat, quantity.shape)) if quantity.shape else []


def _fixed(positions: Array) -> int | None:
    return int(positions[0]) + 1 if (positions == positions[0]).all() else None


def _is_concrete(labels: Labels) -> bool:
    return all(isinstance(label, int) for label in labels)


class Recursion:
    """Writes the gradient of each quantity on some paths in terms of those after it."""

    def __init__(self, sums: PathSums) -> None:
        self.sums, self.graph, self.deltas = sums, sums.graph, Deltas(sums.graph)
        #: The symbols that stand for constant tensors with no name.
        self.constants: dict[Tensor, str] = {}
        self._batch_sizes = {quantity.shape[0] for quantity in sums.links if quantity.batched}

    def quantities(self) -> list[Quantity]:
        """Return the quantities that need an equation of their own, from the output backward."""
        ends = (self.sums.variable.quantity, self.sums.output.quantity)
        inner = [s for s in self.sums.links if s not in ends and not self.deltas.is_inlined(s)]
        return sorted(inner, key=lambda quantity: -quantity.node.order)

    def _on_the_way(self, quantity: Quantity) -> list[Array]:
        if self.sums.complete:
            return _axes(quantity, self.sums.elements_of(quantity))
        return _axes(quantity, np.flatnonzero(self.sums.cone[quantity.node]))

    def _is_picked(self, quantity: Quantity, axis: int) -> bool:
        if not quantity.batched or len(quantity.shape) != 2 or axis != 1:
            return False
        examples, units = self._on_the_way(quantity)
        return _fixed(units) is None and bool((np.diff(examples) > 0).all())

    def _letter(self, quantity: Quantity, axis: int, used: Labels) -> str:
        if self._is_picked(quantity, axis):
            return PICKED
        over_batch = axis == 0 and (quantity.batched or quantity.shape[0] in self._batch_sizes)
        spare = (f"j{k}" for k in itertools.count(2))
        letters = itertools.chain("n" * over_batch, "jkmpqrst", spare)
        return next(letter for letter in letters if letter not in used)

    def labels(self, quantity: Quantity) -> Labels:
        """Return a quantity's position on each axis, or a letter where the paths take several."""
        labels: list[Label] = []
        for axis, positions in enumerate(self._on_the_way(quantity)):
            labels.append(_fixed(positions) or self._letter(quantity, axis, labels))
        return labels

    def equation(self, quantity: Quantity) -> Equation:
        """Return δ = formula, and for one element also = numbers = value."""
        labels, sign = self.labels(quantity), self.deltas.sign_of(quantity)
        _, formula, numbers = self.expression(quantity, labels, sign)
        right = [formula]
        if _is_concrete(labels):
            element = quantity.at(self.sums.elements_of(quantity)[0])
            right += [numbers, Number(sign * self.graph.gradient(element))]
        return Equation(self.deltas.of(quantity, labels), right)

    def expression(
        self, quantity: Quantity, labels: Labels, sign: float = 1.0, used: Labels = ()
    ) -> Working:
        """Return sign · ∂output/∂quantity, as a sum over the quantities that use it."""
        terms: list[Working] = []
        links = self.sums.links[quantity]
        for upper, rows in itertools.islice(reversed(links.items()), _MOST_TERMS):
            rows = self._with_position(quantity, rows, labels)
            few = self.sums.complete and len(rows.row) * len(links) <= _MOST_TERMS
            if few and _is_concrete(labels):
                groups = [Rows(*(part[k : k + 1] for part in rows)) for k in range(len(rows.row))]
            else:
                groups = [rows] if len(rows.row) else []
            terms += [self._term(quantity, labels, upper, one, sign, used) for one in groups]
        if len(links) > _MOST_TERMS:
            more = Words(f"{len(links) - _MOST_TERMS} more")
            terms.append(Working(more, more, None))
        return total(terms)

    def _with_position(self, quantity: Quantity, rows: Rows, labels: Labels) -> Rows:
        keep = np.ones(len(rows.row), bool)
        for positions, label in zip(_axes(quantity, rows.column), labels, strict=True):
            if isinstance(label, int):
                keep &= positions == label - 1
        return rows.where(keep)

    def _term(
        self,
        lower: Quantity,
        labels: Labels,
        upper: Quantity,
        rows: Rows,
        sign: float,
        used: Labels,
    ) -> Working:
        """Return the part of a gradient that comes through one later quantity."""
        above, summed = self._labels_above(lower, labels, upper, rows, used)
        output = self.sums.output
        top = output.symbol if upper is output.quantity else upper.labelled(above)
        partial: Formula = Partial(top, lower.labelled(labels))
        if upper is output.quantity and len(self.sums.links[lower]) > 1:
            partial = Call(DIRECT, (partial,))  # or the whole would seem a term of itself
        concrete = _is_concrete([*labels, *above])
        if concrete:
            factor = slope_formula(self.graph, upper.at(rows.row[0]), lower.at(rows.column[0]))
            factor = partial if isinstance(factor, Partial) else factor
        else:
            general = self._general(lower, labels, upper, above, rows, summed)
            is_marked = isinstance(partial, Call)
            factor = general or (
                partial if is_marked else one_step(self.graph, upper, lower, partial)
            )
        slope: Formula = Number(float(rows.slope[0]))
        if upper is output.quantity and sign < 0:
            factor, slope = negated(factor), negated(slope)
        steps = [Working(partial, factor, slope)]
        if upper is not output.quantity:
            steps.append(self._upstream(upper, above, rows.row[0], sign, [*used, *labels]))
        has_numbers = concrete and steps[-1].numbers is not None
        steps = [Working(x.partials, None, None) if x.formula == ONE else x for x in steps]
        order = -1 if lower.node.op is None else 1  # by a weight or an input, δ comes first
        partials, formula, numbers = product(steps[::order])
        if summed and partials and formula:
            partials, formula = Over(summed, partials), Over(summed, formula)
        return Working(partials, formula, numbers if has_numbers else None)

    def _upstream(
        self, upper: Quantity, above: Labels, flat: int, sign: float, used: Labels
    ) -> Working:
        """Return sign · ∂output/∂upper: its δ, or for an activation what that comes to."""
        partial = Partial(self.sums.output.symbol, upper.labelled(above))
        if self.deltas.is_inlined(upper):
            return self.expression(upper, above, sign, used)._replace(partials=partial)
        delta = self.deltas.of(upper, above)
        delta = negated(delta) if sign * self.deltas.sign_of(upper) < 0 else delta
        return Working(partial, delta, Number(sign * float(self.graph.gradient(upper).flat[flat])))

    def _labels_above(
        self, lower: Quantity, labels: Labels, upper: Quantity, rows: Rows, used: Labels
    ) -> tuple[Labels, tuple[str, ...]]:
        """Return the labels of a later quantity, and those of its letters that are summed over."""
        below = list(zip(_axes(lower, rows.column), labels, strict=True))
        above: list[Label] = []
        summed = []
        for axis, positions in enumerate(_axes(upper, rows.row)):
            letters = [
                label
                for others, label in below
                if isinstance(label, str) and np.array_equal(others, positions)
                if not _fixed(others) or (label == "n" and axis == 0)
            ]
            if not self.sums.complete:  # the slopes that were kept may all share a position
                positions = self._on_the_way(upper)[axis]
            label = _fixed(positions) or next(iter(letters), None)
            if label is None:
                label = self._letter(upper, axis, [*used, *labels, *above])
                summed += [label] * (label != PICKED)
            above.append(label)
        return above, tuple(summed)

    def _general(
        self,
        lower: Quantity,
        labels: Labels,
        upper: Quantity,
        above: Labels,
        rows: Rows,
        summed: Labels,
    ) -> Formula | None:
        """Return the one formula with letters that gives every slope of a link, if there is one."""
        axes = [*_axes(lower, rows.column), *_axes(upper, rows.row)]
        moving = {
            label: positions
            for label, positions in zip([*labels, *above], axes, strict=True)
            if isinstance(label, str)
        }
        if self.sums.complete:  # the letters must range freely, or the formula would claim more
            elements = self.sums.elements_of(lower)
            starts = self._with_position(lower, Rows(elements, elements, elements), labels)
            spans = (np.count_nonzero(np.bincount(moving[str(letter)])) for letter in summed)
            if len(rows.row) != len(starts.row) * math.prod(spans):
                return None
        elif any(_fixed(positions) for positions in moving.values()):
            return None  # the slopes that were kept cannot show what follows that letter
        extremes = [int(pick(p)) for p in moving.values() for pick in (np.argmin, np.argmax)]
        others = np.random.default_rng(0).integers(len(rows.row), size=5)
        sample = sorted({*extremes, *map(int, others)})
        formulas = []
        for k in sample:
            writer = Writer(self.graph, upper.at(rows.row[k]), dict(self.constants))
            formula = writer.slope_by(lower.at(rows.column[k]))
            if formula is None or writer.particular:
                return None
            formulas.append(formula)
        letters = {tuple(positions[sample] + 1): label for label, positions in moving.items()}
        general: Formula | None = _common_form(formulas, letters)
        if general is not None:
            self.constants = writer.constants or {}
        return general


def _common_form(formulas: Sequence[Formula], letters: dict[tuple[int, ...], str]) -> Any:
    """Merge formulas that differ only in positions, each of which follows one of the letters."""
    bare = [replaced(formula, lambda x: dataclasses.replace(x, value=None)) for formula in formulas]
    if len({map_leaves(type, formula) for formula in bare}) > 1:
        return None
    merged = []
    for seen in zip(*map(flatten, bare), strict=True):
        moves = len(set(seen)) > 1
        if moves and (type(seen[0]) is not int or seen not in letters):
            return None
        merged.append(letters[seen] if moves else seen[0])
    return unflatten(bare[0], merged)
