"""The lab's own world, small enough to show every Q-value."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

Cell = tuple[int, int]

ROWS, COLUMNS = 3, 4
WALL, GOAL, PIT = (1, 1), (0, 3), (1, 3)
REWARDS = {GOAL: 1.0, PIT: -1.0}
MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
CELLS = [(row, column) for row in range(ROWS) for column in range(COLUMNS)]
OPEN_CELLS = [cell for cell in CELLS if cell != WALL and cell not in REWARDS]


def observation_of(cell: Cell) -> NDArray[np.float32]:
    """Return a cell's x and y, measured from the middle of the grid."""
    return np.array([cell[1] - (COLUMNS - 1) / 2, (ROWS - 1) / 2 - cell[0]], np.float32)


class GridWorld(gymnasium.Env[NDArray[np.float32], int]):
    """An episode starts in any open cell, and ends in the goal or the pit.

    The observation is a position and no label, so what is learned in one cell spreads to others.
    """

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-COLUMNS / 2, COLUMNS / 2, (2,))
        self.action_space: Any = gymnasium.spaces.Discrete(len(MOVES))
        self._cell = OPEN_CELLS[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = OPEN_CELLS[self.np_random.integers(len(OPEN_CELLS))]
        return observation_of(self._cell), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        down, right = list(MOVES.values())[action]
        reached = self._cell[0] + down, self._cell[1] + right
        if reached in CELLS and reached != WALL:
            self._cell = reached
        reward = REWARDS.get(self._cell, 0.0)
        return observation_of(self._cell), reward, self._cell in REWARDS, False, {}
