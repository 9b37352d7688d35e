"""The lab of a function, through the requests that the front end sends."""

import functools
import json
import threading

import numpy as np
import pytest

import tinygrad_rl as tg
from examples import gallery
from tinygrad_rl import nn, optim, rl


def do(lab, action, name=None, text=None, **more):
    assert lab.session.answer({"do": action, "name": name, "text": text, **more}) is None
    return json.loads(json.dumps(lab.session.state, allow_nan=False))


def entry(state, name):
    return next(weight for weight in state["scene"]["weights"] if weight["name"] == name)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


@pytest.mark.parametrize("view", ["neurons", "ops", "matrix"])
def test_values_gradients_and_the_derivation_follow_an_edit(view):
    lab = tg.lab(gallery.reference_q, view, "w_111", show=False)
    do(lab, "edit", "w111", "−1,5")
    state = do(lab, "edit", "y_02", "2")
    y1, y2 = sigmoid(-1.5 + 0.5 * 2 + 0.1), sigmoid(-0.2 + 0.4 * 2 - 0.1)
    q = sigmoid(0.7 * y1 - 0.6 * y2 + 0.2)
    slope = f"{q * (1 - q) * 0.7 * y1 * (1 - y1):.4g}"
    assert lab.output.item() == pytest.approx(q) and f"{q:.4g}" in state["scene"]["svg"]
    assert entry(state, "w_111")["gradient"] == slope
    assert entry(state, "y_02")["value"] == "2"
    assert state["scene"]["stale"] and not (scene := do(lab, "steps")["scene"])["stale"]
    assert f"backprop {slope} ✓" in scene["weights"][scene["chosen"]]["html"]
    assert f"{q:.4g}" in [line["sides"][-1] for step in scene["steps"] for line in step["lines"]]


def regression():
    net, rng = nn.MLP([2, 3, 1], "tanh", dtype=np.float64, rng=0), np.random.default_rng(0)
    x, y = rng.normal(size=(5, 2)), rng.normal(size=(5, 1))
    return net, lambda: nn.mse_loss(net(x), y)


def test_updates_are_those_of_sgd_and_each_can_be_undone():
    net, loss = regression()
    lab, sgd = (
        tg.lab(loss, lr=0.05, momentum=0.8, show=False),
        optim.SGD(net.parameters(), 0.05, 0.8),
    )
    losses = []
    for _ in range(4):
        losses.append(loss().item())
        sgd.minimize(loss())  # the user trains on, which the lab must not see
        state = do(lab, "apply")
        assert lab.output.item() == pytest.approx(loss().item(), rel=1e-12)
    assert f"went from {losses[-1]:.4g} to {loss().item():.4g}" in state["lab"]["change"]
    for earlier in reversed(losses):
        state = do(lab, "undo")
        assert lab.output.item() == pytest.approx(earlier, rel=1e-12)
    assert not state["lab"]["canUndo"]


class Holder:
    net = nn.MLP([2, 1], rng=0)

    def __init__(self):
        self.lock, self.own = threading.Lock(), nn.MLP([2, 1], rng=0)


NET = nn.MLP([2, 1], rng=0)
HOLDER = Holder()


def predict(net):
    return net([1.0, 2.0])[0]


@pytest.mark.parametrize(
    ("net", "function"),
    [
        (NET, lambda: predict(NET)),
        (NET, lambda net=NET: predict(net)),
        (NET, functools.partial(predict, NET)),
        (NET, tg.named_step(lambda: predict(NET))),
        (Holder.net, lambda: predict(Holder.net)),
        (HOLDER.own, lambda: predict(HOLDER.own)),
    ],
    ids=["global", "default", "partial", "decorated", "class attribute", "beside a lock"],
)
def test_the_users_model_stays_as_it_was_however_it_is_reached(net, function):
    before = function().item()
    lab = tg.lab(function, lr=0.5, show=False)
    do(lab, "edit", "b_11", "10")
    do(lab, "apply")
    assert lab.output.item() == pytest.approx(before + 10 - 0.5 * (1 + 4 + 1), rel=1e-5)
    assert function().item() == before and all(p.grad is None for p in net.parameters())


