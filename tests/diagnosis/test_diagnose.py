"""Each kind of finding is found when planted, and healthy models give none."""

import copy
import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.watching.loops import IN_ONE_GRAPH, RIGHT, planted
from tinygrad_rl import nn, optim, rl

RNG = np.random.default_rng(0)
S, S_NEXT = RNG.normal(size=(2, 32, 4)).astype(np.float32)
R, DONE, A = RNG.normal(size=32).astype(np.float32), RNG.random(32) < 0.2, RNG.integers(2, size=32)
ROWS = np.arange(32)


def kinds(loss, *args):
    return [finding.kind for finding in tg.diagnose(loss, *args)]


def only(loss, kind):
    (finding,) = tg.diagnose(loss)
    assert finding.kind == kind
    return finding


def mlp(*sizes, activation="tanh", **settings):
    return nn.MLP(sizes, activation, rng=0, **settings)


def squared(error):
    return (error**2).mean()


def test_a_forward_nan_names_operation_element_input_file_and_line():
    x = tg.Tensor([[4.0, 1.0], [-2.0, 9.0]], requires_grad=True)

    def loss():
        logs = np.log(x)
        return (logs * 2).sum()

    finding = only(loss, "non_finite")
    assert "forward pass, log gives nan at [1, 0] for the input -2." in finding.message
    assert (finding.file, finding.line) == (__file__, inspect.getsourcelines(loss)[1] + 1)
    assert f"line {finding.line}" in str(finding)


def test_a_backward_inf_is_found_behind_a_finite_loss():
    x = tg.Tensor([4.0, 0.0], requires_grad=True)
    message = only(np.sqrt(x * 3).sum(), "non_finite").message
    assert "backward pass, the derivative of sqrt is inf at [1] for the input 0." in message
    message = only(lambda: (1 / (1 + np.exp(x * 300))).sum(), "non_finite").message
    assert "exp is nan at [0] for the input 1200. Use tg.sigmoid" in message


def test_bad_data_and_bad_weights_are_told_apart():
    net, data = mlp(4, 3, 1), S.copy()
    data[5, 2] = np.nan
    assert "y_0 already holds nan at [5, 2]. Clean" in only(net(data).sum(), "non_finite").message
    net.layers[1].bias.assign([np.inf])
    loss = net(S).sum()
    net.layers[1].bias.assign([0])
    assert "b_2 already holds inf at [0]" in only(loss, "non_finite").message


def test_a_nan_reward_is_still_named_after_it_has_reached_the_weights():
    net, reward = mlp(4, 3, 1), np.where(ROWS == 7, np.nan, R)

    def loss():
        return squared(net(S)[:, 0] - (reward + 0.9 * net(S_NEXT)[:, 0].detach()))

    optim.SGD(net.parameters(), lr=0.1).minimize(loss())
    data, weight = tg.diagnose(loss)
    assert "shape (32,) already holds nan at [7]" in data.message
    assert "w_1 already holds nan" in weight.message


def test_a_harmless_mask_is_not_blamed_for_a_later_nan():
    x = tg.Tensor([1.0, -1.0, 2.0], requires_grad=True)

    def loss():
        unchosen = np.where(x > 0, np.sqrt(x), 0)
        chances = tg.softmax(unchosen + np.array([0, -np.inf, 0]))
        return np.arcsin(chances.sum() + 1)

    assert "arcsin gives nan for the input 2" in only(loss, "non_finite").message


@pytest.mark.parametrize(
    "left_out",
    [
        lambda x: np.sqrt(tg.relu(x)).sum(),
        lambda x: np.log(x)[1],
        lambda x: np.max(np.log(x)),
        lambda x: np.clip(np.log(x), -1, 9).sum(),
        lambda x: np.maximum(np.sqrt(x), 1).sum(),
    ],
)
def test_an_element_that_is_left_out_is_never_blamed(left_out):
    x = tg.Tensor([0.0, 4.0], requires_grad=True)
    assert kinds(left_out, x) == []
    for loss in (lambda: np.cbrt(x[0]) + left_out(x), lambda: left_out(x) + np.cbrt(x[0])):
        assert "derivative of cbrt is inf" in only(loss, "non_finite").message
    assert "arcsin gives nan" in only(lambda: left_out(x) + np.arcsin(x[1]), "non_finite").message


