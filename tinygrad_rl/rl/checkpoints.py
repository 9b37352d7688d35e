"""What a DQN checkpoint holds. Later releases must go on reading this layout."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_rl.errors import ArgumentError, CheckpointError, TinygradError
from tinygrad_rl.nn import Module
from tinygrad_rl.rl.agent import Episode, OpenEpisode
from tinygrad_rl.rl.exploration import Exploration
from tinygrad_rl.rl.model_selection import Score, Selection
from tinygrad_rl.rl.settings import DQNSettings
from tinygrad_rl.training.checkpoint_file import FilePath, read_checkpoint, write_checkpoint

if TYPE_CHECKING:
    from tinygrad_rl.rl.dqn import DQN

KIND, VERSION = "dqn", 1
#: The checkpoint in the folder of a run.
FILE_NAME = "agent.safetensors"
_PROGRESS = ("steps", "planned_steps", "updates", "epsilon", "loss")


def save(agent: DQN, path: FilePath) -> None:
    """Write an agent, also from a callback in the middle of ``learn``."""
    selection, episode = agent.selection, agent._episode
    weights, latest = agent.q.state_dict(), selection.latest_weights
    if latest is None and selection.best_weights is not None:  # the network is in training
        weights, latest = selection.best_weights, weights
    state = {
        "settings": dataclasses.asdict(agent.settings),
        "seed": agent.seed,
        "environment": agent.env_recipe,
        "observations": agent.encoder.layout,
        "actions": (agent.actions.start, agent.actions.stop),
        "own_network": agent._has_own_network,
        "q": weights,
        "latest": latest,
        "best": selection.best_weights,
        "best_score": selection.best and tuple(selection.best),
        "record": selection.record,
        "target": agent.learner.target.state_dict(),
        "optimizer": agent.learner.optimizer.state_dict(),
        "replay": agent.replay.state_dict(),
        "exploration": dataclasses.asdict(agent.exploration),
        "rng": agent.rng.bit_generator.state,
        "progress": {name: getattr(agent, name) for name in _PROGRESS},
        "episode": episode and {**vars(episode), "actions": np.array(episode.actions, np.int64)},
        "episodes": np.array(agent.episodes, np.float64),
        "scores": np.array(selection.scores, np.float64),
    }
    write_checkpoint(_file(path), state, kind=KIND, version=VERSION)


def restore(agent: DQN, path: FilePath, q: Module | None, jit: bool | None) -> None:
    """Fill in an agent that has only its environment, or None for that."""
    folder = Path(path).expanduser()
    if folder.is_dir() and not (folder / FILE_NAME).exists():
        seeds = seed_folders(folder)
        advice = f"It is a sweep, so name one seed, as in {seeds[0]}." if seeds else "Name a run."
        raise CheckpointError(f"The folder {path} has no {FILE_NAME}. {advice}")
    state = read_checkpoint(_file(path), kind=KIND, version=VERSION).state
    try:
        _restore(agent, state, q, jit)
    except (KeyError, TypeError, ValueError) as error:
        if isinstance(error, TinygradError):
            raise
        raise CheckpointError(f"{path} does not hold a whole agent ({error!r}).") from None


def _restore(agent: DQN, state: dict[str, Any], q: Module | None, jit: bool | None) -> None:
    if q is None and not state["own_network"]:
        raise ArgumentError(
            "This agent was given a Q-function, and a checkpoint holds no code to build one. Pass "
            "one of the same structure: DQN.load(path, env, q=...)."
        )
    space = state["observations"], range(*state["actions"]), state["environment"]
    agent._build(*space, state["seed"], q, jit, DQNSettings.of(**state["settings"]))
    if agent.env is not None:
        agent.check_fits(agent.env)

    agent.learner.target.load_state_dict(state["target"])
    agent.learner.optimizer.load_state_dict(state["optimizer"])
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
        state["best_score"] and Score(*state["best_score"]),
        state["best"],
        state["latest"],
        state["record"],
    )
    agent.q.load_state_dict(state["q"])  # last, so that a refusal leaves the user's q alone


def seed_folders(folder: Path) -> list[Path]:
    """Return the runs of the sweep in a folder."""
    return sorted(path.parent for path in folder.glob(f"seed-*/{FILE_NAME}"))


def _file(path: FilePath) -> FilePath:
    folder = Path(path).expanduser()
    return folder / FILE_NAME if folder.is_dir() else path
