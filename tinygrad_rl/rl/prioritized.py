"""Replay that returns most often to what Q got most wrong (Schaul and others, 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import fraction
from tinygrad_rl.rl.replay import ReplayBuffer, Rows, Shape

#: Added to each error, so that no transition is ruled out for good.
_FLOOR = 1e-3


class SumTree:
    """Numbers in the leaves of a binary tree, in which node k is the sum of 2k and 2k + 1."""

    def __init__(self, leaves: NDArray[np.float64]) -> None:
        self.depth = max(len(leaves) - 1, 1).bit_length()
        self._nodes = np.zeros(2 << self.depth)
        self.set(np.arange(len(leaves)), leaves)

    @property
    def leaves(self) -> NDArray[np.float64]:
        """The numbers, and zeros up to a power of two."""
        return self._nodes[1 << self.depth :]

    def set(self, positions: Rows, values: Any) -> None:
        """Change some leaves, and the sums above them."""
        nodes, k = self._nodes, positions + (1 << self.depth)
        nodes[k] = values
        for _ in range(self.depth):
            nodes[k >> 1] = nodes[k] + nodes[k ^ 1]
            k = k >> 1

    def find(self, shares: NDArray[np.float64]) -> Rows:
        """Return the leaves at which the running sum passes some shares of the total."""
        rest, k = shares * self._nodes[1], np.ones(shares.shape, np.int64)
        for _ in range(self.depth):
            left = self._nodes[2 * k]
            goes_right = (rest >= left) & (self._nodes[2 * k + 1] > 0)  # whatever the rounding
            rest, k = rest - left * goes_right, 2 * k + goes_right
        return k - (1 << self.depth)


class PrioritizedReplay(ReplayBuffer):
    """Draws a run with a probability P in proportion to |δ|^alpha. A new one counts as the worst.

    That would bias the values, so its loss has the weight P^−beta, over the largest in its batch.
    ``beta`` rises to 1, which removes the bias, by the end of the agent's schedule.

    >>> replay = PrioritizedReplay(100, alpha=1.0)
    >>> for reward in (0.0, 1.0):
    ...     replay.add([0.0], 0, reward, [0.0], True)
    >>> replay.report(np.array([0, 1]), np.array([1.0, 9.0]))
    >>> print(replay.sample(10_000, 0).rewards.mean().round(1))
    0.9
    """

    def __init__(
        self,
        capacity: int = 100_000,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        n_step: int | None = None,
        discount: float | None = None,
    ) -> None:
        self.alpha, self.beta = fraction("alpha", alpha), fraction("beta", beta)
        super().__init__(capacity, n_step=n_step, discount=discount)

    def _clear(self) -> None:
        super()._clear()
        self._tree, self._highest = SumTree(np.zeros(0)), 1.0
        self._ranked = 0  # how many of the added transitions have had a priority

    def _current_tree(self) -> SumTree:
        if len(self._tree.leaves) < len(self):
            self._tree = SumTree(np.append(self._tree.leaves, np.zeros(len(self))))
        if self._ranked < self.added:
            new = np.arange(max(self._ranked, self.added - self.capacity), self.added)
            self._tree.set(new % self.capacity, self._highest)
            self._ranked = self.added
        return self._tree

    def draw(
        self, size: Shape, rng: np.random.Generator, progress: float = 1.0
    ) -> tuple[Rows, NDArray[Any]]:
        tree = self._current_tree()
        rows = tree.find(rng.random(size))
        weights = tree.leaves[rows] ** -(self.beta + progress * (1 - self.beta))
        return rows, weights / weights.max(-1, keepdims=True)

    def report(self, rows: Rows, errors: NDArray[Any]) -> None:
        priorities = (np.abs(errors, dtype=np.float64).ravel() + _FLOOR) ** self.alpha
        self._current_tree().set(rows.ravel(), priorities)
        self._highest = max(self._highest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        priorities = self._current_tree().leaves[: len(self)].copy()
        own = {"alpha": self.alpha, "beta": self.beta, "highest": self._highest}
        return super().state_dict() | own | {"priorities": priorities}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if "priorities" in state:
            self.alpha, self.beta, self._highest = state["alpha"], state["beta"], state["highest"]
            self._tree, self._ranked = SumTree(state["priorities"]), self.added
