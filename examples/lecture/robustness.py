"""A network bears noise in its inputs, and gets worse only gradually as neurons are removed."""

import copy

import numpy as np
from matplotlib import pyplot

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

CLASSES, PIXELS, HIDDEN = 10, 64, 40


def main(examples=1000, trials=10):
    rng = np.random.default_rng(0)
    patterns = rng.choice([-1.0, 1.0], (CLASSES, PIXELS))

    def sample(flipped):
        labels = rng.integers(CLASSES, size=examples)
        return patterns[labels] * np.where(rng.random((examples, PIXELS)) < flipped, -1, 1), labels

    def accuracy(net, flipped):
        x, labels = sample(flipped)
        return np.mean(net(x).data.argmax(axis=1) == labels)

    def without(neurons):
        damaged = copy.deepcopy(net)
        outgoing = damaged.layers[1].weight
        outgoing.assign(outgoing.data * (rng.permutation(HIDDEN) >= neurons)[:, None])
        return damaged

    net = nn.MLP([PIXELS, HIDDEN, CLASSES], "tanh", rng=rng)
    opt = optim.Adam(net.parameters(), lr=0.01)
    tg.fit(net, *sample(0.1), opt, nn.cross_entropy, batch_size=50, epochs=10)

    noise, removed = np.linspace(0, 0.5, 11), range(0, HIDDEN + 1, 4)
    noisy = [[accuracy(net, share) for share in noise] for _ in range(trials)]
    damaged = [[accuracy(without(count), 0.2) for count in removed] for _ in range(trials)]
    for share, score in zip(noise, np.mean(noisy, axis=0), strict=True):
        print(f"{share:.0%} of pixels flipped: {score:.1%} right")
    for count, score in zip(removed, np.mean(damaged, axis=0), strict=True):
        print(f"{count} of {HIDDEN} neurons removed, 20% flipped: {score:.1%} right")

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(12, 4), layout="constrained")
    tg.plots.learning_curves(noisy, noise, xlabel="share flipped", ylabel="accuracy", ax=left)
    tg.plots.learning_curves(damaged, removed, xlabel="removed", ylabel="accuracy", ax=right)
    left.set(title="Noise in the pixels", ylim=(0, 1.03))
    right.set(title=f"Removing hidden neurons, of {HIDDEN}, at 20% noise", ylim=(0, 1.03))
    figure.savefig("robustness.png")


if __name__ == "__main__":
    main()
