"""watch finds each planted bug, finds nothing in right loops, and changes no result."""

import copy
import gc
import tracemalloc

import numpy as np
import pytest
from matplotlib import pyplot

import tinygrad_rl as tg
from tests.watching import more_loops
from tests.watching.loops import (
    ADAM,
    ERROR,
    MINIMIZE,
    OVER_TIME,
    RIGHT,
    SGD,
    SURVIVAL,
    dqn,
    planted,
    supervised,
)
from tests.watching.loops import Y as TARGET
from tinygrad_rl import nn, optim, rl
from tinygrad_rl.watching.run import MOST_SAMPLES

pytestmark = pytest.mark.filterwarnings("error:tg.watch could not measure")

X = np.random.default_rng(0).normal(size=(400, 8, 3)).astype(np.float32)
Y = np.sin(X[..., :1])


def kinds(run):
    return [finding.kind for finding in run.findings]


def parts():
    layers = nn.Linear(3, 8, rng=0), nn.Tanh(), nn.Dropout(0.2, rng=1), nn.Linear(8, 1, rng=2)
    net = nn.Sequential(*layers)
    opt = optim.Adam(net.parameters(), lr=0.01)

    def step(x, y):
        opt.minimize(loss := nn.mse_loss(net(x), y))
        return loss.data

    return net, opt, step


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("loop", "edits"), RIGHT)
def test_a_right_loop_gives_no_finding(loop, edits, compiled):
    run, _ = planted(loop, *edits)(compiled)
    assert not run.findings
    assert run.steps == (150 if loop is supervised else 300)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("loop", "kind", "edits"), [(*bug[:2], way) for bug in OVER_TIME for way in bug[2:]]
)
def test_a_planted_bug_is_named_first_with_its_step(loop, kind, edits, compiled):
    with np.errstate(all="ignore"):
        run, _ = planted(loop, *edits)(compiled)
    assert kinds(run)[:1] == [kind], run.findings
    assert f"(step {run.findings[0].step:,})" in str(run.findings[0])


@pytest.mark.parametrize("loop", dict.fromkeys(bug[0] for bug in more_loops.BUGS))
def test_a_right_loop_in_another_style_gives_no_finding(loop):
    assert kinds(loop(None)) == []


@pytest.mark.parametrize(("loop", "bug", "kind"), more_loops.BUGS)
def test_a_bug_in_another_style_is_named_first(loop, bug, kind):
    assert kinds(loop(bug))[:1] == [kind]


LOOPS = {
    "eager": lambda net, opt, step: [step(x, y) for x, y in zip(X, Y, strict=True)],
    "compiled": lambda net, opt, step: list(map(tg.jit(step), X, Y)),
    "scan": lambda net, opt, step: tg.jit(step).scan(X, Y),
    "fit": lambda net, opt, _: (
        tg.fit(net, X[0], Y[0], optimizer=opt, loss=nn.mse_loss, epochs=400, rng=0).loss
    ),
    "fit, compiling on the way": lambda net, opt, _: (
        tg.fit(
            net, X[0], Y[0], optimizer=opt, loss=nn.mse_loss, epochs=2000, rng=0, target_loss=0
        ).loss
    ),
}


@pytest.mark.parametrize("every", [None, 37])
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_no_bit_of_the_result_changes(loop, every):
    plain, watched = parts(), parts()
    expected = loop(*plain)
    with tg.watch(*watched[:2], every=every) as run:
        losses = loop(*watched)
    assert np.array_equal(losses, expected)
    for ours, theirs in zip(watched[:2], plain[:2], strict=True):
        np.testing.assert_equal(ours.state_dict(), theirs.state_dict())
    assert (run.steps, kinds(run)) == (len(losses), [])
    sampled = [losses[sample.step - 1] for sample in run.samples]
    assert [sample.loss for sample in run.samples] == pytest.approx(sampled, rel=1e-4)
    assert every is None or [x.step for x in run.samples] == list(range(1, len(losses) + 1, every))


def online_agent():
    q = rl.QTable(48, 4)
    return rl.OnlineAgent("CliffWalking-v1", rl.QLearner(q, optim.SGD(q.parameters(), lr=0.5)))


