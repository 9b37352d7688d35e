"""Training data: checked once, and dealt into batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError, DTypeError, ShapeError
from tinygrad_rl.ops.operands import real_array

#: Batches of one size, as a row of example numbers for each step.
Batches: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True)
class Examples:
    """Inputs and targets, with one example along the first axis of each."""

    x: NDArray[Any]
    y: NDArray[Any]

    def __len__(self) -> int:
        return len(self.x)

    def pick(self, rows: Any) -> "Examples":
        """Return some of the examples."""
        return Examples(self.x[rows], self.y[rows])


def checked_examples(x: Any, y: Any, dtype: np.dtype[Any] | None, prefix: str = "") -> Examples:
    """Return the data as finite arrays of one length. Floats take the dtype of the weights."""
    x, y = _checked(f"{prefix}x", x, dtype), _checked(f"{prefix}y", y, dtype)
    if not x.ndim or x.shape[:1] != y.shape[:1] or not len(x):
        raise ShapeError(
            f"fit got {prefix}x of shape {x.shape} and {prefix}y of shape {y.shape}. Both need "
            "the same number of examples, one or more, along the first axis."
        )
    return Examples(x, y)


def _checked(name: str, data: Any, dtype: np.dtype[Any] | None) -> Any:
    given = data.data if isinstance(data, Tensor) else data
    if type(given) not in (np.ndarray, np.memmap) or given.dtype.kind not in "fiub":
        try:
            given = real_array(given)
        except (DTypeError, ShapeError) as error:
            raise type(error)(f"fit cannot use {name}. {error}") from None
    given = np.asarray(given)
    if given.dtype.kind != "f" or not given.size:
        return given
    with np.errstate(over="ignore"):
        array = np.asarray(given, dtype, order="C")
    if not all_finite(array):
        bad = ~np.isfinite(array)
        index = np.unravel_index(bad.argmax(), bad.shape)
        overflow = f", too large for {dtype}" if np.isfinite(given[index]) else ""
        raise ArgumentError(
            f"{name}[{', '.join(map(str, index))}] is {given[index]}{overflow}. fit needs finite "
            f"data, and {bad.sum()} of {bad.size} values are not. Drop those rows or fill them in."
        )
    return array


def all_finite(array: Any) -> bool:
    """Tell whether there is no inf or NaN."""
    # A finite sum proves it, sooner than a mask can be made: Python's for a few, or else BLAS's.
    is_short = array.ndim == 1 and len(array) <= 16 and array.dtype.kind == "f"
    proof = math.isfinite(sum(array.tolist())) if is_short else np.vdot(array, array) < np.inf
    return bool(proof or np.isfinite(array).all())


class Dealer:
    """Deals each epoch's examples into batches. The last batch of an epoch may be short.

    With ``no_single``, one example that is left over joins the batch before it.
    """

    def __init__(
        self, count: int, batch_size: int, rng: np.random.Generator | None, *, no_single: bool
    ) -> None:
        self.size = count if count <= batch_size + no_single else batch_size
        self.full, self.rest = divmod(count, self.size)
        if no_single and self.rest == 1:
            self.full, self.rest = self.full - 1, self.size + 1
        #: The size of each batch of an epoch.
        self.sizes = np.array([self.size] * self.full + [self.rest] * bool(self.rest))
        self._rng = rng if len(self.sizes) > 1 else None
        self._numbers = np.arange(count)[np.newaxis]

    def deal(self, epochs: int) -> list[Batches]:
        """Return the batches of the next epochs. The order is the same however many are asked."""
        order = self._numbers.repeat(epochs, axis=0)
        if self._rng is not None:
            self._rng.permuted(order, axis=1, out=order)
        if not self.rest:
            return [order.reshape(-1, self.size)]
        return [
            part
            for row in order
            for part in (row[: -self.rest].reshape(-1, self.size), row[np.newaxis, -self.rest :])
        ]


def steps_between(plan: list[Batches], start: int, stop: int) -> Iterator[Batches]:
    """Yield the part of a plan that holds steps ``start`` to ``stop - 1``."""
    for batches in plan:
        if len(part := batches[max(start, 0) : max(stop, 0)]):
            yield part
        start, stop = start - len(batches), stop - len(batches)
