"""A step size that is far too high or far too low.

Both are judged on a step's own batch, where noise plays no part: an update that starts downhill
and ends higher up was too long, and one that could have been 100 times as long was too short.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.operation import Value
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.watching.measurements import Sample, loss_along, squares
from tinygrad_rl.watching.steps import SampledStep

#: Updates below this share of the weights, that add up to less than that share, go nowhere.
_TINY_UPDATE, _TINY_DISTANCE = 1e-4, 0.01
_FEWEST_STEPS = 20
#: Below the first share of the weights an update may raise the loss, as any does at a minimum.
_SMALL_UPDATE, _LARGE_UPDATE = 0.02, 0.5


class StepSize:
    """What the samples so far say of the step size. ``start`` has the first weights."""

    def __init__(self, start: Mapping[Parameter, Value], optimizer: Optimizer | None) -> None:
        self._start, self._optimizer, self._weight = start, optimizer, next(iter(start))
        self._recent: deque[Sample] = deque(maxlen=8)
        self._first_loss = self._largest_update = math.nan
        self._could_go_further = True
        #: The first large update that overshot, and the one that is held against the run.
        self._jump: Sample | None = None
        self._culprit: Sample | None = None
        self._highest = 0.0

    def add(self, step: SampledStep, sample: Sample) -> None:
        """Take in a sample."""
        if not self._recent:
            self._first_loss = abs(sample.loss)
        self._recent.append(sample)
        self._largest_update = float(np.fmax(self._largest_update, sample.total_update))
        is_tiny = 0 < self._largest_update < _TINY_UPDATE and math.isfinite(sample.loss_after)
        if is_tiny and self._could_go_further and step.number < _FEWEST_STEPS:
            self._could_go_further = loss_along(step, [*self._start], 100) <= sample.loss_after
        if _overshoots(sample):
            self._highest = max(self._highest, sample.loss_after)
            if self._jump is None and sample.total_update > _LARGE_UPDATE:
                self._jump = sample
        self._culprit = self._culprit or self._harmful_update()

    def _recent_loss(self) -> float:
        return statistics.median(abs(sample.loss) for sample in [*self._recent][-5:])

    def _harmful_update(self) -> Sample | None:
        """Return an update that overshot, if the loss has leapt or does not fall."""
        first, overshoots = self._first_loss, [x for x in self._recent if _overshoots(x)]
        wild = [
            x for x in overshoots if x.total_update > _LARGE_UPDATE and x.loss_after > 3 * first
        ]
        if len(wild) >= 2 or (wild and self._highest > 100 * first):
            return wild[0]
        if len(self._recent) != self._recent.maxlen or self._recent_loss() < 0.7 * first:
            return None
        has_risen = len(overshoots) >= 2 and self._recent_loss() > 1.5 * first
        return self._jump or (overshoots[0] if has_risen else None)

    def too_high(self) -> Iterator[Finding]:
        """Report that update, unless the leap was modest and the run has learned well since."""
        worst, first = self._culprit, self._first_loss
        if worst and not (self._highest < 30 * first and self._recent_loss() < 0.2 * first):
            yield Finding(
                "step_too_high",
                f"The step size is too high: one update moved the weights by "
                f"{worst.total_update:.2g} times their size, and took the loss on its own batch "
                f"from {worst.loss:.3g} up to {worst.loss_after:.3g}. Lower {self._lr()} by a "
                "factor of 10 or more, or scale the data.",
                self._weight,
                step=worst.step,
            )

    def too_low(self, steps: int) -> Iterator[Finding]:
        """Report updates that go nowhere, although there is a slope."""
        if steps < _FEWEST_STEPS or not self._largest_update < _TINY_UPDATE:
            return
        slopes = [size for sample in self._recent for size in sample.gradient.values()]
        has_lr = self._optimizer is None or self._optimizer.lr
        if not (self._could_go_further and has_lr and max(slopes, default=0) > 1e-6):
            return
        size = sum(map(squares, self._start.values()))
        distance = math.sqrt(sum(squares(p.data - old) for p, old in self._start.items()) / size)
        if distance < _TINY_DISTANCE:
            yield Finding(
                "step_too_low",
                "The step size is too low: no sampled update moved the weights by more than "
                f"{self._largest_update:.1g} of their size, and {steps:,} steps have moved them by "
                f"{distance:.1g}. Raise {self._lr()} by a factor of 100 or more.",
                self._weight,
            )

    def _lr(self) -> str:
        return f"lr (now {self._optimizer.lr:g})" if self._optimizer else "lr"


def _overshoots(sample: Sample) -> bool:
    is_higher = sample.loss_after > sample.loss + 0.1 * abs(sample.loss)
    return is_higher and sample.total_update > _SMALL_UPDATE