@pytest.mark.parametrize("make", [lambda: rl.DQN("CartPole-v1", seed=0), online_agent])
def test_an_agent_learns_the_same_while_it_is_watched_in_several_blocks(make):
    plain, watched = make(), make()
    run = tg.watch(watched)
    for _ in range(2):
        plain.learn(1200)
        with run:
            watched.learn(1200)
    np.testing.assert_equal(watched.q.state_dict(), plain.q.state_dict())
    assert run.steps == (getattr(watched, "updates", 0) or watched.learner.updates)
    assert kinds(run) == []


def test_a_sample_holds_the_closed_forms():
    net = nn.MLP([1, 2, 1], dtype=float)
    net.load_state_dict(
        dict(zip(net.state_dict(), [[[3, -4]], [0, 0], [[2], [0]], [0]], strict=True))
    )
    opt = optim.SGD(net.parameters(), lr=0.5)
    with tg.watch(net, opt) as run:
        opt.minimize(net([[1.0]]).sum())
    (sample,), path = run.samples, "layers.0.weight"
    assert (sample.loss, sample.dead) == (6, {path: 0.5})
    assert sample.activation == pytest.approx({path: 3 / 2**0.5, "layers.1.weight": 6})
    assert (sample.gradient[path], sample.update[path]) == pytest.approx((2 / 2**0.5, 1 / 5))


