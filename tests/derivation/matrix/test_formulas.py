"""Whatever the graph, each printed formula is true as written, and the code is right elsewhere."""

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.derivation.matrix.reader import assert_true_as_written, close, run_code
from tests.nn import test_layers
from tests.primitive_cases import CASES
from tinygrad_rl import nn
from tinygrad_rl.operation import PRIMITIVES

N = 3
#: Each takes two N×N matrices and a vector, and gives such a matrix.
STEPS = [
    lambda a, b, v: a @ b,
    lambda a, b, v: a.T @ b / 3,
    lambda a, b, v: (a @ b.T).T,
    lambda a, b, v: a + v,
    lambda a, b, v: a - 2 * b,
    lambda a, b, v: -a * b * v[:, None],
    lambda a, b, v: a / (1 + b**2),
    lambda a, b, v: a * a + a,
    lambda a, b, v: np.tanh(a),
    lambda a, b, v: tg.sigmoid(a) * b,
    lambda a, b, v: tg.relu(a + 0.1),
    lambda a, b, v: tg.leaky_relu(a, 0.2),
    lambda a, b, v: np.sqrt(a**2 + 1) ** 3 / 9,
    lambda a, b, v: np.exp(-(a**2)) - np.log(1 + b * b),
    lambda a, b, v: tg.softmax(a),
    lambda a, b, v: tg.log_softmax(a, 0),
    lambda a, b, v: a - tg.logsumexp(b, 1, keepdims=True),
    lambda a, b, v: (a - a.mean(0)) / np.sqrt(a.var(0) + 0.1),
    lambda a, b, v: a * b.sum() / 9,
    lambda a, b, v: a + b.mean(1, keepdims=True) - b.sum(0),
    lambda a, b, v: a - b.max(1)[:, None],
    lambda a, b, v: np.maximum(a, b + 0.01),
    lambda a, b, v: np.where(a > 0.05, a, b / 2),
    lambda a, b, v: np.where(abs(a - 0.2) < 1, a * a, b),
    lambda a, b, v: a * ((a > -0.3) & (a < 0.4)),
    lambda a, b, v: np.clip(a, -0.5, 0.8),
    lambda a, b, v: np.outer(a @ v, v @ b),
    lambda a, b, v: a * (v @ v),
    lambda a, b, v: a[::-1] + b[0],
    lambda a, b, v: a[[2, 0, 2]],
    lambda a, b, v: b + a[np.arange(N), [1, 1, 0]],
    lambda a, b, v: a.reshape(-1)[::-1].reshape(N, N),
    lambda a, b, v: np.concatenate([a[:1], b[1:]]),
    lambda a, b, v: np.stack([a, b, a * v]).sum(0),
    lambda a, b, v: (np.stack([a, b]) @ b).mean(0),
    lambda a, b, v: np.einsum("ij,kj,k->ki", a, b, v),
    lambda a, b, v: np.cumsum(a, 1),
    lambda a, b, v: a * b.detach(),
]
LOSSES = [
    lambda y, t: y.sum(),
    lambda y, t: (y**2).mean(),
    lambda y, t: y[0, 1],
    lambda y, t: nn.cross_entropy(y, t),
    lambda y, t: nn.cross_entropy(y, t, label_smoothing=0.1),
    lambda y, t: nn.huber_loss(y, np.eye(N)),
    lambda y, t: nn.binary_cross_entropy_with_logits(y, np.eye(N)),
    lambda y, t: np.linalg.norm(y + 1),
]


def random_program(seed):
    """Return a loss as a function of arrays, which gives its weights too."""
    rng = np.random.default_rng(seed)
    plan = [
        (STEPS[rng.integers(len(STEPS))], rng.integers(k + 2), rng.random() < 0.4)
        for k in range(rng.integers(1, 7))
    ]
    last = LOSSES[rng.integers(len(LOSSES))]

    def loss(A, B, v, t):
        weights = {k: tg.Parameter(x, name=k) for k, x in {"A": A, "B": B, "v": v}.items()}
        made = [weights["B"], weights["A"]]
        for k, (step, other, named) in enumerate(plan):
            y = step(made[-1], made[other], weights["v"])
            made.append(y.named(f"h_{k}") if named else y)
        return last(made[-1], t), weights

    return loss


def random_inputs(seed):
    rng = np.random.default_rng(seed)
    shapes = {"A": (N, N), "B": (N, N), "v": (N,)}
    return {k: rng.normal(size=shape) for k, shape in shapes.items()} | {
        "t": rng.integers(N, size=N)
    }


