"""The states of a replay, each stored once.

A step's next state is the following step's state, and a stack of frames shares all but one with
the stack before it. So a state is a few slots of one pool, and transitions hold only the slots.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.rl import memory

#: By how many planes a stack moves on in a step: one frame, or the three colours of one.
_SHIFTS = (1, 3)


def grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Return a longer copy. The system hands out the new rows only as they are written to."""
    longer = np.zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class FramePool:
    """Holds states of one shape, each as ``stack`` equal frames, the oldest first.

    The frames lie one after the other, or are ``interleaved``, as those along a last axis are.
    """

    def __init__(self, like: NDArray[Any], stack: int, interleaved: bool = False) -> None:
        self.shape, self.stack, self.interleaved = like.shape, stack, interleaved
        self._frames = np.zeros((16, like.size // stack), like.dtype)
        #: For each slot, the number of the last transition that needs it.
        self._needed_by: list[int] = []
        #: The slots in the order in which they were filled, which is how they come free.
        self._queue: deque[int] = deque()

    def store(
        self,
        state: NDArray[Any],
        next_state: NDArray[Any],
        known: list[int] | None,
        number: int,
        oldest: int,
    ) -> tuple[list[int], list[int]]:
        """Return the slots of both states of a transition. The first may be in ``known`` slots.

        What only transitions before ``oldest`` need is written over.
        """
        if not state.dtype == next_state.dtype == self._frames.dtype:
            dtype = np.result_type(state, next_state, self._frames)
            self._frames = self._frames.astype(dtype, copy=False)
        for slot in known or ():
            self._needed_by[slot] = number
        slots = known or [self._put(frame, number, oldest) for frame in self._split(state)]
        if self.stack == 1:
            return slots, [self._put(next_state.ravel(), number, oldest)]
        before, frames = self._split(state), self._split(next_state)
        shared = next((slots[k:] for k in _SHIFTS if np.array_equal(before[k:], frames[:-k])), [])
        return slots, shared + [self._put(frame, number, oldest) for frame in frames[len(shared) :]]

    def read(self, slots: NDArray[Any]) -> NDArray[Any]:
        """Return the pairs of states whose slots, one after the other, are along the last axis."""
        frames = self._frames.take(slots.astype(np.int64), 0)
        if self.interleaved:
            frames = frames.reshape(-1, self.stack, frames.shape[-1]).swapaxes(1, 2)
        is_shaped = self.stack == len(self.shape) == 1
        return frames if is_shaped else frames.reshape(*slots.shape[:-1], 2, *self.shape)

    def _split(self, state: NDArray[Any]) -> NDArray[Any]:
        return (
            state.reshape(-1, self.stack).T if self.interleaved else state.reshape(self.stack, -1)
        )

    def _put(self, frame: NDArray[Any], number: int, oldest: int) -> int:
        if self._queue and self._needed_by[self._queue[0]] < oldest:
            slot = self._queue.popleft()
            self._needed_by[slot] = number
        else:
            slot = len(self._needed_by)
            if slot == len(self._frames):  # channels that looked like a stack may share nothing
                memory.require(self._frames.nbytes, "The frames in replay", "Lower replay_size.")
                self._frames = grown(self._frames, slot + slot // 2 + 1)
            self._needed_by.append(number)
        self._queue.append(slot)
        self._frames[slot] = frame
        return slot

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the contents."""
        return {
            "shape": list(self.shape),
            "stack": self.stack,
            "interleaved": self.interleaved,
            "frames": self._frames[: len(self._needed_by)].copy(),
            "needed_by": np.array(self._needed_by, np.int64),
            "queue": np.array(self._queue, np.int64),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "FramePool":
        """Undo ``state_dict``."""
        pool = cls(np.zeros(state["shape"]), state["stack"], state["interleaved"])
        pool._frames, pool._needed_by = np.array(state["frames"]), state["needed_by"].tolist()
        pool._queue = deque(state["queue"].tolist())
        return pool
