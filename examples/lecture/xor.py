"""No line separates XOR's classes, so a network needs a hidden layer to learn it."""

import numpy as np
from matplotlib import pyplot

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR = np.array([[0], [1], [1], [0]])


def main(epochs=2000):
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    networks = {"no hidden layer": [2, 1], "3 hidden units": [2, 3, 1]}
    for (name, sizes), ax in zip(networks.items(), panels, strict=True):
        net = nn.MLP(sizes, "sigmoid", "sigmoid", init="uniform", rng=0)
        opt = optim.SGD(net.parameters(), lr=1.0, momentum=0.9)
        history = tg.fit(net, X, XOR, opt, nn.half_sse_loss, epochs=epochs, target_loss=0.005)
        result = f"{name}: outputs {net(X)[:, 0]:.2f}"
        print(f"{result}, error {history.loss[-1]:.3f} after {history.epochs} epochs")
        tg.plots.decision_boundary(net, X, XOR, ax=ax).set_title(result)
    figure.savefig("xor.png")


if __name__ == "__main__":
    main()
