"""A call of a module or a function is noted on its result, as one step."""

import weakref

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.core.notes.calls import calls_of


def test_calls_are_listed_from_the_outside_in_with_the_nodes_that_they_made():
    @tg.named_step(name="spread", formula="var({0})")
    def f(x, axis):
        return (2 * x).var(axis=axis)

    x = tg.Parameter([[1.0, 2.0]]) + 1
    y = f(x, 1)
    outer, inner = calls_of(y)
    assert (outer.name, outer.formula, outer.args[0] is x, outer.args[1]) == (
        "spread",
        "var({0})",
        True,
        1,
    )
    assert (inner.name, inner.formula, inner.kwargs) == ("var", None, {"axis": 1})
    made = [[n.op.name for n in nodes_of(y, since=call.since)] for call in (outer, inner)]
    assert made == [["multiply", "center", "sum_of_squares"], ["center", "sum_of_squares"]]


def test_a_layer_inside_a_container_is_a_call_too():
    net = nn.Sequential(nn.Conv2d(1, 1, 2, rng=0), nn.Identity())
    assert [call.name for call in calls_of(net(np.ones((1, 3, 3))))] == ["Sequential", "Conv2d"]


def test_a_call_that_detaches_its_argument_lets_the_earlier_graph_go():
    w = tg.Parameter(2.0)
    cell = tg.named_step(lambda state: state["h"].detach() * w)
    first = w * w
    earlier, second = weakref.ref(first), cell({"h": first})
    del first
    assert earlier() is None
    assert calls_of(second)[0].args == ({"h": None},)
