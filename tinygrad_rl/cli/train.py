"""``tinygrad-rl train``: DQN on a Gymnasium environment, for one seed or several."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from tinygrad_rl.cli.typed import ASSIGNMENTS, count, environment_id, seed, seeds
from tinygrad_rl.errors import ArgumentError


def register(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the subcommand."""
    summary = "train a DQN agent on a Gymnasium environment"
    parser = commands.add_parser("train", help=summary, description=summary)
    add = parser.add_argument
    add("env", type=environment_id, metavar="ENV", help="as in CartPole-v1, or module:id")
    add("--steps", type=count, metavar="N", help="steps of the whole run (default: 50000)")
    add("--seed", type=seed, metavar="S", help="(default: 0)")
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: runs/ENV-seed-S)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="go on with the run in DIR")
    existing("--overwrite", action="store_true", help="replace the run in DIR")
    add("--set", help="DQN settings, as in lr=1e-3 hidden=128,128", **ASSIGNMENTS)
    add("--env-option", help="as in is_slippery=false", **ASSIGNMENTS)
    add("--episodes", type=count, metavar="N", help="of the final test (default: 100)")
    add("--checkpoint-every", type=count, metavar="N", help="(default: 10000 steps)")
    add("--seeds", nargs="+", help="a sweep: how many seeds (10), or which (0-9, or 3,5,8)")
    places = parser.add_mutually_exclusive_group().add_argument
    places("--workers", type=count, metavar="N", help="of the sweep (default: one for each core)")
    places("--scheduler", metavar="ADDRESS", help="run the sweep on this Dask cluster")
    advice = "A setting of DQN follows --set, as in --set lr=1e-3. See tinygrad-rl train --help."
    parser.set_defaults(run=run, advice=advice)


def run(arguments: argparse.Namespace) -> int:
    """Check and try everything first, so that a mistake costs no earlier run."""
    from tinygrad_rl.cli import many_seeds, one_seed, plans, run_folder
    from tinygrad_rl.rl.locks import one_writer

    given = _options(arguments)
    name = re.sub(r"[^\w.-]+", "-", arguments.env)
    name += "" if arguments.seeds else f"-seed-{arguments.seed or 0}"
    folder = (arguments.out or Path("runs", name)).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"--out needs a folder, and {folder} is a file.")

    def make_plan() -> plans.TrainingPlan:
        if arguments.resume:
            return plans.resumed(folder, given)
        if run_folder.files_in(folder) and not arguments.overwrite:
            raise ArgumentError(
                f"{folder} already holds a run. Add --resume to go on with it, or --overwrite to "
                "replace it, or choose another --out."
            )
        return plans.TrainingPlan(**given)

    with one_writer(folder, create=False):
        plan = make_plan()
    if not plan.seeds and (arguments.workers or arguments.scheduler):
        raise ArgumentError("--workers and --scheduler are for a sweep. Add --seeds.")
    with many_seeds.cluster(arguments.scheduler) as executor:
        if not arguments.resume:
            given["settings"] = many_seeds.try_first(plan, arguments.workers, executor)
        with one_writer(folder):
            plan = make_plan()  # another run may have come and gone in the meantime
            if arguments.overwrite:
                run_folder.clear(folder)
            if plan.seeds:
                chosen = given.get("seeds", plan.seeds)
                return many_seeds.train(plan, folder, chosen, arguments.workers, executor)
            summary = one_seed.train(plan, folder)
    print(summary)
    print(f"The checkpoint, the logs and the learning curve are in {folder}")
    return 0 if summary.evaluation else many_seeds.INTERRUPTED


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of a plan that the user has typed."""
    options = {
        "env": arguments.env,
        "steps": arguments.steps,
        "seed": None if arguments.seeds else arguments.seed,
        "seeds": arguments.seeds and seeds(arguments.seeds, arguments.seed),
        "settings": dict(arguments.set),
        "env_options": dict(arguments.env_option),
        "checkpoint_every": arguments.checkpoint_every,
        "episodes": arguments.episodes,
    }
    return {name: value for name, value in options.items() if value is not None}
