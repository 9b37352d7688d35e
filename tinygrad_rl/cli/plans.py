"""All that decides a run or a sweep. It is written before training begins, and read on resuming."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tinygrad_rl.arguments import whole
from tinygrad_rl.cli.run_folder import PLAN, store
from tinygrad_rl.cli.typed import literal
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.rl import DQN, DQNSettings, make_env
from tinygrad_rl.rl.agent_file import FILE_NAME
from tinygrad_rl.rl.dqn import SHORTEST_SCHEDULE
from tinygrad_rl.rl.environments import recipe_of
from tinygrad_rl.rl.locks import seeds_in


@dataclass(frozen=True)
class TrainingPlan:
    """The options of ``train``. With ``seeds`` it is a sweep, and ``seed`` plays no part."""

    env: str
    steps: int = SHORTEST_SCHEDULE
    seed: int = 0
    seeds: Sequence[int] = ()
    #: Once tried out, every DQN setting, so that later defaults cannot change a resumed sweep.
    settings: Mapping[str, Any] = field(default_factory=dict)
    env_options: Mapping[str, Any] = field(default_factory=dict)
    checkpoint_every: int = 10_000
    episodes: int = 100

    def __post_init__(self) -> None:
        for name in ("steps", "checkpoint_every", "episodes"):
            whole(name, getattr(self, name))
        for seed in (self.seed, *self.seeds):
            whole("A seed", seed, 0)
        if not isinstance(self.env, str) or len(set(self.seeds)) < len(self.seeds):
            raise ArgumentError("env must be an id, and no seed may stand twice.")
        checked = DQNSettings.of(**self.settings)
        object.__setattr__(self, "settings", {key: getattr(checked, key) for key in self.settings})

    def of_seed(self, seed: int) -> Self:
        """Return the plan for one seed of a sweep."""
        return replace(self, seed=seed, seeds=())

    def write(self, folder: Path) -> None:
        """Write JSON. Options of the environment are Python literals, as JSON has no tuples."""
        options = {name: repr(value) for name, value in self.env_options.items()}
        text = json.dumps(vars(self) | {"env_options": options}, indent=2)
        store(folder, {PLAN: f"{text}\n".encode()})

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the plan in a folder, or None if it has none."""
        if not (path := folder / PLAN).exists():
            return None
        try:
            found = json.loads(path.read_bytes())
            if missing := [f.name for f in dataclasses.fields(cls) if f.name not in found]:
                raise ArgumentError(f"It lacks {', '.join(missing)}.")
            options = {name: literal(str(text)) for name, text in found["env_options"].items()}
            return cls(**found | {"env_options": options})
        except (ValueError, TypeError, AttributeError) as error:
            raise ArgumentError(f"Cannot read the plan {path}. {error}") from None


def environment_of(agent: DQN, name: str | None, options: Mapping[str, Any]) -> Any:
    """Make a loaded agent's environment, or the one named. Its own id may lack the version."""
    if name and agent.env_id and same_id(name, agent.env_id):
        name = name[: name.rfind(":") + 1] + agent.env_id
    return agent.make_environment(name, **options)


def same_id(first: str, second: str) -> bool:
    """Tell whether two ids name one environment. Either may leave out its module or version."""
    short, long = sorted((name.rpartition(":")[2] for name in (first, second)), key=len)
    return short in (long, long.rpartition("-v")[0])


