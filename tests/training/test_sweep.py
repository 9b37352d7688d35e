import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim
from tinygrad_rl.training.history import History

GRID = {"lr": [0.01, 0.1], "seed": range(3)}


def trainer():
    """Return a closure, which plain pickle would refuse, over state that each call changes."""
    shared = np.random.default_rng(0)

    def train(lr, seed):
        x = shared.normal(size=(8, 2))
        net = nn.MLP([2, 3, 1], "tanh", rng=seed)
        return tg.fit(
            net, x, x[:, :1], optim.SGD(net.parameters(), lr), batch_size=2, epochs=3
        ).loss

    return train


EXPECTED = [trainer()(lr, seed) for lr, seed in itertools.product(*GRID.values())]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_results_do_not_depend_on_the_number_of_workers(workers):
    runs = tg.sweep(trainer(), GRID, workers=workers)
    assert runs.values == EXPECTED
    assert runs[4].settings == {"lr": 0.1, "seed": 1}


@pytest.mark.parametrize(
    "make",
    [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, multiprocessing.get_context("spawn"))],
)
def test_an_executor_gives_the_same_results_and_is_left_open(make):
    with make(2) as executor:
        assert tg.sweep(trainer(), GRID, executor).values == EXPECTED
        assert executor.submit(abs, -1).result() == 1


def test_a_dask_cluster_gives_the_same_results_and_survives_a_failed_run():
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "scheduler_port": 0, "n_workers": 2, "threads_per_worker": 1}
    # Dask serves HTTP even with no dashboard, by default on port 8787.
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(dashboard_address=None, **local) as cluster, Client(cluster) as client:
        executor = client.get_executor()
        assert tg.sweep(trainer(), GRID, executor).values == EXPECTED
        with pytest.warns(UserWarning, match="1 of 3 runs failed"):
            runs = tg.sweep(lambda k: (6 // k, os.getpid()), {"k": [2, 0, 3]}, executor)
        assert [value for value, _ in runs.successes.values] == [3, 2]
        assert {pid for _, pid in runs.successes.values} <= set(client.run(os.getpid).values())
        with pytest.raises(tg.ArgumentError, match="get_executor"):
            tg.sweep(trainer(), GRID, client)


def test_no_kind_of_failure_loses_the_other_runs():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def run(how):
        if how == "raises":
            return 1 / 0
        if how == "dies":
            os._exit(1)
        if how == "exits":
            sys.exit(2)
        if how == "awkward":
            raise Awkward("cannot", "unpickle")
        return threading.Lock() if how == "lock" else how

    hows = ["a", "raises", "dies", "b", "exits", "awkward", "lock", "c"]
    with pytest.warns(UserWarning, match="5 of 8 runs failed.*how=raises.*ZeroDivisionError"):
        runs = tg.sweep(run, {"how": hows}, workers=2)
    assert runs.successes.values == ["a", "b", "c"]
    assert "Awkward: cannot unpickle" in str(runs[5].error)
    with pytest.raises(ZeroDivisionError) as caught:
        runs.values  # noqa: B018
    assert caught.value.__notes__[0].count(", in run") == 1


def test_ctrl_c_hands_over_the_finished_runs():
    def run(k):
        if k == 2:
            raise KeyboardInterrupt
        return k

    with pytest.raises(KeyboardInterrupt) as caught:
        tg.sweep(run, {"k": range(5)}, workers=0)
    assert caught.value.runs.values == [0, 1]


SCRIPT = """
import tinygrad_rl as tg
print("started")
OFFSET = 10

class Shift(tg.nn.Module):
    def __init__(self, by):
        self.by = tg.Parameter(by + OFFSET)

nets = tg.sweep(lambda f: Shift(f(3.0)), {"f": [abs, lambda x: -x]}, workers=1).values
print([net.by.item() for net in nets], type(nets[0]) is Shift)
"""


def test_a_script_needs_no_main_guard_and_gets_its_own_classes_back(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("started\n[13.0, 7.0] True\n", "")


def test_grids_as_people_type_them():
    def settings(grid):
        return tg.sweep(lambda **given: given, grid, workers=0).values

    assert settings({"a": "relu", "b": 3}) == [{"a": "relu", "b": 3}]
    assert settings({"a": (k for k in (1, 2))}) == settings([{"a": 1}, {"a": 2}])
    assert [type(given["seed"]) for given in settings({"seed": np.arange(2)})] == [int, int]


def test_best_passes_over_failures_and_nan():
    with pytest.warns(UserWarning):
        runs = tg.sweep(lambda k: {"score": 1 / k}, {"k": [np.nan, 0, 2, 4]}, workers=0)
    assert runs.best("score").settings == {"k": 4}
    assert runs.best(lambda value: value["score"], highest=True).settings == {"k": 2}
    with pytest.raises(tg.ArgumentError, match="Pick one"):
        runs.best()
    with pytest.raises(ZeroDivisionError):
        runs.failures.best()


def test_runs_group_and_print():
    runs = tg.sweep(lambda lr, seed: lr * seed, {"lr": [0.5, 2], "seed": [1, 3]}, workers=0)
    assert {lr: part.values for lr, part in runs.grouped("lr").items()} == {
        0.5: [0.5, 1.5],
        2: [2, 6],
    }
    assert str(runs[:2]) == "lr   seed  value\n0.5  1     0.5\n0.5  3     1.5"


@pytest.mark.parametrize(
    ("grid", "settings", "message"),
    [
        ({"rate": [1]}, {}, r"takes \(lr\), and the grid gives \['rate'\]"),
        ({"lr": []}, {}, "no values"),
        ([0.1, 0.2], {}, "needs a grid"),
        ({"lr": itertools.count()}, {}, "more than the 1,000,000"),
        ({"lr": range(2000), "seed": range(2000)}, {}, "4,000,000 runs"),
        ({"lr": [threading.Lock()]}, {}, "a copy of lr"),
        ({"lr": [1]}, {"workers": -1}, "workers must be"),
        ({"lr": [1]}, {"executor": 4}, "workers=N"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(grid, settings, message):
    with pytest.raises(tg.ArgumentError, match=message):
        tg.sweep(lambda lr: lr, grid, **settings)


@pytest.mark.skipif(os.name != "posix", reason="workers watch their parent only on POSIX")
def test_workers_end_when_the_sweep_is_killed():
    code = (
        "import time, tinygrad_rl as tg;"
        "tg.sweep(lambda: (print('running', flush=True), time.sleep(60)), {})"
    )
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], **streams) as parent:
        assert parent.stdout.readline() == b"running\n"
        parent.kill()
        assert parent.communicate(timeout=30)[0] == b""  # the pipe closes with its last writer


def test_a_sweep_of_histories_is_plotted_and_says_how_to_pick_the_best():
    def run(lr, seed):
        return History(loss=[lr, lr + seed])

    runs = tg.sweep(run, {"lr": [1, 2], "seed": [0, 2]}, workers=0)
    ax = tg.plots.learning_curves(runs.grouped("lr"))
    assert [list(line.get_ydata()) for line in ax.lines] == [[1, 2], [2, 3]]
    with pytest.raises(tg.ArgumentError, match=r"history.loss\[-1\]"):
        runs.best("loss")
