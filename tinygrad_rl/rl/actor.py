"""DQN's side in the environment: exploring, in one or in many at once, and filling the replay."""

from dataclasses import replace
from typing import Any

from tinygrad_rl.rl.agent import OpenEpisode
from tinygrad_rl.rl.evaluation import new_seed
from tinygrad_rl.rl.exploration import Exploration
from tinygrad_rl.rl.replay import ReplayBuffer
from tinygrad_rl.rl.trials import ScoredAgent
from tinygrad_rl.rl.vector import Streams, is_vector


class Actor(ScoredAgent):
    """An agent that acts εz-greedily, and remembers each step."""

    replay: ReplayBuffer
    exploration: Exploration
    cut_returns: bool
    _streams: Streams | None = None

    def _rejoin(self) -> None:
        """Get back to the open episode. Those of a vector environment cannot be played again."""
        self._streams = Streams(self.env, new_seed(self.rng)) if is_vector(self.env) else None
        if self._streams:
            self._episode = None
            self._open: list[OpenEpisode | None] = [None] * self.env.num_envs
            self._explorers = [replace(self.exploration, steps_left=0) for _ in self._open]
        if not self._return_to_episode():
            self.replay.end_episode()
            self.exploration.steps_left = 0

    def _gather(self, end: int, epsilon: float) -> None:
        while self.steps < end:
            if self._streams:
                self._step_all(self._streams, epsilon)
                continue
            episode = self._episode or self._open_episode()
            action, exploring = self._choose(episode, self.exploration, epsilon)
            outcome = self.env.step(self._moves[action])
            if self._remember(episode, action, exploring, outcome, 0):
                self.exploration.steps_left = 0

    def _step_all(self, streams: Streams, epsilon: float) -> None:
        episodes = [
            episode or self._begin(*current)
            for episode, current in zip(self._open, streams.current, strict=True)
        ]
        pairs = zip(episodes, self._explorers, strict=True)
        choices = [self._choose(episode, explorer, epsilon) for episode, explorer in pairs]
        for k, outcome in enumerate(streams.step([self.actions[action] for action, _ in choices])):
            self.extra_steps += outcome is None
            self._open[k] = episodes[k]
            if outcome is None or self._remember(episodes[k], *choices[k], outcome, k):
                self._open[k], self._explorers[k].steps_left = None, 0

    def _choose(
        self, episode: OpenEpisode, exploration: Exploration, epsilon: float
    ) -> tuple[int, bool]:
        """Return the index of an action, and whether it is a random one."""
        state, mask = episode.state, episode.mask
        action = exploration.choose(epsilon, self.rng, mask)
        if action is None:
            return self._greedy(state, mask), False
        if (options := self._options(state, mask)) is not None and not options[action]:
            action = exploration.choose(1.0, self.rng, options)
        return action, True  # type: ignore[return-value]

    def _remember(
        self, episode: OpenEpisode, action: int, exploring: bool, outcome: Any, stream: int
    ) -> bool:
        """Add a step to the replay, and return whether it has ended its episode."""
        state = episode.state
        reward, terminated, truncated = self._take(episode, action, outcome)
        after, mask, cuts = episode.state, episode.mask, exploring and self.cut_returns
        self.replay.add(state, action, reward, after, terminated, truncated, cuts, mask, stream)
        return terminated or truncated