def test_a_target_network_beside_the_model_is_copied_too_and_does_not_learn():
    net, target = (nn.MLP([2, 3, 1], "tanh", dtype=np.float64, rng=seed) for seed in (0, 1))

    def loss():
        with tg.no_grad():
            next_q = target([1.0, 0.0])
        return rl.td_loss(net([0.5, 1.0])[0], rl.q_target(1.0, next_q, False, 0.9))

    lab = tg.lab(loss, show=False)
    for _ in range(3):
        do(lab, "apply")
        optim.SGD(net.parameters(), 0.1).minimize(loss())
    assert lab.output.item() == pytest.approx(loss().item(), rel=1e-12)


def test_what_is_random_is_the_same_in_every_run():
    def noisy():
        return nn.Sequential(nn.Linear(2, 6), drop, nn.Linear(6, 1))([1.0, 2.0])[0]

    drop = nn.Dropout(0.5, rng=0)
    lab = tg.lab(noisy, show=False)
    before = lab.output.item()
    do(lab, "edit", "y_01", "1")
    assert lab.output.item() == before


def test_with_no_parameters_the_tracked_tensors_descend():
    x = tg.Tensor(3.0, requires_grad=True, name="x")
    lab = tg.lab(lambda: x * x + x, show=False)
    assert entry(do(lab, "apply"), "x")["value"] == "2.3"  # 3 − 0.1 · 7
    assert x.item() == 3


def unnamed_line():
    x = tg.Tensor(3.0)
    w, b = tg.Tensor(2.0, requires_grad=True), tg.Tensor(-1.0, requires_grad=True)
    return lambda: (w * x + b - 1) ** 2


@pytest.mark.parametrize("view", ["neurons", "ops", "matrix"])
def test_search_and_messages_call_an_unnamed_leaf_what_the_picture_does(view):
    lab = tg.lab(unnamed_line(), view, show=False)
    for value, slope in [("-1", "8"), ("2", "24")]:
        listed = next(x for x in do(lab, "pause")["scene"]["weights"] if x["value"] == value)
        scene = do(lab, "find", listed["label"])["scene"]
        found = scene["weights"][scene["chosen"]]
        assert (found["value"], found["gradient"]) == (value, slope)
    assert do(lab, "edit", found["name"], "5")["lab"]["change"].startswith(f"{found['label']} went")
    assert f"{found['label']} went from 5" in do(lab, "apply")["lab"]["change"]


def test_unnamed_leaves_are_numbered_in_the_order_in_which_the_user_made_them():
    leaves = [tg.Parameter(float(k)) for k in range(3)][::-1]
    lab = tg.lab(lambda: sum(leaves), highlight="u_2", show=False)
    scene = do(lab, "pause")["scene"]
    assert {x["label"]: x["value"] for x in scene["weights"]} == {"u₁": "0", "u₂": "1", "u₃": "2"}
    assert scene["chosen"] == 1


