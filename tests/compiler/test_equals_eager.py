"""Compiled equals eager: for every primitive, random graphs and networks, and every optimizer."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, check, normal, sampled, state_of, with_gradients
from tests.primitive_cases import CASES
from tinygrad_rl import nn, optim, testing
from tinygrad_rl.operation import PRIMITIVES

DTYPES = [np.float32, np.float64]


@sampled(5, 80)
@pytest.mark.parametrize("name", [x for x in PRIMITIVES if PRIMITIVES[x].kind != "random"])
def test_every_primitive_and_its_gradient(name, examples):
    @settings(max_examples=examples)
    @given(CASES[name], st.sampled_from(DTYPES))
    def compare(call, dtype):
        check(with_gradients(call), *[x.astype(dtype) for x in call.arrays])

    compare()


@sampled(25, 600)
def test_random_graphs_and_their_gradients(examples):
    @settings(max_examples=examples)
    @given(testing.expression_graphs())
    def compare(graph):
        names = {"np": np, "tg": tg}
        exec(repr(graph), names)  # calling the graph itself uses eval, and so runs eagerly
        assert check(with_gradients(names["f"]), *graph.inputs, tolerance=1e-9).traces == 1

    compare()


@sampled(15, 300)
def test_random_networks_and_their_gradients(examples):
    @settings(max_examples=examples)
    @given(testing.networks(max_width=40))
    def compare(network):
        def step(x):
            network.model.zero_grad()
            out = network.model(x)
            np.sin(out).sum().backward()
            return out, [p.grad for p in network.model.parameters()]

        check(step, network.x)

    compare()


UPDATES = [
    lambda a, b, i: b,
    lambda a, b, i: a.T,
    lambda a, b, i: a * 0.5 + b,
    lambda a, b, i: np.tanh(a @ b),
    lambda a, b, i: a - b.mean(0),
    lambda a, b, i: a[::-1] + b.T,
    lambda a, b, i: a[i] * b.max(1, keepdims=True),
    lambda a, b, i: np.sort(a) - b,
    lambda a, b, i: np.broadcast_to(a[0, 1], b.shape),
    lambda a, b, i: np.concatenate([a[1:], b[:1]]),
    lambda a, b, i: tg.scatter_add(a, i, b),
    lambda a, b, i: (a + b).reshape(-1)[::-1].reshape(a.shape),
    lambda a, b, i: np.where(a > b, a, 0.25),
    lambda a, b, i: np.ones(a.shape),
]


@sampled(25, 1000)
def test_weights_that_are_updated_from_each_other_in_any_order(examples):
    slot = st.integers(0, 2)
    updates = st.lists(
        st.tuples(slot, st.sampled_from(UPDATES), slot, slot), min_size=1, max_size=7
    )

    @settings(max_examples=examples)
    @given(updates, st.sampled_from([2, 9]), st.booleans())
    def compare(updates, side, return_all):
        def outcome(wrap):
            weights = [tg.Parameter(normal(side, side, seed=k)) for k in range(3)]

            def step(i):
                seen = [w.data for w in weights]
                for target, update, a, b in updates:
                    weights[target].assign(update(weights[a].data, weights[b].data, i))
                    seen.append(weights[target].data)
                return seen if return_all else None

            run, rows = wrap(step), np.arange(side) // 2
            return run(rows), run(rows[::-1]), [w.data for w in weights]

        assert_same(outcome(tg.jit), outcome(lambda step: step), 1e-10)

    compare()


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, lr=0.05),
    "momentum": lambda p: optim.SGD(p, lr=0.02, momentum=0.9, weight_decay=0.01),
    "Nesterov": lambda p: optim.SGD(p, lr=0.02, momentum=0.8, nesterov=True),
    "RMSprop": lambda p: optim.RMSprop(p, lr=1e-3, eps=1e-2),
    "centered": lambda p: optim.RMSprop(p, lr=1e-3, eps=1e-2, momentum=0.5, centered=True),
    "Adam": lambda p: optim.Adam(p, lr=1e-2, eps=1e-3, weight_decay=0.01),
    "AdamW": lambda p: optim.AdamW(p, lr=1e-2, eps=1e-3),
}


class Learner:
    def __init__(self, optimizer, dtype):
        self.net = nn.MLP([3, 17, 2], "tanh", dtype=dtype, rng=0)
        self.opt = OPTIMIZERS[optimizer](self.net.parameters())

    def step(self, x, y):
        loss = nn.mse_loss(self.net(x), y)
        self.opt.minimize(loss)
        return loss


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_step_by_step_from_the_same_state(optimizer, dtype):
    learner = Learner(optimizer, dtype)
    step = tg.jit(learner.step)

    @settings(max_examples=10)
    @given(testing.arrays((5, 3), dtype=dtype), testing.arrays((5, 2), dtype=dtype))
    def compare(x, y):
        eager = copy.deepcopy(learner)
        assert_same(step(x, y), eager.step(x, y))
        assert_same(state_of(learner.opt), state_of(eager.opt))

    compare()
    assert step.traces == 1


@pytest.mark.parametrize("optimizer", ["SGD", "momentum", "RMSprop", "Adam"])
def test_a_thousand_steps_of_a_smooth_network(optimizer):
    compiled, eager = Learner(optimizer, np.float64), Learner(optimizer, np.float64)
    step, start = tg.jit(compiled.step), copy.deepcopy(eager)

    @settings(max_examples=2)
    @given(st.integers(0, 2**16))
    def compare(seed):
        for learner in (compiled, eager):
            learner.net.load_state_dict(start.net.state_dict())
            learner.opt.load_state_dict(start.opt.state_dict())
        xs = normal(1000, 5, 3, seed=seed)
        ys = np.sin(xs[..., :2])
        losses = [eager.step(x, y).item() for x, y in zip(xs, ys, strict=True)]
        assert_same(step.scan(xs, ys).data, np.array(losses), 1e-9)
        assert_same(state_of(compiled.opt), state_of(eager.opt), 1e-9)

    compare()


LAYERS = {
    "LayerNorm": (lambda: nn.LayerNorm(19), normal(5, 19)),
    "GELU": (lambda: nn.Sequential(nn.Linear(7, 9, rng=0), nn.GELU(), nn.ELU()), normal(5, 7)),
    "RBF": (lambda: nn.RBF(3, 21, rng=0), normal(6, 3)),
    "Embedding": (lambda: nn.Embedding(9, 18, rng=0), np.array([[1, 8, 1], [0, 1, 4]])),
    "Dropout": (lambda: nn.Sequential(nn.Linear(4, 30, rng=0), nn.Dropout(rng=0)), normal(3, 4)),
    "MaxPool2d": (
        lambda: nn.Sequential(nn.Conv2d(2, 5, 3, padding=1, rng=0), nn.MaxPool2d(2)),
        normal(2, 2, 8, 6),
    ),
    "AvgPool2d": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 3, stride=2, rng=0), nn.AvgPool2d(2, 1)),
        normal(2, 2, 9, 11),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_train_as_they_do_eagerly(name):
    make, x = LAYERS[name]

    def trained(wrap):
        net = make()
        opt = optim.SGD(net.parameters(), lr=0.1)
        step = wrap(lambda x: opt.minimize(np.sin(net(x)).mean(), max_norm=0.1))
        step(x), step(x)
        return state_of(opt)

    assert_same(trained(tg.jit), trained(lambda step: step))


def test_higher_derivatives():
    def f(x):
        return (np.tanh(x @ normal(3, 3)) * tg.softmax(x)).sum() + np.prod(x) + np.std(x)

    check(lambda x: (tg.hessian(f)(x), tg.jvp(f, x, x)), normal(3))


def test_a_scalar_graph_of_many_kernels():
    def chain(a, b):
        for _ in range(150):
            a, b = np.tanh(a * b) + 0.3, a - b * 0.5
        return a * b

    check(with_gradients(chain), 0.4, -0.7, tolerance=1e-10)
