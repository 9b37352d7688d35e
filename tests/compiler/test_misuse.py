"""Every way to misuse jit. Each gives the eager result, or a clear error and no change."""

import _thread
import array
import collections
import copy
import dataclasses
import functools
import itertools
import math
import numbers
import operator
import random
import signal
import sys
import sysconfig
import threading
import time
import types
import weakref

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, normal, state_of
from tinygrad_rl import nn, optim
from tinygrad_rl.compiler.runtime import variant
from tinygrad_rl.compiler.tracing import tape

X, Y = normal(6, 3), normal(6, 2)
ONES = np.ones(2)
GAMMA = 2.0
CALLS = 0


@pytest.fixture(autouse=True, params=["native", "NumPy"])
def either_runner(request, monkeypatch):
    can = variant._can_be_native
    monkeypatch.setattr(
        variant, "_can_be_native", lambda program: request.param == "native" and can(program)
    )


class Learner:
    def __init__(self):
        self.net = nn.MLP([3, 5, 2], "tanh", dtype=np.float64, rng=0)
        self.opt = optim.Adam(self.net.parameters(), lr=0.01)

    def train(self, x, y):
        loss = nn.mse_loss(self.net(x), y)
        self.opt.minimize(loss)
        return loss

    def accumulate(self, x, y):
        nn.mse_loss(self.net(x), y).backward()

    def update(self):
        self.opt.step()


def both_ways(scenario):
    """Run ``scenario(learner, wrap)`` eagerly and compiled. Return the compiled steps."""
    steps, outcomes = [], []

    def compiling(function):
        steps.append(tg.jit(function))
        return steps[-1]

    for wrap in (compiling, lambda function: function):
        learner = Learner()
        outcomes.append((scenario(learner, wrap), state_of(learner.opt)))
    assert_same(*outcomes, 1e-10)
    return steps


# State.


def test_the_first_call_applies_one_update():
    both_ways(lambda learner, wrap: wrap(learner.train)(X, Y))


def test_eager_and_compiled_steps_mix():
    def scenario(learner, wrap):
        step, other = wrap(learner.train), wrap(learner.train)
        return [f(X, Y) for f in (step, learner.train, step, other, learner.train, other, step)]

    assert [step.traces for step in both_ways(scenario)] == [1, 1]


def test_assign_load_state_dict_and_lr_need_no_new_trace():
    def scenario(learner, wrap):
        step, net, opt = wrap(learner.train), learner.net, learner.opt
        step(X, Y)
        saved = net.state_dict(), opt.state_dict()
        net.layers[0].bias.assign(np.arange(5.0))
        opt.lr = 0.3
        changed = step(X, Y), state_of(opt)
        net.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
        return changed, step(X, Y)

    assert both_ways(scenario)[0].traces == 1


@pytest.mark.filterwarnings("ignore:step.. changed nothing")
def test_gradients_accumulate_across_calls_and_can_be_edited_between():
    def scenario(learner, wrap):
        accumulate, update = wrap(learner.accumulate), wrap(learner.update)
        bias = learner.net.layers[0].bias
        for _ in range(2):
            accumulate(X, Y), accumulate(X * 2, Y)
            gradient = bias.grad
            update()
            gradient[:2] = 7
            update()
            learner.opt.zero_grad()
        update()
        accumulate(X, Y)

    both_ways(scenario)


def test_gradients_can_be_edited_inside_the_step():
    def scenario(learner, wrap):
        first, second = learner.opt.params[:2]

        def clip():
            first.grad *= 0.5
            np.clip(second.grad, -0.01, 0.01, out=second.grad)

        wrap(lambda: (learner.accumulate(X, Y), clip(), learner.update()))()
        learner.accumulate(X, Y)
        wrap(clip)()

    both_ways(scenario)


