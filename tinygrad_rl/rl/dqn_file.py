"""What a DQN checkpoint holds. Later releases must go on reading its layouts."""

import dataclasses
import math
from contextlib import ExitStack
from typing import Any

from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.rl import agent_file
from tinygrad_rl.rl.evaluation import Evaluation
from tinygrad_rl.rl.exploration import Exploration
from tinygrad_rl.rl.model_selection import Score, Selection
from tinygrad_rl.rl.parts import Parts
from tinygrad_rl.rl.prioritized import PrioritizedReplay
from tinygrad_rl.state.isolation import remember
from tinygrad_rl.training.checkpoint_file import FilePath
from tinygrad_rl.training.plain_data import pack

KIND, VERSION = "dqn", 2
_PROGRESS = ("planned_steps", "updates")
_NEW_PROGRESS = {"extra_steps": 0, "has_met_masks": False, "doubt": None}
#: What the agents of layout 1 did, in the settings that have come since.
_BEFORE = {
    "convolutional": False,
    "scale_rewards": False,
    "action_masks": False,
    "cut_returns": True,
    "huber_delta": 1,
}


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
    selection = agent.selection
    with ExitStack() as stack:
        if selection.latest_weights is None and selection.is_clear:  # it holds the latest
            selection.show_best(agent.q)
            stack.callback(selection.show_latest, agent.q)
        agent_file.write(path, _state_of(agent), KIND, VERSION)


def _state_of(agent: Any) -> dict[str, Any]:
    selection = agent.selection
    return agent_file.state_of(agent, _objects(agent), *_PROGRESS) | {
        "settings": dataclasses.asdict(agent.settings),
        "given": agent._given,
        "latest": selection.latest_weights,
        "best": selection.best_weights,
        "best_score": selection.best and tuple(selection.best),
        "selection": {name: getattr(selection, name) for name in ("error", "bar", "is_clear")},
        "kept": agent._kept and vars(agent._kept),
        "replay": agent.replay.state_dict(),
        "exploration": dataclasses.asdict(agent.exploration),
    }


def restore(agent: Any, path: FilePath, env: Any, given: Parts, jit: bool | None) -> None:
    """Fill in an empty agent. A refusal leaves ``q`` as it was."""
    with agent_file.reading(path, KIND, VERSION) as file:
        undo = remember(given.q)
        try:
            state = _from_layout_1(file.state) if file.version == 1 else file.state
            _build(agent, state, given, jit)
            agent_file.restore(agent, path, state, env, _objects(agent), *_PROGRESS)
        except BaseException:
            undo()
            raise


def _build(agent: Any, state: dict[str, Any], given: Parts, jit: bool | None) -> None:
    if lacking := [name for name in state["given"] if getattr(given, name) is None]:
        raise ArgumentError(
            f"This agent was given its own {' and '.join(lacking)}, and a file holds no code. "
            f"Pass the like again: DQN.load(path, env, {'=..., '.join(lacking)}=...)."
        )
    if given.replay is None and "priorities" in state["replay"]:
        given = given._replace(replay=PrioritizedReplay(state["settings"]["replay_size"]))
    elif isinstance(given.replay, PrioritizedReplay) and "priorities" in state["replay"]:
        for name in ("alpha", "beta"):
            if (saved := state["replay"][name]) != (value := getattr(given.replay, name)):
                raise ArgumentError(
                    f"The agent was saved with {name}={saved}, and this replay has {value}. Make "
                    "them the same."
                )
    agent._build(agent_file.origin(state), given, jit, state["settings"])
    agent.replay.load_state_dict(state["replay"])
    agent.exploration = Exploration(**state["exploration"])
    agent.selection = Selection(
        best_weights=state["best"],
        best=state["best_score"] and Score(*state["best_score"]),
        latest_weights=state["latest"],
        **state["selection"],
    )
    agent._kept = state["kept"] and Evaluation(**state["kept"])
