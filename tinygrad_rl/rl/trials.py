"""An agent that plays episodes apart from its learning, and says when it has learned nothing."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.rl import action_masks
from tinygrad_rl.rl.agent import Agent
from tinygrad_rl.rl.evaluation import Evaluation, Rollout, play
from tinygrad_rl.rl.exploration import random_action
from tinygrad_rl.rl.model_selection import Score, doubt_about, is_like_chance, measure

#: The most steps of one evaluation.
STEP_BUDGET = 15_000
#: A shorter run is a trial, and gets no warning for having learned nothing.
SERIOUS_RUN = 5000
#: A number for games that choosing the weights does not use.
_SECOND_LOOK = 100


class ScoredAgent(Agent):
    """What ``DQN`` and ``StreamQ`` share: evaluations, on seeds that learning does not draw."""

    #: Why the weights that were last evaluated seem to have learned nothing, if they do.
    doubt: str | None = None

    def _games(self, number: int, *, at_random: bool = False) -> Iterator[Rollout]:
        seeds, rng = (np.random.default_rng([self.seed, k, self.steps, number]) for k in (3, 4))

        def act(observation: Any, info: Any) -> Any:
            self.extra_steps += 1
            if not at_random:
                return self.act(observation, info or {})
            state = self.encoder.pack(observation)
            mask = self._options(state, self._mask(state, info))
            return self.actions[random_action(len(self.actions), mask, rng)]

        return play(act, self.env, seeds, None)

    def _options(self, state: NDArray[Any], mask: action_masks.Mask) -> action_masks.Mask:
        """Return which actions both the environment and the network allow."""
        if not self.q.has_users_code:
            return mask
        options: NDArray[Any] = self._values(state) > action_masks.RULED_OUT
        options = options if mask is None else options & mask
        return options if options.any() else mask

    def _compare_with_chance(self, result: Evaluation, episodes: int, budget: int) -> None:
        chance = measure(self._games(0, at_random=True), episodes, budget // 2, least=2)
        if self.steps >= SERIOUS_RUN and is_like_chance(result, chance):  # look well before warning
            result, chance = (
                measure(self._games(_SECOND_LOOK, at_random=x), episodes, STEP_BUDGET, least=2)
                for x in (False, True)
            )
        self.doubt = doubt_about(result, chance)

    def _is_doubted(self) -> bool:
        return bool(self.doubt) and self.steps >= SERIOUS_RUN

    def _warn_of_doubt(self, has_warned: bool) -> None:
        if self._is_doubted() and not has_warned:
            warnings.warn(
                f"{type(self).__name__} seems to have learned nothing in {self.steps:,} steps: "
                f"{self.doubt}. Train for longer, or check that the observations tell what earns "
                "a reward.",
                stacklevel=3,
            )

    def _summary(self, score: Score | None, error: float, remark: str = "") -> str:
        text = f"{type(self).__name__} after {self.steps:,} steps"
        text += f" ({self.total_steps:,} with its evaluations)"
        if score:
            margin = "" if math.isnan(error) else f" ± {error:.2g}"
            text += (
                f": the weights of step {score.step:,} score {score.mean:.4g}{margin} over "
                f"{score.episodes:,} episode{'s' * (score.episodes != 1)}{remark}"
            )
        return f"{text}. It seems to have learned nothing: {self.doubt}" if self.doubt else text
