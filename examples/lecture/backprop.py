"""Backpropagation by hand on a 2-2-1 sigmoid network, beside what backward() finds.

With E = ½(d − y)², δ is −∂E/∂z, and each weight changes by lr · δ · (the input that it carries).
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn


def main():
    net = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", dtype=np.float64)
    hidden, output = net.layers
    hidden.weight.assign([[0.3, -0.2], [0.5, 0.4]])
    hidden.bias.assign([0.1, -0.1])
    output.weight.assign([[0.7], [-0.6]])
    output.bias.assign([0.2])
    x, d = np.array([1.0, 0.5]), np.array([1.0])

    h, y = tg.sigmoid(hidden(x)).data, net(x).data
    delta_out = (d - y) * y * (1 - y)
    delta_hidden = h * (1 - h) * (output.weight.data @ delta_out)

    nn.half_sse_loss(net(x), d).backward()
    print(f"output {y[0]:.6f}")
    for layer, inputs, delta in [(output, h, delta_out), (hidden, x, delta_hidden)]:
        print(f"{layer.weight.name} by hand: ", np.outer(inputs, delta).ravel().round(6))
        print(f"{layer.weight.name} backward:", -layer.weight.grad.ravel().round(6))


if __name__ == "__main__":
    main()
