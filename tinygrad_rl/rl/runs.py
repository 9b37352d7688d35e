"""A training run that lives in a folder: its checkpoint, its logs and its learning curve."""

import contextlib
import csv
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tinygrad_rl.errors import ArgumentError, TinygradError
from tinygrad_rl.rl.agent import Episode
from tinygrad_rl.rl.checkpoints import FILE_NAME
from tinygrad_rl.rl.dqn import DQN, SHORTEST_SCHEDULE
from tinygrad_rl.rl.environments import make_env, recipe_of
from tinygrad_rl.rl.evaluation import Evaluation, evaluate
from tinygrad_rl.rl.model_selection import Score
from tinygrad_rl.rl.settings import DQNSettings
from tinygrad_rl.training.progress import progress_bar

LOG, SCORES, CURVE = "log.csv", "evaluations.csv", "curve.png"
RUN_FILES = (FILE_NAME, LOG, SCORES, CURVE)


class Result(NamedTuple):
    """How far a run got. One that was stopped has no evaluation."""

    saved_step: int
    episodes: list[Episode]
    scores: list[Score]
    evaluation: Evaluation | None


@dataclass(frozen=True)
class Plan:
    """What to train. On resuming, whatever is left out stays as it was."""

    env: str
    folder: Path
    steps: int | None = None
    seed: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    env_options: Mapping[str, Any] = field(default_factory=dict)
    resume: bool = False
    checkpoint_every: int = 10_000
    test_episodes: int = 100

    def agent(self) -> DQN:
        """Make the agent, or load it. Nothing is written."""
        env, asked = make_env(self.env, **self.env_options), DQNSettings.of(**self.settings)
        if not self.resume:
            return DQN(env, self.seed or 0, **self.settings)
        agent = DQN.load(self.folder)
        pairs = {
            name: (getattr(agent.settings, name), getattr(asked, name)) for name in self.settings
        }
        pairs["seed"] = agent.seed, agent.seed if self.seed is None else self.seed
        if (saved := agent.env_recipe) is None:
            agent.check_fits(env)
            agent.env = env
        else:
            pairs["environment"] = saved["id"], env.spec.id
            options = (recipe_of(env) or {"options": self.env_options})["options"]
            pairs |= {
                name: (saved["options"].get(name), options.get(name)) for name in self.env_options
            }
            env.close()
        for name, (before, now) in pairs.items():
            if before != now:
                raise ArgumentError(
                    f"The run in {self.folder} has {name} {before}, and cannot go on with {now}."
                )
        if self.steps is not None and self.steps < agent.steps:
            raise ArgumentError(
                f"The run in {self.folder} has already taken {agent.steps:,} steps. --steps counts "
                "the whole run, so give a larger number."
            )
        return agent

    def run(self, progress: bool | None = None, stop_file: Path | None = None) -> Result:
        """Train, and keep the folder up to date. Ctrl-C or the stop file ends the run cleanly."""
        agent = self.agent()
        total = self.steps or agent.planned_steps or SHORTEST_SCHEDULE
        agent.planned_steps = total
        with contextlib.ExitStack() as stack:
            stack.callback(agent.environment().close)
            record = _Record(agent, self, stack)
            bar = stack.enter_context(contextlib.closing(progress_bar(progress, total, "step")))
            bar.update(agent.steps)

            def after_round(agent: DQN) -> bool:
                bar.set_postfix_str(_status(agent), refresh=False)
                bar.update(agent.steps - record.step)
                record.add_round()
                return stop_file is not None and stop_file.exists()

            evaluation = None
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    agent.learn(total - agent.steps, after_round)
                except TinygradError as error:
                    saved = f"The checkpoint in {self.folder} is of step {record.saved_step:,}."
                    raise type(error)(f"{error} {saved}") from None
                if agent.steps == total:
                    record.save()
                    evaluation = evaluate(agent, episodes=self.test_episodes)
            if record.step == agent.steps:  # a second Ctrl-C may have cut into an update
                record.save()
        return Result(record.saved_step, agent.episodes, agent.scores, evaluation)

    def files(self) -> dict[str, bytes]:
        """Return the contents of the run's files, for a machine that cannot see the folder."""
        paths = [self.folder / name for name in RUN_FILES]
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def store(self, files: Mapping[str, bytes]) -> None:
        """Put files into the folder, each one whole or not at all."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in files.keys() & RUN_FILES:
            draft = self.folder / f".{name}.part"
            draft.write_bytes(files[name])
            draft.replace(self.folder / name)

    def run_elsewhere(self, files: Mapping[str, bytes]) -> tuple[Result, dict[str, bytes]]:
        """Run from given files in a temporary folder, and return the files that result."""
        with tempfile.TemporaryDirectory() as folder:
            plan = replace(self, folder=Path(folder))
            plan.store(files)
            return plan.run(progress=False), plan.files()


def _status(agent: DQN) -> str:
    recent = [episode.reward for episode in agent.episodes[-10:]]
    parts = [f"return {sum(recent) / len(recent):.4g}"] if recent else []
    return ", ".join(parts + ([f"best {agent.best.mean:.4g}"] if agent.best else []))


class _Record:
    """Writes a run's files. The logs are rebuilt from the checkpoint, so they agree with it."""

    def __init__(self, agent: DQN, plan: Plan, stack: contextlib.ExitStack) -> None:
        self.agent, self.plan = agent, plan
        plan.folder.mkdir(parents=True, exist_ok=True)
        self.step = self.saved_step = agent.steps
        if not plan.resume:
            agent.save(plan.folder)
        self._logs = [
            _Log(
                stack,
                plan.folder / LOG,
                ("step", "length", "return", "epsilon", "loss"),
                agent.episodes,
            ),
            _Log(stack, plan.folder / SCORES, ("step", "mean_return", "episodes"), agent.scores),
        ]
        stack.callback(self._draw)

    def add_round(self) -> None:
        self.step = self.agent.steps
        for log in self._logs:
            log.catch_up()
        if self.step - self.saved_step >= self.plan.checkpoint_every:
            self.save()

    def save(self) -> None:
        if self.saved_step != self.step:
            self.agent.save(self.plan.folder)
            self.saved_step = self.step

    def _draw(self) -> None:
        result = Result(self.saved_step, self.agent.episodes, self.agent.scores, None)
        draw_curve([result], f"{self.plan.env}, seed {self.agent.seed}", self.plan.folder / CURVE)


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


def draw_curve(results: Sequence[Result], title: str, path: Path) -> None:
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
