"""The files of a run: its plan, its checkpoint, its logs and its learning curve."""

import contextlib
import csv
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tinygrad_rl.rl import DQN, Evaluation
from tinygrad_rl.rl.agent import Episode
from tinygrad_rl.rl.agent_file import FILE_NAME
from tinygrad_rl.rl.locks import LOCK, seeds_in
from tinygrad_rl.rl.model_selection import Score

PLAN, LOG, SCORES, CURVE = "plan.json", "log.csv", "evaluations.csv", "curve.png"
RUN_FILES = (FILE_NAME, LOG, SCORES, CURVE, PLAN)


class RunSummary(NamedTuple):
    """How far a run got. One that was stopped has no evaluation."""

    saved_step: int
    episodes: list[Episode]
    scores: list[Score]
    evaluation: Evaluation | None

    def __str__(self) -> str:
        if self.evaluation is None:
            return f"Stopped, and saved at step {self.saved_step:,}. Add --resume to go on."
        return f"After {self.saved_step:,} steps: {self.evaluation}"


def files_in(folder: Path) -> list[Path]:
    """Return the files of the run or the sweep in a folder. The user's own are left out."""
    paths = [each / name for each in (*seeds_in(folder).values(), folder) for name in RUN_FILES]
    return [path for path in paths if path.exists()]


def clear(folder: Path) -> None:
    """Delete a run or a sweep whose lock is held. Its plan goes last."""
    for path in files_in(folder):
        path.unlink()
    for each in seeds_in(folder).values():
        (each / LOCK).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it holds files of the user's
            each.rmdir()


def fetch(folder: Path) -> dict[str, bytes]:
    """Return the contents of a run's files, for a machine that cannot see the folder."""
    return {path.name: path.read_bytes() for path in files_in(folder)}


def store(folder: Path, files: Mapping[str, bytes]) -> None:
    """Put files into a folder, each one whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in files.keys() & RUN_FILES:
        draft = folder / f".{name}.part"
        with draft.open("wb") as file:
            file.write(files[name])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / name)


class RunWriter:
    """Keeps a run's files up to date. The logs are rebuilt from the agent, to agree with it."""

    def __init__(self, agent: DQN, folder: Path, stack: contextlib.ExitStack) -> None:
        self.agent, self.folder = agent, folder
        #: The step on which the latest round ended, and that of the checkpoint.
        self.step = self.saved_step = agent.steps
        if not (folder / FILE_NAME).exists():
            agent.save(folder)
        columns = ("step", "length", "return", "epsilon", "loss")
        self._logs = [
            _Log(stack, folder / LOG, columns, agent.episodes),
            _Log(stack, folder / SCORES, ("step", "mean_return", "episodes"), agent.scores),
        ]

    def add_round(self) -> None:
        """Log what has happened since the last round."""
        self.step = self.agent.steps
        for log in self._logs:
            log.catch_up()

    def save(self) -> None:
        """Write the checkpoint, unless it is up to date."""
        if self.saved_step != self.step:
            self.agent.save(self.folder)
            self.saved_step = self.step

    def summary(self, evaluation: Evaluation | None = None) -> RunSummary:
        """Return how far the run has got."""
        return RunSummary(self.saved_step, self.agent.episodes, self.agent.scores, evaluation)


class _Log:
    """A CSV file that follows a growing list."""

    def __init__(
        self, stack: contextlib.ExitStack, path: Path, header: Sequence[str], rows: Sequence[Any]
    ) -> None:
        self._file = stack.enter_context(path.open("w", newline="", encoding="utf-8"))
        self._write: Callable[[Any], None] = csv.writer(self._file).writerows
        self._rows, self._written = rows, 0
        self._write([header])
        self.catch_up()

    def catch_up(self) -> None:
        self._write(self._rows[self._written :])
        self._written = len(self._rows)
        self._file.flush()


def draw_curve(results: Sequence[RunSummary], title: str, path: Path) -> None:
    """Plot the returns of one run, or the mean and range of several."""
    from matplotlib.figure import Figure

    from tinygrad_rl.training.plots import learning_curves

    ax = Figure(figsize=(8, 4.2), layout="constrained").subplots()
    curves, steps = {}, {}
    series = {
        "training, exploring": [_in_groups(result.episodes) for result in results],
        "evaluation, greedy": [[score[:2] for score in result.scores] for result in results],
    }
    for label, runs in series.items():
        if runs := [points for points in runs if points]:
            steps[label] = [[step for step, _ in points] for points in runs]
            curves[label] = [[value for _, value in points] for points in runs]
    if curves:
        learning_curves(curves, steps, xlabel="environment steps", ylabel="return", ax=ax)
    else:
        ax.text(0.5, 0.5, "No episode has ended yet.", ha="center")
        ax.set_axis_off()
    ax.set_title(title, parse_math=False)
    ax.figure.savefig(path, dpi=120)  # type: ignore[union-attr]


def _in_groups(episodes: Sequence[Episode], groups: int = 60) -> list[tuple[int, float]]:
    """Average the episodes that end in the same stretch of the run, to calm the curve."""
    found: dict[int, list[Episode]] = {}
    for episode in episodes:
        found.setdefault((episode.step - 1) * groups // episodes[-1].step, []).append(episode)
    return [(g[-1].step, sum(episode.reward for episode in g) / len(g)) for g in found.values()]
