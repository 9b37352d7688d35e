import copy
import pickle

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim
from tinygrad_rl.optim import bundles

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.01}),
    ("Adam", {}),
    ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.01}),
    ("AdamW", {"weight_decay": 0.1}),
]
every_optimizer = pytest.mark.parametrize(("name", "options"), CASES)
X, Y = np.random.default_rng(0).normal(size=(2, 8, 3))


def setup(name, options, dtype=np.float64):
    net = nn.MLP([3, 4, 3], "tanh", dtype=dtype, rng=0)
    return net, getattr(optim, name)(net.parameters(), lr=0.01, **options)


def train(net, opt, steps):
    for _ in range(steps):
        opt.minimize(nn.mse_loss(net(X), Y))
    return net.state_dict()


def after(kind, gradients, lr=0.1, **options):
    """Return a weight that starts at 1, after a step on each gradient."""
    w = tg.Parameter(1.0)
    opt = kind([w], lr=lr, **options)
    for gradient in gradients:
        opt.minimize(w * gradient)
    return pytest.approx(w.item(), abs=1e-12)


def test_sgd_has_its_closed_forms():
    velocities = [2 * (1 - 0.5**t) / (1 - 0.5) for t in range(1, 11)]
    assert after(optim.SGD, [2] * 10) == 1 - 0.1 * 2 * 10
    assert after(optim.SGD, [0] * 10, weight_decay=0.5) == 0.95**10
    assert after(optim.SGD, [2] * 10, momentum=0.5) == 1 - 0.1 * sum(velocities)
    nesterov = after(optim.SGD, [2] * 10, momentum=0.5, nesterov=True)
    assert nesterov == 1 - 0.1 * sum(2 + 0.5 * v for v in velocities)


def test_the_step_size_is_inside_the_velocity():
    w = tg.Parameter(0.0)
    opt = optim.SGD([w], lr=1.0, momentum=0.5)
    opt.minimize(w * 1)
    opt.lr = 0.0
    opt.minimize(w * 1)
    assert w.item() == -1.5


def test_rmsprop_has_its_closed_forms():
    shares = [1 - 0.9**t for t in range(1, 11)]
    plain = [0.1 * 2 / (2 * s**0.5 + 0.01) for s in shares]
    centered = [0.1 * 2 / (2 * (s - s * s) ** 0.5 + 0.01) for s in shares]
    carried = [step * (1 - 0.5 ** (10 - t)) / (1 - 0.5) for t, step in enumerate(plain)]
    for options, steps in [
        ({}, plain),
        ({"centered": True}, centered),
        ({"momentum": 0.5}, carried),
    ]:
        assert after(optim.RMSprop, [2] * 10, alpha=0.9, eps=0.01, **options) == 1 - sum(steps)


def test_adam_has_its_closed_forms():
    assert after(optim.Adam, [2] * 10, eps=0.5) == 1 - 10 * 0.1 * 2 / 2.5
    mean, square = (0.9 * 2 - 3) / 1.9, (0.999 * 4 + 9) / 1.999
    assert after(optim.Adam, [2, -3], eps=0.5) == 1 - 0.08 - 0.1 * mean / (square**0.5 + 0.5)
    assert after(optim.Adam, [0], eps=0.5, weight_decay=2) == 1 - 0.08


def test_adamw_decays_outside_the_running_means():
    assert after(optim.AdamW, [0] * 10, weight_decay=0.5) == 0.95**10
    assert after(optim.AdamW, [2], eps=0.5, weight_decay=0.5) == 0.95 - 0.08


@pytest.mark.peers
@every_optimizer
def test_100_steps_match_pytorch(name, options):
    import torch

    net, opt = setup(name, options)
    w1, b1, w2, b2 = twins = [torch.tensor(p.data, requires_grad=True) for p in net.parameters()]
    twin_opt = getattr(torch.optim, name)(twins, lr=0.01, **options)
    for _ in range(100):
        twin_opt.zero_grad()
        ((torch.tanh(torch.tensor(X) @ w1 + b1) @ w2 + b2 - torch.tensor(Y)) ** 2).mean().backward()
        twin_opt.step()
    for ours, twin in zip(train(net, opt, 100).values(), twins, strict=True):
        np.testing.assert_allclose(ours, twin.detach(), atol=1e-9)


@every_optimizer
def test_a_step_does_what_preview_says_whatever_happens_in_between(name, options):
    rng = np.random.default_rng(0)
    kinds = [
        ((), "f4"),
        ((3,), "f4"),
        ((2, 3), "f4"),
        ((0,), "f4"),
        ((9000,), "f4"),
        ((3,), "f8"),
        ((2, 1, 2), "f8"),
    ]
    params = [tg.Parameter(rng.normal(size=shape), dtype=dtype) for shape, dtype in kinds]
    opt = getattr(optim, name)(params, lr=np.float64(0.01), **options)
    for step in range(40):
        for p in params:
            p.grad = rng.normal(size=p.shape[::-1]).T if step % 9 or rng.random() < 0.7 else None
        if step % 7 == 3:
            params[1].assign([1, 2, 3])
        expected = {p: opt.preview(p, p.grad) for p in params if p.grad is not None}
        earlier = [(p.data, p.data.copy()) for p in params]
        opt.step()
        for p, values in expected.items():
            for slot, value in zip((p, *opt.state[p]), values, strict=True):
                np.testing.assert_array_equal(slot.data, value, strict=True)
        assert all(np.array_equal(read, kept) for read, kept in earlier)
    assert [p.dtype for p in params] == [dtype for _, dtype in kinds]


