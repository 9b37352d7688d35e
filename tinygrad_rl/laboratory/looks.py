"""The stepper's scene, with what the lab adds to it: values to edit, folds and the update."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.derivation import ElementGraph, explain
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.drawing import draw
from tinygrad_rl.drawing.stepper.scene import Data, scene_of, step_of, steps_of, weights_in
from tinygrad_rl.drawing.views.salience import WHOLE
from tinygrad_rl.drawing.views.view import GraphView
from tinygrad_rl.errors import LimitError
from tinygrad_rl.laboratory.experiment import Experiment

VIEWS = {"neurons": "Neurons", "ops": "Operations", "matrix": "Matrices"}
#: The fold of all that has no name of its own. Each opening doubles how much the picture shows.
_MORE = "…"
_MOST_LISTED = 12  # numbers of an input that the picture does not offer


@dataclass(frozen=True)
class Look:
    """How the reader looks at the graph: the view, the chosen number and the open folds."""

    view: str
    chosen: str | None
    opened: tuple[str, ...] = ()


def exactly(value: float) -> str:
    """Write a number for a field: as it was typed, if that was short."""
    return f"{value:.5g}"


def first_weight(graph: ElementGraph) -> Element | None:
    """Return the number with the largest gradient in the first tensor of weights."""
    leaves = [x for x in graph.quantities.values() if x.node.op is None and x.value.size]
    first = min(
        (x for x in leaves if x.node.requires_grad and x.node in graph.gradients),
        key=lambda x: (x.role != "w", not isinstance(x.node, Parameter)),
        default=None,
    )
    return first.at(int(np.abs(graph.gradient(first)).argmax())) if first else None


def _view(graph: ElementGraph, look: Look, chosen: Element | None) -> GraphView:
    highlight: Any = chosen and chosen.name
    if chosen and (chosen.quantity.invented or not chosen.quantity.role):
        # Each view makes up its own names, and leaves out some constants.
        highlight = chosen.quantity.node, chosen.index
    times = 2 ** look.opened.count(_MORE)
    more: Any = {
        "max_neurons": WHOLE * times // 2,
        "max_layers": 7 * times,
        "max_nodes": 30 * times,
    }
    return draw(
        graph.root,
        look.view,
        highlight,
        notation=graph.notation,
        opened=[name for name in look.opened if name != _MORE],
        **more if times > 1 else {},
    ).view


def live_scene(
    experiment: Experiment,
    graph: ElementGraph,
    look: Look,
    chosen: Element | None,
    derive_all: bool,
) -> tuple[Data, Callable[[], list[Data]]]:
    """Return a scene, and what works out its steps. ``graph`` gives the names in requests."""
    view, updated = _view(graph, look, chosen), experiment.updated()
    advice = "" if derive_all else "Click a fold to see more."
    for note in view.picture.notes:
        note.text = re.sub(r"Raise max_\w+ to see more\.", advice, note.text)
    scene, write = scene_of(view, derive_all=derive_all), view.write
    elements = [graph.find((x.quantity.node, x.index)) for x, _ in weights_in(view)]
    inputs = [
        x.at(k)
        for x in graph.quantities.values()
        if experiment.can_edit(x.node) and not (x.node.requires_grad or x.invented or derive_all)
        for k in range(min(x.value.size, _MOST_LISTED))
    ]
    for element in inputs:
        if element not in elements:
            elements.append(element)
            scene["weights"].append({"label": write(element.symbol), "shownBy": []})
    for entry, element in zip(scene["weights"], elements, strict=True):
        node = element.quantity.node
        entry |= {
            "name": element.name,
            "editable": experiment.can_edit(node),
            "value": exactly(element.value),
            "reach": exactly(max(2.0, 2 * abs(element.value))),
            "gradient": write.number(graph.gradient(element)),
            "updated": write.number(float(updated[node][element.index])) if node in updated else "",
        }
    if look.view == "matrix" and chosen and chosen.quantity.node in updated:
        with contextlib.suppress(LimitError):  # the chosen number's own derivation still stands
            whole = explain(graph.root, chosen.quantity.node, notation=graph.notation)
            entry = scene["weights"][scene["chosen"]]
            entry["html"] = f"{whole.html()}<hr>{entry['html']}"
    cards = [step_of(view, slide, "Update") for slide in experiment.update_slides(graph, chosen)]
    folds = {x.id: x.fold or _MORE for x in view.picture.boxes if x.fold or x.kind == "fold"}
    scene |= {"cards": cards, "hasTable": not cards, "folds": folds}
    return scene, lambda: steps_of(view) + cards
