"""Each public feature at a usual size and at ten times that, and memory over a million steps."""

import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

import tinygrad_rl as tg
from examples.benchmarks.harness import Row, time_each
from tinygrad_rl import nn, optim, rl, testing

RNG = np.random.default_rng(0)


def batch_loss(n):
    net, x = nn.MLP([11, 48, 48, 3], "tanh", rng=0), RNG.normal(size=(n, 11))
    return net, lambda: nn.mse_loss(net(x), np.sin(x[:, :3]))


def deep_network(n, activation="tanh"):
    return nn.MLP([5, *[12] * n, 1], activation, rng=0)


def recurrence(n):
    def f(x):
        h = 0.0
        for row in x:
            h = np.tanh(0.5 * h + row)
        return h.sum()

    return f, RNG.normal(size=(n, 7))


def derivative(transform):
    def make(n, folder):
        f, x = recurrence(n)
        return lambda: transform(f, x)

    return make


def hessian(n, folder):
    x = RNG.normal(size=n)
    return lambda: tg.hessian(lambda x: np.sum(np.cumsum(np.sin(x)) ** 2))(x)


def on_batch(use):
    def make(n, folder):
        net, loss = batch_loss(n)
        return lambda: use(net, loss)

    return make


def on_depth(use, activation="tanh"):
    def make(n, folder):
        q = deep_network(n, activation)(np.ones(5))[0]
        return lambda: use(q)

    return make


def on_time_steps(use):
    def make(n, folder):
        w, h = tg.Parameter(RNG.normal(size=(7, 7)) / 4), np.zeros((4, 7))
        for x in RNG.normal(size=(n, 4, 7)):
            h = np.tanh(h @ w + x)
        return lambda: use(h.sum())

    return make


def slide_builds(n, folder):
    q = deep_network(n)(np.ones(5))[0]
    return lambda: tg.draw(q, "matrix").save_steps(folder / "steps.pdf")


def per_example(n, folder):
    net, x = nn.MLP([11, 48, 3], "tanh", rng=0), RNG.normal(size=(n, 11))
    each = tg.vmap(tg.grad(lambda net, x: nn.mse_loss(net(x), x[:3])), in_axes=(None, 0))
    return tg.no_grad()(lambda: each(net, x))


def compile_scan(n, folder):
    def f(x):
        return tg.scan(lambda h, row: (np.tanh(0.5 * h + row), None), np.zeros(7), x)[0].sum()

    return lambda: tg.jit(tg.grad(f))(RNG.normal(size=(n, 7)))


def functional_call(n, folder):
    net = deep_network(n)
    return lambda: nn.functional_call(net, net.state_dict(), np.ones(5))


def from_torch(n, folder):
    import torch

    layers = [torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(n)]
    return lambda: nn.from_torch(torch.nn.Sequential(*layers), torch.ones(3, 5, 16))


def check_backward(n, folder):
    def backward(dout, cache):
        return dout @ cache[1].T, cache[0].T @ dout

    x, w = RNG.normal(size=(n, 100)), RNG.normal(size=(100, 50))
    return lambda: tg.check_backward(lambda x, w: (x @ w, (x, w)), backward, x, w)


def check_module(n, folder):
    return lambda: testing.check_module(lambda: deep_network(n), (5,))


def watch(n, folder):
    net, x = deep_network(n), RNG.normal(size=(32, 5))
    opt = optim.Adam(net.parameters())

    def run():
        with tg.watch(net, opt):
            for _ in range(200):
                opt.minimize(nn.mse_loss(net(x), x[:, :1]))

    return run


def lab_request(view):
    """What Python does for the page after an edit: the picture, and then its steps."""

    def make(n, folder):
        net = nn.MLP([4, n, n, 2], "tanh", rng=0)
        session = tg.lab(lambda: net(np.ones(4))[0], view, show=False).session
        requests = {"do": "edit", "name": "w_111", "text": "0.5"}, {"do": "steps"}
        return lambda: list(map(session.answer, requests))

    return make


def prioritized(n, folder):
    def run():
        rl.DQN("Acrobot-v1", replay=rl.PrioritizedReplay(n)).learn(n)

    return run


