"""The slope of a function of one number, with an error bar, and what it says of a claimed slope.

No single step suits every function: a long one crosses kinks and curves, and a short one drowns in
rounding. So a claim is tried against a ladder of steps.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from tinygrad_rl.operation import Value

#: The relative gap that is allowed on top of the measured error.
RTOL = 1e-6
#: The rounding error that is allowed for in a number near 1.
ROUNDING = 4 * 2.0**-52
#: The inner step over the outer one. Far from any simple fraction, so that a staircase or a wave
#: does not look the same from both.
_RATIO = (3 - math.sqrt(5)) / 2
#: An error bar below this share of a slope can tell it from one that is 0.1% off.
_PRECISE = 1e-4
#: A slope that only rounding keeps from 0 counts as known if its error bar is below this, over a
#: distance of 1 or of the value's own size.
_NEGLIGIBLE = 1e-7

KINK = "a kink or a jump"
ILL_CONDITIONED = "ill-conditioned: no step size gives a steady slope"
UNDEFINED = "not finite or not defined, at or beside the point"


def ladder(size: float) -> list[float]:
    """Return the steps to try at a value of this size, the most promising first.

    They follow the value, as log needs, and also stay near 1, as sin needs at a large value and
    exp at a tiny one.
    """
    scales = [size] if 0.1 <= size <= 10 else [size, 1.0]
    shares = (1e-5, 1e-7, 1e-3, 1e-9, 1e-2, 1e-1, 1e-11, 1e-13)
    steps = [share * scale for share in shares for scale in scales]
    return [step for step in steps if step > max(5e-14 * size, 1e-305)]


def offsets(step: float, size: float) -> tuple[float, float, float, float]:
    """Return the four places to visit, rounded so that adding them to the value is exact."""
    outer, inner = (size + step) - size, (size + step * _RATIO) - size
    return outer, -outer, inner, -inner


class Slopes(NamedTuple):
    """What four changes of a value say of its slope. Each field may be an array."""

    #: The two central differences, extrapolated to step 0.
    slope: Value
    #: How far those two are apart.
    drift: Value
    #: The slope to the right minus the slope to the left, extrapolated to step 0.
    corner: Value
    #: The size of the one-sided slopes, at the outer and at the inner step.
    outer: Value
    inner: Value


def slopes_from(changes: Sequence[Value], places: Sequence[float]) -> Slopes:
    """Combine f(x + t) − f(x) at the four ``offsets``."""
    right, left, near_right, near_left = (c / t for c, t in zip(changes, places, strict=True))
    ratio = places[2] / places[0]
    far, near = (right + left) / 2, (near_right + near_left) / 2
    return Slopes(
        slope=near + (near - far) * (ratio**2 / (1 - ratio**2)),
        drift=abs(far - near),
        corner=abs((near_right - near_left) - ratio * (right - left)) / (1 - ratio),
        outer=(abs(right) + abs(left)) / 2,
        inner=(abs(near_right) + abs(near_left)) / 2,
    )


class Estimate(NamedTuple):
    """A slope from one step size."""

    step: float
    size: float
    slope: float
    #: The error that the samples themselves show: curvature, a kink or noise.
    scatter: float
    #: The error that rounding could cause without showing in the samples.
    rounding: float
    steepness: float

    @property
    def error(self) -> float:
        return self.scatter + self.rounding

    @property
    def rounded(self) -> float:
        """The slope, or 0 if the error bar includes that."""
        return self.slope if abs(self.slope) > self.error else 0.0

    def covers(self, slope: float, rtol: float, margin: float = 1) -> bool:
        """Tell whether a slope lies within so many error bars."""
        return abs(slope - self.slope) <= margin * self.error + rtol * abs(self.slope)

    def resolves(self, share: float) -> bool:
        """Tell whether the error bar is a small share of the slope."""
        return self.error < share * abs(self.slope)

    @property
    def is_negligible(self) -> bool:
        """Whether the error is mere rounding, and too small to matter beside any slope."""
        return self.scatter <= self.rounding <= _NEGLIGIBLE / max(self.size, 1)

    def is_level(self, steepness: float) -> bool:
        """Tell whether the slope is surely 0, next to the slopes around it or to rounding."""
        small = self.is_negligible or self.error < _PRECISE * max(steepness, self.steepness)
        return small and abs(self.slope) <= self.error


def estimate(change: Callable[[float], float], step: float, size: float, noise: float) -> Estimate:
    """Estimate the slope of ``change`` at 0, where rounding moves its values by about ``noise``."""
    places = offsets(step, size)
    found = slopes_from([change(t) for t in places], places)
    if found.outer == 0:  # the change may have been lost inside an operation, as in log(1 + x)
        noise = max(noise, ROUNDING)
    scatter = found.drift + found.corner
    return Estimate(step, size, found.slope, scatter, noise / places[2], found.outer)


class Verdict(NamedTuple):
    """What the ladder says of a claimed slope, with the estimate or the reason behind it."""

    outcome: Literal["right", "wrong", "unknown"]
    estimate: Estimate | None = None
    reason: str = ""
    #: Where the outcome is unknown: the slope that has the least error.
    guess: float = math.nan


def judge(claim: float, estimates: Iterable[Estimate], rtol: float) -> Verdict:
    """Accept a claim once one precise estimate agrees. Refuse it only if all evidence does."""
    seen: list[Estimate] = []
    against: list[Estimate] = []
    undefined = False
    for found in estimates:
        if not math.isfinite(found.slope + found.scatter):
            undefined = True
            continue
        seen.append(found)
        # The allowance for rounding is a worst case. Digits that match show that it did not occur.
        exact = abs(claim - found.slope) + found.scatter < min(rtol, _PRECISE) * abs(found.slope)
        level = found.is_level(seen[0].steepness if found.step < seen[0].step else 0)
        if (exact or level or found.resolves(_PRECISE)) and _backs(found, claim, against, rtol):
            return Verdict("right", found)
        if (level or found.resolves(10 * _PRECISE)) and not found.covers(claim, rtol, margin=10):
            against.append(found)

    best = min(seen, key=lambda e: e.error, default=None)
    if against:
        if _stands(against[0], claim, seen, rtol) and not _cancels(against[0], claim, seen, rtol):
            return Verdict("wrong", against[0])
    elif best is not None:
        unmoved = not undefined and not any(e.steepness for e in seen)
        if (best.is_negligible and best.covers(claim, rtol)) or (unmoved and claim == 0):
            return Verdict("right", best)
    return Verdict("unknown", None, _obstacle(seen, undefined), best.slope if best else math.nan)


def _backs(found: Estimate, claim: float, rivals: Sequence[Estimate], rtol: float) -> bool:
    """Tell whether an estimate agrees with a claim, and could tell it from the rival slopes."""
    return found.covers(claim, rtol) and not any(found.covers(e.slope, 0) for e in rivals)


def _stands(refutation: Estimate, claim: float, seen: Sequence[Estimate], rtol: float) -> bool:
    """Tell whether another step size bears a refutation out, and none speaks against it."""
    slope, others = refutation.slope, [e for e in seen if e is not refutation]
    if any(e.resolves(0.3) and _backs(e, claim, [refutation], 0) for e in others):
        return False
    finer = [e for e in others if e.step < refutation.step]
    sharp = [e for e in finer if e.is_level(0) or e.resolves(10 * _PRECISE)]
    if any(
        abs(e.slope - slope) > 10 * (e.error + refutation.error) + rtol * abs(slope) for e in sharp
    ):
        return False
    return any(e.covers(slope, rtol, margin=3) and not e.covers(claim, rtol) for e in others)


def _cancels(refutation: Estimate, claim: float, seen: Sequence[Estimate], rtol: float) -> bool:
    """Tell whether digits that a formula loses out of our sight could explain a tiny gap."""
    gap, size = abs(claim - refutation.slope), refutation.size
    if 0 < size < refutation.step:  # in a rule near 0, as in (cos(x) − sinc(x)) / x
        return gap < rtol * max(e.steepness for e in seen)
    # In a value far out on a tail, as in x · (1 + erf(x)).
    coarser = [e for e in seen if refutation.step < e.step < size]
    noisy = any(e.covers(claim, rtol) and not e.resolves(0.3) for e in coarser)
    return noisy and gap < 1000 * ROUNDING


def _obstacle(seen: Sequence[Estimate], undefined: bool) -> str:
    """Say why no estimate settled the matter."""
    clear = sorted((e for e in seen if e.steepness > 100 * e.rounding), key=lambda e: e.step)
    if len(clear) < 2:
        return UNDEFINED if undefined else ILL_CONDITIONED
    fine, coarse = clear[:2]
    # Noise fades as the step grows. A kink keeps its size, and a jump its share of the slope.
    lasts = 0.5 * fine.scatter < coarse.scatter < 2 * fine.scatter
    rough = lasts or coarse.scatter > 0.3 * coarse.steepness
    return KINK if rough and fine.scatter > 10 * fine.rounding else ILL_CONDITIONED
