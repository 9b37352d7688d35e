"""Each layer, loss and optimizer, small and large, and a whole DQN update, beside PyTorch."""

import copy

import numpy as np
import torch
from torch.nn import functional

import tinygrad_rl as tg
from examples.benchmarks.eager import race_steps, torch_step, torch_twin
from examples.benchmarks.harness import assert_same, race
from tinygrad_rl import nn, optim, rl

RNG = np.random.default_rng(0)
ROUNDS = 9


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def dqn_update():
    net = nn.MLP([4, 64, 64, 2], "relu", rng=0)
    twin = torch_twin(net, torch.nn.ReLU)
    frozen, twin_frozen = copy.deepcopy(net), copy.deepcopy(twin)
    opt, twin_opt = optim.Adam(net.parameters()), torch.optim.Adam(twin.parameters(), fused=True)
    rows, a, done = np.arange(32), RNG.integers(2, size=32), RNG.random(32) < 0.1
    s, r, s_next = normal(32, 4), normal(32), normal(32, 4)
    twin_s, twin_r, twin_next = map(torch.tensor, (s, r, s_next))
    twin_a, twin_going = torch.tensor(a[:, None]), torch.tensor(~done, dtype=torch.float32)

    def ours():
        with tg.no_grad():
            target = rl.q_target(r, frozen(s_next), done, discount=0.99)
        opt.minimize(nn.huber_loss(net(s)[rows, a], target))

    def theirs():
        with torch.no_grad():
            target = twin_r + 0.99 * twin_going * twin_frozen(twin_next).amax(1)
        torch_step(twin_opt, functional.huber_loss(twin(twin_s).gather(1, twin_a)[:, 0], target))

    return race_steps("DQN update, 4-64-64-2, batch 32", ours, net, theirs, twin, 1.8)


class TorchRBF(torch.nn.Module):
    def __init__(self, inputs, units):
        super().__init__()
        self.centers = torch.nn.Parameter(torch.empty(units, inputs))
        self.widths = torch.nn.Parameter(torch.empty(units))

    def forward(self, x):
        return torch.exp(torch.cdist(x, self.centers).square() * (-0.5 / self.widths.square()))


def layer(name, sizes, shape):
    """Time the forward and backward pass of a layer, with the gradient of its input."""
    ours = getattr(nn, name)(*sizes)
    theirs = TorchRBF(*sizes) if name == "RBF" else getattr(torch.nn, name)(*sizes)
    for mine, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        twin.data = torch.tensor((mine.data.T if name == "Linear" else mine.data).copy())
    tracked = name != "Embedding"
    data = normal(*shape) if tracked else RNG.integers(sizes[0], size=shape)
    x, twin_x = tg.Tensor(data, tracked), torch.tensor(data, requires_grad=tracked)
    cotangent = normal(*ours(x).shape)
    twin_cotangent = torch.tensor(cotangent)
    leaves, twin_leaves = [x, *ours.parameters()], [twin_x, *theirs.parameters()]

    def passes(module, x, cotangent, leaves):
        for leaf in leaves:
            leaf.grad = None
        y = module(x)
        y.backward(cotangent)
        return y

    runs = (
        lambda: passes(ours, x, cotangent, leaves),
        lambda: passes(theirs, twin_x, twin_cotangent, twin_leaves),
    )
    y, twin_y = (run() for run in runs)
    if name != "Dropout":  # the two draw different masks
        assert_same(y.data, twin_y.detach(), 1e-3)
        assert_same(leaves[not tracked].grad, twin_leaves[not tracked].grad, 1e-3)
    work = f"{name}({', '.join(map(str, sizes))}) on {'×'.join(map(str, shape))}"
    return race(work, runs[0], "PyTorch", runs[1], target=0.8, rounds=ROUNDS)


def torch_half_sse(prediction, target):
    return 0.5 * functional.mse_loss(prediction, target, reduction="sum")


