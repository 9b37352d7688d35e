"""When fit compiles its step, and that doing so changes nothing but the time."""

import itertools

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import compiler, nn, optim
from tinygrad_rl.compiler import policy

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.sin(X[:, :1])


@pytest.fixture
def compiled(monkeypatch):
    """Make under 100 steps worth compiling, and list the steps that fit makes."""
    steps, jit = [], compiler.auto_jit
    monkeypatch.setattr(policy, "COMPILING_COST", 0)
    monkeypatch.setattr(policy, "COMPILING_COST_PER_OPERATION", 150)
    monkeypatch.setattr(compiler, "auto_jit", lambda *a: steps.append(jit(*a)) or steps[-1])
    return steps


def dense():
    layers = nn.MLP([3, 4, 1], "tanh", dtype=np.float64, rng=0)
    return nn.Sequential(nn.Dropout(0.1, rng=0), layers)


def train(net, y=Y, schedule=False, **settings):
    opt = optim.Adam(net.parameters(), lr=0.02)
    schedule = optim.lr_scheduler.ExponentialLR(opt, 0.99) if schedule else None
    history = tg.fit(net, X, y, opt, schedule=schedule, **{"batch_size": 4} | settings)
    return history, net.state_dict() | opt.state_dict()


def assert_same_as_eager(make, **settings):
    (history, state), (eager, expected) = [
        train(make(), jit=jit, **settings) for jit in (None, False)
    ]
    assert history.stopped == eager.stopped
    np.testing.assert_allclose(history.loss, eager.loss, rtol=1e-8)
    np.testing.assert_allclose(history.validation_loss, eager.validation_loss, rtol=1e-8)
    for key, value in state.items():
        np.testing.assert_allclose(value, expected[key], rtol=1e-6, atol=1e-12)
    return history


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 5, "epochs": 100},
        {"validation": (X, Y), "schedule": True, "max_norm": 0.5},
    ],
)
def test_a_long_job_is_compiled_once_for_each_batch_size_and_gives_the_eager_result(
    compiled, settings
):
    assert_same_as_eager(dense, **settings)
    assert compiled[0].traces == (2 if "batch_size" in settings else 1)


def test_a_compiled_run_stops_in_the_very_epoch_that_reaches_the_target(compiled):
    history = assert_same_as_eager(dense, epochs=5000, target_loss=0.004)
    assert history.stopped == "target_loss" and compiled[0].traces == 1


@pytest.mark.parametrize("settings", [{"epochs": 10}, {"epochs": 10**9, "target_loss": 0.5}])
def test_a_job_that_is_short_or_stops_early_is_not_compiled(compiled, settings):
    train(dense(), **settings)
    assert compiled[0].traces == 0


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else y / 2


class Noisy(nn.Linear):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.noise, self.calls = np.random.default_rng(0), 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x + self.noise.normal(size=x.shape) / self.calls)


@pytest.mark.parametrize("layer", [Branching, Noisy])
def test_a_model_that_cannot_be_traced_trains_eagerly_unless_jit_is_demanded(compiled, layer):
    def make():
        return layer(3, 1, dtype=np.float64, rng=0)

    with pytest.warns(UserWarning, match="jit") as said:
        assert_same_as_eager(make)
    assert len(said) == 1
    with pytest.raises(tg.TraceError):
        train(make(), jit=True)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_model_that_a_callback_makes_untraceable_goes_on_eagerly(compiled):
    def losses(jit):
        net = dense()

        def switch(history):
            if history.epochs == 10:
                net[0].forward = lambda x: x if x.sum() > 0 else x / 2

        return train(net, callback=switch, jit=jit)[0].loss

    np.testing.assert_allclose(losses(None), losses(False), rtol=1e-8)
    assert compiled[0].traces == 1


def late_penalty():
    counter = itertools.count()
    return lambda p, y: nn.mse_loss(p, y) + ((p * p).mean() if next(counter) > 150 else 0)


def swallowed_refusal():
    def loss(p, y):
        try:
            scale = 1 / float(abs(y).max())
        except Exception:
            scale = 0
        return scale * nn.mse_loss(p, y)

    return loss


def by_type():
    return lambda p, y: nn.mse_loss(p, y / 255 if type(y) is np.ndarray else y)


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.parametrize("make_loss", [late_penalty, swallowed_refusal, by_type])
def test_a_loss_that_tracing_would_misread_gives_the_eager_result(compiled, make_loss):
    auto, eager = (train(dense(), loss=make_loss(), jit=jit)[0].loss for jit in (None, False))
    np.testing.assert_allclose(auto, eager, rtol=1e-8)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_model_that_asks_for_the_type_of_its_input_gives_the_eager_result(compiled):
    def make():
        return nn.Sequential(lambda x: x / 255 if type(x) is np.ndarray else x, dense())

    assert_same_as_eager(make)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_no_step_is_taken_twice_when_a_rare_class_changes_a_shape(compiled):
    x, labels = np.tile(X, (10, 1)), np.array([0, 1] * 59 + [0, 2])

    def loss(logits, t):
        return (nn.cross_entropy(logits, t, reduction="none") / np.bincount(t)[t]).sum()

    net = nn.Linear(3, 3, rng=0)
    opt = optim.Adam(net.parameters())
    tg.fit(net, x, labels, opt, loss, batch_size=4, epochs=20)
    assert {int(n) for key, n in opt.state_dict().items() if key.endswith(".steps")} == {600}


def test_a_compiled_epoch_has_the_weighted_loss_of_all_its_examples():
    labels, loss = np.array([0] * 9 + [1] * 3), nn.CrossEntropyLoss(weight=[1, 20])
    net = nn.Linear(3, 2, rng=0, dtype=np.float64)
    opt = optim.SGD(net.parameters(), lr=0)
    history = tg.fit(net, X, labels, opt, loss, batch_size=5, epochs=4, jit=True)
    assert history.loss == pytest.approx([loss(net(X), labels).item()] * 4)


def test_a_bad_label_gets_the_same_error_as_in_eager_training(compiled):
    labels = np.array([0, 1] * 5 + [0, 2])
    with pytest.raises(tg.ArgumentError, match="from 0 to 1, and got 2"):
        train(nn.Linear(3, 2, rng=0), labels, loss=nn.cross_entropy, shuffle=False)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_compiled_fit_ends_on_the_very_epoch_that_reaches_the_target(batch_size):
    def run(**settings):
        net, x = nn.Linear(1, 1, rng=0), np.arange(4.0)[:, None]
        optimizer = optim.Adam(net.parameters(), lr=0.01)
        history = tg.fit(net, x, 2 * x, optimizer, batch_size=batch_size, jit=True, **settings)
        return history.loss, net.weight.tolist(), optimizer.state_dict()["0.steps"]

    stopped = run(epochs=5000, target_loss=0.01)
    assert stopped[0][-1] <= 0.01 < min(stopped[0][:-1])
    assert stopped == run(epochs=len(stopped[0]))
