"""A network forgets one part of a function while it learns another, unless it sees both again."""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

LEFT, RIGHT = np.linspace(-3, 0, 20)[:, None], np.linspace(0, 3, 20)[:, None]


def main(epochs=1000):
    net = nn.MLP([1, 12, 1], "tanh", rng=0)
    errors = {
        "left half": lambda: nn.mse_loss(net(LEFT), np.sin(2 * LEFT)),
        "right half": lambda: nn.mse_loss(net(RIGHT), np.sin(2 * RIGHT)),
    }
    phases = {"left": LEFT, "right": RIGHT, "both": np.concatenate([LEFT, RIGHT])}

    curves = {name: [] for name in errors}
    for phase, x in phases.items():
        opt = optim.Adam(net.parameters(), lr=0.01)
        history = tg.fit(net, x, np.sin(2 * x), opt, epochs=epochs, record=errors)
        for name, values in history.recorded.items():
            curves[name] += values[1:]
        left, right = (curve[-1] for curve in curves.values())
        print(f"trained on {phase}: error {left:.4f} on the left, {right:.4f} on the right")

    ax = tg.plots.learning_curves(curves, ylabel="mean squared error", log=True)
    for k, phase in enumerate(phases):
        ax.axvline(k * epochs, color="0.5", linestyle=":")
        ax.text((k + 0.5) / 3, 1.02, f"training on {phase}", ha="center", transform=ax.transAxes)
    ax.set_xlim(0, 3 * epochs)
    ax.figure.savefig("forgetting.png")


if __name__ == "__main__":
    main()
