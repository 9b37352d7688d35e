"""An online learner at work in an environment."""

import threading
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import fraction, whole
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.rl import action_masks
from tinygrad_rl.rl.agent import Agent
from tinygrad_rl.rl.environments import Origin, make_single_env
from tinygrad_rl.rl.exploration import random_action
from tinygrad_rl.rl.interrupts import deferred_interrupt
from tinygrad_rl.rl.learners import QLearner, SarsaLearner


class OnlineAgent(Agent):
    """Acts ε-greedily, and lets a ``QLearner`` or a ``SarsaLearner`` update after every step.

    A table gets the index of the state. A network gets labels one-hot, and amounts as they are.
    ``epsilon`` and the optimizer's ``lr`` can be changed between calls of ``learn``.

    >>> from tinygrad_rl import optim, rl
    >>> q = rl.QTable(48, 4)
    >>> agent = OnlineAgent("CliffWalking-v1", QLearner(q, optim.SGD(q.parameters(), lr=0.5)))
    >>> agent.learn(100).steps
    100
    """

    def __init__(
        self, env: Any, learner: QLearner | SarsaLearner, *, epsilon: float = 0.1, seed: int = 0
    ) -> None:
        if not isinstance(learner, (QLearner, SarsaLearner)):
            raise ArgumentError(f"Expected a QLearner or a SarsaLearner, and got {learner!r:.60}.")
        self.env, self.learner = make_single_env(env), learner
        self.epsilon = fraction("epsilon", epsilon)
        super().__init__(learner.q, Origin.of(self.env, seed), learner.jit)
        self._next_action: int | None = None  # SARSA has learned from it, so it must be taken

    def learn(self, steps: int) -> Self:
        """Take more steps, going on with the open episode. Ctrl-C waits for the step's update."""
        end = self.steps + whole("steps", steps, 0)
        fraction("epsilon", self.epsilon)
        if not self._return_to_episode():
            self.learner.reset_traces()
            self._next_action = None
        with deferred_interrupt() as interrupted:
            self._learn_until(end, interrupted)
        return self

    def _learn_until(self, end: int, interrupted: threading.Event) -> None:
        following = inputs = None
        while self.steps < end and not interrupted.is_set():
            episode = self._open_episode()
            state, mask = episode.state, episode.mask
            action = self._choose(state, mask) if self._next_action is None else self._next_action
            before = inputs if state is following else self.q.inputs(state)
            reward, *ends = self._take(episode, action, self.env.step(self.actions[action]))
            following, inputs = episode.state, self.q.inputs(episode.state)
            experience = before, action, reward, inputs
            if isinstance(self.learner, SarsaLearner):
                next_action = self._choose(following, episode.mask)
                self._next_action = None if any(ends) else next_action
                delta = self.learner.update(*experience, next_action, *ends)
            else:
                delta = self.learner.update(*experience, *ends, mask=mask, next_mask=episode.mask)
            self.loss = 0.5 * delta * delta

    def _choose(self, state: NDArray[Any], mask: action_masks.Mask) -> int:
        if self.rng.random() < self.epsilon:
            if mask is None:
                return int(self.rng.integers(len(self.actions)))
            return random_action(len(self.actions), mask, self.rng)
        values = action_masks.masked(self._values(state), mask).tolist()
        largest = max(values)
        if values.count(largest) == 1:
            return values.index(largest)  # type: ignore[no-any-return]
        # A fresh table is all ties, and always taking the first would not explore it.
        return int(self.rng.choice(np.flatnonzero(~np.less(values, largest))))
