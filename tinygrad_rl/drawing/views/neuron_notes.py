"""What the neuron view says of its folds and its shared weights, so that every sum adds up."""

from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np

from tinygrad_rl.derivation.chain_rule import in_sum
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.drawing.picture import (
    Arrow,
    Box,
    Row,
)
from tinygrad_rl.drawing.views.network import Neuron
from tinygrad_rl.drawing.views.salience import Bank
from tinygrad_rl.drawing.views.view import GraphView
from tinygrad_rl.drawing.views.wiring import Connection, Inflow, Wiring
from tinygrad_rl.typesetting.formula import Formula, Number, Sum
from tinygrad_rl.typesetting.labels import counted

_MOST_SUMS = 4  # below the picture


def add_up_shares(
    view: GraphView, links: Mapping[Arrow, Connection], shared: Container[Element]
) -> None:
    """Give the gradient of each shared weight once, as the sum of what its arrows show."""
    arrows: dict[Element, list[Arrow]] = defaultdict(list)
    for arrow, link in links.items():
        if link.weight and link.weight in shared and arrow.gradient is not None:
            arrows[link.weight].append(arrow)
    chosen = view.derivation.variable if view.derivation else None
    for count, weight in enumerate(sorted(arrows, key=lambda w: w != chosen)):
        total, shares = view.graph.gradient(weight), [a.gradient or 0.0 for a in arrows[weight]]
        terms: list[Formula] = list(map(Number, shares))
        if abs(rest := total - sum(shares)) > 1e-4 * sum(map(abs, shares)):
            terms.append(in_sum("other uses", rest))
        sides = f"{view.label(Sum(tuple(terms)))} = {view.label.number(total)}"
        line = Row("gradient", view.partial(weight.symbol), sides)
        if count < _MOST_SUMS:
            view.picture.note(
                "The shares add up: " * (not count) + f"{line.symbol} = {sides}", "gradient"
            )
        else:
            arrows[weight][0].details.append(line)


def explain_folds(
    view: GraphView, wiring: Wiring, inflows: Mapping[Neuron, Inflow], boxes: Mapping[Bank, Box]
) -> None:
    """Write on each fold what it adds to the most important weighted sum that reads it."""
    for bank, box in boxes.items():
        if bank.depth:
            count = sum(len(wiring.network.neurons_of(x, wiring.example)) for x in bank.layers)
            box.lines = [
                Row("name", "", bank.name, bold=True),
                Row("note", "", counted(count, "neuron")),
            ]
        else:
            box.lines = _fold_lines(view, wiring, inflows, bank)
    if any(bank.others for bank in boxes):
        which = "most influential" if view.options.answers else "first"
        view.picture.note(f"Wide layers keep their {which} neurons. Raise max_neurons to see more.")
    if any(bank.depth for bank in boxes):
        view.picture.note("Middle layers are folded. Raise max_layers to see more.")
    if wiring.network.batch > 1:
        view.picture.note(
            f"Neurons show example {wiring.example + 1} of {wiring.network.batch:,} "
            f"(example={wiring.example}). A weight's gradient is summed over the whole batch."
        )


def _fold_lines(
    view: GraphView, wiring: Wiring, inflows: Mapping[Neuron, Inflow], bank: Bank
) -> list[Row]:
    readers = (n for n, inflow in inflows.items() if bank in inflow.others)
    if reader := next((n for n in readers if inflows[n].adds_up_to(n.total.value)), None):
        total = inflows[reader].others[bank]
        meaning = f"of weight · value, into {view.label(reader.total.symbol)}"
    else:
        values = (np.ravel(x.output.value)[wiring.hidden(x)] for x in bank.layers)
        total, meaning = sum(sum(part.tolist()) for part in values), "of their values"
    return [
        Row("value", f"{bank.name}, sum", view.label.number(total)),
        Row("note", "", meaning),
    ]
