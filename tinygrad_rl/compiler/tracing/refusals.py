"""What a step cannot do under ``jit``, and what to tell the user who tries."""

import os
import sys
import warnings
from types import FrameType
from typing import TypeVar

from tinygrad_rl.compiler.tracing.origins import INSTALLED
from tinygrad_rl.compiler.tracing.tape import TAPE
from tinygrad_rl.errors import TraceError

_Error = TypeVar("_Error", bound=TraceError)


class RunEagerly(TraceError):
    """The step is sound, but only an eager run does all that it says. Nothing has changed yet."""


def _users_frame() -> tuple[FrameType | None, int]:
    """Return the innermost frame that is in no library, and how far out from our caller it is."""
    # Under a trace each Python call is slow, and this runs for every operation.
    frame: FrameType | None = sys._getframe(2)
    depth = 1
    while frame and frame.f_code.co_filename.startswith(INSTALLED):
        frame, depth = frame.f_back, depth + 1
    return frame, depth if frame else 1


def users_line() -> str:
    """Return the file and number of the user's line that is running."""
    frame, _ = _users_frame()
    if frame is None:
        return "an unknown line"
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Give a warning at the user's line."""
    warnings.warn(message, stacklevel=_users_frame()[1] + 1)


def _noted(error: _Error) -> _Error:
    """Make an error spoil the running trace, even if the step catches it."""
    if (tape := TAPE.get()) is not None:
        tape.refusals.append(error)
    return error


def run_eagerly(what: str, advice: str = "") -> RunEagerly:
    """Return the reason for not compiling a step, from something that the running line does."""
    return _noted(RunEagerly(f"At {users_line()}, the step {what}. {advice}".rstrip()))


def refusal(what: str, advice: str) -> TraceError:
    """Return the error for something that the running line does."""
    return _noted(TraceError(f"At {users_line()}, the step {what}. {advice}"))


def branch() -> TraceError:
    """``if x > 0``, ``while``, ``and``, ``or``, ``assert``, ``max(a, b)``."""
    return refusal(
        "branches on a value that changes from call to call, and jit would keep one branch only",
        "Write np.where(condition, a, b), or np.maximum and np.minimum for max and min. A flag "
        "that chooses what the step does can be read from a closure or an attribute.",
    )


def conversion(target: str) -> TraceError:
    """``float(x)``, ``range(n)``, ``np.asarray(x)``, ``f"{x:.3f}"``."""
    return refusal(
        f"converts a value that changes from call to call to {target}, and jit would keep the "
        "first value only",
        "Compute with it as it is (np.exp for math.exp, x.astype for np.asarray, np.stack for "
        "np.array, t.item() for float(t), tg.Tensor(array)[i] for array[i]), or return it and "
        "convert it outside the step. Read a size or a count from a closure or an attribute.",
    )


def varying_shape(what: str) -> TraceError:
    """``x[mask]``, ``np.nonzero(x)``."""
    return refusal(
        f"uses {what}, whose shape depends on values",
        "Keep the shape fixed, as in np.where(mask, x, 0).sum() / mask.sum().",
    )


def edit_in_place() -> TraceError:
    """``x += 1`` or ``x[0] = 1``, where something else can see x."""
    return refusal(
        "edits in place an array that is an argument, a weight or shares memory with another",
        "Write x = x + y, or edit x.copy(). Keep what lasts between calls in a tg.Parameter.",
    )


def outside_graph() -> TraceError:
    """A captured ``Tensor(..., requires_grad=True)``, or a graph that was built earlier."""
    return refusal(
        "uses a tracked Tensor that was made outside it, whose graph and gradient jit cannot see",
        "Make it a tg.Parameter, compute it inside the step, or use t.detach().",
    )


def changed_state(what: str) -> TraceError:
    """A counter, a log, a random draw."""
    return TraceError(
        f"The step changes Python state: {what}. Compiled code would not do that on later calls. "
        "Do it outside the step, and pass the value in as an argument or return it; or keep the "
        "value in a tg.Parameter(..., requires_grad=False), and change it with .assign."
    )
