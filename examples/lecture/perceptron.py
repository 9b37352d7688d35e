"""A perceptron learns AND. It outputs 1 where Σ w_i x_i + b > 0, so it cuts the plane by a line."""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn

X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
AND = np.array([[0], [0], [0], [1]])


def main(epochs=100):
    neuron = nn.Perceptron(2, rng=0)
    for epoch in range(1, epochs + 1):
        mistakes = sum(neuron.learn(x, d, lr=0.1) for x, d in zip(X, AND, strict=True))
        print(f"epoch {epoch}: {mistakes} of 4 wrong")
        if mistakes == 0:
            break

    print(f"weights {neuron.weight[:, 0]:.2f}, bias {neuron.bias:.2f}")
    for x in X:
        print(f"{x[0]} AND {x[1]} = {neuron(x):.0f}")
    ax = tg.plots.decision_boundary(neuron.weighted_sum, X, AND, threshold=0)
    ax.set_title("A perceptron on AND")
    ax.figure.savefig("perceptron.png")


if __name__ == "__main__":
    main()
