"""Every entry of the table of primitives, against finite differences."""

import numpy as np
import pytest
from hypothesis import given

import tinygrad_rl as tg
from tests.primitive_cases import CASES
from tinygrad_rl.operation import PRIMITIVES


def test_every_primitive_has_sample_calls():
    assert sorted(CASES) == sorted(PRIMITIVES), "Add the primitive to tests/primitive_cases.py."


@pytest.mark.parametrize("name", PRIMITIVES)
def test_first_and_second_derivatives_match_finite_differences(name):
    judged = []

    @given(CASES[name])
    def check(call):
        try:
            report = tg.check_grad(call, *call.arrays, order=2)
        except tg.GradientError as error:
            if error.report.fault is not None:
                raise
        else:
            judged.append(report.checked)

        inputs = [tg.Tensor(x, requires_grad=True, dtype=np.float32) for x in call.arrays]
        result = call(*inputs)
        if result.requires_grad:
            result.backward(np.ones(result.shape))
            assert [(x.grad.shape, x.grad.dtype) for x in inputs] == [
                (x.shape, x.dtype) for x in inputs
            ]

    check()
    assert sum(judged) > 0, "Every sample call was at a kink."
