"""What every agent does: act on observations, and gather experience episode by episode."""

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.compiler import Step, auto_jit
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Value
from tinygrad_rl.rl import action_masks, checks, spaces
from tinygrad_rl.rl.action_masks import Mask
from tinygrad_rl.rl.encoded_q import EncodedQ, Policy
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.environments import Origin, actions_of, is_stock, make_again, observations_of
from tinygrad_rl.rl.evaluation import new_seed
from tinygrad_rl.rl.qfunctions import QFunction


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
    mask: Mask = None


class Agent:
    """A Q-function that is joined to an environment."""

    env: Any
    epsilon: float
    #: The mean loss of the latest round of updates.
    loss: float | None = None
    #: Whether ``info["action_mask"]`` is obeyed, and whether the environment has given one.
    action_masks, has_met_masks = True, False

    def __init__(
        self, form: QFunction, origin: Origin, jit: bool | None, *, batched: bool = False
    ) -> None:
        layout, actions, self.env_recipe, self.seed = origin
        dtypes = [p.dtype for p in form.parameters() if p.requires_grad]
        if not dtypes:
            raise ArgumentError("The Q-function has no Parameters to learn.")
        self.encoder = Encoder(layout, dtypes[0])
        #: ``q(observation)`` gives the value of each of ``actions``.
        self.q = EncodedQ(form, self.encoder, batched=batched)
        #: One Module from raw observations to greedy actions. It shares the weights of ``q``.
        self.policy = Policy(self.q, actions)
        self.actions = actions
        self._moves: Sequence[Any] = actions
        self.rng = np.random.default_rng([self.seed, 2])
        self.steps = 0
        #: The steps that ``learn`` has taken besides, to evaluate and to get back to an episode.
        self.extra_steps = 0
        self.episodes: list[Episode] = []
        self._episode: OpenEpisode | None = None
        self._values = auto_jit(self.policy.outputs, jit)
        self._best = auto_jit(self._best_output, jit)
        self._check_outputs()

    @property
    def env_id(self) -> str | None:
        """The id of the environment, unless it has none or has been wrapped."""
        return self.env_recipe and self.env_recipe["id"]  # type: ignore[return-value]

    @property
    def total_steps(self) -> int:
        """All the steps that ``learn`` has taken in the environment, for any purpose."""
        return self.steps + self.extra_steps

    def act(self, observation: Any, mask: Any = None) -> int:
        """Return the greedy action, as the environment takes it.

        ``mask`` is true for the actions that are allowed. It may be the environment's whole info.
        """
        state = self.encoder.pack(observation)
        if mask is not None:
            mask = action_masks.mask_of(mask, len(self.actions)) if self.action_masks else None
        elif self.has_met_masks and len(self.policy.allowed):
            mask = self.policy.allowed.data[self.encoder.index(state)]
        elif self.has_met_masks:
            warnings.warn(
                "This agent learned with action masks, and may pick an action that is not allowed. "
                "Call act(observation, info).",
                stacklevel=2,
            )
        return self.actions[self._greedy(state, mask)]

    def _greedy(self, state: NDArray[Any], mask: Mask) -> int:
        """Return the index of the best action that is allowed."""
        if mask is None:
            return int(self._best(state))
        return action_masks.greedy(self._values(state), mask)

    def _best_output(self, state: Value) -> Value:
        return np.argmax(self.policy.outputs(state))

    def environment(self) -> Any:
        """Return the environment. A loaded agent that was given none makes its own."""
        if self.env is None:
            made = self.make_environment()
            self.check_fits(made)
            self.env = made
        return self.env

    def make_environment(self, name: str | None = None, /, **options: Any) -> Any:
        """Make the training environment anew, with ``options`` over its own, or the one named."""
        return make_again(self.env_recipe, name, options)

    def check_fits(self, env: Any) -> None:
        """Refuse an environment whose observations or actions are not this agent's."""
        mine, given = (
            f"observations {spaces.summary(layout)} and actions {actions[0]} to {actions[-1]}"
            for layout, actions in (
                (self.encoder.layout, self.actions),
                (observations_of(env), actions_of(env)),
            )
        )
        if mine != given:
            raise ShapeError(f"The agent is made for {mine}. This environment has {given}.")

    def _check_outputs(self) -> None:
        needs = (
            f"This environment needs {self.encoder.size} inputs and {len(self.actions)} actions."
        )
        try:
            values = self.policy.outputs(self.encoder.blank())
        except (ShapeError, IndexError) as error:
            if self.q.try_another_shape(error):
                self._check_outputs()
                return
            raise ShapeError(f"The Q-function does not fit. {needs} {error}") from None
        if values.shape != (len(self.actions),):
            raise ShapeError(f"The Q-function gives values of shape {values.shape}. {needs}")

    @contextlib.contextmanager
    def _long_loop(self, update: Step, *parts: Any) -> Iterator[None]:
        """Compile acting and an update at once, for a loop that will call them many times.

        They are spared most of their guards if no code of the user's can run in between: in the
        environment, in the given parts, or in another thread.
        """
        homes = [getattr(part, "__module__", "") for part in (self, *parts) if part is not None]
        is_ours, stock = all(str(x).startswith("tinygrad_rl.") for x in homes), is_stock(self.env)
        # Gymnasium checks an action sooner in its space's own type. Others may count on an int.
        self._moves = list(np.array(self.actions)) if stock else self.actions
        with contextlib.ExitStack() as stack:
            for step in (update, self._values, self._best):
                step.expect(math.inf)
                if is_ours and stock and threading.active_count() == 1:
                    stack.enter_context(step._undisturbed())
            yield

    def _open_episode(self) -> OpenEpisode:
        """Return the episode in which to act, beginning one if none is open."""
        if self._episode is None:
            seed = new_seed(self.rng)
            observation, info = self.env.reset(seed=seed)
            self._episode = self._begin(observation, info, seed)
        return self._episode

    def _begin(self, observation: Any, info: Any, seed: int = 0) -> OpenEpisode:
        state = self.encoder.pack(observation)
        return OpenEpisode(seed, state, mask=self._mask(state, info))

    def _mask(self, state: NDArray[Any], info: Any) -> Mask:
        mask = action_masks.mask_of(info, len(self.actions)) if info and self.action_masks else None
        if mask is not None:
            self.has_met_masks = True
            self.policy.remember(state, mask)
        return mask

    def _take(self, episode: OpenEpisode, action: int, outcome: Any) -> tuple[float, bool, bool]:
        """Move an episode on by what ``step`` returned. Return reward, terminated and truncated."""
        observation, reward, terminated, truncated, info = outcome
        try:
            reward, state = checks.finite_reward(reward), self.encoder.pack(observation)
            episode.state, episode.mask = state, self._mask(state, info) if info else None
        except ArgumentError as error:
            raise type(error)(f"At step {self.steps + 1:,} of the environment: {error}") from None
        self.steps += 1
        episode.actions.append(action)
        episode.reward += reward
        if terminated or truncated:
            totals = self.steps, len(episode.actions), episode.reward
            self.episodes.append(Episode(*totals, self.epsilon, self.loss))
            self._episode = None
        return reward, bool(terminated), bool(truncated)

    def _return_to_episode(self) -> bool:
        """Play the open episode again, since the environment may be new or used by others since.

        An environment that does not follow its seed ends up elsewhere. Then the episode is given
        up, and the result is False.
        """
        episode, self._episode = self._episode, None
        if episode is None:
            return False
        observation, info = self.env.reset(seed=episode.seed)
        for action in episode.actions:
            mask = self._mask(self.encoder.pack(observation), info) if self.has_met_masks else None
            if mask is not None and not mask[action]:
                return False
            observation, _, terminated, truncated, info = self.env.step(self.actions[action])
            self.extra_steps += 1
            if terminated or truncated:
                return False
        if np.array_equal(self.encoder.pack(observation), episode.state):
            self._episode, episode.mask = episode, self._mask(episode.state, info)
        return self._episode is not None
