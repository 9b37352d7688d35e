"""A supervised loop and a DQN loop as people write them, and bugs planted in those.

A bug is an edit of the right source, so the two differ in nothing else.
"""

import copy
import inspect

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim, rl


def supervised(compiled, steps=150):
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(steps, 32, 4)).astype(np.float32)
    ts = (xs[..., 0] * xs[..., 1] > 0) + (xs[..., 2] > 1) * 1
    net = nn.MLP([4, 16, 16, 3], "relu", rng=0)
    opt = optim.SGD(net.parameters(), lr=0.1)

    def loss_of(x, t):
        return nn.cross_entropy(net(x), t)

    def step(x, t):
        opt.zero_grad()
        loss_of(x, t).backward()
        opt.step()

    run_step = tg.jit(step) if compiled else step
    with tg.watch(net, opt) as run:
        for x, t in zip(xs, ts, strict=True):
            run_step(x, t)
    return run, lambda: loss_of(xs[0], ts[0])


def dqn(compiled, steps=300):
    rng = np.random.default_rng(0)
    states, nexts = rng.normal(size=(2, steps, 32, 4)).astype(np.float32)
    actions, rewards = rng.integers(3, size=(steps, 32)), np.float32(states[..., 0] > 0)
    dones, rows = np.float32(rng.random((steps, 32)) < 0.1), np.arange(32)
    net = nn.MLP([4, 16, 3], "relu", rng=0)
    target = copy.deepcopy(net)
    opt = optim.Adam(net.parameters(), lr=0.003)

    def loss_of(s, a, r, s2, done):
        best = target(s2).max(1).detach()
        y = r + 0.9 * (1 - done) * best
        q = net(s)[rows, a]
        return ((q - y) ** 2).mean()

    def step(*batch):
        opt.minimize(loss_of(*batch))

    run_step = tg.jit(step) if compiled else step
    batches = list(zip(states, actions, rewards, nexts, dones, strict=True))
    with tg.watch(net, opt, target=target) as run:
        for k, batch in enumerate(batches):
            run_step(*batch)
            if k % 50 == 0:
                target.load_state_dict(net.state_dict())
    return run, lambda: loss_of(*batches[0])


def planted(loop, *edits):
    """Return a loop with some pieces of its source replaced, given in pairs."""
    source = inspect.getsource(loop)
    for right, wrong in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(right) == 1, right
        source = source.replace(right, wrong)
    namespace = {"copy": copy, "np": np, "tg": tg, "nn": nn, "optim": optim, "rl": rl}
    exec(source, namespace)
    return namespace[loop.__name__]


SGD, ADAM = "optim.SGD(net.parameters(), lr=0.1)", "optim.Adam(net.parameters(), lr=0.003)"
SYNC, BEST = "target.load_state_dict(net.state_dict())", "target(s2).max(1).detach()"
CLEAR, UPDATE, LOSS = "opt.zero_grad()", "opt.step()", "nn.cross_entropy(net(x), t)"
Y, Q, NET = "r + 0.9 * (1 - done) * best", "net(s)[rows, a]", '"relu", rng=0)'
MINIMIZE, ERROR = "opt.minimize(loss_of(*batch))", "((q - y) ** 2).mean()"
BY_HAND = "[p.assign(p.data - 0.1 * p.grad) for p in net.parameters()]"
#: Extrapolating to next states that are never trained on makes Q-learning diverge.
RUNAWAY = ("k % 50", "k % 2", "target(s2)", "target(3 * s2)", "lr=0.003", "lr=0.03")
#: A reward of 1 for each step survived, for long enough to miss the ends.
SURVIVAL = ("steps=300", "steps=1300", "np.float32(states[..., 0] > 0)", "np.ones((steps, 32))")

