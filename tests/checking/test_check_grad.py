import copy
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, rl
from tinygrad_rl.checking import wrong_rules
from tinygrad_rl.checking.differences import ILL_CONDITIONED, KINK, UNDEFINED
from tinygrad_rl.ops import shapes

bad_cube = tg.primitive("cube", lambda x: x**3, lambda g, out, x: g * 2 * x**2)
X = np.random.default_rng(0).normal(size=(5, 4))


def failure(*args, **kwargs):
    with pytest.raises(tg.GradientError) as caught:
        tg.check_grad(*args, **kwargs)
    assert str(caught.value) == str(caught.value.report)
    return caught.value.report


def reasons(report):
    return {skip.element: skip.reason for skip in report.skips}


# Wrong rules


def test_a_wrong_rule_is_named_with_its_own_element_and_both_values():
    report = failure(lambda x: np.sum(np.sin(bad_cube(2 * x))), [[0.0, 0.0], [1.5, 0.0]])
    fault = report.fault
    assert (fault.kind, fault.operation, fault.element) == ("wrong rule", "cube", "x[1, 0]")
    assert (fault.expected, fault.actual) == pytest.approx((27, 18))
    assert "At x[1, 0] = 1.5" in report.failure


def test_the_wrong_one_of_several_rules_is_named():
    times = tg.primitive("times", np.multiply, lambda g, out, a, b: (g * b, g * b))
    assert "times for input 1 is wrong" in failure(times, 2.0, 3.0).fault.message


@pytest.mark.parametrize("use", [lambda g: 1, abs, lambda g: g * g, lambda g: g[::-1]])
def test_a_rule_that_mishandles_g_is_caught(use):
    sine = tg.primitive("sine", np.sin, lambda g, out, x: use(g) * np.cos(x))
    assert failure(sine, [0.5, 1.0, 2.0]).fault.operation == "sine"


def test_a_rule_that_gives_nan_is_wrong():
    broken = tg.primitive("broken", np.sin, lambda g, out, x: g * np.nan)
    assert failure(broken, np.ones(500)).fault.kind == "wrong rule"


@pytest.mark.parametrize("x", [1e-30, 1e-8, 1e8, 1e30])
def test_faults_show_at_any_scale(x):
    assert failure(bad_cube, x).fault.expected == pytest.approx(3 * x * x, rel=1e-6, abs=0)
    assert failure(lambda x: x * x.detach(), x).fault.kind == "cut"


def test_a_wrong_rule_is_found_under_a_term_that_drowns_it():
    assert failure(lambda x: 1e20 * x + bad_cube(x), 1.0).fault.operation == "cube"


def test_a_kink_elsewhere_does_not_hide_a_wrong_rule():
    assert failure(lambda x: np.sum(abs(x) + bad_cube(x)), [0.0, 1.0]).fault.operation == "cube"


def test_one_wrong_element_in_a_large_array_is_found():
    wrong = np.ones(50_000)
    wrong[31_415] = 1.01
    sine = tg.primitive("sine", np.sin, lambda g, out, x: g * np.cos(x) * wrong)
    assert failure(sine, np.linspace(-1, 1, 50_000)).fault.element == "x[31415]"


def test_rtol_admits_an_approximate_rule():
    rough = tg.primitive("rough", lambda x: np.pi * x, lambda g, out, x: 3.1416 * g)
    assert failure(rough, 1.0).fault.operation == "rough"
    assert tg.check_grad(rough, 1.0, rtol=1e-5).checked == 1


def test_a_fault_in_the_walk_itself_fails_the_check(monkeypatch):
    monkeypatch.setattr(
        "tinygrad_rl.core.backward.unbroadcast", lambda a, shape: 2 * shapes.unbroadcast(a, shape)
    )
    fault = failure(lambda x: x * np.ones(3), 1.0).fault
    assert (fault.expected, fault.actual) == pytest.approx((1, 2))


# Cuts


