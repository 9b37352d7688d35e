"""Large steps run in parts, on any number of threads, with the same result."""

import concurrent.futures
import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import threadpoolctl

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, check, normal, state_of
from tinygrad_rl import nn, optim
from tinygrad_rl.compiler.runtime import threads


def images():
    layers = nn.Conv2d(3, 8, 3, padding=1, rng=0), nn.ReLU(), nn.MaxPool2d(2)
    layers += nn.Conv2d(8, 20, 3, rng=1), nn.BatchNorm2d(20), nn.Flatten(), nn.Linear(720, 5, rng=2)
    net = nn.Sequential(*layers)
    return net, net.parameters(), (79, 3, 16, 16)


def attention():
    layer, norm = nn.MultiheadAttention(32, 2, batch_first=True, rng=0), nn.LayerNorm(32)
    params = [*layer.parameters(), *norm.parameters()]
    return lambda x: norm(layer(x, x, x, is_causal=True)[0]).mean(1), params, (40, 50, 32)


def recurrent():
    layer = nn.LSTM(40, 48, rng=0)
    return lambda x: layer(x)[0][-1], layer.parameters(), (70, 24, 40)


def dense():
    net = nn.MLP([60, 100, 5], rng=0)
    return net, net.parameters(), (4096, 60)


def training(model, wrap=tg.jit):
    """Return the step, and a function that takes three and returns all that they have changed."""
    forward, params, shape = model()
    opt, x = optim.SGD(params, lr=0.01, momentum=0.5), normal(*shape, dtype=np.float32)

    @wrap
    def step(x):
        y = forward(x)
        loss = nn.cross_entropy(y, np.arange(len(y)) % 5)
        opt.minimize(loss)
        return loss.data

    return step, lambda: ([step(x) for _ in range(3)], state_of(opt))


def trained(model=dense):
    return training(model)[1]()


def use(monkeypatch, count):
    monkeypatch.setattr(threads, "allowed", lambda: count)


@pytest.mark.parametrize("model", [images, attention, recurrent, dense])
def test_any_number_of_threads_gives_the_same_bits(model, monkeypatch):
    results = []
    for count in (1, 2, 3):
        use(monkeypatch, count)
        step, train = training(model)
        results.append(train())
        assert "in_parts(" in step.source
        np.testing.assert_equal(results[-1], results[0])
    assert_same(results[0], training(model, lambda step: step)[1](), 1e-4)


def test_a_small_step_is_not_split():
    step, train = training(lambda: (*dense()[:2], (128, 60)))
    train()
    assert "in_parts" not in step.source


@pytest.mark.usefixtures("in_parts")
def test_a_weight_is_not_updated_while_another_part_reads_it():
    start, x = normal(12, 12), normal(12, 12, seed=1)
    w = tg.Parameter(start)
    tg.jit(lambda x: w.assign(w.data - np.tanh(x @ w.data)))(x)
    assert_same(w.data, start - np.tanh(x @ start))


@pytest.mark.usefixtures("in_parts")
def test_source_in_parts_also_runs_as_python():
    def function(x, w):
        return np.tanh(x @ w).sum(0)

    x, w, names = normal(37, 3), normal(3, 4), {}
    exec(source := check(function, x, w).source, names)
    buffers = {name: np.zeros(999, dtype) for name, dtype in names["step"].__annotations__.items()}
    assert names["step"](**buffers | {"x": x.ravel(), "w": w.ravel()}) == 0
    assert "in_parts(" in source
    assert_same(buffers["result"][:4], function(x, w))


def test_several_python_threads_share_the_pool(monkeypatch):
    use(monkeypatch, 3)
    expected, runs = trained(), [training(dense)[1] for _ in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        for future in list(map(executor.submit, runs)):
            np.testing.assert_equal(future.result(), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_trains_as_its_parent_does(monkeypatch):
    use(monkeypatch, 3)
    expected = trained()
    with multiprocessing.get_context("fork").Pool(1) as child:
        np.testing.assert_equal(child.apply(trained), expected)
    np.testing.assert_equal(trained(), expected)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_ctrl_c_changes_no_weight_and_leaves_the_threads_usable(monkeypatch):
    use(monkeypatch, 3)
    expected, w, x = trained(), tg.Parameter(np.eye(64)), normal(8192, 64)

    def update(carry, _):
        return w.assign(np.tanh(x @ w.data).T @ x / 8192), carry

    forever = tg.jit(lambda: tg.scan(update, None, length=10**5))
    enter = threads.Pool.around

    def alarmed(pool, entry):  # so that the signal comes after compiling, however long that takes
        return enter(
            pool, lambda *ports: (signal.setitimer(signal.ITIMER_VIRTUAL, 0.05), entry(*ports))[1]
        )

    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threads.Pool, "around", alarmed)
            forever()
    finally:
        signal.signal(signal.SIGVTALRM, before)
    np.testing.assert_array_equal(w.data, np.eye(64))
    np.testing.assert_equal(trained(), expected)


def test_threads_start_only_when_allowed_and_let_python_exit():
    script = """if True:
        import numpy as np, psutil, tinygrad_rl as tg
        from tinygrad_rl.compiler.runtime import threads
        step, x, counts = tg.jit(lambda x: np.tanh(x * x) + x), np.ones(2**22, "f"), []
        for count in (1, 3, 2):
            threads.allowed = lambda: count
            step(x)
            counts.append(psutil.Process().num_threads())
        print(*np.diff(counts))
    """
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"2", b"0"]


@pytest.fixture
def six_cores(monkeypatch):
    for name in threads._LIMITS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(threads, "_cores_and_blas", lambda: (6, []))


@pytest.mark.usefixtures("six_cores")
@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
@pytest.mark.parametrize(
    ("text", "count"), [("1", 1), (" 3", 3), ("4,2", 4), ("64", 6), ("", 6), ("0", 6), ("all", 6)]
)
def test_the_usual_variables_limit_the_threads(name, text, count, monkeypatch):
    monkeypatch.setenv(name, text)
    assert threads.allowed() == count


@pytest.mark.usefixtures("six_cores")
def test_affinity_limits_the_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5})
    assert threads.allowed() == 2


def test_threadpoolctl_limits_the_threads(monkeypatch, request):
    if not (libraries := threads._cores_and_blas()[1]):
        pytest.skip("threadpoolctl does not know this BLAS")
    request.getfixturevalue("six_cores")
    monkeypatch.setattr(threads, "_cores_and_blas", lambda: (6, libraries))
    for count in (1, 2):
        with threadpoolctl.threadpool_limits(count):
            assert threads.allowed() == count
