"""A step is one or more backward passes, and then new weights, whoever assigns them."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any, TypeAlias

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.expansion import expanded_nodes
from tinygrad_rl.operation import Value

#: A call of a module or a named function: that function, its arguments, keywords and result.
LoggedCall: TypeAlias = tuple[Any, tuple[Any, ...], Mapping[str, Any], Any]

#: It is read for each weight at every step, where ``.data`` and its guards would show.
_ARRAY = attrgetter("_array")


@dataclass
class SampledStep:
    """The last backward pass of a step, and the weights on both sides of the update."""

    number: int
    root: Tensor
    grads: Mapping[Tensor, Value]
    calls: Sequence[LoggedCall]
    #: The Parameters whose ``.grad`` still held an earlier step's gradient at every pass.
    uncleared: set[Parameter]
    before: list[Value]
    #: None if the update was not seen.
    after: list[Value] | None = None
    #: Whether the loop runs it as compiled code.
    is_compiled: bool = False


class StepCounter:
    """Counts the steps of some Parameters, and keeps those that are due to be sampled."""

    def __init__(self, params: list[Parameter]) -> None:
        self.params, self._members = params, frozenset(params)
        #: The steps that are complete, and the backward passes that reached the Parameters.
        self.steps = self.passes = 0
        #: The number of the next step to sample.
        self.due = 1
        #: The sampled step whose update is yet to come, and those that are complete.
        self.open: SampledStep | None = None
        self.ready: list[SampledStep] = []
        self._before: list[Value] | None = None
        self._was_finite = True

    def backward(
        self,
        root: Tensor,
        grads: Mapping[Tensor, Value],
        calls: Sequence[LoggedCall] | None,
        adds: bool,
    ) -> None:
        """Note a backward pass, before its gradients are added to ``.grad``."""
        if self._members.isdisjoint(grads):
            return
        weights = self.settle()
        self._before = weights
        self.passes += 1
        loss = root.data
        if self._was_finite and not loss.ndim and not math.isfinite(loss):
            self._was_finite, self.due = False, 0
        if self.steps + 1 >= self.due:
            uncleared = {p for p in self.params if adds and p._grad is not None and p._grad.any()}
            uncleared &= self.open.uncleared if self.open else uncleared
            # Those of tg.grad may have graphs of their own.
            grads = {x: g.data if isinstance(g, Tensor) else g for x, g in grads.items()}
            expanded_nodes(root, grads)
            self.open = SampledStep(
                self.steps + 1, root, grads, list(calls or ()), uncleared, weights
            )

    def settle(self) -> list[Value]:
        """Complete a step, if the weights were assigned since its backward pass. Return them."""
        weights = [*map(_ARRAY, self.params)]
        if self._before is not None and not all(map(is_, weights, self._before)):
            self.steps += 1
            self._before = None
        if self.open is not None and not all(map(is_, weights, self.open.before)):
            self.open.after = weights
            self.ready.append(self.open)
            self.open, self.due = None, sys.maxsize
        return weights