def test_the_gradient_of_a_large_weight_on_one_example_can_be_read_and_added_to():
    def scenario(learner, wrap):
        learner.net = nn.MLP([50, 30, 2], "tanh", dtype=np.float64, rng=0)
        learner.opt = optim.SGD(learner.net.parameters(), lr=0.01)
        weight, xs = learner.net.layers[0].weight, normal(6, 50)
        train, read, seen = wrap(learner.train), wrap(lambda: weight.grad), []
        for then in (
            lambda: None,
            functools.partial(wrap(learner.accumulate), xs[0], Y[0]),
            functools.partial(wrap(learner.train), xs, Y),
            functools.partial(learner.accumulate, xs, Y),
            functools.partial(setattr, weight, "grad", np.ones((50, 30))),
            wrap(learner.update),
            wrap(learner.opt.zero_grad),
        ):
            for k in range(3):
                train(xs[k], Y[k]), then()
                seen += [read(), copy.copy(weight.grad)]
        return seen

    both_ways(scenario)


def test_freezing_a_weight_takes_effect():
    def scenario(learner, wrap):
        step = wrap(learner.train)
        for flag in (True, False, True):
            learner.net.layers[0].weight.requires_grad = flag
            step(X, Y)

    both_ways(scenario)


def test_a_replaced_layer_is_used():
    def scenario(learner, wrap):
        predict = wrap(learner.net)
        before = predict(X)
        learner.net.layers[1] = nn.Linear(5, 4, dtype=np.float64, rng=1)
        return before, predict(X)

    both_ways(scenario)


def test_an_array_that_was_read_or_returned_never_changes():
    learner = Learner()
    weight = learner.net.layers[0].weight
    step = tg.jit(lambda x: (learner.train(x, Y).data, weight.data, weight.grad, x))
    given = X.copy()
    kept = [weight.data, step(given), weight.data, weight.grad, learner.opt.state_dict()]
    copies = copy.deepcopy(kept)
    given[:] = 1
    step(given), step.scan([X, X])
    np.testing.assert_equal(kept, copies)
    with pytest.raises(ValueError, match="read-only"):
        weight.data[0] = 0


def test_a_graph_from_before_keeps_its_values():
    def scenario(learner, wrap):
        step = wrap(learner.train)
        step(X, Y)
        earlier = learner.net(X).sum()
        step(X, Y)
        learner.opt.zero_grad()
        earlier.backward()

    both_ways(scenario)


def test_weights_that_are_swapped_or_shifted_do_not_overwrite_each_other():
    a, b = tg.Parameter(np.arange(40.0)), tg.Parameter(-np.arange(40.0))

    @tg.jit
    def step():
        old = a.data
        a.assign(b.data[::-1] + 1)
        b.assign(old)
        a.assign(np.roll(a.data, 1))
        return old

    np.testing.assert_array_equal(step(), np.arange(40))
    np.testing.assert_array_equal(a.data, np.roll(1 - np.arange(40)[::-1], 1))
    np.testing.assert_array_equal(b.data, np.arange(40))


# What the step reads.


def test_python_numbers_are_inputs():
    step = tg.jit(lambda x, rate, n, ended: x * rate * n * (1 - ended))
    results = [
        step(ONES, *numbers)[0] for numbers in [(0.5, 2, False), (3.0, 4, False), (1.0, 1, True)]
    ]
    assert (results, step.traces) == ([1, 12, 0], 1)


def test_isinstance_answers_as_it_does_eagerly():
    def kinds(x):
        classes = np.ndarray, float, int, np.floating, numbers.Real, tg.Tensor
        return [isinstance(x, kind) for kind in classes], np.isscalar(x)

    step = tg.jit(kinds)
    for x in (ONES, 1.0, 1, np.float32(1), tg.Tensor(1.0)):
        assert step(x) == kinds(x)


def test_a_global(monkeypatch):
    def helper(x):
        return x * GAMMA

    step = tg.jit(lambda x: helper(x))
    assert step(1.0) == 2
    monkeypatch.setattr(sys.modules[__name__], "GAMMA", 5.0)
    assert step(1.0) == 5


def test_a_closure_name_and_a_function():
    gamma, activation = 2.0, np.square
    step = tg.jit(lambda x: activation(x * gamma))
    assert step(1.0) == 4
    gamma = 3.0
    assert step(1.0) == 9
    activation = np.negative
    assert step(1.0) == -3