def test_a_dead_channel_is_seen_behind_a_normalisation():
    net = nn.Sequential(nn.Conv2d(1, 4, 2, rng=0), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    net[1].bias.assign([0, 0, 0, -50])
    opt = optim.SGD(net.parameters())
    with tg.watch(net, opt) as run:
        opt.minimize(net(X[:4, None]).mean())
    assert run.samples[0].dead == {"1.weight": 0.25}


def test_memory_is_bounded():
    w = tg.Parameter(np.ones(2000))
    opt, sizes = optim.SGD([w], lr=0.001), []
    tracemalloc.start()
    with tg.watch([w], opt, every=1) as run:
        for _ in range(2):
            for _ in range(MOST_SAMPLES):
                opt.minimize(w @ w)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert len(run.samples) <= MOST_SAMPLES
    assert sizes[1] < 1.1 * sizes[0]


def test_two_networks_that_share_a_loss_are_watched_at_once():
    maker, critic = nn.MLP([3, 8, 3], rng=0), nn.MLP([3, 8, 1], rng=1)
    opts = [optim.Adam(net.parameters()) for net in (maker, critic)]
    with tg.watch(maker, opts[0]) as first, tg.watch(critic, opts[1]) as second:
        for x in X[:50]:
            opts[1].minimize(tg.softplus(critic(maker(x))).mean() + tg.softplus(-critic(x)).mean())
            opts[0].minimize(tg.softplus(-critic(maker(x))).mean())
    assert [(run.steps, kinds(run)) for run in (first, second)] == [(50, [])] * 2


@pytest.mark.parametrize("form", ["tg.grad", "compiled backward"])
def test_the_gradient_and_the_update_may_come_from_different_places(form):
    net, opt, _ = parts()
    backward = tg.jit(lambda x, y: (opt.zero_grad(), nn.mse_loss(net(x), y).backward()))
    with tg.watch(net, opt) as run:
        for x, y in zip(X[:50], Y[:50], strict=True):
            if form == "tg.grad":
                grads = tg.grad(lambda net, x, y: nn.mse_loss(net(x), y))(net, x, y)
                for path, p in net.named_parameters():
                    p.grad = grads[path]
            else:
                backward(x, y)
            opt.step()
    assert (run.steps, kinds(run)) == (50, [])
    assert all(0 < sample.total_update < 0.1 for sample in run.samples[:-1])


def test_a_compiled_step_may_take_an_inner_gradient():
    net = nn.MLP([3, 8, 1], "tanh", rng=0)
    opt = optim.Adam(net.parameters())

    @tg.jit
    def step(x, y):
        slopes = tg.grad(lambda net: nn.mse_loss(net(x), y))(net)
        adapted = {path: p - 0.1 * slopes[path] for path, p in net.named_parameters()}
        opt.minimize(nn.mse_loss(nn.functional_call(net, adapted, x), y))

    with tg.watch(net, opt) as run:
        step.scan(X[:30], Y[:30])
    assert (run.steps, kinds(run), run.samples[-1].step) == (30, [], 18)


def test_a_finding_on_how_things_stand_is_withdrawn_when_that_ends():
    net, opt, step = parts()
    target = copy.deepcopy(net)
    with tg.watch(net, opt, target) as run:
        list(map(step, X[:20], Y))
    assert kinds(run) == ["stale_target"]
    assert "If no update was due yet" in run.findings[0].message
    with run:
        target.load_state_dict(net.state_dict())
        step(X[0], Y[0])
    assert kinds(run) == []


def test_the_first_loss_that_is_not_finite_is_sampled():
    net, opt, step = parts()
    with tg.watch(net, opt) as run, np.errstate(all="ignore"):
        for k in range(100):
            step(X[k], Y[k] * (np.nan if k == 76 else 1))
    assert [(finding.kind, finding.step) for finding in run.findings] == [("non_finite", 77)]


def test_weights_that_are_ruined_after_the_last_sample_are_reported():
    net, opt, step = parts()
    with tg.watch(net, opt) as run:
        tg.jit(step).scan(X[:100], np.where(np.arange(100)[:, None, None] == 98, np.nan, Y[:100]))
    assert kinds(run) == ["non_finite"]


def test_a_block_that_saw_no_training_says_so():
    net, opt, _ = parts()
    with pytest.warns(UserWarning, match="checked nothing"), tg.watch(net, opt) as run:
        parts()[2](X[0], Y[0])
    with pytest.raises(tg.ArgumentError, match="nothing to plot"):
        run.plot()
    with pytest.raises(tg.ArgumentError, match="in that order"):
        tg.watch(net, net)


def test_the_plot_shows_each_layer_and_each_finding():
    run, _ = planted(supervised, SGD, "optim.Adam(net.parameters(), lr=3)")(False)
    figure = run.plot()
    key = [text.get_text() for text in figure.axes[-1].get_legend().get_texts()]
    assert key[:4] == [*(f"layers.{k}.weight" for k in range(3)), "step 1: step_too_high"]
    gradients = [sample.gradient["layers.1.weight"] for sample in run.samples]
    assert list(figure.axes[3].lines[1].get_ydata()) == gradients
    pyplot.close(figure)


def test_the_rewards_and_the_discount_are_read_from_a_target_in_plain_numpy():
    edits = "k % 50", "k % 2", "lr=0.003", "lr=0.03", "y = r + 0.9", "y = 3 * r + 0.95"
    run, _ = planted(dqn, *edits, "target(s2).max(1).detach()", "target(3 * s2).data.max(1)")(False)
    assert "about 3 in size with γ = 0.95 allow no more than ±60" in run.findings[0].message


def test_huge_values_keep_their_sign_and_do_not_blur_the_rewards():
    run, _ = planted(dqn, ERROR, "(q - y).mean()", "lr=0.003", "lr=10", "k % 50", "k % 2")(False)
    (message,) = [x.message for x in run.findings if x.kind == "value_too_large"]
    assert "reached -" in message
    assert "about 1 in size" in message


@pytest.mark.parametrize(
    "edits",
    [
        SURVIVAL,
        (*SURVIVAL, "y = r", "y = r / 3"),
        (*SURVIVAL[:2], TARGET, "rl.q_target(r, target(s2), False, 0.9)"),
    ],
)
def test_a_long_run_that_has_ends_or_needs_none_gives_no_finding(edits):
    assert kinds(planted(dqn, *edits)(True)[0]) == []


def test_an_optimizer_of_the_target_network_is_named_as_that():
    update = "loss_of(*batch).backward(); opt.step()"
    with pytest.warns(UserWarning, match="changed nothing"):
        run, _ = planted(dqn, ADAM, ADAM.replace("net", "target"), MINIMIZE, update)(False)
    assert kinds(run) == ["unchanged"]
    assert "holds the target network's" in run.findings[0].message


@pytest.mark.parametrize("make", [ADAM, "optim.SGD(net.parameters(), lr=0.01, momentum=0.9)"])
def test_an_optimizer_that_is_made_anew_for_each_step_is_named(make):
    run, _ = planted(dqn, ADAM, make, "opt.minimize", f"{make}.minimize")(False, 60)
    assert kinds(run) == ["unused_optimizer"]


def test_the_weights_of_another_network_are_named_by_their_place_in_the_optimizer():
    net, other = parts()[0], parts()[1]
    with tg.watch(net, other) as run:
        for x in X[:20]:
            net(x).sum().backward()
    assert "opt.params[0], opt.params[1]" in run.findings[1].message
