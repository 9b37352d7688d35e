"""A residual block. The gradient reaches x through the block, and also straight past it."""

import numpy as np

import tinygrad_rl as tg

x = tg.Tensor([1.0, -2.0], requires_grad=True, name="x")
w1 = tg.Parameter([[0.5, -0.3, 0.8], [0.1, 0.4, -0.2]], name="W_1")
w2 = tg.Parameter([[0.2, -0.5], [0.7, 0.1], [-0.3, 0.4]], name="W_2")


def loss():
    h = tg.relu((x @ w1).named("z")).named("h")
    y = (x + h @ w2).named("y")
    return (np.sum(y**2) / 2).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("residual.svg")