@dataclasses.dataclass(slots=True)
class Slotted:
    gamma: float = 2.0


class Computed:
    gamma = 2.0

    @property
    def same(self):
        return self.gamma

    def method(self):
        return self.gamma


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def matched_by_name(cfg):
    match cfg:
        case Computed(gamma=gamma):
            return gamma


def matched_by_position(cfg):
    match cfg:
        case Slotted(gamma):
            return gamma


def module():
    config = types.ModuleType("config")
    config.gamma = 2.0
    return config


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: types.SimpleNamespace(gamma=2.0), lambda cfg: cfg.gamma),
        (Slotted, lambda cfg: cfg.gamma),
        (module, lambda cfg: cfg.gamma),
        (lambda: type("Config", (), {"gamma": 2.0}), lambda cfg: cfg.gamma),
        (lambda: Dotted(gamma=2.0), lambda cfg: cfg.gamma),
        (Computed, lambda cfg: cfg.same),
        (Computed, lambda cfg: cfg.method()),
        (Computed, lambda cfg: getattr(cfg, "gamma", 0)),
        (Slotted, lambda cfg: getattr(cfg, "".join(["gam", "ma"]))),
        (Slotted, lambda cfg: dataclasses.asdict(cfg)["gamma"]),
        (Slotted, lambda cfg: dataclasses.replace(cfg).gamma),
        (Slotted, lambda cfg: [cfg][0].gamma),
        (Computed, matched_by_name),
        (Slotted, matched_by_position),
        (Slotted, lambda cfg: sum(each.gamma for each in [cfg])),
        (Slotted, lambda cfg: (cfg if cfg else None).gamma),
        (Slotted, lambda cfg: copy.copy(cfg).gamma),
        (lambda: types.SimpleNamespace(gamma=2.0), lambda cfg: vars(cfg)["gamma"]),
    ],
)
@pytest.mark.parametrize("as_argument", [False, True])
def test_an_attribute_however_it_is_read(make, read, as_argument):
    cfg = make()
    step = tg.jit((lambda x, given: x * read(given)) if as_argument else lambda x, _: x * read(cfg))
    assert step(1.0, cfg if as_argument else None) == 2
    cfg.gamma = 5.0
    assert step(1.0, cfg if as_argument else None) == 5


@pytest.mark.parametrize(
    ("container", "key", "read"),
    [
        ({"gamma": 2.0}, "gamma", lambda held: held["gamma"]),
        ({"gamma": 2.0}, "gamma", lambda held: sum(held.values())),
        ({}, "gamma", lambda held: held.get("gamma", 2.0)),
        ([2.0], 0, lambda held: held[0]),
        ([2.0] * 100, 99, lambda held: held[-1]),
        (collections.deque([2.0]), 0, max),
        (array.array("d", [2.0]), 0, max),
        (bytearray([2]), 0, max),
        (np.array([2.0, 2.0]), 1, lambda held: (held * 1)[1]),
        (np.full((4, 4), 2.0)[::2, 0], 1, lambda held: held.max()),
    ],
)
def test_a_captured_container_or_array_that_is_edited(container, key, read):
    holder = types.SimpleNamespace(parts=[copy.deepcopy(container)])
    step = tg.jit(lambda x: x * read(holder.parts[0]))
    assert step(1.0) == 2
    holder.parts[0][key] = 5
    assert step(1.0) == 5


@pytest.mark.parametrize(
    "reader",
    [
        lambda cfg: tg.jit(lambda: cfg.gamma),
        lambda cfg: tg.no_grad()(lambda: cfg.gamma),
        lambda cfg: functools.partial(Computed.method, cfg),
        lambda cfg: functools.partial(lambda ref: ref().gamma, weakref.ref(cfg)),
        lambda cfg: functools.partial(lambda ref: ref().method(), weakref.ref(cfg)),
        lambda cfg: functools.partial(lambda proxy: proxy.gamma, weakref.proxy(cfg)),
        lambda cfg: functools.partial(
            lambda view: view["gamma"], types.MappingProxyType(vars(cfg))
        ),
        lambda cfg: functools.partial(operator.attrgetter("gamma"), cfg),
    ],
)
def test_an_attribute_behind_a_wrapper(reader):
    cfg = Computed()
    cfg.gamma = 2.0
    read = reader(cfg)
    step = tg.jit(lambda x: x * read())
    assert step(1.0) == 2
    cfg.gamma = 5.0
    assert step(1.0) == 5


