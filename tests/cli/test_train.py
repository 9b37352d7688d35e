import csv
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.rl.toy_envs import QUICK
from tinygrad_rl import rl
from tinygrad_rl.cli import main
from tinygrad_rl.rl.runs import RUN_FILES

SMALL = ["--episodes", "2", "--set", *[f"{name}={value}" for name, value in QUICK.items()]]
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*words, env="CartPole-v1"):
    return main(["train", env, *map(str, words), *SMALL])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    assert {path.name for path in folder.iterdir()} == set(RUN_FILES)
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
    assert (
        main(
            [
                "train",
                "CartPole-v1",
                "--steps",
                "300",
                "--out",
                "run",
                "--resume",
                "--episodes",
                "1",
            ]
        )
        == 0
    )
    assert_equals_the_library("run", 2, 300)


def test_an_existing_run_is_replaced_only_when_asked(tmp_path, capsys):
    train("--steps", 100, "--out", "run")
    (tmp_path / "run" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for words, env, message in [
        ([], "CartPole-v1", "already holds a run"),
        (["--seeds", 2], "CartPole-v1", "already holds a run"),
        (["--overwrite"], "Pendulum-v1", "continuous"),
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
        ("train no_such_module:Env-v0", "no_such_module"),
        ("train Pendulum-v1", "continuous"),
        ("train CartPole-v1 --steps 0", "--steps"),
        ("train CartPole-v1 --steps 1,5", "--steps"),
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
    assert main(["train", "CartPole-v1", "--out", "run", *SMALL, "lr=1e30"]) == 2
    error = capsys.readouterr().err
    assert "diverged" in error and "checkpoint in run is of step 0" in error
    assert np.isfinite(rl.DQN.load("run").q([0, 0, 0, 0]).data).all()


def test_a_sweep_gives_each_seed_the_run_that_it_would_have_alone(tmp_path, capsys):
    assert train("--steps", 200, "--seeds", "3,5", "--workers", 1, "--out", "sweep") == 0
    assert "2 of 2 seeds finished" in capsys.readouterr().out
    assert (tmp_path / "sweep" / "curve.png").exists()
    assert_equals_the_library("sweep/seed-5", 5, 200)
    assert train("--out", "sweep", "--resume") == 2
    assert "--resume with --seeds" in capsys.readouterr().err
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
    assert_equals_the_library("sweep/seed-1", 1, 200)


def interrupted(number, log, *words):
    """Start a long run, and signal its process group as a terminal would once the log has grown."""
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
            while process.poll() is None and not (log.exists() and log.stat().st_size > 1000):
                time.sleep(0.01)
            os.killpg(process.pid, number)
            return process.communicate(timeout=120)[0], process.returncode
        finally:
            process.kill()


@posix_only
@pytest.mark.parametrize("sweep", [[], ["--seeds", "2", "--workers", "1"]])
def test_ctrl_c_saves_the_step_that_was_reached(sweep, tmp_path):
    folder = tmp_path / ("run/seed-0" if sweep else "run")
    output, status = interrupted(signal.SIGINT, folder / "log.csv", *sweep)
    agent = rl.DQN.load(folder)
    assert (
        status == 130 and f"saved at step {agent.steps:,}." in output and "Traceback" not in output
    )
    assert len(logged(folder)) == len(agent.episodes) > 0


@posix_only
def test_a_killed_run_resumes_from_its_last_checkpoint(tmp_path):
    interrupted(signal.SIGKILL, tmp_path / "run" / "log.csv", "--checkpoint-every", "16")
    total = rl.DQN.load("run").steps + 50
    assert total > 50 and train("--steps", total, "--out", "run", "--resume") == 0
    assert_equals_the_library("run", 0, total)
