"""``tinygrad-rl eval``: the score of a trained agent."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from tinygrad_rl.cli.typed import ASSIGNMENTS, count, environment_id, seed
from tinygrad_rl.errors import ArgumentError


def register(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the subcommand."""
    summary = "score a trained agent over fresh episodes"
    parser = commands.add_parser("eval", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or the folder of a run")
    add("--episodes", type=count, default=100, metavar="N", help="(default: 100)")
    add("--seed", type=seed, default=0, metavar="S", help="(default: 0)")
    add("--env", type=environment_id, metavar="ENV", help="(default: the one it was trained in)")
    add("--env-option", help="as in render_mode=human", **ASSIGNMENTS)
    add("--max-steps", type=count, metavar="N", help="of an episode (default: its limit, or 10000)")
    parser.set_defaults(run=run)


def loaded(checkpoint: str, name: str | None, options: dict[str, Any]) -> tuple[Any, Any]:
    """Return a saved agent, and its environment or the one named. The caller closes that."""
    from tinygrad_rl.cli.plans import TrainingPlan, environment_of, same_id
    from tinygrad_rl.rl import DQN
    from tinygrad_rl.rl.agent_file import FILE_NAME

    agent, path = DQN.load(checkpoint), Path(checkpoint).expanduser()
    # A run's plan knows what a checkpoint cannot hold, such as an id that comes with wrappers.
    plan = TrainingPlan.read(path.parent if path.name == FILE_NAME else path)
    if plan and all(same_id(each, plan.env) for each in (name, agent.env_id) if each):
        if name is None and ":" in plan.env:
            raise ArgumentError(f"No module is imported on a file's word. Give --env {plan.env}")
        name = name or plan.env
        options = {k: v for k, v in plan.env_options.items() if k != "render_mode"} | options
    return agent, environment_of(agent, name, options)


def run(arguments: argparse.Namespace) -> None:
    """Print one line."""
    from tinygrad_rl.rl import evaluate

    agent, env = loaded(arguments.checkpoint, arguments.env, dict(arguments.env_option))
    with env:
        result = evaluate(
            agent, env, arguments.episodes, arguments.seed, max_steps=arguments.max_steps
        )
    step = agent.best.step if agent.best else agent.steps
    print(f"{env.spec.id}, with the weights of step {step:,} of {agent.steps:,}: {result}")