@pytest.mark.parametrize(
    ("setup", "read", "change"),
    [
        ("def f(g=2.0): return g", "f()", "f.__defaults__ = (5.0,)"),
        ("def f(*, g=2.0): return g", "f()", "f.__kwdefaults__['g'] = 5.0"),
        ("def f(): return 2.0", "f()", "f.__code__ = (lambda: 5.0).__code__"),
        ("class F: __call__ = lambda _: 2.0\nf = F()", "f()", "F.__call__ = lambda _: 5.0"),
        ("class F:\n def __neg__(_): return 2.0\nf = F()", "-f", "F.__neg__ = lambda _: 5.0"),
        ("all = [settings]", "max(map(attrgetter('gamma'), all))", "settings.gamma = 5.0"),
        ("g = 2.0", "globals()['g']", "g = 5.0"),
        ("def f():\n from settings import gamma\n return gamma", "f()", "settings.gamma = 5.0"),
        ("def f():\n from .settings import gamma\n return gamma", "f()", "settings.gamma = 5.0"),
        ("d = {'g': 2.0}; values = d.values()", "sum(values)", "d['g'] = 5.0"),
        ("a = np.array([{'g': 2.0}])", "a[0]['g']", "a[0]['g'] = 5.0"),
        ("a = np.ma.array([5.0, -3.0], mask=False)", "a.sum()", "a[1] = np.ma.masked"),
    ],
)
def test_a_value_that_is_reached_in_an_unusual_way(setup, read, change, monkeypatch):
    names = {"__name__": "project.main", "__package__": "project", "np": np, "settings": module()}
    names["attrgetter"] = operator.attrgetter
    for name in ("settings", "project.settings"):
        monkeypatch.setitem(sys.modules, name, names["settings"])
    exec(f"{setup}\ndef step(x): return x * {read}", names)
    step = tg.jit(names["step"])
    assert (step(1.0), step(1.0), step.traces) == (2, 2, 1)
    exec(change, names)
    assert step(1.0) == 5


def test_isinstance_answers_alike_in_an_installed_package():
    file = f"{sysconfig.get_path('purelib')}/agents.py"
    asks = eval(compile("lambda x: isinstance(x, float)", file, "eval"), {"__name__": "agents"})
    assert tg.jit(asks)(1.0) is True


def test_what_the_step_does_not_read_may_change_freely():
    agent = types.SimpleNamespace(
        cfg={"gamma": 2.0, "episode": 0}, steps=0, memory=np.zeros((9, 2))
    )

    @tg.jit
    def step(x):
        if agent.cfg["gamma"] < 0:
            print(agent.steps)
        return x * agent.cfg["gamma"] * agent.memory.shape[1]

    for k in range(3):
        agent.steps = agent.cfg["episode"] = agent.memory[k] = k
        agent.cfg["gamma"] = float("2")
        assert step(1.0) == 4
    assert step.traces == 1


def test_a_value_that_changes_on_every_call_warns_once_and_stays_right():
    cfg = Slotted()
    step = tg.jit(lambda x: x * cfg.gamma)
    with pytest.warns(UserWarning, match="as arguments") as caught:
        for cfg.gamma in np.linspace(3, 4, 100).tolist():
            assert step(1.0) == cfg.gamma
    assert len(caught) == 1
    assert step.traces < 40


def test_dropout_draws_what_it_would_eagerly_and_obeys_eval():
    def outputs(wrap):
        layer = nn.Dropout(0.5, rng=3)
        step, constant = wrap(layer), wrap(lambda: layer(np.ones(50)))
        masks = [step(np.ones(50)), step(np.ones(50)), constant(), constant()]
        layer.eval()
        return [*masks, step(np.ones(50))]

    masks = outputs(tg.jit)
    assert_same(masks, outputs(lambda function: function))
    assert len({mask.data.tobytes() for mask in masks}) == 5


