"""Making and checking Gymnasium environments."""

import json
from typing import Any

from tinygrad_rl.errors import ArgumentError


def make_env(env: Any, **options: Any) -> Any:
    """Return an environment as it is, or make one from its id."""
    import gymnasium

    if isinstance(env, gymnasium.Env):
        return env
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise ArgumentError(
            "A vector environment is not supported. Give one environment; tg.sweep runs several."
        )
    if not isinstance(env, str):
        raise ArgumentError(
            f"Expected a gymnasium.Env or an id such as 'CartPole-v1', and got {env!r:.60}."
        )
    try:
        return gymnasium.make(env, **options)
    except (gymnasium.error.Error, ImportError, KeyError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ArgumentError(f"Cannot make the environment {env!r}. {reason}") from None


def actions_of(env: Any) -> range:
    """Return the actions of an environment. Action ``actions[k]`` has the k-th value of Q."""
    from gymnasium import spaces

    space = env.action_space
    if isinstance(space, spaces.Discrete):
        return range(int(space.start), int(space.start) + int(space.n))
    raise ArgumentError(
        f"Q-learning needs Discrete actions, and this environment has "
        f"{'continuous ones, ' if isinstance(space, spaces.Box) else ''}{space!r:.80}. "
        "gymnasium.wrappers.DiscretizeAction and TransformAction can make them Discrete."
    )


def recipe_of(env: Any) -> dict[str, Any] | None:
    """Return the arguments that make this environment again, or None if plain data cannot."""
    spec = env.spec
    if spec is None or spec.additional_wrappers:
        return None
    options = {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
    options["max_episode_steps"] = spec.max_episode_steps or -1  # to gymnasium.make, −1 is no limit
    try:
        return {"id": spec.id, "options": json.loads(json.dumps(options))}
    except TypeError:
        return None