def test_a_separate_target_network_is_said_to_waste_work():
    def message(following):
        return only(
            squared(Q(S)[ROWS, A] - (R + 0.9 * following.max(1))), "target_gradient"
        ).message

    assert "wastes work" in message(COPY(S_NEXT))
    assert "moves it too" not in message(COPY(S_NEXT))
    assert "moves it too" in message(Q(S_NEXT))
    assert "moves it too" in message(np.minimum(COPY(S_NEXT), Q(S_NEXT)))


def test_a_function_shows_what_went_wrong_under_no_grad():
    w = tg.Parameter([0.0, 1.0])

    def loss():
        with tg.no_grad():
            target = 1 / w
        return squared(w - target)

    assert "divide gives inf at [0] for the inputs 1 and 0" in only(loss, "non_finite").message
    with np.errstate(all="ignore"):
        assert "cut off by no_grad" in only(loss(), "non_finite").message


def test_a_column_against_a_vector_is_found_also_inside_a_target():
    v = mlp(4, 8, 1)
    assert "(32, 1) and (32,)" in only(squared(v(S) - R), "broadcast").message

    def loss():
        return squared(v(S) - (R + 0.9 * v(S_NEXT).detach()))

    assert only(loss, "broadcast").message.startswith("add got shapes")
    assert "Where the target was computed" in only(loss(), "broadcast").message
    assert kinds(squared(v(S) - (R + 0.9 * v(S_NEXT).data))) == ["broadcast"]


V, Q = mlp(4, 8, 1), mlp(4, 8, 2)
COPY, TABLE, W = copy.deepcopy(Q), tg.Parameter(RNG.normal(size=(5, 2))), tg.Parameter(S[0])
ONE_HOT = np.eye(2)[A]


def by_hand(s):
    return (
        np.tanh(s @ V.layers[0].weight + V.layers[0].bias) @ V.layers[1].weight + V.layers[1].bias
    )


def advantage():
    return R + 0.9 * V(S_NEXT)[:, 0] - V(S)[:, 0]


LEAKY_TARGETS = {
    "V": lambda: squared(V(S[0]) - (1.0 + 0.9 * V(S_NEXT[0]))),
    "V, reversed": lambda: squared(advantage()),
    "V, undiscounted": lambda: squared(R + ~DONE * V(S_NEXT)[:, 0] - V(S)[:, 0]),
    "V along a trajectory": lambda: squared(1.0 + V(S[1:]) - V(S[:-1])),
    "V of one batch": lambda: squared((v := V(S)[:, 0])[:-1] - R[1:] - 0.9 * v[1:]),
    "V by hand": lambda: squared(by_hand(S[0]) - (0.0 + 0.9 * by_hand(S_NEXT[0]))),
    "linear V": lambda: (W @ S[1] - (1 + 0.9 * (W @ S[2]))) ** 2,
    "Q": lambda: squared(Q(S)[ROWS, A] - (R + 0.99 * (1 - DONE) * Q(S_NEXT).max(1))),
    "Q, one-hot": lambda: squared((Q(S) * ONE_HOT).sum(1) - R - 0.99 * Q(S_NEXT).max(1)),
    "Q, where": lambda: squared(Q(S)[ROWS, A] - np.where(DONE, R, R + Q(S_NEXT).max(1))),
    "Q, Huber": lambda: nn.huber_loss(Q(S)[ROWS, A], R + 0.9 * Q(S_NEXT).max(1)),
    "Q, td_loss": lambda: rl.td_loss(Q(S)[ROWS, A], R + 0.9 * Q(S_NEXT).max(1)),
    "Q, target network": lambda: squared(Q(S)[ROWS, A] - (R + 0.9 * COPY(S_NEXT).max(1))),
    "SARSA": lambda: squared(Q(S)[ROWS, A] - (R + 0.9 * Q(S_NEXT)[ROWS, A])),
    "Q, Huber, target network": lambda: nn.huber_loss(Q(S)[ROWS, A], R + 0.9 * COPY(S_NEXT).max(1)),
    "linear V, as a sum": lambda: (1 + 0.9 * np.sum(W * S[1]) - np.sum(W * S[2])) ** 2,
    "V, clipped": lambda: squared(V(S)[:, 0] - np.clip(R + 0.9 * V(S_NEXT)[:, 0], -9, 9)),
    "expected SARSA": lambda: squared(Q(S)[ROWS, A] - (R + 0.9 * Q(S_NEXT).mean(1))),
    "soft Q": lambda: squared(Q(S)[ROWS, A] - (R + 0.9 * tg.logsumexp(Q(S_NEXT), 1))),
    "twin Q": lambda: squared(
        Q(S)[ROWS, A] - R - 0.9 * np.minimum(Q(S_NEXT), COPY(S_NEXT))[ROWS, A]
    ),
    "table": lambda: (TABLE[0, 1] - (1 + 0.9 * TABLE[3].max())) ** 2,
    "actor-critic": lambda: -(tg.log_softmax(Q(S))[ROWS, A] * advantage()).mean(),
}


