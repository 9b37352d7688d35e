"""One live writer for the folder of a run.

The locks are the operating system's, so they end with the process that holds them, however it ends.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from tinygrad_rl.errors import ArgumentError

LOCK = ".lock"
#: Seconds. Long enough for the workers of a killed sweep to notice and end.
_PATIENCE = 1.0


def seeds_in(folder: Path) -> dict[int, Path]:
    """Return the folder of each seed that a sweep has begun."""
    found = [p for p in folder.glob("seed-*") if re.fullmatch("[0-9]+", p.name[5:]) and p.is_dir()]
    return dict(sorted((int(p.name[5:]), p) for p in found))


@contextlib.contextmanager
def one_writer(folder: Path, *, create: bool = True, for_sweep: bool = False) -> Iterator[None]:
    """Keep other writers out of a folder, or refuse if one is there. Calls may nest.

    A sweep's folder and its seeds' folders cover each other, except for the sweep's own workers,
    which pass ``for_sweep``. Without ``create``, a folder that has no lock file does not get one.
    """
    folder = folder.expanduser().resolve()
    with _locked(folder, create) as is_outermost:
        # Each writer takes its own lock before it looks at the others, so one of two always sees.
        if is_outermost and not for_sweep:
            above = [folder.parent] if folder.name.startswith("seed-") else []
            for other in (*above, *seeds_in(folder).values()):
                with _locked(other, create=False):
                    pass
        yield


@contextlib.contextmanager
def _locked(folder: Path, create: bool) -> Iterator[bool]:
    """Hold one folder's lock. Yield whether this thread did not hold it already."""
    if not (create or (folder / LOCK).exists()):
        yield True
        return
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, is_singleton=True)
    try:
        held = lock.acquire(timeout=_PATIENCE)
    except filelock.Timeout:
        raise ArgumentError(
            f"A live run is writing to {folder}. Wait for it or stop it, or choose another folder."
        ) from None
    with held:
        yield lock.lock_counter == 1
