"""What can be measured of a hand-written gradient that is wrong, and of the true one."""

import functools
import itertools
import math

import numpy as np

from tinygrad_rl.checking.comparison import Comparison, Probe, random_weights
from tinygrad_rl.checking.differences import ladder
from tinygrad_rl.checking.flat_function import Array, length
from tinygrad_rl.checking.hand_written import HandWritten, OneGradient
from tinygrad_rl.operation import Value

#: Up to this many elements, the true gradient is measured one element at a time.
_MOST_MEASURED = 512
#: A larger one is measured along so many random directions.
_DIRECTIONS = 24
#: Of the outputs that use one element, at most so many are tried alone.
_MOST_OUTPUTS = 128
TOLERANCE = 1e-5


class Evidence:
    """A gradient as backward gave it, and slopes of the true one, for one random dout."""

    def __init__(
        self, passes: HandWritten, comparison: Comparison[OneGradient], suspect: int
    ) -> None:
        """``suspect`` is the position of an element whose gradient is wrong."""
        self.suspect = suspect
        self.passes, self.comparison, self.seed = passes, comparison, comparison.claim.seed
        self.label, value = comparison.function.variables[0]
        self.value, self.shape = np.asarray(value), np.shape(value)
        self.gradients = passes.gradients(self.seed)
        self.given: Array = self.gradients[self.label]
        everything = np.arange(value.size)
        groups = everything[:, None] if value.size <= _MOST_MEASURED else [everything] * _DIRECTIONS
        self._probes = [comparison.probe(positions) for positions in groups]
        self.slopes = np.array([self._slope(probe) for probe in self._probes])
        self._known = np.isfinite(self.slopes)
        #: The whole true gradient, with NaN at kinks, if it was small enough to measure.
        self.true = self.slopes.reshape(self.shape) if value.size <= _MOST_MEASURED else None
        if self.true is not None and self.given.shape == self.shape:
            # An element that has been given something shows more of what went wrong.
            gaps = np.nan_to_num(abs(self.given - self.true)) * (self.given != 0)
            if gaps.max(initial=0) > TOLERANCE * length(self.true):
                self.suspect = int(gaps.argmax())

    def _slope(self, probe: Probe) -> float:
        for found in itertools.islice(self.comparison.estimates(probe, self.comparison.claim), 4):
            if found.resolves(TOLERANCE / 10) or found.is_level(0):
                return found.rounded
        return math.nan

    def along(self, gradient: Array) -> Array:
        """Return the slopes that a gradient claims along the measured directions."""
        flat = np.ravel(gradient)
        return np.compress(self._known, [flat[p.positions] @ p.direction for p in self._probes])

    def ratio(self, gradient: Array) -> float | None:
        """Return c if a gradient is c times the true one, and both are not 0."""
        if gradient.shape != self.shape:
            return None
        claimed, true = self.along(gradient), self.slopes[self._known]
        if not (true.any() and claimed.any()):
            return None
        ratio = float(claimed @ true / (true @ true))
        if not length(claimed - ratio * true) <= TOLERANCE * length(claimed):
            return None
        return ratio if np.isfinite(claimed).all() else None

    def is_right(self, gradient: Array) -> bool:
        """Tell whether a gradient is the true one."""
        return near(self.ratio(gradient), 1)

    def is_right_with(self, old: Array, new: Array) -> bool:
        """Tell whether backward would be right if its cache held one array for another."""
        return self.is_right(self.passes.with_cached(old, new, self.seed)[self.label])

    def for_dout(self, seed: Array) -> "Evidence":
        """Measure the same gradient for another dout."""
        again = Comparison(self.comparison.function, self.comparison.rng, seed=seed)
        return Evidence(self.passes, again, self.suspect)

    def claim(self, seed: Array) -> Array:
        """Return what backward gives for another dout."""
        return self.passes.gradients(seed)[self.label]  # type: ignore[no-any-return]

    @functools.cached_property
    def columns(self) -> tuple[Value, Array, Array] | None:
        """The outputs that use the suspect, and their slopes by finite differences and backward."""
        function, axis = self.comparison.function, self.comparison.probe(np.array([self.suspect]))
        step = ladder(axis.size)[0]
        right, left = (self.comparison.along(axis, t, function.forward) for t in (step, -step))
        if right is None or left is None:
            return None
        true = (right - left) / (2 * step)
        true[abs(true) < TOLERANCE * abs(true).max()] = 0
        used = np.flatnonzero(true)
        used = used[np.linspace(0, len(used) - 1, min(len(used), _MOST_OUTPUTS), dtype=int)]
        seeds = (np.eye(1, true.size, output)[0] for output in used.tolist())
        return used, true[used], np.array([self.claim(seed).flat[self.suspect] for seed in seeds])

    @functools.cached_property
    def other_seed(self) -> Array:
        """A second random dout."""
        return random_weights(self.comparison.rng, self.seed.shape)


def near(a: float | None, b: float) -> bool:
    """Tell whether a measured ratio is a given one."""
    return a is not None and abs(a - b) <= 10 * TOLERANCE * abs(b)