@pytest.mark.parametrize("loss", LEAKY_TARGETS.values(), ids=LEAKY_TARGETS)
def test_a_target_that_carries_a_gradient_is_found_however_it_is_spelled(loss):
    assert "Detach it" in only(loss(), "target_gradient").message


@pytest.mark.parametrize(
    ("loop", "kind", "edits"), [(*bug[:2], way) for bug in IN_ONE_GRAPH for way in bug[2:]]
)
def test_a_bug_planted_in_a_loop_is_named(loop, kind, edits):
    run, loss = planted(loop, *edits)(False, steps=1)
    assert kinds(loss) == [kind]
    if "max()" not in edits and "amax" not in edits[1]:  # those happen outside the graph
        assert (kinds(loss()), [finding.kind for finding in run.findings[:1]]) == ([kind], [kind])


@pytest.mark.parametrize(("loop", "edits"), RIGHT)
def test_the_loss_of_a_right_loop_gives_no_finding(loop, edits):
    assert kinds(planted(loop, *edits)(False, steps=1)[1]) == []


RELATIVES = {
    "broadcast": [
        lambda: squared(Q(S).T[A] - R),
        lambda: squared(Q(S)[ROWS, A][:, None] - R),
        lambda: squared(R + 0.9 * Q(S_NEXT).max(1).detach() - Q(S)[ROWS, A, np.newaxis]),
        lambda: ((e := V(S)[:, 0][..., None] - R) * e).sum(),
        lambda: squared(Q(S)[ROWS, A] - (R + 0.9 * ~DONE * Q(S_NEXT).data.max(1, keepdims=True))),
        lambda: -tg.log_softmax(Q(S))[:, A].mean(),
        lambda: squared(np.take(Q(S), A, axis=1) - R[:, None]),
        lambda: -(tg.log_softmax(Q(S))[ROWS, A] * R[:, None]).mean(),
        lambda: (np.exp(V(S) - R) * R).mean(),
        lambda: -(A * np.log(p := tg.sigmoid(V(S))) + (1 - A) * np.log(1 - p)).sum(1).mean(),
        lambda: squared(V(S) - (R + 0.9 * V(S_NEXT)[:, 0].detach())),
    ],
    "mixing": [
        lambda: ((e := Q(S)[ROWS, A] - R - 0.9 * Q(S_NEXT).detach().max(1).max()) * e).mean(),
        lambda: squared(Q(S)[ROWS, A] - R - 0.9 * Q(S_NEXT).detach().ravel().max()),
        lambda: squared(TABLE[A, A] - R - 0.9 * TABLE[ROWS % 5].detach().max()),
        lambda: squared(Q(S)[ROWS, A] - R - 0.9 * Q(S_NEXT).detach().mean()),
        lambda: squared(Q(S)[ROWS, A] - R - 0.9 * Q(S_NEXT).max().item()),
        lambda: nn.huber_loss(Q(S)[ROWS, A], R + 0.9 * COPY(S_NEXT).detach().max()),
        lambda: -np.log(((e := np.exp(Q(S))) / e.sum(0))[ROWS, A]).mean(),
    ],
    "detached": [
        lambda: squared(Q(S).data[ROWS, A] - R - 0.5 * Q(S_NEXT).max(1)),
        lambda: rl.td_loss(
            Q(S)[ROWS, A].detach(), rl.q_target(R, Q(S_NEXT), DONE, semi_gradient=False)
        ),
        lambda: squared(
            rl.td_target(R, V(S_NEXT)[:, 0], DONE, 0.5, semi_gradient=False) - V(S)[:, 0].detach()
        ),
        lambda: squared(V(S)[:, 0].detach() - R - 0.9 * V(S_NEXT)[:, 0]),
        lambda: nn.huber_loss(Q(S)[ROWS, A].detach(), R + 0.99 * Q(S_NEXT).max(1)),
        lambda: rl.td_loss(Q(S)[ROWS, A].detach(), rl.q_target(R, Q(S_NEXT), DONE)),
        lambda: squared(Q(S).detach()[ROWS, A] - (R + 0.9 * Q(S_NEXT)[ROWS, A])),
    ],
    "double_softmax": [
        lambda: nn.cross_entropy(tg.softmax(Q(S)) + 1e-9, A),
        lambda: nn.binary_cross_entropy_with_logits(tg.sigmoid(V(S))[:, 0], A),
        lambda: nn.cross_entropy(np.exp(tg.log_softmax(Q(S))), A),
        lambda: nn.cross_entropy(mlp(4, 2, output_activation="softmax")(S[0]), 1),
    ],
    "symmetric": [
        lambda: squared(
            tg.relu(nn.Conv2d(2, 4, 2, init="zeros")(S.reshape(4, 2, 4, 4))).reshape(4, -1)
            @ tg.Parameter(np.ones(36))
        ),
        lambda: squared(tg.Parameter(np.ones(3)) @ np.tanh(tg.Parameter(np.ones((3, 4))) @ S[0])),
    ],
}