def under_no_grad(x):
    with tg.no_grad():
        factor = np.exp(x)
    return tg.softmax(x - x.max().detach()) * factor  # the detach is harmless


half_ruled = tg.primitive("half", np.multiply, (lambda g, out, a, b: g * b, None))


@pytest.mark.parametrize(
    ("f", "how"),
    [
        (lambda x: x * x.detach(), "detach"),
        (lambda x: x.detach(), "detach"),
        (lambda x: x + 1e-4 * x.detach(), "detach"),
        (lambda x: x + (np.round(x) - x).detach(), "detach"),
        (under_no_grad, "no_grad"),
        (lambda x: x * np.sin(x.data), ".data"),
        (lambda x: x * x[1].item(), ".data"),
        (lambda x: tg.leaky_relu(-x, x[0].item()), ".data"),
        (lambda x: half_ruled(x, x), "a rule of None"),
    ],
)
def test_a_cut_fails_as_a_cut_unless_it_is_meant(f, how):
    fault = failure(f, [0.7, 2.2]).fault
    assert fault.kind == "cut"
    assert f"cut by {how}" in fault.message
    assert tg.check_grad(f, [0.7, 2.2], hold_detached=True, order=2).checked == 4


def test_a_cut_is_placed_at_the_users_line():
    line = under_no_grad.__code__.co_firstlineno + 3
    assert f"test_check_grad.py, line {line}." in str(failure(under_no_grad, [1.0, 2.0]))


def test_a_cut_that_changes_nothing_passes():
    assert tg.check_grad(lambda x: tg.softmax(x - x.max().detach()), [1.0, 2.0]).checked == 2


def test_hold_detached_does_not_excuse_a_wrong_rule():
    report = failure(lambda x: bad_cube(x) * x.detach(), 2.0, hold_detached=True)
    assert report.fault.operation == "cube"


@pytest.mark.parametrize("target_recorded", [True, False])
def test_td_targets_are_held(target_recorded):
    net = nn.MLP([4, 6, 2], "tanh", rng=0)

    def loss():
        with tg.enable_grad() if target_recorded else tg.no_grad():
            target = rl.q_target(np.ones(5), net(X + 1), np.zeros(5, bool), discount=0.9)
        return rl.td_loss(net(X)[:, 0], target)

    report = tg.check_grad(loss, wrt=net.parameters(), order=2)
    assert (report.checked, report.skipped) == (2 * 44, 0)


def test_a_td_loss_that_cuts_its_prediction_fails():
    net = nn.MLP([4, 2], rng=0)

    def loss():
        target = rl.q_target(np.ones(5), net(X + 1), np.zeros(5, bool), discount=0.9)
        return rl.td_loss(net(X).detach()[:, 0], target)

    assert failure(loss, wrt=net.parameters()).fault.kind == "cut"


# Points that cannot be judged


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: abs(x), KINK),
        (lambda x: 1e-12 * abs(x), KINK),
        (np.sign, KINK),
        (np.cbrt, KINK),
        (np.sqrt, UNDEFINED),
        (np.log, UNDEFINED),
        (lambda x: tg.relu(x) - tg.relu(-x), "a kink inside, at relu"),
        (lambda x: np.where(x == 0, 0, x), "a kink inside, at where"),
    ],
)
def test_a_point_with_no_derivative_is_skipped(f, reason):
    report = tg.check_grad(f, [0.0, 1.0])
    assert (report.checked, reasons(report)) == (1, {"x[0]": reason})


def test_a_function_that_guards_its_domain_is_skipped_at_the_edge():
    def guarded(x):
        assert np.all(x >= 0)
        return x * x

    assert reasons(tg.check_grad(guarded, [0.0, 1e-9])) == {"x[0]": UNDEFINED}


def test_a_point_beside_a_kink_is_checked():
    assert tg.check_grad(lambda x: abs(x - 1), [1 - 1e-8, 1 + 1e-8]).skipped == 0


