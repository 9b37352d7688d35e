"""Looking changes nothing, whatever state the function keeps and however it is looked at."""

import collections
import contextlib
import functools
import pickle
import random
import types

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim, testing
from tinygrad_rl.state.isolation import Isolation, remember

X = np.array([[0.5, -1.0], [2.0, 0.3]])
CALLS = 0


class Tally:
    __slots__ = ("count", "unset")


class Restless(nn.Module):
    """Each call changes state of every kind, and the output depends on all of it."""

    instances_called = 0

    def __init__(self):
        self.layer, self.dropout = nn.Linear(2, 2, dtype=np.float64, rng=0), nn.Dropout(0.3, rng=1)
        self.register_buffer("mean", np.zeros(2))
        self.frozen = tg.Parameter(1.0, requires_grad=False)
        self.edited, self.rebound, self.large = np.zeros(2), np.zeros(2), np.zeros(10_000)
        self.steps, self.rng, self.window = 0, np.random.default_rng(0), collections.deque([1], 2)
        self.table, self.tally = {"seen": [0.0]}, Tally()
        self.tally.count = 0
        self.optimizer = optim.Adam([tg.Parameter([1.0, 2.0])])

    def forward(self, x):
        global CALLS
        CALLS += 1
        Restless.instances_called += 1
        self.mean = self.mean.data + 1
        self.frozen.assign(self.frozen.data * 2)
        self.edited += 1
        self.large[-1] += 1
        self.rebound = self.rebound + 1
        self.steps += 1
        self.window.append(self.steps + 1)
        self.table["seen"].append(1.0)
        self.tally.count += 1
        self.tally.unset = self.new_attribute = True
        (inner,) = self.optimizer.params
        self.optimizer.minimize(np.sum(inner**2))
        self.layer.bias.grad *= 2
        counts = CALLS + Restless.instances_called + self.steps + self.tally.count + self.large[-1]
        noise = self.rng.normal() + np.random.random() + random.random()  # noqa: NPY002
        shift = self.mean + self.edited + self.rebound + inner.data + sum(self.window) + noise
        scale = self.frozen * (counts + sum(self.table["seen"]))
        return np.sum(self.dropout(np.tanh(self.layer(x))) * scale * shift)


def state_of(net):
    plain = {
        k: v
        for k, v in vars(net).items()
        if k not in ("optimizer", "tally", "layer", "dropout", "mean", "frozen") and k[0] != "_"
    }
    (inner,) = net.optimizer.params
    return repr(
        [
            {k: pickle.dumps(v) for k, v in plain.items()},
            net.state_dict(),
            [p.grad for p in net.parameters()],
            [inner.data, inner.grad, net.optimizer.state_dict()],
            [net.dropout.rng.bit_generator.state, np.random.get_state()[1:3], random.getstate()],  # noqa: NPY002
            [CALLS, Restless.instances_called, net.tally.count, hasattr(net.tally, "unset")],
        ]
    )


LOOKS = {
    "check_grad": lambda f: tg.check_grad(f, X),
    "second order": lambda f: tg.check_grad(f, X, order=2),
    "hold_detached": lambda f: tg.check_grad(f, X, hold_detached=True),
    "diagnose": lambda f: tg.diagnose(f, tg.Tensor(X)),
    "check_op": lambda f: testing.check_op(f, shapes=[(2, 2)], domain=(-1, 1), max_examples=2),
}
WRAPPERS = {
    "module": lambda net: net,
    "method": lambda net: net.forward,
    "closure": lambda net: lambda x: net(x),
    "default": lambda net: lambda x, model=net: model(x),
    "partial": lambda net: functools.partial(Restless.forward, net),
    "decorated": lambda net: tg.enable_grad()(net.forward),
    "compiled": lambda net: tg.jit(lambda x: net(x)),
}


@pytest.fixture
def net():
    net = Restless()
    net.layer(X).sum().backward()
    return net


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_state_of_every_kind_is_left_as_it_was(net, wrapper, look):
    before = state_of(net)
    LOOKS[look](WRAPPERS[wrapper](net))
    assert state_of(net) == before


