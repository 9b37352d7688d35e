"""The derivation of one derivative."""

from typing import Any

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.paths import MOST_SLOPES, Routes


class Derivation:
    def __init__(
        self, graph: ElementGraph, variable: Any, *, paths: int = 5, budget: int = MOST_SLOPES
    ) -> None:
        self.graph, self.output, self.variable = graph, graph.output, graph.find(variable)
        routes = Routes(graph, self.variable, budget)
        self.value, self.paths = routes.total, list(routes.largest(paths))
        self.remainder = self.value - sum(path.value for path in self.paths)


def explain(output: Tensor, variable: Any) -> Derivation:
    return Derivation(ElementGraph(output), variable)