def test_adam_counts_the_steps_of_each_parameter():
    early, late = tg.Parameter([0.0]), tg.Parameter([0.0])
    opt = optim.Adam([early, late], lr=1.0)
    for _ in range(3):
        opt.minimize(early.sum())
    opt.minimize((early + late).sum())
    assert [early.item(), late.item()] == pytest.approx([-4, -1])


def test_a_rule_that_looks_at_a_whole_parameter_sees_each_by_itself():
    class Normalised(optim.SGD):
        def rule(self, w, g, *memory):
            return super().rule(w, g / np.linalg.norm(g), *memory)

    a, b = tg.Parameter([0.0]), tg.Parameter([0.0])
    Normalised([a, b], lr=1.0, momentum=0.5).minimize((3 * a + 4 * b).sum())
    assert [a.item(), b.item()] == [-1, -1]


def test_a_rule_cannot_widen_a_parameter_and_one_that_fails_changes_nothing():
    class Wide(optim.Optimizer):
        def rule(self, w, g):
            return (w - np.float64(self.lr) * g[: len(g)],)

    a, b = tg.Parameter([0.0], dtype=np.float32), tg.Parameter(0.0)
    Wide([a], lr=1.0).minimize(a.sum())
    with pytest.raises(TypeError, match="len"):
        Wide([a, b], lr=1.0).minimize(a.sum() + b)
    assert (a.item(), a.dtype) == (-1, np.float32)


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "compiled"])
def test_memory_never_holds_a_denormal(wrap):
    w = tg.Parameter([1.0, 1.0], dtype=np.float32)
    opt = optim.Adam([w], betas=(0.9, 0.9))
    step = wrap(lambda g: opt.minimize((w * g).sum()))
    for t in range(1000):
        step(np.float32([t == 0, 1]))
        dead = [slot.data[0] for slot in opt.state[w]]
        assert all(value == 0 or value > np.finfo(np.float32).tiny for value in dead)
    assert dead == [0, 0]


@every_optimizer
def test_compiled_and_eager_steps_can_take_turns(name, options):
    net, opt = setup(name, options)
    step = tg.jit(lambda: opt.minimize(nn.mse_loss(net(X), Y)))
    for _ in range(3):
        step()
        step()
        found = train(net, opt, 2)
    for path, expected in train(*setup(name, options), 12).items():
        np.testing.assert_allclose(found[path], expected, rtol=1e-8)


def test_a_compiled_step_sets_its_own_step_size_and_stays_float32():
    w = tg.Parameter([0.0], dtype=np.float32)
    opt = optim.SGD([w], lr=1.0)

    @tg.jit
    def step(lr):
        opt.lr = lr
        opt.minimize(w.sum())

    step(np.array(0.5))
    step(np.array(0.25))
    with pytest.raises(tg.ArgumentError, match="lr must be"):
        step(np.array(-1.0))
    assert (w.item(), w.dtype, opt.lr, type(opt.lr)) == (-0.75, np.float32, 0.25, float)


@every_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_as_the_original_does(name, options, clone):
    pair = setup(name, options, np.float32)
    train(*pair, 3)
    np.testing.assert_equal(train(*clone(pair), 3), train(*pair, 3))


@every_optimizer
def test_a_state_dict_resumes_exactly(name, options):
    (net, opt), (new_net, new_opt) = setup(name, options), setup(name, options)
    opt.lr, opt.weight_decay = 0.02, 0.3
    train(new_net, new_opt, 1)
    new_net.load_state_dict(train(net, opt, 3))
    new_opt.load_state_dict(opt.state_dict())
    assert repr(new_opt) == repr(opt)
    np.testing.assert_equal(train(new_net, new_opt, 3), train(net, opt, 3))


@pytest.mark.parametrize(
    "damage",
    [{"3.mean": np.ones(7)}, {"eps": -1.0}, {"3.steps": np.nan}, {"lr": "x"}, {"9.mean": 0}],
)
def test_a_state_that_does_not_fit_changes_nothing(damage):
    net, trained = setup("Adam", {"betas": (0.5, 0.5)})
    train(net, trained, 2)
    opt = setup("Adam", {})[1]
    before = opt.state_dict()
    with pytest.raises(tg.ArgumentError, match=next(iter(damage))):
        opt.load_state_dict(trained.state_dict() | damage)
    np.testing.assert_equal(opt.state_dict(), before)


