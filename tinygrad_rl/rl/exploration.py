"""Random actions that can last."""

from dataclasses import dataclass

import numpy as np

from tinygrad_rl.rl.action_masks import Mask


def falling(first: float, final: float, done: float, fraction: float) -> float:
    """Return ε when a share of a schedule is done. It falls over the first ``fraction``."""
    return final + (first - final) * (1 - done / fraction if done < fraction else 0)


def random_action(n_actions: int, mask: Mask, rng: np.random.Generator) -> int:
    """Return the index of an action that is allowed, each as likely as any other."""
    if mask is None or not len(allowed := mask.nonzero()[0]):
        return int(rng.random() * n_actions)
    return int(allowed[int(rng.random() * len(allowed))])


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

    def choose(self, epsilon: float, rng: np.random.Generator, mask: Mask = None) -> int | None:
        """Return the index of a random action, or None where the greedy one is to be taken."""
        if not self.steps_left or not (mask is None or mask[self.action]):
            self.steps_left = 0
            if rng.random() >= epsilon:
                return None
            self.action = random_action(self.n_actions, mask, rng)
            self.steps_left = min(rng.zipf(2.0), self.max_hold)
        self.steps_left -= 1
        return self.action