@pytest.mark.parametrize("look", LOOKS)
def test_state_is_put_back_when_the_function_raises(net, look):
    def interrupted(x):
        net(x)
        raise KeyboardInterrupt

    before = state_of(net)
    with pytest.raises(KeyboardInterrupt):
        LOOKS[look](interrupted)
    assert state_of(net) == before


def test_the_same_call_changes_that_state_when_nobody_looks(net):
    before, restore = state_of(net), Isolation(net).restore
    for _ in range(2):
        net(tg.Tensor(X))
        assert state_of(net) != before
        restore()
        assert state_of(net) == before


def test_remember_rewinds_a_model_and_not_the_program_around_it(net):
    restore = remember(net)
    net(tg.Tensor(X))
    outside = (CALLS, Restless.instances_called, random.getstate())
    restore()
    assert (net.steps, net.frozen.item(), net.edited.tolist()) == (0, 1, [0, 0])
    assert (CALLS, Restless.instances_called, random.getstate()) == outside


def test_a_wrong_rule_is_still_found_among_changing_state(net):
    cube = tg.primitive("cube", lambda x: x**3, lambda g, out, x: g * 2 * x**2)
    with pytest.raises(tg.GradientError, match="rule of cube is wrong"):
        tg.check_grad(lambda x: net(cube(x)), X, wrt=net.layer)


def test_variables_of_a_closure_and_of_the_users_module_are_put_back_and_a_log_is_kept():
    count, memory, log = 0, [1.0], []
    settings = types.ModuleType("settings")
    settings.step = 0

    def f(x):
        nonlocal count
        count += 1
        memory[0] *= 2
        settings.step += 1
        log.append((count, memory[0], settings.step))
        return x * count * memory[0] * settings.step

    assert tg.check_grad(f, 1.0).checked == 1
    assert (count, memory, settings.step) == (0, [1.0], 0)
    assert len(log) > 1 and set(log) == {(1, 2.0, 1)}


@pytest.mark.parametrize("look", ["diagnose", "explain", "explain_step"])
def test_a_primitive_and_an_optimizer_that_count_their_calls_are_left_as_they_were(look):
    counts = collections.Counter()

    class Counting(optim.SGD):
        def rule(self, *values):
            counts["rule"] += 1
            return super().rule(*values)

    def forward(x):
        counts["forward"] += 1
        return np.sin(x)

    w = tg.Parameter(1.0, name="w")
    loss = tg.primitive("sine", forward, lambda g, out, x: g * np.cos(x))(w)
    before = dict(counts)
    if look == "explain_step":
        str(tg.explain_step(loss, Counting([w], lr=0.1)))
    else:
        str(tg.explain(loss, w) if look == "explain" else tg.diagnose(loss))
    assert counts == before


def test_a_primitive_may_keep_what_its_rule_needs():
    cache = {}

    def forward(x):
        cache["slope"] = np.cos(x)
        return np.sin(x)

    sine = tg.primitive("sine", forward, lambda g, out, x: g * cache["slope"])
    assert tg.check_grad(sine, [0.3, 1.0]).checked == 2
    assert cache == {}


def test_a_buffer_behind_another_librarys_object_is_put_back():
    buffer = tg.Parameter(1.0, requires_grad=False)
    holder = contextlib.nullcontext(buffer)

    def f(x):
        y = x * holder.enter_result
        holder.enter_result.assign(5.0)
        return y

    tg.check_grad(f, 1.0)
    tg.diagnose(f, tg.Tensor(1.0, True))
    assert buffer.item() == 1


def test_an_array_too_large_to_copy_cannot_be_edited_for_the_while():
    data = np.zeros(2**23 + 2)
    view = data[1:]
    with (
        pytest.raises(ValueError, match="read-only") as caught,
        Isolation(view, data),
    ):
        data[0] = 1
    assert "could not be undone" in caught.value.__notes__[0]
    assert not data.any() and data.flags.writeable and view.flags.writeable
