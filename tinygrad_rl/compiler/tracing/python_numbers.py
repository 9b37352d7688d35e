"""Where arithmetic on Python numbers departs from that on int64 and float64.

Python's integers have no limit, division by 0 raises, and the type of a power depends on its
operands. A program checks for these cases, and the call that meets one runs eagerly.
"""

from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.operation import raise_unless

_DIVISIONS = ("truediv", "floordiv", "mod", "divmod")
#: What can leave the range of int64, as a function of floats.
_GROWING: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "lshift": lambda a, b: np.where(b < 0, np.inf, a * np.power(2.0, b)),
    **dict.fromkeys(("neg", "abs", "round", "floordiv"), lambda a, *_: a),
}
#: Below 2**63 by far more than the rounding of the estimate.
_LARGEST = 9e18


def require_ordinary(name: str, operands: tuple[Any, ...], samples: tuple[Any, ...]) -> None:
    """Record the checks for ``operator.<name>`` on Python numbers, of which some are tracers."""
    are_integers = float not in map(type, samples)
    if name in _DIVISIONS:
        raise_unless(
            operands[1] != 0, ZeroDivisionError(f"Division by zero at {refusals.users_line()}.")
        )
    holds: Any = True
    if name == "pow" and not are_integers:
        holds = np.isfinite(np.power(operands[0] * 1.0, operands[1] * 1.0))
    elif name == "pow" and samples[1] < 0:
        holds = (operands[1] < 0) & (operands[0] != 0)
    elif name == "rshift":
        holds = operands[1] >= 0
    elif name in _GROWING and (are_integers or (name == "round" and len(samples) == 1)):
        holds = abs(_GROWING[name](*[x * 1.0 for x in operands])) < _LARGEST
        holds = holds & (operands[1] >= 0) if name == "pow" else holds
    what = "computes with Python numbers whose result is not that of int64 or float64"
    raise_unless(holds, refusals.RunEagerly(f"At {refusals.users_line()}, the step {what}."))


def with_bounds_in_range(operands: tuple[Any, ...], samples: tuple[Any, ...]) -> tuple[Any, ...]:
    """``np.clip`` ignores a Python integer as a bound that no element of the array can pass."""
    x, low, high = operands
    if not hasattr(samples[0], "dtype") or x.dtype.kind not in "iu":
        return operands
    lowest, highest = np.iinfo(x.dtype).min, min(np.iinfo(x.dtype).max, 2**63 - 1)
    if type(samples[1]) is int:
        low = max(low, lowest) if type(low) is int else np.maximum(low, lowest).item()
    if type(samples[2]) is int:
        high = (
            min(high, np.iinfo(x.dtype).max)
            if type(high) is int
            else np.minimum(high, highest).item()
        )
    return x, low, high
