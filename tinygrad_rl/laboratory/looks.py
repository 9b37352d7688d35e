"""The stepper's scene, with what the lab adds to it: values to edit, folds and the update."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.derivation import ElementGraph, explain
from tinygrad_rl.derivation.lookup import matches
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.drawing import draw
from tinygrad_rl.drawing.stepper.scene import Data, scene_of, step_of, steps_of, weights_in
from tinygrad_rl.drawing.views.salience import WHOLE
from tinygrad_rl.drawing.views.view import GraphView
from tinygrad_rl.errors import ArgumentError, LimitError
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


class LiveScene:
    """One picture of an experiment.

    Requests use the names of ``graph``, which are the same in every view. The reader types and
    reads those of the picture, which makes up its own for tensors that have none.
    """

    def __init__(
        self, experiment: Experiment, graph: ElementGraph, look: Look, chosen: Element | None
    ) -> None:
        self._experiment, self._graph, self._look, self._chosen = experiment, graph, look, chosen
        self._view, self._updated = _view(graph, look, chosen), experiment.updated()
        slides = experiment.update_slides(graph, chosen)
        self._cards = [step_of(self._view, slide, "Update") for slide in slides]
        self._symbols = {
            graph.quantities[node].name: quantity
            for node, quantity in self._view.graph.quantities.items()
            if node in graph.quantities
        }

    def label(self, element: Element) -> str:
        """Write an element of this or a later run as the picture does."""
        shown = self._symbols.get(element.quantity.name, element.quantity)
        shown = shown if shown.shape == element.quantity.shape else element.quantity
        return self._view.write(shown[element.index].symbol)

    @property
    def output_label(self) -> str:
        return self._view.write(self._view.output_symbol)

    def find(self, typed: str) -> str:
        """Return the name in requests of the number that the reader means."""
        named = [x for x in self._graph.quantities.values() if not x.invented]
        if not matches(list(self._view.graph.quantities.values()), typed) and matches(named, typed):
            return self._graph.find(typed).name  # the picture has left it out
        element = self._view.graph.find(typed)
        if (quantity := self._graph.quantities.get(element.quantity.node)) is None:
            raise ArgumentError(f"{element.name} is only a step. Find a weight or an input.")
        return quantity[element.index].name

    def picture(self, derive_all: bool) -> Data:
        """Return all of the scene that must show at once after an edit."""
        view, graph, can_edit = self._view, self._graph, self._experiment.can_edit
        advice = "" if derive_all else "Click a fold to see more."
        for note in view.picture.notes:
            note.text = re.sub(r"Raise max_\w+ to see more\.", advice, note.text)
        scene, write = scene_of(view, derive_all=derive_all), view.write
        elements = [graph.find((x.quantity.node, x.index)) for x, _ in weights_in(view)]
        inputs = [
            x.at(k)
            for x in graph.quantities.values()
            if can_edit(x.node) and not (x.node.requires_grad or x.invented or derive_all)
            for k in range(min(x.value.size, _MOST_LISTED))
        ]
        for element in inputs:
            if element not in elements:
                elements.append(element)
                scene["weights"].append({"label": write(element.symbol), "shownBy": []})
        for entry, element in zip(scene["weights"], elements, strict=True):
            new = self._updated.get(node := element.quantity.node)
            entry |= {
                "name": element.name,
                "editable": can_edit(node),
                "value": exactly(element.value),
                "reach": exactly(max(2.0, 2 * abs(element.value))),
                "gradient": write.number(graph.gradient(element)),
                "updated": "" if new is None else write.number(float(new[element.index])),
            }
        folds = {x.id: x.fold or _MORE for x in view.picture.boxes if x.fold or x.kind == "fold"}
        return scene | {"cards": self._cards, "hasTable": not self._cards, "folds": folds}

    def workings(self, scene: Data) -> Data:
        """Return the rest of a scene: its steps, and the text of the chosen derivation."""
        weights, view, chosen = list(scene["weights"]), self._view, self._chosen
        if chosen and view.derivation is not None:
            html = view.derivation.html(digits=view.digits)
            if self._look.view == "matrix" and chosen.quantity.node in self._updated:
                with contextlib.suppress(LimitError):  # the number's own derivation still stands
                    root, notation = self._graph.root, self._graph.notation
                    whole = explain(root, chosen.quantity.node, notation=notation)
                    html = f"{whole.html()}<hr>{html}"
            weights[scene["chosen"]] = weights[scene["chosen"]] | {"html": html}
        return {"steps": steps_of(view) + self._cards, "weights": weights}
