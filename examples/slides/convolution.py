"""A 2×2 kernel slides over a 4×4 image."""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn

conv = nn.Conv2d(1, 1, 2, bias=False)
conv.weight.assign([[[[1, 0], [2, -1]]]])
x = tg.Tensor([[[1.0, 2, 0, 1], [0, 1, 3, 1], [2, 1, 0, 0], [1, 0, 1, 2]]], name="x")


def loss():
    return (np.sum(conv(x) ** 2) / 2).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("convolution.svg")
