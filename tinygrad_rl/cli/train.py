"""``tinygrad-rl train``: DQN on a Gymnasium environment, for one seed or several."""

from __future__ import annotations

import argparse
import ast
import contextlib
import re
import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinygrad_rl.errors import ArgumentError, LimitError, MissingExtraError

if TYPE_CHECKING:
    from tinygrad_rl.rl.runs import Plan, Result
    from tinygrad_rl.training.runs import Runs

MOST_SEEDS = 10_000
INTERRUPTED = 130


def register(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the subcommand."""
    summary = "train a DQN agent on a Gymnasium environment"
    parser = commands.add_parser("train", help=summary, description=summary)
    add = parser.add_argument
    add("env", metavar="ENV", help="an id such as CartPole-v1, or module:id for your own")
    add("--steps", type=count, metavar="N", help="steps of the whole run (default: 50000)")
    add("--seed", type=seed, metavar="S", help="(default: 0)")
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: runs/ENV-seed-S)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="go on with the run in DIR")
    existing("--overwrite", action="store_true", help="replace the run in DIR")
    pairs = {"type": assignment, "action": "extend", "nargs": "+", "default": []}
    add("--set", metavar="NAME=VALUE", help="DQN settings, as in lr=1e-3 hidden=128,128", **pairs)
    add("--env-option", metavar="NAME=VALUE", help="as in is_slippery=false", **pairs)
    add("--episodes", type=count, default=100, metavar="N", help="of the final test (default: 100)")
    add(
        "--checkpoint-every", type=count, default=10_000, metavar="N", help="(default: 10000 steps)"
    )
    add("--seeds", nargs="+", help="a sweep: how many seeds (10), or which (0-9, or 3,5,8)")
    places = parser.add_mutually_exclusive_group().add_argument
    places("--workers", type=count, metavar="N", help="of the sweep (default: one for each core)")
    places("--scheduler", metavar="ADDRESS", help="run the sweep on this Dask cluster")
    parser.set_defaults(run=run)


def _whole(text: str, least: int) -> int:
    digits = re.sub(r",(?=\d{3}(,|$))", "", text.strip())
    with contextlib.suppress(ValueError, OverflowError):
        number = int(digits) if digits.isdecimal() else float(digits)
        if number == int(number) and number >= least:
            return int(number)
    raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, and got {text!r}")


def count(text: str) -> int:
    """Read 50000, 50_000, 50,000 or 5e4."""
    return _whole(text, 1)


def seed(text: str) -> int:
    """Read a number from 0."""
    return _whole(text, 0)


def assignment(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE, where the value is a Python literal, true, false, none, or else text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, and got {text!r}")
    name = name.replace("-", "_")
    try:
        return name, ast.literal_eval(value.capitalize() if value.isalpha() else value)
    except (ValueError, SyntaxError):
        return name, value


def _seeds(words: list[str], first: int | None) -> list[int]:
    parts = " ".join(words).replace(",", " ").split()
    found = [re.fullmatch(r"(\d+)(?:(?:-|\.\.)(\d+))?", part) for part in parts]
    spans = [range(int(m[1]), int(m[2] or m[1]) + 1) for m in found if m]
    if len(words) == 1 and words[0].strip().isdecimal():
        spans = [range(first or 0, (first or 0) + int(words[0]))]
    elif first is not None:
        raise ArgumentError("--seeds already says which seeds to use. Leave out --seed.")
    if not (parts and all(found) and all(spans)):
        raise ArgumentError(
            f"--seeds takes a count (10), a range (0-9) or a list (3,5,8), not {' '.join(words)}."
        )
    if sum(span.stop - span.start for span in spans) > MOST_SEEDS:
        raise LimitError(f"A sweep takes at most {MOST_SEEDS:,} seeds.")
    return list(dict.fromkeys(number for span in spans for number in span))


def run(arguments: argparse.Namespace) -> int:
    """Check everything first, so that a mistake costs no earlier run."""
    from tinygrad_rl.rl.checkpoints import FILE_NAME, seed_folders
    from tinygrad_rl.rl.runs import RUN_FILES, Plan

    seeds = arguments.seeds and _seeds(arguments.seeds, arguments.seed)
    if not seeds and (arguments.workers or arguments.scheduler):
        raise ArgumentError("--workers and --scheduler are for a sweep. Add --seeds.")
    name = re.sub(r"[^\w.-]+", "-", arguments.env) + (
        "" if seeds else f"-seed-{arguments.seed or 0}"
    )
    folder = (arguments.out or Path("runs", name)).expanduser()
    plan = Plan(
        arguments.env,
        folder,
        arguments.steps,
        arguments.seed,
        dict(arguments.set),
        dict(arguments.env_option),
        checkpoint_every=arguments.checkpoint_every,
        test_episodes=arguments.episodes,
    )
    plan.agent().environment().close()
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"--out needs a folder, and {folder} is a file.")

    earlier = [
        path for name in RUN_FILES for path in (*folder.glob(name), *folder.glob(f"seed-*/{name}"))
    ]
    is_sweep = bool(seed_folders(folder))
    if (
        (is_sweep or (folder / FILE_NAME).exists())
        and not arguments.overwrite
        and is_sweep != bool(seeds)
    ):
        kind, advice = ("sweep", "with") if is_sweep else ("run of one seed", "without")
        raise ArgumentError(
            f"{folder} already holds a {kind}. Go on with it by --resume {advice} --seeds, or add "
            "--overwrite to replace it, or choose another --out."
        )
    if earlier and not (arguments.resume or arguments.overwrite):
        raise ArgumentError(
            f"{folder} already holds a run. Add --resume to go on with it, or --overwrite to "
            "replace it, or choose another --out."
        )
    plans = [replace(plan, folder=folder / f"seed-{s}", seed=s) for s in seeds] if seeds else [plan]
    if arguments.resume:
        plans = [replace(each, resume=(each.folder / FILE_NAME).exists()) for each in plans]
        if not any(each.resume for each in plans):
            raise ArgumentError(
                f"There is nothing to resume: {plans[0].folder} has no {FILE_NAME}."
            )

    with _executor(arguments.scheduler) as executor:
        for path in earlier if arguments.overwrite else ():
            path.unlink()
        if seeds:
            return _sweep(plans, folder, arguments.workers, executor)
    result = plans[0].run()
    print(_summary(result))
    print(f"The checkpoint, the logs and the learning curve are in {folder}")
    return 0 if result.evaluation else INTERRUPTED


def _summary(result: Result) -> str:
    if result.evaluation is None:
        return f"Stopped, and saved at step {result.saved_step:,}. Add --resume to go on."
    return f"After {result.saved_step:,} steps: {result.evaluation}"


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise MissingExtraError("--scheduler needs Dask. Run: pip install distributed") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot reach a Dask scheduler at {address}. {error}") from None
    with client:
        yield client.get_executor(pure=False)


def _sweep(plans: list[Plan], folder: Path, workers: int | None, executor: Any) -> int:
    from tinygrad_rl.rl.runs import CURVE, draw_curve

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\d+ of \d+ runs failed")  # each gets a line below
        runs = _locally(plans, workers) if executor is None else _on_cluster(plans, executor)
    for one in runs:
        label = f"seed {one.settings['plan'].seed}"
        if one.error is None:
            print(f"{label}: {_summary(one.value)}")
        else:
            print(f"tinygrad-rl: {label} failed. {one.error}", file=sys.stderr)
    results = runs.successes.values
    means = [result.evaluation.mean for result in results if result.evaluation]
    if means:
        print(
            f"{len(means)} of {len(plans)} seeds finished: median {statistics.median(means):.5g}, "
            f"lowest {min(means):.5g}, highest {max(means):.5g}"
        )
    if results:
        draw_curve(results, plans[0].env, folder / CURVE)
        print(f"The learning curve and a folder for each seed are in {folder}")
    if len(means) == len(plans):
        return 0
    return 2 if runs.failures else INTERRUPTED


def _locally(plans: list[Plan], workers: int | None) -> Runs:
    """Workers write their own folders. Ctrl-C asks them to save and stop, through a file."""
    from tinygrad_rl.rl.interrupts import deferred_interrupt
    from tinygrad_rl.training import sweep

    with tempfile.TemporaryDirectory() as scratch:
        stop = Path(scratch, "stop")
        runs = None
        try:
            with deferred_interrupt(on_press=stop.touch):
                grid = {"plan": plans}
                runs = sweep(lambda plan: plan.run(False, stop), grid, workers=workers)
        except KeyboardInterrupt:
            if runs is None:
                raise
    return runs


def _on_cluster(plans: list[Plan], executor: Any) -> Runs:
    """Workers need not see our folders: the files travel with the jobs and with their results."""
    from tinygrad_rl.training import sweep
    from tinygrad_rl.training.runs import Runs

    jobs = [{"plan": plan, "files": plan.files() if plan.resume else {}} for plan in plans]
    try:
        runs = sweep(lambda plan, files: plan.run_elsewhere(files), jobs, executor)
    except KeyboardInterrupt as interrupt:
        runs = getattr(interrupt, "runs", Runs([]))
    for one in runs.successes:
        one.settings["plan"].store(one.value[1])
    return Runs([one if one.error else replace(one, value=one.value[0]) for one in runs])
