"""Which neurons of a wide or deep network get a card of their own."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_rl.derivation import Element
from tinygrad_rl.drawing.network import Layer, Network

#: By default a layer of up to WHOLE neurons is drawn whole, and a wider one keeps KEPT.
WHOLE, KEPT = 8, 4
_MOST_BANKS = 3  # in one column


class Neuron(NamedTuple):
    """One position of a layer."""

    layer: Layer
    flat: int

    @property
    def total(self) -> Element:
        return self.layer.total.at(self.flat)

    @property
    def output(self) -> Element:
        return self.layer.output.at(self.flat)


@dataclass(eq=False)
class Bank:
    """Layers that fold together: one tensor, a column's scalar neurons, or whole columns."""

    layers: list[Layer]
    #: The neurons that get a card, the most important first.
    shown: list[Neuron]
    others: int
    #: How many columns it stands for, if it folds the depth of the network.
    depth: int = 0


@dataclass
class Selector:
    """Keeps the neurons that are ``wanted``, in that order, and then those that matter most."""

    network: Network
    example: int
    wanted: Sequence[Neuron]
    gradients: Mapping[object, object]
    max_neurons: int | None
    max_layers: int

    def columns(self) -> Iterator[list[Bank]]:
        """Yield the banks of each column. A run of hidden columns is one bank."""
        columns = self.network.columns()
        wanted = {neuron.layer.column for neuron in self.wanted[:2]}
        by_need = sorted(
            range(len(columns)),
            key=lambda k: (columns[k][0].column not in wanted, min(k, len(columns) - 1 - k)),
        )
        deep = len(columns) > self.max_layers
        kept = {0, len(columns) - 1, *by_need[: self.max_layers - 2 * deep]}
        for is_kept, group in itertools.groupby(range(len(columns)), kept.__contains__):
            run = [columns[k] for k in group]
            if is_kept or len(run) == 1:
                yield from map(self._banks, run)
            else:
                yield [Bank([layer for column in run for layer in column], [], 0, len(run))]

    def _banks(self, column: list[Layer]) -> list[Bank]:
        sizes = {layer: len(self.network.neurons_of(layer, self.example)) for layer in column}
        groups = [[layer] for layer in column if sizes[layer] > 1]
        if len(groups) > _MOST_BANKS:
            groups = [column]
        elif scalars := [layer for layer in column if sizes[layer] <= 1]:
            groups.append(scalars)
        crowded = sum(sizes.values()) > WHOLE
        most = self.max_neurons or (max(2, KEPT // len(groups)) if crowded else WHOLE)
        return [self._bank(layers, most) for layers in groups]

    def _bank(self, layers: list[Layer], most: int) -> Bank:
        spans = {layer: self.network.neurons_of(layer, self.example) for layer in layers}
        count = sum(map(len, spans.values()))
        most = count if count <= most + 1 else most  # a fold of one neuron saves nothing
        ranked = [entry for layer, span in spans.items() for entry in self._best(layer, span, most)]
        ranked.sort(key=lambda entry: entry[0])
        wanted = [neuron for neuron in self.wanted if neuron.flat in spans.get(neuron.layer, ())]
        shown = list(dict.fromkeys([*wanted, *(neuron for _, neuron in ranked)]))[:most]
        return Bank(layers, shown, count - len(shown))

    @np.errstate(all="ignore")
    def _best(self, layer: Layer, span: range, most: int) -> list[tuple[float, Neuron]]:
        """Rank by |y · ∂output/∂y|: how far the output would move if the neuron fell silent."""
        part = slice(span.start, span.stop)
        values = np.ravel(layer.output.value)[part].astype(float)
        gradient = self.gradients.get(layer.output.node)
        slopes = 1.0 if gradient is None else np.ravel(gradient)[part]  # type: ignore[call-overload]
        # The small constant lets the gradient decide among silent neurons.
        ranks = -np.nan_to_num((np.abs(values) + 1e-9) * np.abs(slopes), nan=np.inf)
        return [(ranks[k], Neuron(layer, span[k])) for k in np.argsort(ranks, kind="stable")[:most]]
