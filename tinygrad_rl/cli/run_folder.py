"""The files of a run: its plan, its checkpoint, its logs and its learning curve."""

import contextlib
import csv
from collections.abc import Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tinygrad_rl.rl import DQN, Evaluation
from tinygrad_rl.rl.agent_file import FILE_NAME
from tinygrad_rl.rl.locks import LOCK, seeds_in
from tinygrad_rl.training.checkpoint_file import replacing

PLAN, LOG, SCORES, CURVE = "plan.json", "log.csv", "evaluations.csv", "curve.png"
RUN_FILES = (FILE_NAME, LOG, SCORES, CURVE, PLAN)


class RunSummary(NamedTuple):
    """How far a run got. One that was stopped has no evaluation."""

    saved_step: int
    evaluation: Evaluation | None
    total_steps: int
    doubt: str | None

    def __str__(self) -> str:
        if self.evaluation is None:
            return f"Stopped, and saved at step {self.saved_step:,}. Add --resume to go on."
        total = self.total_steps + int(self.evaluation.lengths.sum())
        text = f"After {self.saved_step:,} steps: {self.evaluation}; {total:,} steps in all"
        return text + (f". It seems to have learned nothing: {self.doubt}." if self.doubt else "")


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
    for name in files.keys() & RUN_FILES:
        with replacing(folder / name) as draft:
            draft.write_bytes(files[name])


class RunWriter:
    """Keeps a run's files up to date. The logs are rebuilt from the agent, to agree with it."""

    def __init__(self, agent: DQN, folder: Path, stack: contextlib.ExitStack) -> None:
        self.agent, self.folder = agent, folder
        #: The step on which the latest round ended, and that of the checkpoint.
        self.step = self.saved_step = agent.steps
        if not (folder / FILE_NAME).exists():
            agent.save(folder)
        self._logs = [
            _log(folder / LOG, ("step", "length", "return", "epsilon", "loss"), agent.episodes),
            _log(folder / SCORES, ("step", "mean_return", "episodes"), agent.scores),
        ]
        for log in self._logs:
            stack.callback(log.close)
        self.add_round()

    def add_round(self) -> None:
        """Log what has happened since the last round."""
        self.step = self.agent.steps
        for log in self._logs:
            next(log)

    def save(self) -> None:
        """Write the checkpoint, unless it is up to date."""
        if self.saved_step != self.step:
            self.agent.save(self.folder)
            self.saved_step = self.step


def _log(path: Path, header: Sequence[str], rows: Sequence[Any]) -> Generator[None, None, None]:
    """Write a CSV file, and at each turn add the rows that a growing list has gained."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer, written = csv.writer(file), 0
        writer.writerow(header)
        while True:
            writer.writerows(rows[written:])
            written = len(rows)
            file.flush()
            yield


def draw_curve(folder: Path, runs: Collection[Path], title: str) -> None:
    """Plot the returns that one run has logged, or the mean and range of several."""
    from matplotlib.figure import Figure

    from tinygrad_rl.training.plots import learning_curves

    ax = Figure(figsize=(8, 4.2), layout="constrained").subplots()
    curves, steps = {}, {}
    series = {
        "training, exploring": [_in_groups(_logged(run / LOG, "return")) for run in runs],
        "evaluation, greedy": [_logged(run / SCORES, "mean_return") for run in runs],
    }
    for label, lines in series.items():
        if lines := [points for points in lines if points]:
            steps[label] = [[step for step, _ in points] for points in lines]
            curves[label] = [[value for _, value in points] for points in lines]
    if curves:
        learning_curves(curves, steps, xlabel="environment steps", ylabel="return", ax=ax)
    else:
        ax.text(0.5, 0.5, "No episode has ended yet.", ha="center")
        ax.set_axis_off()
    ax.set_title(title, parse_math=False)
    ax.figure.savefig(folder / CURVE, dpi=120)  # type: ignore[union-attr]


def _logged(path: Path, column: str) -> list[tuple[int, float]]:
    """Return each step and its value. A seed that was killed may have no log, or half a row."""
    points = []
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        for row in csv.DictReader(path.read_text("utf-8").splitlines()):
            points.append((int(row["step"]), float(row[column])))
    return points


def _in_groups(points: list[tuple[int, float]], groups: int = 60) -> list[tuple[int, float]]:
    """Average the episodes that end in the same stretch of the run, to calm the curve."""
    found: dict[int, list[tuple[int, float]]] = {}
    for step, value in points:
        found.setdefault((step - 1) * groups // points[-1][0], []).append((step, value))
    return [(g[-1][0], sum(value for _, value in g) / len(g)) for g in found.values()]
