"""Side-by-side timing. A suite is a module in this folder whose ``rows()`` yields ``Row``s."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Row:
    """One piece of work: our time, and a peer's for the same work, in seconds."""

    work: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    #: The least that theirs / ours should be.
    target: float | None = None
    note: str = ""


def _seconds(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def time_each(*functions: Callable[[], object], rounds: int = 15) -> list[float]:
    """Return the median time of a call to each. They take turns, so that noise hits all alike."""
    for function in functions:
        function()  # caches and compilers warm up
    counts = [max(1, int(0.02 / _seconds(function, 2))) for function in functions]
    times = [list(map(_seconds, functions, counts)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def race(
    work: str,
    ours: Callable[[], object],
    peer: str,
    theirs: Callable[[], object],
    *,
    target: float | None = None,
    per: int = 1,
    rounds: int = 15,
) -> Row:
    """Time two functions that each do a piece of work ``per`` times."""
    our_time, their_time = time_each(ours, theirs, rounds=rounds)
    return Row(work, our_time / per, peer, their_time / per, target)


def assert_same(ours: object, theirs: object, tolerance: float = 1e-4) -> None:
    """Refuse to time two programs that do not compute the same numbers."""
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10)


def in_new_process(module: str, *arguments: str, cache: str = "", cores: int = 1) -> list[float]:
    """Return the numbers that a module prints. Its disk cache is empty, unless one is given."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(cores))
    with tempfile.TemporaryDirectory() as empty, _pinned_to(cores):
        environment = os.environ | limits | {"TINYGRAD_RL_CACHE": cache or empty}
        printed = subprocess.check_output(
            [sys.executable, "-m", module, *arguments], env=environment
        )
    return list(map(float, printed.split()))


@contextlib.contextmanager
def _pinned_to(cores: int) -> Iterator[None]:
    """Let the processes that start meanwhile have the present core, and others up to a number."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))  # of these it gets those that are allowed
    os.sched_setaffinity(0, [*own, *(os.sched_getaffinity(0) - own)][:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
