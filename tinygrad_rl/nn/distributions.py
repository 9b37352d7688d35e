"""Distributions for policies, under the names that ``torch.distributions`` gives them.

A draw takes an ``rng``: a ``np.random.Generator``, which a compiled step draws from afresh.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.arguments import Rng, generator, positions, require
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.layer import floats
from tinygrad_rl.ops.activations import log_softmax
from tinygrad_rl.ops.operands import PYTHON_NUMBERS
from tinygrad_rl.ops.sampling import uniform_like
from tinygrad_rl.ops.special import ndtr

__all__ = ["Categorical", "Normal", "kl_divergence"]

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


def _uniform(sample_shape: Sequence[int], like: Any, rng: Rng) -> Any:
    """Draw from [0, 1) for each element of an array, and under ``vmap`` for each example."""
    if not isinstance(sample_shape, (tuple, list)):
        raise ArgumentError(
            f"sample_shape must be a tuple, such as (10,), and got {sample_shape!r:.60}. A seed or "
            "a generator goes by keyword: rng=rng."
        )
    like = Tensor(np.broadcast_to(like, (*sample_shape, *like.shape)))  # which vmap always sees
    return uniform_like(like, rng=generator(rng)).data


def _joint_shape(given: tuple[int, ...], batch: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of log_prob. Refuse a column against a row, which is seldom meant."""
    if given == batch:
        return batch
    try:
        if not (given == (*batch, 1) or batch == (*given, 1)) or math.prod(given) == 1:
            return np.broadcast_shapes(given, batch)
    except ValueError:
        pass
    raise ShapeError(
        f"log_prob got values of shape {given} for distributions of shape {batch}. Give one value "
        f"for each, as in value.reshape({batch}), with any further draws on axes in front."
    )


class Categorical:
    """A choice among the classes on the last axis, from ``probs`` or from ``logits``.

    >>> policy = Categorical(logits=[0.0, 0.0, -np.inf])
    >>> policy.probs.data, round(policy.entropy().item(), 4)
    (array([0.5, 0.5, 0. ]), 0.6931)
    """

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        if (probs is None) == (logits is None):
            raise ArgumentError("Categorical takes either probs or logits=, and not both.")
        given = floats(logits if probs is None else probs)
        if not given.ndim or not given.shape[-1]:
            raise ShapeError(f"Categorical needs classes on a last axis, and got {given.shape}.")
        if probs is None:
            best = given.data.max(-1)
            require(np.isfinite(best), best, "The largest logit of each row must be finite")
        else:
            values, totals = given.data, given.data.sum(-1)
            require(values >= 0, values, "probs must be 0 or more", "For scores, write logits=.")
            require((totals > 0) & (totals < np.inf), totals, "A row of probs needs a sum above 0")
            given = np.where(values > 0, np.log(np.where(values > 0, given, 1)), -np.inf)  # type: ignore[assignment]
        #: The log probability of each class.
        self.logits: Any = log_softmax(given)
        self.batch_shape = given.shape[:-1]

    @property
    def probs(self) -> Any:
        """The probability of each class."""
        return np.exp(self.logits)

    @property
    def mode(self) -> Any:
        """The most probable class."""
        return self.logits.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = (), *, rng: Rng = None) -> Any:
        """Draw classes, as plain integers."""
        ends = np.exp(self.logits.data).cumsum(-1, dtype=np.float64)
        u = _uniform(sample_shape, ends[..., -1:], rng)
        # Scaled by the last end, which rounding moves off 1, u never falls on a masked class.
        return (ends <= u * ends[..., -1:]).sum(-1)

    def log_prob(self, value: Any) -> Any:
        """Return the log probability of a class for each distribution."""
        classes = positions(as_tensor(value).data, self.logits.shape[-1], "The classes")
        _joint_shape(classes.shape, self.batch_shape)
        return self.logits[(*np.indices(self.batch_shape, sparse=True), classes)]

    def entropy(self) -> Any:
        """Return −Σ p log p, in which a masked class counts as 0."""
        return -(self.probs * np.where(self.logits == -np.inf, 0, self.logits)).sum(-1)


class Normal:
    """Independent normal distributions, with means ``loc`` and standard deviations ``scale``.

    >>> round(Normal(0.0, 1.0).log_prob(0.0).item(), 4)
    -0.9189
    """

    def __init__(self, loc: Any, scale: Any) -> None:
        given = [x if type(x) in PYTHON_NUMBERS else floats(x) for x in (loc, scale)]
        dtype = np.result_type(*[getattr(x, "dtype", x) for x in given], 1.0)
        loc, scale = (x if isinstance(x, Tensor) else Tensor(x, dtype=dtype) for x in given)
        require(scale.data > 0, scale.data, "scale must be above 0", "Pass np.exp(log_scale).")
        self.loc, self.scale, self._dtype = loc, scale, dtype
        self.batch_shape: tuple[int, ...] = (loc.detach() + scale.detach()).shape

    @property
    def mean(self) -> Any:
        """The mean, which is also the mode."""
        return np.broadcast_to(self.loc, self.batch_shape)

    mode = mean

    @property
    def stddev(self) -> Any:
        """The standard deviation."""
        return np.broadcast_to(self.scale, self.batch_shape)

    @property
    def variance(self) -> Any:
        """The square of the standard deviation."""
        return np.square(self.stddev)

    def _noise(self, sample_shape: Sequence[int], rng: Rng) -> Any:
        """Return standard normal draws, by the Box–Muller transform."""
        rng, like = generator(rng), self.loc.data + self.scale.data
        u, v = (_uniform(sample_shape, like, rng).astype(self._dtype) for _ in range(2))
        return np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * math.pi * v)

    def sample(self, sample_shape: Sequence[int] = (), *, rng: Rng = None) -> Any:
        """Draw values, as a plain array through which no gradient flows."""
        return self.loc.data + self.scale.data * self._noise(sample_shape, rng)

    def rsample(self, sample_shape: Sequence[int] = (), *, rng: Rng = None) -> Any:
        """Draw loc + scale · noise, as a Tensor with gradients by both."""
        return self.loc + self.scale * self._noise(sample_shape, rng)

    def _standard(self, value: Any) -> Any:
        return (value - self.loc) / self.scale

    def log_prob(self, value: Any) -> Any:
        """Return the log density of each element. For a vector of actions, add ``.sum(-1)``."""
        value = value if isinstance(value, Tensor) else Tensor(value, dtype=self._dtype)
        _joint_shape(value.shape, self.batch_shape)
        return -0.5 * np.square(self._standard(value)) - (np.log(self.scale) + _LOG_ROOT_2PI)

    def cdf(self, value: Any) -> Any:
        """Return the probability of a draw below a value."""
        return ndtr(self._standard(value))

    def entropy(self) -> Any:
        """Return log(scale · √(2πe)), for each element."""
        return np.broadcast_to(np.log(self.scale) + (0.5 + _LOG_ROOT_2PI), self.batch_shape)


def kl_divergence(p: Any, q: Any) -> Any:
    """Return KL(p ‖ q), the mean under p of log p − log q, for two distributions of one kind."""
    if isinstance(p, Normal) and isinstance(q, Normal):
        ratio = p.scale / q.scale
        return 0.5 * (np.square(ratio) + np.square(q._standard(p.loc)) - 1) - np.log(ratio)
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        absent = p.logits == -np.inf
        return (p.probs * (np.where(absent, 0, p.logits) - np.where(absent, 0, q.logits))).sum(-1)
    raise ArgumentError(
        "kl_divergence takes two Categoricals or two Normals, and got a "
        f"{type(p).__name__} and a {type(q).__name__}."
    )
