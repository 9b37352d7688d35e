"""Taking back the random draws of a call that failed, so that it can be made again exactly."""

from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing.trace import Trace
from tinygrad_rl.operation import Primitive


class Draws:
    """What one call of a program draws, in order."""

    def __init__(self, trace: Trace) -> None:
        self._draws = [
            (node.function, np.broadcast_to(0, node.type.shape), node.kwargs["rng"])
            for node in trace.nodes
            if isinstance(node.function, Primitive) and node.function.kind == "random"
        ]
        self.generators = list({rng.bit_generator: None for _, _, rng in self._draws})

    def mark(self) -> list[Any]:
        """Return the state of each generator."""
        return [generator.state for generator in self.generators]

    def rewind(self, mark: list[Any], calls: int = 0) -> None:
        """Leave the generators as they were some whole calls after a mark."""
        for generator, state in zip(self.generators, mark, strict=True):
            generator.state = state
        for op, like, rng in self._draws * calls:
            op.forward(like, rng=rng)
