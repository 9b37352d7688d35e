"""Steps that touch what is outside them. Each compiles and stays right, or runs eagerly."""

import abc
import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib.util
import io
import itertools
import logging
import math
import operator
import os
import re
import sys
import threading
import time
import types
import typing
import warnings
import weakref
from collections.abc import Iterable

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, normal, sampled
from tinygrad_rl import nn, optim, rl
from tinygrad_rl.compiler.guards import guarded_trace
from tinygrad_rl.compiler.tracing.refusals import RunEagerly

X = normal(4, 3)
VARIABLE = "TINYGRAD_RL_TEST_GAMMA"


@pytest.fixture(autouse=True)
def clean_environment():
    yield
    os.environ.pop(VARIABLE, None)


@dataclasses.dataclass
class Config:
    gamma: float = 2.0


def eagerly(function, *calls):
    """Return the results of a step that must run eagerly, and say why once, at a line of ours."""
    step = tg.jit(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [step(*call) for call in calls]
    (message,) = [str(x.message) for x in caught if "eagerly" in str(x.message)]
    assert re.search(r"test_outside\.py:\d+", message), message
    return results


# Each source gives (read, write) for a number that starts at 2.


def by_setattr(owner, read):
    return functools.partial(read, owner), functools.partial(setattr, owner, "gamma")


def by_setitem(owner, key, read):
    return functools.partial(read, owner), functools.partial(operator.setitem, owner, key)


def class_of_a_new_object():
    class Local:
        gamma = 2.0

    def read():
        made = Local()
        return made.gamma

    return read, functools.partial(setattr, Local, "gamma")


def overridden_method():
    class Base:
        def gamma(self):
            return 2.0

    class Derived(Base):
        def gamma(self):
            return super().gamma()

    return Derived().gamma, lambda value: setattr(Base, "gamma", lambda self: value)


def descriptor():
    class Shared:
        gamma = 2.0

        def __get__(self, instance, owner):
            return self.gamma

    shared = Shared()
    holder = type("Holder", (), {"value": shared})()
    return lambda: holder.value, functools.partial(setattr, shared, "gamma")


def attribute_that_comes_later():
    held = [types.SimpleNamespace()]
    return lambda: getattr(held[0], "gamma", 2.0), functools.partial(setattr, held[0], "gamma")


def cached_getter():
    settings_of = functools.cache(lambda: {"gamma": 2.0})
    return lambda: settings_of()["gamma"], functools.partial(
        operator.setitem, settings_of(), "gamma"
    )


def environment():
    os.environ[VARIABLE] = "2"
    return lambda: float(os.getenv(VARIABLE)), lambda x: os.environ.update({VARIABLE: str(x)})


def context_variable():
    variable = contextvars.ContextVar("gamma", default=2.0)
    return lambda: variable.get(), variable.set


def stream():
    text = io.StringIO("2.0")
    return lambda: float(text.getvalue()), lambda x: (text.seek(0), text.write(str(x)))


def event():
    flag = threading.Event()
    return lambda: 5.0 if flag.is_set() else 2.0, lambda x: flag.set() if x == 5 else flag.clear()


def polynomial():
    constant = np.poly1d([2.0])
    return lambda: float(constant(0.0)), functools.partial(operator.setitem, constant, 0)


WATCHED = {
    "attribute": lambda: by_setattr(Config(), lambda c: c.gamma),
    "astuple": lambda: by_setattr(Config(), lambda c: dataclasses.astuple(c)[0]),
    "deepcopy": lambda: by_setattr(Config(), lambda c: copy.deepcopy([c])[0].gamma),
    "computed name": lambda: by_setattr(Config(), lambda c, x="ma": getattr(c, f"gam{x}")),
    "attrgetter": lambda: by_setattr(Config(), lambda c: operator.attrgetter("gamma")(c)),
    "__getattribute__": lambda: by_setattr(Config(), lambda c: c.__getattribute__("gamma")),
    "argparse": lambda: by_setattr(argparse.Namespace(gamma=2.0), lambda c: c.gamma),
    "text of a namespace": lambda: by_setattr(
        types.SimpleNamespace(gamma=2.0), lambda c: float(f"{c}"[-4:-1])
    ),
    "key of a dict": lambda: by_setattr(
        key := argparse.Action([], ""), lambda _, d={key: 0}: getattr(next(iter(d)), "gamma", 2.0)
    ),
    "WeakKeyDictionary": lambda: by_setitem(
        weakref.WeakKeyDictionary({Config: 2.0}), Config, lambda x: x[Config]
    ),
    "list": lambda: by_setitem([2.0], 0, lambda x: functools.reduce(max, itertools.chain(x))),
    "array": lambda: by_setitem(np.array([2.0]), 0, lambda x: math.fsum(x)),
    "ChainMap": lambda: by_setitem(collections.ChainMap({"g": 2.0}), "g", lambda x: x["g"]),
    "class of a new object": class_of_a_new_object,
    "overridden method": overridden_method,
    "descriptor": descriptor,
    "attribute that comes later": attribute_that_comes_later,
}
GET = collections.UserDict(by=functools.partial(getattr))
HIDDEN = {
    "functools.cache": cached_getter,
    "os.getenv": environment,
    "os.environ": lambda: (lambda: float(os.environ[VARIABLE]), environment()[1]),
    "ContextVar": context_variable,
    "stream": stream,
    "Event": event,
    "poly1d": polynomial,
    "memoryview": lambda: by_setitem(np.array([2.0]).data, 0, lambda x: x[0]),
    "str.format": lambda: by_setattr(Config(), lambda c: float("{0.gamma}".format(c))),  # noqa: UP030, UP032
    "partial of getattr": lambda: by_setattr(Config(), lambda c: GET["by"](c, "gamma") * 1),
    "eval": lambda: by_setattr(Config(), lambda c: eval("c.gamma")),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", WATCHED.values(), ids=WATCHED)
def test_what_can_be_watched_compiles_and_is_read_again_after_a_change(source):
    read, write = source()
    step = tg.jit(lambda x: x * read())
    assert (step(1.0), step(3.0), step.traces) == (2, 6, 1)
    write(5.0)
    assert (step(1.0), step.traces) == (5, 2)


@pytest.mark.parametrize("source", HIDDEN.values(), ids=HIDDEN)
def test_what_cannot_be_watched_runs_eagerly_and_says_so_once(source):
    read, write = source()

    def calls():
        yield (1.0,)
        write(5.0)
        yield (1.0,)

    step = tg.jit(lambda x: x * read())
    with pytest.warns(UserWarning, match=r"test_outside\.py:\d+") as caught:
        assert [step(*call) for call in calls()] == [2, 5]
    assert len(caught) == 1


@pytest.mark.parametrize("read", [lambda path: float(path.read_text()), np.loadtxt, np.fromfile])
def test_a_file_is_read_on_each_call(read, tmp_path):
    path, step = tmp_path / "gamma.txt", tg.jit(lambda x: x * read(path))
    for text in ("2.000000", "5.000000"):
        path.write_text(text)
        with warnings.catch_warnings(action="ignore"):
            assert step(1.0) == read(path)


def test_a_users_module_with_the_name_of_a_standard_one(tmp_path, monkeypatch):
    (tmp_path / "profile.py").write_text("gamma = 2.0\ndef get(): return gamma")
    spec = importlib.util.spec_from_file_location("profile", tmp_path / "profile.py")
    profile = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "profile", profile)
    spec.loader.exec_module(profile)
    step = tg.jit(lambda x: x * profile.gamma * profile.get())
    assert step(1.0) == 4
    profile.gamma = 3.0
    assert (step(1.0), step.traces) == (9, 2)


# Replaced code.


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    "place",
    [
        lambda net: (net[0], "forward"),
        lambda net: (net, "forward"),
        lambda net: (nn.Linear, "forward"),
        lambda net: (nn.Module, "__call__"),
        lambda net: (nn, "mse_loss"),
        lambda net: (np, "tanh"),
        lambda net: (tg.Tensor, "sum"),
        lambda net: (tg.Tensor, "__neg__"),
    ],
)
def test_a_function_of_a_library_that_is_replaced_after_the_trace_is_used(place, monkeypatch):
    net = nn.Sequential(nn.Linear(3, 3, rng=0), nn.Linear(3, 3, rng=1))

    def function(x):
        return -nn.mse_loss(np.tanh(net(x)), x).sum()

    step = tg.jit(function)
    before = step(X).item()
    monkeypatch.setattr(*place(net), doubled(getattr(*place(net))))
    assert step(X).item() == pytest.approx(function(X).item())
    assert step(X).item() != pytest.approx(before)


