"""Scoring a policy over whole episodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.rl import checks
from tinygrad_rl.rl.environments import make_env

#: Where an episode is cut in an environment that declares no time limit.
DEFAULT_MAX_STEPS = 10_000


class Rollout(NamedTuple):
    """How one episode went."""

    reward: float
    length: int
    cut: bool


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The total reward and the length of each episode, and how many were cut at ``max_steps``."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    cut: int

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    def __repr__(self) -> str:
        count = len(self.returns)
        text = (
            f"mean return {self.mean:.5g} over {count:,} episode{'s' * (count != 1)} "
            f"(std {self.std:.3g}, min {self.returns.min():.5g}, max {self.returns.max():.5g})"
        )
        return text + f"; {self.cut} cut at {self.lengths.max():,} steps" * bool(self.cut)


def evaluate(
    agent: Any,
    env: Any = None,
    episodes: int = 100,
    seed: int = 0,
    *,
    max_steps: int | None = None,
) -> Evaluation:
    """Play episodes with an agent's ``act``, or with any function from observation to action.

    The environment is the agent's own unless one is given. If it declares no time limit, an
    episode is cut after 10,000 steps, or after ``max_steps``.

    >>> evaluate(lambda observation: 0, "CliffWalking-v1", episodes=2, max_steps=50)
    mean return -50 over 2 episodes (std 0, min -50, max -50); 2 cut at 50 steps
    """
    policy = getattr(agent, "act", agent)
    if not callable(policy):
        raise ArgumentError(f"Expected an agent with .act, or a function, and got {agent!r:.60}.")
    episodes = whole("episodes", episodes)
    seeds = np.random.default_rng([whole("seed", seed, 0), 1])
    made = make_env(agent.environment() if env is None and hasattr(agent, "environment") else env)
    try:
        if hasattr(agent, "check_fits"):
            agent.check_fits(made)
        games = play(policy, made, seeds, max_steps)
        returns, lengths, cuts = zip(*[next(games) for _ in range(episodes)], strict=True)
    finally:
        if isinstance(env, str):
            made.close()
    return Evaluation(np.array(returns), np.array(lengths), sum(cuts))


def play(
    policy: Callable[[Any], Any], env: Any, seeds: np.random.Generator, max_steps: int | None
) -> Iterator[Rollout]:
    """Play one episode after another, each from a seed of its own."""
    if max_steps is None:
        max_steps = (env.spec and env.spec.max_episode_steps) or DEFAULT_MAX_STEPS
    limit = whole("max_steps", max_steps)
    while True:
        observation, _ = env.reset(seed=new_seed(seeds))
        total, length, ended = 0.0, 0, False
        while not ended and length < limit:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total += checks.finite_reward(reward)
            length += 1
            ended = terminated or truncated
        yield Rollout(total, length, not ended)


def new_seed(rng: np.random.Generator) -> int:
    """Return a Python integer, since ``reset`` refuses NumPy's."""
    return int(rng.integers(2**31))
