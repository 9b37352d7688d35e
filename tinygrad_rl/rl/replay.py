"""The memory of past experience."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import fraction, whole
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.rl import checks, memory
from tinygrad_rl.rl.frames import FramePool, grown
from tinygrad_rl.rl.reward_scale import RewardSizes

Rows = NDArray[np.int64]
Shape = int | tuple[int, ...]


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


class _Tail(NamedTuple):
    """How an unfinished episode ends so far."""

    #: The numbers of its latest transitions, whose runs may still grow. The newest is first.
    numbers: list[int]
    #: Its last state, as slots and as bytes.
    slots: list[int]
    state: bytes


#: The last three describe the run that begins with the transition.
_COLUMNS = {
    "action": np.int64,
    "reward": np.float64,
    "terminated": np.bool_,
    "truncated": np.bool_,
    "last_row": np.int64,
    "run_reward": np.float64,
    "run_discount": np.float64,
}
#: How many transitions a buffer must have room for, if ``expect`` has not said.
_USUAL_COUNT = 1_000_000


class ReplayBuffer:
    """The latest ``capacity`` transitions, sampled uniformly as runs of ``n_step`` steps.

    A run stops early at the end of an episode, and before an action that was added as
    ``exploring``: what follows that is not what the greedy policy would have got. ``n_step`` and
    ``discount`` are those of the agent that is given the buffer, or else 1 and 0.99.

    >>> replay = ReplayBuffer(100, n_step=2, discount=0.5)
    >>> replay.add([0.0], 1, 1.0, [1.0], False)
    >>> replay.add([1.0], 0, 4.0, [2.0], True)
    >>> replay.batch(np.arange(2)).rewards
    array([3., 4.])
    """

    def __init__(
        self, capacity: int = 100_000, *, n_step: int | None = None, discount: float | None = None
    ) -> None:
        self.capacity = whole("capacity", capacity)
        self.n_step = whole("n_step", 1 if n_step is None else n_step)
        self.discount = fraction("discount", 0.99 if discount is None else discount)
        given = {"n_step": n_step, "discount": discount}
        self._chosen = [name for name, value in given.items() if value is not None]
        #: How many frames a state is a stack of.
        self.stack = 1
        self._clear()

    def _clear(self) -> None:
        #: How many transitions have been added. Number k is row k % capacity of each column.
        self.added = 0
        self.rewards = RewardSizes()
        self._columns: dict[str, NDArray[Any]] = {}
        self._pool: FramePool | None = None
        self._tails: dict[int, _Tail] = {}
        self._room = 0  # how many transitions are known to fit in memory

    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings of DQN that this buffer decides."""
        names = ("n_step", "discount") if self.added else self._chosen
        return {"replay_size": self.capacity} | {name: getattr(self, name) for name in names}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def __getitem__(self, position: int) -> Transition:
        """Return a copy of one transition. The oldest is 0."""
        row = self._rows(range(len(self))[position])
        state, next_state = (self._states(name, row) for name in ("state", "next_state"))
        action, reward, *ends = (self._columns[name].item(row) for name in list(_COLUMNS)[:4])
        return Transition(state[()], action, reward, next_state[()], *ends)

    def add(
        self,
        state: Any,
        action: int,
        reward: float,
        next_state: Any,
        terminated: bool,
        truncated: bool = False,
        exploring: bool = False,
        next_mask: Any = None,
        stream: int = 0,
    ) -> None:
        """Remember a copy of the transition that follows the last one of its ``stream``.

        Each of several environments is a stream. ``next_mask`` is true for the actions that the
        next state allows.
        """
        state, next_state = np.asarray(state), np.asarray(next_state)
        pool, columns = self._pool or FramePool(state, self.stack), self._columns
        if not state.shape == next_state.shape == pool.shape:
            raise ShapeError(
                f"Replay holds states of shape {pool.shape}, and got a step from shape "
                f"{state.shape} to shape {next_state.shape}."
            )
        reward, number = checks.finite_reward(reward), self.added
        row, oldest = number % self.capacity, number + 1 - self.capacity
        if oldest <= 0 or not columns:
            self._make_room(row, state)
        if next_mask is not None and "next_mask" not in columns:
            columns["next_mask"] = np.ones((len(columns["action"]), len(next_mask)), bool)
        if "next_mask" in columns:
            columns["next_mask"][row] = True if next_mask is None else next_mask
        columns["action"][row], columns["reward"][row] = action, reward
        columns["terminated"][row], columns["truncated"][row] = terminated, truncated

        tail, known, numbers = self._tails.pop(stream, None), None, [number]
        if tail and tail.numbers[0] >= oldest:
            known = tail.slots if tail.state == state.tobytes() else None
            if not exploring:
                numbers += [k for k in tail.numbers[: self.n_step - 1] if k >= oldest]
        slots, next_slots = pool.store(state, next_state, known, number, oldest)
        columns["state"][row], columns["next_state"][row] = slots, next_slots
        self._lengthen_runs(numbers, row, reward)
        if not (terminated or truncated):
            self._tails[stream] = _Tail(numbers, next_slots, next_state.tobytes())
        self._pool, self.added = pool, number + 1
        self.rewards.note(reward)

    def _lengthen_runs(self, numbers: list[int], last: int, reward: float) -> None:
        columns, weight = self._columns, 1.0
        lasts, totals, discounts = (
            columns["last_row"],
            columns["run_reward"],
            columns["run_discount"],
        )
        totals[last] = 0
        for number in numbers:
            row = number % self.capacity
            totals[row] += weight * reward
            weight *= self.discount
            lasts[row], discounts[row] = last, weight

    def _make_room(self, row: int, state: NDArray[Any]) -> None:
        """Let the columns grow with use, so that a large capacity costs nothing yet."""
        if self._room <= len(self) < self.capacity:
            self.expect(_USUAL_COUNT, state)
        columns = self._columns
        if not columns:
            columns |= {name: np.zeros(0, dtype) for name, dtype in _COLUMNS.items()}
            columns |= {name: np.zeros((0, self.stack), int) for name in ("state", "next_state")}
        if row >= len(columns["action"]):
            length = min(2 * self.added + 16, self.capacity)
            columns |= {name: grown(column, length) for name, column in columns.items()}

    def expect(self, count: int, state: NDArray[Any]) -> int:
        """Refuse now if more transitions, of states like this, cannot fit. Return the bytes."""
        rows = min(len(self) + count, self.capacity)
        each = memory.stored_bytes(state, self.stack)
        what = f"A replay of {rows:,} transitions, at {each:,} bytes each,"
        memory.require(rows * each, what, "Lower replay_size, or make the observations smaller.")
        self._room = rows
        return rows * each

    def end_episode(self) -> None:
        """Mark the last transition of each unfinished episode as truncated, as it is given up."""
        for tail in self._tails.values():
            if tail.numbers[0] >= self.added - self.capacity:
                self._columns["truncated"][tail.numbers[0] % self.capacity] = True
        self._tails = {}

    def sample(self, size: Shape, rng: np.random.Generator | int) -> Batch:
        """Draw runs with replacement. A ``size`` of (k, b) gives k batches of b."""
        if self._pool is None:
            raise ArgumentError("The replay buffer is empty. Add transitions before sampling.")
        count = int(np.prod(size))
        total = count * memory.transition_bytes(self[0].state)
        if total > 10**8:  # asking the system takes as long as a small sample
            memory.require(total, f"A sample of {count:,} transitions", "Draw a smaller batch.")
        return self.runs(self.draw(size, np.random.default_rng(rng))[0])

    def batch(self, positions: Rows) -> Batch:
        """Return the runs that begin at given positions. The oldest is 0."""
        checks.positions("Positions", np.asarray(positions), len(self))
        return self.runs(self._rows(np.asarray(positions)))

    def draw(
        self, size: Shape, rng: np.random.Generator, progress: float = 1.0
    ) -> tuple[Rows, NDArray[Any] | None]:
        """Choose rows below ``len(self)``, and the weights of their losses, or None for all alike.

        ``progress`` is the share of the agent's schedule that is done.
        """
        return (rng.random(size) * len(self)).astype(np.int64), None  # quicker than rng.integers

    def report(self, rows: Rows, errors: NDArray[Any]) -> None:
        """Take note of how wrong Q was on rows that ``draw`` gave with weights."""

    def runs(self, rows: Rows) -> Batch:
        """Return the runs that begin in some rows."""
        columns = self._columns
        last = columns["last_row"].take(rows)
        return Batch(
            self._states("state", rows),
            columns["action"].take(rows),
            columns["run_reward"].take(rows),
            self._states("next_state", last),
            columns["terminated"].take(last),
            columns["run_discount"].take(rows),
        )

    def next_masks(self, rows: Rows) -> NDArray[np.bool_] | None:
        """Return which actions are allowed after those runs, or None if no step had a mask."""
        masks = self._columns.get("next_mask")
        return None if masks is None else masks.take(self._columns["last_row"].take(rows), 0)

    def _rows(self, positions: Any) -> Any:
        return (self.added - len(self) + positions) % self.capacity

    def _states(self, name: str, rows: Any) -> NDArray[Any]:
        assert self._pool is not None
        return self._pool.read(self._columns[name].take(rows, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the contents."""
        return {
            "added": self.added,
            "rewards": dict(vars(self.rewards)),
            "rows": {name: column[: len(self)].copy() for name, column in self._columns.items()},
            "pool": self._pool and self._pool.state_dict(),
            "tails": [
                [stream, tail.numbers, tail.slots, np.frombuffer(tail.state, np.uint8)]
                for stream, tail in self._tails.items()
            ],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents."""
        self._clear()
        if "columns" in state:  # layout 1 has whole transitions, the oldest first
            columns = [
                state["columns"].get(name, ()) for name in (*Transition._fields, "exploring")
            ]
            self.added, self._room = state["added"] - len(columns[0]), state["added"]
            for transition in zip(*columns, strict=True):
                self.add(*transition)
            self.rewards.largest = state["largest_reward"]
            return
        self.added, self.rewards = state["added"], RewardSizes(**state["rewards"])
        self._columns = {name: np.array(column) for name, column in state["rows"].items()}
        self._pool = state["pool"] and FramePool.from_state_dict(state["pool"])
        self.stack = self._pool.stack if self._pool else self.stack
        self._tails = {k: _Tail(ns, slots, last.tobytes()) for k, ns, slots, last in state["tails"]}
