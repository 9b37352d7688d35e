"""``vmap`` gives what a loop gives, for every primitive, and nests with ``grad`` and ``jit``."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rl as tg
from tests.primitive_cases import CASES
from tinygrad_rl import nn, rl, trees
from tinygrad_rl.operation import PRIMITIVES

RNG = np.random.default_rng(0)
REPEATABLE = [name for name, op in PRIMITIVES.items() if op.kind != "random"]


def loop(f, in_axes=0):
    """What ``vmap`` must equal."""

    def looped(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        pairs = list(zip(args, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        rows = [f(*[x if a is None else np.take(x, k, a) for x, a in pairs]) for k in range(size)]
        columns = zip(*map(trees.flatten, rows), strict=True)
        return trees.unflatten(rows[0], [np.stack(column) for column in columns])

    return looped


def assert_same(ours, expected, rtol=1e-9):
    for a, b in zip(trees.flatten(ours), trees.flatten(expected), strict=True):
        a, b = (x.data if isinstance(x, tg.Tensor) else x for x in (a, b))
        assert_allclose(a, b, rtol=rtol, atol=rtol, strict=True)


def orders(mapper, call, axes):
    """Return the batch's values, and first and second derivatives inside and outside the map."""
    every = tuple(range(len(axes)))

    def total(f):
        return lambda *xs: sum(np.sin(y).sum() for y in trees.flatten(f(*xs)))

    inside = mapper(tg.grad(total(call), every), axes)
    outside = tg.grad(total(mapper(call, axes)), every)
    mixed, twice = (tg.grad(total(f), every) for f in (inside, outside))
    within = mapper(tg.grad(total(tg.grad(total(call), every)), every), axes)
    return lambda *xs: [f(*xs) for f in (mapper(call, axes), inside, outside, mixed, twice, within)]