def test_an_optimizers_rule_that_is_replaced_is_used():
    w = tg.Parameter(1.0)
    opt = optim.SGD([w], lr=0.5)
    step = tg.jit(lambda: opt.minimize(w * 1))
    step()
    opt.rule = lambda w, g: (w - 10 * g,)
    step()
    assert w.item() == -9.5


@pytest.mark.parametrize("put", [setattr, object.__setattr__])
def test_a_method_of_one_layer_can_be_replaced_and_put_back(put):
    layer = nn.Linear(3, 1, rng=0)
    step, expected = tg.jit(layer), layer(X).data
    assert_same(step(X).data, expected)
    put(layer, "forward", doubled(layer.forward))
    assert_same(step(X).data, 2 * expected)
    del layer.forward
    layer.note = "an attribute that the step does not read"
    assert_same(step(X).data, expected)
    assert step.traces == 2


def test_a_batch_that_holds_more_than_its_fields_runs_eagerly():
    @dataclasses.dataclass
    class Batch:
        x: np.ndarray

        def __post_init__(self):
            self.size = float(self.x.sum())

    assert eagerly(lambda batch: batch.size, *[(Batch(*x),) for x in ARRAYS]) == [3, 4]


def test_a_learner_uses_a_forward_that_is_replaced_once_it_has_compiled():
    v = rl.VTable(2)
    learner = rl.TDLearner(v, optim.SGD(v.parameters(), lr=0.5), jit=True)
    assert learner.update(0, 1.0, 1, True) == 1
    v.forward = doubled(v.forward)
    assert learner.update(0, 1.0, 1, True) == 0


