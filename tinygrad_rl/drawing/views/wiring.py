"""The connections among the neurons that have boxes, and to the folds that hold the rest."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.chain_rule import Use
from tinygrad_rl.derivation.factors import slope_formula
from tinygrad_rl.derivation.lookup import element_of
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.drawing.views.network import Neuron, NeuronGraph, NeuronLayer
from tinygrad_rl.drawing.views.salience import Bank
from tinygrad_rl.ops.elementwise import multiply
from tinygrad_rl.typesetting.formula import Formula, Number


@dataclass(eq=False)
class Connection:
    """The connection from a neuron into another's sum."""

    source: Neuron
    use: Use
    #: The weight that the slope is, if it is one.
    weight: Element | None


@dataclass(eq=False)
class Inflow:
    """All that one neuron's sum reads."""

    links: list[Connection] = field(default_factory=list)
    #: From each fold: the sum of slope · value over the neurons in it.
    others: dict[Bank, float] = field(default_factory=dict)
    #: Weights that lie on no link, such as the bias, with the sum's slope by each.
    own: dict[Element, float] = field(default_factory=dict)

    def adds_up_to(self, total: float) -> bool:
        """Tell whether a total is Σ weight · input plus a bias, which a reader can check."""
        terms = [link.use.slope * link.source.output.value for link in self.links]
        terms += [*self.others.values(), *(w.value * slope for w, slope in self.own.items())]
        weighted = bool(self.links) and all(link.weight for link in self.links)
        return weighted and abs(sum(terms) - total) <= 1e-4 * sum(map(abs, terms))


