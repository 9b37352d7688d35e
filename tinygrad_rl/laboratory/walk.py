"""An ε-greedy walk through an environment, which can be put back to any of its steps."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.rl import action_masks, checks
from tinygrad_rl.rl.agent import Agent

#: Going back plays the episode again, so one with no limit of its own is cut off here.
LONGEST_EPISODE = 1000


class WalkStep(NamedTuple):
    """One step, with its states packed by the agent's encoder."""

    state: Any
    action: int
    reward: float
    next_state: Any
    terminated: bool
    truncated: bool
    explored: bool
    #: The sum of the episode's rewards, with this one.
    total: float
    #: The actions that the next state allows.
    next_mask: action_masks.Mask

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


def _own_copy(env: Any) -> Any:
    if not isinstance(env, gymnasium.Env):
        raise UnsupportedError(
            "The lab follows one environment, and this agent has a vector of them. Save the agent, "
            "and open it with one: rl.DQN.load(path, env)."
        )
    try:
        twin = copy.deepcopy(env)
    except TypeError as error:  # it holds a window, a lock or a connection
        if env.spec is None:
            raise UnsupportedError(
                f"The lab works on a copy of the environment, and cannot copy this one: {error}. "
                "Register it, so that gymnasium.make can make another."
            ) from None
        twin = gymnasium.make(env.spec)
    twin.unwrapped.render_mode = None  # no window may open at every step
    if twin.spec and twin.spec.max_episode_steps:
        return twin
    return gymnasium.wrappers.TimeLimit(twin, LONGEST_EPISODE)


class Walk:
    """A copy of an agent's environment. The seed and the actions of an episode are its state."""

    def __init__(self, agent: Agent) -> None:
        self.env, self.actions = _own_copy(agent.environment()), agent.actions
        self._pack, self._rng = agent.encoder.pack, np.random.default_rng(agent.seed)
        self._seed, self._obeys_masks = 0, agent.action_masks
        self._taken: list[int] = []
        self._latest: WalkStep | None = None

    def step(self, values: Callable[[Any], Any] | None, epsilon: float) -> WalkStep:
        """Take the action of the largest value or, with a chance of ε, any."""
        if self._latest is None or self._latest.ended:
            self._seed, self._taken = int(self._rng.integers(2**31)), []
            observation, info = self.env.reset(seed=self._seed)
            state, total, mask = self._pack(observation), 0.0, self._mask(info)
        else:
            state, total, mask = self._latest.next_state, self._latest.total, self._latest.next_mask
        explored = self._rng.random() < epsilon
        found = np.zeros(len(self.actions)) if values is None or explored else values(state)
        found = action_masks.masked(found, mask)
        choices = np.flatnonzero(~(found < found.max()))  # a fresh table is all ties, too
        action = int(choices[self._rng.integers(len(choices)) if len(choices) > 1 else 0])
        observation, reward, terminated, truncated, info = self.env.step(self.actions[action])
        self._taken.append(action)
        reward, flags = checks.finite_reward(reward), (bool(terminated), bool(truncated), explored)
        self._latest = WalkStep(
            state, action, reward, self._pack(observation), *flags, total + reward, self._mask(info)
        )
        return self._latest

    def _mask(self, info: Any) -> action_masks.Mask:
        return action_masks.mask_of(info, len(self.actions)) if self._obeys_masks else None

    def snapshot(self) -> Any:
        return self._rng.bit_generator.state, self._seed, tuple(self._taken), self._latest

    def restore(self, snapshot: Any) -> None:
        self._rng.bit_generator.state, seed, taken, latest = snapshot
        if latest is not None and latest is not self._latest:
            observation, _ = self.env.reset(seed=seed)
            for action in taken:
                observation, *_ = self.env.step(self.actions[action])
            if not np.array_equal(self._pack(observation), latest.next_state):
                # It does not follow its seed, so the episode cannot go on from where it was.
                latest = latest._replace(truncated=True)
        self._seed, self._taken, self._latest = seed, list(taken), latest
