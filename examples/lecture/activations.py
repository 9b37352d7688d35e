"""The activation functions, and the derivatives that backpropagation uses."""

import numpy as np
from matplotlib import pyplot

import tinygrad_rl as tg

FUNCTIONS = {
    "sign": np.sign,
    "sigmoid": tg.sigmoid,
    "ReLU": tg.relu,
    "leaky ReLU": lambda z: tg.leaky_relu(z, 0.1),
}


def main():
    figure, panels = pyplot.subplots(2, 2, figsize=(10, 6), layout="constrained")
    for (name, f), ax in zip(FUNCTIONS.items(), panels.flat, strict=True):
        slopes = [f"{tg.grad(f)(z):.3f} at {z:g}" for z in (-2.0, 0.5, 2.0)]
        print(f"{name} has slope {', '.join(slopes)}")
        tg.plots.activations({"f": f}, ax=ax).set_title(name)
    figure.savefig("activations.png")


if __name__ == "__main__":
    main()