def refuse_changes(folder: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to go on with other values than those that a run has."""
    for name, value in now.items():
        if before.get(name) != value and repr(before.get(name)) != repr(value):  # NaN is itself
            had = f"{name} {before[name]}" if name in before else f"no {name}"
            raise ArgumentError(
                f"The run in {folder} has {had}, and cannot go on with {value}. Go on as it "
                "was, or begin another run."
            )


def check_agent(plan: TrainingPlan, agent: DQN, folder: Path) -> None:
    """Refuse a checkpoint that its plan contradicts, as when one seed has been replaced."""
    before = {"seed": agent.seed, "environment": agent.env_id or agent.env.spec.id}
    now = {"seed": plan.seed, "environment": agent.env.spec.id}
    refuse_changes(folder, before | dataclasses.asdict(agent.settings), {**now, **plan.settings})
    saved = agent.env_recipe["options"] if agent.env_recipe else {}
    options = {key: value for key, value in plan.env_options.items() if key in saved}
    refuse_changes(
        folder, saved, {k: v for k, v in options.items() if not _same_as_json(v, saved[k])}
    )
    if plan.steps < agent.steps:
        raise ArgumentError(
            f"The run in {folder} has already taken {agent.steps:,} steps. --steps counts the "
            "whole run, so give a larger number."
        )


def resumed(folder: Path, given: Mapping[str, Any]) -> TrainingPlan:
    """Return a folder's plan with the options given now, which must not contradict it.

    A run may change its length, its final test and how often it saves. A sweep may gain seeds.
    """
    plan = TrainingPlan.read(folder) or _from_checkpoints(folder, given)
    seeds = given.get("seeds", ())
    if seeds and not plan.seeds:
        raise ArgumentError(f"{folder} holds a run of one seed. Resume it without --seeds.")
    if plan.seeds and "seed" in given:
        raise ArgumentError(f"{folder} holds a sweep. Resume it without --seed.")
    if not (set(seeds) <= set(plan.seeds) or set(seeds) >= set(plan.seeds)):
        raise ArgumentError(
            f"The sweep in {folder} has the seeds {list(plan.seeds)!s:.80}, and got {seeds!s:.80}. "
            "Leave out --seeds, or name some of them, or all of them and more."
        )
    merged = {
        "env": given["env"] if ":" in given["env"] else plan.env,
        "seeds": sorted({*plan.seeds, *seeds}),
        "settings": {**plan.settings, **given["settings"]},
        "env_options": {**plan.env_options, **given["env_options"]},
    }
    new = replace(plan, **{**given, **merged})
    refuse_changes(folder, {"seed": plan.seed, **plan.settings}, {"seed": new.seed, **new.settings})
    if not same_id(plan.env, given["env"]) or (":" in plan.env and ":" not in given["env"]):
        # A module is imported only if the user names it: a file's word is no reason to run code.
        raise ArgumentError(f"The run in {folder} has environment {plan.env}. Give that name.")
    if typed := {k: v for k, v in given["env_options"].items() if k != "render_mode"}:
        with make_env(new.env, **plan.env_options) as env:
            defaults = {**env.spec.kwargs, "max_episode_steps": env.spec.max_episode_steps}
        refuse_changes(folder, {**defaults, **plan.env_options}, typed)
    return new


def _from_checkpoints(folder: Path, given: Mapping[str, Any]) -> TrainingPlan:
    """Work out the plan of a folder that has none, as after ``agent.save`` or version 0.1.0."""
    seeds = {} if (folder / FILE_NAME).exists() else seeds_in(folder)
    saved = [each for each in seeds.values() or [folder] if (each / FILE_NAME).exists()]
    if not saved:
        raise ArgumentError(f"There is nothing to resume: {folder} has no {PLAN} or {FILE_NAME}.")
    agent = DQN.load(saved[0])
    name = agent.env_id or given["env"]
    recipe = agent.env_recipe or {"options": {}, "missing": given["env_options"]}
    # Version 0.1.0 kept options as JSON. Where the user types one again, that is its true form.
    options = {
        key: value
        for key, value in given["env_options"].items()
        if key in recipe["missing"] or _same_as_json(value, recipe["options"].get(key))
    }
    if same_id(name, given["env"]):
        with environment_of(agent, given["env"], options) as env:
            made = (recipe_of(env) or {"options": {}})["options"]
        options |= {key: value for key, value in made.items() if _is_literal(value)}
        if seeds and (lost := made.keys() - options.keys()):
            raise ArgumentError(f"A plan cannot hold {', '.join(lost)}. Resume each seed alone.")
    steps, settings = agent.planned_steps or SHORTEST_SCHEDULE, dataclasses.asdict(agent.settings)
    return TrainingPlan(name, steps, agent.seed, list(seeds), settings, options)


def _is_literal(value: Any) -> bool:
    return repr(literal(repr(value))) == repr(value)


def _same_as_json(value: Any, saved: Any) -> bool:
    """Tell whether a saved value is what JSON made of this one."""
    try:
        return json.dumps(value) == json.dumps(saved)
    except TypeError:  # then it never went through JSON
        return False
