"""Each example's own gradient shows which labels are wrong: the network cannot settle them.

Result: of the 20 examples with the longest gradients, 18 or more are among the 20 flipped ones.
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


def loss(net, x, label):
    return nn.cross_entropy(net(x), label)


def main():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    x = (rng.normal(size=(400, 2)) + 4 * labels[:, None] - 2).astype(np.float32)
    flipped = rng.choice(400, 20, replace=False)
    labels[flipped] = 1 - labels[flipped]

    net = nn.MLP([2, 16, 2], "tanh", rng=rng)
    opt = optim.Adam(net.parameters(), lr=0.01)
    for _ in range(100):
        opt.minimize(loss(net, x, labels))

    with tg.no_grad():  # we want the gradients' values, and no graph of them
        gradients = tg.vmap(tg.grad(loss), in_axes=(None, 0, 0))(net, x, labels)
    lengths = np.sqrt(sum((g.reshape(400, -1) ** 2).sum(1) for g in gradients.values()))
    found = np.isin(np.argsort(lengths)[-20:], flipped).sum()
    print(f"{found} of the 20 longest gradients belong to the 20 flipped labels")
    return found


if __name__ == "__main__":
    main()