def test_a_constant_tensor_that_starts_to_need_a_gradient_is_not_passed_over():
    w, scale = tg.Parameter(1.0), tg.Tensor(2.0)
    step = tg.jit(lambda: (w * scale).backward())
    step()
    scale.requires_grad = True
    with pytest.raises(tg.TraceError, match="tracked Tensor"):
        step()


def test_own_only_stops_before_any_code_of_the_users_runs():
    net, calls = nn.MLP([3, 2, 1], np.tanh, rng=0), []
    assert guarded_trace(net, ((X,), {}), own_only=True)[0].results
    net.layers[0].forward = lambda x: calls.append(x)
    with pytest.raises(RunEagerly, match=r"test_outside\.py"):
        guarded_trace(net, ((X,), {}), own_only=True)
    assert not calls


# Effects.


SAY = {"to": functools.partial(print, end="")}


def prints_in_a_finally_block(x):
    try:
        print("a", end="")
    except BaseException:
        print("never", end="")
    finally:
        print("b", end="")


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: print("ab", end=""),
        lambda x: sys.stdout.write("ab"),
        lambda x: list(map(functools.partial(print, end=""), "ab")),
        lambda x: SAY.get("to")("ab"),
        prints_in_a_finally_block,
    ],
)
def test_an_effect_and_the_update_happen_once_for_each_call(effect, capsys):
    w, log = tg.Parameter(0.0), []

    def function(x):
        w.assign(w.data + x)
        log.append(len(log))
        effect(x)

    eagerly(function, (1.0,), (1.0,), (1.0,))
    assert (capsys.readouterr().out, w.item(), log) == ("ababab", 3, [0, 1, 2])


