"""Momentum, Δw(t) = −lr · gradient + μ · Δw(t−1), gathers speed along a narrow valley."""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

X = np.array([[3.0, 0.0], [0.0, 0.5]])  # inputs of unlike size make the valley narrow
D = X @ [1.0, 2.0]


def descend(momentum, epochs):
    w = tg.Parameter([-0.5, -4.0])
    opt = optim.SGD([w], lr=0.15, momentum=momentum)
    settings = {"epochs": epochs, "target_loss": 1e-4, "record": {"w": lambda: w}}
    return tg.fit(lambda x: x @ w, X, D, opt, nn.half_sse_loss, **settings)


def main(epochs=1000):
    paths = {}
    for momentum in (0.0, 0.7):
        history = descend(momentum, epochs)
        print(f"momentum {momentum}: error {history.loss[-1]:.5f} after {history.epochs} steps")
        paths[f"momentum {momentum}"] = history.recorded["w"][:21]

    ax = tg.plots.error_landscape(lambda *w: nn.half_sse_loss(X @ w, D), paths)
    ax.set_title("The first 20 steps towards the minimum at (1, 2)")
    ax.figure.savefig("momentum.png")


if __name__ == "__main__":
    main()
