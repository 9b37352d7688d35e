"""Where the runs of a sweep happen: here, in local processes, or on the user's executor.

A job and its outcome travel as cloudpickle bytes. So lambdas and a notebook's functions work on
any executor, and each run starts from its own copy of whatever the function refers to.
"""

import os
import threading
import time
import traceback
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, as_completed, wait
from typing import Any

import cloudpickle

from tinygrad_rl.training.runs import Run

#: A pickled function, and its pickled keyword arguments.
Job = tuple[bytes, Mapping[str, bytes]]

# Workers would fight over cores, and BLAS rounds differently with another number of threads.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


#: Each job's position and Run, in the order that they finish. Settings do not travel back.
Finished = Generator[tuple[int, Run], None, None]


def _perform(function: bytes, settings: Mapping[str, bytes]) -> bytes:
    start = time.perf_counter()
    try:
        keywords = {name: cloudpickle.loads(value) for name, value in settings.items()}
        value = cloudpickle.loads(function)(**keywords)
        packed: bytes = cloudpickle.dumps(Run({}, value, None, time.perf_counter() - start))
    except (Exception, SystemExit) as error:
        packed = cloudpickle.dumps(Run({}, None, _portable(error), time.perf_counter() - start))
    return packed


def _portable(error: BaseException) -> BaseException:
    """Return an error that survives pickling, with its traceback as a note."""
    try:
        copy: BaseException = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In the run:\n" + "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip())
    return copy


def _outcome_of(future: Future[bytes]) -> Run:
    try:
        return cloudpickle.loads(future.result())  # type: ignore[no-any-return]
    except Exception as error:
        return Run({}, error=error)


def in_this_process(jobs: Sequence[Job]) -> Finished:
    """Do the jobs one after another."""
    for position, job in enumerate(jobs):
        yield position, cloudpickle.loads(_perform(*job))


def on_executor(jobs: Sequence[Job], executor: Executor) -> Finished:
    """Hand all the jobs to an executor, and leave it open."""
    pending = {}
    try:
        for position, job in enumerate(jobs):
            try:
                pending[executor.submit(_perform, *job)] = position
            except RuntimeError as error:  # it broke or was shut down, maybe after some results
                yield position, Run({}, error=error)
        for future in as_completed(pending):
            yield pending.pop(future), _outcome_of(future)
    finally:
        for future in pending:
            future.cancel()


def _end_with(parent: int) -> None:
    """Make a worker stop if its parent is killed, as when a notebook restarts."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":  # elsewhere, an orphan keeps its parent's number
        threading.Thread(target=watch, daemon=True).start()


def in_local_processes(jobs: Sequence[Job], workers: int | None) -> Finished:
    """Do the jobs in fresh processes, by default one for each core.

    A process that dies breaks its whole pool. So each has a pool to itself, and takes only its
    own job with it.
    """
    import loky  # unlike multiprocessing, it does not run the user's script again in each worker

    running: dict[Future[bytes], tuple[int, Any]] = {}
    pools: list[Any] = []
    waiting = list(enumerate(jobs))[::-1]

    def start_next(pool: Any = None) -> None:
        if waiting:
            if pool is None:
                pool = loky.ProcessPoolExecutor(
                    1, env=_ONE_THREAD, initializer=_end_with, initargs=(os.getpid(),)
                )
                pools.append(pool)
            position, job = waiting.pop()
            running[pool.submit(_perform, *job)] = position, pool

    try:
        for _ in range(min(workers or loky.cpu_count(), len(jobs))):
            start_next()
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                position, pool = running.pop(future)
                yield position, _outcome_of(future)
                if future.exception() is not None:
                    pools.remove(pool)
                    pool.shutdown(kill_workers=True)
                    pool = None
                start_next(pool)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=bool(running))
