"""Batch learning steps once on the summed error. Online learning steps on each example.

A sum over many examples is steep, so batch learning diverges at step sizes that online learning
can use. To be fair, each gets the best step size from the same list.
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


def main(examples=200, rates=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3)):
    x = np.random.default_rng(0).uniform(0, 1, (examples, 3))
    y = x @ [[2.0], [-1.0], [0.5]] + 0.3

    best = {}
    for name, batch_size in [("batch", None), ("online", 1)]:
        for lr in rates:
            net = nn.Linear(3, 1, init="uniform", rng=0)
            opt = optim.SGD(net.parameters(), lr=lr)
            settings = {"batch_size": batch_size, "epochs": 2000, "target_loss": 0.01}
            try:
                history = tg.fit(net, x, y, opt, nn.half_sse_loss, **settings)
            except tg.DivergenceError:
                print(f"{name}, lr {lr}: diverged")
                continue
            print(f"{name}, lr {lr}: total error {history.loss[-1]:.4f} in epoch {history.epochs}")
            if name not in best or history.epochs < best[name].epochs:
                best[name] = history

    print(f"online is {best['batch'].epochs / best['online'].epochs:.0f} times sooner, in epochs")
    ax = tg.plots.learning_curves(best, ylabel="total error", log=True)
    ax.set_title("Batch and online learning, each at its best step size")
    ax.figure.savefig("batch_vs_online.png")


if __name__ == "__main__":
    main()
