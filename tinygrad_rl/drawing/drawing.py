"""``draw``, and the picture that it returns."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import graphviz

from tinygrad_rl.arguments import flag, whole
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.elements import nodes_of_all, picked_from
from tinygrad_rl.derivation.levels import Opened
from tinygrad_rl.derivation.notation import Notation
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.blanks import blank_out
from tinygrad_rl.drawing.builds import as_one_pdf, sources_of_steps
from tinygrad_rl.drawing.layout.columns import arrange
from tinygrad_rl.drawing.layout.wrapping import wrap
from tinygrad_rl.drawing.output.dot import graph_of
from tinygrad_rl.drawing.output.render import fitted_to_cell, render, svg_of
from tinygrad_rl.drawing.stepper.page import page_of
from tinygrad_rl.drawing.views.network import graph_of_neurons
from tinygrad_rl.drawing.views.neurons import NeuronView
from tinygrad_rl.drawing.views.operations import OperationsView
from tinygrad_rl.drawing.views.view import GraphView, Options
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.state.recording import recorded, refuse_torch

FORMATS = (".svg", ".png", ".pdf", ".dot", ".html")
VIEWS = ("ops", "matrix", "neurons")


def _view_of(outputs: Sequence[Tensor], options: Options) -> GraphView:
    if options.view != "neurons":
        return OperationsView(outputs, options)
    graph = graph_of_neurons(outputs, options.notation, options.highlighted_tensors())
    return NeuronView(graph, options)


class Drawing:
    """A picture of a graph. It shows itself in Jupyter, and ``save`` writes it to a file."""

    def __init__(self, outputs: Sequence[Tensor], options: Options) -> None:
        self._outputs, self._options = outputs, options
        #: What is shown, for the pages that are built on a drawing.
        self.view = view = _view_of(outputs, options)
        if not options.answers:
            blank_out(view.picture)
        (arrange if view.picture.columns else wrap)(view.picture)

    @cached_property
    def graph(self) -> graphviz.Digraph:
        """The picture as a ``graphviz.Digraph``. Changes to it show in all formats but the page."""
        return graph_of(self.view.picture)

    @property
    def source(self) -> str:
        """The picture in the DOT language."""
        return str(self.graph.source)

    def svg(self) -> str:
        """Return the picture as an ``<svg>`` element."""
        return svg_of(self.source, self.view.picture.tooltips())

    def html(self) -> str:
        """Return a page that steps through the forward and the backward pass.

        Without answers, the page holds the picture alone.
        """
        if not self._options.answers:
            return f'<!doctype html>\n<meta charset="utf-8">\n<title>Exercise</title>\n{self.svg()}'
        return page_of(self.view)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a .svg, .png, .pdf, .dot or .html file, and return its path."""
        file = Path(path).expanduser()
        match file.suffix.lower():
            case ".svg":
                content = self.svg().encode()
            case ".html":
                content = self.html().encode()
            case ".dot":
                content = self.source.encode()
            case ".png" | ".pdf" as suffix:
                content = render(self.source, suffix[1:])
            case _:
                raise ArgumentError(
                    f"Cannot tell the format of {file.name!r}. End it with {', '.join(FORMATS)}."
                )
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return file

    def save_steps(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write each step as a page of a .pdf, or as name-01.png and so on. Return the paths."""
        file = Path(path).expanduser()
        if not self._options.answers:
            raise ArgumentError("The steps show the answers. Save those of the picture with them.")
        match file.suffix.lower():
            case ".pdf":
                contents = {file: as_one_pdf(sources_of_steps(self.view))}
            case ".png":
                images = [render(source, "png") for source in sources_of_steps(self.view)]
                places = max(len(str(len(images))), 2)
                contents = {
                    file.with_stem(f"{file.stem}-{count:0{places}}"): image
                    for count, image in enumerate(images, 1)
                }
            case _:
                raise ArgumentError(f"Steps are saved as .pdf or .png, and got {file.name!r}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        for target, content in contents.items():
            target.write_bytes(content)
        return list(contents)

    def without_answers(self) -> "Drawing":
        """Return the same as an exercise: what is given stays, and the rest becomes blanks."""
        # A highlight shows the largest paths, and a finding says which gradients are 0.
        options = dataclasses.replace(self._options, answers=False, highlight=None, findings=())
        options = dataclasses.replace(options, digits=self.view.digits)  # grids would have fewer
        return Drawing(self._outputs, options)

    def opening(self, name: str) -> "Drawing":
        """Return this picture with one more call or fold opened."""
        opened = (*self._opened(), name)
        return Drawing(self._outputs, dataclasses.replace(self._options, opened=opened))

    def closing(self, name: str) -> "Drawing":
        """Return this picture with a call or fold closed again, and all that was opened in it."""
        paths = [box.within for box in self.view.picture.boxes if name in box.within]
        inner = {name, *(x for path in paths for x in path[path.index(name) :])}
        opened = tuple(x for x in self._opened() if x not in inner)
        return Drawing(self._outputs, dataclasses.replace(self._options, opened=opened))

    def _opened(self) -> Iterable[str]:
        if self._options.opened is True:
            return dict.fromkeys(name for box in self.view.picture.boxes for name in box.within)
        return self._options.opened

    def _repr_svg_(self) -> str:
        return fitted_to_cell(self.svg())

    def __repr__(self) -> str:
        picture = self.view.picture
        return (
            f"<Drawing of {len(picture.boxes)} boxes and {len(picture.arrows)} arrows; "
            'write it with .save("graph.svg")>'
        )


def _listed(findings: Any) -> list[Finding]:
    if findings is None:
        return []
    listed = list(findings) if isinstance(findings, Iterable) else [findings]
    if not all(isinstance(finding, Finding) for finding in listed):
        raise ArgumentError(f"findings must be what tg.diagnose returns, and got {findings!r}.")
    return listed


def _outputs(given: Any) -> list[Tensor]:
    """Return the tensors to draw. The first is the one whose gradients are shown."""
    several = isinstance(given, (list, tuple, dict)) and len(given) > 0
    outputs = list(given.values() if isinstance(given, dict) else given) if several else [given]
    for output in outputs:
        if not isinstance(output, Tensor):
            refuse_torch(output, "draw")
            raise ArgumentError(
                f"draw needs a Tensor, and got {type(output).__name__}. Give it a result, such as "
                "a loss or net(x)[0], a list of results, or a function that returns them."
            )
    return list(dict.fromkeys(outputs))


def draw(
    output: Any,
    view: str = "ops",
    highlight: Any = None,
    *,
    findings: Iterable[Finding] | Finding | None = None,
    notation: str | Notation = "yang-ying",
    digits: int | None = None,
    gradients: bool = True,
    true_gradient: bool = False,
    opened: bool | str | Collection[str] = (),
    example: int | None = None,
    max_nodes: int = 30,
    max_neurons: int | None = None,
    max_layers: int = 7,
) -> Drawing:
    """Draw how a tensor was computed, with values and gradients. Nothing is changed.

    ``output`` may be several tensors, or a function of no arguments. Then what ``no_grad`` and
    constants computed is drawn too, and ``true_gradient`` adds the gradient through the stops.

    ``view="ops"`` has a box for each operation or call, and ``view="matrix"`` for each named
    tensor. Calls whose names are in ``opened`` show their insides, and a graph of more than
    ``max_nodes`` is folded. ``view="neurons"`` has a box for each neuron, for one ``example`` of a
    batch. It keeps ``max_neurons`` of each layer (by default all of up to 8, and else 3) and
    ``max_layers`` columns. ``highlight`` takes what ``explain`` takes, and ``findings`` what
    ``diagnose`` returns.

    >>> x = Tensor(3.0, requires_grad=True, name="x")
    >>> "∂y/∂x" in draw((x * x).named("y")).source
    True
    """
    if view not in VIEWS:
        raise ArgumentError(f'Unknown view {view!r}. Use "matrix", "ops" or "neurons".')
    options = Options(
        view=view,
        highlight=highlight,
        findings=_listed(findings),
        notation=notation,
        digits=None if digits is None else whole("digits", digits),
        gradients=flag("gradients", gradients),
        true_gradient=flag("true_gradient", true_gradient),
        opened=opened is True or Opened(opened).names,
        example=example,
        max_nodes=whole("max_nodes", max_nodes, 5),
        max_neurons=None if max_neurons is None else whole("max_neurons", max_neurons),
        max_layers=whole("max_layers", max_layers, 3),
    )
    outputs = _outputs(recorded(output, "draw"))
    if highlight is not None:
        highlight = picked_from(highlight, set(nodes_of_all(outputs)))
        options = dataclasses.replace(options, highlight=highlight)
    if options.findings and not {x.node for x in options.findings} <= set(nodes_of_all(outputs)):
        raise ArgumentError(
            "These findings are about another graph. Draw the one that was diagnosed: "
            "tg.draw(findings.root, findings=findings)."
        )
    if true_gradient and any(x.stopped and not x.op for x in nodes_of_all(outputs)):
        raise ArgumentError(
            "The true gradient needs what lies behind the stop, and a Tensor's graph ends there. "
            "Give draw the function that computes it: tg.draw(lambda: loss(), true_gradient=True)."
        )
    return Drawing(outputs, options)
