"""A network with one hidden layer, on a batch of two, with cross-entropy."""

import tinygrad_rl as tg
from tinygrad_rl import nn

net = nn.MLP([2, 2, 3], "tanh", rng=0)
x = [[1.0, 0.5], [-1.0, 2.0]]
t = tg.Tensor([0, 2], name="t")


def loss():
    return nn.cross_entropy(net(x), t).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("mlp.svg")
