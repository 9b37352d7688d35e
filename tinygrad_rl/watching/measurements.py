"""What is measured of one step: sizes by layer, and what the update did to the loss."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tinygrad_rl.checking.rerun import replay
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.notes.names import LayerName
from tinygrad_rl.diagnosis.anatomy import op_name
from tinygrad_rl.diagnosis.units import idle_by_example
from tinygrad_rl.operation import Value
from tinygrad_rl.watching.steps import SampledStep

#: A unit counts as dead if it was idle on the latest so many examples that were sampled.
ENOUGH_EXAMPLES = 32
#: What stands between a weight's product and its activation, and what is no activation.
_PASSING = ("add", "reshape", "transpose", "identity", "cast")
_ARITHMETIC = ("subtract", "multiply", "divide", "negative", "square", "power", "logistic_loss")


@dataclass
class Sample:
    """One step. Each dict is by a Parameter's path, and each size is a root mean square."""

    step: int
    #: The number that ``backward`` was called on.
    loss: float
    #: The size of the output of each weight's layer, after its activation.
    activation: dict[str, float] = field(default_factory=dict)
    #: The share of that layer's units that pass no gradient, if they are ReLUs, sigmoids or tanhs.
    dead: dict[str, float] = field(default_factory=dict)
    gradient: dict[str, float] = field(default_factory=dict)
    #: The size of the update over that of the weights.
    update: dict[str, float] = field(default_factory=dict)
    #: That ratio for all the weights together.
    total_update: float = math.nan
    #: The loss on the same batch after the update, if that began downhill.
    loss_after: float = math.nan


def squares(values: Value) -> float:
    """Return the sum of squares, which does not overflow for float32."""
    total = float(np.vdot(values, values))
    return total if total < math.inf else float(np.square(values, dtype=float).sum())


def _size(values: Value) -> float:
    return math.sqrt(squares(values) / max(np.size(values), 1))


def loss_along(step: SampledStep, params: Sequence[Parameter], times: float) -> float:
    """Return the loss on a step's batch, had its update been so many times as long."""
    assert step.after is not None
    moved: dict[Tensor, Value] = {
        p: new if times == 1 else old + times * (new - old)
        for p, old, new in zip(params, step.before, step.after, strict=True)
    }
    try:
        values = replay(sorted(step.grads, key=lambda node: node.order), moved)
    except (ArithmeticError, ValueError):
        return math.nan
    return float(np.sum(values.get(step.root, math.nan)))


class Sampler:
    """Measures steps. It remembers which units were idle lately, as one batch may be too small."""

    def __init__(self, paths: Mapping[Parameter, str]) -> None:
        self._paths = paths
        self._lately: dict[str, deque[tuple[int, Value]]] = {}
        #: For each layer that has been seen on enough examples: its activation, and its dead units.
        self.idle: dict[str, tuple[str, Value]] = {}

    def measure(self, step: SampledStep) -> Sample:
        """Return the figures of a step."""
        root = step.root
        sample = Sample(step.number, float(root.item()) if root.size == 1 else math.nan)
        first_user: dict[Tensor, Tensor] = {}
        for node in sorted(step.grads, key=lambda node: -node.order):
            first_user |= {x: node for x in node.inputs if isinstance(x, Tensor)}
        for p, path in self._paths.items():
            if p in step.grads:
                sample.gradient[path] = _size(step.grads[p])
                self._measure_layer(sample, path, _output_of(p, first_user))
        if step.after is not None:
            self._measure_update(sample, step, step.after)
        return sample

    def _measure_layer(self, sample: Sample, path: str, output: Tensor | None) -> None:
        if output is None or output.op is None:
            return
        sample.activation[path] = _size(output.data)
        if (idle := idle_by_example(output)) is None:
            return
        lately = self._lately.setdefault(path, deque(maxlen=ENOUGH_EXAMPLES))
        if lately and lately[0][1].shape != idle.shape[1:]:
            lately.clear()
        lately.appendleft((len(idle), idle.all(0)))
        seen, flags = 0, True
        for count, idle_then in lately:
            seen, flags = seen + count, flags & idle_then
            if seen >= ENOUGH_EXAMPLES:
                self.idle[path] = output.op.name, flags
                break
        sample.dead[path] = float(np.mean(flags))

    def _measure_update(self, sample: Sample, step: SampledStep, after: Sequence[Value]) -> None:
        moved = weights = slope = 0.0
        for (p, path), old, new in zip(self._paths.items(), step.before, after, strict=True):
            if p.requires_grad:
                change = new - old
                distance, size = squares(change), squares(old)
                sample.update[path] = math.sqrt(distance / size) if size else math.nan
                moved, weights = moved + distance, weights + size
                slope += float(np.vdot(change, step.grads[p])) if p in step.grads else 0
        sample.total_update = math.sqrt(moved / weights) if weights else math.nan
        if slope < 0 and step.root.size == 1:
            sample.loss_after = loss_along(step, [*self._paths], 1)


def _output_of(weight: Tensor, first_user: Mapping[Tensor, Tensor]) -> Tensor | None:
    """Follow a weight to its layer's activation, or to its sum if it has none. A bias has none."""
    node = first_user.get(weight)
    while node is not None and op_name(node) in _PASSING[1:]:
        node = first_user.get(node)
    if node is None or op_name(node) == "add":
        return None
    while (user := first_user.get(node)) is not None and user.op is not None:
        is_sum = isinstance(node.name, LayerName) and node.name.role == "z"
        scales = op_name(user) == "multiply" and user.size > node.size  # a gain, folded with others
        if not (scales or op_name(user) in _PASSING) or (is_sum and op_name(user) == "add"):
            is_activation = user.op.kind == "elementwise" and op_name(user) not in _ARITHMETIC
            return user if is_activation and op_name(user) != "add" else node
        node = user
    return node
