"""Batch normalisation of one feature over four examples, step by step."""

import numpy as np

import tinygrad_rl as tg

x = tg.Parameter([[1.0], [2.0], [4.0], [9.0]], name="x")
gamma, beta = tg.Parameter(2.0, name="γ"), tg.Parameter(0.5, name="β")


def loss():
    centred = (x - x.mean()).named("d")
    spread = np.sqrt(np.mean(centred**2) + 1e-5).named("σ")
    y = (gamma * (centred / spread) + beta).named("y")
    return tg.relu(y).sum().named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("batch_norm.svg")
