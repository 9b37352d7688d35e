import contextlib
import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from tests.rl.toy_envs import QUICK
from tinygrad_rl import rl
from tinygrad_rl.cli import main
from tinygrad_rl.cli.run_folder import RUN_FILES

SMALL = ["--episodes", "2", "--set", *[f"{name}={value}" for name, value in QUICK.items()]]
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*words, env="CartPole-v1"):
    return main(["train", env, *map(str, words), *SMALL])


def resume(*words, env="CartPole-v1"):
    return main(["train", env, "--out", "run", "--resume", *map(str, words)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.name in RUN_FILES}


def logged(folder):
    with open(f"{folder}/log.csv", newline="") as file:
        return list(csv.DictReader(file))


def assert_equals_the_library(folder, seed, steps):
    saved, direct = rl.DQN.load(folder), rl.DQN("CartPole-v1", seed, **QUICK).learn(steps)
    np.testing.assert_equal(saved.selection.latest_weights, direct.selection.latest_weights)
    rows = [(int(row["step"]), float(row["return"])) for row in logged(folder)]
    assert rows == [(episode.step, episode.reward) for episode in direct.episodes] != []


def test_a_run_leaves_its_files_and_eval_and_explain_read_them(tmp_path, capsys):
    assert train("--steps", "3e2", "--seed", 4) == 0
    folder = tmp_path / "runs" / "CartPole-v1-seed-4"
    assert {path.name for path in folder.iterdir()} == {*RUN_FILES, ".lock"}
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert_equals_the_library(folder, 4, 300)
    capsys.readouterr()

    assert main(["eval", str(folder), "--episodes", "3", "--seed", "1"]) == 0
    agent = rl.DQN.load(folder)
    assert (
        f"step {agent.best.step} of 300: {rl.evaluate(agent, episodes=3, seed=1)}"
        in capsys.readouterr().out
    )
    assert main(["explain", "--checkpoint", str(folder), "--state", "0.1,0,-0.02,0"]) == 0
    assert "backprop" in capsys.readouterr().out


def test_resuming_goes_on_to_the_total():
    assert train("--steps", 150, "--seed", 2, "--out", "run") == 0
    assert resume("--steps", 300) == 0
    assert_equals_the_library("run", 2, 300)


def test_an_existing_run_is_replaced_only_when_asked(tmp_path, capsys):
    train("--steps", 100, "--out", "run")
    (tmp_path / "run" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for words, env, message in [
        ([], "CartPole-v1", "already holds a run"),
        (["--seeds", 2], "CartPole-v1", "already holds a run"),
        (["--overwrite"], "Pendulum-v1", "continuous"),
        (["--overwrite", "--env-option", "sutton_barto_reward=true", "x=1"], "CartPole-v1", "'x'"),
        (["--resume", "--seeds", 2], "CartPole-v1", "without --seeds"),
        (["--resume", "--env-option", "max_episode_steps=9"], "CartPole-v1", "steps 500"),
        (["--resume"], "Acrobot-v1", "environment CartPole-v1"),
        (["--resume", "--seed", 1], "CartPole-v1", "seed 0"),
        (["--resume", "--set", "discount=0.5"], "CartPole-v1", "discount 0.99"),
        (["--resume", "--steps", 50], "CartPole-v1", "already taken 100"),
    ]:
        assert train("--out", "run", *words, env=env) == 2
        assert message in capsys.readouterr().err and contents(tmp_path) == before
    assert train("--steps", 10, "--out", "run", "--overwrite") == 0
    assert rl.DQN.load("run").steps == 10 and (tmp_path / "run" / "notes.txt").exists()


def test_options_of_the_environment_reach_eval(capsys):
    options = "--env-option", "is_slippery=false", "max_episode_steps=1", "desc=['GSG']"
    assert (
        train(
            "--steps", 200, "--out", "run", *options, "--set", "discount=0.5", env="FrozenLake-v1"
        )
        == 0
    )
    capsys.readouterr()
    assert main(["eval", "run"]) == 0
    assert "mean return 1 over 100 episodes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train Nope-v0", "Nope"),
        ("train CartPole-v1 --lr 0.001", "--set lr="),
        ("train no_such_module:Env-v0", "no_such_module"),
        ("train Pendulum-v1", "continuous"),
        ("train CartPole-v1 --steps 0", "--steps"),
        ("train CartPole-v1 --steps 1,5", "--steps"),
        ("train CartPole-v1 --steps 50.000", "two ways"),
        ("train FrozenLake-v1 --env-option is_slippery=no", "is_slippery=false"),
        ("train CartPole-v1 --set lrr=1", "Did you mean lr"),
        ("train CartPole-v1 --set seed=1", "no setting 'seed'"),
        ("train CartPole-v1 --set lr=fast", "lr must"),
        ("train CartPole-v1 --env-option colour=red", "colour"),
        ("train CartPole-v1 --resume", "nothing to resume"),
        ("train CartPole-v1 --seeds 5-2", "--seeds"),
        ("train CartPole-v1 --seeds 0-99999999999999999999", "at most"),
        ("train CartPole-v1 --workers 2", "--seeds"),
        ("eval missing", "missing"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(words, message, tmp_path, capsys):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_divergence_ends_the_command_and_leaves_a_sound_checkpoint(capsys):
    late = "updates=1", "lr=1e30"  # the first update starts from sound weights
    assert main(["train", "CartPole-v1", "--out", "run", *SMALL, *late]) == 2
    error = capsys.readouterr().err
    assert "diverged" in error and "checkpoint in run is of step 0" in error
    assert np.isfinite(rl.DQN.load("run").q([0, 0, 0, 0]).data).all()


def test_a_sweep_gives_each_seed_the_run_that_it_would_have_alone(tmp_path, capsys):
    assert train("--steps", 200, "--seeds", "3,5", "--workers", 1, "--out", "sweep") == 0
    assert "2 of 2 seeds finished" in capsys.readouterr().out
    assert (tmp_path / "sweep" / "curve.png").exists()
    assert_equals_the_library("sweep/seed-5", 5, 200)
    assert main(["eval", "sweep"]) == 2
    assert "seed-3" in capsys.readouterr().err


def test_a_sweep_runs_and_resumes_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, **options
    ) as cluster:
        words = "--seeds", 2, "--scheduler", cluster.scheduler_address, "--out", "sweep"
        assert train("--steps", 100, *words) == 0
        assert train("--steps", 200, *words, "--resume") == 0
        assert train(*words, "--overwrite", env="Pendulum-v1") == 2
    assert_equals_the_library("sweep/seed-1", 1, 200)


@contextlib.contextmanager
def live_run(log, *words):
    """Start a long run in a process group of its own, and wait until its log has grown."""
    command = [sys.executable, "-m", "tinygrad_rl", "train", "CartPole-v1", "--steps", "1e7"]
    with subprocess.Popen(
        [*command, "--out", "run", *words, *SMALL],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while not (log.exists() and log.stat().st_size > 1000):
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.01)
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@posix_only
@pytest.mark.parametrize("sweep", [[], ["--seeds", "2", "--workers", "1"]])
def test_ctrl_c_saves_the_step_that_was_reached(sweep, tmp_path):
    folder = tmp_path / ("run/seed-0" if sweep else "run")
    with live_run(folder / "log.csv", *sweep) as process:
        os.killpg(process.pid, signal.SIGINT)
        output, status = process.communicate(timeout=120)[0], process.returncode
    agent = rl.DQN.load(folder)
    assert (
        status == 130 and f"saved at step {agent.steps:,}." in output and "Traceback" not in output
    )
    assert len(logged(folder)) == len(agent.episodes) > 0
    assert not (tmp_path / "run" / "seed-1").exists()


@posix_only
def test_a_live_run_is_left_alone_and_a_killed_one_resumes(tmp_path, capsys):
    with live_run(tmp_path / "run" / "log.csv", "--checkpoint-every", "16"):
        assert train("--out", "run", "--overwrite") == resume() == 2
        assert capsys.readouterr().err.count("A live run is writing") == 2
        with pytest.raises(ValueError, match="A live run is writing"):
            rl.DQN("CartPole-v1", seed=9).save("run")
    total = rl.DQN.load("run").steps + 50
    assert total > 50 and train("--steps", total, "--out", "run", "--resume") == 0
    assert_equals_the_library("run", 0, total)


@posix_only
def test_a_seed_that_a_killed_sweep_never_began_gets_the_settings_of_the_rest(tmp_path, capsys):
    words = "--seeds", "3,5", "--workers", "1", "--env-option", "max_episode_steps=7"
    with live_run(tmp_path / "run" / "seed-3" / "log.csv", *words, "--checkpoint-every", "1e6"):
        assert train("--out", "run/seed-5") == 2
        assert "A live run is writing" in capsys.readouterr().err
    assert not (tmp_path / "run" / "seed-5").exists()
    before = contents(tmp_path)
    for words, message in [
        (["--set", "lr=0.5"], "lr 0.02"),
        (["--env-option", "max_episode_steps=8"], "max_episode_steps 7"),
        (["--seeds", 2], "has the seeds [3, 5]"),
        (["--seed", 3], "without --seed"),
    ]:
        assert resume(*words) == 2
        assert message in capsys.readouterr().err and contents(tmp_path) == before
    assert resume("--steps", 100, "--workers", 1) == 0
    agent = rl.DQN.load("run/seed-5")
    assert agent.settings == rl.DQNSettings(**QUICK)
    assert max(episode.length for episode in agent.episodes) == 7


def test_a_sweep_with_no_plan_resumes_from_its_checkpoints_and_gains_a_seed(tmp_path):
    (tmp_path / "run" / "seed-0").mkdir(parents=True)
    rl.DQN("CartPole-v1", 0, **QUICK).learn(96).save("run/seed-0")
    assert resume("--seeds", 2, "--steps", 200, "--workers", 1, "--episodes", 1) == 0
    assert_equals_the_library("run/seed-1", 1, 200)


def test_an_agent_saved_from_python_resumes_with_options_that_cannot_be_typed(tmp_path):
    (tmp_path / "run").mkdir()
    env = gymnasium.make("CartPole-v1", sutton_barto_reward=np.ones(1), max_episode_steps=3)
    rl.DQN(env, **QUICK).learn(3).save("run")
    assert resume("--steps", 6, env="CartPole") == resume("--steps", 9) == 0
    assert [row["return"] for row in logged("run")] == ["0.0"] * 3  # and not 1 for each step


def test_overwriting_a_sweep_leaves_none_of_its_seeds_and_all_of_the_users_files(tmp_path):
    for name in ("seed-7/log.csv", "seed-8/log.csv", "seed-8/notes.txt", "seed-notes/log.csv"):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).touch()
    assert train("--steps", 10, "--out", "run", "--overwrite") == 0
    left = {path.relative_to(tmp_path / "run").as_posix() for path in tmp_path.glob("run/*/*")}
    assert left == {"seed-8/notes.txt", "seed-notes/log.csv"}
    assert not (tmp_path / "run" / "seed-7").exists()