def test_a_check_that_skips_everything_fails():
    assert reasons(failure(lambda x: abs(x), 0.0)) == {"x": KINK}
    report = failure(lambda x: x + 1e18, 1.0)
    assert (report.fault, reasons(report)) == (None, {"x": ILL_CONDITIONED})
    assert "second order" in failure(lambda x: x * abs(x), 0.0, order=2).failure


def test_kinks_in_a_large_array_do_not_stop_the_rest():
    x = np.maximum(np.linspace(-1, 1, 2001), 0)
    report = tg.check_grad(tg.relu, x)
    assert (report.checked, report.skipped) == (1000, 1001)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (np.exp, [-700, -30, 1e-20, 0, 30, 700]),
        (np.log, [1e-300, 1e-10, 1e300]),
        (np.sin, [1e8]),
        (np.tanh, [-1000, 20]),
        (lambda x: 1e6 * x**3, [0]),
        (lambda x: 1e6 * np.cos(x), [0]),
    ],
)
def test_large_tiny_and_level_points_are_checked(f, x):
    assert tg.check_grad(f, x).checked == len(x)


@pytest.mark.parametrize(
    ("forward", "rule"),
    [
        (lambda x: np.log(1 + np.exp(x)), lambda g, y, x: g / (1 + np.exp(-x))),
        (lambda x: np.sin(x) / x, lambda g, y, x: g * (np.cos(x) - y) / x),
        (lambda x: np.sin(x.astype(np.float32)).astype(float), lambda g, y, x: g * np.cos(x)),
        (
            lambda x: x * (1 + np.tanh(x)),
            lambda g, y, x: g * (2 / (1 + np.exp(-2 * x)) + x / np.cosh(x) ** 2),
        ),
    ],
)
def test_formulas_that_lose_digits_raise_no_alarm(forward, rule):
    op = tg.primitive("naive", forward, rule)
    for x in [*np.linspace(-40, -10, 60), *np.geomspace(1e-12, 1e-3, 20)]:
        assert tg.check_grad(lambda x, y: (op(x), y), x, 1.0).passed


def test_steps_finer_than_rounding_raise_no_alarm():
    assert failure(np.sin, 1e20).fault is None
    assert failure(np.floor, 1e16).fault is None
    assert tg.check_grad(np.remainder, 0.0, 2.5e-25, order=2).skipped > 0


def test_a_nan_where_the_function_has_a_slope_fails_and_names_its_source():
    fault = failure(lambda x: np.sqrt(x * 0), [-1.0, 1.0]).fault
    assert (fault.kind, fault.operation, fault.expected) == ("not finite", "sqrt", 0)


def test_a_nan_is_not_blamed_on_an_element_that_is_left_out():
    fault = failure(lambda x: np.sum(np.cbrt(x * 0) + np.sqrt(tg.relu(x))), [-1.0, 1.0]).fault
    assert (fault.kind, fault.operation) == ("not finite", "cbrt")


def test_masked_actions_are_skipped_and_the_others_checked():
    report = tg.check_grad(tg.log_softmax, [0.0, -np.inf, 1.0])
    assert (report.checked, reasons(report)) == (2, {"x[1]": UNDEFINED})


def test_a_rule_need_not_hold_where_its_result_is_discarded():
    ramp = tg.primitive("ramp", abs, lambda g, out, x: g, elementwise=True)
    assert tg.check_grad(lambda x: np.where(x > 0, ramp(x), 0), [-1.0, 2.0]).checked == 2


# Second order


def off_the_graph(x):
    return x.data if isinstance(x, tg.Tensor) else x


@pytest.mark.parametrize("plain", [off_the_graph, np.asarray])
@pytest.mark.parametrize("hold", [False, True])
def test_a_rule_that_leaves_the_graph_fails_only_at_second_order(plain, hold):
    sine = tg.primitive("sine", np.sin, lambda g, out, x: g * np.cos(plain(x)))
    assert tg.check_grad(sine, [1.0, 2.0]).passed
    fault = failure(sine, [1.0, 2.0], order=2, hold_detached=hold).fault
    assert (fault.kind, fault.operation) == ("wrong rule", "sine")


