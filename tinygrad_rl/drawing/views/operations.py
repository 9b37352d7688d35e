"""The operations view and the matrix view: a box for each step, and an arrow with its rule."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import dependents_of, sources_of
from tinygrad_rl.derivation import Derivation, ElementGraph
from tinygrad_rl.derivation.paths import Path
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.derivation.questions import is_given
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.grids import grid_of
from tinygrad_rl.drawing.layout.aside import set_weights_aside
from tinygrad_rl.drawing.picture import Arrow, Box, BoxKind, Role, Row, Slide
from tinygrad_rl.drawing.views.node_groups import NodeGroup
from tinygrad_rl.drawing.views.step_slides import backward_sides, step_slides
from tinygrad_rl.drawing.views.tensor_steps import StepEdge, StepGraph
from tinygrad_rl.drawing.views.view import (
    CLICKABLE,
    SHOWN_PATHS,
    GraphView,
    Options,
    fitted,
    flows_along,
)
from tinygrad_rl.drawing.views.workings import heading_of, workings_of
from tinygrad_rl.typesetting.formula import Formula, Symbol, symbols_in
from tinygrad_rl.typesetting.labels import LabelStyle, summary

_MOST_KEPT_FINDINGS = 4
_MOST_LISTED = 5  # rows of a title, or items in a note
#: The characters in a row of a rule. Indices are narrow, and leave few places to break.
_RULE_WIDTH, _INDEXED_RULE = 26, 38
#: A longer rule stands below the picture. One longer still is left out: its call reads better open.
_LONGEST_RULE, _LONGEST_FOOTNOTE = 64, 160
_FOLDED = {
    "layer": "by layer",
    "module": "by module",
    "repetition": "by repetition",
    "stretch": "by order of computing",
    "leaves": "as leaves",
}


class OperationsView(GraphView):
    """Every step with its value and gradient. In the matrix view, a step is a whole formula."""

    def __init__(self, outputs: Sequence[Tensor], options: Options) -> None:
        keep = {finding.node for finding in options.findings[:_MOST_KEPT_FINDINGS]}
        keep |= options.highlighted_tensors()
        self.steps = StepGraph(outputs, options, keep)
        super().__init__(self.steps.graph, options)
        if (chosen := self.find_highlight()) is not None:
            node = (chosen if isinstance(chosen, Quantity) else chosen.quantity).node
            if node not in self.steps.shown or self.steps.group_of[node].is_fold:
                self.steps = StepGraph(outputs, options, keep | {node})
                self.graph = self.steps.graph
            quantity = self.graph.quantities.get(node)
            if isinstance(chosen, Quantity):
                self.whole = quantity or chosen
            else:
                self.derivation = self.derive(quantity[chosen.index] if quantity else chosen)
        self._outputs = set(outputs)
        self._gradients = self.graph.gradients if self.has_gradients else {}
        #: The formulas in each box, and on the arrows into it.
        self._formulas: dict[Box, list[Formula]] = defaultdict(list)
        self._long_rules: list[str] = []
        self.boxes = {group: self._box(group) for group in self.steps.groups}
        self.links: dict[Arrow, StepEdge] = {}
        self._g = Symbol("g" if "g" not in map(self._name, self.steps.shown) else "grad")
        self._connect()
        self._define_constants()
        self._add_notes()
        self.annotate()

    @property
    def output_symbol(self) -> Symbol:
        return self.steps.symbol(self.graph.root)

    def _name(self, node: Tensor) -> str:
        return self.label(self.steps.symbol(node))

    def _box_of(self, node: Tensor) -> Box:
        return self.boxes[self.steps.group_of[node]]

    def _gradient(self, node: Tensor) -> Any:
        return self._gradients.get(node) if node.requires_grad else None

    def _row(self, role: Role, symbol: str, node: Tensor | None, array: Any) -> Row:
        """Return a number, or a tensor as a grid with the highlighted element marked."""
        if np.size(array) <= 1:
            text = self.label.number(float(np.sum(array))) if np.size(array) else "[]"
            return Row(role, symbol, text)
        marked = None
        if self.derivation and self.derivation.variable.quantity.node is node:
            marked = np.zeros(np.shape(array), bool)
            marked[self.derivation.variable.index] = True
        if node is not None:
            array, marked = (
                None if x is None else self.steps.as_written(node, x) for x in (array, marked)
            )
        digits = self.options.digits or (3 if np.size(array) <= 3 else 2)
        grid = grid_of(array, LabelStyle(digits).number, marked)
        return Row(role, symbol, ", ".join(summary(array)), grid=grid)

    def _box(self, group: NodeGroup) -> Box:
        """Add the box of a group. A fold shows the numbers of its last operation."""
        node = group.nodes[-1]
        kind: BoxKind = "computed" if node.op else "leaf"
        if not node.requires_grad or node in self.graph.behind:
            kind = "constant"
        box = self.picture.box([], "fold" if group.is_fold else kind)
        box.lines, formula = heading_of(self.steps, group, self.label, self.options.view)
        self._formulas[box] += [formula] if formula else []
        box.fold, box.within, box.is_output = group.name, group.within, node in self._outputs
        if group.reason == "leaves":
            return box
        box.lines += workings_of(self.steps, group, self.label, self.options.answers)
        for result in self.steps.results(group):
            box.lines += self._numbers(result)
        box.lines[0].bold = True
        if (gradient := self._gradient(node)) is not None and node.size:
            box.signed = node.size == 1
            box.gradient = float(gradient.item() if box.signed else np.abs(gradient).max())
        if node.stopped and node not in self.graph.behind:
            box.lines.append(Row("note", "", f"gradient stopped: {node.stopped}", bold=True))
        return box

    def _numbers(self, node: Tensor) -> list[Row]:
        symbol = self.steps.symbol(node)
        rows = [self._row("value", self.label(symbol), node, self.steps.value(node))]
        rows[0].given = is_given(node)
        if (gradient := self._gradient(node)) is not None and node.size:
            rows.append(self._row("gradient", self.partial(symbol), node, gradient))
        if (true := self.true_gradients.get(node)) is not None and node.requires_grad:
            rows.append(self._row("gradient", f"true {self.partial(symbol)}", node, true))
        if node.size != 1 and not (
            rows[0].grid and rows[0].grid.texts is not None and node.ndim <= 2
        ):
            rows.append(Row("note", "", f"shape {self.steps.as_written(node, node.data).shape}"))
        return rows

    def _connect(self) -> None:
        joined: set[tuple[Box, Box]] = set()
        for link in self.steps.links:
            ends, source = (self._box_of(link.source), self.boxes[link.reader]), link.source
            if ends in joined and self._is_plain(link):
                continue
            joined.add(ends)
            arrow = self.picture.arrow(*ends)
            self.links[arrow] = link
            arrow.stopped = source.stopped is not None and source not in self.graph.behind
        if self.options.view == "matrix":
            set_weights_aside(self.picture)
        for arrow, link in self.links.items():
            flows = all(self._gradient(x) is not None for x in (link.source, link.reader.nodes[-1]))
            if flows and not self._is_plain(link):
                self._label(arrow, link)

    def _is_plain(self, link: StepEdge) -> bool:
        """Tell whether a link starts or ends inside a fold, so that its arrow has no rule."""
        return link.reader.is_fold or link.source not in self.steps.shown

    def _label(self, arrow: Arrow, link: StepEdge) -> None:
        if (slope := self.steps.slope(link)) is not None:
            text = self.label.number(slope)
            arrow.lines = [Row("gradient", "", f"× ({text})" if slope < 0 else f"× {text}")]
        elif not self.options.answers:
            arrow.lines = [Row("gradient", "", "")]  # it becomes a blank
        elif rule := self.steps.rule(link, self._g):
            if len(text := self.label(rule)) > _LONGEST_FOOTNOTE:
                return
            self._formulas[arrow.head].append(rule)
            if len(text) > _LONGEST_RULE:
                self._long_rules.append(text)
                arrow.details, text = [Row("gradient", "", text)], f"rule {len(self._long_rules)}"
            arrow.lines = [
                Row(
                    "gradient",
                    "",
                    text,
                    longest=_INDEXED_RULE if text.startswith("at [") else _RULE_WIDTH,
                )
            ]

    def _define_constants(self) -> None:
        """Give the values of an index or a mask in the first box whose formulas use it."""
        unseen = dict(self.steps.formulas.constants)
        for box in self.picture.boxes:
            for symbol in symbols_in(self._formulas[box]):
                if symbol in unseen:
                    row = self._row("value", self.label(symbol), None, unseen.pop(symbol))
                    row.given = True
                    box.lines.insert([bool(x.symbol) for x in box.lines].index(True), row)

    def _add_notes(self) -> None:
        picture = self.picture
        labels = [str(line) for arrow in picture.arrows for line in arrow.lines]
        has_rules = not all(text.startswith("× ") for text in labels)
        if has_rules:
            g, note = self.label(self._g), "On an arrow: the gradient that goes back along it"
            if any(text.startswith("× ") for text in labels):
                note += ", or × the local derivative"
            uses_g = any(self._g in symbols_in(formulas) for formulas in self._formulas.values())
            picture.note(f"{note}." + f" {g} is the gradient of the box it points to." * uses_g)
        elif labels:
            picture.note("On an arrow: the local derivative, which multiplies the gradient.")
        for count, text in enumerate(self._long_rules[:_MOST_LISTED], 1):
            picture.note(f"Rule {count}: {text}")
        if len(self._long_rules) > _MOST_LISTED:
            picture.note("In an SVG, the other rules show on hover.")
        phrases = self.steps.formulas.meanings.values() if has_rules else ()
        if meanings := ["".join(map(self.label, phrase)) for phrase in phrases]:
            picture.note("; ".join(meanings[:_MOST_LISTED]) + ".")
        if any(line.grid and line.grid.pooled for box in picture.boxes for line in box.lines):
            picture.note("In a large heat map, a cell shows the largest number of its block.")
        opened = dict.fromkeys(x.partition("#")[0] for box in picture.boxes for x in box.within)
        if names := [name for name in opened if name not in ("MLP", "Sequential")]:
            picture.note(f"Shown from the inside: {', '.join(names[:_MOST_LISTED])}.")
        sizes = Counter[str | None]()
        for group in self.steps.groups:
            sizes[group.reason] += len(group.nodes)
        if parts := [
            f"{sizes[reason]:,} {way}" for reason, way in _FOLDED.items() if sizes[reason]
        ]:
            picture.note(
                f"Of {len(self.graph.nodes):,} nodes, the double frames fold {', '.join(parts)}. "
                "Raise max_nodes to see more."
            )

    def highlight_whole(self, quantity: Quantity) -> None:
        """Mark every way from a tensor to the output, and give the rules along them as a title."""
        after = dependents_of(self.graph.root, [quantity.node])
        after = {node for node in after if self._gradient(node) is not None}
        arrows = [
            x for x, link in self.links.items() if {link.source, link.reader.nodes[-1]} <= after
        ]
        for arrow in arrows:
            arrow.highlighted = arrow.tail.highlighted = arrow.head.highlighted = True
        rows = []
        for node in sorted(after & self.steps.shown - {self.graph.root}, key=lambda x: -x.order):
            links = [self.links[arrow] for arrow in arrows if self.links[arrow].source is node]
            if text := fitted(self.label, backward_sides(self.steps, node, links)[0]):
                rows.append([self.partial(self.steps.symbol(node)), "=", text])
        self.picture.title = rows[-_MOST_LISTED:]

    @cached_property
    def _named_graph(self) -> ElementGraph:
        """The graph as ``explain`` sees it, where unnamed steps fold into one factor."""
        if any(node.op and node.name for node in self.graph.nodes if node is not self.graph.root):
            return ElementGraph(self.graph.root, notation=self.graph.notation)
        return self.graph

    def derive(self, element: Element, **options: Any) -> Derivation:
        node = element.quantity.node
        graph = self.graph if element.quantity.invented else self._named_graph
        return Derivation(graph, (node, element.index), paths=SHOWN_PATHS, **options)

    def parts_on(self, paths: Sequence[Path]) -> list[Box | Arrow]:
        edges: set[tuple[Tensor, NodeGroup]] = set()
        for path in filter(flows_along, paths):
            quantity = path.elements[0].quantity
            is_ours = self.graph.quantities.get(quantity.node) is quantity
            graph = self.graph if is_ours else self._named_graph
            quantities = dict.fromkeys(
                [graph.quantities[graph.root], *(x.quantity for x in path.elements)]
            )
            for upper, lower in itertools.pairwise(quantities):
                reached = {lower.node}  # the unnamed steps between two quantities are on the path
                for node in graph.region(upper):
                    for source in reached.intersection(sources_of(node)):
                        reached.add(node)
                        edges.add((source, self.steps.group_of[node]))
        ends = {(self._box_of(source), self.boxes[group]) for source, group in edges}
        arrows = [arrow for arrow in self.picture.arrows if (arrow.tail, arrow.head) in ends]
        boxes = set(itertools.chain(*ends))
        return [*(box for box in self.picture.boxes if box in boxes), *arrows]

    def boxes_for(self, finding: Finding) -> list[Box]:
        return [self._box_of(finding.node)]

    def weights(self) -> Iterator[tuple[Box | Arrow, Element]]:
        for group, box in self.boxes.items():
            leaves = [x for x in group.nodes if x.op is None and self._gradient(x) is not None]
            for leaf in (leaves := leaves[:CLICKABLE]):
                sizes = np.abs(self._gradients[leaf]).ravel()
                most = min(CLICKABLE // len(leaves), sizes.size)
                for flat in np.sort(np.argpartition(-sizes, most - 1)[:most]):
                    yield box, self.graph.quantities[leaf].at(flat)

    def slides(self) -> Iterator[Slide]:
        return step_slides(self.steps, self.picture, self.boxes)
