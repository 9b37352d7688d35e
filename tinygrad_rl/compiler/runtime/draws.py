"""Taking back the random draws of a call that failed, so that it can be made again exactly."""

from typing import Any

from tinygrad_rl.compiler.tracing import method_calls
from tinygrad_rl.compiler.tracing.trace import Trace


class Draws:
    """What one call of a program draws, in order."""

    def __init__(self, trace: Trace) -> None:
        drawing = (method_calls.draw, method_calls.basic_draw, method_calls.restart)
        self._draws = [node for node in trace.nodes if node.function in drawing]
        self.generators = list({node.args[0].bit_generator: None for node in self._draws})
        #: Whether the draws of a call can be made again with no program, as ``rewind`` may have to.
        self.are_fixed = not any(node.scan or node.sources() for node in self._draws)

    def mark(self) -> list[Any]:
        """Return the state of each generator."""
        return [generator.state for generator in self.generators]

    def rewind(self, mark: list[Any], calls: int = 0) -> None:
        """Leave the generators as they were some whole calls after a mark."""
        for generator, state in zip(self.generators, mark, strict=True):
            generator.state = state
        for node in self._draws * calls:
            node.checked(*node.args, **node.kwargs)
