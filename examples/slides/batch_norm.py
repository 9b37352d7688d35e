"""Batch normalisation of two features over three examples, step by step."""

import numpy as np

import tinygrad_rl as tg

x = tg.Parameter([[1.0, 2.0], [2.0, 0.0], [6.0, 1.0]], name="x")
gamma, beta = tg.Parameter([1.0, 2.0], name="γ"), tg.Parameter([0.0, 0.5], name="β")


def loss():
    mean, variance = x.mean(0).named("μ"), x.var(0).named("v")
    normal = ((x - mean) / np.sqrt(variance + 1e-5)).named("n")
    y = (gamma * normal + beta).named("y")
    return tg.relu(y).sum().named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("batch_norm.svg")
