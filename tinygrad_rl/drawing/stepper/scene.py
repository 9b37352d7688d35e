"""A view as plain data for the front end: its picture, its steps and its derivations."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

from tinygrad_rl.derivation import Derivation
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.drawing.output.dot import graph_of
from tinygrad_rl.drawing.output.palette import INK
from tinygrad_rl.drawing.output.render import svg_of
from tinygrad_rl.drawing.picture import Arrow, Box, Picture, Slide
from tinygrad_rl.drawing.views.view import GraphView
from tinygrad_rl.trees import flatten
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.formula import Formula, Number, Sum

Data: TypeAlias = dict[str, Any]

#: The slopes that each of a page's many derivations follows back from one quantity.
_BUDGET = 50_000
#: Finite differences rerun the graph for each weight, so a page has them only up to this cost.
_MOST_CHECKED = 200_000
#: A typed answer may be off by this share of itself, and by this share of the terms that add up to
#: it, since the reader has only their first digits.
_ANSWER_TOLERANCE, _TERM_TOLERANCE = 0.01, 0.001
_ADVICE = "Inputs and weights are given. Press Next, or the right arrow key, to compute."


def _ids(parts: Iterable[Box | Arrow]) -> list[str]:
    return [part.id for part in parts]


def _size(term: Formula) -> float:
    numbers = flatten(term, lambda part: isinstance(part, Number))
    return math.prod(abs(x.value) for x in numbers if isinstance(x, Number))


def _accepted(equation: Equation) -> list[float] | None:
    """Return the least and the greatest answer that count as right, if it is one number."""
    *working, result = [side for side in equation.right if side]
    if not isinstance(result, Number):
        return None
    terms = working[-1].terms if working and isinstance(working[-1], Sum) else ()
    slack = _ANSWER_TOLERANCE * abs(result.value) + _TERM_TOLERANCE * sum(map(_size, terms))
    bounds = [float(result.value - slack), float(result.value + slack)]
    return bounds if all(map(math.isfinite, bounds)) else None


def step_of(view: GraphView, slide: Slide, phase: str | None = None) -> Data:
    """Return one step. The last side of each line is what practice mode asks for."""
    lines = [
        {
            "symbol": view.write(equation.left) if equation.left else "",
            "relation": equation.relation,
            "sides": equation.sides(view.write),
            "accepted": _accepted(equation),
        }
        for equation in slide.equations
    ]
    return {
        "phase": phase or ("Backward" if slide.backward else "Forward"),
        "title": slide.title,
        "note": slide.note,
        "lines": lines,
        "finds": _ids(slide.finds),
        "reads": _ids(slide.reads),
    }


def steps_of(view: GraphView) -> list[Data]:
    """Return the start, the forward pass and the backward pass."""
    slides = list(view.slides())
    computed = {part for slide in slides if not slide.backward for part in slide.finds}
    given = [box for box in view.picture.boxes if box not in computed]
    start = Slide(False, "The start", [], given, note=_ADVICE)
    return [step_of(view, slide) for slide in (start, *slides)]


def _paths_of(view: GraphView, derivation: Derivation) -> Data:
    number = view.write.number
    paths = [
        {"text": f"Path {count}: {number(path.value)}", "parts": _ids(view.parts_on([path]))}
        for count, path in enumerate(derivation.paths, 1)
    ]
    return {
        "parts": list(dict.fromkeys(part for path in paths for part in path["parts"])),
        "paths": paths if len(paths) > 1 else [],
    }


def _place(element: Element) -> tuple[Any, ...]:
    """Return what is the same for one number in every ``ElementGraph`` of its root."""
    return id(element.quantity.node), element.index


def _natural_order(element: Element) -> list[Any]:
    """Sort w_12 after w_2, and a layer's biases with the other biases."""
    letters = re.split(r"(\d+)", element.quantity.name)
    return [[int(x) if k % 2 else x for k, x in enumerate(letters)], element.index]


def weights_in(view: GraphView) -> list[tuple[Element, list[str]]]:
    """Return the numbers that a reader can choose, by name, each with the parts that show it."""
    found: dict[Any, tuple[Element, list[str]]] = {}
    for part, element in view.weights():
        found.setdefault(_place(element), (element, []))[1].append(part.id)
    if view.derivation is not None:
        found.setdefault(_place(view.derivation.variable), (view.derivation.variable, []))
    return sorted(found.values(), key=lambda entry: _natural_order(entry[0]))


def _without_highlight(picture: Picture) -> Picture:
    """On the page the reader chooses what is highlighted, so none is painted in."""

    def plain(part: Any) -> Any:
        lines = [dataclasses.replace(line, marked=False) for line in part.lines]
        return dataclasses.replace(part, lines=lines, highlighted=False)

    boxes, arrows = list(map(plain, picture.boxes)), list(map(plain, picture.arrows))
    return dataclasses.replace(picture, boxes=boxes, arrows=arrows, title=[])


def scene_of(view: GraphView, *, derive_all: bool = True) -> Data:
    """Return a view's picture and derivations. The lab needs only the chosen one's paths."""
    picture, weights, chosen = view.picture, [], None
    small = sum(node.size + 100 for node in view.graph.nodes) <= _MOST_CHECKED
    for count, (element, parts) in enumerate(weights_in(view)):
        weights.append({"label": view.write(element.symbol), "shownBy": parts})
        if view.derivation is not None and _place(view.derivation.variable) == _place(element):
            chosen, derivation = count, view.derivation
        elif derive_all:
            derivation = view.derive(element, budget=_BUDGET, check=small)
        else:
            continue
        weights[-1] |= _paths_of(view, derivation)
        if derive_all:
            weights[-1]["html"] = derivation.html(digits=view.digits)
    return {
        "title": f"Backpropagation from {view.write(view.output_symbol)}",
        "svg": svg_of(graph_of(_without_highlight(picture)).source, picture.tooltips()),
        "weights": weights,
        "chosen": chosen,
        "inks": INK,
        "plain": _ids(arrow for arrow in picture.arrows if arrow.bundle or arrow.stopped),
        "findings": _ids(box for box in picture.boxes if box.has_finding),
    }