@pytest.mark.parametrize(
    ("kind", "loss"), [(k, f) for k, losses in RELATIVES.items() for f in losses]
)
def test_relatives_of_those_bugs_are_named(kind, loss):
    assert kinds(loss) == [kind]


@pytest.mark.parametrize("measure", [lambda q, y: squared(y - q), nn.huber_loss, rl.td_loss])
@pytest.mark.parametrize("reward", [np.ones(32), -0.1 - DONE])
def test_a_max_with_no_axis_under_no_grad_shows_in_the_loss_alone(measure, reward):
    def loss(axis):
        with tg.no_grad():
            target = reward + 0.9 * ~DONE * COPY(S_NEXT).max(axis)
        return measure(Q(S)[ROWS, A], target)

    assert (kinds(loss(None)), kinds(loss, None), kinds(loss(1))) == (["mixing"], ["mixing"], [])


def test_dead_units_are_listed_by_layer_and_index():
    net = mlp(4, 16, 16, 1, activation="relu")
    net.layers[1].bias.assign(np.where(np.isin(np.arange(16), [3, 5]), -10, 0))
    for x in (S, S[0]):
        finding = only(squared(net(x)), "dead")
        assert finding.units == (3, 5)
        assert "In layer 2, 2 of 16 units (0-based indices 3, 5)" in finding.message


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_saturated_units_are_listed_by_layer_and_index(activation):
    net = mlp(4, 8, 1, activation=activation).named("critic")
    assert len(only(squared(net(S * 1000)), "saturated").units) == 8
    net.layers[0].bias.assign(np.eye(8)[6] * 20)
    assert (
        "layer 1 of critic, 1 of 8 units (0-based index 6)"
        in only(squared(net(S)), "saturated").message
    )


def test_units_are_found_in_any_layout():
    w, b = tg.Parameter(S_NEXT[:8].T), tg.Parameter(np.eye(8)[3] * -100)
    conv = nn.Conv2d(2, 8, 1, rng=0)
    conv.bias.assign(b.data)
    for z in (w.T @ S.T + b[:, None], S.reshape(2, 4, 4, 4) @ w + b, conv(S.reshape(2, 8, 8))):
        assert only(tg.relu(z).sum(), "dead").units == (3,)
    neuron = tg.sigmoid(tg.Parameter(20.0) * 1.0 + tg.Parameter(30.0) * 0.5)
    assert kinds((neuron - 0.2) ** 2) == ["saturated"]


def test_a_flat_output_is_a_finding_only_if_it_is_wrong():
    net = mlp(4, 1, output_activation="sigmoid")
    net.layers[0].bias.assign([12])
    assert (kinds(squared(net(S) - 1)), kinds(squared(net(S)))) == ([], ["saturated"])


