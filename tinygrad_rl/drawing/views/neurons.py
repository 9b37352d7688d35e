"""The neuron view: a box for each neuron and an arrow for each weight, as in a lecture."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.chain_rule import use_of
from tinygrad_rl.derivation.derivation import is_recorded
from tinygrad_rl.derivation.forward import whole_formula
from tinygrad_rl.derivation.paths import Path
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.derivation.questions import is_given
from tinygrad_rl.derivation.td_targets import target_formula
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.picture import (
    MOST_ARROWS,
    MOST_BOXES,
    Arrow,
    Box,
    Column,
    Role,
    Row,
    Slide,
    refuse_past,
)
from tinygrad_rl.drawing.views.network import Neuron, NeuronGraph, NeuronLayer
from tinygrad_rl.drawing.views.neuron_notes import add_up_shares, explain_folds
from tinygrad_rl.drawing.views.neuron_slides import neuron_slides
from tinygrad_rl.drawing.views.salience import Bank, Selector
from tinygrad_rl.drawing.views.view import CLICKABLE, GraphView, Options, flows_along
from tinygrad_rl.drawing.views.wiring import Connection, Wiring
from tinygrad_rl.drawing.views.workings import target_sum
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.typesetting.formula import Number, Partial
from tinygrad_rl.typesetting.labels import counted

_MOST_DETAILED = 5  # boxes in a column, before all boxes drop to two rows
_MOST_WITH_GRADIENTS = 4  # arrows into a column, before their labels drop the weight's gradient
_SHORT_SLOPE, _LONGEST_SLOPE = 12, 24  # characters of a formula, and of one on the highlighted path
_MOST_STATED = 4  # weights on one box
_SLOPE = "slope: "


class NeuronView(GraphView):
    """The neurons that matter, with the rest folded so that each sum still adds up."""

    def __init__(self, graph: ElementGraph, options: Options) -> None:
        super().__init__(graph, options)
        self.network = NeuronGraph(graph)
        if isinstance(chosen := self.find_highlight(), Quantity):
            self.whole = chosen
        elif chosen is not None:
            self.derivation = self.derive(chosen)
        self.example = self._example(options.example)
        gradients = graph.gradients if self.has_gradients else {}
        wanted = self._wanted(options.findings)
        limits = options.max_neurons, options.max_layers
        selector = Selector(self.network, self.example, wanted, gradients, *limits, options.answers)
        columns = selector.columns()
        banks = [bank for column in columns for bank in column]
        widths = [sum(len(bank.shown) for bank in column) for column in columns]
        setting = "max_neurons or max_layers"
        refuse_past(MOST_BOXES, sum(widths), "neurons", setting)
        refuse_past(
            MOST_ARROWS, sum(a * b for a, b in itertools.pairwise(widths)), "arrows", setting
        )

        self.wiring = Wiring(self.network, banks, self.example, options.answers)
        self.inflows = {n: self.wiring.inflow(n) for bank in banks for n in bank.shown}
        self.boxes: dict[Neuron | Bank, Box] = {}
        self.links: dict[Arrow, Connection] = {}
        self._arrows: dict[tuple[Box, Box], Arrow] = {}
        self._shared = self._shared_weights()
        self._marked = {self.label(x.formula) for path in self._paths[:1] for x in path.factors}
        self._detailed = max(widths) <= _MOST_DETAILED
        self.picture.columns = [self._column(column) for column in columns]
        for column in columns:
            self._connect(column)
        add_up_shares(self, self.links, self._shared)
        folds = {bank: self.boxes[bank] for bank in banks if bank in self.boxes}
        explain_folds(self, self.wiring, self.inflows, folds)
        self.annotate()
        for part in self.parts_on(self._paths[:1]):
            for line in part.lines:
                line.marked = self._is_factor(line)

    def _example(self, example: int | None) -> int:
        """Return the example to draw: by default, that of the largest highlighted path."""
        batch = self.network.batch
        if example is None:
            on_path = (e for path in self._paths for e in path.elements)
            return next((e.index[0] for e in on_path if self.network.is_batched(e.quantity)), 0)
        if whole("example", example, -batch) >= batch:
            raise ArgumentError(
                f"example={example} is outside this batch of {batch}. Count from 0 to {batch - 1}."
            )
        return example % batch

    @property
    def _paths(self) -> Sequence[Path]:
        return self.derivation.paths if self.derivation else ()

    def _wanted(self, findings: Sequence[Finding]) -> list[Neuron]:
        network = self.network
        on_paths = (neuron for path in self._paths for neuron in network.neurons_on(path))
        wanted = [network.in_example(neuron, self.example) for neuron in on_paths]
        for finding in findings:
            layer = network.layer_holding(finding.node)
            wanted += network.units(layer, finding.units[:2], self.example)
        return wanted + [network.neuron_at(element) for element in network.aliases.values()]

    def _has_gradient(self, node: Tensor) -> bool:
        return self.has_gradients and node.requires_grad and node in self.graph.gradients

    def _stated(self, element: Element, *, known: bool = False) -> Row:
        role: Role = "name" if known else "value"
        symbol, given = self.label(element.symbol), is_given(element.quantity.node)
        return Row(
            role if given else "value", symbol, self.label.number(element.value), given=given
        )

    def _is_factor(self, line: Row) -> bool:
        return line.symbol.removeprefix(_SLOPE) in self._marked

    def _column(self, banks: list[Bank]) -> Column:
        blocks = []
        for bank in banks:
            order = {layer: k for k, layer in enumerate(bank.layers)}
            neurons = sorted(bank.shown, key=lambda neuron: (order[neuron.layer], neuron.flat))
            self.boxes |= {neuron: self._box(neuron) for neuron in neurons}
            blocks.append([self.boxes[neuron] for neuron in neurons])
            if bank.depth or bank.others:
                self.boxes[bank] = self.picture.box([], "fold")
                blocks[-1].append(self.boxes[bank])
        headings = {
            self._heading(layer) for bank in banks if not bank.depth for layer in bank.layers
        }
        heading = " and ".join(sorted(headings - {""})[:2])
        return Column(heading, [block for block in blocks if block])

    def _heading(self, layer: NeuronLayer) -> str:
        if layer.total.layer is None:
            return ""
        if layer.total.role == "y" and not layer.weights:
            return "" if layer.sources else "input"
        steps = self.graph.region(layer.output) if layer.output is not layer.total else []
        names = [step.op.name for step in steps if step.op]
        return ", ".join([f"layer {layer.total.layer}", *(names if len(names) == 1 else [])])

    def _box(self, neuron: Neuron) -> Box:
        total, output = neuron.total, neuron.output
        own = list(self.inflows[neuron].own)
        details = [self._stated(weight, known=True) for weight in own[:_MOST_STATED]]
        if len(own) > _MOST_STATED:
            details.append(
                Row("note", "", f"and {counted(len(own) - _MOST_STATED, 'more weight')}")
            )
        details += [self._stated(total)] * (total != output)
        names = [
            quantity.symbol
            for quantity, element in self.network.aliases.items()
            if element == output and not quantity.invented
        ]
        lines = [*details, self._stated(output)]
        if names:
            lines[-1].symbol = f"{self.label(names[-1])} = {lines[-1].symbol}"
        lines[-1].bold = True
        node = total.quantity.node
        if node.op and total.quantity.layer is None and not self.options.answers:
            formula = self.label(whole_formula(self.graph, total.quantity))
            lines.insert(0, Row("name", "", formula, longest=_LONGEST_SLOPE))
        is_live = node.requires_grad and node not in self.graph.behind
        box = self.picture.box(lines, "computed" if is_live else "constant")
        if self._has_gradient(node):
            if total != output:
                details.append(self._activation_slope(total, output))
                lines.append(details[-1])
            box.gradient = self.graph.gradient(total)
            box.is_output = total == self.network.resolved(self.graph.output)
            if not box.is_output:
                lines.append(
                    Row("gradient", self.partial(total.symbol), self.label.number(box.gradient))
                )
        if (backup := getattr(node, "backup", None)) is not None:
            sums = (
                self.label(target_formula(backup, self.graph.notation)),
                target_sum(node, total.flat, self.label, self.graph.notation),
            )
            lines[:0] = [Row("value", "", text, given=node.op is None) for text in sums]
        if node.stopped and node not in self.graph.behind:
            lines.append(Row("note", "", f"gradient stopped: {node.stopped}", bold=True))
        if not self._detailed:
            box.lines = [x for x in lines if x not in details or self._is_factor(x)]
        return box

    def _activation_slope(self, total: Element, output: Element) -> Row:
        """Return the row that gives σ′(z)."""
        _, slope, formula = use_of(self.graph, total, output)
        if isinstance(formula, Number) or len(self.label(formula)) > _LONGEST_SLOPE:
            formula = Partial(output.symbol, total.symbol)
        text = self.label(formula)
        return Row("gradient", text if "′" in text else _SLOPE + text, self.label.number(slope))

    def _arrow(self, tail: Neuron | Bank, head: Neuron | Bank) -> Arrow:
        ends = self.boxes[tail], self.boxes[head]
        if ends not in self._arrows:
            self._arrows[ends] = self.picture.arrow(*ends)
            self._arrows[ends].tagged = True
            self._arrows[ends].bundle = isinstance(tail, Bank) or isinstance(head, Bank)
        return self._arrows[ends]

    def _connect(self, banks: list[Bank]) -> None:
        links = (x for bank in banks for neuron in bank.shown for x in self.inflows[neuron].links)
        count = sum(bool(x.weight) and self._has_gradient(x.use.user.quantity.node) for x in links)
        for bank in banks:
            for neuron in bank.shown:
                inflow = self.inflows[neuron]
                for link in inflow.links:
                    arrow = self._arrow(link.source, neuron)
                    self._label(arrow, link, count <= _MOST_WITH_GRADIENTS)
                    arrow.essential = (
                        bool(link.weight and inflow.others) and neuron == bank.shown[0]
                    )
                for fold in inflow.others:
                    self._arrow(fold, neuron)
            if bank in self.boxes:
                for source in self.wiring.into_fold(bank):
                    self._arrow(source, bank)

    def _label(self, arrow: Arrow, link: Connection, roomy: bool) -> None:
        self.links[arrow] = link
        source, head = link.source.output.quantity.node, link.use.user.quantity.node
        behind = self.graph.behind
        arrow.stopped = bool(source.stopped) and source not in behind and link.weight is None
        flows = self._has_gradient(head)
        if link.weight is not None:
            arrow.lines = [self._stated(link.weight, known=True)]
            if flows and link.weight.quantity.node.requires_grad:
                arrow.gradient = self.graph.gradient(link.weight)
                name = self.partial(link.weight.symbol)
                if link.weight in self._shared:
                    upstream = self.graph.gradient(link.use.user)
                    name, arrow.gradient = "share", upstream and upstream * link.source.output.value
                line = Row("gradient", name, self.label.number(arrow.gradient))
                chosen = self.derivation is not None and self.derivation.variable == link.weight
                line.bold = chosen
                (arrow.lines if roomy or chosen or name == "share" else arrow.details).append(line)
                if (true := self.true_gradients.get(link.weight.quantity.node)) is not None:
                    name, value = self.partial(link.weight.symbol), true[link.weight.index]
                    arrow.lines.append(Row("gradient", f"true {name}", self.label.number(value)))
        elif (
            self.options.gradients
            and self.options.answers  # even a missing slope says that it is 1
            and not (arrow.stopped or head.stopped or head in behind)
            and link.use.slope != 1
        ):
            text = self.label(link.use.formula)
            wordy = len(text) > (_LONGEST_SLOPE if text in self._marked else _SHORT_SLOPE)
            name = (
                "slope"
                if isinstance(link.use.formula, (Number, Partial)) or wordy
                else _SLOPE + text
            )
            arrow.lines, arrow.optional = (
                [Row("gradient", name, self.label.number(link.use.slope))],
                True,
            )

    def _shared_weights(self) -> set[Element]:
        """Return the weights on arrows that one example uses more than once."""
        links = (link for inflow in self.inflows.values() for link in inflow.links)
        uses = Counter(x.weight for x in links if self._has_gradient(x.use.user.quantity.node))
        layers = (layer for layer in self.network.layers if self._has_gradient(layer.total.node))
        readers = Counter(weights for layer in layers for weights in layer.weights)
        return {w for w, count in uses.items() if w and (count > 1 or readers[w.quantity] > 1)}

    def _box_holding(self, neuron: Neuron) -> Box:
        """Return a neuron's own box or its fold. Every example runs through the same boxes."""
        neuron = self.network.in_example(neuron, self.example)
        return self.boxes.get(neuron) or self.boxes[self.wiring.bank_of[neuron.layer]]

    def parts_on(self, paths: Sequence[Path]) -> list[Box | Arrow]:
        parts: list[Box | Arrow | None] = []
        for path in filter(flows_along, paths):
            boxes = list(map(self._box_holding, self.network.neurons_on(path)))
            parts += [*boxes, *map(self._arrows.get, itertools.pairwise(boxes))]
        return list(filter(None, dict.fromkeys(parts)))

    def highlight_whole(self, quantity: Quantity) -> None:
        for part, element in self.weights():
            part.highlighted |= element.quantity is quantity
        for shown, box in self.boxes.items():
            if isinstance(shown, Neuron):
                box.highlighted |= quantity in (shown.layer.total, shown.layer.output)

    def boxes_for(self, finding: Finding) -> list[Box]:
        layer = self.network.layer_holding(finding.node)
        neurons = self.network.units(layer, finding.units, self.example)
        neurons = neurons or [Neuron(layer, flat) for flat in self.wiring.shown[layer]]
        boxes = list(dict.fromkeys(map(self._box_holding, neurons)))
        fold = self.boxes.get(self.wiring.bank_of[layer])
        return boxes or ([fold] if fold else [])

    def weights(self) -> Iterator[tuple[Box | Arrow, Element]]:
        for part, element in self._clickable() if self.has_gradients else ():
            node = element.quantity.node
            if node.requires_grad or is_recorded(self.graph, node):
                yield part, element

    def _clickable(self) -> Iterator[tuple[Box | Arrow, Element]]:
        stops = set(self.graph.stops)
        for arrow, link in self.links.items():
            if link.weight is not None:
                yield arrow, link.weight
        for neuron, inflow in self.inflows.items():
            yield from ((self.boxes[neuron], weight) for weight in list(inflow.own)[:CLICKABLE])
            if (node := neuron.total.quantity.node).op is None or node in stops:
                yield self.boxes[neuron], neuron.total

    def slides(self) -> Iterator[Slide]:
        return neuron_slides(self.graph, self.picture, self.boxes, self.inflows, self.links)
