"""A hidden unit can be a sigmoid, which answers to half the plane, or a bump around a centre."""

import numpy as np
from matplotlib import pyplot

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


def disc(count, rng):
    x = rng.uniform(-1, 1, (count, 2))
    return x, np.linalg.norm(x, axis=1, keepdims=True) < 0.7


def main(epochs=500):
    rng = np.random.default_rng(0)
    (x, y), (new_x, new_y) = disc(200, rng), disc(1000, rng)
    networks = {
        "1 sigmoid unit": nn.MLP([2, 1, 1], "sigmoid", rng=rng),
        "4 sigmoid units": nn.MLP([2, 4, 1], "sigmoid", rng=rng),
        "1 radial unit": nn.Sequential(nn.RBF(2, 1, rng=rng), nn.Linear(1, 1, rng=rng)),
    }
    figure, panels = pyplot.subplots(1, 3, figsize=(15, 3.8), layout="constrained")
    for (name, net), ax in zip(networks.items(), panels, strict=True):
        opt = optim.Adam(net.parameters(), lr=0.1)
        tg.fit(net, x, y, opt, nn.binary_cross_entropy_with_logits, epochs=epochs)
        print(f"{name}: {np.mean((net(new_x).data > 0) == new_y):.1%} of new points right")
        tg.plots.decision_boundary(net, x, y, threshold=0, ax=ax).set_title(name)
    figure.savefig("radial_basis.png")


if __name__ == "__main__":
    main()
