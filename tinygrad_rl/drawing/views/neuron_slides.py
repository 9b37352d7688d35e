"""Backpropagation as a lecture works it: neuron by neuron, and then that neuron's weights."""

from collections.abc import Iterator, Mapping

from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.chain_rule import gradient_equation, in_sum, use_of
from tinygrad_rl.derivation.forward import forward_equation
from tinygrad_rl.drawing.picture import Arrow, Box, Picture, Slide
from tinygrad_rl.drawing.views.network import Neuron
from tinygrad_rl.drawing.views.salience import Bank
from tinygrad_rl.drawing.views.view import CLICKABLE
from tinygrad_rl.drawing.views.wiring import Connection, Inflow
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.formula import Number, Partial, Sum, chained
from tinygrad_rl.typesetting.labels import write


def neuron_slides(
    graph: ElementGraph,
    picture: Picture,
    boxes: Mapping[Neuron | Bank, Box],
    inflows: Mapping[Neuron, Inflow],
    links: Mapping[Arrow, Connection],
) -> Iterator[Slide]:
    """Yield the slides of both passes over the boxes of the neuron view."""
    into, out_of = picture.arrows_by_box()
    for shown, box in boxes.items():
        if not into[box] and box.kind != "computed":
            continue
        if isinstance(shown, Bank):
            note = "The folded neurons are computed in the same way."
            yield Slide(False, shown.name, [], [box], into[box], note)
        else:
            equations = _forward(graph, shown, inflows[shown])
            yield Slide(False, write(shown.output.symbol), equations, [box], into[box])
    for neuron, box in reversed(list(boxes.items())):
        if isinstance(neuron, Bank) or box.gradient is None:
            continue
        total, output = neuron.total, neuron.output
        uses = [links[arrow].use for arrow in out_of[box] if arrow in links]
        equations = [gradient_equation(graph, output, uses)]
        if total != output:
            equations.append(gradient_equation(graph, total, [use_of(graph, total, output)]))
        title = write(Partial(graph.output.symbol, total.symbol))
        slopes = [arrow for arrow in out_of[box] if arrow.gradient is None]
        yield Slide(True, title, equations, [box, *slopes], out_of[box])

        weighted = [arrow for arrow in into[box] if arrow.gradient is not None]
        weights = [*(links[x].weight for x in weighted), *list(inflows[neuron].own)[:CLICKABLE]]
        if tracked := [w for w in weights if w and w.quantity.node.requires_grad]:
            equations = [gradient_equation(graph, w, [use_of(graph, w, total)]) for w in tracked]
            yield Slide(True, f"the weights of {write(total.symbol)}", equations, weighted, [box])


def _forward(graph: ElementGraph, neuron: Neuron, inflow: Inflow) -> list[Equation]:
    """Return the sum, with the numbers that the picture shows, and then the output."""
    total = forward_equation(graph, neuron.total)
    if inflow.adds_up_to(neuron.total.value):
        terms = [chained(Number(x.use.slope), Number(x.source.output.value)) for x in inflow.links]
        terms += [in_sum(bank.name, value) for bank, value in inflow.others.items()]
        terms += [Number(weight.value * slope) for weight, slope in inflow.own.items()]
        formula, _, value = total.right
        total = total._replace(right=[formula, Sum(tuple(terms)), value])
    if neuron.output == neuron.total:
        return [total]
    return [total, forward_equation(graph, neuron.output)]
