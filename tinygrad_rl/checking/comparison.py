"""Compares a claimed gradient with finite differences, and narrows a mismatch down. Plain NumPy.

One probe moves a whole group of elements in a random direction, so a model of any size needs only
a few. A group that does not agree is halved until one element is left.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.checking import differences
from tinygrad_rl.checking.differences import ROUNDING, RTOL, UNDEFINED, Estimate, Verdict
from tinygrad_rl.checking.flat_function import Array, FlatFunction, length
from tinygrad_rl.operation import Value

Positions: TypeAlias = NDArray[np.intp]
F = TypeVar("F", bound=FlatFunction)

#: How many array elements the probes of one search may compute, not counting their ladders.
_EFFORT = 3e7
#: With more variables than this, neighbours share a probe.
_MOST_VARIABLES = 16
#: Results of up to this many elements are kept, to be weighed again by another seed.
_MOST_REMEMBERED = 2**18
_NOT_REACHED = "among too many kinks or unsteady points to be tried alone"


@dataclass(frozen=True)
class Claim:
    """What the backward pass says of Σ seed·f."""

    seed: Array
    gradient: Array
    #: How far rounding may move Σ seed·f.
    noise: float


@dataclass(frozen=True)
class Probe:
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
        return self.estimate.rounded

    @property
    def actual(self) -> float:
        return float(self.claim.gradient[self.position])


class Judgement(NamedTuple):
    """What became of some elements: they agree, were skipped for a reason, or mismatch."""

    positions: Positions
    reason: str = ""
    mismatch: Mismatch | None = None


def random_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return numbers of both signs, none near 0 or ±1, where a wrong rule could hide."""
    weights = rng.uniform(-0.3, 0.3, shape)
    return np.asarray(weights + np.copysign(0.5, weights))


