"""Training one seed in its folder."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tinygrad_rl.cli.plans import TrainingPlan, check_agent, environment_of
from tinygrad_rl.cli.run_folder import RunSummary, RunWriter, draw_curve
from tinygrad_rl.errors import ArgumentError, TinygradError
from tinygrad_rl.rl import DQN, DQNSettings, evaluate, make_env, memory
from tinygrad_rl.rl.agent_file import FILE_NAME
from tinygrad_rl.rl.environments import observations_of
from tinygrad_rl.rl.locks import one_writer
from tinygrad_rl.training.progress import progress_bar

#: A trial cuts these settings down to at most this, so that its first updates come soon.
_TRIAL = {"warmup": 1000, "train_every": 64, "updates": 64, "evaluations": 0}


def train(
    plan: TrainingPlan, folder: Path, *, in_sweep: bool = False, stop_file: Path | None = None
) -> RunSummary:
    """Train, and keep the folder up to date. Ctrl-C or the stop file ends the run cleanly."""
    with one_writer(folder, for_sweep=in_sweep), contextlib.ExitStack() as stack:
        agent = prepare(plan, folder)
        stack.callback(agent.environment().close)
        plan.write(folder)
        writer, title = RunWriter(agent, folder, stack), f"{plan.env}, seed {plan.seed}"
        stack.callback(draw_curve, folder, [folder], title)
        bar = progress_bar(False if in_sweep else None, plan.steps, "step")
        stack.callback(bar.close)
        bar.update(agent.steps)

        def after_round(agent: DQN) -> bool:
            bar.set_postfix_str(_status(agent), refresh=False)
            bar.update(agent.steps - writer.step)
            writer.add_round()
            if agent.steps - writer.saved_step >= plan.checkpoint_every:
                writer.save()
            return stop_file is not None and stop_file.exists()

        evaluation = None
        with contextlib.suppress(KeyboardInterrupt):
            try:
                agent.learn(plan.steps - agent.steps, after_round)
            except TinygradError as error:
                saved = f"The checkpoint in {folder} is of step {writer.saved_step:,}."
                raise type(error)(f"{error} {saved}") from None
            if agent.steps == plan.steps:
                writer.save()
                evaluation = evaluate(agent, episodes=plan.episodes)
        if writer.step == agent.steps:  # a second Ctrl-C may have cut into an update
            writer.save()
    return RunSummary(writer.saved_step, evaluation, agent.total_steps, agent.doubt)


def prepare(plan: TrainingPlan, folder: Path) -> DQN:
    """Make the agent, or load the folder's and check it against the plan. Nothing is written."""
    with starting():
        if (folder / FILE_NAME).exists():
            agent = DQN.load(folder)
            agent.env = environment_of(agent, plan.env, plan.env_options)
            agent.check_fits(agent.env)
            check_agent(plan, agent, folder)
        else:
            agent = DQN(make_env(plan.env, **plan.env_options), plan.seed, **plan.settings)
    memory.check_learning(agent, plan.steps - agent.steps)
    agent.planned_steps = plan.steps
    return agent


def try_out(plan: TrainingPlan, at_once: int = 1) -> dict[str, Any]:
    """Show on a throwaway agent that a run can be built, fits in memory and can update.

    ``at_once`` such runs must fit side by side. Warnings are left for the real run to give.
    Return all its settings, since their defaults depend on the environment.
    """
    quiet = warnings.catch_warnings(action="ignore")
    with starting(), quiet, make_env(plan.env, **plan.env_options) as env:
        full = vars(DQNSettings.for_observations(observations_of(env), **plan.settings))
        settings = dict(full)
        settings |= {name: min(full[name], most) for name, most in _TRIAL.items()}
        settings["warmup"] = min(settings["warmup"], plan.steps)
        agent = DQN(env, plan.seed, jit=False, **settings)
        size = memory.check_learning(agent, plan.steps)
        memory.require(at_once * size, f"{at_once} seeds at a time", "Lower --workers.")
        agent.learn(settings["warmup"] + settings["train_every"], lambda agent: agent.updates > 0)
    return full


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Turn any failure, such as one in the user's environment, into an error of one line."""
    try:
        yield
    except TinygradError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        raise ArgumentError(f"The run cannot start. {describe(error)} ({where})") from error


def describe(error: BaseException) -> str:
    """Return an error as one line. One that is not ours may say little without its type."""
    text = " ".join(str(error).split())
    return text if isinstance(error, TinygradError) else f"{type(error).__name__}: {text}"


def _status(agent: DQN) -> str:
    recent = [episode.reward for episode in agent.episodes[-10:]]
    parts = [f"return {sum(recent) / len(recent):.4g}"] if recent else []
    return ", ".join(parts + ([f"best {agent.best.mean:.4g}"] if agent.best else []))
