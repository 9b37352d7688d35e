"""With too many hidden units for its data, a network learns the noise and generalises badly."""

import numpy as np
from matplotlib import pyplot

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


def noisy_sine(count, rng):
    x = np.linspace(-6, 6, count)[:, None]
    return x, np.sin(x / 3) + rng.normal(0, 0.3, x.shape)


def main(epochs=4000):
    rng = np.random.default_rng(0)
    (x, y), unseen = noisy_sine(15, rng), noisy_sine(250, rng)
    figure, (fits, curves) = pyplot.subplots(1, 2, figsize=(12, 4), layout="constrained")
    fits.plot(x, y, "ko", label="training data")
    fits.plot(unseen[0], np.sin(unseen[0] / 3), "k:", label="true function")

    for hidden in (1, 50):
        net = nn.MLP([1, hidden, 1], "tanh", init=1.0, rng=0)
        opt = optim.Adam(net.parameters(), lr=0.02)
        history = tg.fit(net, x, y, opt, nn.mse_loss, epochs=epochs, validation=unseen)
        seen, held_out = history.loss[-1], history.validation_loss[-1]
        print(f"1-{hidden}-1: training error {seen:.3f}, validation error {held_out:.3f}")
        fits.plot(unseen[0], net(unseen[0]).data, label=f"1-{hidden}-1")

    fits.set(xlabel="x", ylabel="y", title="What each network learned")
    fits.legend()
    tg.plots.learning_curves(history, smooth=50, log=False, ax=curves).set_title(f"1-{hidden}-1")
    curves.set_ylim(0, 0.25)
    figure.savefig("overfitting.png")


if __name__ == "__main__":
    main()
