"""Actions that a state does not allow. A mask is true for those that it does."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.errors import ShapeError
from tinygrad_rl.operation import Value
from tinygrad_rl.rl import checks

#: None allows every action.
Mask: TypeAlias = NDArray[np.bool_] | None
#: A network rules an action out with an output this low or lower, such as −1e9 or −inf.
RULED_OUT = -1e6


def mask_of(given: Any, n_actions: int) -> Mask:
    """Return a checked copy of a mask, or of the ``action_mask`` in an environment's info."""
    if type(given) is dict or isinstance(given, Mapping):
        given = given.get("action_mask")
    if given is None:
        return None
    mask = checks.flags("action_mask", given).copy()
    if mask.shape[-1:] != (n_actions,):
        raise ShapeError(
            f"action_mask needs a 0 or a 1 for each of {n_actions} actions, and is {given!r:.60}."
        )
    return mask  # type: ignore[no-any-return]


def masked(values: Value, mask: Value | None) -> Value:
    """Return −inf for the actions that are not allowed. A mask that allows none is passed over."""
    if mask is None:
        return values
    return np.where(mask | ~mask.any(-1, keepdims=True), values, -np.inf)


def greedy(values: NDArray[Any], mask: NDArray[np.bool_]) -> int:
    """Return the index of the best action that is allowed. It is ``masked`` for one state."""
    if not len(allowed := mask.nonzero()[0]):
        return int(values.argmax())
    return int(allowed[values[allowed].argmax()])