class Comparison(Generic[F]):
    """A function at one point, ready to be probed."""

    def __init__(
        self,
        function: F,
        rng: np.random.Generator,
        rtol: float = RTOL,
        *,
        live: Value = True,
        seed: Array | None = None,
    ) -> None:
        """``live`` marks the results that count, and ``seed`` weighs them: at random by default."""
        self.function, self.rng, self.rtol, self.value = function, rng, rtol, function.value
        self.live = np.asarray(np.isfinite(self.value) & live)
        seed = random_weights(rng, self.value.shape) if seed is None else seed
        self.claim = self.claim_for(np.asarray(seed * self.live))
        #: How many extra probes a search can afford.
        self.budget = int(np.clip(_EFFORT / function.cost, 4, 64))

    def claim_for(self, seed: Array) -> Claim:
        """Run the backward pass with a seed."""
        gradient, noise = self.function.backward(seed)
        return Claim(seed, gradient, noise + ROUNDING * length(gradient * self.function.point))

    def is_repeatable(self) -> bool:
        """Tell whether a second call gives the same result, to rounding."""
        again = self.function.forward(self.function.point)
        if again.shape != self.value.shape:
            return False
        gap = np.where(self.live, again - self.value, 0)
        return bool(abs(np.sum(gap * self.claim.seed)) <= self.claim.noise)

    def probe(self, positions: Positions) -> Probe:
        """Return the axis of one element, or a random direction for several."""
        sizes = np.abs(self.function.point[positions])
        if len(positions) == 1:
            return Probe(positions, np.ones(1), float(sizes[0]))
        sample = sizes[:: len(sizes) // 1000 + 1]
        typical = float(np.median(sample[sample > 0])) if sample.any() else 0.0
        reach = np.maximum(sizes / typical, 1) if typical else 1
        return Probe(positions, random_weights(self.rng, sizes.shape) * reach, typical)

    def along(self, probe: Probe, t: float, call: Callable[[Array], Value]) -> Value:
        """Return ``call`` of a point some way along a probe, or None if it is not defined there."""
        point = self.function.point.copy()
        point[probe.positions] += t * probe.direction
        try:
            return call(point)
        except (ArithmeticError, ValueError, AssertionError):
            return None

    def _changes(self, probe: Probe, t: float) -> Array:
        if t in probe.changes:
            return probe.changes[t]
        value = self.along(probe, t, self.function.forward)
        defined = value is not None and np.shape(value) == self.value.shape
        changes = np.where(self.live, value - self.value if defined else np.nan, 0)
        if changes.size <= _MOST_REMEMBERED:
            probe.changes[t] = changes
        return changes

    def _total_change(self, probe: Probe, seed: Array) -> Callable[[float], float]:
        counted = seed != 0
        return lambda t: float(self._changes(probe, t)[counted] @ seed[counted])

    def estimates(self, probe: Probe, claim: Claim) -> Iterator[Estimate]:
        """Yield the slope along a probe, from one step size after another."""
        change = self._total_change(probe, claim.seed)
        for step in differences.ladder(probe.size):
            yield differences.estimate(change, step, probe.size, claim.noise)

    def judge(self, probe: Probe, claim: Claim) -> Verdict:
        """Try a claim along a probe."""
        slope = float(claim.gradient[probe.positions] @ probe.direction)
        verdict = differences.judge(slope, self.estimates(probe, claim), self.rtol)
        if verdict.estimate is not None and not self.live.all():
            # These elements may feed only results that were left out.
            unseen = verdict.estimate.steepness == 0 and slope == 0 and len(probe.positions) == 1
            if unseen or not math.isfinite(slope):
                return Verdict("unknown", reason=UNDEFINED)
        return verdict

    def judgements(self, *, one_by_one: bool = True, together: bool = False) -> Iterator[Judgement]:
        """Account for every element. With ``one_by_one``, small arrays skip the group probe.

        With ``together``, all variables share the first probe.
        """
        groups: deque[Positions] = deque()
        has_results = self.live.any() or not self.live.size
        for positions in self._first_groups(1 if together else _MOST_VARIABLES):
            finite = np.isfinite(self.function.point[positions]) & has_results
            if not finite.all():
                yield Judgement(positions[~finite], UNDEFINED)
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
                yield Judgement(positions[~tried], _NOT_REACHED)

    def _first_groups(self, most: int) -> list[Positions]:
        """Return the positions of each variable; of several together, where they are many."""
        starts = self.function.starts
        stride = -(-(len(starts) - 1) // most)
        bounds = [*starts[:-1:stride], starts[-1]]
        return [np.arange(*ends) for ends in itertools.pairwise(bounds)]

    def _try_group(self, positions: Positions, later: deque[Positions]) -> Iterator[Judgement]:
        if len(positions) == 1:
            yield self._try_element(positions[0])
            return
        broken = ~np.isfinite(self.claim.gradient[positions])
        if broken.any():  # no direction that includes these can agree
            suspect = positions[broken][0]
        else:
            verdict = self.judge(probe := self.probe(positions), self.claim)
            if verdict.outcome == "right":
                yield Judgement(positions)
                return
            suspect = verdict.estimate and self._worst_element(probe, verdict.estimate.step)
        if suspect is not None:
            yield self._try_element(suspect)
            positions, broken = positions[positions != suspect], broken[positions != suspect]
        later.extend(part for part in self._split(positions, broken) if len(part))

    def _split(self, positions: Positions, broken: NDArray[np.bool_]) -> list[Positions]:
        """Part the likely trouble from the rest: broken gradients, then zeros, then by size."""
        sizes = np.abs(self.function.point[positions])
        for apart in (broken, sizes == 0):
            if apart.any() and not apart.all():
                return [positions[~apart], positions[apart]]
        return np.array_split(positions[np.argsort(sizes, kind="stable")], 2)

    def _worst_element(self, probe: Probe, step: float) -> np.intp:
        """Halve a probe that mismatches, keeping the half with the larger share of the gap."""

        def gap(part: Probe) -> float:
            change = self._total_change(part, self.claim.seed)
            slope = (change(step) - change(-step)) / (2 * step)
            return slope - float(self.claim.gradient[part.positions] @ part.direction)

        whole = gap(probe)
        while (half := len(probe.positions) // 2) > 0:
            first, second = (
                Probe(probe.positions[part], probe.direction[part], probe.size)
                for part in (slice(half), slice(half, None))
            )
            share = gap(first)
            probe, whole = (
                (first, share) if abs(share) > abs(whole - share) else (second, whole - share)
            )
        return np.intp(probe.positions[0])

    def _try_element(self, position: np.intp) -> Judgement:
        probe = self.probe(np.array([position]))
        verdict = self.judge(probe, self.claim)
        if verdict.outcome == "right":
            return Judgement(probe.positions)
        # One result alone is easier to read, and is free of the other results' rounding.
        alone = verdict
        for output in self._suspect_outputs(probe, verdict):
            seed = np.zeros(self.value.shape)
            seed.flat[output] = 1
            alone = self.judge(probe, claim := self.claim_for(seed))
            if alone.outcome == "wrong" and alone.estimate is not None:
                mismatch = Mismatch(int(position), claim, alone.estimate, output)
                return Judgement(probe.positions, mismatch=mismatch)
        if verdict.estimate is None or alone.estimate is None:
            return Judgement(probe.positions, verdict.reason or alone.reason)
        mismatch = Mismatch(int(position), self.claim, verdict.estimate, None)
        return Judgement(probe.positions, mismatch=mismatch)

    def _suspect_outputs(self, probe: Probe, verdict: Verdict) -> Iterator[int]:
        """Yield the result that the element moves most, then the one with the largest gap."""
        if verdict.reason == UNDEFINED or (verdict.estimate is None and self.value.size == 1):
            return
        step = verdict.estimate.step if verdict.estimate else differences.ladder(probe.size)[0]
        slopes = np.ravel(self._changes(probe, step) - self._changes(probe, -step)) / (2 * step)
        outputs = np.flatnonzero(self.live)
        if not outputs.size:
            return
        yield int(outputs[np.argmax(np.abs(slopes[outputs]))])

        def gap(part: Positions) -> float:
            seed = np.zeros(self.value.shape)
            seed.flat[part] = self.claim.seed.flat[part]
            claimed = self.claim_for(seed).gradient[probe.positions[0]]
            return float(abs(claimed - slopes[part] @ seed.flat[part]))

        if verdict.estimate is not None and outputs.size > 1:
            while outputs.size > 1:
                outputs = max(np.array_split(outputs, 2), key=gap)
            yield int(outputs[0])
