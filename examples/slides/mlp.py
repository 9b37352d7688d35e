"""A network with one hidden layer, on a batch of three, with cross-entropy."""

import tinygrad_rl as tg
from tinygrad_rl import nn

net = nn.MLP([2, 3, 2], "tanh", rng=0)
x = [[1.0, 0.5], [-1.0, 2.0], [0.5, -1.5]]
t = tg.Tensor([0, 1, 1], name="t")


def loss():
    return nn.cross_entropy(net(x), t).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("mlp.svg")
