"""Batch norm, sequence layers, exact GELU, distributions and parameter groups, beside PyTorch.

A layer's row is a forward and a backward pass, with the gradient of its input. Ours is eager, and
the note gives the ratio under ``tg.jit``.
"""

import numpy as np
import torch

import tinygrad_rl as tg
from examples.benchmarks.harness import Row, assert_same, race, time_each
from examples.benchmarks.layers import NETWORKS, ROUNDS, normal, with_gradients
from tinygrad_rl import nn, optim

LAYERS = [
    ("BatchNorm1d", (32,), (8, 32)),
    ("BatchNorm1d", (512,), (256, 512)),
    ("BatchNorm2d", (4,), (2, 4, 8, 8)),
    ("BatchNorm2d", (16,), (32, 16, 28, 28)),
    ("Conv1d", (2, 4, 3), (1, 2, 32)),
    ("Conv1d", (32, 64, 5, 1, 2), (32, 32, 256)),
    ("LSTM", (8, 16), (10, 4, 8)),
    ("LSTM", (64, 128), (100, 32, 64)),
    ("GRU", (8, 16), (10, 4, 8)),
    ("GRU", (64, 128), (100, 32, 64)),
    ("MultiheadAttention", (16, 2), (8, 2, 16)),
    ("MultiheadAttention", (128, 4), (64, 16, 128)),
    ("GELU", ("none",), (8, 32)),
    ("GELU", ("none",), (256, 512)),
]


def beside(work, ours, params, theirs, twin_params, x, target=0.8):
    """Time two functions of x, from the values to the gradients of x and the Parameters."""
    twin_x = torch.tensor(x, requires_grad=True)
    cotangent = np.asarray(normal(*theirs(twin_x).shape), x.dtype)
    twin_cotangent = torch.tensor(cotangent)

    def passes(function, x, params, cotangent):
        for leaf in (x, *params):
            leaf.grad = None
        y = function(x)
        y.backward(cotangent)
        return y.detach(), x.grad  # or jit would leave out what only y needs

    leaf = tg.Parameter(x)
    runs = (
        lambda: passes(theirs, twin_x, twin_params, twin_cotangent),
        lambda: passes(ours, leaf, params, cotangent),
        tg.jit(lambda: passes(ours, leaf, params, cotangent)),
    )
    for run in runs[1:]:
        for mine, twin in zip(run(), runs[0](), strict=True):
            assert_same(tg.Tensor(mine).data, twin, 1e-3)
    peer, eager, compiled = time_each(*runs, rounds=ROUNDS)
    work = f"{work} on {'×'.join(map(str, x.shape))}"
    return Row(work, eager, "PyTorch", peer, target, f"compiled: {peer / compiled:.2f}×")


def layer(name, settings, shape):
    theirs = getattr(torch.nn, name)(*settings)
    attends = name == "MultiheadAttention"
    ours = nn.from_torch(theirs, (normal(*shape),) * (3 if attends else 1))

    def output_of(module):
        if attends:
            return lambda x: module(x, x, x, need_weights=False)[0]
        return (lambda x: module(x)[0]) if name in ("LSTM", "GRU") else module

    sides = [part for m in (ours, theirs) for part in (output_of(m), list(m.parameters()))]
    return beside(f"{name}({', '.join(map(str, settings))})", *sides, normal(*shape))


def distribution(name, shape):
    """Time ``log_prob`` and ``entropy``. Both sides check their arguments."""
    value = normal(*shape) if name == "Normal" else np.arange(shape[0]) % shape[1]

    def objective(library, value, exp):
        def function(x):
            p = (
                library.Normal(x, exp(0.1 * x))
                if name == "Normal"
                else library.Categorical(logits=x)
            )
            return p.log_prob(value) + p.entropy()

        return function

    ours = objective(nn.distributions, value, np.exp)
    theirs = objective(torch.distributions, torch.tensor(value), torch.exp)
    return beside(name, ours, [], theirs, [], normal(*shape))


def groups(sizes):
    def grouped(params):
        return [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.0}]

    params, twins = with_gradients(sizes)
    ours, theirs = optim.AdamW(grouped(params)), torch.optim.AdamW(grouped(twins), fused=True)
    ours.step()
    theirs.step()
    assert_same(params[0].data, twins[0].detach())
    work = f"AdamW with two groups, {'-'.join(map(str, sizes))}"
    return race(work, ours.step, "PyTorch", theirs.step, target=0.8, rounds=ROUNDS)


def converted(width, shape):
    theirs = torch.nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True)
    ours, work = nn.from_torch(theirs, normal(*shape)), "TransformerEncoderLayer by `from_torch`"
    return beside(work, ours, ours.parameters(), theirs, list(theirs.parameters()), normal(*shape))


def rows():
    torch.set_num_threads(1)
    yield from (layer(*case) for case in LAYERS)
    for name in ("Categorical", "Normal"):
        yield from (distribution(name, shape) for shape in ((32, 4), (1024, 128)))
    yield from map(groups, NETWORKS)
    yield from (converted(shape[-1], shape) for shape in ((2, 8, 16), (16, 64, 64)))
