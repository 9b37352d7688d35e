"""What every agent does: act on observations, and gather experience episode by episode."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import whole
from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Value
from tinygrad_rl.rl import checks, spaces
from tinygrad_rl.rl.encoder import EncodedQ, Encoder
from tinygrad_rl.rl.environments import actions_of
from tinygrad_rl.rl.evaluation import new_seed
from tinygrad_rl.rl.qfunctions import Inference, QFunction


class Episode(NamedTuple):
    """A finished episode of training: the step on which it ended, its length and its return."""

    step: int
    length: int
    reward: float
    epsilon: float
    #: The loss of the latest updates, or None before the first.
    loss: float | None


@dataclass
class OpenEpisode:
    """The episode in progress. Its seed and its actions can bring an environment back to it."""

    seed: int
    state: NDArray[Any]
    actions: list[int] = field(default_factory=list)
    reward: float = 0.0


class Agent:
    """A Q-function that is joined to an environment."""

    env: Any
    epsilon: float
    #: The mean loss of the latest round of updates.
    loss: float | None = None

    def __init__(
        self, form: QFunction, layout: spaces.Layout, actions: range, seed: int, jit: bool | None
    ) -> None:
        dtypes = [p.dtype for p in form.parameters() if p.requires_grad]
        if not dtypes:
            raise ArgumentError("The Q-function has no Parameters to learn.")
        self.encoder = Encoder(layout, dtypes[0])
        #: ``q(observation)`` gives the value of each of ``actions``.
        self.q = EncodedQ(form, self.encoder)
        self.actions = actions
        self.seed = whole("seed", seed, 0)
        self.rng = np.random.default_rng([self.seed, 2])
        self.steps = 0
        self.episodes: list[Episode] = []
        self._episode: OpenEpisode | None = None
        self._inference = Inference(form)
        self._values = auto_jit(self._action_values, jit)
        self._check_outputs()

    def act(self, observation: Any) -> int:
        """Return the greedy action, as the environment takes it."""
        return self.actions[self._values(self.encoder.pack(observation)).argmax()]  # type: ignore[no-any-return]

    def environment(self) -> Any:
        """Return the environment that the agent learns in."""
        return self.env

    def check_fits(self, env: Any) -> None:
        """Refuse an environment whose observations or actions are not this agent's."""
        mine, given = (
            f"observations {spaces.summary(layout)} and actions {actions[0]} to {actions[-1]}"
            for layout, actions in (
                (self.encoder.layout, self.actions),
                (spaces.layout_of(env.observation_space), actions_of(env)),
            )
        )
        if mine != given:
            raise ShapeError(f"The agent is made for {mine}. This environment has {given}.")

    def _action_values(self, packed: Value) -> Value:
        with self._inference():
            return self.q.form.values(self.q.inputs(packed)).data

    def _check_outputs(self) -> None:
        needs = (
            f"This environment needs {self.encoder.size} inputs and {len(self.actions)} actions."
        )
        try:
            values = self._action_values(self.encoder.blank())
        except ShapeError as error:
            raise ShapeError(f"The Q-function does not fit. {needs} {error}") from None
        if values.shape != (len(self.actions),):
            raise ShapeError(f"The Q-function gives values of shape {values.shape}. {needs}")

    def _state(self) -> NDArray[Any]:
        """Return the packed observation on which to act, beginning an episode if none is open."""
        if self._episode is None:
            seed = new_seed(self.rng)
            self._episode = OpenEpisode(seed, self.encoder.pack(self.env.reset(seed=seed)[0]))
        return self._episode.state

    def _take(self, action: int) -> tuple[float, NDArray[Any], bool, bool]:
        """Take the action with this index. Return reward, next state, terminated and truncated."""
        episode = self._episode
        assert episode is not None
        observation, reward, terminated, truncated, _ = self.env.step(self.actions[action])
        try:
            reward, episode.state = checks.finite_reward(reward), self.encoder.pack(observation)
        except ArgumentError as error:
            raise type(error)(f"At step {self.steps + 1:,} of the environment: {error}") from None
        self.steps += 1
        episode.actions.append(action)
        episode.reward += reward
        if terminated or truncated:
            totals = self.steps, len(episode.actions), episode.reward
            self.episodes.append(Episode(*totals, self.epsilon, self.loss))
            self._episode = None
        return reward, episode.state, bool(terminated), bool(truncated)

    def _return_to_episode(self) -> bool:
        """Play the open episode again, since the environment may be new or used by others since.

        An environment that does not follow its seed ends up elsewhere. Then the episode is given
        up, and the result is False.
        """
        episode, self._episode = self._episode, None
        if episode is None:
            return False
        observation, _ = self.env.reset(seed=episode.seed)
        for action in episode.actions:
            observation, _, terminated, truncated, _ = self.env.step(self.actions[action])
            if terminated or truncated:
                return False
        if np.array_equal(self.encoder.pack(observation), episode.state):
            self._episode = episode
        return self._episode is not None