def test_a_mode_that_the_step_switches_and_switches_back():
    def scenario(learner, wrap):
        return wrap(lambda x: (learner.net.eval(), learner.net(x), learner.net.train())[1])(X)

    both_ways(scenario)


def test_a_rate_that_is_set_from_an_array_stays_a_python_number():
    opt = Learner().opt
    tg.jit(lambda rates: setattr(opt, "lr", rates[0]))(np.float32([0.25]))
    assert (type(opt.lr), opt.lr) == (float, 0.25)


def test_no_grad_around_a_call_is_obeyed():
    learner = Learner()
    step = tg.jit(learner.train)
    step(X, Y)
    with tg.no_grad(), pytest.raises(tg.NoGraphError):
        step(X, Y)


# What the step changes.


def count_in_a_global(world):
    global CALLS
    CALLS += 1


def count_in_an_attribute(world):
    world.count += 1


def count_in_a_dict(world):
    world.table["calls"] += 1


def count_in_an_array(world):
    world.array[0] += 1


def keep_a_result(world):
    world.latest = world.learner.net(X)


@pytest.mark.parametrize(
    "change",
    [
        count_in_a_global,
        count_in_an_attribute,
        count_in_a_dict,
        count_in_an_array,
        keep_a_result,
        lambda world: world.log.append(1),
        lambda world: np.random.rand(),  # noqa: NPY002
        lambda world: random.random() < 2,
        lambda world, draw=random.random: draw() < 2,
        lambda world, draw=np.random.rand: draw() < 2,
        lambda world: np.random.randint(2) < 2,  # noqa: NPY002
        lambda world: np.random.default_rng().random(),
        lambda world: next(world.counter),
        lambda world: time.perf_counter_ns(),
    ],
)
def test_a_step_that_changes_python_state_is_refused_and_changes_nothing(change):
    world = types.SimpleNamespace(count=0, table={"calls": 0}, array=np.zeros(1), log=[])
    world.rng, world.counter, world.learner = (
        np.random.default_rng(0),
        itertools.count(2),
        Learner(),
    )
    step = tg.jit(lambda x: world.learner.train(x * (change(world) or 1), Y))
    with pytest.raises(tg.TraceError, match="pass the value in"):
        step(X)
    assert (CALLS, world.count, world.table, world.array[0], world.log) == (
        0,
        0,
        {"calls": 0},
        0,
        [],
    )
    assert not hasattr(world, "latest")
    assert world.rng.random() == np.random.default_rng(0).random()
    assert_same(state_of(world.learner.opt), state_of(Learner().opt))


def test_a_counter_in_a_closure_is_refused_by_name():
    calls = 0

    def step():
        nonlocal calls
        calls += 1

    with pytest.raises(tg.TraceError, match="sets calls"):
        tg.jit(step)()
    assert calls == 0


def test_a_counter_in_a_parameter_works():
    calls = tg.Parameter(0, requires_grad=False)
    step = tg.jit(lambda _: calls.assign(calls + 1))
    step(0), step.scan(range(4))
    assert calls.item() == 5


def add_in_place(x):
    x += 1


def set_an_item(x):
    x[0] = 1


def edit_behind_a_view(x):
    y = x * 2
    view = y[:1]
    y += 1
    return view


def edit_a_tensors_data(x):
    (tg.Tensor(x) * 2).data[0] = 1


def fill_a_plain_array(x):
    np.zeros(2)[0] = x[0]


@pytest.mark.parametrize(
    "function", [add_in_place, set_an_item, edit_behind_a_view, edit_a_tensors_data]
)
def test_an_edit_that_others_could_see_is_refused(function):
    with pytest.raises(tg.TraceError, match="in place"):
        tg.jit(function)(np.ones(2))


def test_an_edit_of_a_given_list_is_refused():
    with pytest.raises(tg.TraceError, match="edits a list"):
        tg.jit(lambda x, log: log.append(x))(ONES, [])