#: Other ways to write the right loops.
RIGHT = [
    (supervised, ()),
    (supervised, (CLEAR, "net.zero_grad(set_to_none=False)")),
    (supervised, (CLEAR, "pass", UPDATE, f"{UPDATE}; {CLEAR}")),
    (supervised, (UPDATE, BY_HAND, "watch(net, opt)", "watch(net)")),
    (supervised, (UPDATE, f"loss_of(-x, t).backward(); {UPDATE}")),
    (supervised, (SGD, "optim.Adam(net.parameters(), lr=0.03)")),
    (supervised, (SGD, "optim.SGD(net.parameters(), lr=0.1, momentum=0.9)")),
    (supervised, (NET, f"{NET}; net.layers[0].freeze()")),
    (supervised, (NET, f"{NET}; net.layers[-1].weight.assign(np.zeros((16, 3)))")),
    (supervised, (LOSS, "-np.log(tg.softmax(net(x))[np.arange(32), t]).mean()")),
    (
        supervised,
        (
            LOSS,
            "(tg.logsumexp((z := net(x)) - z.max(), 1) - (z - z.max())[np.arange(32), t]).mean()",
        ),
    ),
    (dqn, ()),
    (dqn, (ERROR, "((q - 0.9 * (1 - done) * best - (r + 5)) ** 2).mean()")),
    (dqn, (ERROR, "abs(q - y - 5).mean()")),
    (dqn, (ERROR, "nn.huber_loss(q, y + 5)")),
    (dqn, (ERROR, "-(tg.Tensor((y - q).data) * q).mean()")),
    (dqn, (ERROR, f"{ERROR} + (net(s).max(1) - q).mean()")),
    (dqn, (Y, "rl.q_target(r, target(s2), True, 0.9)")),  # a bandit
    (dqn, ("< 0.1", "< 0.7")),
    (dqn, (Q, f"10 * {Q}", BEST, f"10 * {BEST}", "lr=0.003", "lr=0.001")),
    (dqn, (Y, "rl.q_target(r, target(s2), done > 0, 0.9)", ERROR, "nn.huber_loss(q, y)")),
    (dqn, (BEST, "target(s2).data[rows, net(s2).data.argmax(1)]")),
    (dqn, (Y, "100 * r + 0.9 * (1 - done) * best", "lr=0.003", "lr=0.1", "k % 50", "k % 5")),
    (
        dqn,
        (
            SYNC,
            "[t.assign((t + p) / 2) for t, p in zip(target.parameters(), net.parameters())]",
        ),
    ),
]

#: The loop, the finding, and two ways to cause it. ``watch`` must find these.
OVER_TIME = [
    (supervised, "zero_grad", (CLEAR, "pass"), (CLEAR, "pass", UPDATE, BY_HAND)),
    (
        dqn,
        "zero_grad",
        (MINIMIZE, f"loss_of(*batch).backward(); {UPDATE}"),
        (MINIMIZE, f"target.zero_grad(); loss_of(*batch).backward(); {UPDATE}"),
    ),
    (supervised, "unchanged", (UPDATE, "pass"), (UPDATE, "opt.step")),
    (
        supervised,
        "unchanged",
        ("SGD(net.parameters()", "SGD(net.parameters()[2:]"),
        (SGD, f"{SGD}; net.layers[2] = nn.Linear(16, 3, rng=1)"),
    ),
    (
        supervised,
        "unchanged",
        ("net(x)", "net.layers[2](net.layers[1](net.layers[0](x).data))"),
        ("net(x)", "net.layers[2](tg.relu(net.layers[0](x)))"),
    ),
    (supervised, "step_too_high", ("lr=0.1", "lr=30"), (SGD, "optim.Adam(net.parameters(), lr=3)")),
    (dqn, "step_too_high", ("lr=0.003", "lr=3"), (ADAM, "optim.SGD(net.parameters(), lr=2)")),
    (
        supervised,
        "step_too_low",
        ("lr=0.1", "lr=1e-6"),
        (SGD, "optim.Adam(net.parameters(), lr=1e-7)"),
    ),
    (
        supervised,
        "dead",
        (NET, f"{NET}; net.layers[1].bias.assign(np.full(16, -9))"),
        (NET, f"{NET}; net.layers[1].weight.assign(-abs(net.layers[1].weight.data))"),
    ),
    (dqn, "stale_target", (SYNC, "pass"), (SYNC, "net.load_state_dict(target.state_dict())")),
    (dqn, "stale_target", ("k % 50 == 0", "k == 0"), (SYNC, "unused = copy.deepcopy(net)")),
    (dqn, "mixing", ("max(1)", "max()"), (BEST, "np.amax(target(s2).data)")),
    (dqn, "shared_target", ("copy.deepcopy(net)", "net"), ("copy.deepcopy(net)", "copy.copy(net)")),
    (
        dqn,
        "done_flag",
        (*SURVIVAL, " * (1 - done)", ""),
        (*SURVIVAL, Y, "rl.q_target(r, target(s2), False, 0.9)"),
    ),
    (
        dqn,
        "done_flag",
        (*SURVIVAL[2:], "(1 - done)", "done"),
        (Y, "rl.td_target(r, best, done == 0, 0.9)"),
    ),
    (dqn, "wrong_target", ("target(s2)", "target(s)"), (Y, "rl.q_target(r, net(s), done > 0)")),
    (
        dqn,
        "wrong_target",
        (*SURVIVAL[2:], BEST, "target(s2).data.argmax(1)"),
        ("[..., 0] > 0", "[..., 0] > 2", BEST, "np.argmax(net(s2), axis=-1)"),
    ),
    (dqn, "wrong_loss", (Q, "net(s).max(1)"), (Q, "np.amax(net(s), axis=-1)")),
    (dqn, "wrong_loss", (ERROR, "(y - q).mean()"), (ERROR, "(q - y).mean() ** 2")),
    (dqn, "wrong_loss", (ERROR, f"-{ERROR}"), (ERROR, "-nn.huber_loss(q, y)")),
    (dqn, "value_too_large", RUNAWAY, (*RUNAWAY, Y, "rl.td_target(r, best, done > 0, 0.9)")),
]