def test_a_shared_parameter_takes_one_step_and_zero_grad_can_keep_zeros():
    w = tg.Parameter(0.0)
    opt = optim.SGD(iter([w, w]), lr=1.0)
    opt.minimize(w * 2)
    opt.zero_grad(set_to_none=False)
    assert (w.item(), w.grad) == (-2, 0)


def test_minimize_refuses_a_loss_that_reaches_none_of_its_parameters():
    net, opt = setup("SGD", {})
    with pytest.raises(tg.NoGraphError, match="none of this optimizer's"):
        opt.minimize(copy.deepcopy(net)(X).sum())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: optim.SGD([]), "got none"),
        (lambda p: optim.SGD(nn.Linear(1, 1)), r"net.parameters\(\)"),
        (lambda p: optim.SGD([tg.Tensor(1.0, True)]), "tg.Parameter"),
        (lambda p: optim.SGD([tg.Parameter(np.float16(1))]), "float16"),
        (lambda p: optim.SGD(p, lr=-1), "lr must be"),
        (lambda p: optim.SGD(p, lr="0.1"), "lr must be"),
        (lambda p: optim.SGD(p, momentum=1), "momentum .* below 1"),
        (lambda p: optim.SGD(p, nesterov=True), "needs a momentum"),
        (lambda p: optim.Adam(p, betas=0.9), "two numbers"),
        (lambda p: optim.Adam(p, betas=(0.9, 1)), "below 1"),
        (lambda p: optim.Adam(p, eps=0), "eps .* above 0"),
        (lambda p: optim.AdamW(p, weight_decay=-1), "weight_decay"),
        (lambda p: setattr(optim.SGD(p), "lr", np.nan), "lr must be"),
        (lambda p: setattr(optim.SGD(p), "momentum", 0.9), "keeps no velocity"),
        (lambda p: optim.SGD(p).minimize(0.5), "as a Tensor"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(tg.TinygradError, match=message):
        call([tg.Parameter(1.0)])


def own_rule(rule, memory=("m",)):
    w = tg.Parameter(np.ones((2, 3)))
    w.grad = np.ones((2, 3))
    return w, type("Own", (optim.Optimizer,), {"memory": memory, "rule": rule})([w], lr=0.25)


def test_a_rule_with_no_memory_may_return_the_weights_alone():
    w, opt = own_rule(lambda self, w, g: w - self.lr * g, memory=())
    opt.step()
    np.testing.assert_array_equal(w.data, np.full((2, 3), 0.75), strict=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        lambda self, w, g, m: w - g,  # its two rows would pass for w and m
        lambda self, w, g, m: (w - g, m.sum()),
        lambda self, w, g, m: None,
    ],
)
def test_a_rule_that_returns_the_wrong_things_changes_nothing(rule, compiled):
    w, opt = own_rule(rule)
    with pytest.raises(tg.ShapeError, match=r"Own.rule must return the new w, m, each"):
        (tg.jit(lambda: opt.minimize(w.sum())) if compiled else opt.step)()
    np.testing.assert_array_equal(w.data, np.ones((2, 3)), strict=True)


@pytest.mark.parametrize("edited", range(3))
def test_a_rule_cannot_edit_in_place(edited):
    def rule(self, *arrays):
        array = arrays[edited]
        array += 1
        return arrays[::2]

    w, opt = own_rule(rule)
    with pytest.raises(tg.ArgumentError, match="in place"):
        opt.step()
    assert (w.data.sum(), w.grad.sum(), opt.state[w][0].data.sum()) == (6, 6, 0)


def test_a_step_of_the_wrong_networks_optimizer_warns():
    used, other = tg.Parameter(1.0), tg.Parameter(1.0)
    (used * 2).backward()
    with pytest.warns(UserWarning, match="changed nothing"):
        optim.SGD([other]).step()


@every_optimizer
def test_a_huge_parameter_takes_the_same_steps_in_blocks(name, options, monkeypatch):
    def trained():
        w = tg.Parameter(np.random.default_rng(0).normal(size=(301, 70)))
        opt = getattr(optim, name)([w], lr=0.01, **options)
        for _ in range(3):
            opt.minimize(np.sin(w).sum())
        return w.data

    whole = trained()
    monkeypatch.setattr(bundles, "HUGE", 1000)
    monkeypatch.setattr(bundles, "BLOCK", 1000)
    np.testing.assert_array_equal(trained(), whole)


@every_optimizer
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [lambda w, x: np.sin(w * x).sum(), lambda w, x: w.sum()])
def test_an_optimizer_that_is_made_inside_a_step_compiles(name, options, loss):
    """Its memory is then a plain array, beside a gradient that is traced or is plain too."""

    def step(x):
        w = tg.Parameter(x * 2)
        opt = getattr(optim, name)([w], lr=0.1, **options)
        for _ in range(2):
            opt.minimize(loss(w, x))
        return w.data

    x = np.array([0.3, -1.0])
    np.testing.assert_allclose(tg.jit(step)(x), step(x))
