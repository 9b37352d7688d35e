"""Machine code on disk, for the next process.

A file is named by the hash of all that its code depends on, so it cannot be stale. It appears
under that name in one rename, and starts with a checksum, so no reader sees part of one.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

#: Past this many files, the older half is deleted.
KEPT_FILES = 2000
_SUFFIX = ".jit"
_CHECKSUM_BYTES = 32


def folder() -> Path:
    """Return the user's cache folder."""
    if chosen := os.environ.get("TINYGRAD_RL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tinygrad_rl").expanduser()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """Return the code that was written under a key, unless it is missing or damaged."""
    try:
        content = (folder() / f"{key}{_SUFFIX}").read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
        return None
    code = content[_CHECKSUM_BYTES:]
    return code if content[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """Keep code under a key. Where that cannot be done, the next process compiles it again."""
    with contextlib.suppress(OSError, RuntimeError):
        place = folder()
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=place, suffix=_SUFFIX, delete=False) as file:
            file.write(_checksum(key, code) + code)
        os.replace(file.name, place / f"{key}{_SUFFIX}")
        files = [entry for entry in os.scandir(place) if entry.name.endswith(_SUFFIX)]
        if len(files) > KEPT_FILES:
            for old in sorted(files, key=lambda entry: entry.stat().st_mtime)[: KEPT_FILES // 2]:
                os.unlink(old)
