"""``draw``, and the picture that it returns."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import graphviz

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.elements import tensor_and_index
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.layout.columns import arrange
from tinygrad_rl.drawing.layout.wrapping import wrap
from tinygrad_rl.drawing.output.dot import graph_of
from tinygrad_rl.drawing.output.render import render, svg_of
from tinygrad_rl.drawing.stepper.page import page_of
from tinygrad_rl.drawing.views.network import graph_of_neurons
from tinygrad_rl.drawing.views.neurons import NeuronView
from tinygrad_rl.drawing.views.operations import OperationsView
from tinygrad_rl.drawing.views.view import GraphView
from tinygrad_rl.errors import ArgumentError

FORMATS = (".svg", ".png", ".pdf", ".dot", ".html")


class Drawing:
    """A picture of a graph. It shows itself in Jupyter, and ``save`` writes it to a file."""

    def __init__(self, view: GraphView) -> None:
        self._view = view
        (arrange if view.picture.columns else wrap)(view.picture)
        #: The picture as a ``graphviz.Digraph``. Changes to it show in all formats but the page.
        self.graph: graphviz.Digraph = graph_of(view.picture)

    @property
    def source(self) -> str:
        """The picture in the DOT language."""
        return str(self.graph.source)

    def svg(self) -> str:
        """Return the picture as an ``<svg>`` element."""
        return svg_of(self.source, self._view.picture.tooltips())

    def html(self) -> str:
        """Return a page that steps through the forward and the backward pass."""
        return page_of(self._view)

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

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        picture = self._view.picture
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


def draw(
    output: Tensor,
    view: str = "ops",
    highlight: Any = None,
    *,
    findings: Iterable[Finding] | Finding | None = None,
    notation: str = "yang-ying",
    example: int | None = None,
    max_nodes: int = 30,
    max_neurons: int | None = None,
    max_layers: int = 7,
) -> Drawing:
    """Draw how a tensor was computed, with values and gradients. Nothing is changed.

    ``view="ops"`` has a box for each operation, and folds a graph of more than ``max_nodes``.
    ``view="neurons"`` has a box for each neuron, for one ``example`` of a batch. It keeps
    ``max_neurons`` of each layer (by default all of up to 8, and else 3) and ``max_layers``
    columns. ``highlight`` takes what ``explain`` takes, and ``findings`` what ``diagnose`` returns.

    >>> x = Tensor(3.0, requires_grad=True, name="x")
    >>> "∂y/∂x" in draw((x * x).named("y")).source
    True
    """
    if not isinstance(output, Tensor):
        raise ArgumentError(
            f"draw needs a Tensor, and got {type(output).__name__}. Give it a result, such as a "
            "loss or net(x)[0]."
        )
    if view not in ("ops", "neurons"):
        raise ArgumentError(f'Unknown view {view!r}. Use "ops" or "neurons".')
    max_nodes, max_layers = whole("max_nodes", max_nodes, 5), whole("max_layers", max_layers, 3)
    max_neurons = None if max_neurons is None else whole("max_neurons", max_neurons)
    marks = _listed(findings)
    nodes = nodes_of(output)
    if marks and not {finding.node for finding in marks} <= set(nodes):
        raise ArgumentError(
            "These findings are about another graph. Draw the one that was diagnosed: "
            "tg.draw(findings.root, findings=findings)."
        )
    if view == "ops":
        tracked = [node for node in nodes if node.requires_grad]
        graph = ElementGraph(output, notation=notation, keep=tracked)
        return Drawing(OperationsView(graph, highlight, marks, max_nodes))
    by_tensor = highlight is not None and not isinstance(highlight, str)
    graph = graph_of_neurons(
        nodes, notation, {tensor_and_index(highlight)[0]} if by_tensor else set()
    )
    return Drawing(NeuronView(graph, highlight, marks, example, max_neurons, max_layers))
