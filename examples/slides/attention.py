"""One attention head on three tokens, from their queries, keys and values."""

import numpy as np

import tinygrad_rl as tg

q = tg.Parameter([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]], name="Q")
k = tg.Parameter([[1.0, 2.0], [0.0, 1.0], [-1.0, 0.5]], name="K")
v = tg.Parameter([[1.0, 0.0], [0.0, 2.0], [-1.0, 1.0]], name="V")


def loss():
    scores = (q @ k.T / np.sqrt(2)).named("S")
    weights = tg.softmax(scores).named("A")
    y = (weights @ v).named("Y")
    return (np.sum(y**2) / 2).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("attention.svg")
