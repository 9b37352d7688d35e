"""The memory of past experience."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import fraction, whole
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.rl import checks, memory


class Transition(NamedTuple):
    """One step. It has its own next state, so the end of an episode needs no special case."""

    state: NDArray[Any]
    action: int
    reward: float
    next_state: NDArray[Any]
    terminated: bool
    truncated: bool


class Batch(NamedTuple):
    """Runs of up to n steps. A target is ``rewards + discounts · V(next_states)``, or ``rewards``
    alone where ``terminated``."""

    states: NDArray[Any]
    actions: NDArray[np.int64]
    rewards: NDArray[np.float64]
    next_states: NDArray[Any]
    terminated: NDArray[np.bool_]
    discounts: NDArray[np.float64]


_STORED = (*Transition._fields, "exploring")
#: How many transitions a buffer must have room for, if ``expect`` has not said.
_USUAL_COUNT = 1_000_000


class ReplayBuffer:
    """The latest ``capacity`` transitions, sampled uniformly as runs of ``n_step`` steps.

    A run stops early at the end of an episode, and before an action that was added as
    ``exploring``: what follows that is not what the greedy policy would have got.

    >>> replay = ReplayBuffer(100, n_step=2, discount=0.5)
    >>> replay.add([0.0], 1, 1.0, [1.0], False)
    >>> replay.add([1.0], 0, 4.0, [2.0], True)
    >>> replay.batch(np.arange(2)).rewards
    array([3., 4.])
    """

    def __init__(self, capacity: int, *, n_step: int = 1, discount: float = 0.99) -> None:
        self.capacity = whole("capacity", capacity)
        self.n_step = whole("n_step", n_step)
        self.discount = fraction("discount", discount)
        # Transition number k is row k % capacity of each column. New ones wait in a list, since
        # writing many rows at once is far quicker than writing each.
        self._columns: dict[str, NDArray[Any]] = {}
        self._written = 0
        self._waiting: list[tuple[Any, ...]] = []
        self._shape: tuple[int, ...] | None = None
        self._room = 0  # how many transitions are known to fit in memory
        #: The size of the largest reward that has been written, also if it is no longer held.
        self.largest_reward = 0.0

    def __len__(self) -> int:
        return min(self._written + len(self._waiting), self.capacity)

    def __getitem__(self, position: int) -> Transition:
        """Return a copy of one transition. The oldest is 0."""
        row = self._rows(range(len(self))[position])
        values = [self._columns[name][row] for name in Transition._fields]
        return Transition(*[x.copy() if x.ndim else x.item() for x in values])

    def add(
        self,
        state: Any,
        action: int,
        reward: float,
        next_state: Any,
        terminated: bool,
        truncated: bool = False,
        exploring: bool = False,
    ) -> None:
        """Remember a copy of the transition that follows the last one."""
        state, next_state = np.array(state), np.array(next_state)
        shape = state.shape if self._shape is None else self._shape
        if not state.shape == next_state.shape == shape:
            raise ShapeError(
                f"Replay holds states of shape {shape}, and got a step from shape {state.shape} "
                f"to shape {next_state.shape}."
            )
        if self._room <= len(self) < self.capacity:
            self.expect(_USUAL_COUNT, state)
        reward, self._shape = checks.finite_reward(reward), shape
        self._waiting.append(
            (state, action, reward, next_state, bool(terminated), bool(truncated), bool(exploring))
        )
        if len(self._waiting) >= 256:
            self._write_waiting()

    def expect(self, count: int, state: NDArray[Any]) -> int:
        """Refuse now if more transitions, of states like this, cannot fit. Return the bytes."""
        rows, each = min(len(self) + count, self.capacity), memory.transition_bytes(state)
        what = f"A replay of {rows:,} transitions, at {each:,} bytes each,"
        memory.require(rows * each, what, "Lower replay_size, or make the observations smaller.")
        self._room = rows
        return rows * each

    def end_episode(self) -> None:
        """Mark the last transition as truncated, when its episode is given up."""
        if len(self):
            row = self._rows(len(self) - 1)
            self._columns["truncated"][row] |= ~self._columns["terminated"][row]

    def sample(self, size: int | tuple[int, ...], rng: np.random.Generator | int) -> Batch:
        """Draw runs with replacement. A ``size`` of (k, b) gives k batches of b."""
        if not len(self):
            raise ArgumentError("The replay buffer is empty. Add transitions before sampling.")
        self._write_waiting()
        count = math.prod(np.ravel(size).tolist())
        total = count * memory.transition_bytes(self._columns["state"][0])
        if total > 10**8:  # asking the system takes as long as a small sample
            memory.require(total, f"A sample of {count:,} transitions", "Draw a smaller batch.")
        return self._runs(np.random.default_rng(rng).integers(len(self), size=size))

    def batch(self, positions: NDArray[np.int64]) -> Batch:
        """Return the runs that begin at given positions. The oldest is 0."""
        checks.positions("Positions", np.asarray(positions), len(self))
        return self._runs(self._rows(np.asarray(positions)))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the contents, oldest first."""
        rows = self._rows(np.arange(len(self)))
        columns = {name: self._columns[name][rows] for name in _STORED if len(self)}
        return {"added": self._written, "largest_reward": self.largest_reward, "columns": columns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents."""
        self._columns, self._waiting, self._written, self._shape = {}, [], 0, None
        self._room = 0
        self.largest_reward = state["largest_reward"]
        if columns := state["columns"]:
            if len(columns["state"]) >= self.capacity:  # each goes back to the row that it had
                self._written = state["added"] - len(columns["state"])
            self._shape = columns["state"].shape[1:]
            self._write({name: columns[name] for name in _STORED})

    def _rows(self, positions: Any) -> Any:
        self._write_waiting()
        return (self._written - len(self) + positions) % self.capacity

    def _runs(self, rows: NDArray[np.int64]) -> Batch:
        def read(name: str, at: NDArray[np.int64]) -> NDArray[Any]:
            return self._columns[name].take(at, axis=0)

        last = read("last_row", rows)
        return Batch(
            read("state", rows),
            read("action", rows),
            read("run_reward", rows),
            read("next_state", last),
            read("terminated", last),
            read("run_discount", rows),
        )

    def _write_waiting(self) -> None:
        if self._waiting:
            columns = map(np.array, zip(*self._waiting, strict=True))
            self._write(dict(zip(_STORED, columns, strict=True)))
            self._waiting = []

    def _write(self, new: Mapping[str, NDArray[Any]]) -> None:
        """Append transitions, and work out the runs that they begin or lengthen."""
        start, end = self._written, self._written + len(new["state"])
        oldest = max(end - self.capacity, 0)
        self._written = end
        self.largest_reward = max(self.largest_reward, float(abs(new["reward"]).max()))
        rows = np.arange(max(start, oldest), end) % self.capacity
        for name, values in new.items():
            self._put(name, rows, values[-self.capacity :])

        rows = np.arange(max(start - self.n_step + 1, oldest), end) % self.capacity
        reward, terminated, truncated, exploring = (
            self._columns[name][rows] for name in ("reward", "terminated", "truncated", "exploring")
        )
        leads_on = np.append(~(terminated | truncated)[:-1] & ~exploring[1:], False)
        last, total = np.arange(len(rows)), reward.copy()
        for k in range(1, min(self.n_step, len(rows))):
            longer = leads_on[last]
            last += longer
            total += longer * (self.discount**k * reward[last])
        self._put("last_row", rows, rows[last])
        self._put("run_reward", rows, total)
        self._put("run_discount", rows, self.discount ** (last - np.arange(len(rows)) + 1.0))

    def _put(self, name: str, rows: NDArray[np.int64], values: NDArray[Any]) -> None:
        """Write to a column, which grows with use so that a large capacity costs nothing yet."""
        column = self._columns.get(name, values[:0])
        dtype = np.promote_types(column.dtype, values.dtype)
        if len(column) < min(self._written, self.capacity) or dtype != column.dtype:
            length = max(len(column), min(2 * self._written, self.capacity))
            grown = np.zeros((length, *values.shape[1:]), dtype)
            grown[: len(column)] = column
            column = self._columns[name] = grown
        column[rows] = values
