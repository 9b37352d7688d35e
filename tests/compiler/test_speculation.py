"""A rare branch is left out of the program, and a call that needs it is made again exactly."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, normal, state_of
from tinygrad_rl import nn, optim
from tinygrad_rl.operation import Operand

pytestmark = pytest.mark.usefixtures("each_runner")


def rarely(flag):
    return flag._rarely() if isinstance(flag, Operand) else flag


class Learner:
    """Draws before and after the rare branch, in which it zeroes the NaNs of a gradient."""

    def __init__(self, width):
        self.rng = np.random.default_rng(0)
        self.dropout = nn.Dropout(0.5, rng=self.rng)
        self.w = tg.Parameter(normal(width, width))
        self.opt = optim.Adam([self.w], lr=0.1)

    def step(self, x):
        self.opt.zero_grad()
        (self.dropout(tg.Tensor(x)) @ self.w).sum().backward()
        g = self.w.grad
        if rarely(np.isnan((g * g).sum())):
            self.w.grad = np.where(np.isnan(g), 0.0, g)
        self.opt.step()
        return self.dropout(self.w[0].detach())


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("rare_rows", [[], [0], [3], [2, 3, 7]])
def test_calls_that_need_the_rare_branch_equal_eager_ones(rare_rows, scan, width):
    xs = normal(8, width)
    xs[rare_rows] = np.nan
    eager, compiled = Learner(width), Learner(width)
    step = tg.jit(compiled.step)
    results = step.scan(xs) if scan else np.stack([step(x) for x in xs])
    assert_same(results, np.stack([eager.step(x) for x in xs]))
    assert_same(state_of(compiled.opt), state_of(eager.opt))
    assert compiled.rng.random() == eager.rng.random()
    assert step.traces == (2 if rare_rows[:1] > [0] else 1)


def test_the_rare_branch_does_no_work_on_other_calls():
    step = tg.jit(lambda x: np.sort(x) if rarely(np.isnan(x.sum())) else x)
    assert step(np.array([2.0, 1.0])).tolist() == [2, 1]
    assert step(np.array([np.nan, 1.0]))[0] == 1
    assert step(np.array([2.0, 1.0])).tolist() == [2, 1]
