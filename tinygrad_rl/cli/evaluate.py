"""``tinygrad-rl eval``: the score of a trained agent."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from tinygrad_rl.cli.typed import ASSIGNMENTS, count, seed
from tinygrad_rl.errors import ArgumentError


def register(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the subcommand."""
    summary = "score a trained agent over fresh episodes"
    parser = commands.add_parser("eval", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or the folder of a run")
    add("--episodes", type=count, default=100, metavar="N", help="(default: 100)")
    add("--seed", type=seed, default=0, metavar="S", help="(default: 0)")
    add("--env", metavar="ENV", help="(default: the environment that it was trained in)")
    add("--env-option", help="as in render_mode=human", **ASSIGNMENTS)
    add("--max-steps", type=count, metavar="N", help="of an episode (default: its limit, or 10000)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    """Print one line."""
    from tinygrad_rl.cli.plans import TrainingPlan, environment, same_id
    from tinygrad_rl.rl import DQN, evaluate
    from tinygrad_rl.rl.agent_file import FILE_NAME

    agent, path = DQN.load(arguments.checkpoint), Path(arguments.checkpoint).expanduser()
    trained, options = agent.env_id, agent.env_recipe["options"] if agent.env_recipe else {}
    # A run's plan knows the environment's module, and options that a checkpoint cannot hold.
    plan = TrainingPlan.read(path.parent if path.name == FILE_NAME else path)
    if plan and (trained is None or same_id(trained, plan.env)):
        trained, options = plan.env, {**options, **plan.env_options}
        options.pop("render_mode", None)
    name = arguments.env or _known(trained)
    if trained is None or not same_id(name, trained):
        options = {}
    with environment(name, options | dict(arguments.env_option)) as env:
        result = evaluate(
            agent, env, arguments.episodes, arguments.seed, max_steps=arguments.max_steps
        )
    step = agent.best.step if agent.best else agent.steps
    print(f"{name}, with the weights of step {step:,} of {agent.steps:,}: {result}")


def _known(name: str | None) -> str:
    """Return the id of the training environment, if it can be made without importing a module."""
    import gymnasium

    if name is None:
        raise ArgumentError("This agent's environment cannot be made from an id. Give --env.")
    module, _, bare = name.rpartition(":")
    try:
        gymnasium.spec(bare)
    except gymnasium.error.Error:
        if module or "-v" in bare:  # without a version, gymnasium.make takes the latest
            raise ArgumentError(
                f"This agent learned in {bare}, which a module must first register. A checkpoint "
                f"runs no code, so name that module: --env {module or 'MODULE'}:{bare}"
            ) from None
    return bare
