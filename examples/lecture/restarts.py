"""Descent can end in a local minimum or on a plateau. Restart from other weights, keep the best."""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR = np.array([[0], [1], [1], [0]])


def train(seed, epochs):
    net = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", init=2.0, rng=seed)  # the least that can do XOR
    opt = optim.SGD(net.parameters(), lr=1.0, momentum=0.9)
    return tg.fit(net, X, XOR, opt, nn.half_sse_loss, epochs=epochs)


def main(restarts=20, epochs=1000):
    runs = tg.sweep(train, {"seed": range(restarts), "epochs": epochs})
    solved = [history for history in runs.values if history.loss[-1] < 0.01]
    stuck = [history for history in runs.values if history.loss[-1] >= 0.01]
    best = runs.best(lambda history: history.loss[-1])

    print(f"{len(solved)} of {restarts} restarts solved XOR")
    print("the others were stuck at errors", *(f"{history.loss[-1]:.3f}" for history in stuck))
    print(f"best: seed {best.settings['seed']}, error {best.value.loss[-1]:.5f}")
    groups = {name: group for name, group in [("solved", solved), ("stuck", stuck)] if group}
    ax = tg.plots.learning_curves(groups, ylabel="total error", log=True)
    ax.set_title("XOR with two hidden units, from different starting weights")
    ax.figure.savefig("restarts.png")


if __name__ == "__main__":
    main()