# What cannot be traced.


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x if x.sum() > 0 else -x,
        lambda x, n: x if tg.Tensor(x)[0] else -x,
        lambda x, n: x if n else -x,
        lambda x, n: max(x[0], x[1]),
        lambda x, n: tg.Tensor(x).sum().item() > 0 and x,
    ],
)
def test_a_branch_is_refused_at_the_users_line(function):
    line = f"test_misuse.py:{function.__code__.co_firstlineno}"
    with pytest.raises(tg.TraceError, match=rf"{line}.*np\.where"):
        tg.jit(function)(ONES, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: float(x[0]),
        lambda x, n: math.exp(x[0]),
        lambda x, n: np.asarray(x),
        lambda x, n: [x for _ in range(n)],
        lambda x, n: x[:n],
        lambda x, n: ONES[n],
        lambda x, n: f"{x[0]:.2f}",
        lambda x, n: {1: 2.0}.get(n, 0.0),
        lambda x, n: fill_a_plain_array(x),
    ],
)
def test_a_conversion_is_refused(function):
    with pytest.raises(tg.TraceError, match="converts a value"):
        tg.jit(function)(ONES, 1)


@pytest.mark.parametrize("function", [lambda x: x[x > 0], np.nonzero, np.unique])
def test_a_shape_that_depends_on_values_is_refused(function):
    with pytest.raises(tg.TraceError, match="shape depends on values"):
        tg.jit(function)(ONES)


def test_a_shape_that_turns_out_to_depend_on_values_is_refused():
    step = tg.jit(np.bincount)
    step(np.array([0, 1]))
    with pytest.raises(tg.TraceError, match="cannot depend on values"):
        step(np.array([0, 5]))


def test_a_result_that_cannot_be_rebuilt_is_refused():
    with pytest.raises(tg.TraceError, match="returned a SimpleNamespace"):
        tg.jit(lambda x: types.SimpleNamespace(x=x))(ONES)


def test_a_gradient_through_a_result_is_refused_and_not_dropped():
    learner, other = Learner(), tg.Parameter(1.0)
    loss = tg.jit(learner.net)(X).sum() + other
    with pytest.raises(tg.NoGraphError, match="inside the step"):
        loss.backward()


def test_a_tracked_argument_keeps_its_gradient():
    cube = tg.jit(lambda x: x**3)
    assert cube(tg.Tensor(2.0)).item() == 8
    assert tg.grad(cube)(2.0) == 12


def test_a_captured_tracked_tensor_is_refused():
    w = tg.Tensor(1.0, requires_grad=True)
    for function in (lambda x: (w * x).backward(), lambda x: w.grad):
        with pytest.raises(tg.TraceError, match=r"tg\.Parameter"):
            tg.jit(function)(2.0)
    assert w.grad is None


def test_a_step_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(tape, "MOST_OPERATIONS", 100)
    with pytest.raises(tg.LimitError, match=r"tg\.scan"):
        tg.jit(lambda x: sum(x * k for k in range(10**9)))(1.0)


# Failures.


@pytest.mark.parametrize("bad", [2, -3, 10**12])
@pytest.mark.parametrize("late", [False, True], ids=["before the update", "after it"])
def test_an_index_out_of_range_raises_with_the_weights_untouched(bad, late):
    learner = Learner()

    @tg.jit
    def step(x, action):
        if late:
            learner.train(x, Y)
        q = learner.net(x)[0, action]
        learner.opt.minimize(q * q)

    for warm in (False, True):
        if warm:
            step(X, 1)
        before = state_of(learner.opt)
        with pytest.raises(
            IndexError, match=f"index {bad} is out of bounds for axis 1 with size 2"
        ):
            step(X, bad)
        np.testing.assert_equal(state_of(learner.opt), before)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_nan_that_becomes_an_index_does_what_it_does_eagerly(dtype):
    def outcome(function):
        function(np.zeros(1))
        try:
            with np.errstate(invalid="ignore"):
                return function(np.full(1, np.nan)).item()
        except IndexError:  # on x86-64; other processors give 0
            return None

    def look_up(x):
        return tg.Tensor([3.0, 4.0])[x.astype(dtype)]

    assert outcome(tg.jit(look_up)) == outcome(look_up)