def test_a_rule_that_cuts_g_fails_at_second_order():
    double = tg.primitive("double", lambda x: 2 * x, lambda g, y, x: 2 * off_the_graph(g))
    assert failure(double, [1.0, 2.0], order=2).fault.operation == "double"


def test_a_wrong_rule_inside_a_rule_is_named():
    quartic = tg.primitive("quartic", lambda x: x**4, lambda g, out, x: 4 * g * bad_cube(x))
    assert tg.check_grad(quartic, 2.0).passed
    assert failure(quartic, 2.0, order=2).fault.operation == "cube"


# Models


def test_a_float32_model_is_checked_in_float64():
    net = nn.MLP([4, 3, 1], "tanh", dtype=np.float32, rng=0)
    report = tg.check_grad(lambda x: net(x.astype(np.float32)), X, wrt=net.layers[1].parameters())
    assert (report.checked, report.skipped) == (24, 0)


def test_a_compiled_function_is_checked_like_any_other():
    net = nn.MLP([4, 3, 1], "tanh", rng=0)
    loss = tg.jit(lambda x: np.sum(net(x) ** 2))
    assert tg.check_grad(lambda: loss(X), wrt=net).checked == 19


def test_a_large_model_takes_few_calls():
    net, calls = nn.MLP([784, 512, 512, 10], rng=0), []
    x = np.random.default_rng(0).normal(size=(4, 784))

    def loss():
        calls.append(None)
        return np.mean(net(x) ** 2)

    assert tg.check_grad(loss, wrt=net).checked == 669_706
    assert 0 < len(calls) < 100


@pytest.mark.parametrize("fail_at", [None, 1, 2, 7])
def test_weights_gradients_and_counters_are_left_as_they_were(fail_at):
    net, calls = nn.MLP([4, 3, 1], "tanh", rng=0), []
    steps = tg.Parameter(0.0, requires_grad=False)
    net(X).sum().backward()
    before = [(p.data, p.grad.copy()) for p in net.parameters()]

    def loss():
        calls.append(None)
        steps.assign(steps + 1)
        total = net(X).sum()
        total.backward()
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        return total

    if fail_at is None:
        tg.check_grad(loss, wrt=net.parameters()[:2])
    else:
        with pytest.raises(KeyboardInterrupt):
            tg.check_grad(loss, wrt=net.parameters()[:2])
    assert steps.item() == 0
    for p, (data, grad) in zip(net.parameters(), before, strict=True):
        np.testing.assert_array_equal(p.data, data, strict=True)
        np.testing.assert_array_equal(p.grad, grad, strict=True)


def test_dropout_is_held_and_its_generator_does_not_advance():
    dropout = nn.Dropout(0.5, rng=0)
    twin = copy.deepcopy(dropout)
    assert tg.check_grad(lambda x: dropout(np.sin(dropout(x))), X, order=2).skipped == 0
    np.testing.assert_array_equal(dropout(tg.Tensor(X)).data, twin(tg.Tensor(X)).data)


# Arguments and reports


def test_arguments_and_results_may_be_containers():
    def f(p):
        return {"y": abs(p["w"]) @ p["b"], "total": p["b"].sum()}

    report = tg.check_grad(f, {"w": np.array([[1, 0]]), "b": np.ones(2)})
    assert (report.checked, reasons(report)) == (3, {"p['w'][0, 1]": KINK})


