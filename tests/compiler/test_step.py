"""Calling a compiled step: arguments, results, methods, copies, scans and the source."""

import copy
import dataclasses
import gc
import pickle
import queue
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, check, normal
from tinygrad_rl import nn, optim
from tinygrad_rl.compiler.tracing.trace import trace


class Pair(NamedTuple):
    x: object
    y: object


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    y: object


class Agent:
    def __init__(self):
        self.w = tg.Parameter(np.zeros(2))
        self.opt = optim.SGD([self.w], lr=1.0)
        self.held = tg.jit(self._push)

    def _push(self, x):
        self.opt.minimize(-(self.w * x).sum())

    @tg.jit
    def decorated(self, x):
        self._push(x)


@tg.jit
def doubled(x):
    return x * 2


@pytest.mark.parametrize("pack", [Pair, Batch])
def test_arguments_and_results_keep_their_containers(pack):
    def function(batch, *, scale, mode):
        total = batch.x + batch.y["deep"][0]
        return {"both": pack(total, tg.Tensor(total)), mode: [total.sum().item() * scale, None, 3]}

    step = tg.jit(function)
    for seed in range(2):
        batch = pack(normal(3, seed=seed), {"deep": [normal(3, seed=5)]})
        result = step(batch, scale=seed + 0.5, mode="a")
        assert_same(result, function(batch, scale=seed + 0.5, mode="a"))
        assert type(result["both"]) is pack
    assert step.traces == 1
    assert "b" in step(batch, scale=0.5, mode="b")


def test_each_dtype_and_kind_is_traced_once():
    step = tg.jit(lambda x: x * 2)
    inputs = [np.array(1.0), np.float32(1), tg.Tensor(1.0), 1.0, 1]
    for x in inputs * 2:
        assert_same(step(x), x * 2)
    assert step.traces == len(inputs)


def test_any_memory_layout_is_read_rightly():
    base = normal(6, 6)
    for x in (base[:3, :3], base[::2, ::-2], base[:3, :3].T, np.broadcast_to(base[0, :3], (3, 3))):
        assert_same(doubled(x), x * 2)
        assert_same(doubled.scan(x), x * 2)


def test_a_parameter_can_be_an_argument():
    step = tg.jit(lambda w, x: (w * x).backward())
    a, b = tg.Parameter(1.0), tg.Parameter(1.0)
    step(a, 2.0), step(b, 3.0), step(a, 5.0)
    assert (a.grad, b.grad) == (7, 3)


def test_a_result_converts_and_pickles_as_a_plain_tensor_does():
    w = tg.Parameter(3.0)
    result = tg.jit(lambda: (w * w).named("loss"))()
    assert (float(result), np.asarray(result), f"{result:.1f}", result.name) == (
        9,
        9,
        "9.0",
        "loss",
    )
    assert pickle.loads(pickle.dumps(result)).item() == 9


def test_one_compiled_step_can_call_or_scan_another():
    check(lambda x: doubled(x) + doubled.scan(x).sum(), normal(3, 2))


