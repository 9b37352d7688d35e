"""Three steps of a recurrent network. The gradient of W is a sum over its three uses."""

import numpy as np

import tinygrad_rl as tg

w = tg.Parameter([[0.5, -0.4], [0.3, 0.8]], name="W")
inputs = [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.5]]


def loss():
    h = tg.Tensor([[0.5, -0.5]], name="h_0")
    for t, x in enumerate(inputs, 1):
        h = np.tanh(h @ w + tg.Tensor([x], name=f"x_{t}")).named(f"h_{t}")
    return (np.sum(h**2) / 2).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("rnn.svg")