def test_logging_and_warnings_happen_on_each_call(caplog):
    logger = logging.getLogger("steps")
    eagerly(lambda x: logger.error("at %s", x), (1.0,), (2.0,))
    assert caplog.messages == ["at 1.0", "at 2.0"]
    step = tg.jit(lambda x: warnings.warn("mine", stacklevel=1))
    with pytest.warns(UserWarning, match="mine|eagerly") as caught:
        step(1.0), step(1.0), step(1.0)
    assert [str(x.message) for x in caught].count("mine") == 3


def test_an_effect_on_a_line_that_does_not_run_costs_nothing():
    verbose = False

    @tg.jit
    def step(x):
        if verbose:
            print(x)
        return x + 1

    assert (step(1.0), step.traces) == (2, 1)


def test_an_iterator_or_a_clock_is_refused_even_where_two_runs_agree():
    counter = itertools.count()
    for late in (lambda: next(counter) > 1000, lambda: time.time() < 0):
        with pytest.raises(tg.TraceError, match=r"test_outside\.py:\d+"):
            tg.jit(lambda x, late=late: x * 2 if late() else x)(1.0)
    assert next(counter) == 0


def test_an_attribute_that_is_set_on_a_computed_owner_is_refused_and_put_back():
    class Counted:
        calls = 0

        def __call__(self, x):
            type(self).calls += 1

    held = [Config()]

    def marks(x):
        held[0].seen = True

    for function in (Counted(), marks):
        with pytest.raises(tg.TraceError, match="it sets"):
            tg.jit(function)(1.0)
    assert (Counted.calls, vars(held[0])) == (0, {"gamma": 2.0})


# What a tracer cannot stand in for.


def swallows_a_refusal(x):
    try:
        return 1 / float(x.max())
    except Exception:
        return 0


def suppresses_a_refusal(x):
    with contextlib.suppress(RuntimeError):
        return 1 / float(x.max())
    return 0


def catches_a_singular_matrix(x):
    try:
        return np.linalg.inv(np.diag(x))[0, 0]
    except np.linalg.LinAlgError:
        return -1.0


def catches_an_overflow(x):
    try:
        with np.errstate(divide="raise"):
            return (1 / x).sum()
    except FloatingPointError:
        return -1.0


def adds_into_a_plain_array(x):
    o = np.zeros(2)
    alias = o
    o += x
    return alias.sum()


ARRAYS = [(np.array([1.0, 2.0]),), (np.array([0.0, 4.0]),)]


@pytest.mark.parametrize(
    ("function", "calls", "expected"),
    [
        (lambda x: x.sum() / 2 if type(x) is np.ndarray else x.sum(), ARRAYS, [1.5, 2]),
        (lambda x: type(x + 1).__name__, ARRAYS, ["ndarray"] * 2),
        (lambda x: f"loss {x.sum()}", ARRAYS, ["loss 3.0", "loss 4.0"]),
        (lambda x: str([x[0].item()]), ARRAYS, ["[1.0]", "[0.0]"]),
        (lambda x: repr(tg.Tensor(x[0])), ARRAYS, ["Tensor(1.)", "Tensor(0.)"]),
        (lambda x: hasattr(x, "strides"), ARRAYS, [True, True]),
        (lambda x: hasattr(x, "shape"), [(1.0,)], [False]),
        (lambda x: isinstance(x, Iterable), [(1.0,)], [False]),
        (lambda x: 1 if x is True else 0, [(True,), (False,)], [1, 0]),
        (lambda a, b: a is b, [ARRAYS[0] * 2, ARRAYS[0] + ARRAYS[1]], [True, False]),
        (lambda a, b: id(a) == id(b), [ARRAYS[0] * 2], [True]),
        (swallows_a_refusal, ARRAYS, [0.5, 0.25]),
        (suppresses_a_refusal, ARRAYS, [0.5, 0.25]),
        (catches_a_singular_matrix, ARRAYS, [1, -1]),
        (catches_an_overflow, ARRAYS, [1.5, -1]),
        (adds_into_a_plain_array, ARRAYS, [3, 4]),
    ],
)
def test_a_step_that_would_tell_a_tracer_from_its_value_runs_eagerly(function, calls, expected):
    assert eagerly(function, *calls) == expected


