"""Backpropagation step by step: each box's formula, and then what its readers send back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.forward import values_of
from tinygrad_rl.drawing.picture import Box, Picture, Slide
from tinygrad_rl.drawing.views.node_groups import NodeGroup
from tinygrad_rl.drawing.views.tensor_steps import StepEdge, StepGraph, as_typed
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.formula import Formula, Number, Partial, Sum, Words, chained
from tinygrad_rl.typesetting.labels import summary, write

_MOST_NUMBERS = 16


def step_slides(
    steps: StepGraph, picture: Picture, boxes: Mapping[NodeGroup, Box]
) -> Iterator[Slide]:
    """Yield the slides of both passes over the boxes of the operations or matrix view."""
    into, out_of = picture.arrows_by_box()
    for group, box in boxes.items():
        if (node := group.nodes[-1]).op is not None:
            title = box.lines[0].text if group.is_fold else write(steps.symbol(node))
            note = f"Folded: {group.contents()}." if group.is_fold else ""
            equations = [_forward(steps, group, result) for result in steps.results(group)]
            yield Slide(False, title, equations, [box], into[box], note)
    for group, box in reversed(list(boxes.items())):
        if box.gradient is None:
            continue
        equations = []
        for node in filter(steps.graph.gradients.__contains__, steps.results(group)):
            uses = [link for link in steps.links if link.source is node]
            sides = [
                *backward_sides(steps, node, uses),
                _in_a_row(steps.as_written(node, steps.graph.gradients[node])),
            ]
            equations.append(Equation(_partial(steps, node), sides))
        title = write(_partial(steps, group.nodes[-1]))
        yield Slide(True, title, equations, [box, *out_of[box]])


def _in_a_row(array: Any) -> Formula:
    if np.size(array) in range(1, _MOST_NUMBERS + 1) and max(np.shape(array), default=0) <= 6:
        return values_of(array)
    return Words(", and ".join(summary(array)))


def _partial(steps: StepGraph, node: Tensor) -> Partial:
    return Partial(steps.symbol(steps.graph.root), steps.symbol(node))


def _forward(steps: StepGraph, group: NodeGroup, node: Tensor) -> Equation:
    sides = [steps.formula(node)]
    if not (group.reason or node.params) and all(np.size(x) == 1 for x in node.saved):
        sides.append(as_typed(node, list(map(_in_a_row, node.saved))))
    return Equation(steps.symbol(node), [*sides, _in_a_row(steps.value(node))])


def backward_sides(
    steps: StepGraph, node: Tensor, links: Sequence[StepEdge]
) -> list[Formula | None]:
    """Return a gradient as the sum of what its readers send back, and that sum in numbers."""
    gradients = steps.graph.gradients
    terms: list[Formula] = []
    numbers: list[Formula] = []
    for link in links:
        if (reader := link.reader.nodes[-1]) not in gradients or not reader.requires_grad:
            continue
        whose = Words(f"what {write(steps.symbol(reader))} sends back")
        terms.append(steps.rule(link, _partial(steps, reader)) or whose)
        if (slope := steps.slope(link)) is not None:
            upstream = gradients[reader].item()
            left_out = math.isnan(upstream * slope) and not np.isnan(gradients[node]).any()
            product = chained(Number(upstream), Number(slope))
            numbers.append(Words("0 (left out)") if left_out else product)
    group = steps.group_of[node]
    if any(x is node for later in group.nodes for x in later.inputs):  # one of several results
        terms.append(Words("what the rest of its call sends back"))
    worked = numbers if len(numbers) == len(terms) else []
    return [Sum(tuple(side)) if side else None for side in (terms, worked)]
