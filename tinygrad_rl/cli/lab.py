"""``tinygrad-rl lab``: Q-learning beside its backprop, in a browser."""

from __future__ import annotations

import argparse
from typing import Any

from tinygrad_rl.cli.typed import ASSIGNMENTS, count, environment_id, seed
from tinygrad_rl.errors import ArgumentError


def register(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the subcommand."""
    summary = "watch Q-learning through its backprop, in a browser"
    parser = commands.add_parser("lab", help=summary, description=summary)
    add = parser.add_argument
    add("env", nargs="?", type=environment_id, metavar="ENV", help="(default: a small gridworld)")
    add("--env-option", help="as in is_slippery=false", **ASSIGNMENTS)
    add("--checkpoint", metavar="RUN", help="start from a checkpoint, or the folder of a run")
    add("--seed", type=seed, default=0, metavar="S", help="of a new agent (default: 0)")
    add("--port", type=seed, default=0, metavar="N", help="(default: any free one)")
    add("--no-browser", action="store_true", help="only print the address")
    add("--save", metavar="FILE", help="write a recorded run as one .html page, and end")
    add("--updates", type=count, metavar="N", help="of the recorded run (default: 10000)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    """Serve the lab until Ctrl-C, or save a run."""
    from tinygrad_rl.cli.evaluate import loaded
    from tinygrad_rl.laboratory import lab
    from tinygrad_rl.laboratory.learning import new_agent
    from tinygrad_rl.rl import make_env

    name, options = arguments.env, dict(arguments.env_option)
    if arguments.updates and not arguments.save:
        raise ArgumentError("--updates is the length of a recorded run. Give --save FILE too.")
    agent: Any
    if arguments.checkpoint:
        agent, env = loaded(arguments.checkpoint, name, options)
        agent.check_fits(env)
        agent.env = env
    elif options and not name:
        raise ArgumentError("The gridworld has no options. Name an environment, or leave them out.")
    else:
        agent = new_agent(name and make_env(name, **options), arguments.seed)
    opened = lab(agent, show=False)
    if arguments.save:
        print(f"Wrote {opened.save(arguments.save, arguments.updates)}")
    else:
        opened.serve(arguments.port, browser=not arguments.no_browser)
