"""A call is one named step, and can be opened."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn


class Gate(nn.Module):
    def forward(self, x):
        return x * tg.sigmoid(x)


@tg.named_step
def cube(x):
    return x * x * x


CALLS = {
    "var": lambda x: x.var(),
    "einsum": lambda x: np.einsum("ij,kj->ik", x, x),
    "cross_entropy": lambda x: nn.functional.cross_entropy(x, [0, 2]),
    "LayerNorm": nn.LayerNorm(3, dtype=np.float64),
    "Conv2d": lambda x: nn.Conv2d(1, 1, 2, dtype=np.float64, rng=0)(x.reshape(1, 1, 2, 3)),
    "Gate": Gate(),
    "cube": cube,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_step_with_its_name_until_it_is_opened(name):
    x = tg.Parameter([[1.0, 2.0, 4.0], [0.5, -1.0, 3.0]], name="x")
    loss = np.sin(CALLS[name](x).named("r")).sum().named("L")
    closed, opened = (tg.explain(loss, "x_11", opened=which) for which in ((), name))
    assert f"= {name}(" in closed.text()
    assert {len(path.factors) for path in closed.paths} == {2}
    assert (
        len(opened.paths[0].elements) > len(closed.paths[0].elements) or opened.count > closed.count
    )
    loss.backward()
    assert closed.value == pytest.approx(x.grad[0, 0]) == opened.value


def test_opening_one_call_leaves_those_inside_it_closed():
    spread = tg.named_step(name="spread")(lambda x: np.sqrt(x.var() + 1))
    y = spread(tg.Parameter([1.0, 2.0, 6.0], name="x"))
    assert "v_1 = var(x)" in tg.explain(y, "x_1", opened="spread").text()
    assert "var(" not in tg.explain(y, "x_1", opened=True).text()
    with pytest.raises(tg.UnknownNameError, match="'spread', 'var'"):
        tg.explain(y, "x_1", opened="std")


def test_a_folded_path_keeps_both_ends_and_says_what_it_leaves_out():
    net = nn.MLP([3] * 9, "tanh", rng=0)
    text = tg.explain(net(np.ones(3))[0], "w_111").text()
    assert "· (9 factors, y_63 to z_21) · w_211 · tanh'(z_11) · y_01" in text


@pytest.mark.parametrize("variable", ["x_1", "x"])
def test_one_of_several_calls_opens_by_its_number(variable):
    x = tg.Parameter([1.0, 2.0, 6.0], name="x")
    loss = (x * x.var()).var()
    texts = [tg.explain(loss, variable, opened=which).text() for which in ((), "var#1", "var")]
    assert len(set(texts)) == 3
    with pytest.raises(tg.UnknownNameError, match="'var#1', 'var#2'"):
        tg.explain(loss, variable, opened="var#3")


def test_a_primitive_under_no_grad_is_not_written_as_if_it_acted_on_each_element():
    w = tg.Parameter([1.0, 2.0, 4.0], name="w")
    running = tg.primitive("running", np.cumsum, lambda g, y, x: np.cumsum(g[::-1])[::-1])
    total = tg.primitive("total", np.sum, lambda g, y, x: g * np.ones(3))

    def text(step):
        def loss():
            with tg.no_grad():
                target = 2 * step(w)
            return np.sum((w - target) ** 2)

        return tg.explain(loss, "w_1").text()

    assert "target_2 = (2·running(w))_2 = 6" in text(running)
    assert "target = 2·total(w) = 14" in text(total)