def test_a_primitive_that_swallows_a_refusal_gets_real_arrays():
    op = tg.primitive("inverse", swallows_a_refusal, lambda g, out, x: 0.0)
    step = tg.jit(op)
    assert ([step(*call) for call in ARRAYS], step.traces) == ([0.5, 0.25], 1)


@pytest.mark.filterwarnings("ignore:.*eagerly")
@pytest.mark.parametrize(
    ("function", "odd"),
    [
        (lambda a, b: a * b, (2**40, 2**40)),
        (lambda a, b: a + b, (2**62, 2**62)),
        (lambda a, b: a + b, (2**70, 1)),
        (lambda a, b: -a - b, (-(2**63), 0)),
        (lambda a, b: a**b, (10, 30)),
        (lambda a, b: a**b, (2, -1)),
        (lambda a, b: a << b, (1, 70)),
        (lambda a, b: (a * 1.0) ** (b / 2), (-4, 1)),
        (lambda a, b: round(a * 1e30 * (b - 2)), (1, 1)),
    ],
)
def test_python_numbers_keep_pythons_arithmetic(function, odd):
    step = tg.jit(function)
    assert (step(3, 2), step.traces) == (function(3, 2), 1)
    assert repr(step(*odd)) == repr(function(*odd))


@pytest.mark.parametrize("function", [lambda n: 1 / n, lambda n: 7 // n, lambda n: 7.0 % n])
def test_a_python_number_cannot_be_divided_by_zero(function):
    step = tg.jit(function)
    assert step(2) == function(2)
    with pytest.raises(ZeroDivisionError):
        step(0)


def test_clip_ignores_a_bound_that_the_integers_cannot_pass():
    x = np.uint8([0, 1, 200])
    assert_same(tg.jit(lambda x: np.clip(x, -1, 2))(x), np.uint8([0, 1, 2]))
    assert_same(tg.jit(np.clip)(x, 1, 300), np.uint8([1, 1, 200]))


@pytest.mark.filterwarnings("error")
def test_a_network_can_be_copied_in_a_step():
    net = nn.MLP([3, 2, 1], "tanh", rng=0)
    opt = optim.SGD(net.parameters(), lr=0.1)

    @tg.jit
    def step(x):
        before = copy.deepcopy(net)
        opt.minimize(net(x).sum())
        return before(x).data

    for _ in range(3):
        assert_same(net(X).data, step(X))
    assert step.traces <= 2


# Ordinary steps.


class Mode(enum.Enum):
    FAST = 1


class Pair(typing.NamedTuple):
    x: object
    scale: float


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.mode, self.lock = Config(), Mode.FAST, threading.Lock()
        self.layer0, self.layer1 = nn.Linear(3, 3, rng=0), nn.Linear(3, 3, rng=1)

    @property
    def gamma(self):
        return self.config.gamma

    def forward(self, x, mask=None):
        if mask is None and self.mode is Mode.FAST and isinstance(x, np.ndarray):
            x = x / math.sqrt(x.shape[-1])
        return self.layer1(np.tanh(self.layer0(x))) * self.gamma


@contextlib.contextmanager
def evaluating(net):
    net.eval()
    try:
        yield
    finally:
        net.train()


def in_a_with_block(net, x):
    with evaluating(net), tg.no_grad(), np.errstate(all="ignore"):
        return net(x)


def under_try(net, x):
    try:
        return net(x)
    except KeyboardInterrupt:
        return None


def with_an_import(net, x):
    from numpy import linalg

    return linalg.norm(net(x)) + np.finfo(x.dtype).eps + np.r_[1.0, 2.0].sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net(x),
        lambda net, x: sum((p * p).sum() for p in net.parameters()),
        lambda net, x: [p.sum() for k, p in net.named_parameters() if not re.search("bias", k)],
        lambda net, x: list(itertools.accumulate(x, operator.add)),
        lambda net, x: functools.reduce(lambda y, f: f(y), [net.layer0, net.layer1], x),
        lambda net, x: Pair(x, 2.0)._replace(scale=net.gamma),
        lambda net, x: x * dataclasses.replace(Config(), gamma=3.0).gamma,
        lambda net, x: x + np.random.default_rng(0).normal(size=3),
        lambda net, x: tg.grad(lambda y: net(y).sum())(x),
        lambda net, x: (x, f"{type(net).__name__} {{}}".upper(), "{}".format(x.shape)),  # noqa: UP032
        lambda net, x: nn.MaxPool2d(2)(x[None]),
        in_a_with_block,
        under_try,
        with_an_import,
    ],
)
def test_an_ordinary_step_compiles_once(function):
    net = Tower()
    step = tg.jit(function)
    for x in (X, X + 1):
        expected = function(net, x)
        assert_same(step(net, x), expected, 1e-5)
    assert step.traces == 1


