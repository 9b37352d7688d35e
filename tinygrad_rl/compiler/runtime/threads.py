"""The threads that share the parts of a large step. ``pool.template`` has their code.

They never run Python, so they need no GIL, and they are started and put to sleep by CPython's own
portable functions.
"""

import ctypes
import functools
import os
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.codegen import machine
from tinygrad_rl.compiler.loops.splitting import MOST_PARTS, MOST_THREADS
from tinygrad_rl.compiler.runtime.buffers import aligned

_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
#: How often a waiting thread looks before it sleeps. That takes about as long as waking it would.
_SPINS = 1000
#: The pool is cache lines of 8 words. This many come before those of the threads.
_HEAD = 4


def _from_python(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


_new_lock = _from_python("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _from_python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_start = _from_python("PyThread_start_new_thread", ctypes.c_ulong, *[ctypes.c_void_p] * 2)


@functools.cache
def _cores_and_blas() -> tuple[int, list[Any]]:
    import loky  # it counts a container's quota too
    import threadpoolctl

    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    return loky.cpu_count(), blas.lib_controllers


def allowed() -> int:
    """Return how many threads a step may use now: the least that any of the usual limits allows."""
    limits = [MOST_THREADS]
    for text in filter(None, map(os.environ.get, _LIMITS)):
        limits += map(int, re.findall(r"^\s*([1-9]\d{0,8})", text))
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if min(limits) == 1:
        return 1
    cores, libraries = _cores_and_blas()
    return min(cores, *limits, *[library.num_threads or cores for library in libraries])


class Pool:
    """The memory that the threads share. They start when a step first has use for them."""

    def __init__(self) -> None:
        self._code = machine.from_template(
            "pool", threads=MOST_THREADS, parts=MOST_PARTS, spins=_SPINS
        )
        self._lines = (
            aligned(64 * (_HEAD + MOST_THREADS + MOST_PARTS)).view(np.int64).reshape(-1, 8)
        )
        self._forget_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the threads outlive the interpreter

    def _forget_threads(self) -> None:
        self._lines[:] = 0
        self._started, self._lock = 0, threading.Lock()

    def _allow(self, threads: int) -> None:
        with self._lock:
            while self._started < threads:
                number, lock = self._started, _new_lock()
                _acquire(lock, 1)  # a thread sleeps by acquiring it again
                line = self._lines[_HEAD + number]
                line[1:4] = lock, self._lines.ctypes.data, number
                self._started += 1  # first, so that Ctrl-C cannot lead to two with one number
                if number:  # if it cannot start, the others take its parts
                    _start(self._code.address("serve"), line.ctypes.data)
            self._lines[0, 0] = threads

    def handle(self, buffers: int) -> Any:
        """Return what ``in_parts`` takes: two addresses, then room for those of some buffers."""
        return np.array(
            [self._code.address("run"), self._lines.ctypes.data, *[0] * buffers], np.uint64
        )

    def around(self, enter: Callable[..., int]) -> Callable[..., int]:
        """Return a program's entry, which first looks at the limits on threads."""

        def limited(*ports: Any) -> int:
            self._allow(allowed())
            return enter(*ports)

        return limited


#: All steps share one pool.
pool = functools.cache(Pool)
