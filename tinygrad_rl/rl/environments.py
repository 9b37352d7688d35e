"""Making and checking Gymnasium environments."""

import contextlib
import copy
import importlib
import json
import re
import warnings
from typing import Any, NamedTuple

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.rl.spaces import Layout, layout_of
from tinygrad_rl.rl.vector import is_vector
from tinygrad_rl.training.plain_data import is_plain

#: ``id`` and ``options`` for ``gymnasium.make``, the ``module`` that registers the id, if known,
#: and the names of the options that are ``missing``, since they are not plain data.
Recipe = dict[str, Any]


class Origin(NamedTuple):
    """What an agent is built from. A checkpoint has it too, so loading needs no environment."""

    layout: Layout
    actions: range
    recipe: Recipe | None
    seed: int

    @classmethod
    def of(cls, env: Any, seed: int) -> "Origin":
        """Describe an environment."""
        actions = actions_of(env)
        return cls(observations_of(env), actions, recipe_of(env), whole("seed", seed, 0))


def make_env(env: Any, **options: Any) -> Any:
    """Return an environment as it is, or make one from its id."""
    import gymnasium

    if isinstance(env, (gymnasium.Env, gymnasium.vector.VectorEnv)):
        return env
    if not isinstance(env, str):
        raise ArgumentError(
            f"Expected a gymnasium.Env or an id such as 'CartPole-v1', and got {env!r:.60}."
        )
    try:
        made = gymnasium.make(env, **options)
    except (gymnasium.error.Error, ImportError, KeyError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ArgumentError(f"Cannot make the environment {env!r}. {reason}") from None
    if ":" in env:  # Gymnasium forgets which module it imported
        vars(made.unwrapped)["_registered_by"] = env.partition(":")[0]
    return made


def observations_of(env: Any) -> Layout:
    """Describe the observations of an environment, or of one member of a vector environment."""
    return layout_of(env.single_observation_space if is_vector(env) else env.observation_space)


def _action_space(env: Any) -> Any:
    return env.single_action_space if is_vector(env) else env.action_space


def discrete_actions(env: Any) -> range | None:
    """Return the actions of an environment, or None if they are not ``Discrete``."""
    from gymnasium import spaces

    if isinstance(space := _action_space(env), spaces.Discrete):
        return range(int(space.start), int(space.start) + int(space.n))
    return None


def actions_of(env: Any) -> range:
    """Return the actions of an environment. Action ``actions[k]`` has the k-th value of Q."""
    from gymnasium import spaces

    if actions := discrete_actions(env):
        return actions
    space = _action_space(env)
    raise ArgumentError(
        f"Q-learning needs Discrete actions, and this environment has "
        f"{'continuous ones, ' if isinstance(space, spaces.Box) else ''}{space!r:.80}. "
        "gymnasium.wrappers.DiscretizeAction and TransformAction can make them Discrete."
    )


def make_single_env(env: Any) -> Any:
    """Do as ``make_env``, for an agent that learns online."""
    if is_vector(made := make_env(env)):
        raise ArgumentError("Traces follow one episode, so give one environment, not a vector.")
    return made


def is_stock(env: Any) -> bool:
    """Tell whether a step runs Gymnasium's code alone. Its other wrappers take functions."""
    home = type(env).__module__
    if home == "gymnasium.wrappers.common":
        return is_stock(env.env)
    return home.startswith("gymnasium.envs.")


def _registered_options(name: str) -> dict[str, Any]:
    import gymnasium

    spec = gymnasium.registry.get(name)
    return {} if spec is None else {k: v for k, v in spec.kwargs.items() if k != "render_mode"}


def recipe_of(env: Any) -> Recipe | None:
    """Return what makes this environment again, unless it has no id, is wrapped or is a vector."""
    spec = env.spec
    if spec is None or spec.additional_wrappers or is_vector(env):
        return None
    options, missing, registered = {}, [], _registered_options(spec.id)
    for name, value in spec.kwargs.items():
        if is_plain(value):
            options[name] = copy.deepcopy(value)
        elif value is not registered.get(name):  # a function that came with the id will again
            missing.append(name)
    options.pop("render_mode", None)
    options["max_episode_steps"] = spec.max_episode_steps or -1  # to gymnasium.make, −1 is no limit
    module = getattr(env.unwrapped, "_registered_by", None)
    return {"id": spec.id, "options": options, "module": module, "missing": missing}


def make_again(recipe: Recipe | None, name: str | None, options: dict[str, Any]) -> Any:
    """Make the environment of a recipe, with some options changed, or the other one named.

    Only ``name`` can import a module. A recipe comes from a file, and opening one runs no code.
    """
    import gymnasium

    if name is not None and (recipe is None or name.rpartition(":")[2] != recipe["id"]):
        return make_env(name, **options)
    if recipe is None:
        raise ArgumentError(
            "This agent learned in an environment that its id alone cannot make again. "
            "Give one: load(path, env), or --env on the command line."
        )
    if name is None and recipe["id"] not in gymnasium.registry:
        full = f"{recipe['module'] or 'MODULE'}:{recipe['id']}"
        raise ArgumentError(
            f"This agent learned in {recipe['id']}, which is not registered. Name the module that "
            f"registers it: --env {full}, or load(path, {full!r})."
        )
    name = name or recipe["id"]
    if ":" in name:
        with contextlib.suppress(ImportError):  # make_env reports it
            importlib.import_module(name.partition(":")[0])
    saved, missing = _exact_options(recipe, options)
    if lacking := [option for option in missing if option not in options]:
        raise ArgumentError(
            f"The checkpoint cannot say what {', '.join(lacking)} was in {recipe['id']}. Pass "
            f"--env-option {lacking[0]}=VALUE, or load(path, gymnasium.make({name!r}, "
            f"{lacking[0]}=...))."
        )
    return make_env(name, **copy.deepcopy(saved) | options)


def _exact_options(recipe: Recipe, given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the options that are known, and the names of those that are not."""
    options, missing = dict(recipe["options"]), list(recipe["missing"])
    registered = _registered_options(recipe["id"])
    for name, value in recipe["options"].items() if recipe.get("through_json") else ():
        # Layout 1 made lists of tuples, and text of keys.
        text = json.dumps(value)
        if name in registered and json.dumps(registered[name], default=repr) == text:
            options[name] = registered[name]
        elif re.search(r'[{ ]"(-?[\d.]+|true|false|null)": ', text):
            missing.append(name)
        elif name not in given and re.search(r'\[[^"]', text):
            warnings.warn(f"The option {name}={text} may have had tuples for lists.", stacklevel=2)
    for name, value in registered.items():  # one that was registered since would change the task
        if name not in options and is_plain(value):
            missing.append(name)
    return options, list(dict.fromkeys(missing))
