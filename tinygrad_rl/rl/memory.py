"""Refusing what cannot fit in memory, before any of it is allocated.

The system hands out memory only as it is written to, so a MemoryError cannot be relied on: the
machine would slow to a halt, and then kill the process.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from tinygrad_rl.errors import LimitError

#: Bytes of a transition besides its states: action, rewards, discount, flags and a row number.
_SMALL_COLUMNS = 64
#: Bytes that keep track of a stored frame: two Python integers in lists.
_PER_FRAME = 80
#: The numbers that an update keeps for each unit and example. It is 5 for relu and 14 for gelu.
_NUMBERS_PER_UNIT = 8
#: Bytes for each weight: itself, its gradient, Adam's moments, and the target, best and latest.
_BYTES_PER_WEIGHT = 7 * 4


def transition_bytes(state: Any) -> int:
    """Return the size of one transition between states like this one."""
    return 2 * int(state.nbytes) + _SMALL_COLUMNS


def stored_bytes(state: Any, stack: int) -> int:
    """Return the size of a transition in replay, which adds one frame of a state like this."""
    return int(state.nbytes) // stack + _PER_FRAME + 24 * stack + _SMALL_COLUMNS


def require(size: int, what: str, advice: str) -> None:
    """Refuse more than half of the machine's memory. Growing and saving each need a copy."""
    import psutil

    total = psutil.virtual_memory().total
    if size > total // 2:
        raise LimitError(
            f"{what} would take {size // 10**6 / 1000:,.1f} GB, and the limit is half of this "
            f"machine's {total / 1e9:,.1f} GB of memory. {advice}"
        )


def check_network(sizes: Sequence[int]) -> None:
    """Refuse an MLP that is too large to train."""
    weights = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
    require(weights * _BYTES_PER_WEIGHT, f"Training {weights:,} weights", "Lower hidden.")


def check_learning(agent: Any, steps: int) -> int:
    """Refuse a DQN whose batch or replay is too large for more steps. Return their size."""
    state, batch_size = agent.encoder.blank(), agent.settings.batch_size
    # A layer has a bias for each of its units.
    units = agent.encoder.size + sum(p.size for p in agent.q.parameters() if p.ndim == 1)
    each = transition_bytes(state) + _NUMBERS_PER_UNIT * units * agent.encoder.dtype.itemsize
    what = f"An update on a batch of {batch_size:,}, at about {each:,} bytes each,"
    require(batch_size * each, what, "Lower batch_size.")
    return int(batch_size * each + agent.replay.expect(steps, state))
