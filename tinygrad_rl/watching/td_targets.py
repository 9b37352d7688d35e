"""What is wrong with a run's TD targets, or with the loss that is made of them."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.diagnosis.anatomy import errors_in, op_name
from tinygrad_rl.diagnosis.mixing import commonest, is_short_decimal
from tinygrad_rl.watching.measurements import Sample
from tinygrad_rl.watching.steps import SampledStep
from tinygrad_rl.watching.td_batches import TDBatch, TDReader, common_slope, largest, rows

#: The absence of ends is reported only after so many steps.
_PATIENCE = 1000
_FEWEST_EXAMPLES = 200
#: Episodes that end more often than this are hardly longer than a step.
_MOST_ENDED = 0.85
_SUMS = ("add", "subtract")


class TDTargets:
    """What the samples so far say of the targets. Findings are marked at ``weight``."""

    def __init__(self, networks: Collection[Any], weight: Tensor) -> None:
        self._networks, self._weight = networks, weight
        self._examples = self._ended = 0
        self._discount = self._extreme_target = 0.0
        #: Some reward was this low, and some this high, even if each was misread.
        self._lowest, self._highest = math.inf, -math.inf
        self._middles: set[tuple[float, float]] = set()

    def add(self, step: SampledStep, sample: Sample) -> Iterator[Finding]:
        """Take in a step, and yield the faults that it shows by itself."""
        reader = TDReader(step, self._networks)
        batches = [*reader.batches(self._discount)]
        for batch in batches:
            self._count(batch)
            yield from _from_the_same_states(reader, batch)
            yield from _wrong_loss(reader, batch.target, math.isfinite(sample.loss_after))
        for output, target in () if batches else reader.candidates():
            yield from _index_for_value(output, target)
            yield from self._max_over_the_batch(output, target)

    def _count(self, batch: TDBatch) -> None:
        self._examples += batch.ended.size
        self._ended += int(batch.ended.sum())
        self._discount = max(self._discount, batch.discount)
        if (values := batch.target.data[np.isfinite(batch.target.data)]).size:
            self._extreme_target = max(self._extreme_target, values.min(), values.max(), key=abs)
            self._lowest = min(self._lowest, batch.rewards.min() + batch.tolerance)
            self._highest = max(self._highest, batch.rewards.max() - batch.tolerance)

    def _max_over_the_batch(self, output: Tensor, target: Tensor) -> Iterator[Finding]:
        """The target that different states share lies on a line with their max, step by step."""
        best, y = rows(output).max(1), target.data.ravel()
        if len(self._middles) >= 12 or not (computed := abs(y - y.round()) > 0).any():
            return
        value, sharers = commonest(y[computed])
        spread = np.ptp(best[computed][sharers])  # one state may round two ways
        if 4 * sharers.sum() > len(y) and spread > 1e-4 * largest(output.data):
            self._middles.add((best.max(), value))
            if common_slope(*np.transpose(sorted(self._middles))):
                yield Finding(
                    "mixing",
                    "Every example's target follows the largest next value in the whole batch. "
                    "Give that max axis=1.",
                    self._weight,
                )

    def done_flags(self, steps: int) -> Iterator[Finding]:
        """Report ends that are nearly all, or none where only an end could make a difference.

        Tasks of one step, and tasks with no end whose rewards differ, are as they should be.
        """
        if self._examples < _FEWEST_EXAMPLES:
            return
        seen = f"{self._examples:,} sampled targets"
        if _MOST_ENDED * self._examples < self._ended < self._examples:
            yield Finding(
                "done_flag",
                f"{self._ended:,} of {seen} are the reward alone, as at the end of an episode. "
                "Unless most episodes last one step, the flag is inverted: the next value counts "
                "where terminated is false, as in r + γ * (1 - terminated) * max Q(s', a).",
                self._weight,
            )
        if steps >= _PATIENCE and not self._ended and 0 < self._highest <= self._lowest:
            yield Finding(
                "done_flag",
                f"All {seen} have the same reward and none ends an episode, so no action looks "
                "better than another. If episodes do fail, the flag is lost on its way: where "
                "terminated is true, the target must be the reward alone.",
                self._weight,
            )

    def too_large(self) -> Iterator[Finding]:
        """Report targets beyond max |r| / (1 − γ), which no return exceeds."""
        discount, value = self._discount, self._extreme_target
        reward = float(f"{max(self._highest, -self._lowest, 0):.2g}")
        if discount > 1:
            yield Finding(
                "value_too_large",
                f"The targets are r + {discount:.4g} * max Q(s', a). With a factor above 1, "
                "Q-values grow without bound. Check γ, and that the next value is added once.",
                self._weight,
            )
        # A sample may have missed a rare reward, and a fresh network gives values near 1.
        if discount < 1 and abs(value) > 2 * max(reward, 1) / (1 - discount):
            causes = ["a lost done flag, as no sampled target ends an episode"] * (not self._ended)
            if value * self._lowest < 0 and value * self._highest < 0:
                causes += ["a wrong sign in the loss or the update, as no reward has that sign"]
            causes += [
                "targets that feed on their own errors (lower lr, update the target network less "
                "often, or use rl.double_q_target)"
            ]
            yield Finding(
                "value_too_large",
                f"Q-values have reached {value:.3g}, and rewards of up to about {reward:g} in size "
                f"with γ = {discount:.4g} allow no more than ±{reward / (1 - discount):.3g}. Look "
                f"for {'; or '.join(causes)}.",
                self._weight,
            )


def _from_the_same_states(reader: TDReader, batch: TDBatch) -> Iterator[Finding]:
    if batch.source is None:
        return
    inputs = {
        x: as_tensor(args[0]).data
        for x, args in reader.outputs.items()
        if len(args) == 1 and isinstance(args[0], Tensor | np.ndarray)
    }
    learned = [states for x, states in inputs.items() if x in reader.step.grads]
    is_same = len(learned) == 1 and np.array_equal(learned[0], inputs.get(batch.source, ()))
    if is_same and len(np.unique(batch.source.data, axis=0)) >= 4:
        yield Finding(
            "wrong_target",
            "The next values in the target come from the very states of the prediction. Give the "
            "network s' there, and check that s' is not stored as s or edited in place.",
            batch.target,
        )


def _index_for_value(output: Tensor, target: Tensor) -> Iterator[Finding]:
    """Look for y = r + γ argmax Q'. Labels may follow an argmax too, but by steps of 1 or more."""
    index, y = rows(output).argmax(1), rows(target)[:, 0]
    if not is_short_decimal(y).all() or np.sum(np.bincount(index) >= 4) < 2:
        return
    low, high = np.argsort(np.bincount(index))[-2:]
    slope = (np.median(y[index == high]) - np.median(y[index == low])) / (high - low)
    if 0.8 < slope < 1 and commonest(np.round(y - slope * index, 4))[1].mean() > 0.75:
        yield Finding(
            "wrong_target",
            f"The targets are r + {slope:.4g} * argmax Q(s', a), which is the number of the best "
            "action. For its value, use max.",
            target,
        )