# All of it together.

SOURCES = WATCHED | HIDDEN
EFFECTS = {
    "none": lambda world: None,
    "append": lambda world: world.log.append(1),
    "count": lambda world: setattr(world, "count", world.count + 1),
    "next": lambda world: next(world.counter),
    "draw": lambda world: world.rng.random(),
    "print": lambda world: print("x", file=world.out),
}


def outcome(wrap, kinds, effect, effect_first, script):
    """Return all that can be seen of a run. A refused call is made eagerly, as a user would."""
    sources = [SOURCES[kind]() for kind in kinds]
    world = types.SimpleNamespace(log=[], count=0, counter=itertools.count(), out=io.StringIO())
    world.rng, w = np.random.default_rng(0), tg.Parameter(1.0)
    opt, reads, act = optim.SGD([w], lr=0.125), [read for read, _ in sources], EFFECTS[effect]

    def function(x):
        if effect_first:
            act(world)
        opt.minimize(loss := w * x * math.prod([read() for read in reads]))
        if not effect_first:
            act(world)
        return loss.item()

    step, results = wrap(function), []
    for which, value in script:
        if which < len(sources):
            sources[which][1](value)
        try:
            results.append(step(value))
        except tg.TraceError:
            assert effect not in ("none", "print")
            results.append(function(value))
    seen = world.log, world.count, next(world.counter), world.rng.random(), world.out.getvalue()
    return results, w.item(), seen


@sampled(60, 2000)
@pytest.mark.filterwarnings("ignore:.*eagerly")
def test_compiled_equals_eager_whatever_a_step_reads_and_changes(examples):
    kinds = st.sampled_from(list(WATCHED)) | st.sampled_from(list(SOURCES))
    changes = st.tuples(st.integers(0, 3), st.sampled_from([2.0, 3.0, 5.0]))

    @seed(0)
    @settings(max_examples=examples, deadline=None, database=None)
    @given(
        st.lists(kinds, min_size=1, max_size=3),
        st.just("none") | st.sampled_from(list(EFFECTS)),
        st.booleans(),
        st.lists(changes, min_size=2, max_size=5),
    )
    def holds(kinds, effect, effect_first, script):
        scenario = kinds, effect, effect_first, script
        assert outcome(tg.jit, *scenario) == outcome(lambda function: function, *scenario)

    holds()


# Through fit and the learners.


