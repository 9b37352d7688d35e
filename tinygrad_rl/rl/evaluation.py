"""Scoring a policy over whole episodes."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.rl import checks
from tinygrad_rl.rl.environments import discrete_actions, make_env
from tinygrad_rl.rl.vector import Streams, is_vector

#: Where an episode is cut in an environment that declares no time limit.
DEFAULT_MAX_STEPS = 10_000


class Rollout(NamedTuple):
    """How one episode went."""

    reward: float
    length: int
    cut: bool
    terminated: bool


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The total reward and the length of each episode, and how many were cut at ``max_steps``."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    cut: int
    #: How many episodes came to an end of their own, and not to a time limit.
    terminated: int = 0

    @classmethod
    def of(cls, games: Sequence[Rollout]) -> "Evaluation":
        """Gather some episodes."""
        returns, lengths, cuts, ends = zip(*games, strict=True)
        return cls(np.array(returns), np.array(lengths), sum(cuts), sum(ends))

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    @property
    def error(self) -> float:
        """The standard error of the mean. One episode cannot tell it, and gives NaN."""
        count = len(self.returns)
        return self.std / math.sqrt(count - 1) if count > 1 else math.nan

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

    A function with a parameter named ``mask`` is also given ``info["action_mask"]``, if any.
    The environment is the agent's own unless one is given. If it declares no time limit, an
    episode is cut after 10,000 steps, or after ``max_steps``.

    >>> evaluate(lambda observation: 0, "CliffWalking-v1", episodes=2, max_steps=50)
    mean return -50 over 2 episodes (std 0, min -50, max -50); 2 cut at 50 steps
    """
    policy = getattr(agent, "act", agent)
    if not callable(policy):
        raise ArgumentError(f"Expected an agent with .act, or a function, and got {agent!r:.60}.")
    takes_mask = _takes_mask(policy)

    def act(observation: Any, info: Any) -> Any:
        has_mask = takes_mask and info and "action_mask" in info
        action = policy(observation, mask=info["action_mask"]) if has_mask else policy(observation)
        return action if actions is None else _checked_action(action, actions)

    episodes = whole("episodes", episodes)
    seeds = np.random.default_rng([whole("seed", seed, 0), 1])
    made = make_env(agent.environment() if env is None and hasattr(agent, "environment") else env)
    try:
        if hasattr(agent, "check_fits"):
            agent.check_fits(made)
        actions = discrete_actions(made)
        games = play(act, made, seeds, max_steps)
        return Evaluation.of([next(games) for _ in range(episodes)])
    finally:
        if isinstance(env, str):
            made.close()


def _checked_action(action: Any, actions: range) -> int:
    if type(action) is int and action in actions:
        return action
    values = np.asarray(action.data if isinstance(action, Tensor) else action)
    if values.size == 1 and values.item() in actions:
        return int(values.item())
    raise ArgumentError(
        f"The policy must return an action from {actions[0]} to {actions[-1]}, and gave "
        f"{action!r:.60}. For a network of Q-values, pass lambda s: int(q(s).argmax())."
    )


def _takes_mask(policy: Any) -> bool:
    try:
        return "mask" in inspect.signature(getattr(policy, "forward", policy)).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def play(
    act: Callable[[Any, Any], Any], env: Any, seeds: np.random.Generator, max_steps: int | None
) -> Iterator[Rollout]:
    """Play episode after episode, each from a seed of its own, by ``act(observation, info)``."""
    if max_steps is None:
        max_steps = (env.spec and env.spec.max_episode_steps) or DEFAULT_MAX_STEPS
    limit = whole("max_steps", max_steps)
    while is_vector(env):
        yield from _first_episodes(act, Streams(env, new_seed(seeds)), limit)
    while True:
        observation, info = env.reset(seed=new_seed(seeds))
        total, length, ended = 0.0, 0, False
        while not ended and length < limit:
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            total += checks.finite_reward(reward)
            length += 1
            ended = terminated or truncated
        yield Rollout(total, length, not ended, bool(terminated))


def _first_episodes(act: Callable[[Any, Any], Any], streams: Streams, limit: int) -> list[Rollout]:
    """Play one episode in each environment. Taking those that end first would favour short ones."""
    games = [Rollout(0.0, 0, True, False)] * len(streams.current)
    for length in range(1, limit + 1):
        for k, outcome in enumerate(streams.step([act(*each) for each in streams.current])):
            if outcome and games[k].cut:
                total = games[k].reward + checks.finite_reward(outcome.reward)
                ended = outcome.terminated or outcome.truncated
                games[k] = Rollout(total, length, not ended, outcome.terminated)
        if not any(game.cut for game in games):
            break
    return games


def new_seed(rng: np.random.Generator) -> int:
    """Return a Python integer, since ``reset`` refuses NumPy's."""
    return int(rng.integers(2**31))