def vector(n, folder):
    return lambda: rl.DQN(gymnasium.make_vec("CartPole-v1", 4, "sync")).learn(n)


def scan(n, folder):
    net = nn.MLP([11, 48, 3], "tanh", rng=0)
    opt, x = optim.RMSprop(net.parameters(), 1e-3), RNG.normal(size=(n, 11))
    step = tg.jit(lambda x: opt.minimize(nn.mse_loss(net(x), x[:3])))
    return lambda: step.scan(x)


def fit(n, folder):
    net, x = nn.MLP([11, 48, 3], rng=0), RNG.normal(size=(n, 11))
    opt = optim.AdamW(net.parameters())
    return lambda: tg.fit(net, x, x[:, :3], opt, batch_size=50, epochs=5, progress=False)


def save_and_load(n, folder):
    net = nn.Linear(n // 100, 100)
    return lambda: (tg.save(net, folder / "net"), tg.load(folder / "net", into=net))


def plot(n, folder):
    from matplotlib.figure import Figure

    values = RNG.random(n).cumsum()
    return lambda: tg.plots.learning_curves(values, ax=Figure().subplots()).figure.savefig(
        folder / "curve.png"
    )


def returns(n, folder):
    rewards, values = RNG.normal(size=(2, n))
    return lambda: rl.lambda_return(rewards, values, rewards > 2, trace_decay=0.9)


def online(n, folder):
    def run():
        q = rl.QTable(500, 6)
        learner = rl.SarsaLearner(q, optim.SGD(q.parameters(), 0.1), trace_decay=0.5)
        rl.OnlineAgent("Taxi-v4", learner).learn(n)

    return run


def command(text):
    def make(n, folder):
        words = [word.format(n=n, folder=folder) for word in text.split()]
        return lambda: subprocess.run(
            [sys.executable, "-m", "tinygrad_rl", *words], check=True, capture_output=True
        )

    return make


#: What is timed, with {} for its size; the usual size; and what makes the call for a size.
FEATURES = [
    ("`grad`, a recurrence of {} steps", 300, derivative(lambda f, x: tg.grad(f)(x))),
    ("`jvp`, the same, {} steps", 300, derivative(lambda f, x: tg.jvp(f, x, x))),
    ("`hessian` of {} inputs (its size is n²)", 30, hessian),
    ("`vmap` of `grad`, {} examples", 1_000, per_example),
    ("Compiling `grad` of `tg.scan`, {} steps", 1_000, compile_scan),
    ("`functional_call`, {} layers", 20, functional_call),
    ("`from_torch`, {} transformer blocks", 2, from_torch),
    ("`check_grad`, batch {}", 50, on_batch(lambda net, loss: tg.check_grad(loss, wrt=net))),
    ("`check_backward`, batch {}", 100, check_backward),
    ("`check_module`, {} layers", 2, check_module),
    ("`check_op`, {} examples", 50, lambda n, _: lambda: testing.check_op(np.sin, max_examples=n)),
    ("`diagnose`, batch {}", 500, on_batch(lambda net, loss: tg.diagnose(loss))),
    ("`watch`, 200 steps of {} layers", 6, watch),
    ("`explain`, batch {}", 50, on_batch(lambda net, loss: tg.explain(loss(), "w_111").text())),
    ("`explain` as LaTeX, {} layers", 6, on_depth(lambda q: tg.explain(q, "w_111").latex())),
    (
        "`explain_step`, batch {}",
        50,
        on_batch(lambda net, loss: tg.explain_step(loss(), optim.Adam(net.parameters())).text()),
    ),
    ("Matrix form, batch {}", 500, on_batch(lambda net, loss: tg.explain(loss()).text())),
    ("Matrix form, {} ReLU layers", 10, on_depth(lambda q: tg.explain(q).text(), "relu")),
    ("Matrix form, {} time steps", 30, on_time_steps(lambda loss: tg.explain(loss).text())),
    ("`d.code()`, {} time steps", 30, on_time_steps(lambda loss: tg.explain(loss).code())),
    (
        "Nielsen's notation, {} layers",
        10,
        on_depth(lambda q: tg.explain(q, notation="nielsen").html()),
    ),
    (
        "An exercise, {} layers",
        6,
        on_depth(lambda q: tg.explain(q, "w_111").without_answers().latex()),
    ),
    ("`draw` matrices, {} time steps", 30, on_time_steps(lambda y: tg.draw(y, "matrix").svg())),
    ("`draw` operations, {} layers", 6, on_depth(lambda q: tg.draw(q).svg())),
    ("`draw` neurons, {} layers", 6, on_depth(lambda q: tg.draw(q, "neurons").svg())),
    ("The stepper page, {} layers", 6, on_depth(lambda q: tg.draw(q, "neurons").html())),
    ("`save_steps` as PDF, {} layers", 2, slide_builds),
    ("An edit in the lab's neuron view, width {}", 64, lab_request("neurons")),
    ("An edit in the lab's matrix view, width {}", 64, lab_request("matrix")),
    ("`scan` over {} rows", 10_000, scan),
    ("`fit`, {} examples", 5_000, fit),
    ("`save` and `load`, {} weights", 500_000, save_and_load),
    ("`plots.learning_curves`, {} points", 10_000, plot),
    ("`lambda_return`, {} steps", 1_000, returns),
    ("SARSA(λ) on Taxi, {} steps", 5_000, online),
    ("DQN on Acrobot, {} steps", 5_000, lambda n, _: lambda: rl.DQN("Acrobot-v1").learn(n)),
    ("The same with prioritized replay, {} steps", 5_000, prioritized),
    ("DQN on four CartPoles at once, {} steps", 3_000, vector),
    ("`StreamQ`, {} steps", 3_000, lambda n, _: lambda: rl.StreamQ("Acrobot-v1").learn(n)),
    ("`tinygrad-rl explain`, width {}", 40, command("explain --layers 6,{n},{n},2")),
    (
        "`tinygrad-rl explain --draw`, width {}",
        40,
        command("explain --layers 6,{n},{n},2 --draw {folder}/q.png"),
    ),
    ("`tinygrad-rl explain --matrix`, width {}", 40, command("explain --layers 6,{n},2 --matrix")),
    (
        "`tinygrad-rl exercise`, {} variants",
        10,
        command("exercise --variants {n} --out {folder}/quiz --overwrite"),
    ),
    (
        "`tinygrad-rl lab --save`, {} updates",
        2_000,
        command("lab --save {folder}/lab.html --updates {n}"),
    ),
    (
        "`tinygrad-rl train`, {} steps",
        5_000,
        command("train CartPole-v1 --steps {n} --out {folder}/run --overwrite"),
    ),
    ("`tinygrad-rl eval`, {} episodes", 20, command("eval {folder}/run --episodes {n}")),
]


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def million_steps(label, compile_step):
    net = nn.MLP([4, 16, 1], "tanh", rng=0)
    opt, states = optim.Adam(net.parameters()), RNG.normal(size=(1000, 4)).astype(np.float32)
    step = compile_step(lambda s: opt.minimize(nn.mse_loss(net(s), s[:1])))

    def thousand():
        for s in states:
            step(s)

    thousand()
    before = resident_megabytes()
    for _ in range(1000):
        thousand()
    note = f"resident memory changed by {resident_megabytes() - before:+.1f} MB"
    return Row(f"One of a million {label} steps", time_each(thousand)[0] / 1000, note=note)


def processor_seconds(call):
    """Return the least of a few quick calls, or one slow one. A command's own process counts."""

    def now():
        return time.process_time() + sum(os.times()[2:4])

    times = []
    while sum(times) < 0.3 and len(times) < 5:
        gc.collect()
        start = now()
        call()
        times.append(now() - start)
    return min(times)


def rows():
    with tempfile.TemporaryDirectory() as folder:
        for work, size, make in FEATURES:
            calls = [make(n, Path(folder)) for n in (size, 10 * size)]
            calls[0]()  # imports and caches warm up
            usual, larger = map(processor_seconds, calls)
            note = f"at ten times the size, {larger / usual:.1f} times as long"
            yield Row(work.format(f"{size:,}"), usual, note=note)
    if sys.platform == "linux":
        yield million_steps("eager", lambda step: step)
        yield million_steps("compiled", tg.jit)