def test_a_td_target_follows_an_edit_and_passes_no_gradient():
    w = tg.Parameter([1.0, 2.0], name="w")
    lab = tg.lab(lambda: rl.td_loss(w[0], rl.q_target(1.0, w * 2, False, 0.5)), show=False)
    state = do(lab, "edit", "w_2", "4")
    assert lab.output.item() == 0.5 * (1 + 0.5 * 8 - 1) ** 2
    assert [entry(state, name)["gradient"] for name in ("w_1", "w_2")] == ["−4", "0"]
    do(lab, "view", "neurons")
    do(lab, "find", "γ")
    assert entry(do(lab, "edit", "γ", "0.25"), "γ")["gradient"] == "0"
    assert lab.output.item() == 0.5 * (1 + 0.25 * 8 - 1) ** 2


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"do": "edit", "name": "w", "text": "abc"}, "Expected a finite number"),
        ({"do": "edit", "name": "w", "text": "nan"}, "Expected a finite number"),
        ({"do": "edit", "name": "w", "text": "1,000"}, "Type 1000 or 1.000"),
        ({"do": "find", "name": "nobody"}, "Nothing in this graph"),
        ({"do": "edit", "name": "w", "text": "1e39"}, "too large for float32"),
        ({"do": "edit", "name": "w", "text": "-1"}, "must not be negative"),
        ({"do": "edit", "name": "z", "text": "1"}, "cannot be set"),
        ({"do": "edit", "name": "__import__('os')", "text": "1"}, "Nothing in this graph"),
        ({"do": "edit", "name": ["w"], "text": 1}, "text alone"),
        ({"do": "set", "name": "lr", "text": "-1"}, "0 or more"),
        ({"do": "set", "name": "momentum", "text": "1"}, "below 1"),
        ({"do": "set", "name": "__class__", "text": "1"}, "no setting"),
        ({"do": "go", "text": "5"}, "from 0 to 0"),
        ({"do": "view", "name": "3d"}, "Unknown view"),
        ({"do": "unfold", "name": "x"}, "no fold"),
        ({"do": "recording"}, "cannot do"),
        ({}, "cannot do"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(request_, reason):
    def function():
        if w.data < 0:
            raise ValueError("w must not be negative")
        return np.tanh((w * 2).named("z"))

    w = tg.Parameter(0.25, name="w", dtype=np.float32)
    lab = tg.lab(function, show=False)
    before = lab.session.state
    assert reason in lab.session.answer(request_)
    assert lab.session.state is before and lab.output.item() == pytest.approx(np.tanh(0.5))
    assert do(lab, "pause")["lab"] == before["lab"]


def test_a_value_that_gives_nan_is_shown_with_its_finding_and_is_not_descended_from():
    w = tg.Parameter(1.0, name="w")
    lab = tg.lab(lambda: np.sqrt(w), show=False)
    assert "sqrt" in do(lab, "edit", "w", "-1")["lab"]["findings"][0]
    state = do(lab, "apply")
    assert "NaN" in state["lab"]["notice"] and entry(state, "w")["value"] == "-1"


def test_a_descent_that_diverges_pauses_and_says_why():
    w = tg.Parameter(1.0, name="w")
    lab = tg.lab(lambda: w * w, lr=1.5, show=False)
    state = do(lab, "run")
    while state["lab"]["running"]:
        state = do(lab, "tick")
    assert "diverged" in state["lab"]["notice"]
    assert lab.output.item() == 4.0**10  # each update doubles |w|, and 4¹⁰ is the first above 10⁶


def test_a_drag_is_one_change_to_undo():
    lab = tg.lab(gallery.reference_q, show=False)
    for k, text in enumerate(["1", "2", "3"]):
        do(lab, "edit", "w_111", text, dragging=k > 0)
    assert entry(do(lab, "undo"), "w_111")["value"] == "0.3"


@pytest.mark.parametrize("view", ["neurons", "ops"])
def test_any_weight_is_found_by_name_and_folds_open_and_close(view):
    net = nn.MLP([4, 64, 64, 2], "tanh", rng=0)
    lab = tg.lab(lambda: net([0.1, 0.2, 0.3, 0.4]).var(), view, show=False)
    scene = do(lab, "find", "w_{2,40,17}")["scene"]
    found = scene["weights"][scene["chosen"]]
    assert float(found["value"]) == pytest.approx(net.layers[1].weight.data[39, 16], rel=1e-4)
    opened = do(lab, "unfold", next(iter(scene["folds"].values())))
    assert len(opened["scene"]["steps"]) > len(scene["steps"]) and opened["lab"]["canFold"]
    assert do(lab, "fold")["scene"]["svg"] == scene["svg"]


@pytest.mark.parametrize(
    ("subject", "error", "advice"),
    [
        (gallery.reference_q(), tg.ArgumentError, "lambda"),
        (NET, tg.ArgumentError, "lambda"),
        (lambda: 1.0, tg.ArgumentError, "must return a Tensor"),
        (lambda: NET(np.ones((3, 2))), tg.ShapeError, "one number"),
    ],
)
def test_what_cannot_be_a_subject_is_refused_with_the_way_out(subject, error, advice):
    with pytest.raises(error, match=advice):
        tg.lab(subject, show=False)
