"""More planted bugs, in training loops of other styles than those of ``loops``.

Each loop takes the name of a bug, or None, and returns its watch.
"""

import copy

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


def classifier(bug):
    """Bare Parameters, minibatches, and updates by hand."""
    rng = np.random.default_rng(3)
    labels = rng.integers(3, size=192)
    points = rng.normal(size=(3, 5))[labels] + rng.normal(size=(192, 5))
    shapes = {"W1": (5, 12), "b1": (12,), "W2": (12, 3), "b2": (3,)}
    start = {
        name: 0.3 * rng.normal(size=shape) * (len(shape) - 1) for name, shape in shapes.items()
    }
    if bug == "zeros":
        start = {name: np.zeros(shape) for name, shape in shapes.items()}
    if bug == "all 0.1":
        start = {name: np.full(shape, 0.1) for name, shape in shapes.items()}
    p = {name: tg.Parameter(value) for name, value in start.items()}
    rate = {"rate 50": 50.0, "rate 1e-7": 1e-7}.get(bug, 0.2)
    with tg.watch(p) as run:
        for _ in range(8):
            for rows in rng.permutation(192).reshape(6, 32):
                hidden = np.tanh(points[rows] @ p["W1"] + p["b1"])
                scores = hidden @ p["W2"] if bug == "bias unused" else hidden @ p["W2"] + p["b2"]
                if bug == "softmax by hand first":
                    scores = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
                nn.cross_entropy(scores, labels[rows]).backward()
                for weight in p.values():
                    if weight.grad is not None:
                        weight.assign(weight.data - rate * weight.grad)
                    if bug != "grad never reset":
                        weight.grad = None
    return run


class Regressor(nn.Module):
    def __init__(self, cut):
        self.body, self.head, self.cut = nn.Linear(3, 20, rng=1), nn.Linear(20, 1, rng=2), cut

    def forward(self, x):
        features = np.maximum(self.body(x), 0)
        return self.head(tg.Tensor(features.data) if self.cut else features)


def regression(bug):
    """A Module and Adam, in epochs, with a validation loss after each."""
    rng = np.random.default_rng(4)
    x = rng.uniform(-2, 2, size=(160, 3))
    y = x[:, 0] * x[:, 1] + np.abs(x[:, 2])
    model = Regressor(cut=bug == "features rewrapped")
    trained = model.head if bug == "only the head optimized" else model
    opt = optim.Adam(trained.parameters(), lr=5.0 if bug == "Adam at 5" else 0.01)
    with tg.watch(model, opt) as run:
        for _ in range(12):
            opt.zero_grad()
            for i in range(0, 128, 32):
                if bug != "cleared once an epoch":
                    opt.zero_grad()
                out = model(x[i : i + 32])
                error = y[i : i + 32] - (out if bug == "column against row" else out.reshape(-1))
                (np.sum(error * error) / 32).backward()
                opt.step()
            with tg.no_grad():
                np.mean((model(x[128:]).reshape(-1) - y[128:]) ** 2)
    return run


def corridor(bug):
    """DQN on stored steps along a corridor, with a reward at its right end."""
    rng = np.random.default_rng(5)
    cells, moves = rng.integers(5, size=400), rng.integers(2, size=400)
    reached = np.maximum(cells + 2 * moves - 1, 0)
    ended = (reached == 5).astype(float)
    memory = np.eye(6)[cells], moves, np.where(ended, 1.0, -0.05), np.eye(6)[reached], ended
    policy = nn.MLP([6, 24, 2], "relu", rng=0)
    frozen = policy if bug == "target is an alias" else copy.deepcopy(policy)
    opt = optim.Adam(policy.parameters(), lr=0.01)
    with tg.watch(policy, opt, target=frozen) as run:
        for step in range(1, 101):
            rows = rng.choice(400, 32, replace=False)
            s, a, r, s2, done = (column[rows] for column in memory)
            q = policy(s)[:, a] if bug == "all columns" else (policy(s) * np.eye(2)[a]).sum(axis=1)
            with tg.no_grad():
                best = (
                    np.max(frozen(s2)) if bug == "max of everything" else np.max(frozen(s2), axis=1)
                )
            if bug == "max of everything in NumPy":
                best = frozen(s2).data.max()
            if bug in ("target tracked", "wrong side detached"):
                best = np.max(policy(s2), axis=1)
            if bug == "wrong side detached":
                q = q.detach()
            if bug == "prediction unsqueezed":
                q = q[:, None]
            y = r + (9.9 if bug == "discount above 1" else 0.9) * best * (1 - done)
            if bug == "return added twice":
                y = y + 0.9 * best
            loss = np.square(q - y).mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
            if step % 10 == 0:
                if bug == "copied onto itself":
                    frozen.load_state_dict(frozen.state_dict())
                elif bug == "copied backwards":
                    policy.load_state_dict(frozen.state_dict())
                else:
                    frozen.load_state_dict(policy.state_dict())
    return run


# The loop, the bug and its name.
BUGS = [
    (classifier, "zeros", "symmetric"),
    (classifier, "all 0.1", "symmetric"),
    (classifier, "rate 50", "step_too_high"),
    (classifier, "rate 1e-7", "step_too_low"),
    (classifier, "bias unused", "unchanged"),
    (classifier, "softmax by hand first", "double_softmax"),
    (classifier, "grad never reset", "zero_grad"),
    (regression, "features rewrapped", "unchanged"),
    (regression, "only the head optimized", "unchanged"),
    (regression, "Adam at 5", "step_too_high"),
    (regression, "cleared once an epoch", "zero_grad"),
    (regression, "column against row", "broadcast"),
    (corridor, "all columns", "broadcast"),
    (corridor, "prediction unsqueezed", "broadcast"),
    (corridor, "max of everything", "mixing"),
    (corridor, "max of everything in NumPy", "mixing"),
    (corridor, "target tracked", "target_gradient"),
    (corridor, "wrong side detached", "detached"),
    (corridor, "target is an alias", "shared_target"),
    (corridor, "copied onto itself", "stale_target"),
    (corridor, "copied backwards", "stale_target"),
    (corridor, "return added twice", "value_too_large"),
    (corridor, "discount above 1", "value_too_large"),
]