@pytest.mark.filterwarnings("ignore:.*without jit")
def test_fit_follows_a_loss_that_counts_its_calls():
    def weights(jit):
        net, counter = nn.Linear(3, 3, dtype=np.float64, rng=0), itertools.count()
        x, opt = np.tile(X, (25, 1)), optim.SGD(net.parameters(), lr=0.01)

        def loss(prediction, target):
            return nn.mse_loss(prediction, target) + (next(counter) > 1000) * prediction.sum()

        tg.fit(net, x, x, loss=loss, optimizer=opt, epochs=80, batch_size=1, shuffle=False, jit=jit)
        return net.state_dict(), next(counter)

    np.testing.assert_equal(weights(None), weights(False))


def test_an_agent_uses_a_loss_that_is_replaced_after_learning_began():
    pytest.importorskip("gymnasium")
    agent = rl.DQN("CartPole-v1", seed=0, jit=True)
    agent.learn(1500)
    usual = agent.learner.loss

    def mine(*batch):
        raise LookupError(usual)

    agent.learner.loss = mine
    with pytest.raises(LookupError):
        agent.learn(200)


def test_isinstance_follows_an_object_whose_class_is_assigned():
    class Plain:
        pass

    class Doubling(Plain):
        pass

    mode = Plain()
    step = tg.jit(lambda x: 2 * x if isinstance(mode, Doubling) else x)
    assert step(3.0) == 3
    mode.__class__ = Doubling
    assert (step(3.0), step.traces) == (6, 2)


def test_errstate_around_a_call_runs_it_eagerly_only_while_it_asks_for_errors():
    step = tg.jit(lambda x: np.log(x))
    step(np.ones(2))
    with np.errstate(all="ignore"):
        assert np.isnan(step(-np.ones(2))).all()
    with np.errstate(all="raise"), pytest.warns(UserWarning, match="floating-point errors"):
        assert step(np.ones(2)).tolist() == [0, 0]
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        step(-np.ones(2))
    assert np.isnan(step(-np.ones(2))).all()
    assert step.traces == 1


def test_scipy_in_a_primitive_compiles_and_follows_what_the_primitive_reads():
    special, linalg = pytest.importorskip("scipy.special"), pytest.importorskip("scipy.linalg")
    config = Config()

    def forward(x):
        return linalg.solve(config.gamma * np.eye(2), special.softmax(x)) + special.logsumexp(x)

    step = tg.jit(tg.primitive("mixed", forward, lambda g, out, x: g))
    for config.gamma, level in [(2.0, 0.0), (2.0, 1.0), (4.0, 1.0)]:
        expected = 0.5 / config.gamma + level + math.log(2)
        np.testing.assert_allclose(step(np.full(2, level)), [expected] * 2)
    assert step.traces == 2


def test_an_optimizer_can_also_be_an_abstract_class():
    class Halving(optim.SGD, abc.ABC):
        pass

    w = tg.Parameter(8.0)
    opt = Halving([w], lr=0.25)
    step = tg.jit(lambda: opt.minimize(w**2))
    step(), step()
    assert w.item() == 2


@pytest.mark.parametrize("on_class", [True, False])
def test_what_a_subclass_adds_to_a_parameter_is_watched(on_class):
    class Scaled(tg.Parameter):
        scale = 1.0

    weights = [Scaled(2.0)]
    w = weights[0]
    steps = tg.jit(lambda x: x * w * w.scale), tg.jit(lambda x: x * w * weights[0].scale)
    assert [step(3.0).item() for step in steps] == [6, 6]
    (Scaled if on_class else w).scale = 5.0
    assert [step(3.0).item() for step in steps] == [30, 30]


def test_a_method_that_is_replaced_by_that_of_another_object_is_noticed():
    class Gain(Config):
        def apply(self, x):
            return self.gamma * x

    first = Gain(2.0)
    step = tg.jit(lambda x: first.apply(x))
    assert step(3.0) == 6
    first.apply = Gain(5.0).apply
    assert step(3.0) == 15


def test_an_element_of_an_input_has_no_length():
    assert eagerly(lambda x: hasattr(x[0], "__len__"), (np.ones(2),)) == [False]
