"""When a step is compiled, and how it goes on eagerly when it cannot be."""

import math
import warnings

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.compiler.runtime import variant


def test_shapes_that_do_not_come_again_are_not_compiled():
    step = tg.jit(lambda x: x.sum())
    assert [step(np.ones(n)) for n in range(1, 151)] == list(range(1, 151))
    assert step.traces == 1


def test_a_shape_that_keeps_coming_is_compiled():
    step = tg.jit(lambda x: x.sum())
    step(np.ones(2))
    assert {step(np.ones(3)) for _ in range(2000)} == {3}
    assert step.scan(np.ones((5000, 4))).tolist() == [4] * 5000
    assert step.traces == 3


@pytest.mark.parametrize(("jit", "traces"), [(False, 0), (None, 0), (True, 1)])
def test_a_few_calls_are_compiled_only_when_asked(jit, traces):
    step = auto_jit(tg.relu, jit)
    assert step.scan(np.array([-1.0, 2.0])).tolist() == [0, 2]
    assert step.traces == traces


def test_a_scan_that_meets_a_refusal_applies_each_row_once(monkeypatch):
    guarded = variant.guarded_trace
    monkeypatch.setattr(variant, "guarded_trace", lambda f, call, own_only: guarded(f, call))
    total = tg.Parameter(0.0)
    step = auto_jit(lambda t: total.assign(total.data + np.bincount(t).sum()), None)
    step.expect(math.inf)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        step.scan(np.array([[0, 1]] * 5 + [[0, 0]] + [[0, 1]] * 4))
    assert (total.item(), step.traces, len(said)) == (20, 1, 1)


@pytest.mark.filterwarnings("error")
def test_an_eager_call_is_as_quiet_as_a_compiled_one_unless_asked_to_raise():
    step = auto_jit(np.log, False)
    assert step(np.zeros(1)) == -np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        step(np.zeros(1))