@pytest.mark.parametrize("seed", [*range(100), 132, 341])
def test_a_random_graph_is_true_as_written_and_its_code_is_right_at_fresh_inputs(seed):
    loss, inputs, fresh = random_program(seed), random_inputs(seed), random_inputs(seed + 1000)
    d = tg.explain(lambda: loss(**inputs)[0], opened=seed % 5 == 0)
    assert assert_true_as_written(d)
    assert d.backprop.agrees
    assert d.finite_differences.agrees is not False

    labels = [k for k, x in d.inputs.items() if np.array_equal(x, inputs["t"]) and k[0] in "td"]
    changed = {k: fresh[k] for k in "ABv" if k in d.inputs} | dict.fromkeys(labels, fresh["t"])
    result, weights = loss(**fresh)
    result.backward()
    for name, gradient in run_code(d, **changed).items():
        assert close(gradient, weights[name].grad), d.code()


def random_network(rng):
    options = {"dtype": float, "rng": rng}
    layers, shape = [], (4,)
    if rng.random() < 0.5:
        stride, padding, dilation = rng.integers(1, 3), rng.integers(2), rng.integers(1, 3)
        pool = [nn.MaxPool2d(2), nn.AvgPool2d(2, 1, 1), nn.BatchNorm2d(2, dtype=float)]
        layers = [nn.Conv2d(1, 2, 2, **options), nn.Tanh(), pool[rng.integers(3)]]
        layers += [nn.Conv2d(2, 1, (2, 1), stride, padding, (1, dilation), **options), nn.Flatten()]
        shape = (1, 5, 5)
    width = nn.Sequential(*layers)(np.ones((3, *shape))).shape[1] if layers else 4
    activation = [nn.Tanh, nn.ReLU, nn.Sigmoid, nn.GELU][rng.integers(4)]
    norm = [None, None, nn.LayerNorm, nn.BatchNorm1d][rng.integers(4)]
    for _ in range(rng.integers(1, 6)):
        layers += [nn.Linear(width, 3, **options), *([norm(3, dtype=float)] if norm else [])]
        layers, width = [*layers, activation()], 3
    return nn.Sequential(*layers, nn.Linear(3, 3, **options)), shape


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_is_true_as_written_and_its_code_is_right_at_fresh_inputs(seed):
    rng = np.random.default_rng(seed)
    net, shape = random_network(rng)

    def loss():
        for p in net.parameters():
            p.assign(rng.normal(size=p.shape))
        data = {"x": rng.normal(size=(3, *shape)), "t": rng.integers(3, size=3)}
        x, t = (tg.Tensor(value, name=key) for key, value in data.items())
        return nn.cross_entropy(net(x), t), data

    notation = ["yang-ying", "nielsen", "wiering", "cs231n"][seed % 4]
    d = tg.explain(loss()[0], notation=notation)
    assert assert_true_as_written(d)
    assert d.backprop.agrees and d.finite_differences.agrees

    result, data = loss()
    result.backward()
    gradients = run_code(d, **data, **{str(p.name): p.data for p in net.parameters()})
    for p in net.parameters():
        assert close(gradients[p.name], p.grad)


@pytest.mark.parametrize("name", [k for k in CASES if PRIMITIVES[k].differentiable])
@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_every_primitive_is_derived_and_is_written_as_numpy_or_named(name, data):
    call = data.draw(CASES[name])
    leaves = [tg.Tensor(x, True, f"x_{k}") for k, x in enumerate(call.arrays)]
    assume(leaves and all(x.size for x in leaves))
    y = call(*leaves)
    weights = tg.Tensor(np.random.default_rng(0).normal(size=y.shape), name="c")
    loss = (y * y * weights).sum()
    d = tg.explain(loss)
    loss.backward()
    assume(all(x.grad is not None and np.isfinite(x.grad).all() for x in leaves))
    assert all(close(d.value[x.name], x.grad) for x in leaves)
    if d.finite_differences.agrees and not d.finite_differences.remark and "_vjp" not in d.text():
        assert_true_as_written(d)
    try:
        gradients = run_code(d)
    except tg.UnsupportedError as error:
        assert name in str(error) and not hasattr(np, name)
    else:
        assert all(close(gradients[x.name], x.grad) for x in leaves)


@pytest.mark.parametrize("case", test_layers.CASES)
def test_every_layer_is_true_as_written_and_is_written_as_numpy(case):
    _, layer = test_layers.with_input_weight(case)
    y = layer(test_layers.inputs(case, 2))
    d = tg.explain(np.sin(y[0] if isinstance(y, tuple) else y).sum())
    assert d.backprop.agrees and d.finite_differences.agrees is not False
    assert_true_as_written(d)
    try:
        gradients = run_code(d)
    except tg.UnsupportedError as error:
        assert "ndtr" in str(error)  # the exact GELU needs SciPy
    else:
        assert all(close(gradients[name], value) for name, value in d.value.items())