class Wiring:
    """Reads the slopes of a network for the neurons that are shown."""

    _MOST_OWN = 4  # weights of one tensor; more would be a layer's weights from folded neurons

    def __init__(
        self, network: NeuronGraph, banks: Sequence[Bank], example: int, answers: bool = True
    ) -> None:
        self._answers = answers
        self.network, self.graph, self.example = network, network.graph, example
        self.bank_of = {layer: bank for bank in banks for layer in bank.layers}
        self.shown: dict[NeuronLayer, list[int]] = {layer: [] for layer in self.bank_of}
        for bank in banks:
            for neuron in bank.shown:
                self.shown[neuron.layer].append(neuron.flat)

    def hidden(self, layer: NeuronLayer) -> np.ndarray:
        """Mark the neurons of a layer that lie in a fold."""
        span = self.network.neurons_of(layer, self.example)
        marked = np.zeros(layer.total.value.size, bool)
        marked[span.start : span.stop] = True
        marked[self.shown[layer]] = False
        return marked

    @np.errstate(all="ignore")
    def inflow(self, neuron: Neuron) -> Inflow:
        """Return the connections into a neuron."""
        inflow, total = Inflow(), neuron.total
        graph, twin = self._seen_through(total)  # a slope of 0 is still a connection
        found = {self._own.get(x, x): rows for x, rows in graph.entries(twin).items()}
        for quantity in self.graph.sources(total.quantity):
            if quantity not in found:
                continue
            _, columns, slopes = found[quantity]
            if quantity in self.network.layer_of:
                self._read(inflow, neuron, quantity, columns, slopes)
            elif len(columns) <= self._MOST_OWN:
                inflow.own.update(zip(map(quantity.at, columns), slopes.tolist(), strict=True))
        for link in inflow.links:
            inflow.own.pop(link.weight, None)  # type: ignore[arg-type]
        if inflow.others:  # drop the weights on the links from folded neurons
            paired = set(self._partners(total.quantity).values())
            inflow.own = {
                weight: slope
                for weight, slope in inflow.own.items()
                if len(found[weight.quantity].column) == 1 and weight.quantity not in paired
            }
        return inflow

    @cached_property
    def _twins(self) -> dict[Quantity, Quantity]:
        """Each quantity's twin in the graph with no stops, if anything lies behind one."""
        twins = self.graph.unstopped.quantities.values() if self.graph.behind else ()
        return dict(zip(self.graph.quantities.values(), twins, strict=False))

    @cached_property
    def _own(self) -> dict[Quantity, Quantity]:
        return {twin: quantity for quantity, twin in self._twins.items()}

    def _seen_through(self, element: Element) -> tuple[ElementGraph, Element]:
        """Return an element with its graph. Behind a stop, only its twin has slopes."""
        if element.quantity.node.stopped and self._twins:
            return self.graph.unstopped, self._twins[element.quantity][element.index]
        return self.graph, element

    def _partners(self, total: Quantity) -> dict[Quantity, Quantity]:
        """Return the scalar weight by which a hand-wired sum multiplies each of its inputs."""
        weights, partners = set(self.network.layer_of[total].weights), {}
        for step in self.graph.region(total):
            if step.op is multiply:
                for x, w in itertools.permutations(map(self.graph.quantities.get, step.inputs)):
                    if x in self.network.layer_of and w in weights and w.value.size == 1:
                        partners[x] = w
        return partners

    def _read(
        self,
        inflow: Inflow,
        neuron: Neuron,
        quantity: Quantity,
        columns: np.ndarray,
        slopes: np.ndarray,
    ) -> None:
        layer = self.network.layer_of[quantity]
        alias = self.network.aliases.get(quantity)
        flats = np.full_like(columns, alias.flat) if alias else columns
        for k in np.flatnonzero(np.isin(flats, self.shown[layer])):
            formula, weight = self._slope(neuron, quantity.at(columns[k]), slopes[k])
            use = Use(neuron.total, float(slopes[k]), formula)
            inflow.links.append(Connection(Neuron(layer, int(flats[k])), use, weight))
        if (folded := self.hidden(layer)[flats]).any():
            bank, values = self.bank_of[layer], np.ravel(quantity.value)[columns[folded]]
            inflow.others[bank] = inflow.others.get(bank, 0.0) + float(slopes[folded] @ values)

    def _slope(
        self, neuron: Neuron, source: Element, slope: float
    ) -> tuple[Formula, Element | None]:
        total = neuron.total
        steps = () if self._answers else self.graph.region(total.quantity)
        if any(step.op and step.op.selects and step.op.kind != "move" for step in steps):
            return Number(slope), None  # a weight on the arrow would say which branch was taken
        partner = self._partners(total.quantity).get(source.quantity)
        if partner and partner.at(0).value == slope:
            return partner.at(0).symbol, partner.at(0)
        graph, twin = self._seen_through(total)
        source = source if graph is self.graph else self._twins[source.quantity][source.index]
        formula = slope_formula(graph, twin, source)
        return formula, element_of(neuron.layer.weights, formula)

    def into_fold(self, bank: Bank) -> Iterator[Neuron | Bank]:
        """Yield the shown neurons and the other folds that feed the neurons in a fold."""
        found: set[Neuron | Bank] = {bank}
        for layer in bank.layers:
            for source in layer.sources:
                origin = self.bank_of[source]
                is_new_fold = origin not in found and (origin.depth or origin.others)
                if is_new_fold and self.hidden(layer).any() and self.hidden(source).any():
                    found.add(origin)
                    yield origin
                for flat in self.shown[source]:
                    if (neuron := Neuron(source, flat)) not in found and self._feeds(neuron, layer):
                        found.add(neuron)
                        yield neuron

    def _feeds(self, neuron: Neuron, layer: NeuronLayer) -> bool:
        """Tell whether a neuron feeds any of the folded neurons of a layer."""
        hidden = self.hidden(layer)
        if hidden.all() and neuron.layer.total.value.size == 1:
            return True
        steps = [alias.node for alias in self.network.aliases] + self.graph.region(layer.total)
        reached = self.graph.cone(neuron.output, steps).get(layer.total.node)
        return reached is not None and bool((reached.ravel() & hidden).any())
