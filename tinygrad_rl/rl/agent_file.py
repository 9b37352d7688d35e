"""What a DQN checkpoint holds. Later releases must go on reading its layouts."""

import dataclasses
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_rl.errors import ArgumentError, CheckpointError, TinygradError
from tinygrad_rl.rl.agent import Episode, OpenEpisode
from tinygrad_rl.rl.environments import make_env, recipe_of
from tinygrad_rl.rl.evaluation import Evaluation
from tinygrad_rl.rl.exploration import Exploration
from tinygrad_rl.rl.locks import one_writer, seeds_in
from tinygrad_rl.rl.model_selection import Score, Selection
from tinygrad_rl.rl.parts import Parts
from tinygrad_rl.rl.prioritized import PrioritizedReplay
from tinygrad_rl.state.isolation import remember
from tinygrad_rl.training.checkpoint_file import FilePath, read_checkpoint, write_checkpoint
from tinygrad_rl.training.plain_data import pack, unpack
from tinygrad_rl.training.saving import descriptions, set_all

KIND, VERSION = "dqn", 2
#: The checkpoint in the folder of a run.
FILE_NAME = "agent.safetensors"
_MALFORMED = (KeyError, TypeError, ValueError)
_NEW_PROGRESS = {"extra_steps": 0, "has_met_masks": False, "doubt": None}
_PROGRESS = ("steps", "planned_steps", "updates", "epsilon", "loss", *_NEW_PROGRESS)
#: What the agents of layout 1 did, in the settings that have come since.
_BEFORE = {"convolutional": False, "scale_rewards": False, "action_masks": False, "huber_delta": 1}


def _objects(agent: Any) -> dict[str, Any]:
    return {"q": agent.q, "target": agent.learner.target, "optimizer": agent.learner.optimizer}


def _from_layout_1(state: dict[str, Any]) -> dict[str, Any]:
    recipe = state["environment"]
    recipe = recipe and recipe | {"module": None, "missing": [], "through_json": True}
    weights = {key: state[key] and state[key] | {"scale": 1.0} for key in ("best", "latest")}
    bar = state["best_score"][1] if state["best_score"] else -math.inf
    return state | {
        **weights,
        "settings": state["settings"] | _BEFORE,
        "environment": pack(recipe),
        "objects": {},
        "given": [] if state["own_network"] else ["q"],
        "allowed": None,
        "kept": None,
        "selection": {"bar": (bar, 0.0)},
        "progress": state["progress"] | _NEW_PROGRESS,
    }


def save(agent: Any, path: FilePath) -> None:
    """Write an agent, also from a callback in the middle of ``learn``."""
    selection, file = agent.selection, Path(_file(path))
    with ExitStack() as stack:
        if file.name == FILE_NAME:
            stack.enter_context(one_writer(file.parent, create=False))
        if selection.latest_weights is None and selection.is_clear:  # it holds the latest
            selection.show_best(agent.q)
            stack.callback(selection.show_latest, agent.q)
        write_checkpoint(file, _state_of(agent), kind=KIND, version=VERSION)


def _state_of(agent: Any) -> dict[str, Any]:
    selection, episode = agent.selection, agent._episode
    return {
        "settings": dataclasses.asdict(agent.settings),
        "seed": agent.seed,
        "environment": pack(agent.env_recipe),
        "observations": agent.encoder.layout,
        "actions": (agent.actions.start, agent.actions.stop),
        "given": agent._given,
        "allowed": agent.policy.allowed.data if agent.has_met_masks else None,
        "q": agent.q.state_dict(),
        "latest": selection.latest_weights,
        "best": selection.best_weights,
        "best_score": selection.best and tuple(selection.best),
        "selection": {name: getattr(selection, name) for name in ("error", "bar", "is_clear")},
        "kept": agent._kept and vars(agent._kept),
        "target": agent.learner.target.state_dict(),
        "optimizer": agent.learner.optimizer.state_dict(),
        "objects": descriptions(_objects(agent)),
        "replay": agent.replay.state_dict(),
        "exploration": dataclasses.asdict(agent.exploration),
        "rng": agent.rng.bit_generator.state,
        "progress": {name: getattr(agent, name) for name in _PROGRESS},
        "episode": episode and {**vars(episode), "actions": np.array(episode.actions, np.int64)},
        "episodes": np.array(agent.episodes, np.float64),
        "scores": np.array(selection.scores, np.float64),
    }


def restore(agent: Any, path: FilePath, env: Any, given: Parts, jit: bool | None) -> None:
    """Fill in an empty agent. A refusal leaves ``q`` as it was."""
    folder = Path(path).expanduser()
    if folder.is_dir() and not (folder / FILE_NAME).exists():
        seeds = list(seeds_in(folder).values())
        advice = f"It is a sweep, so name one seed, as in {seeds[0]}." if seeds else "Name a run."
        raise CheckpointError(f"The folder {path} has no {FILE_NAME}. {advice}")
    file = read_checkpoint(_file(path), kind=KIND, version=VERSION)
    undo = remember(given.q)
    try:
        state = _from_layout_1(file.state) if file.version == 1 else file.state
        _restore(agent, state, env, given, jit)
        set_all(path, _objects(agent), state, state["objects"])
    except BaseException as error:
        undo()
        if isinstance(error, TinygradError) or not isinstance(error, _MALFORMED):
            raise
        raise CheckpointError(f"{path} does not hold a whole agent ({error!r}).") from None


def _restore(agent: Any, state: dict[str, Any], env: Any, given: Parts, jit: bool | None) -> None:
    if lacking := [name for name in state["given"] if getattr(given, name) is None]:
        raise ArgumentError(
            f"This agent was given its own {' and '.join(lacking)}, and a file holds no code. "
            f"Pass the like again: DQN.load(path, env, {'=..., '.join(lacking)}=...)."
        )
    if given.replay is None and "priorities" in state["replay"]:
        given = given._replace(replay=PrioritizedReplay(state["settings"]["replay_size"]))
    space = state["observations"], range(*state["actions"]), unpack(state["environment"])
    agent._build(*space, state["seed"], given, jit, state["settings"])
    agent.env = None
    if env is not None:
        agent.env = agent.make_environment(env) if isinstance(env, str) else make_env(env)
        agent.check_fits(agent.env)
        agent.env_recipe = recipe_of(agent.env)

    agent.replay.load_state_dict(state["replay"])
    agent.exploration = Exploration(**state["exploration"])
    agent.rng.bit_generator.state = state["rng"]
    for name in _PROGRESS:
        setattr(agent, name, state["progress"][name])
    if episode := state["episode"]:
        agent._episode = OpenEpisode(**{**episode, "actions": episode["actions"].tolist()})
    agent.episodes = [
        Episode(int(step), int(length), reward, epsilon, None if math.isnan(loss) else loss)
        for step, length, reward, epsilon, loss in state["episodes"].tolist()
    ]
    agent.selection = Selection(
        [Score(int(t), mean, int(n)) for t, mean, n in state["scores"].tolist()],
        state["best"],
        state["best_score"] and Score(*state["best_score"]),
        latest_weights=state["latest"],
        **state["selection"],
    )
    agent._kept = state["kept"] and Evaluation(**state["kept"])
    if state["allowed"] is not None:
        agent.policy.allowed.assign(state["allowed"])


def _file(path: FilePath) -> FilePath:
    folder = Path(path).expanduser()
    return folder / FILE_NAME if folder.is_dir() else path