def test_vanishing_and_exploding_gradients():
    deep = mlp(4, *[8] * 10, 1, activation="sigmoid")
    assert "from w_11 back to w_1" in only(squared(deep(S) - 1), "vanishing").message
    assert (
        "sign has slope 0" in only(squared(mlp(4, 8, 1, activation="sign")(S)), "vanishing").message
    )
    large = mlp(4, *[16] * 6, 1, activation="leaky_relu")
    for layer in large.layers:
        layer.weight.assign(layer.weight.data * 10)
    assert "clip" in only(large(S).mean(), "exploding").message
    assert "reaches" in only(squared(V(S) - 1e8), "exploding").message


def test_a_wrong_rule_is_found():
    cube = tg.primitive("cube", lambda x: x**3, lambda g, out, x: 2 * g * x**2)
    assert "cube" in only(cube(W).sum(), "wrong_rule").message


def guarded_root():
    with np.errstate(all="ignore"):
        return np.where(W > 0, np.sqrt(W), 0).sum()


HEALTHY = {
    "detached": lambda: squared(Q(S)[ROWS, A] - (R + 0.9 * Q(S_NEXT).max(1).detach())),
    "q_target": lambda: rl.td_loss(Q(S)[ROWS, A], rl.q_target(R, Q(S_NEXT), DONE)),
    "residual on request": lambda: rl.td_loss(
        Q(S)[ROWS, A], rl.q_target(R, Q(S_NEXT), DONE, semi_gradient=False)
    ),
    "dueling": lambda: squared((V(S) + (q := Q(S)) - q.max(1, keepdims=True))[ROWS, A] - R),
    "fitted difference": lambda: squared(V(S)[:, 0] - V(S_NEXT)[:, 0] - R),
    "kernel on a NumPy column": lambda: np.exp(-((R[:, None] - V(S)[:, 0]) ** 2)).mean(),
    "nearest of a NumPy column": lambda: abs(R[:, None] - V(S)[:, 0]).min(1).mean(),
    "ranking against a NumPy column": lambda: tg.relu(1 - (R[:, None] - V(S)[:, 0])).mean(),
    "table fitted to a table": lambda: squared(R[:, None] * V(S)[:, 0] - S @ S_NEXT.T),
    "radial basis": lambda: squared(S[:4, :1] - 2 * W),
    "waves": lambda: squared(np.sin(R[:, None] * V(S)[:, 0]) @ S),
    "kernel regression": lambda: squared((R[:, None] * V(S)[:, 0]).sum(1) - R),
    "diagonal of picked columns": lambda: squared(Q(S)[:, A][ROWS, ROWS] - R),
    "normalised advantage": lambda: (((v := V(S)[:, 0]) - v.mean()) / v.std() * R).mean(),
    "centred columns": lambda: squared((q := Q(S)) - q.mean(0)),
    "penalty added to each term": lambda: (((q := Q(S))[:, 0] - R) ** 2 + squared(q)).mean(),
    "contrastive": lambda: -tg.log_softmax(Q(S) @ Q(S_NEXT).T, 0)[ROWS, ROWS].mean(),
    "examples as columns": lambda: -tg.log_softmax(Q.layers[0].weight.T @ S.T, 0)[A, ROWS].mean(),
    "target in NumPy": lambda: squared(Q(S)[ROWS, A] - R - 0.9 * Q(S_NEXT).data.max(1)),
    "log_softmax twice": lambda: nn.cross_entropy(tg.log_softmax(Q(S)), A),
    "largest output against a label": lambda: squared(Q(S).max(1) - R),
    "scaled output": lambda: squared(0.9 * V(S)[:, 0] + 3 - R),
    "distillation": lambda: squared(Q(S) / 2 - COPY(S_NEXT).detach()),
    "siamese": lambda: squared(Q(S) - Q(S_NEXT)),
    "ranking": lambda: tg.relu(1 - (V(S) - V(S_NEXT))).mean(),
    "two networks on one input": lambda: squared(Q(S) - 0.5 * COPY(S) - 1),
    "finite difference": lambda: squared((V(S + 0.1) - V(S)) * 10 - 1),
    "hand-wired neuron": lambda: (W[0] * 2.0 + W[1] * -1.0 - 3) ** 2,
    "two heads": lambda: squared((q := Q(S))[:, 0] - 0.5 * q[:, 1] - R),
    "stencil": lambda: squared((u := V(S)[:, 0])[2:] - 2 * u[1:-1] + u[:-2] - 0.1),
    "multiclass hinge": lambda: squared(tg.relu(1 + (q := Q(S))[:, 1:].max(1) - q[:, 0])),
    "outer difference": lambda: squared(np.subtract.outer(V(S)[:, 0], V(S)[:, 0])),
    "table of distances": lambda: ((z := Q(S) ** 2).sum(1, keepdims=True) + z.sum(1)).mean(),
    "satisfied hinge": lambda: tg.relu(-100 - V(S)).mean(),
    "bias on a square batch": lambda: squared(mlp(4, 32, 1)(S)),
    "gain on a column": lambda: squared(V(S[:4]) * W + W),
    "pairwise distances": lambda: squared((v := V(S)[:, 0])[:, None] - v),
    "energy distance": lambda: (
        2 * abs((v := V(S)[:, 0])[:, None] - R).mean() - abs(v[:, None] - v).mean()
    ),
    "kernel on a tracked column": lambda: np.exp(-((V(S)[:, 0][:, None] - R) ** 2)).mean(),
    "nearest of a tracked column": lambda: ((V(S)[:, 0][:, None] - R) ** 2).min(1).mean(),
    "every episode ends": lambda: squared(Q(S)[ROWS, A] - (0.1 + 0 * Q(S_NEXT).detach().max(1))),
    "few states": lambda: squared(
        Q(S[DONE * 1])[ROWS, A] - (1 + 0.9 * Q(S_NEXT[DONE * 1]).detach().max(1))
    ),
    "centred square": lambda: squared((h := mlp(4, 32)(S)) - h.mean(1, keepdims=True).detach()),
    "masked actions": lambda: -tg.log_softmax(Q(S) + np.array([0, -np.inf]))[:, 0].mean(),
    "guarded root": guarded_root,
    "weight decay": lambda: squared(V(S)) + 1e-8 * sum((p * p).sum() for p in V.parameters()),
    "no graph": lambda: tg.Tensor(1.0) * 2,
    "empty": lambda: V(S[:0]).sum(),
}


