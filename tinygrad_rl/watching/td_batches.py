"""Finding a step's TD targets, and the rewards and flags that they were made of.

The targets of ``rl`` are given those. Where a target y is written by hand, in Tensors or in NumPy,
they are read from its numbers: examples with equal rewards lie on a line y = r + γ max Q'.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis.anatomy import errors_in
from tinygrad_rl.diagnosis.mixing import is_short_decimal
from tinygrad_rl.operation import Value
from tinygrad_rl.watching.steps import SampledStep

#: A line is looked for among at most so many examples of a batch that has at least so many.
_MOST_POINTS, _SMALLEST_BATCH = 32, 8
#: Slopes are compared to so many decimal places.
_PLACES = 3


class TDBatch(NamedTuple):
    """The targets of one step, with a reward and a flag for each."""

    target: Tensor
    discount: float
    rewards: Value
    ended: Value
    #: By how much the rewards may have been misread.
    tolerance: float = 0
    #: The network's output that the next values were taken from, if that is known.
    source: Tensor | None = None


class TDReader:
    """Reads one step. ``outputs`` has what the networks returned, and what each was given."""

    def __init__(self, step: SampledStep, networks: Collection[Any]) -> None:
        self.step = step
        self.outputs = {
            result: args
            for function, args, _, result in step.calls
            if any(function is net for net in networks) and isinstance(result, Tensor)
        }
        operands = {x: None for node in step.grads for x in sources_of(node)}
        self.constants = [x for x in operands if not x.requires_grad and x.dtype.kind == "f"]
        self._given = [x for x in operands if hasattr(x, "backup")]

    def candidates(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each output that got no gradient, with each constant that may be made of it."""
        unlearned = [x for x in self.outputs if x not in self.step.grads and x.ndim]
        for output in [x for x in unlearned if len(x) >= _SMALLEST_BATCH][::-1][:2]:
            yield from ((output, y) for y in self.constants if y.size == len(output))

    def batches(self, known_discount: float) -> Iterator[TDBatch]:
        """Yield the step's TD targets, if it has any. Earlier steps may have shown γ, or else 0."""
        for y in self._given:
            reward, discount, future, ended = (
                np.broadcast_to(as_tensor(x).data, y.shape).ravel() for x in y.backup[:4]
            )
            outputs = (x for x, other in self.candidates() if other is y)
            source = next((x for x in outputs if (rows(x) == future[:, None]).any(1).all()), None)
            yield TDBatch(y, largest(discount), reward, ended | (discount == 0), 0, source)
        for output, y in () if self._given else self.candidates():
            if batch := self._by_hand(output, y, known_discount):
                yield batch
                return

    def _by_hand(self, output: Tensor, target: Tensor, known_discount: float) -> TDBatch | None:
        following, y = rows(output), rows(target)[:, 0]
        best, is_bare = following.max(1), is_short_decimal(y)
        discount = common_slope(best[~is_bare], y[~is_bare], 3 if np.sum(~is_bare) == 3 else 4)
        if np.sum(~is_bare) in (1, 2):  # too few for a line, as when the flag is inverted
            discount = known_discount
        if not discount or (discount > 1 and not self._is_unscaled()):
            return None
        tolerance = 10**-_PLACES / 2 * largest(following) + 1e-6 * largest(y)
        # Double Q-learning may have taken another action, and at an end y is r itself.
        readings = np.column_stack([y[:, None] - discount * following, y])
        usual = np.median((y - discount * best)[~is_bare])
        fits = abs(readings - usual) <= tolerance
        is_on_line = fits[:, :-1].any(1)
        ended = (fits[:, -1] | is_bare) & ~is_on_line & ~is_short_decimal(best)
        smallest = readings[np.arange(len(y)), abs(readings).argmin(1)]
        rewards = np.where(is_on_line, usual, smallest)
        # In q − r − γ max Q', the rewards are a constant of their own.
        others = [x.data.ravel() for x in self.constants if x.size == len(y) and x is not target]
        if others and largest(rewards) <= tolerance:
            rewards = max(others, key=largest)
        return TDBatch(target, discount, rewards, ended, tolerance, output)

    def _is_unscaled(self) -> bool:
        """Tell whether an error is taken of the outputs as they are, so that a slope is γ."""
        learned = [x.data for x in self.outputs if x in self.step.grads]
        predictions = [x.data for _, x, _ in errors_in(self.step.grads)]
        return any(np.isin(x, values).all() for x in predictions for values in learned)


def rows(tensor: Tensor) -> Value:
    """Return a row of float64 for each example."""
    return tensor.data.astype(float).reshape(len(tensor), -1)


def largest(values: Value) -> float:
    """Return the largest finite magnitude."""
    return float(np.max(abs(values), initial=0, where=np.isfinite(values)))


def common_slope(x: Value, y: Value, fewest: int = 4) -> float | None:
    """Return the slope of a line through many of the points. It is not 1."""
    x, kept = np.unique(x[:_MOST_POINTS], return_index=True)
    slopes = np.round((y[kept, None] - y[kept]) / (x[:, None] - x), _PLACES)
    values, counts = np.unique(slopes[(slopes > 0.1) & (slopes != 1)], return_counts=True)
    enough = max(len(x) ** 2 // 8, fewest * (fewest - 1))
    return float(values[counts.argmax()]) if counts.max(initial=0) >= enough else None