@pytest.mark.parametrize(("dtype", "bad"), [("i1", 300), ("u1", -1), ("i4", 2**31), ("u8", -1)])
def test_a_python_integer_that_the_array_cannot_hold_raises_on_any_call(dtype, bad):
    step, x = tg.jit(operator.add), np.ones(2, dtype)
    assert step(x, 100).tolist() == [101, 101]
    with pytest.raises(OverflowError):
        step(x, bad)


def test_signed_and_unsigned_integers_compare_exactly():
    step = tg.jit(lambda a, b: (a == -1, a > b))
    results = step(np.uint64([2**64 - 1, 2**62 + 1]), np.int64([-1, 2**62]))
    assert np.array(results).tolist() == [[False, False], [True, True]]


def test_integers_shift():
    step = tg.jit(lambda x, n: (x << n, 1 << x, 64 >> n, x >> 1))
    assert_same(
        step(np.arange(3), 2), (np.array([0, 4, 8]), np.array([1, 2, 4]), 16, np.arange(3) // 2)
    )


def test_a_scan_that_fails_has_applied_the_rows_before():
    w = tg.Parameter(np.zeros(3))
    opt = optim.SGD([w], lr=1.0)
    with pytest.raises(IndexError):
        tg.jit(lambda i: opt.minimize(-w[i])).scan([0, 1, 3, 2])
    assert (w.tolist(), w.grad.tolist()) == ([1, 1, 0], [0, -1, 0])


def test_an_error_in_a_numpy_call_leaves_the_weights_untouched():
    learner = Learner()
    step = tg.jit(lambda a: (learner.train(X, Y), np.linalg.inv(a)))
    step(np.eye(2))
    before = state_of(learner.opt)
    with pytest.raises(np.linalg.LinAlgError):
        step(np.zeros((2, 2)))
    np.testing.assert_equal(state_of(learner.opt), before)


def test_a_check_on_values_holds_on_every_call():
    @tg.jit
    def step(x):
        (x > 0)._require(tg.ArgumentError("Expected positive numbers."))
        return x

    step(ONES)
    with pytest.raises(tg.ArgumentError, match="positive"):
        step(np.array([1.0, -1.0]))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_and_inf_spread_as_they_do_eagerly(poison):
    def scenario(learner, wrap):
        learner.net.activation = tg.relu
        x = X.copy()
        x[0, 0] = poison
        with np.errstate(all="ignore"):
            return wrap(learner.train)(x, Y)

    both_ways(scenario)


def test_the_branch_that_where_did_not_choose_stays_out_of_the_gradient():
    slope = tg.jit(tg.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum()))
    np.testing.assert_allclose(slope(np.array([-4.0, 9.0])), [0, 1 / 6])


def test_ctrl_c_stops_a_long_scan_between_rows(request):
    # A shell starts a background job with Ctrl-C ignored, and this scan would then never end.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    a, b = (tg.Parameter(np.zeros(1000), requires_grad=False) for _ in "ab")
    step = tg.jit(lambda x: (a.assign(a + x), b.assign(b + x)))
    rows = np.broadcast_to(1.0, 10**10)
    step.scan(rows[:2])
    timer = threading.Timer(0.05, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        step.scan(rows)
    timer.join()
    done = a[0].item()
    step(rows[0])
    assert 2 < done < len(rows)
    assert set(a.tolist() + b.tolist()) == {done + 1}


@pytest.mark.parametrize("args", [(X, Y[:2]), (1.0, 2.0)])
def test_scan_needs_rows_of_one_length(args):
    with pytest.raises(tg.ShapeError, match="one row for each call"):
        tg.jit(Learner().train).scan(*args)


@pytest.mark.parametrize(
    "x", [ONES * 1j, np.ma.masked_array(ONES, [True, False]), np.eye(2).view(np.matrix)]
)
def test_arrays_that_are_not_plain_real_numbers_are_refused(x):
    with pytest.raises(tg.DTypeError):
        tg.jit(np.sum)(x)
