"""What the checkpoint of every agent holds, and how it is written and read."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_rl.errors import CheckpointError, TinygradError
from tinygrad_rl.rl.agent import Episode, OpenEpisode
from tinygrad_rl.rl.environments import Origin, make_env, recipe_of
from tinygrad_rl.rl.locks import one_writer, seeds_in
from tinygrad_rl.rl.model_selection import Score
from tinygrad_rl.training.checkpoint_file import (
    Checkpoint,
    FilePath,
    read_checkpoint,
    write_checkpoint,
)
from tinygrad_rl.training.plain_data import pack, unpack
from tinygrad_rl.training.saving import descriptions, set_all

#: The checkpoint in the folder of a run.
FILE_NAME = "agent.safetensors"
_PROGRESS = ("steps", "extra_steps", "epsilon", "loss", "has_met_masks", "doubt")


def state_of(agent: Any, objects: dict[str, Any], *progress: str) -> dict[str, Any]:
    """Return what all agents have, with some Modules and optimizers, and more attributes."""
    episode = agent._episode
    return {
        **{name: item.state_dict() for name, item in objects.items()},
        "objects": descriptions(objects),
        "seed": agent.seed,
        "environment": pack(agent.env_recipe),
        "observations": agent.encoder.layout,
        "actions": (agent.actions.start, agent.actions.stop),
        "allowed": agent.policy.allowed.data if agent.has_met_masks else None,
        "rng": agent.rng.bit_generator.state,
        "progress": {name: getattr(agent, name) for name in (*_PROGRESS, *progress)},
        "episode": episode and {**vars(episode), "actions": np.array(episode.actions, np.int64)},
        "episodes": np.array(agent.episodes, np.float64),
        "scores": np.array(agent.scores, np.float64),
    }


def write(path: FilePath, state: dict[str, Any], kind: str, version: int) -> None:
    """Write a file, or the checkpoint in a folder, unless a live run is writing there."""
    file = Path(_file(path))
    is_a_runs = file.name == FILE_NAME
    with one_writer(file.parent, create=False) if is_a_runs else contextlib.nullcontext():
        write_checkpoint(file, state, kind=kind, version=version)


@contextlib.contextmanager
def reading(path: FilePath, kind: str, version: int) -> Iterator[Checkpoint]:
    """Read a checkpoint, and blame it for what turns out to be missing from it."""
    folder = Path(path).expanduser()
    if folder.is_dir() and not (folder / FILE_NAME).exists():
        seeds = list(seeds_in(folder).values())
        advice = f"It is a sweep, so name one seed, as in {seeds[0]}." if seeds else "Name a run."
        raise CheckpointError(f"The folder {path} has no {FILE_NAME}. {advice}")
    file = read_checkpoint(_file(path), kind=kind, version=version)
    try:
        yield file
    except (KeyError, TypeError, ValueError) as error:
        if isinstance(error, TinygradError):
            raise
        raise CheckpointError(f"{path} does not hold a whole agent ({error!r}).") from None


def origin(state: dict[str, Any]) -> Origin:
    """Return what the agent was built from."""
    recipe = unpack(state["environment"])
    return Origin(state["observations"], range(*state["actions"]), recipe, state["seed"])


def restore(
    agent: Any,
    path: FilePath,
    state: dict[str, Any],
    env: Any,
    objects: dict[str, Any],
    *progress: str,
) -> None:
    """Undo ``state_of``, in an agent that has been built from ``origin``."""
    agent.env = None
    if env is not None:
        agent.env = agent.make_environment(env) if isinstance(env, str) else make_env(env)
        agent.check_fits(agent.env)
        agent.env_recipe = recipe_of(agent.env)
    agent.rng.bit_generator.state = state["rng"]
    for name in (*_PROGRESS, *progress):
        setattr(agent, name, state["progress"][name])
    if episode := state["episode"]:
        agent._episode = OpenEpisode(**{**episode, "actions": episode["actions"].tolist()})
    agent.episodes = [
        Episode(int(step), int(length), reward, epsilon, None if math.isnan(loss) else loss)
        for step, length, reward, epsilon, loss in state["episodes"].tolist()
    ]
    agent.scores[:] = [Score(int(t), mean, int(n)) for t, mean, n in state["scores"].tolist()]
    if state["allowed"] is not None:
        agent.policy.allowed.assign(state["allowed"])
    set_all(path, objects, state, state["objects"])


def _file(path: FilePath) -> FilePath:
    folder = Path(path).expanduser()
    return folder / FILE_NAME if folder.is_dir() else path
