"""The memory of past experience."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import fraction, whole
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Value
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


#: A transition is one record of floats, so that one call writes it and one gathers a batch. It has
#: these fields; the slots of its next state, of its state and of the state in which its run ends;
_ACTION, _REWARD, _TERMINATED, _TRUNCATED, _SLOTS = range(5)
#: and the rest of that run. A later step of the run rewrites the record from those last slots on.
_RUN_REWARD, _RUN_DISCOUNT, _RUN_TERMINATED, _LAST_ROW = range(-4, 0)
#: How many transitions a buffer must have room for, if ``expect`` has not said.
_USUAL_COUNT = 1_000_000
_NO_TAIL: tuple[list[int], None, bytes] = [], None, b""


def as_batch(ends: Value, records: Value) -> Batch:
    """Name the parts of what ``ReplayBuffer.gather`` returns. A compiled step does so for free."""
    each = (slice(None),) * (records.ndim - 1)
    return Batch(
        ends[(*each, 0)],
        records[..., _ACTION].astype(np.int64),
        records[..., _RUN_REWARD],
        ends[(*each, 1)],
        records[..., _RUN_TERMINATED] != 0,
        records[..., _RUN_DISCOUNT],
    )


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
        #: How many frames a state is a stack of, and whether they are along its last axis.
        self.stack, self.interleaved = 1, False
        self._clear()

    def _clear(self) -> None:
        #: How many transitions have been added. Number k is row k % capacity of the records.
        self.added = 0
        self.rewards = RewardSizes()
        self._records = np.zeros((0, 0))
        self._masks: NDArray[np.bool_] | None = None
        self._pool: FramePool | None = None
        #: For each unfinished episode: the numbers of the transitions whose runs may still grow,
        #: the newest first, and its last state as slots and as bytes.
        self._tails: dict[int, tuple[list[int], list[int], bytes]] = {}
        self._room = 0  # how many transitions are known to fit in memory

    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings of DQN that this buffer decides."""
        names = ("n_step", "discount") if self.added else self._chosen
        return {"replay_size": self.capacity} | {name: getattr(self, name) for name in names}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def __getitem__(self, position: int) -> Transition:
        """Return a copy of one transition. The oldest is 0."""
        record, stack = self._records[self._rows(range(len(self))[position])], self.stack
        assert self._pool is not None
        next_state, state = self._pool.read(record[_SLOTS : _SLOTS + 2 * stack])
        action, reward, terminated, truncated = record[:_SLOTS].tolist()
        return Transition(state, int(action), reward, next_state, bool(terminated), bool(truncated))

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
        pool, capacity = self._pool or FramePool(state, self.stack, self.interleaved), self.capacity
        if not state.shape == next_state.shape == pool.shape:
            raise ShapeError(
                f"Replay holds states of shape {pool.shape}, and got a step from shape "
                f"{state.shape} to shape {next_state.shape}."
            )
        reward, number = checks.finite_reward(reward), self.added
        row, oldest, action = number % capacity, number + 1 - capacity, int(action)
        if row >= len(self._records) or self._room <= number < capacity:
            self._make_room(row, state)
        if self._masks is not None:
            self._masks[row] = True if next_mask is None else next_mask
        elif next_mask is not None:
            self._masks = np.ones((len(self._records), len(next_mask)), bool)
            self._masks[row] = next_mask

        numbers, known, last = self._tails.pop(stream, _NO_TAIL)
        if known and (numbers[0] < oldest or last != state.tobytes()):
            known = None
        slots, end = pool.store(state, next_state, known, number, oldest)
        records, weight, growing = self._records, self.discount, [number]
        run = *end, reward, weight, terminated, row
        records[row] = action, reward, terminated, truncated, *end, *slots, *run
        if self.n_step > 1 and not exploring:
            for earlier in numbers[: self.n_step - 1]:
                if earlier >= oldest:
                    growing.append(earlier)
                    total = records.item(earlier % capacity, _RUN_REWARD) + weight * reward
                    weight *= self.discount
                    run = *end, total, weight, terminated, row
                    records[earlier % capacity, -len(run) :] = run
        if not (terminated or truncated):
            self._tails[stream] = growing, end, next_state.tobytes()
        self._pool, self.added = pool, number + 1
        self.rewards.note(reward)

    def _make_room(self, row: int, state: NDArray[Any]) -> None:
        """Let the records grow with use, so that a large capacity costs nothing yet."""
        if self._room <= len(self) < self.capacity:
            self.expect(_USUAL_COUNT, state)
        if not len(self._records):
            self._records = np.zeros((0, _SLOTS + 3 * self.stack - _RUN_REWARD))
        if row >= len(self._records):
            length = min(2 * self.added + 16, self.capacity)
            self._records = grown(self._records, length)
            self._masks = None if self._masks is None else grown(self._masks, length)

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
        for numbers, *_ in self._tails.values():
            if numbers[0] >= self.added - self.capacity:
                self._records[numbers[0] % self.capacity, _TRUNCATED] = True
        self._tails = {}

    def sample(self, size: Shape, rng: np.random.Generator | int) -> Batch:
        """Draw runs with replacement. A ``size`` of (k, b) gives k batches of b."""
        if self._pool is None:
            raise ArgumentError("The replay buffer is empty. Add transitions before sampling.")
        count = int(np.prod(size))
        total = count * memory.transition_bytes(self[0].state)
        if total > 10**8:  # asking the system takes as long as a small sample
            memory.require(total, f"A sample of {count:,} transitions", "Draw a smaller batch.")
        return as_batch(*self.gather(self.draw(size, np.random.default_rng(rng))[0])[:2])

    def batch(self, positions: Rows) -> Batch:
        """Return the runs that begin at given positions. The oldest is 0."""
        checks.positions("Positions", np.asarray(positions), len(self))
        return as_batch(*self.gather(self._rows(np.asarray(positions)))[:2])

    def draw(
        self, size: Shape, rng: np.random.Generator, progress: float = 1.0
    ) -> tuple[Rows, NDArray[Any] | None]:
        """Choose rows below ``len(self)``, and the weights of their losses, or None for all alike.

        ``progress`` is the share of the agent's schedule that is done.
        """
        rows = rng.random(size) * float(len(self))  # quicker than rng.integers
        return rows.astype(np.int64), None

    def report(self, rows: Rows, errors: NDArray[Any]) -> None:
        """Take note of how wrong Q was on rows that ``draw`` gave with weights."""

    def gather(self, rows: Rows) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_] | None]:
        """Return the first and last state of the runs that begin in some rows, their records, and
        which actions are allowed after them, or None if no step had a mask."""
        assert self._pool is not None
        records, masks = self._records.take(rows, 0), self._masks
        if masks is not None:
            masks = masks.take(records[..., _LAST_ROW].astype(np.int64), 0)
        return self._pool.read(records[..., _SLOTS + self.stack : _RUN_REWARD]), records, masks

    def _rows(self, positions: Any) -> Any:
        return (self.added - len(self) + positions) % self.capacity

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the contents."""
        return {
            "added": self.added,
            "rewards": dict(vars(self.rewards)),
            "records": self._records[: len(self)].copy(),
            "masks": None if self._masks is None else self._masks[: len(self)].copy(),
            "pool": self._pool and self._pool.state_dict(),
            "tails": [
                [stream, numbers, slots, np.frombuffer(last, np.uint8)]
                for stream, (numbers, slots, last) in self._tails.items()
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
        self._pool = state["pool"] and FramePool.from_state_dict(state["pool"])
        self.stack = self._pool.stack if self._pool else self.stack
        self._records = np.array(state["records"])
        self._masks = None if state["masks"] is None else np.array(state["masks"])
        self._tails = {k: (ns, slots, last.tobytes()) for k, ns, slots, last in state["tails"]}