def batch_of(data, call):
    """Draw which inputs have examples of their own, and along which axis."""
    axes = [data.draw(st.sampled_from([0, x.ndim, None])) for x in call.arrays]
    if all(axis is None for axis in axes):
        axes[0] = 0
    return tuple(axes), [
        x if axis is None else np.stack([x, x * 0.97], axis)
        for x, axis in zip(call.arrays, axes, strict=True)
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("wrap", "examples"),
    [(lambda f: f, 8), (tg.jit, 2), pytest.param(tg.jit, 8, marks=pytest.mark.exhaustive)],
    ids=["eager", "jit", "jit-in-full"],
)
@pytest.mark.parametrize("name", REPEATABLE)
def test_each_primitive_gives_what_a_loop_gives_at_both_orders(name, wrap, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        call = data.draw(CASES[name])
        axes, xs = batch_of(data, call)
        rtol = 1e-5 if name == "cast" else 1e-7
        assert_same(wrap(orders(tg.vmap, call, axes))(*xs), orders(loop, call, axes)(*xs), rtol)

    check()


@settings(max_examples=150)
@given(st.data())
def test_any_index_may_differ_between_the_examples(data):
    x = RNG.normal(size=(2, 3, 3, 3, 3))
    arrays = hnp.arrays(
        int, st.sampled_from([(2,), (2, 2), (2, 1, 2)]), elements=st.integers(-3, 2)
    )
    part = st.sampled_from([slice(None), slice(1, 3), 1, None, np.array([0, 2])]) | arrays.map(
        lambda positions: [positions]
    )
    parts = data.draw(st.lists(part, min_size=1, max_size=4))
    parts.insert(data.draw(st.integers(0, len(parts))), data.draw(st.sampled_from([..., None])))
    own = [p[0] for p in parts if type(p) is list]
    axes = (data.draw(st.sampled_from([0, None])) if own else 0, *[0] * len(own))
    x = x if axes[0] == 0 else x[0]

    def pick(x, *positions):
        remaining = iter(positions)
        return tg.Tensor(x)[tuple(next(remaining) if type(p) is list else p for p in parts)]

    def results(mapper):
        by_each = mapper(tg.grad(lambda *a: (pick(*a) ** 2).sum()), axes)(x, *own)
        by_all = tg.grad(lambda x: (mapper(pick, axes)(x, *own) ** 2).sum())(x)
        return mapper(pick, axes)(x, *own), by_each, by_all

    assert_same(results(tg.vmap), results(loop))


FUNCTIONS = {
    "flags": lambda x: np.where((x > 0) & np.isfinite(x), x, 0),
    "argmax": lambda x: x[x.sum(1).argmax(), x.argmax() % 3] + x.argmin(1),
    "sort": lambda x: np.sort(x, 0) + np.median(x),
    "any": lambda x: (x > 1).any() + (x > 0).all(axis=0) * 1.0,
    "no rule for a batch": lambda x: np.isclose(x, x[0], atol=1) + np.searchsorted([0, 1], x),
    "shapes": lambda x: np.zeros_like(x) + np.ndim(x) + len(x) + x.size,
    "a mask that is shared": lambda x: x[:, np.array([True, False, True])],
    "einsum": lambda x: np.einsum("ij,kj->ik", x, x) + np.linalg.norm(x),
    "a constant": lambda x: np.arange(3.0),
    "a tree": lambda x: {"first": x[0], "rest": (x[1], x.sum())},
    "jacobian": tg.jacobian(lambda x: np.tanh(x @ x.T)),
    "hessian": tg.hessian(lambda x: np.sqrt(tg.relu(x)).sum()),
    "jvp": lambda x: tg.jvp(np.sin, x, x * x),
    "vmap": tg.vmap(lambda row: row @ row),
    "vmap over a closure": lambda x: tg.vmap(lambda row: (x * row).sum(), 1, 0)(x.T),
    "grad of vmap": tg.grad(lambda x: tg.vmap(tg.grad(lambda r: (r * x).sum() ** 2))(x).sum()),
    "jit": tg.jit(lambda x: np.exp(x) + 1),
}


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_one_example_runs_on_a_batch(name, wrap):
    x, f = RNG.normal(size=(4, 2, 3)), FUNCTIONS[name]
    assert_same(wrap(tg.vmap(f))(x), loop(f)(x))


PRIMITIVES_OF_USERS = {
    "on operands": tg.primitive(
        "dot", lambda a, b: a @ b, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
    ),
    "joint": tg.primitive("dot", lambda a, b: a @ b, lambda g, y, a, b: (g * b, g * a)),
    "on real arrays": tg.primitive(
        "dot",
        lambda a, b: math.fsum(a * b),
        lambda g, y, a, b: (float(g) * np.array(b), float(g) * np.array(a)),
    ),
}


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", PRIMITIVES_OF_USERS)
def test_a_users_primitive_needs_no_rule_for_batches(name, wrap):
    dot, a, b = PRIMITIVES_OF_USERS[name], RNG.normal(size=(4, 3)), RNG.normal(size=3)
    each = tg.vmap(dot, (0, None))
    assert_same(wrap(each)(a, b), a @ b)
    assert_same(wrap(tg.vmap(tg.grad(dot, 1), (0, None)))(a, b), a)
    assert_same(wrap(tg.grad(lambda a, b: each(a, b).sum(), 1))(a, b), a.sum(0))
    assert_same(wrap(tg.jacobian(each, 1))(a, b), a)
    assert_same(wrap(tg.vmap(each, (None, 0)))(a, a), a @ a.T)
    if name != "on real arrays":
        assert_same(wrap(tg.hessian(lambda b: (each(a, b) ** 2).sum()))(b), 2 * a.T @ a)


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "jit"])
def test_each_examples_gradient_is_that_of_backward_on_it_alone(wrap):
    net = nn.Sequential(
        nn.Embedding(5, 4, rng=0), nn.LayerNorm(4), nn.Flatten(0), nn.MLP([12, 8, 3], rng=1)
    )
    tokens, labels = RNG.integers(5, size=(6, 3)), RNG.integers(3, size=6)
    gradient = tg.grad(lambda net, x, t: nn.cross_entropy(net(x), t))
    each = wrap(tg.vmap(gradient, (None, 0, 0)))(net, tokens, labels)
    for k in range(6):
        net.zero_grad()
        nn.cross_entropy(net(tokens[k]), labels[k]).backward()
        for name, parameter in net.named_parameters():
            assert_allclose(each[name].data[k], parameter.grad, rtol=1e-4, atol=1e-6)