#: The same for bugs that one graph shows, which ``diagnose`` must find before any training.
IN_ONE_GRAPH = [
    (dqn, "broadcast", (Q, "net(s)[:, a]"), (Q, "net(s) @ np.eye(3)[a].T")),
    (
        dqn,
        "broadcast",
        (Q, "np.take_along_axis(net(s), a[:, None], 1)"),
        ("y = r +", "y = r[:, None] +"),
    ),
    (dqn, "mixing", ("max(1)", "max()"), (BEST, "np.amax(target(s2).data)")),
    (
        dqn,
        "mixing",
        (Q, "(net(s) * np.eye(3)[a]).sum()"),
        (Q, "((z := net(s)) - z.mean())[rows, a]"),
    ),
    (
        supervised,
        "mixing",
        (LOSS, "-tg.log_softmax(net(x), 0)[np.arange(32), t].mean()"),
        (LOSS, "-np.log(((e := np.exp(net(x))) / e.sum())[np.arange(32), t]).mean()"),
    ),
    (
        dqn,
        "out_of_range",
        (NET, '"relu", "sigmoid", rng=0)', "y = r", "y = 2 * r"),
        (Q, f"tg.relu({Q})", "y = r", "y = -r"),
    ),
    (dqn, "target_gradient", (BEST, "net(s2).max(1)"), (BEST, "np.max(target(s2), axis=-1)")),
    (
        dqn,
        "detached",
        (BEST, "net(s2).max(1)", Q, f"{Q}.detach()"),
        (BEST, "np.amax(net(s2), -1)", Q, "net(s).data[rows, a]"),
    ),
    (
        supervised,
        "symmetric",
        (NET, f"{NET}; [p.assign(0 * p.data) for p in net.parameters()]"),
        (NET, '"sigmoid", init="zeros")'),
    ),
    (
        supervised,
        "symmetric",
        (NET, f"{NET}; [p.assign(np.full(p.shape, 0.1)) for p in net.parameters()]"),
        (NET, '"tanh"); [x.weight.assign(np.ones(x.weight.shape) / 9) for x in net.layers]'),
    ),
    (
        supervised,
        "double_softmax",
        ("net(x)", "tg.softmax(net(x))"),
        ("net(x)", "(e := np.exp(net(x))) / e.sum(1, keepdims=True)"),
    ),
]
