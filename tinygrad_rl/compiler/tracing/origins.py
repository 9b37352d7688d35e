"""Whose code is running: this package's, NumPy's, the standard library's or the user's."""

import dis
import functools
import math
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, TypeAlias

#: Any other installed package counts as the user's: its code is watched like theirs.
Origin: TypeAlias = Literal["ours", "numpy", "standard", "user"]

#: These parts of SciPy compute from their arguments alone, and so count as NumPy.
_NUMERICAL = (
    "numpy.",
    *[
        f"scipy.{x}."
        for x in ("special", "linalg", "fft", "signal", "ndimage", "_lib", "_external")
    ],
)
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD = tuple(
    os.path.dirname(vars(x).get("__file__", os.__file__)) + os.sep for x in (os, math)
)
INSTALLED = (_PACKAGE, "<jit", "<frozen ", *_STANDARD, sysconfig.get_path("purelib") + os.sep)


def origin_of(namespace: Mapping[str, Any]) -> Origin:
    """Return the origin of a module, from its globals."""
    module = f"{namespace.get('__name__')}."
    package = module.partition(".")[0]
    if package == "tinygrad_rl":
        return "ours"
    if module.startswith(_NUMERICAL):
        return "numpy"
    if package not in sys.stdlib_module_names:
        return "user"
    # A user's file may have the name of a standard module, such as profile.py.
    place = str(getattr(namespace.get("__spec__"), "origin", None))
    return "standard" if place in ("built-in", "frozen") or place.startswith(_STANDARD) else "user"


def is_users(code: CodeType) -> bool:
    """Tell whether code is in no installed package."""
    return not code.co_filename.startswith(INSTALLED)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, its caller, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_user_asking(*through: str) -> bool:
    """Tell whether the user's code called our caller, perhaps through functions of some names."""
    frames = (x for x in outward(sys._getframe(2)) if x.f_code.co_name not in through)
    return origin_of(next(frames).f_globals) == "user"


def is_in_try(frame: FrameType) -> bool:
    """Tell whether an ``except`` clause of a frame covers the instruction that it is running."""
    return frame.f_lasti in _offsets_in_try(frame.f_code)


@functools.lru_cache(maxsize=1024)
def _offsets_in_try(code: CodeType) -> set[int]:
    bytecode: Any = dis.Bytecode(code)
    handlers = {k: x.target for x in bytecode.exception_entries for k in range(x.start, x.end, 2)}
    names = {x.offset: x.opname for x in bytecode}

    def is_caught(offset: int) -> bool:
        while offset in handlers and handlers[offset] != offset:
            offset = handlers[offset]
            if names[offset] != "PUSH_EXC_INFO":
                continue
            # An except clause is bare, or loads a class and matches it. A finally does neither.
            rest = (name for k, name in names.items() if k > offset)
            first = next(x for x in rest if not x.startswith(("LOAD_", "BUILD_", "EXTENDED_")))
            if first in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH") or names[offset + 2] == "POP_TOP":
                return True
        return False

    caught = {target for offset, target in handlers.items() if is_caught(offset)}
    return {offset for offset, target in handlers.items() if target in caught}
