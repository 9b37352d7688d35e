"""An optimizer with groups does what one optimizer for each group would."""

import copy

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim
from tinygrad_rl.errors import ArgumentError, CheckpointError
from tinygrad_rl.optim import lr_scheduler

X = np.random.default_rng(0).normal(size=(5, 3))
OWN = {
    "SGD": {"lr": 0.03, "momentum": 0.9, "nesterov": True},
    "RMSprop": {"alpha": 0.5, "momentum": 0.5},
    "Adam": {"lr": 0.2, "betas": (0.5, 0.8)},
    "AdamW": {"lr": 0.02, "weight_decay": 0.5},
}
SCHEDULES = {
    "SGD": lambda opt: lr_scheduler.StepLR(opt, 2, 0.5),
    "RMSprop": lambda opt: lr_scheduler.LinearLR(opt, 0.0, total_iters=3),
    "Adam": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 8, 0.001, warmup=2),
    "AdamW": lambda opt: lr_scheduler.LambdaLR(opt, lambda t: 1 / (1 + t)),
}


def run(name, *, grouped=True, order=1):
    net, kind = nn.MLP([3, 4, 2], "tanh", dtype=np.float64, rng=0), getattr(optim, name)
    first, second = (layer.parameters() for layer in net.layers)
    if grouped:
        opts = [kind([{"params": first[::order]}, {"params": second, **OWN[name]}], lr=0.1)]
    else:
        opts = [kind(first, lr=0.1), kind(second, **{"lr": 0.1} | OWN[name])]
    schedules = [SCHEDULES[name](opt) for opt in opts]

    def step(x):
        net.zero_grad()
        np.sin(net(x)).sum().backward()
        for stepper in opts + schedules:
            stepper.step()

    return step, net, opts[0], schedules[0]


def assert_same(net, twin):
    for key, value in net.state_dict().items():
        np.testing.assert_allclose(twin.state_dict()[key], value, atol=1e-12)


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit])
def test_groups_step_as_separate_optimizers_do_also_after_a_change(name, wrap):
    (step, net, opt, _), (apart, twin, first, _) = run(name), run(name, grouped=False)
    step = wrap(step)
    for t in range(8):
        if t in (3, 6):
            opt.param_groups[0]["weight_decay"] = first.weight_decay = 0.1 * t
            opt.param_groups[0]["lr"] = first.lr = 0.05
        step(X)
        apart(X)
    assert_same(net, twin)


@pytest.mark.parametrize("name", OWN)
def test_a_checkpoint_resumes_every_group(name, tmp_path):
    (step, *parts), (resumed, *twins) = run(name), run(name, order=-1)
    parts[1].param_groups[1]["weight_decay"] = 0.25
    for _ in range(3):
        step(X)
    tg.save(tuple(parts), tmp_path / "run")
    tg.load(tmp_path / "run", into=tuple(twins))
    step(X)
    resumed(X)
    assert_same(parts[0], twins[0])


def test_a_state_with_other_groups_is_refused(tmp_path):
    a, b, c = (tg.Parameter(1.0, name) for name in "abc")
    tg.save(optim.SGD([{"params": [a, b]}, {"params": [c], "lr": 1}]), tmp_path / "opt")
    for other in ([{"params": [a]}, {"params": [b, c]}], [a, b, c]):
        with pytest.raises(CheckpointError):
            tg.load(tmp_path / "opt", into=optim.SGD(other))


def test_a_group_added_later_takes_the_defaults_and_joins_the_schedule():
    a, b = tg.Parameter(1.0), tg.Parameter(1.0)
    opt = optim.SGD([{"params": a, "lr": 0.5, "weight_decay": 1.0}], lr=0.25)
    schedule = lr_scheduler.LambdaLR(opt, lambda t: 0.5**t)
    step = tg.jit(lambda: opt.minimize(a + b))
    step()
    opt.add_param_group({"params": b})
    schedule.step()
    step()
    assert (a.item(), b.item()) == (-0.25, 0.875)
    assert copy.deepcopy(schedule).get_last_lr() == [0.25, 0.125]


def test_a_compiled_step_can_set_each_lr_and_each_group_can_have_its_own_lambda():
    a, b = tg.Parameter(0.0), tg.Parameter(0.0)
    opt = optim.SGD([{"params": a}, {"params": b, "lr": 4.0}], lr=1.0)

    @tg.jit
    def step():
        opt.minimize(a + b)
        for group in opt.param_groups:
            group["lr"] *= 0.5

    for _ in range(3):
        step()
    assert (a.item(), b.item()) == (-1.75, -7)
    schedule = lr_scheduler.LambdaLR(opt, [lambda t: 1 + t, lambda t: 3 + t])
    schedule.step()
    assert schedule.get_last_lr() == [0.25, 2]


def test_the_worked_sheet_shows_the_step_that_each_group_takes():
    _, net, opt, _ = run("SGD")
    opt.minimize(np.sin(net(X)).sum())
    loss = np.sin(net(X)).sum()
    sheet = tg.explain_step(loss, opt)
    assert "lr=0.03" in str(sheet)
    opt.minimize(loss)
    for p in net.parameters():
        np.testing.assert_allclose(sheet.new[p], p.data)


W, B = tg.Parameter(1.0), tg.Parameter(1.0)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"params": W}, {"params": [B, W]}], "two groups"),
        ([{"params": W, "weight_decy": 0}], "got weight_decy"),
        ([{"params": W}, {"params": B, "betas": 0.9}], "two numbers"),
        ([{"params": W, "lr": -1}], "0 or more"),
        ([{"params": W}, B], "A group is a dict"),
        ([{"params": []}], "got none"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ArgumentError, match=message):
        optim.Adam(groups)


def test_one_lr_does_not_replace_different_ones():
    alike = optim.Adam([{"params": W}, {"params": B, "eps": 0.1}])
    alike.lr = 0.5
    assert [group["lr"] for group in alike.param_groups] == [0.5, 0.5]
    with pytest.raises(ArgumentError, match="param_groups"):
        optim.Adam([{"params": W}, {"params": B, "lr": 0.1}]).lr = 0.5


@pytest.mark.peers
def test_groups_and_their_schedule_follow_pytorch():
    import torch

    ours, theirs = (
        [tg.Parameter(x) for x in X[:2]],
        [torch.tensor(x).requires_grad_() for x in X[:2]],
    )
    for library, (a, b) in ((optim, ours), (torch.optim, theirs)):
        opt = library.AdamW([{"params": [a]}, {"params": [b], **OWN["Adam"]}], lr=0.1)
        schedule = library.lr_scheduler.CosineAnnealingLR(opt, 6, 0.01)
        for _ in range(5):
            opt.zero_grad()
            (a * b * b).sum().backward()
            opt.step()
            schedule.step()
    np.testing.assert_allclose([p.data for p in ours], [p.detach().numpy() for p in theirs])
