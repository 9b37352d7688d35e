"""A sweep over seeds, in local processes or on a Dask cluster."""

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinygrad_rl.cli import one_seed, run_folder
from tinygrad_rl.cli.plans import TrainingPlan
from tinygrad_rl.errors import ArgumentError, CheckpointError, MissingExtraError
from tinygrad_rl.rl.agent_file import FILE_NAME
from tinygrad_rl.rl.interrupts import deferred_interrupt
from tinygrad_rl.rl.locks import seeds_in
from tinygrad_rl.training import Run, Runs
from tinygrad_rl.training.sweeping import as_finished

INTERRUPTED = 130


@contextlib.contextmanager
def cluster(address: str | None) -> Iterator[Any]:
    """Yield the executor of a Dask cluster, or None without an address."""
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


def try_first(plan: TrainingPlan, workers: int | None, executor: Any) -> dict[str, Any]:
    """Show that a plan's first seed can start, in the place where it will run. Return settings."""
    import loky

    first = plan.of_seed(plan.seeds[0]) if plan.seeds else plan
    if executor is None:
        return one_seed.try_out(first, min(workers or loky.cpu_count(), len(plan.seeds) or 1))
    with one_seed.starting():
        return dict(executor.submit(one_seed.try_out, first).result())


def train(
    plan: TrainingPlan, folder: Path, seeds: Sequence[int], workers: int | None, executor: Any
) -> int:
    """Train some seeds of a plan in a folder whose lock is held. Return the exit status."""
    jobs: list[dict[str, Any]] = [
        {"plan": plan.of_seed(seed), "folder": folder / f"seed-{seed}"} for seed in seeds
    ]
    for job in jobs:
        if (job["folder"] / FILE_NAME).exists():
            with contextlib.suppress(CheckpointError):  # a damaged seed fails alone, below
                one_seed.prepare(**job).environment().close()
    plan.write(folder)

    done = _locally(jobs, workers) if executor is None else _on_cluster(jobs, executor)
    runs = Runs([done[position] for position in sorted(done)])
    for run in runs:
        label = f"seed {run.settings['plan'].seed}"
        if run.error is None:
            print(f"{label}: {run.value}")
        else:
            print(f"tinygrad-rl: {label} failed. {one_seed.describe(run.error)}", file=sys.stderr)
    results = runs.successes.values
    means = [result.evaluation.mean for result in results if result.evaluation]
    if means:
        print(
            f"{len(means)} of {len(jobs)} seeds finished: median {statistics.median(means):.5g}, "
            f"lowest {min(means):.5g}, highest {max(means):.5g}"
        )
    if results:
        run_folder.draw_curve(folder, seeds_in(folder).values(), plan.env)
        print(f"The learning curve and a folder for each seed are in {folder}")
    if len(means) == len(jobs):
        return 0
    return 2 if runs.failures else INTERRUPTED


def _locally(jobs: list[dict[str, Any]], workers: int | None) -> dict[int, Run]:
    """Workers write their own folders. Ctrl-C asks them to save and stop, through a file."""
    done: dict[int, Run] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(KeyboardInterrupt):
        stop = Path(scratch, "stop")

        def work(plan: TrainingPlan, folder: Path) -> run_folder.RunSummary | None:
            if stop.exists():
                return None  # the plan is on disk, so this seed can wait for --resume
            return one_seed.train(plan, folder, in_sweep=True, stop_file=stop)

        with deferred_interrupt(on_press=stop.touch):
            done.update(as_finished(work, jobs, None, workers))
    return {position: run for position, run in done.items() if run.error or run.value}


def _on_cluster(jobs: list[dict[str, Any]], executor: Any) -> dict[int, Run]:
    """Workers need not see our folders: the files travel with the jobs and with their results."""
    done = {}
    sent = [{"plan": job["plan"], "files": run_folder.fetch(job["folder"])} for job in jobs]
    with contextlib.suppress(KeyboardInterrupt):
        for position, run in as_finished(_train_from, sent, executor, None):
            if run.error is None:
                summary, files = run.value
                run_folder.store(jobs[position]["folder"], files)
                run = replace(run, value=summary)
            done[position] = run
    return done


def _train_from(plan: TrainingPlan, files: dict[str, bytes]) -> tuple[Any, dict[str, bytes]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run_folder.store(folder, files)
        return one_seed.train(plan, folder, in_sweep=True), run_folder.fetch(folder)
