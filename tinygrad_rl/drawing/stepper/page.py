"""The stepper: one HTML file that holds the picture, every step and every derivation."""

import dataclasses
import html
import json
from collections.abc import Iterable
from string import Template
from typing import Any

from tinygrad_rl.derivation import Derivation
from tinygrad_rl.drawing.output.dot import graph_of
from tinygrad_rl.drawing.output.palette import INK
from tinygrad_rl.drawing.output.render import resource, svg_of
from tinygrad_rl.drawing.picture import Arrow, Box, Picture, Slide
from tinygrad_rl.drawing.views.view import GraphView
from tinygrad_rl.typesetting.labels import number, write
from tinygrad_rl.typesetting.line_breaking import equation_rows

#: The slopes that each of a page's many derivations follows back from one quantity.
_BUDGET = 50_000
#: Finite differences rerun the graph for each weight, so a page has them only up to this cost.
_MOST_CHECKED = 200_000
_PANEL_WIDTH = 54  # characters
_ADVICE = "Inputs and weights are given. Press Next, or the right arrow key, to compute."


def _ids(parts: Iterable[Box | Arrow]) -> list[str]:
    return [part.id for part in parts]


def _step(slide: Slide) -> dict[str, Any]:
    lines = [
        {"symbol": "" if k or not equation.left else write(equation.left), "text": row.text}
        for equation in slide.equations
        for k, row in enumerate(equation_rows(equation, write, _PANEL_WIDTH))
    ]
    return {
        "backward": slide.backward,
        "title": slide.title,
        "note": slide.note,
        "lines": lines,
        "finds": _ids(slide.finds),
        "reads": _ids(slide.reads),
    }


def _entry(view: GraphView, part: str | None, derivation: Derivation) -> dict[str, Any]:
    paths = [
        {"text": f"Path {count}: {number(path.value)}", "parts": _ids(view.parts_on([path]))}
        for count, path in enumerate(derivation.paths, 1)
    ]
    return {
        "part": part,
        "name": write(derivation.variable.symbol),
        "html": derivation.html(),
        "parts": list(dict.fromkeys(part for path in paths for part in path["parts"])),
        "paths": paths if len(paths) > 1 else [],
    }


def _weights(view: GraphView) -> tuple[list[dict[str, Any]], int | None]:
    """Return the derivation of each weight in the picture, and which one is highlighted."""
    derivations = {}
    if view.derivation is not None:
        variable = view.derivation.variable
        derivations[variable.quantity.node, variable.index] = view.derivation
    entries: list[dict[str, Any]] = []
    chosen = None
    small = sum(node.size + 100 for node in view.graph.nodes) <= _MOST_CHECKED
    for part, element in view.weights():
        key = element.quantity.node, element.index
        if key not in derivations:
            derivations[key] = view.derive(element, budget=_BUDGET, check=small)
        if chosen is None and derivations[key] is view.derivation:
            chosen = len(entries)
        entries.append(_entry(view, part.id, derivations[key]))
    if chosen is None and view.derivation is not None:
        chosen = len(entries)
        entries.append(_entry(view, None, view.derivation))
    return entries, chosen


def _without_highlight(picture: Picture) -> Picture:
    """On the page the reader chooses what is highlighted, so none is painted in."""

    def plain(part: Any) -> Any:
        lines = [dataclasses.replace(line, marked=False) for line in part.lines]
        return dataclasses.replace(part, lines=lines, highlighted=False)

    boxes, arrows = list(map(plain, picture.boxes)), list(map(plain, picture.arrows))
    return dataclasses.replace(picture, boxes=boxes, arrows=arrows, title=[])


def page_of(view: GraphView) -> str:
    """Return the page. It loads nothing, and computes no number."""
    picture = view.picture
    weights, chosen = _weights(view)
    slides = list(view.slides())
    computed = {part for slide in slides if not slide.backward for part in slide.finds}
    given = [box for box in picture.boxes if box not in computed]
    data = {
        "steps": list(map(_step, [Slide(False, "The start", [], given, note=_ADVICE), *slides])),
        "weights": weights,
        "chosen": chosen,
        "inks": INK,
        "plain": _ids(arrow for arrow in picture.arrows if arrow.bundle or arrow.stopped),
        "findings": _ids(box for box in picture.boxes if box.has_finding),
    }
    output = write(view.graph.quantities[view.graph.root].symbol)
    return Template(resource("stepper/page.html")).substitute(
        title=html.escape(f"Backpropagation from {output}"),
        style=resource("stepper/page.css"),
        script=resource("stepper/page.js"),
        svg=svg_of(graph_of(_without_highlight(picture)).source, picture.tooltips()),
        data=json.dumps(data).replace("<", "\\u003c"),  # a name may be </script>
    )