def _wrong_loss(reader: TDReader, target: Tensor, is_descent: bool) -> Iterator[Finding]:
    """Any measure of an error pulls each prediction toward its own target."""
    grads = reader.step.grads
    for error, prediction, constant in errors_in(grads):
        if constant is not target or target.size < 2:
            continue
        users = [x for x in grads for y in sources_of(x) if y is error or y is prediction]
        # With more terms to come, as in q − γ max Q' − r, this is not the error yet.
        is_whole = all(x is error or x.size == 1 or op_name(x) not in _SUMS for x in users)
        is_alone = sum(prediction is y for x in set(users) for y in x.inputs) == 1
        slopes = grads[prediction]
        pushes = (slopes * (prediction.data - target.data))[slopes != 0] < 0
        if op_name(prediction) == "max" and sources_of(prediction)[0] in reader.outputs:
            text = (
                "The prediction is the largest Q-value, whichever action was taken. Use that of "
                "the action taken: q[np.arange(len(actions)), actions]."
            )
        elif not (is_whole and is_alone and is_descent and pushes.any()):
            continue
        elif not np.ptp(slopes):
            text = (
                "Every prediction gets the same gradient, whether it is above or below its target. "
                "Square each error before the mean, or use rl.td_loss."
            )
        elif pushes.all():
            text = (
                "The loss falls as the TD errors grow, so updates push each prediction away from "
                "its target. Is there a minus sign too many?"
            )
        else:
            continue
        yield Finding("wrong_loss", text, error)
