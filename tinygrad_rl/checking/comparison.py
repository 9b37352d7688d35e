"""Compares a backpropagated gradient with finite differences, and narrows a mismatch down.

One probe moves a whole group of elements in a random direction, so a model of any size needs only
a few. A group that does not agree is halved until one element is left.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.checking import differences
from tinygrad_rl.checking.differences import ROUNDING, UNDEFINED, Estimate, Verdict
from tinygrad_rl.checking.graph_function import Array, Run, Subject, flatten
from tinygrad_rl.core import Tensor, backpropagate
from tinygrad_rl.operation import Value

Positions: TypeAlias = NDArray[np.intp]

#: How many array elements the probes of one search may compute, not counting their ladders.
_EFFORT = 3e7
#: What running one node costs, in elements.
_NODE_COST = 1000
#: With more variables than this, neighbours share a probe.
_MOST_VARIABLES = 16
#: Results of up to this many elements are kept, to be weighed again by another seed.
_MOST_REMEMBERED = 2**18
_NOT_REACHED = "among too many kinks or unsteady points to be tried alone"


@dataclass(frozen=True)
class Claim:
    """What backpropagation says of Σ seed·f."""

    seed: Array
    gradient: Array
    #: How far rounding may move Σ seed·f.
    noise: float


@dataclass(frozen=True)
class Line:
    """A direction to move some elements in, and the size of their values."""

    positions: Positions
    direction: Array
    size: float
    #: How the result changed at the distances visited so far.
    changes: dict[float, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Mismatch:
    """An element whose gradient finite differences refute."""

    position: int
    claim: Claim
    estimate: Estimate
    #: The one element of the result that the claim is about, if it is not a weighted sum.
    output: int | None

    @property
    def expected(self) -> float:
        slope = self.estimate.slope
        return slope if abs(slope) > self.estimate.error else 0.0

    @property
    def actual(self) -> float:
        return float(self.claim.gradient[self.position])


class Outcome(NamedTuple):
    """What became of some elements: they agree, were skipped for a reason, or mismatch."""

    positions: Positions
    reason: str = ""
    mismatch: Mismatch | None = None


def random_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return numbers of both signs, none near 0 or ±1, where a wrong rule could hide."""
    weights = rng.uniform(-0.3, 0.3, shape)
    return np.asarray(weights + np.copysign(0.5, weights))


def _norm(values: Value) -> float:
    """Return the length of the finite values, with no overflow."""
    sizes = np.abs(values)
    if sizes.ndim == 0:
        return float(sizes) if math.isfinite(sizes) else 0.0
    sizes = sizes[np.isfinite(sizes)]
    peak = sizes.max(initial=0)
    return float(peak * np.linalg.norm(sizes / peak)) if peak else 0.0