def test_named_tuples_dataclasses_and_none_are_containers_too():
    class Pair(NamedTuple):
        w: float
        b: float

    @dataclasses.dataclass
    class Model:
        pair: Pair
        gains: list
        absent: None = None

    def f(m, nothing):
        assert m.absent is nothing is None
        return Pair(abs(m.pair.w) * m.pair.b, None), abs(m.gains)

    report = tg.check_grad(f, Model(Pair(0.0, 2.0), [1.0, 0.0]), None)
    assert (report.checked, reasons(report)) == (2, {"m.pair.w": KINK, "m.gains[1]": KINK})


def test_it_works_under_no_grad_on_a_bare_weight_and_on_empty_arrays():
    w = tg.Parameter([1.0, 2.0], dtype=np.float32)
    with tg.no_grad():
        assert tg.check_grad(lambda: w, wrt=w).checked == 2
    assert tg.check_grad(np.sin, np.zeros((0, 2)), order=2).passed


def test_weights_that_the_function_does_not_use_are_pointed_out():
    a, b = tg.Parameter(1.0, name="a"), tg.Parameter(1.0, name="b")
    assert "does not use b." in str(tg.check_grad(lambda: a * a, wrt=[a, b]))
    assert "uses none" in failure(lambda: a * a, wrt=[b]).failure


def test_misuse_is_refused_with_the_way_out():
    w = tg.Parameter(1.0)
    loss = w * w
    for call, advice in [
        (lambda: tg.check_grad(loss, wrt=[w]), "needs a function"),
        (lambda: tg.check_grad(lambda: loss + w, wrt=[w]), "before the check"),
        (lambda: tg.check_grad(lambda: w * w), "nothing to differentiate by"),
        (lambda: tg.check_grad(lambda: w * w, wrt=[loss]), "computed Tensor"),
        (lambda: tg.check_grad(lambda x: None, 1.0), "returned None"),
        (lambda: tg.check_grad(lambda x: x * np.random.default_rng().normal(), 1.0), "two results"),
        (lambda: tg.check_grad(np.sin, 1.0, order=3), "1 or 2"),
        (lambda: tg.check_grad(np.sin, 1.0, rtol=0), "between 0 and 1"),
    ]:
        with pytest.raises(tg.ArgumentError, match=advice):
            call()


def test_names_stay_text_in_the_html_of_a_report():
    w = tg.Parameter([0.0, 1.0], name="</script>")
    page = tg.check_grad(lambda: abs(w), wrt=w)._repr_html_()
    assert "&lt;/script&gt;[0]" in page
    assert "</script>" not in page


# wrong_rules


def test_wrong_rules_returns_the_node_and_changes_nothing():
    w = tg.Parameter([1.0, 2.0], dtype=np.float32)
    node = bad_cube(w)
    (fault,) = wrong_rules(np.sum(bad_cube(node)))
    assert fault.node is node
    assert w.grad is None


def test_wrong_rules_passes_over_kinks():
    ramp = tg.primitive("ramp", lambda x: np.maximum(x, 0), lambda g, out, x: g * (x >= 0))
    assert wrong_rules(ramp(tg.Parameter([-1.0, 0.0, 1e-12, 1.0])), builtins=True) == []


def test_wrong_rules_samples_a_long_graph_out_to_its_extremes():
    calls = []

    def capped(x):
        calls.append(None)
        return np.minimum(x, 997.5)

    op = tg.primitive("capped", capped, lambda g, out, x: g)
    w = tg.Parameter(0.0)
    total = sum(op(w + k * 7 % 1000) for k in range(1000))
    calls.clear()
    assert [fault.operation for fault in wrong_rules(total)] == ["capped"]
    assert 0 < len(calls) < 300


@pytest.mark.parametrize(
    ("rule", "told"), [(lambda g, out, x: 2 * x, True), (lambda g, out, x: g * x, False)]
)
def test_a_rule_that_forgets_g_is_told_so(rule, told):
    with pytest.raises(tg.GradientError, match="The rule of sq is wrong") as caught:
        tg.check_grad(tg.primitive("sq", np.square, rule), [1.0, 2.0])
    assert ("multiply all of it by g" in str(caught.value)) == told