def loss(name, shape):
    """Time a loss and its gradient."""
    ours, theirs = getattr(nn, name), getattr(functional, name, torch_half_sse)
    target = RNG.random(shape, np.float32)
    if name == "cross_entropy":
        target = RNG.integers(shape[1], size=shape[0])
    x = tg.Tensor(normal(*shape), requires_grad=True)
    twin_x, twin_target = torch.tensor(x.data, requires_grad=True), torch.tensor(target)

    def passes(function, x, target):
        x.grad = None
        value = function(x, target)
        value.backward()
        return value.item()

    runs = lambda: passes(ours, x, target), lambda: passes(theirs, twin_x, twin_target)
    assert_same(runs[0](), runs[1]())
    assert_same(x.grad, twin_x.grad)
    return race(
        f"{name} on {shape[0]}×{shape[1]}", runs[0], "PyTorch", runs[1], target=0.8, rounds=ROUNDS
    )


def with_gradients(sizes):
    params = nn.MLP(sizes, rng=0).parameters()
    twins = [torch.tensor(p.data, requires_grad=True) for p in params]
    for p, twin in zip(params, twins, strict=True):
        p.grad = normal(*p.shape)
        twin.grad = torch.tensor(p.grad)
    return params, twins


def optimizer(name, settings, sizes):
    """Time ``step``. PyTorch's is fused, but for RMSprop, which has only a ``foreach`` form."""
    params, twins = with_gradients(sizes)
    ours = getattr(optim, name)(params, lr=1e-3, **settings)
    best = {"foreach" if name == "RMSprop" else "fused": True}
    theirs = getattr(torch.optim, name)(twins, lr=1e-3, **settings, **best)
    for _ in range(3):
        ours.step()
        theirs.step()
    assert_same(params[0].data, twins[0].detach())
    work = f"{' with '.join([name, *settings])}, {'-'.join(map(str, sizes))}"
    return race(work, ours.step, "PyTorch", theirs.step, target=0.8, rounds=ROUNDS)


def clipping(sizes):
    """Time a clip that has to scale: the limit shrinks a little with every call."""
    params, twins = with_gradients(sizes)
    limits = [1.0, 1.0]

    def clip(side, function, parameters):
        limits[side] *= 0.99999
        return function(parameters, limits[side])

    runs = (
        lambda: clip(0, optim.clip_grad_norm_, params),
        lambda: clip(1, torch.nn.utils.clip_grad_norm_, twins),
    )
    assert_same(runs[0](), runs[1]())
    work = f"clip_grad_norm_, {'-'.join(map(str, sizes))}"
    return race(work, runs[0], "PyTorch", runs[1], target=0.8, rounds=ROUNDS)


LAYERS = [
    ("Linear", (16, 32), (8, 16)),
    ("Linear", (784, 512), (256, 784)),
    ("RBF", (2, 16), (8, 2)),
    ("RBF", (64, 512), (256, 64)),
    ("LayerNorm", (32,), (8, 32)),
    ("LayerNorm", (512,), (256, 512)),
    ("Embedding", (64, 16), (8,)),
    ("Embedding", (10_000, 128), (64, 64)),
    ("Dropout", (0.2,), (8, 32)),
    ("Dropout", (0.2,), (256, 512)),
    ("Conv2d", (1, 4, 3), (1, 1, 8, 8)),
    ("Conv2d", (16, 32, 3, 1, 1), (32, 16, 28, 28)),
    ("Conv2d", (4, 32, 8, 4), (32, 4, 84, 84)),
    *[
        (name, (2,), shape)
        for name in ("MaxPool2d", "AvgPool2d")
        for shape in ((1, 4, 8, 8), (32, 16, 28, 28))
    ],
    *[
        (name, (), shape)
        for name in ("ReLU", "LeakyReLU", "Sigmoid", "Tanh")
        for shape in ((8, 32), (256, 512))
    ],
]
LOSSES = [
    "half_sse_loss",
    "mse_loss",
    "huber_loss",
    "cross_entropy",
    "binary_cross_entropy_with_logits",
]
OPTIMIZERS = [("SGD", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {}), ("Adam", {}), ("AdamW", {})]
NETWORKS = [(4, 64, 64, 2), (784, 512, 512, 10)]


def rows():
    torch.set_num_threads(1)
    yield dqn_update()
    yield from (layer(*case) for case in LAYERS)
    yield from (loss(name, shape) for name in LOSSES for shape in ((32, 10), (256, 1000)))
    yield from (optimizer(*case, sizes) for case in OPTIMIZERS for sizes in NETWORKS)
    yield from map(clipping, NETWORKS)
