"""Uncompiled steps beside micrograd and PyTorch, the cost of importing, and growth with depth."""

import gc
import subprocess
import sys
import tracemalloc

import micrograd.engine
import numpy as np
import torch

import tinygrad_rl as tg
from examples.benchmarks.harness import Row, assert_same, race, time_each
from tinygrad_rl import nn, optim, rl


def chain(x, w, length):
    y = x
    for _ in range(length // 2):
        y = y * w + x
    y.backward()
    return x.grad


def our_chain(length):
    return chain(tg.Tensor(0.5, requires_grad=True), tg.Tensor(0.3, requires_grad=True), length)


def scalar_chain(length=800):  # micrograd recurses, so it cannot go much deeper
    def theirs():
        return chain(micrograd.engine.Value(0.5), micrograd.engine.Value(0.3), length)

    assert_same(our_chain(length), theirs())
    work = "Scalar chain, forward and backward, an operation"
    return race(work, lambda: our_chain(length), "micrograd", theirs, target=0.9, per=length)


def torch_twin(net, activation):
    layers = []
    for ours in net.layers:
        layers += [torch.nn.Linear(*ours.weight.shape), activation()]
        layers[-2].weight.data = torch.tensor(ours.weight.data.T.copy())
        layers[-2].bias.data = torch.tensor(ours.bias.data)
    return torch.nn.Sequential(*layers[:-1])


def torch_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def race_steps(work, ours, net, theirs, twin, target):
    for _ in range(5):
        ours()
        theirs()
    assert_same(net.layers[0].weight.data.T, twin[0].weight.detach())
    return race(work, ours, "PyTorch", theirs, target=target)


def td_step():
    net = nn.MLP([4, 32, 1], "sigmoid", rng=0)
    twin = torch_twin(net, torch.nn.Sigmoid)
    opt = optim.SGD(net.parameters(), lr=0.01)
    twin_opt = torch.optim.SGD(twin.parameters(), lr=0.01, fused=True)
    s, s_next = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)
    twin_s, twin_next = torch.tensor(s), torch.tensor(s_next)

    def ours():
        with tg.no_grad():
            target = rl.td_target(1.0, net(s_next), False, discount=0.9)
        opt.minimize(rl.td_loss(net(s), target))

    def theirs():
        with torch.no_grad():
            target = 1.0 + 0.9 * twin(twin_next)
        torch_step(twin_opt, 0.5 * torch.nn.functional.mse_loss(twin(twin_s), target))

    return race_steps("TD step, 4-32-1", ours, net, theirs, twin, 2.25)


def large_step():
    net = nn.MLP([784, 512, 512, 10], "relu", rng=0)
    twin = torch_twin(net, torch.nn.ReLU)
    opt = optim.SGD(net.parameters(), lr=0.01)
    twin_opt = torch.optim.SGD(twin.parameters(), lr=0.01, fused=True)
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(256, 784)).astype(np.float32), rng.integers(10, size=256)
    twin_x, twin_labels = torch.tensor(x), torch.tensor(labels)

    def ours():
        opt.minimize(nn.cross_entropy(net(x), labels))

    def theirs():
        torch_step(twin_opt, torch.nn.functional.cross_entropy(twin(twin_x), twin_labels))

    return race_steps("Step, 784-512-512-10, batch 256", ours, net, theirs, twin, 0.9)


def import_time():
    def importing(module):
        return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)

    ours, numpys = importing("tinygrad_rl"), importing("numpy")
    return race("Start Python and import", ours, "NumPy alone", numpys, target=0.67)


def deep_chains():
    for length in (100_000, 1_000_000):
        tracemalloc.start()
        our_chain(length)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        (seconds,) = time_each(lambda length=length: our_chain(length), rounds=3)
        yield Row(f"Chain of {length:,} operations", seconds, note=f"peak {peak / 1e6:.0f} MB")


def rows():
    torch.set_num_threads(1)
    gc.freeze()  # or micrograd and we would pay for each collection of PyTorch's own objects
    yield from (measure() for measure in (scalar_chain, td_step, large_step, import_time))
    yield from deep_chains()