MY_ENVS = """
import gymnasium
from tests.rl.toy_envs import Corridor

class Walk(Corridor):
    def __init__(self, prizes={}, breaks=False):
        super().__init__(limit=1)
        self.prize, self.breaks = prizes.get((0, 1), 0), breaks

    def step(self, action):
        if self.breaks:
            raise RuntimeError("the motor\\nis stuck")
        observation, _, *rest = super().step(action)
        return observation, self.prize, *rest

gymnasium.register("Walk-v0", Walk, disable_env_checker=True)
"""


@pytest.fixture
def forget_my_envs(tmp_path, monkeypatch):
    """Put a module of environments in the current folder. Return a way to undo its import."""

    def forget():
        sys.modules.pop("my_envs", None)
        gymnasium.registry.pop("Walk-v0", None)

    (tmp_path / "my_envs.py").write_text(MY_ENVS)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield forget
    forget()


def test_a_sweeps_workers_find_a_module_in_the_current_folder(forget_my_envs, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    assert train("--steps", 5, "--seeds", 1, "--out", "run", env="my_envs:Walk-v0") == 0
    assert len(logged("run/seed-0")) == 5


def test_eval_names_the_module_to_pass_and_then_keeps_the_options(forget_my_envs, capsys):
    words = "--steps", 20, "--out", "run", "--env-option", "prizes={(0, 1): 2.5}"
    assert train(*words, env="my_envs:Walk-v0") == 0
    forget_my_envs()
    assert main(["eval", "run"]) == 2
    assert "--env my_envs:Walk-v0" in capsys.readouterr().err and "my_envs" not in sys.modules
    assert main(["eval", "run", "--env", "my_envs:Walk-v0"]) == 0
    assert "mean return 2.5 over" in capsys.readouterr().out
    assert resume("--steps", 40, env="my_envs:Walk-v0") == 0
    assert [row["return"] for row in logged("run")] == ["2.5"] * 40


@pytest.mark.parametrize("sweep", [[], ["--seeds", "2"]])
def test_a_run_that_cannot_start_gives_one_line_and_keeps_the_old(
    sweep, forget_my_envs, tmp_path, capsys
):
    train("--steps", 10, "--out", "run")
    before = contents(tmp_path)
    for words, message in [
        ("CartPole-v1 --set batch_size=1000000000", "batch of 1,000,000,000"),
        ("CartPole-v1 --steps 1e13 --set replay_size=1000000000000", "Lower replay_size"),
        ("CartPole-v1 --set hidden=1,1000000000000", "Lower hidden"),
        ("CartPole-v1 --set lr=1e30", "diverged"),
        ("my_envs:Walk-v0 --env-option breaks=true", "the motor is stuck (my_envs.py, line 12)"),
    ]:
        assert main(["train", *words.split(), *sweep, "--out", "run", "--overwrite"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:40], "Cannot read the plan"),
        (lambda text: text.replace('"steps"', '"step"'), "lacks steps"),
        (lambda text: text.replace('"lr": 0.02', '"lr": 0.5'), "has lr 0.02"),
        (lambda text: text.replace("{}", '{"max_episode_steps": 9}'), "max_episode_steps 500"),
        (lambda text: json.dumps(json.loads(text) | {"seeds": "3"}), "seed must be"),
    ],
)
def test_a_plan_that_was_edited_wrongly_is_refused(edit, message, tmp_path, capsys):
    train("--steps", 10, "--out", "run")
    plan = tmp_path / "run" / "plan.json"
    plan.write_text(edit(plan.read_text()))
    assert resume() == 2 and message in capsys.readouterr().err


def test_resuming_some_seeds_leaves_the_others_in_the_curve(tmp_path):
    assert train("--out", "run", "--seeds", 2, "--steps", 200, "--workers", 1) == 0
    whole = (tmp_path / "run" / "curve.png").read_bytes()
    assert resume("--seeds", "1-1", "--workers", 1) == 0
    assert (tmp_path / "run" / "curve.png").read_bytes() == whole


@pytest.mark.parametrize("place", ["run", "run/seed-3"])
def test_a_folder_that_version_0_1_wrote_resumes_with_its_settings_and_its_log(place):
    shutil.copytree(Path(__file__).with_name("run_version_1"), place)
    before = logged(place)
    assert resume("--steps", 200, "--episodes", 1) == 0
    agent = rl.DQN.load(place)
    assert (agent.steps, agent.seed, agent.settings.hidden) == (200, 3, (4,))
    assert agent.environment().spec.max_episode_steps == 9
    assert logged(place)[: len(before)] == before != []
    assert main(["eval", place, "--episodes", "1"]) == 0
