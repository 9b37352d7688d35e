"""``tinygrad-rl eval``: the score of a trained agent."""

from __future__ import annotations

import argparse
from typing import Any

from tinygrad_rl.cli.train import assignment, count, seed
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
    pairs = {"type": assignment, "action": "extend", "nargs": "+", "default": []}
    add("--env-option", metavar="NAME=VALUE", help="as in render_mode=human", **pairs)
    add("--max-steps", type=count, metavar="N", help="of an episode (default: its limit, or 10000)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    """Print one line."""
    from tinygrad_rl.rl import DQN, evaluate, make_env

    agent = DQN.load(arguments.checkpoint)
    name, options = arguments.env, dict(arguments.env_option)
    if name is None:
        if agent.env_recipe is None:
            raise ArgumentError("This agent's environment cannot be made from an id. Give --env.")
        name, options = agent.env_id, agent.env_recipe["options"] | options
    with make_env(name, **options) as env:
        result = evaluate(
            agent, env, arguments.episodes, arguments.seed, max_steps=arguments.max_steps
        )
    step = agent.best.step if agent.best else agent.steps
    print(f"{name}, with the weights of step {step:,} of {agent.steps:,}: {result}")
