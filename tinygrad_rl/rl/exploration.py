"""Random actions that can last."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Exploration:
    """With probability ε, begin a random action and hold it for n steps, with P(n) ∝ 1/n².

    Random actions that change on every step cancel out: a car never leaves its valley. Holding
    them is the εz-greedy rule of Dabney, Ostrovski and Barreto. ``max_hold=1`` is plain ε-greedy.
    """

    n_actions: int
    max_hold: int
    action: int = 0
    steps_left: int = 0

    def choose(self, epsilon: float, rng: np.random.Generator) -> int | None:
        """Return the index of a random action, or None where the greedy one is to be taken."""
        if not self.steps_left:
            if rng.random() >= epsilon:
                return None
            self.action = int(rng.random() * self.n_actions)
            self.steps_left = min(rng.zipf(2.0), self.max_hold)
        self.steps_left -= 1
        return self.action
