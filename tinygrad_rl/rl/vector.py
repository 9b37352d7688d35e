"""A Gymnasium vector environment, seen as a list of ordinary ones that step together."""

import copy
from typing import Any, NamedTuple

import numpy as np


class Outcome(NamedTuple):
    """What ``step`` returns for one environment."""

    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def is_vector(env: Any) -> bool:
    """Tell whether an environment is several."""
    from gymnasium.vector import VectorEnv

    return isinstance(env, VectorEnv)


class Streams:
    """Hides when a vector environment resets its members: on the next step, at once, or never."""

    def __init__(self, env: Any, seed: int) -> None:
        from gymnasium.vector import AutoresetMode

        self.env = env
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", "NextStep")).name
        self._ended = [False] * env.num_envs
        #: The observation and the info on which each environment is to act.
        self.current = self._split(*env.reset(seed=seed))

    def step(self, actions: list[int]) -> list[Outcome | None]:
        """Take an action in each. Where the step was only a reset, there is no outcome."""
        observations, rewards, terminated, truncated, info = self.env.step(np.array(actions))
        self.current, ended = self._split(observations, info), terminated | truncated
        outcomes: list[Outcome | None] = []
        for k, (observation, own) in enumerate(self.current):
            if self._mode == "SAME_STEP" and ended[k]:
                observation, own = info["final_obs"][k], _info_of(info["final_info"], k)
            outcome = Outcome(observation, rewards[k], bool(terminated[k]), bool(truncated[k]), own)
            outcomes.append(None if self._ended[k] else outcome)
        if self._mode == "NEXT_STEP":
            self._ended = ended.tolist()
        elif self._mode == "DISABLED" and ended.any():
            outcomes = copy.deepcopy(outcomes)  # the reset may write over the observations
            fresh = self._split(*self.env.reset(options={"reset_mask": ended}))
            self.current = [(fresh if end else self.current)[k] for k, end in enumerate(ended)]
        return outcomes

    def _split(self, observations: Any, info: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
        from gymnasium.vector.utils import iterate

        each = iterate(self.env.observation_space, observations)
        return [(observation, _info_of(info, k)) for k, observation in enumerate(each)]


def _info_of(info: dict[str, Any], k: int) -> dict[str, Any]:
    """Return the part of one environment's info that an agent reads."""
    has_mask = "action_mask" in info and ("_action_mask" not in info or info["_action_mask"][k])
    return {"action_mask": info["action_mask"][k]} if has_mask else {}
