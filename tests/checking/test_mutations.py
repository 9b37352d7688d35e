"""The checker can fail: each rule of each primitive, corrupted in turn, is caught and named."""

import functools

import numpy as np
import pytest
from hypothesis import Phase, given, settings

import tinygrad_rl as tg
from tests.primitive_cases import CASES
from tinygrad_rl.operation import PRIMITIVES
from tinygrad_rl.ops.elementwise import flat
from tinygrad_rl.ops.indexing import dense

MUTATIONS = {
    "sign flipped": lambda gradient: -gradient,
    "scaled by 1.001": lambda gradient: gradient * 1.001,
    "offset by 0.001": lambda gradient: gradient + 0.001,
}


@functools.cache
def calls_of(name):
    calls = []
    settings(max_examples=40, phases=[Phase.generate])(
        given(CASES[name])(lambda c: calls.append(c))
    )()
    return calls


def mutants_of(name):
    """Yield the position of each rule with each mutation that changes it."""
    rules = PRIMITIVES[name].vjp
    if not isinstance(rules, tuple):
        rules = [rules] * max(len(call.operands) for call in calls_of(name))
    for position, rule in enumerate(rules):
        for mutation in MUTATIONS:
            # A slope of 0 is still 0 when it is flipped or scaled.
            if rule is not None and (rule is not flat or "offset" in mutation):
                yield position, mutation


def corrupted(rules, position, change):
    if isinstance(rules, tuple):
        wrong = lambda *args, **params: change(dense(rules[position](*args, **params)))  # noqa: E731
        return (*rules[:position], wrong, *rules[position + 1 :])
    return lambda *args, **params: [
        change(part) if k == position else part for k, part in enumerate(rules(*args, **params))
    ]


def first_fault(name):
    outer = np.tanh if name == "arctan" else np.arctan  # two flipped signs would cancel
    for call in calls_of(name):

        def among_others(*xs, call=call):
            return outer(call(*[x + 0.0 for x in xs]) / 7)

        try:
            tg.check_grad(among_others, *call.arrays)
        except tg.GradientError as error:
            if error.report.fault is not None:
                return error.report.fault
    return None


@pytest.mark.parametrize("name", [name for name, op in PRIMITIVES.items() if op.differentiable])
def test_each_corrupted_rule_is_caught_and_named(name, monkeypatch):
    op = PRIMITIVES[name]
    rules = op.vjp
    for position, mutation in list(mutants_of(name)):
        monkeypatch.setattr(op, "vjp", corrupted(rules, position, MUTATIONS[mutation]))
        fault = first_fault(name)
        assert fault is not None, f"rule {position}, {mutation}, was not caught"
        assert (fault.kind, fault.operation) == ("wrong rule", name)
        if len(fault.node.inputs) > 1:
            assert f"{name} for input {position} is wrong" in fault.message