@pytest.mark.parametrize("loss", HEALTHY.values(), ids=HEALTHY)
def test_healthy_losses_give_no_finding(loss):
    assert (kinds(loss), kinds(loss())) == ([], [])


@given(
    activation=st.sampled_from(["relu", "tanh", "sigmoid", "leaky_relu"]),
    hidden=st.lists(st.sampled_from([8, 32, 64]), min_size=1, max_size=3),
    batch=st.sampled_from([1, 8, 32]),
    steps=st.sampled_from([0, 30]),
    seed=st.integers(0, 1000),
)
def test_healthy_networks_give_no_finding(activation, hidden, batch, steps, seed):
    net = nn.MLP([4, *hidden, 1], activation, rng=seed)
    opt = optim.Adam(net.parameters(), lr=0.003)
    for _ in range(steps):
        opt.minimize(squared(net(S) - np.sin(S[:, :1])))
    assert kinds(squared(net(S[:batch])[:, 0] - R[:batch])) == []


def test_nothing_is_changed_and_names_stay_text():
    w = tg.Parameter([np.nan], name="</li><script>")
    findings = tg.diagnose(lambda scale: w * scale, 2)
    assert w.grad is None
    assert "&lt;/li&gt;&lt;script&gt;" in findings._repr_html_()
    assert repr(tg.diagnose(W.sum())) == "No findings."


def test_a_fault_in_a_loop_is_reported_once():
    assert kinds(sum(squared(V(S) - R) for _ in range(50))) == ["broadcast"]


def test_what_is_no_loss_is_refused():
    with pytest.raises(tg.ArgumentError, match="got float"):
        tg.diagnose(lambda: W.sum().item())


def test_noise_around_a_bounded_output_is_not_out_of_range():
    mean, level = np.tanh(Q(S)), tg.relu(V(S)[:, 0] + 1)
    assert kinds(squared(mean - (mean.data + 2 * S_NEXT[:, :2]))) == []
    assert kinds(squared(level - (level.data + 0.3 * R))) == []
