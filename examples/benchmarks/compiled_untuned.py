"""Shapes, layers and losses of many kinds, compiled against eager. Part of the compiled suite."""

import time

import numpy as np

import tinygrad_rl as tg
from examples.benchmarks.harness import assert_same, race
from tinygrad_rl import nn, optim


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def integers(high, *shape):
    return np.random.default_rng(1).integers(0, high, shape)


def training(model, params, loss, x, y, optimizer=optim.Adam, **settings):
    opt = optimizer(params, lr=1e-4)

    def step(x, y):
        value = loss(model(x), y)
        opt.minimize(value, **settings)
        return value

    return step, (x, y)


def regression(sizes, activation, batch, dtype=np.float32, **settings):
    net = nn.MLP(sizes, activation, dtype=dtype, rng=0)
    x, y = normal(batch, sizes[0], dtype=dtype), normal(batch, sizes[-1], dtype=dtype)
    return training(net, net.parameters(), nn.mse_loss, x, y, **settings)


def classifier(x, *layers):
    net = nn.Sequential(*layers)
    return training(net, net.parameters(), nn.cross_entropy, x, integers(10, len(x)))


def convolutions():
    return classifier(
        normal(16, 1, 28, 28),
        *(nn.Conv2d(1, 8, 3, rng=0), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, rng=1), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 10, rng=2)),
    )


def attention():
    layers = [nn.Linear(48, 48, rng=k) for k in range(3)]

    def model(x):
        q, k, v = (layer(x) for layer in layers)
        return tg.softmax(q @ k.mT / 7) @ v

    params = [p for layer in layers for p in layer.parameters()]
    return training(model, params, nn.mse_loss, normal(8, 30, 48), normal(8, 30, 48))


def recurrent():
    cell = nn.Linear(27, 24, rng=0)

    def model(sequence):
        h = np.zeros((5, 24), np.float32)
        for x in sequence:
            h = np.tanh(cell(np.concatenate([x, h], axis=1)))
        return h

    return training(model, cell.parameters(), nn.mse_loss, normal(20, 5, 3), normal(5, 24))


def scalar_graph():
    weights = [tg.Parameter(w) for w in normal(41, dtype=float)]

    def model(x):
        w = iter(weights)
        for width in (4, 4, 1):
            x = [np.tanh(sum((next(w) * a for a in x), next(w))) for _ in range(width)]
        return x[0]

    return training(model, weights, lambda a, b: (a - b) ** 2, [2.0, 3.0, -1.0], 1.0, optim.SGD)


def linear_system():
    a = tg.Parameter(normal(12, 12, dtype=float) + 6 * np.eye(12))
    x = normal(12, 3, dtype=float)
    return training(lambda b: np.cumsum(np.linalg.solve(a, b), axis=0), [a], nn.l1_loss, x, -x)


def acting():
    net = nn.MLP([8, 128, 128, 4], rng=0)
    return (lambda observation: net(observation).max()), (normal(8),)


def one_large_function():
    return (lambda x: np.log1p(np.exp(x)).sum(axis=0)), (tg.Tensor(normal(1000, 1000)),)


def one_numpy_call():
    return np.sin, (tg.Tensor(normal(1000, 1000)),)


WORK = {
    "tanh 17-33-9-5, batch 7": lambda: regression([17, 33, 9, 5], "tanh", 7),
    "tanh 3-300-300-1, batch 1000": lambda: regression([3, 300, 300, 1], "tanh", 1000),
    "softplus 100-200-50, batch 100, float64": lambda: regression(
        [100, 200, 50], "softplus", 100, np.float64
    ),
    "sine 2-64-64-1, batch 512": lambda: regression([2, 64, 64, 1], np.sin, 512),
    "sigmoid 2-3-1, batch 50,000": lambda: regression([2, 3, 1], "sigmoid", 50_000),
    "ReLU 2000-1000-1, batch 1": lambda: regression([2000, 1000, 1], "relu", 1),
    "ReLU 1024-1024-1024, batch 8, SGD": lambda: regression(
        [1024] * 3, "relu", 8, optimizer=optim.SGD
    ),
    "12 leaky layers of 40, RMSprop, clipped": lambda: regression(
        [40] * 13, "leaky_relu", 24, optimizer=optim.RMSprop, max_norm=1.0
    ),
    "LayerNorm, GELU and dropout, batch 96": lambda: classifier(
        normal(96, 50),
        *(nn.Linear(50, 150, rng=0), nn.LayerNorm(150), nn.GELU(), nn.Dropout(0.2, rng=0)),
        nn.Linear(150, 10, rng=1),
    ),
    "Embedding of 5,000 × 32, batch 64 × 6": lambda: classifier(
        integers(5000, 64, 6),
        nn.Embedding(5000, 32, rng=0),
        nn.Flatten(),
        nn.Linear(192, 10, rng=1),
    ),
    "100 radial basis functions, batch 200": lambda: classifier(
        normal(200, 6), nn.RBF(6, 100, rng=0), nn.Linear(100, 10, rng=1)
    ),
    "Two convolutions with pooling, 16 × 28 × 28": convolutions,
    "Self-attention, 8 × 30 × 48": attention,
    "Recurrent cell over 20 steps": recurrent,
    "Scalar graph, 3-4-4-1": scalar_graph,
    "solve and cumsum, which stay NumPy calls": linear_system,
    "Acting: 8-128-128-4 on one observation": acting,
    "log1p(exp(x)) of a million elements": one_large_function,
    "sin of a million elements, which is one NumPy call": one_numpy_call,
}


def compare(name):
    (eager, batch), (step, _) = WORK[name](), WORK[name]()
    compiled = tg.jit(step)
    for _ in range(3):
        assert_same(compiled(*batch).data, eager(*batch).data, 1e-3)
    return race(name, lambda: compiled(*batch), "eager", lambda: eager(*batch), target=1, rounds=9)


def against_eager():
    return map(compare, WORK)


def reinforce(wrap):
    """Return the time of 150 updates on episodes of different lengths, and the last loss."""
    net = nn.MLP([4, 64, 2], rng=0)
    opt = optim.Adam(net.parameters(), lr=1e-3)

    def update(states, actions, returns):
        chosen = tg.log_softmax(net(states))[np.arange(len(actions)), actions]
        loss = -(chosen * returns).mean()
        opt.minimize(loss)
        return loss

    lengths = np.random.default_rng(0).permutation(np.arange(10, 160))
    episodes = [(normal(n, 4), integers(2, n), normal(n)) for n in lengths]
    start, step = time.perf_counter(), wrap(update)
    losses = [step(*episode).item() for episode in episodes]
    return time.perf_counter() - start, losses[-1]
