"""When fit compiles its step, and that doing so changes nothing but the time."""

import functools
import importlib.util
import warnings

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import compiler, nn, optim
from tinygrad_rl.training import stepping

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.sin(X[:, :1])


@pytest.fixture
def compiled(monkeypatch):
    """Make 100 steps worth compiling, and list the steps that fit gives to jit."""
    steps, jit = [], compiler.jit
    monkeypatch.setattr(stepping, "COMPILING_COST", 0)
    monkeypatch.setattr(stepping, "COMPILING_COST_PER_NODE", 100)
    monkeypatch.setattr(compiler, "jit", lambda f: steps.append(jit(f)) or steps[-1])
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
    assert [step.traces for step in compiled] == [2 if "batch_size" in settings else 1]


def test_a_compiled_run_stops_in_the_very_epoch_that_reaches_the_target(compiled):
    history = assert_same_as_eager(dense, epochs=5000, target_loss=0.004)
    assert history.stopped == "target_loss" and [step.traces for step in compiled] == [1]


@pytest.mark.parametrize("settings", [{"epochs": 30}, {"epochs": 10**9, "target_loss": 0.5}])
def test_a_job_that_is_short_or_stops_early_is_not_compiled(compiled, settings):
    train(dense(), **settings)
    assert compiled == []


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

    with warnings.catch_warnings(action="error"):
        assert_same_as_eager(make)
    assert len(compiled) == 1
    with pytest.raises(tg.TraceError):
        train(make(), jit=True)


def test_a_callback_that_keeps_changing_the_model_does_not_keep_compiling(compiled):
    net = dense()
    train(net, callback=lambda history: setattr(net[0], "p", 0.5 / history.epochs))
    assert compiled[0].traces <= 4


def test_a_model_that_a_callback_makes_untraceable_goes_on_eagerly(compiled):
    class Switching(Branching):
        branches = False

        def forward(self, x):
            return super().forward(x) if self.branches else nn.Linear.forward(self, x)

    losses = []
    for jit in (None, False):
        net = Switching(3, 1, dtype=np.float64, rng=0)
        switch = functools.partial(setattr, net, "branches")
        losses.append(train(net, callback=lambda h, f=switch: f(h.epochs > 9), jit=jit)[0].loss)
    assert compiled[0].traces == 1
    np.testing.assert_allclose(*losses, rtol=1e-8)


def test_without_the_jit_extra_a_long_job_runs_eagerly_and_quietly(compiled, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with warnings.catch_warnings(action="error"):
        assert train(dense())[0].epochs == 100
    assert compiled == []


def test_a_bad_label_gets_the_same_error_as_in_eager_training(compiled):
    labels = np.array([0, 1] * 5 + [0, 2])
    with pytest.raises(tg.ArgumentError, match="from 0 to 1, and got 2"):
        train(nn.Linear(3, 2, rng=0), labels, loss=nn.cross_entropy, shuffle=False)