class Comparison:
    """A function at one point, ready to be probed."""

    def __init__(
        self, subject: Subject, rng: np.random.Generator, rtol: float, live: Value = True
    ) -> None:
        """``live`` marks the elements of the result that count."""
        self.subject, self.rng, self.rtol = subject, rng, rtol
        self.base = subject.run(subject.point)
        self.value = np.asarray(self.base.root._array, np.float64)
        self.live = np.asarray(np.isfinite(self.value) & live)
        grads = self._backpropagate(seed := random_weights(rng, self.value.shape) * self.live)
        self.claim = self._claim_from(seed, grads)
        work = sum(node.size + _NODE_COST for node in grads)
        #: How many extra probes a search can afford.
        self.budget = int(np.clip(_EFFORT / work, 4, 64))

    def _backpropagate(self, seed: Array) -> dict[Tensor, Value]:
        return backpropagate(self.base.root, seed[()])

    def _claim_from(self, seed: Array, grads: dict[Tensor, Value]) -> Claim:
        leaves = self.base.leaves
        gradient = flatten([grads[x] if x in grads else np.zeros(x.shape) for x in leaves])
        # Rounding a node by one part in 2⁵² moves the result by that much of gradient × value.
        noise = ROUNDING * _norm(gradient * self.subject.point)
        for node, grad in grads.items():
            if node.op is not None or node is self.base.root:
                info = np.finfo(node.dtype if node.dtype.kind == "f" else np.float64)
                noise += 4 * float(info.eps) * _norm(grad * (abs(node._array * 1.0) + info.tiny))
        return Claim(np.asarray(seed), gradient, noise)

    def claim_for(self, seed: Array) -> Claim:
        """Backpropagate another seed."""
        return self._claim_from(seed, self._backpropagate(seed))

    def is_repeatable(self) -> bool:
        """Tell whether a second call gives the same result, to rounding."""
        again = self.subject.run(self.subject.point).root._array
        if again.shape != self.value.shape:
            return False
        gap = np.where(self.live, again - self.value, 0)
        return bool(abs(np.sum(gap * self.claim.seed)) <= self.claim.noise)

    def line(self, positions: Positions) -> Line:
        """Return the axis of one element, or a random direction for several."""
        sizes = np.abs(self.subject.point[positions])
        if len(positions) == 1:
            return Line(positions, np.ones(1), float(sizes[0]))
        sample = sizes[:: len(sizes) // 1000 + 1]
        typical = float(np.median(sample[sample > 0])) if sample.any() else 0.0
        reach = np.maximum(sizes / typical, 1) if typical else 1
        return Line(positions, random_weights(self.rng, sizes.shape) * reach, typical)

    def run_at(self, line: Line, t: float, **how: bool) -> Run | None:
        """Call the function some way along a line. Return None if it is not defined there."""
        point = self.subject.point.copy()
        point[line.positions] += t * line.direction
        try:
            run = self.subject.run(point, **how)
        except (ArithmeticError, ValueError, AssertionError):
            return None
        return run if run.root.shape == self.value.shape else None

    def _changes(self, line: Line, t: float) -> Array:
        if t in line.changes:
            return line.changes[t]
        run = self.run_at(line, t, quick=True)
        changes = np.where(self.live, np.nan if run is None else run.root._array - self.value, 0)
        if changes.size <= _MOST_REMEMBERED:
            line.changes[t] = changes
        return changes

    def _total_change(self, line: Line, seed: Array) -> Callable[[float], float]:
        counted = seed != 0
        return lambda t: float(self._changes(line, t)[counted] @ seed[counted])

    def judge(self, line: Line, claim: Claim) -> Verdict:
        """Try a claim along a line."""
        slope = float(claim.gradient[line.positions] @ line.direction)
        change = self._total_change(line, claim.seed)
        estimates = (
            differences.estimate(change, step, line.size, claim.noise)
            for step in differences.ladder(line.size)
        )
        verdict = differences.judge(slope, estimates, self.rtol)
        if verdict.estimate is not None and not self.live.all():
            # These elements may feed only results that were left out.
            unseen = verdict.estimate.steepness == 0 and slope == 0 and len(line.positions) == 1
            if unseen or not math.isfinite(slope):
                return Verdict("unknown", reason=UNDEFINED)
        return verdict

    def outcomes(self, *, one_by_one: bool = True) -> Iterator[Outcome]:
        """Account for every element. With ``one_by_one``, small arrays skip the group probe."""
        groups: deque[Positions] = deque()
        for positions in self._first_groups():
            finite = np.isfinite(self.subject.point[positions]) & self._has_results()
            if not finite.all():
                yield Outcome(positions[~finite], UNDEFINED)
            if one_by_one and len(positions) <= self.budget:
                yield from map(self._try_element, positions[finite])
            elif finite.any():
                groups.append(positions[finite])

        probes = len(groups) + self.budget
        while groups and probes > 0:
            probes -= 1
            yield from self._try_group(groups.popleft(), groups)
        for positions in groups:
            tried = np.zeros(len(positions), bool)
            count = min(len(positions), -(-self.budget // len(groups)))
            tried[self.rng.choice(len(positions), count, replace=False)] = True
            yield from map(self._try_element, positions[tried])
            if not tried.all():
                yield Outcome(positions[~tried], _NOT_REACHED)

    def _has_results(self) -> bool:
        return bool(self.live.any()) or not self.live.size

    def _first_groups(self) -> list[Positions]:
        """Return the positions of each variable; of several together, where they are many."""
        starts = self.subject.starts
        stride = -(-(len(starts) - 1) // _MOST_VARIABLES)
        bounds = [*starts[:-1:stride], starts[-1]]
        return [np.arange(*ends) for ends in itertools.pairwise(bounds)]

    def _try_group(self, positions: Positions, later: deque[Positions]) -> Iterator[Outcome]:
        if len(positions) == 1:
            yield self._try_element(positions[0])
            return
        broken = ~np.isfinite(self.claim.gradient[positions])
        if broken.any():  # no direction that includes these can agree
            suspect = positions[broken][0]
        else:
            verdict = self.judge(line := self.line(positions), self.claim)
            if verdict.outcome == "right":
                yield Outcome(positions)
                return
            suspect = verdict.estimate and self._worst_element(line, verdict.estimate.step)
        if suspect is not None:
            yield self._try_element(suspect)
            positions, broken = positions[positions != suspect], broken[positions != suspect]
        later.extend(part for part in self._split(positions, broken) if len(part))

    def _split(self, positions: Positions, broken: NDArray[np.bool_]) -> list[Positions]:
        """Part the likely trouble from the rest: broken gradients, then zeros, then by size."""
        sizes = np.abs(self.subject.point[positions])
        for apart in (broken, sizes == 0):
            if apart.any() and not apart.all():
                return [positions[~apart], positions[apart]]
        return np.array_split(positions[np.argsort(sizes)], 2)

    def _worst_element(self, line: Line, step: float) -> np.intp:
        """Halve a line that mismatches, keeping the half with the larger share of the gap."""

        def gap(part: Line) -> float:
            change = self._total_change(part, self.claim.seed)
            slope = (change(step) - change(-step)) / (2 * step)
            return slope - float(self.claim.gradient[part.positions] @ part.direction)

        whole = gap(line)
        while (half := len(line.positions) // 2) > 0:
            first, second = (
                Line(line.positions[part], line.direction[part], line.size)
                for part in (slice(half), slice(half, None))
            )
            share = gap(first)
            line, whole = (
                (first, share) if abs(share) > abs(whole - share) else (second, whole - share)
            )
        return np.intp(line.positions[0])

    def _try_element(self, position: np.intp) -> Outcome:
        line = self.line(np.array([position]))
        verdict = self.judge(line, self.claim)
        if verdict.outcome == "right":
            return Outcome(line.positions)
        # One result alone is easier to read, and is free of the other results' rounding.
        alone = verdict
        for output in self._suspect_outputs(line, verdict):
            seed = np.zeros(self.value.shape)
            seed.flat[output] = 1
            alone = self.judge(line, claim := self.claim_for(seed))
            if alone.outcome == "wrong" and alone.estimate is not None:
                mismatch = Mismatch(int(position), claim, alone.estimate, output)
                return Outcome(line.positions, mismatch=mismatch)
        if verdict.estimate is None or alone.estimate is None:
            return Outcome(line.positions, verdict.reason or alone.reason)
        mismatch = Mismatch(int(position), self.claim, verdict.estimate, None)
        return Outcome(line.positions, mismatch=mismatch)

    def _suspect_outputs(self, line: Line, verdict: Verdict) -> Iterator[int]:
        """Yield the result that the element moves most, then the one with the largest gap."""
        if verdict.reason == UNDEFINED or (verdict.estimate is None and self.value.size == 1):
            return
        step = verdict.estimate.step if verdict.estimate else differences.ladder(line.size)[0]
        slopes = np.ravel(self._changes(line, step) - self._changes(line, -step)) / (2 * step)
        outputs = np.flatnonzero(self.live)
        if not outputs.size:
            return
        yield int(outputs[np.argmax(np.abs(slopes[outputs]))])

        def gap(part: Positions) -> float:
            seed = np.zeros(self.value.shape)
            seed.flat[part] = self.claim.seed.flat[part]
            claimed = self.claim_for(seed).gradient[line.positions[0]]
            return float(abs(claimed - slopes[part] @ seed.flat[part]))

        if verdict.estimate is not None and outputs.size > 1:
            while outputs.size > 1:
                outputs = max(np.array_split(outputs, 2), key=gap)
            yield int(outputs[0])
