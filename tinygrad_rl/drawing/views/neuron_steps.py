"""Backpropagation as a lecture works it: neuron by neuron, and then that neuron's weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tinygrad_rl.derivation import Element, definition, slope_formula, with_numbers
from tinygrad_rl.drawing.picture import Arrow, Row, Slide, equation
from tinygrad_rl.drawing.views.network import Neuron
from tinygrad_rl.drawing.views.salience import Bank
from tinygrad_rl.drawing.views.view import CLICKABLE
from tinygrad_rl.typesetting.labels import counted, factor, number, product, write

if TYPE_CHECKING:
    from tinygrad_rl.drawing.views.neurons import NeuronView


def steps_of(view: NeuronView) -> Iterator[Slide]:
    """Yield the steps of both passes over the boxes of a view."""
    arrows_in, arrows_out = view.picture.arrows_by_box()
    given = [box for box in view.boxes.values() if not arrows_in[box]]
    given = [box for box in given if box.kind != "computed"]
    yield Slide.start(given)
    for shown, box in view.boxes.items():
        if box in given:
            continue
        if isinstance(shown, Bank):
            lines = [Row("note", "", "The folded neurons are computed in the same way.")]
            yield Slide(False, _name_of(shown), lines, [box], arrows_in[box])
        else:
            title = write(shown.output.symbol)
            yield Slide(False, title, _forward(view, shown), [box], arrows_in[box])
    neuron_of = {box: shown for shown, box in view.boxes.items() if isinstance(shown, Neuron)}
    for box, neuron in reversed(neuron_of.items()):
        if box.gradient is None:
            continue
        readers = [(arrow, neuron_of.get(arrow.head)) for arrow in arrows_out[box]]
        slopes = [arrow for arrow in arrows_out[box] if arrow.gradient is None]
        lines = _backward(view, neuron, readers)
        yield Slide(True, view.partial(neuron.total.symbol), lines, [box, *slopes], arrows_out[box])
        weighted = [arrow for arrow in arrows_in[box] if arrow.gradient is not None]
        if lines := _weights(view, neuron, weighted):
            yield Slide(
                True, f"the weights of {write(neuron.total.symbol)}", lines, weighted, [box]
            )


def _name_of(bank: Bank) -> str:
    return counted(bank.depth, "more layer") if bank.depth else counted(bank.others, "other")


def _defined(view: NeuronView, element: Element, numbers: str = "") -> list[Row]:
    formula = definition(view.graph, element)
    sides = [write(formula), numbers or write(with_numbers(formula))] if formula else [numbers]
    return equation(write(element.symbol), *sides, number(element.value))


def _forward(view: NeuronView, neuron: Neuron) -> list[Row]:
    inflow, terms = view.inflows[neuron], []
    if inflow.adds_up_to(neuron.total.value):
        terms += [product([link.slope, link.source.output.value]) for link in inflow.links]
        terms += [f"({_name_of(b)}, sum = {number(x)})" for b, x in inflow.others.items()]
        terms += [factor(weight.value * slope) for weight, slope in inflow.own.items()]
    lines = _defined(view, neuron.total, " + ".join(terms))
    if neuron.output != neuron.total:
        first, *rest = _defined(view, neuron.output)
        lines.append(Row("value", first.symbol, " = ".join(x.text for x in (first, *rest))))
    return lines


def _backward(
    view: NeuronView, neuron: Neuron, readers: Sequence[tuple[Arrow, Neuron | None]]
) -> list[Row]:
    """Return ∂/∂y as the sum over the neurons that read y, and from it ∂/∂z."""
    gradient, output = view.graph.gradient(neuron.output), neuron.output
    terms, numbers, rest = [], [], gradient
    for arrow, reader in readers:
        if reader is not None:
            link, upstream = view.links[arrow], view.graph.gradient(reader.total)
            terms.append(f"{view.partial(reader.total.symbol)} · {write.after_dot(link.formula)}")
            numbers.append(product([upstream, link.slope]))
            rest -= upstream * link.slope
    if terms and not math.isclose(gradient - rest, gradient, rel_tol=1e-4, abs_tol=1e-12):
        terms.append("…")
        numbers.append(f"(others, sum = {number(rest)})")
    lines = equation(
        view.partial(output.symbol), *map(" + ".join, (terms, numbers)), number(gradient)
    )
    if neuron.total != output:
        formula, slope = view.activation_slope(neuron)
        result = number(view.graph.gradient(neuron.total))
        lines += equation(
            view.partial(neuron.total.symbol),
            f"{view.partial(output.symbol)} · {formula}",
            f"{product([gradient, slope])} = {result}",
        )
    return lines


def _weights(view: NeuronView, neuron: Neuron, arrows: Sequence[Arrow]) -> list[Row]:
    """Return the gradient of each weight of a neuron, one to a row."""
    graph, total, lines = view.graph, neuron.total, []
    own = list(view.inflows[neuron].own)[:CLICKABLE]
    weights = [*(view.links[arrow].weight for arrow in arrows), *own]
    upstream, slopes = graph.gradient(total), graph.row(total)
    for weight in weights:
        if weight is None or not weight.quantity.node.requires_grad:
            continue
        slope, gradient = float(slopes[weight.quantity][weight.index]), graph.gradient(weight)
        local = write.after_dot(slope_formula(graph, total, weight))
        formula, numbers = f"{view.partial(total.symbol)} · {local}", product([upstream, slope])
        if not math.isclose(upstream * slope, gradient, rel_tol=1e-4, abs_tol=1e-12):
            formula += " + …"  # other examples, or other places where the weight is used
            numbers += f" + (other uses, sum = {number(gradient - upstream * slope)})"
        text = f"{formula} = {numbers} = {number(gradient)}"
        lines.append(Row("value", view.partial(weight.symbol), text))
    return lines
