"""What ``tg.watch`` costs: the same run with it and without."""

import contextlib
from functools import partial

import numpy as np

import tinygrad_rl as tg
from examples.benchmarks.harness import race
from tinygrad_rl import nn, optim, rl

#: Watching is to add at most a tenth.
TARGET = 0.91


def loop(sizes, batch, steps, how):
    net = nn.MLP(sizes, "tanh", rng=0)
    opt, start = optim.Adam(net.parameters()), net.state_dict()
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(batch, n)).astype(np.float32) for n in (sizes[0], sizes[-1]))

    def step(x, y):
        opt.minimize(nn.mse_loss(net(x), y))

    step = tg.jit(step) if how in ("compiled", "scan") else step
    rows = [np.repeat(a[None], steps, 0) for a in (x, y)] if how == "scan" else []

    def run(watched):
        net.load_state_dict(start)
        with tg.watch(net, opt) if watched else contextlib.nullcontext():
            if how == "fit":
                tg.fit(net, x, y, opt, epochs=steps, progress=False)
            elif how == "scan":
                step.scan(*rows)
            else:
                for _ in range(steps):
                    step(x, y)

    return f"{'-'.join(map(str, sizes))}, batch {batch}, {how}, {steps:,} steps", run


def cartpole(watched):
    agent = rl.DQN("CartPole-v1", seed=0)
    with tg.watch(agent) if watched else contextlib.nullcontext():
        agent.learn(10_000)


def rows():
    for work, run in (
        loop([2, 4, 1], 4, 10_000, "eager"),
        loop([4, 64, 64, 2], 32, 5000, "eager"),
        loop([784, 256, 10], 64, 1000, "eager"),
        loop([2, 4, 1], 4, 400_000, "compiled"),
        loop([2, 4, 1], 4, 800_000, "scan"),
        loop([4, 64, 64, 2], 32, 5000, "compiled"),
        loop([4, 64, 64, 2], 32, 50_000, "compiled"),
        loop([4, 64, 64, 2], 32, 50_000, "fit"),
        ("DQN on CartPole, 10,000 steps", cartpole),
    ):
        watched, plain = partial(run, True), partial(run, False)
        yield race(work, watched, "unwatched", plain, target=TARGET, rounds=5)
