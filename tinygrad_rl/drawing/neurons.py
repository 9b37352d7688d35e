"""The neuron view: a card for each neuron and an arrow for each weight, as in a lecture."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.derivation import (
    Derivation,
    Element,
    ElementGraph,
    Path,
    slope_formula,
)
from tinygrad_rl.derivation.formula import Number, Partial
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.columns import Column, arrange
from tinygrad_rl.drawing.network import Layer, Network, Neuron
from tinygrad_rl.drawing.neuron_steps import steps_of
from tinygrad_rl.drawing.picture import Arrow, Card, Line, Picture, Step
from tinygrad_rl.drawing.selection import Bank, Selector
from tinygrad_rl.drawing.view import (
    CLICKABLE,
    MOST_ARROWS,
    MOST_BOXES,
    SHOWN_PATHS,
    View,
    refuse_past,
)
from tinygrad_rl.drawing.wiring import Link, Wiring
from tinygrad_rl.drawing.writing import counted, number, write
from tinygrad_rl.errors import ArgumentError

_MOST_DETAILED = 5  # cards in a column, before all cards drop to two rows
_MOST_WITH_GRADIENTS = 4  # arrows into a column, before their labels drop the weight's gradient
_SHORT_SLOPE, _LONGEST_SLOPE = 12, 24  # characters of a formula, and of one on the highlighted path
_MOST_STATED = 4  # weights on one card
_SLOPE = "slope: "


def _stated(element: Element, *, known: bool = False) -> Line:
    return Line("name" if known else "value", write(element.symbol), number(element.value))


class NeuronView(View):
    """The neurons that matter, with the rest folded so that each sum still adds up."""

    def __init__(
        self,
        graph: ElementGraph,
        highlight: Any,
        findings: Sequence[Finding],
        *,
        example: int | None,
        max_neurons: int | None,
        max_layers: int,
    ) -> None:
        self.graph, self.picture, self.network = graph, Picture(), Network(graph)
        if highlight is not None:
            self.derivation = self.derive(graph.find(highlight))
        self.example = self._example(example)
        gradients = graph.gradients if self.has_gradients else {}
        wanted = self._wanted(findings)
        selector = Selector(self.network, self.example, wanted, gradients, max_neurons, max_layers)
        columns = selector.columns()
        banks = [bank for column in columns for bank in column]
        widths = [sum(len(bank.shown) for bank in column) for column in columns]
        setting = "max_neurons or max_layers"
        refuse_past(MOST_BOXES, sum(widths), "neurons", setting)
        refuse_past(
            MOST_ARROWS, sum(a * b for a, b in itertools.pairwise(widths)), "arrows", setting
        )

        self.wiring = Wiring(self.network, banks, self.example)
        self.inflows = {n: self.wiring.inflow(n) for bank in banks for n in bank.shown}
        self.cards: dict[Neuron | Bank, Card] = {}
        self.links: dict[Arrow, Link] = {}
        self._arrows: dict[tuple[Card, Card], Arrow] = {}
        self._marked = self._factors_of_largest_path()
        self._detailed = max(widths) <= _MOST_DETAILED
        layout = [self._column(column) for column in columns]
        for column in columns:
            self._connect(column)
        self._explain_folds(banks)
        self.annotate(findings)
        for part in self.parts_on(self._paths[:1]):
            for line in part.lines:
                line.marked = self._is_factor(line)
        arrange(self.picture, layout)

    def _example(self, example: int | None) -> int:
        """Return the example to draw: by default, that of the largest highlighted path."""
        batch = self.network.batch
        if example is None:
            on_path = (e for path in self._paths for e in path.elements)
            return next((e.index[0] for e in on_path if self.network.is_batched(e.stop)), 0)
        if not -batch <= example < batch:
            raise ArgumentError(
                f"example={example} is outside this batch of {batch}. Count from 0 to {batch - 1}."
            )
        return example % batch

    @property
    def _paths(self) -> Sequence[Path]:
        return self.derivation.paths if self.derivation else ()

    def _wanted(self, findings: Sequence[Finding]) -> list[Neuron]:
        network = self.network
        wanted = [neuron for path in self._paths for neuron in network.neurons_on(path)]
        for finding in findings:
            layer = network.layer_holding(finding.node)
            wanted += network.units(layer, finding.units[:2], self.example)
        return wanted + [network.neuron_at(element) for element in network.aliases.values()]

    def _factors_of_largest_path(self) -> set[str]:
        return {write(step.formula) for path in self._paths[:1] for step in path.factors}

    def _is_factor(self, line: Line) -> bool:
        return line.symbol.removeprefix(_SLOPE) in self._marked

    def _column(self, banks: list[Bank]) -> Column:
        blocks = []
        for bank in banks:
            order = {layer: k for k, layer in enumerate(bank.layers)}
            neurons = sorted(bank.shown, key=lambda neuron: (order[neuron.layer], neuron.flat))
            self.cards |= {neuron: self._card(neuron) for neuron in neurons}
            blocks.append([self.cards[neuron] for neuron in neurons])
            if bank.depth or bank.others:
                self.cards[bank] = self.picture.card([], "fold")
                blocks[-1].append(self.cards[bank])
        headings = {
            self._heading(layer) for bank in banks if not bank.depth for layer in bank.layers
        }
        heading = " and ".join(sorted(headings - {""})[:2])
        return Column(heading, [block for block in blocks if block])

    def _heading(self, layer: Layer) -> str:
        if layer.total.layer is None:
            return ""
        if layer.total.role == "y" and not layer.weights:
            return "" if layer.sources else "input"
        steps = self.graph.region(layer.output) if layer.output is not layer.total else []
        names = [step.op.name for step in steps if step.op]
        return ", ".join([f"layer {layer.total.layer}", *(names if len(names) == 1 else [])])

    def _card(self, neuron: Neuron) -> Card:
        total, output, layer = neuron.total, neuron.output, neuron.layer
        own = list(self.inflows[neuron].own)
        details = [_stated(weight, known=True) for weight in own[:_MOST_STATED]]
        if len(own) > _MOST_STATED:
            details.append(
                Line("note", "", f"and {counted(len(own) - _MOST_STATED, 'more weight')}")
            )
        details += [_stated(total)] * (total != output)
        names = [
            stop.symbol
            for stop, element in self.network.aliases.items()
            if element == output and not stop.invented
        ]
        lines = [*details, _stated(output)]
        if names:
            lines[-1].symbol = f"{write(names[-1])} = {lines[-1].symbol}"
        lines[-1].bold = True
        node = total.stop.node
        card = self.picture.card(lines, "constant" if not node.requires_grad else "computed")
        if self.has_gradients and node.requires_grad:
            if total != output:
                formula, slope = self.activation_slope(neuron)
                details.append(
                    Line("gradient", _SLOPE * ("′" not in formula) + formula, number(slope))
                )
                lines.append(details[-1])
            card.gradient = self.graph.gradient(total)
            card.is_output = total == self.network.resolved(self.graph.output)
            if not card.is_output:
                lines.append(Line("gradient", self.partial(total.symbol), number(card.gradient)))
        if layer.total.node.stopped:
            lines.append(Line("note", "", f"gradient stopped: {node.stopped}", bold=True))
        if not self._detailed:
            card.lines = [x for x in lines if x not in details or self._is_factor(x)]
        return card

    def activation_slope(self, neuron: Neuron) -> tuple[str, float]:
        """Return σ′(z) of a neuron, as text and as a number."""
        total, output = neuron.total, neuron.output
        formula = slope_formula(self.graph, output, total)
        if isinstance(formula, Number) or len(write(formula)) > _LONGEST_SLOPE:
            formula = Partial(output.symbol, total.symbol)
        slopes = self.graph.row(output).get(total.stop)
        return write(formula), 0.0 if slopes is None else float(slopes[total.index])

    def _arrow(self, tail: Neuron | Bank, head: Neuron | Bank) -> Arrow:
        ends = self.cards[tail], self.cards[head]
        if ends not in self._arrows:
            self._arrows[ends] = self.picture.arrow(*ends)
            self._arrows[ends].tagged = True
            self._arrows[ends].bundle = isinstance(tail, Bank) or isinstance(head, Bank)
        return self._arrows[ends]

    def _connect(self, banks: list[Bank]) -> None:
        count = sum(len(self.inflows[neuron].links) for bank in banks for neuron in bank.shown)
        for bank in banks:
            for neuron in bank.shown:
                inflow = self.inflows[neuron]
                for link in inflow.links:
                    arrow = self._arrow(link.source, neuron)
                    self._label(arrow, link, count <= _MOST_WITH_GRADIENTS)
                    arrow.essential = (
                        bool(link.weight and inflow.others) and neuron == bank.shown[0]
                    )
                for fold in inflow.others:
                    self._arrow(fold, neuron)
            if bank in self.cards:
                for source in self.wiring.into_fold(bank):
                    self._arrow(source, bank)

    def _label(self, arrow: Arrow, link: Link, roomy: bool) -> None:
        self.links[arrow] = link
        arrow.stopped = link.source.total.stop.node.stopped is not None and link.weight is None
        if link.weight is not None:
            arrow.lines = [_stated(link.weight, known=True)]
            if self.has_gradients and link.weight.stop.node.requires_grad:
                arrow.gradient = self.graph.gradient(link.weight)
                line = Line("gradient", self.partial(link.weight.symbol), number(arrow.gradient))
                chosen = self.derivation is not None and self.derivation.variable == link.weight
                line.bold = chosen
                (arrow.lines if roomy or chosen else arrow.details).append(line)
        elif not arrow.stopped and link.slope != 1:
            formula = write(link.formula)
            wordy = len(formula) > (_LONGEST_SLOPE if formula in self._marked else _SHORT_SLOPE)
            if isinstance(link.formula, Number) or wordy:
                arrow.lines = [Line("gradient", "slope", number(link.slope))]
            else:
                arrow.lines = [Line("gradient", _SLOPE + formula, number(link.slope))]

    def _explain_folds(self, banks: Sequence[Bank]) -> None:
        """Write on each fold what it adds to the most important weighted sum that reads it."""
        for bank in banks:
            if bank.depth:
                count = sum(len(self.network.neurons_of(x, self.example)) for x in bank.layers)
                self.cards[bank].lines = [
                    Line("name", "", counted(bank.depth, "more layer"), bold=True),
                    Line("note", "", counted(count, "neuron")),
                ]
            elif bank.others:
                self.cards[bank].lines = self._fold_lines(bank)
        if any(bank.others for bank in banks):
            self.picture.note(
                "Wide layers keep their most influential neurons. Raise max_neurons to see more."
            )
        if any(bank.depth for bank in banks):
            self.picture.note("Middle layers are folded. Raise max_layers to see more.")
        if self.network.batch > 1:
            self.picture.note(
                f"Neurons show example {self.example + 1} of {self.network.batch:,} "
                f"(example={self.example}). A weight's gradient is summed over the whole batch."
            )

    def _fold_lines(self, bank: Bank) -> list[Line]:
        readers = (n for n, inflow in self.inflows.items() if bank in inflow.others)
        if reader := next((n for n in readers if self.inflows[n].adds_up_to(n.total.value)), None):
            total = self.inflows[reader].others[bank]
            meaning = f"of weight · value, into {write(reader.total.symbol)}"
        else:
            values = (np.ravel(x.output.value)[self.wiring.hidden(x)] for x in bank.layers)
            total, meaning = sum(sum(part.tolist()) for part in values), "of their values"
        return [
            Line("value", f"{counted(bank.others, 'other')}, sum", number(total)),
            Line("note", "", meaning),
        ]

    def derive(self, element: Element, **options: Any) -> Derivation:
        return Derivation(self.graph, element, paths=SHOWN_PATHS, **options)

    def _card_holding(self, neuron: Neuron) -> Card | None:
        """Return a neuron's own card or its fold, or None if it belongs to another example."""
        if neuron.flat not in self.network.neurons_of(neuron.layer, self.example):
            return None
        return self.cards.get(neuron) or self.cards[self.wiring.bank_of[neuron.layer]]

    def parts_on(self, paths: Sequence[Path]) -> list[Card | Arrow]:
        parts: list[Card | Arrow | None] = []
        for path in paths:
            cards = [card for n in self.network.neurons_on(path) if (card := self._card_holding(n))]
            parts += [*cards, *map(self._arrows.get, itertools.pairwise(cards))]
        return list(filter(None, dict.fromkeys(parts)))

    def cards_for(self, finding: Finding) -> list[Card]:
        layer = self.network.layer_holding(finding.node)
        neurons = self.network.units(layer, finding.units, self.example)
        neurons = neurons or [Neuron(layer, flat) for flat in self.wiring.shown[layer]]
        cards = list(filter(None, dict.fromkeys(map(self._card_holding, neurons))))
        fold = self.cards.get(self.wiring.bank_of[layer])
        return cards or ([fold] if fold else [])

    def weights(self) -> Iterator[tuple[Card | Arrow, Element]]:
        if not self.has_gradients:
            return
        for arrow, link in self.links.items():
            if link.weight is not None:
                yield arrow, link.weight
        for neuron, inflow in self.inflows.items():
            yield from ((self.cards[neuron], weight) for weight in list(inflow.own)[:CLICKABLE])
            if neuron.total.stop.node.op is None:
                yield self.cards[neuron], neuron.total

    def steps(self) -> Iterator[Step]:
        return steps_of(self)
