"""Checks on what optimizers and schedules are given."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError


def number(name: str, value: Any, *, below: float = math.inf, zero: bool = True) -> float:
    """Return a number from 0 up to a limit as a Python float, which cannot widen a float32."""
    if isinstance(value, (Tensor, np.ndarray)) and value.ndim == 0:
        value = value.item()
    is_number = isinstance(value, (float, Real)) and not isinstance(value, bool)
    if not (is_number and 0 <= value < below and (zero or value != 0)):
        low = "0 or more" if zero else "above 0"
        high = "finite" if below == math.inf else f"below {below:g}"
        raise ArgumentError(f"{name} must be a number that is {low} and {high}, and got {value!r}.")
    return float(value)


def parameter_list(params: Any) -> list[Parameter]:
    """Return each Parameter once."""
    if isinstance(params, Tensor):
        params = [params]
    if hasattr(params, "parameters") or not isinstance(params, Iterable):
        raise ArgumentError(
            f"Expected Parameters, such as net.parameters(), and got a {type(params).__name__}."
        )
    found = list(params)
    for item in found:
        if not isinstance(item, Parameter):
            advice = "Use net.parameters(), or make it with tg.Parameter(value)."
            if isinstance(item, dict):
                advice = "For groups with settings of their own, make one optimizer for each."
            raise ArgumentError(f"Expected Parameters, and got a {type(item).__name__}. {advice}")
    return list(dict.fromkeys(found))


def check_keys(owner: object, state: Any, expected: Iterable[str]) -> None:
    """Refuse a state that does not have just the entries that its owner would save."""
    if not isinstance(state, Mapping):
        raise ArgumentError(f"Expected what state_dict() returns, and got {type(state).__name__}.")
    keys = set(expected)
    if keys != state.keys():
        raise ArgumentError(
            f"The state does not fit this {type(owner).__name__}. Missing: "
            f"{sorted(keys - state.keys())}. Unexpected: {sorted(state.keys() - keys, key=str)}."
        )