@pytest.mark.parametrize("name", ["held", "decorated"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_object_trains_its_own_weights(name, duplicate):
    agent = Agent()
    getattr(agent, name)(np.ones(2))
    other = duplicate(agent)
    assert type(other.w) is tg.Parameter
    getattr(other, name).scan(np.ones((2, 2)))
    assert (agent.w.tolist(), other.w.tolist()) == ([1, 1], [3, 3])


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_steps_and_weights_are_freed_with_their_object():
    agent = Agent()
    agent.held(np.ones(2)), agent.decorated(np.ones(2))
    weight = weakref.ref(agent.w)
    del agent
    gc.collect()
    assert weight() is None


class Scale(tg.Parameter):
    pass


class Forwarding(tg.Parameter):
    def __getattr__(self, name):
        raise AttributeError(name)


@pytest.mark.parametrize("kind", [tg.Parameter, Scale, Forwarding])
def test_a_parameter_keeps_its_class_and_outlives_its_steps(kind):
    w = kind(1.0, name="w")
    opt = optim.SGD([w], lr=1.0)
    step = tg.jit(lambda: opt.minimize(w * 3))
    step()
    assert type(w) is kind
    assert repr(w) == repr(kind(-2.0, name="w"))
    step()
    del step
    gc.collect()
    assert (w.item(), w.grad, hasattr(w, "misspelt")) == (-5, 3, False)


class Slotted:
    __slots__ = ("freed", "rate", "w")

    def __init__(self, freed):
        self.w, self.rate, self.freed = tg.Parameter(0.0), 1.0, freed

    def scaled(self, x):
        return self.rate * x

    @tg.jit
    def add(self, x):
        self.w.assign(self.w.data + self.scaled(x))

    def __del__(self):
        self.freed.append(self.w.item())


class SlottedWithWeakref(Slotted):
    __slots__ = ("__weakref__",)


@pytest.mark.parametrize("kind", [Slotted, SlottedWithWeakref])
def test_a_method_does_not_keep_an_object_with_slots_alive(kind):
    freed = []
    for start in (1.0, 2.0):
        instance = kind(freed)
        instance.add(start)
        instance.rate = 10.0
        instance.add.scan([1.0, 2.0])
        assert instance.add.traces >= 2
        del instance
        gc.collect()
    assert freed == [31, 32]


def test_an_integer_past_64_bits_is_computed_exactly():
    step = tg.jit(lambda n: n // 2)
    assert [step(6), step(2**80), step(8)] == [3, 2**79, 4]


def test_a_thread_that_reads_a_weight_takes_no_step_away():
    w = tg.Parameter(np.zeros(5000))
    step = tg.jit(lambda: w.assign(w.data + 1))
    step()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: [step() for _ in range(20_000)])
        while not training.done():
            assert np.ptp(w.data) == 0
    assert set(w.tolist()) == {20_001}


def test_threads_get_their_own_results():
    step = tg.jit(lambda x, k: (np.sort(x) * k).sum())
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda k: step(np.full(3000, float(k)), k), range(400))
    assert list(results) == [3000 * k * k for k in range(400)]


def test_other_threads_run_eagerly_as_usual_while_a_step_is_traced():
    w, results = tg.Parameter([1.0, 2.0]), queue.SimpleQueue()

    def eagerly():
        random.random()
        results.put((w[[1, 1]].sum().item(), nn.Dropout(rng=0)(w).data.tolist()))

    def run_beside(x):
        thread = threading.Thread(target=eagerly)
        thread.start(), thread.join()
        w.assign(w * x)

    eagerly()
    assert trace(run_beside, ((3.0,), {})).writes  # with no guards, which would not allow a thread
    assert (results.qsize(), w.tolist()) == (2, [1, 2])
    assert results.get() == results.get()


def test_scan_shares_numbers_and_stacks_results():
    step = tg.jit(lambda x, rate, *, offset: {"y": tg.Tensor(x * rate + offset), "first": x[0]})
    xs = normal(5, 2, dtype=np.float32)
    result = step.scan(xs, [0.5] * 5, offset=1.0)
    assert_same(result, {"y": tg.Tensor(xs * 0.5 + 1), "first": xs[:, 0]})
    assert step.scan(xs[:0], 0.5, offset=1.0)["y"].shape == (0, 2)


def test_scan_leaves_the_gradient_of_the_last_row_or_the_sum():
    agent, xs = Agent(), normal(5, 2)
    agent.held.scan(xs)
    assert_same((agent.w.data, agent.w.grad), (xs.sum(0), -xs[-1]))
    agent.opt.zero_grad()
    tg.jit(lambda x: (agent.w @ x).backward()).scan(xs)
    assert_same(agent.w.grad, xs.sum(0))


def test_a_schedule_can_run_inside_the_step():
    agent = Agent()

    @tg.jit
    def step(x):
        agent._push(x)
        agent.opt.lr *= 0.5

    step.scan(np.ones((3, 2)))
    assert (agent.w.tolist(), agent.opt.lr) == ([1.75, 1.75], 0.125)


def test_the_source_is_python_that_computes_the_same():
    def function(x, w):
        return tg.grad(lambda w: np.tanh(tg.softmax(x @ w.T)).sum())(w)

    x, w = normal(5, 4), normal(6, 4)
    names = {}
    exec(check(function, x, w).source, names)
    buffers = {name: np.zeros(64, dtype) for name, dtype in names["step"].__annotations__.items()}
    buffers["x"], buffers["w"] = x.ravel(), w.ravel()
    assert names["step"](**buffers) == 0
    assert_same(buffers["result"][:24].reshape(6, 4), function(x, w))


@pytest.mark.parametrize(
    "name", ["x\nimport os", "for", "exp", "1", "σ", "a'b\"", "step", "loop_1"]
)
def test_any_name_is_safe_in_the_source(name):
    w = tg.Parameter([1.0, 2.0], name=name)
    step = check(lambda x: np.exp(w * x), normal(2))
    assert "import os" not in step.source


def test_another_constant_needs_no_other_source():
    net = nn.MLP([2, 3, 1], rng=0)
    first, second = (check(lambda x, c=c: net(x) * c, normal(2)).source for c in (0.9, 0.99))
    assert first == second


def test_there_is_no_source_before_a_call():
    with pytest.raises(tg.TraceError, match="Call the step first"):
        _ = tg.jit(np.sum).source


def test_jit_needs_a_function():
    with pytest.raises(tg.ArgumentError, match="needs a function"):
        tg.jit(3)
