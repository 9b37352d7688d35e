"""Restarts and grids of settings."""

import contextlib
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import ArgumentError, LimitError
from tinygrad_rl.training.progress import progress_bar
from tinygrad_rl.training.runs import Run, Runs

MOST_RUNS = 1_000_000


def sweep(
    function: Callable[..., Any],
    grid: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    executor: Executor | None = None,
    *,
    workers: int | None = None,
    progress: bool | None = None,
) -> Runs:
    """Call ``function(**settings)`` for each combination in a grid, or each dict in a list.

    Runs go to ``workers`` local processes (by default one for each core; 0 stays in this process),
    or to any ``concurrent.futures`` executor. A run that fails is recorded, and the others go on.

    >>> runs = sweep(lambda w, target: (w - target) ** 2, {"w": [1, 2, 3], "target": 2}, workers=0)
    >>> runs.values, runs.best().settings
    ([1, 0, 1], {'w': 2, 'target': 2})
    """
    done: dict[int, Run] = {}
    try:
        done.update(as_finished(function, grid, executor, workers, progress))
    except KeyboardInterrupt as interrupt:
        interrupt.runs = Runs([done[k] for k in sorted(done)])  # type: ignore[attr-defined]
        interrupt.add_note(f"The {len(done)} finished runs are in this exception's .runs.")
        raise
    runs = Runs([done[k] for k in sorted(done)])
    if failures := runs.failures:
        warnings.warn(
            f"{len(failures)} of {len(runs)} runs failed: see .failures. The first, "
            f"{failures[0].label}, raised {failures[0].error!r}",
            stacklevel=2,
        )
    return runs


def as_finished(
    function: Callable[..., Any],
    grid: Any,
    executor: Executor | None,
    workers: int | None,
    progress: bool | None = None,
) -> Generator[tuple[int, Run], None, None]:
    """Yield each run of a sweep as soon as it ends, with its position in the grid."""
    from tinygrad_rl.training import workers as places

    combinations = _combinations(grid)
    _check_call(function, combinations)
    jobs = _jobs(function, combinations)
    if executor is not None:
        if not isinstance(executor, Executor) or workers is not None:
            raise ArgumentError(
                "Give workers=N or a concurrent.futures executor, and not both. For Dask, pass "
                f"client.get_executor(). Got executor={executor!r:.60} and workers={workers}."
            )
        finished = places.on_executor(jobs, executor)
    elif workers is None or (workers := whole("workers", workers, least=0)):
        finished = places.in_local_processes(jobs, workers)
    else:
        finished = places.in_this_process(jobs)

    bar = progress_bar(progress, len(jobs), "run")
    with contextlib.closing(finished), contextlib.closing(bar):
        for position, run in finished:
            yield position, replace(run, settings=combinations[position])
            bar.update(1)


def _combinations(grid: Any) -> list[dict[str, Any]]:
    """Return the settings of each run. The last setting of a grid changes fastest."""
    if not isinstance(grid, Mapping):
        listed = _choices("The list of settings", grid)
        if not all(isinstance(settings, Mapping) for settings in listed):
            raise ArgumentError(
                'sweep needs a grid such as {"lr": [0.1, 1], "seed": range(10)}, or a list of '
                f"dicts, and got {grid!r:.60}."
            )
        return [dict(settings) for settings in listed]
    axes = [_choices(f"The setting {name!r}", values) for name, values in grid.items()]
    if (count := math.prod(map(len, axes))) > MOST_RUNS:
        raise LimitError(f"The grid has {count:,} runs, and a sweep takes at most {MOST_RUNS:,}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def _choices(subject: str, values: Any) -> list[Any]:
    """Return the values to try. Text, a dict or a number is a single one."""
    if isinstance(values, (str, bytes, Mapping)) or not np.iterable(values):
        return [values]
    if isinstance(values, np.ndarray) and values.ndim == 1:
        values = values.tolist()  # Gymnasium refuses a NumPy integer as a seed
    choices = list(itertools.islice(values, MOST_RUNS + 1))
    if not choices:
        raise ArgumentError(f"{subject} has no values, so there is nothing to run.")
    if len(choices) > MOST_RUNS:
        raise LimitError(f"{subject} has more than the {MOST_RUNS:,} values that a sweep takes.")
    return choices


def _check_call(function: Callable[..., Any], combinations: list[dict[str, Any]]) -> None:
    """Refuse a misspelt setting once, before any process starts."""
    if not callable(function):
        raise ArgumentError(f"sweep needs a function first, and got {function!r:.60}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # some built-in functions have none
        return
    for names in dict.fromkeys(map(tuple, combinations)):
        try:
            signature.bind(**dict.fromkeys(names))
        except TypeError as error:
            raise ArgumentError(
                f"The function takes {signature}, and the grid gives {list(names)}: {error}."
            ) from None


def _jobs(function: Callable[..., Any], combinations: list[dict[str, Any]]) -> list[Any]:
    """Pickle the function and each distinct value once, however many runs use them."""
    import cloudpickle

    packed: dict[int, bytes] = {}

    def pack(subject: str, value: Any) -> bytes:
        if id(value) not in packed:
            try:
                packed[id(value)] = cloudpickle.dumps(value)
            except Exception as error:
                raise ArgumentError(
                    f"Each run gets a copy of {subject}, which cannot be made: {error}. Create "
                    "such things inside the function."
                ) from error
        return packed[id(value)]

    code = pack("the function and all that it refers to", function)
    return [
        (code, {name: pack(name, value) for name, value in settings.items()})
        for settings in combinations
    ]