def test_a_network_learns_through_vmap_and_its_layers_keep_their_names():
    net, x = nn.MLP([2, 3, 1], "tanh", rng=0, dtype=np.float64), RNG.normal(size=(4, 2))

    def loss():
        def one(s, done):
            return rl.td_loss(net(s)[0], rl.q_target(1.0, net(2 * s), done, semi_gradient=False))

        return tg.vmap(one)(x, np.arange(4) == 0).mean()

    tg.check_grad(loss, wrt=net.parameters(), order=2)
    q = tg.vmap(net)(x).sum()
    q.backward()
    derivation = tg.explain(q, "w_111")
    assert derivation.value == pytest.approx(net.layers[0].weight.grad[0, 0])
    assert "z_11" in str(derivation)


def test_what_is_detached_under_vmap_passes_no_gradient():
    def f(x):
        inner = tg.vmap(tg.vmap(lambda v: v * v.detach() * v.data))
        return inner(x).sum()

    assert tg.grad(f)([[2.0, 3.0]]).tolist() == [[4, 9]]


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "jit"])
def test_dropout_draws_for_each_example_as_a_loop_does(wrap):
    ours, theirs, x = nn.Dropout(0.5, rng=0), nn.Dropout(0.5, rng=0), np.ones(20)
    masks = wrap(tg.vmap(lambda _: ours(x)))(np.arange(3))
    assert_array_equal(masks.data, [theirs(x).data for _ in range(3)])


def test_axes_may_be_given_for_the_parts_of_a_tree():
    batch = {"x": np.arange(6.0).reshape(2, 3), "scale": 2.0}
    f = tg.vmap(lambda b: (b["x"] * b["scale"], "label"), ({"x": 1, "scale": None},), (-1, None))
    doubled, label = f(batch)
    assert (doubled.tolist(), label) == ([[0, 2, 4], [6, 8, 10]], "label")
    assert tg.vmap(np.sum)(np.zeros((0, 3))).shape == (0,)


def test_a_result_shares_no_memory_with_an_argument():
    x = np.ones((2, 3))
    assert not any(np.shares_memory(y, x) for y in tg.vmap(lambda row: (row, row[1:]))(x))


def keep(x, kept=[]):  # noqa: B006
    kept.append(x)
    return kept[0] + x


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x if x > 0 else -x, "np.where"),
        (math.exp, "NumPy's functions"),
        (lambda x: np.arange(3)[x.astype(int)], r"tg.Tensor\(array\)\[i\]"),
        (lambda x: tg.Tensor([1.0])[x[None] > 1], "another shape"),
        (lambda x: np.flatnonzero(x > 1), "same shape"),
        (lambda x: (tg.Parameter(1.0) * x).backward(), "tg.grad"),
        (tg.Parameter(0.0).assign, "in one place"),
        (lambda x: [tg.vmap(keep)(x[None]) for _ in range(2)], "kept after"),
    ],
)
def test_what_cannot_be_done_for_all_examples_is_refused(f, message):
    with pytest.raises((tg.UnsupportedError, IndexError), match=message):
        tg.vmap(f)(np.array([1.0, 2.0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tg.vmap(np.add)(np.ones(2), np.ones(3)), r"lengths \[2, 3\]"),
        (lambda: tg.vmap(np.add)(np.ones(2), 1.0), r"shape \(\).*None"),
        (lambda: tg.vmap(np.add, (0,))(np.ones(2), np.ones(2)), r"each part.*\(0,\)"),
        (lambda: tg.vmap(np.sin, out_axes=None)(np.ones(2)), "differs between"),
        (lambda: tg.vmap(lambda net, x: net(x))(nn.Linear(1, 1), np.ones((2, 1))), "a Linear"),
        (lambda: tg.vmap(nn.Linear(3, 1))(np.ones((2, 2))), "takes 3 inputs, and got 2"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(tg.ArgumentError, match=message):
        call()


def test_the_gradient_of_a_large_determinant_is_batched_too():
    matrices = np.stack([np.eye(40), np.diag([0.0] + [1.0] * 39)])
    expected = np.stack([np.eye(40), np.diag([1.0] + [0.0] * 39)])
    assert_same(tg.vmap(tg.grad(np.linalg.det))(matrices), expected)


def test_a_primitive_that_objects_to_batches_in_its_own_way_is_called_for_each_example():
    def forward(x):
        if not isinstance(x, (np.ndarray, np.generic)):
            raise RuntimeError("Not a proper array of floats.")
        return x * 2

    double = tg.primitive("double", forward, lambda g, y, x: g * 2)
    assert tg.vmap(double)(np.arange(3.0)).tolist() == [0, 2, 4]
