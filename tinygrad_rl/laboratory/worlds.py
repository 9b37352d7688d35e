"""What is shown of a world: the Q-values of some states, and how an update moves them."""

import base64
import io
import math
import re
from typing import Any

import gymnasium
import numpy as np

from tinygrad_rl.drawing.stepper.scene import Data
from tinygrad_rl.laboratory import gridworld
from tinygrad_rl.laboratory.walk import Walk, WalkStep
from tinygrad_rl.typesetting.labels import counted, number

_OTHER_STATES, _SAMPLE_STEPS, _MOST_NUMBERS = 4, 200, 8


def _numbers(table: Any) -> tuple[list[list[Data]], str]:
    """Write each number in about four characters, with its share of the largest.

    Very small or large ones get a common factor, which is also returned.
    """
    largest = float(np.max(np.abs(table), where=np.isfinite(table), initial=0)) or 1.0
    unit = 1.0 if 0.1 <= largest < 1000 else 10.0 ** math.floor(math.log10(largest))
    decimals = 2 - max(math.floor(math.log10(largest / unit)), 0)

    def written(x: float) -> str:
        text = f"{x / unit:z.{decimals}f}".replace("-", "−")
        return re.sub(r"\b0\.", ".", text) if x else "0"

    shares = np.nan_to_num(table / largest).clip(-1, 1).tolist()
    numbers = [
        [{"text": written(x), "share": round(share, 3)} for x, share in zip(*rows, strict=True)]
        for rows in zip(table.tolist(), shares, strict=True)
    ]
    return numbers, "" if unit == 1 else f" (× {number(unit)})"


class World:
    """Any environment: its observation, its frame if it can render, and a few fixed states."""

    def __init__(self, walk: Walk) -> None:
        self._walk, env = walk, walk.env
        self.name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.actions = list(map(str, walk.actions))
        self._renders = "rgb_array" in env.metadata.get("render_modes", ())
        self._others = self._sample()

    def _sample(self) -> list[Any]:
        """Return some states that random play meets."""
        start, met = self._walk.snapshot(), {}
        for _ in range(_SAMPLE_STEPS):
            state = self._walk.step(None, epsilon=1.0).state
            met[state.tobytes()] = state
        self._walk.restore(start)
        return list(met.values())[:: max(len(met) // _OTHER_STATES, 1)][:_OTHER_STATES]

    def states(self, now: WalkStep) -> list[Any]:
        """Return the packed states whose Q-values are shown."""
        return [now.state, now.next_state, *self._others]

    def written(self, state: Any) -> str:
        """Return a packed state as its first numbers."""
        numbers = ", ".join(number(float(x)) for x in state[:_MOST_NUMBERS])
        return f"({numbers}{', …' * (len(state) > _MOST_NUMBERS)})" if len(state) > 1 else numbers

    def shown(self, now: WalkStep, values: Any, changes: Any) -> Data:
        """Return the world, given the Q-values of ``states`` and what the update adds to them."""
        states = self.states(now)
        (qs, q_unit), (moves, move_unit) = _numbers(values), _numbers(changes)
        rows = [
            {"values": q, "changes": move, "best": best}
            for q, move, best in zip(qs, moves, values.argmax(1).tolist(), strict=True)
        ]
        headings = {"values": f"Q{q_unit}" if q_unit else self.name, "changes": f"ΔQ{move_unit}"}
        others = {s.tobytes(): abs(x).max() for s, x in zip(states, changes, strict=True)}
        del others[now.state.tobytes()]
        moved = [float(size) for size in others.values() if size]
        note = f"This update moves Q(s, a) by {number(changes[self._row(now), now.action])}, and "
        if moved:
            note += (
                f"Q in {counted(len(moved), 'other state')} here by up to {number(max(moved))}. "
                "A table would move Q(s, a) alone."
            )
        else:
            note += "Q in no other state here."
        shown = {"name": self.name, "headings": headings, "action": now.action, "note": note}
        return shown | self._layout(now, rows)

    def _row(self, now: WalkStep) -> int:
        return [state.tobytes() for state in self.states(now)].index(now.state.tobytes())

    def _layout(self, now: WalkStep, rows: list[Data]) -> Data:
        others = [
            f"state {self.written(x)}" if len(x) == 1 else f"other {k}"
            for k, x in enumerate(self._others, 1)
        ]
        labels = ["s", "s′", *others]
        for row, label, state in zip(rows, labels, self.states(now), strict=True):
            row |= {"label": label, "observation": self.written(state)}
        return {"states": rows, "actions": self.actions, "frame": self._frame()}

    def _frame(self) -> str | None:
        if not self._renders:
            return None
        from matplotlib.image import imsave

        env, png = self._walk.env.unwrapped, io.BytesIO()
        env.render_mode = "rgb_array"
        try:
            frame: Any = env.render()
        except gymnasium.error.DependencyNotInstalled:
            self._renders = False
            return None
        imsave(png, np.ascontiguousarray(frame), format="png", pil_kwargs={"compress_level": 1})
        return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


class GridView(World):
    """The gridworld, with every cell."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self.name, self.actions = "Gridworld", list(gridworld.MOVES)

    def _sample(self) -> list[Any]:
        return list(map(gridworld.observation_of, gridworld.OPEN_CELLS))

    def states(self, now: WalkStep) -> list[Any]:
        return self._others

    def _layout(self, now: WalkStep, rows: list[Data]) -> Data:
        numbers = dict(zip(gridworld.OPEN_CELLS, rows, strict=True))
        kinds = {gridworld.WALL: "wall", gridworld.GOAL: "goal", gridworld.PIT: "pit"}
        labels = {cell: f"r = {number(reward)}" for cell, reward in gridworld.REWARDS.items()}
        cells = [
            {
                "row": cell[0],
                "column": cell[1],
                "kind": kinds.get(cell, "open"),
                "label": labels.get(cell),
                "isState": np.array_equal(gridworld.observation_of(cell), now.state),
                "isNext": np.array_equal(gridworld.observation_of(cell), now.next_state),
            }
            | numbers.get(cell, {})
            for cell in gridworld.CELLS
        ]
        return {"rows": gridworld.ROWS, "columns": gridworld.COLUMNS, "cells": cells}


def world_of(walk: Walk) -> World:
    """Return the fullest way to show an environment."""
    return (GridView if isinstance(walk.env.unwrapped, gridworld.GridWorld) else World)(walk)
