"""fit, save and load beside PyTorch, and sweep beside the standard process pool."""

import functools
import itertools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tinygrad_rl as tg
from examples.benchmarks.harness import assert_same, race
from tinygrad_rl import nn, optim

# sizes, examples, batch size, epochs
FITS = [
    ([2, 4, 2], 4, 4, 500),
    ([8, 3, 8], 8, 1, 100),
    ([64, 64, 10], 1344, 32, 5),
    ([784, 512, 512, 10], 2048, 256, 1),
]


def twins(sizes):
    """Return our network and PyTorch's, with the same weights."""
    import torch

    ours, layers = nn.MLP(sizes, rng=0), []
    for layer in ours.layers:
        layers += [twin := torch.nn.Linear(*layer.weight.shape), torch.nn.ReLU()]
        twin.weight.data = torch.tensor(layer.weight.data.T.copy())
        twin.bias.data = torch.tensor(layer.bias.data)
    return ours, torch.nn.Sequential(*layers[:-1])


def fit_row(sizes, examples, batch_size, epochs, jit):
    import torch

    rng = np.random.default_rng(0)
    x, y = rng.random((examples, sizes[0]), np.float32), rng.integers(sizes[-1], size=examples)
    (net, twin), torch_x, torch_y = twins(sizes), torch.tensor(x), torch.tensor(y)
    start = net.state_dict()
    twin_start = {name: value.clone() for name, value in twin.state_dict().items()}

    def ours(epochs=epochs, shuffle=True):
        net.load_state_dict(start)
        settings = {"batch_size": batch_size, "epochs": epochs, "shuffle": shuffle, "jit": jit}
        return tg.fit(net, x, y, optim.Adam(net.parameters()), nn.cross_entropy, **settings).loss

    def theirs(epochs=epochs, shuffle=True):
        """The usual loop, indexing tensors, which is much quicker than a DataLoader."""
        twin.load_state_dict(twin_start)
        opt, history = torch.optim.Adam(twin.parameters(), fused=True), []
        for _ in range(epochs):
            total = 0.0
            for rows in (torch.randperm if shuffle else torch.arange)(examples).split(batch_size):
                opt.zero_grad()
                loss = torch.nn.functional.cross_entropy(twin(torch_x[rows]), torch_y[rows])
                loss.backward()
                opt.step()
                total += loss.item() * len(rows)
            history.append(total / examples)
        return history

    assert_same(ours(2, shuffle=False), theirs(2, shuffle=False), tolerance=1e-3)
    steps = epochs * examples // batch_size
    name = f"{'-'.join(map(str, sizes))}, batch {batch_size}, {steps:,} steps"
    how = "compiled (traced anew, code from the cache)" if jit else "eager"
    return race(f"`fit` {name}, {how}", ours, "PyTorch", theirs, rounds=5)


def file_rows(sizes, folder):
    import torch

    net, twin = twins(sizes)
    path, twin_path, draft = (Path(folder, name) for name in ("ours", "theirs", "draft"))

    def save():
        tg.save(net, path)

    def their_save():
        torch.save(twin.state_dict(), twin_path)

    def their_atomic_save():
        with draft.open("wb") as file:
            torch.save(twin.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(twin_path)

    def their_load():
        twin.load_state_dict(torch.load(twin_path, weights_only=True))

    name = "-".join(map(str, sizes))
    yield race(f"`save` {name}", save, "PyTorch, with fsync and rename", their_atomic_save)
    yield race(f"`save` {name}", save, "PyTorch, not atomic", their_save)
    yield race(f"`load` {name}", lambda: tg.load(path, into=net), "PyTorch", their_load)
    assert_same(net.layers[0].weight.data.T, twin[0].weight.detach().numpy())


def restart(seed, epochs):
    net, x = nn.MLP([8, 3, 8], "sigmoid", rng=seed), np.eye(8)
    return tg.fit(net, x, x, optim.SGD(net.parameters(), 0.3), epochs=epochs).loss[-1]


def sweep_row(runs, epochs):
    function = functools.partial(restart, epochs=epochs)

    def ours():
        return tg.sweep(function, {"seed": range(runs)}, workers=2).values

    def theirs():
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            return list(pool.map(function, range(runs)))

    assert_same(ours(), theirs())
    work = f"`sweep`, {runs} runs of {epochs} steps, starting 2 workers"
    return race(work, ours, "ProcessPoolExecutor (spawn)", theirs, rounds=3)


def rows():
    for sizes, examples, batch_size, epochs in FITS:
        yield fit_row(sizes, examples, batch_size, epochs, jit=False)
        yield fit_row(sizes, examples, batch_size, 5 * epochs, jit=True)
    with tempfile.TemporaryDirectory() as folder:
        shapes = [[4, 32, 2], [784, 512, 512, 10], [2048, 2048, 2048, 2048]]
        yield from itertools.chain.from_iterable(file_rows(sizes, folder) for sizes in shapes)
    yield sweep_row(8, 500)
    yield sweep_row(500, 2)
