"""Limits on the gradients, applied between ``backward`` and ``step``."""

import math
from collections.abc import Iterable

import numpy as np

from tinygrad_rl.arguments import number
from tinygrad_rl.core import Parameter
from tinygrad_rl.core.parameter import parameter_list
from tinygrad_rl.operation import Operand, Value


def _learning(parameters: Iterable[Parameter] | Parameter) -> list[Parameter]:
    return [p for p in parameter_list(parameters) if p._grad is not None and p.requires_grad]


def _limit(name: str, value: float) -> float:
    return math.inf if value == math.inf else number(name, value, zero=False)


def _sum_of_squares(g: Value) -> Value:
    if type(g) is np.ndarray and 1e-30 < (total := float(np.vdot(g, g))) < math.inf:
        return total
    # An exploding gradient is just what clipping is for, and its square overflows float32.
    return np.square(g.astype(np.float64)).sum()


def clip_grad_norm_(parameters: Iterable[Parameter] | Parameter, max_norm: float) -> Value:
    """Scale all gradients alike, so that their joint length is at most ``max_norm``.

    Return the length that they had.

    >>> w = Parameter([0.0, 0.0])
    >>> w.grad = [3.0, 4.0]
    >>> print(clip_grad_norm_([w], 1.0), w.grad)
    5.0 [0.6 0.8]
    """
    max_norm, learning = _limit("max_norm", max_norm), _learning(parameters)
    norm = np.sqrt(sum(_sum_of_squares(p._grad) for p in learning))
    if max_norm == math.inf or (not isinstance(norm, Operand) and norm <= max_norm):
        return norm
    scale = max_norm / np.maximum(norm, max_norm)
    for p in learning:
        p._grad = p._grad * scale.astype(p.dtype)
    return norm


def clip_grad_value_(parameters: Iterable[Parameter] | Parameter, clip_value: float) -> None:
    """Limit each element of each gradient to ±``clip_value``."""
    bound = _limit("clip_value", clip_value)
    for p in _learning(parameters):
        p._grad = np.clip(p._grad, -bound, bound)
