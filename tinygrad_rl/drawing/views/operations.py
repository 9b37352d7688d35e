"""The operations view: a box for each node, or for each fold of a large graph."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import dependents_of, sources_of
from tinygrad_rl.derivation import Derivation, ElementGraph
from tinygrad_rl.derivation.chain_rule import gradient_equation, use_of
from tinygrad_rl.derivation.paths import Path
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.derivation.whole_tensors import call_formula, vjp_formula
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.picture import (
    MOST_BOXES,
    Arrow,
    Box,
    Picture,
    Role,
    Row,
    Slide,
    refuse_past,
)
from tinygrad_rl.drawing.views.folding import Group, fold
from tinygrad_rl.drawing.views.view import CLICKABLE, SHOWN_PATHS, GraphView
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.formula import Formula, Number, Partial, Sum, Symbol, Words
from tinygrad_rl.typesetting.labels import counted, is_listed, number, summary, write

_MOST_KEPT_FINDINGS = 4


def _rows(role: Role, symbol: str, array: Any) -> list[Row]:
    first, *more = summary(array)
    return [Row(role, symbol, first), *(Row(role, "", row, continues=True) for row in more)]


def _in_a_row(array: Any) -> Formula:
    if np.ndim(array) == 0:
        return Number(float(array))
    return Words((" " if is_listed(array) else ", and ").join(summary(array)))


class OperationsView(GraphView):
    """Every operation with its value and gradient, and each slope that is one number."""

    def __init__(
        self, graph: ElementGraph, highlight: Any, findings: Sequence[Finding], max_nodes: int
    ) -> None:
        refuse_past(MOST_BOXES, min(max_nodes, len(graph.nodes)), "nodes", "max_nodes")
        self.graph, self.picture = graph, Picture()
        keep = {graph.root, *(finding.node for finding in findings[:_MOST_KEPT_FINDINGS])}
        if highlight is not None:
            self.derivation = self.derive(graph.find(highlight))
            keep.add(self.derivation.variable.quantity.node)
        self._gradients = graph.gradients if self.has_gradients else {}
        self._constants: dict[Tensor, Symbol] = {}
        groups = fold(graph.nodes, keep, max_nodes)
        self._groups = {self._box(group): group for group in groups}
        self._box_of = {node: box for box, group in self._groups.items() for node in group.nodes}
        self._connect()
        self._say_what_was_folded(groups)
        self.annotate(findings)

    def _symbol(self, node: Tensor) -> Symbol:
        if node is self.graph.root and self.has_gradients:
            return self.graph.output.symbol
        if node in self.graph.quantities:
            return self.graph.quantities[node].symbol
        return self._constants.setdefault(node, Symbol("const", (len(self._constants) + 1,)))

    def _name(self, node: Tensor) -> str:
        return write(self._symbol(node))

    def _value(self, node: Tensor) -> Any:
        return self.graph.quantities[node].value if node in self.graph.quantities else node.data

    def _gradient(self, node: Tensor) -> Any:
        return self._gradients.get(node) if node.requires_grad else None

    def _operands(self, node: Tensor) -> list[Formula]:
        return [self._symbol(x) if isinstance(x, Tensor) else _in_a_row(x) for x in node.inputs]

    def _box(self, group: Group) -> Box:
        """Add the box of a group. A fold shows the numbers of its last operation."""
        node = group.nodes[-1]
        if group.reason == "leaves":
            names = f"{self._name(group.nodes[0])} … {self._name(node)}"
            heading = Row("name", "", f"{len(group.nodes):,} leaves", bold=True)
            return self.picture.box([heading, Row("note", "", names)], "fold")
        name, value = self._name(node), self._value(node)
        if group.reason:
            heading = Row("name", "", self._heading(group), bold=True)
            box = self.picture.box([heading, Row("note", "", group.contents())], "fold")
        elif node.op:
            call = write(call_formula(node, self._operands(node)))
            box = self.picture.box([Row("name", "", call, bold=True)])
        else:
            box = self.picture.box([], "leaf" if node.requires_grad else "constant")
        box.lines += _rows("value", name, value)
        box.lines[0].bold, box.is_output = True, node is self.graph.root
        if (gradient := self._gradient(node)) is not None and node.size:
            box.lines += _rows("gradient", self.partial(self._symbol(node)), gradient)
            box.signed = node.size == 1
            box.gradient = float(gradient.item() if box.signed else np.abs(gradient).max())
        if node.ndim:
            box.lines.append(Row("note", "", f"shape {node.shape}"))
        if node.stopped:
            box.lines.append(Row("note", "", f"gradient stopped: {node.stopped}", bold=True))
        return box

    def _heading(self, group: Group) -> str:
        if group.reason == "layer":
            last = self.graph.quantities[group.nodes[-1]]
            assert last.scope is not None
            return f"{last.symbol.scope or last.scope.name or last.scope.kind}, layer {last.layer}"
        if module := group.module:
            return f"{module.name}: {module.kind}" if module.name else module.kind
        if group.reason == "repetition":
            return f"repeated {group.repeats:,} times"
        return counted(sum(node.op is not None for node in group.nodes), "operation")

    def _connect(self) -> None:
        links: dict[tuple[Box, Box], Tensor] = {}
        for head, group in self._groups.items():
            for node in group.nodes:
                for source in sources_of(node):
                    if (tail := self._box_of[source]) is not head:
                        links[tail, head] = source
        for (tail, head), source in links.items():
            arrow = self.picture.arrow(tail, head)
            arrow.stopped = source.stopped is not None
            node = self._groups[head].nodes[-1]
            single = source.size == node.size == 1 and "fold" not in (tail.kind, head.kind)
            if single and source.requires_grad:
                slope = self.graph.slope(self._element(node), self._element(source))
                text = f"({number(slope)})" if slope < 0 else number(slope)
                arrow.lines = [Row("gradient", "", f"× {text}")]

    def _element(self, node: Tensor) -> Element:
        return self.graph.quantities[node].at(0)

    def _say_what_was_folded(self, groups: Sequence[Group]) -> None:
        if any(arrow.lines for arrow in self.picture.arrows):
            self.picture.note("On an arrow: the local derivative, which multiplies the gradient.")
        ways = {
            "layer": "by layer",
            "module": "by module",
            "repetition": "by repetition",
            "stretch": "by order of computing",
            "leaves": "as leaves",
        }
        folded = {
            way: sum(len(g.nodes) for g in groups if g.reason == r) for r, way in ways.items()
        }
        if parts := [f"{count:,} {way}" for way, count in folded.items() if count]:
            self.picture.note(
                f"Of {len(self.graph.nodes):,} nodes, the double frames fold {', '.join(parts)}. "
                "Raise max_nodes to see more."
            )

    @cached_property
    def _named_graph(self) -> ElementGraph:
        """The graph as ``explain`` sees it, where unnamed steps fold into one factor."""
        if any(node.op and node.name for node in self.graph.nodes):
            return ElementGraph(self.graph.root, notation=self.graph.notation)
        return self.graph

    def derive(self, element: Element, **options: Any) -> Derivation:
        node = element.quantity.node
        graph = self.graph if node.op and element.quantity.invented else self._named_graph
        return Derivation(graph, (node, element.index), paths=SHOWN_PATHS, **options)

    def parts_on(self, paths: Sequence[Path]) -> list[Box | Arrow]:
        if not paths:
            return []
        # A path names only its quantities. The unnamed steps between them are on it too.
        quantities = {element.quantity.node for path in paths for element in path.elements}
        after = dependents_of(self.graph.root, [paths[0].elements[-1].quantity.node])
        nodes, unvisited = {self.graph.root}, [self.graph.root]
        while unvisited:
            for source in sources_of(unvisited.pop()):
                passable = source in quantities or source not in self._named_graph.quantities
                if passable and source in after and source not in nodes:
                    nodes.add(source)
                    unvisited.append(source)
        boxes = dict.fromkeys(self._box_of[node] for node in self.graph.nodes if node in nodes)
        return [*boxes, *(a for a in self.picture.arrows if a.tail in boxes and a.head in boxes)]

    def boxes_for(self, finding: Finding) -> list[Box]:
        return [self._box_of[finding.node]]

    def weights(self) -> Iterator[tuple[Box | Arrow, Element]]:
        for box, group in self._groups.items():
            leaves = [node for node in group.nodes if node.op is None and node in self._gradients]
            leaves = [leaf for leaf in leaves if leaf.requires_grad][:CLICKABLE]
            for leaf in leaves:
                sizes = np.abs(self._gradients[leaf]).ravel()
                most = min(CLICKABLE // len(leaves), sizes.size)
                for flat in np.sort(np.argpartition(-sizes, most - 1)[:most]):
                    yield box, self.graph.quantities[leaf].at(flat)

    def slides(self) -> Iterator[Slide]:
        into, out_of = self.picture.arrows_by_box()
        for box, group in self._groups.items():
            if (node := group.nodes[-1]).op is not None:
                title = self._heading(group) if group.reason else self._name(node)
                note = f"Folded: {group.contents()}. The last is:" if group.reason else ""
                yield Slide(False, title, [self._forward(node)], [box], into[box], note)
        for box, group in reversed(self._groups.items()):
            if box.gradient is not None:
                node, arrows = group.nodes[-1], out_of[box]
                title = self.partial(self._symbol(node))
                yield Slide(True, title, [self._backward(node, arrows)], [box, *arrows])

    def _forward(self, node: Tensor) -> Equation:
        steps = [call_formula(node, self._operands(node))]
        if all(map(is_listed, node.saved)):
            steps.append(call_formula(node, list(map(_in_a_row, node.saved))))
        return Equation(self._symbol(node), [*steps, _in_a_row(self._value(node))])

    def _backward(self, node: Tensor, arrows: Sequence[Arrow]) -> Equation:
        """Return a node's gradient as the sum of what each of its readers sends back."""
        graph, readers = self.graph, {a: self._groups[a.head].nodes[-1] for a in arrows}
        readers = {a: x for a, x in readers.items() if self._gradient(x) is not None}
        if node.size == 1 and all(arrow.lines for arrow in readers):  # single numbers throughout
            element = self._element(node)
            uses = [use_of(graph, element, self._element(x)) for x in readers.values()]
            return gradient_equation(graph, element, uses, lambda x: self._symbol(x.quantity.node))
        terms: list[Formula] = []
        for arrow, reader in readers.items():
            if arrow.head.kind == "fold":
                terms.append(Words(f"what “{arrow.head.lines[0]}” sends back"))
                continue
            g, operands = Partial(graph.output.symbol, self._symbol(reader)), self._operands(reader)
            positions = (k for k, source in enumerate(reader.inputs) if source is node)
            terms += [vjp_formula(reader, k, operands, g) for k in positions]
        sides = [Sum(tuple(terms)) if terms else None, _in_a_row(self._gradient(node))]
        return Equation(Partial(graph.output.symbol, self._symbol(node)), sides)
