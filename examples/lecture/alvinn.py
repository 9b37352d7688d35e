"""ALVINN (Pomerleau) steers from a 30×32 image with a 960-4-30 network. Here, roads are generated.

Each output stands for one steering direction, and the target is a bump around the right one.
"""

import numpy as np
from matplotlib import pyplot

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

DIRECTIONS = np.linspace(-1, 1, 30)  # from hard left to hard right


def roads(count, rng):
    """Return noisy images of a bright road that bends away, and the steering that follows it."""
    far, across = np.linspace(1, 0, 30)[:, None], np.linspace(-1, 1, 32)
    bend, offset = rng.uniform(-0.55, 0.55, (count, 1, 1)), rng.uniform(-0.3, 0.3, (count, 1, 1))
    on_road = abs(across - offset - bend * far**2) < 0.55 - 0.45 * far
    images = on_road + rng.normal(0, 0.25, on_road.shape)
    return images.reshape(count, 960), (offset + bend).ravel()


def bump(steering):
    return np.exp(-((DIRECTIONS - steering[:, None]) ** 2) / 0.03)


def steer(outputs):
    """Return the centre of the outputs that are at least half the strongest."""
    strong = np.maximum(outputs - outputs.max(axis=1, keepdims=True) / 2, 0)
    return strong @ DIRECTIONS / strong.sum(axis=1)


def main(examples=1000, epochs=150):
    rng = np.random.default_rng(0)
    (images, steering), (new_images, new_steering) = roads(examples, rng), roads(300, rng)
    usual = images.mean(axis=0)  # what all images share would only saturate the hidden units
    net = nn.MLP([960, 4, 30], "sigmoid", "sigmoid", init=0.01, rng=rng)
    opt = optim.SGD(net.parameters(), lr=0.005, momentum=0.9)
    tg.fit(net, images - usual, bump(steering), opt, nn.half_sse_loss, batch_size=20, epochs=epochs)

    outputs = net(new_images - usual).data
    print(f"mean steering error on new roads: {abs(steer(outputs) - new_steering).mean():.3f}")
    print(f"always steering straight ahead:   {abs(new_steering).mean():.3f}")

    figure, panels = pyplot.subplots(3, 4, figsize=(10, 7.5), layout="constrained")
    shown = np.argsort(new_steering)[[10, 100, 200, 290]]
    for unit, (k, (road, answer, weights)) in enumerate(zip(shown, panels.T, strict=True)):
        road.imshow(new_images[k].reshape(30, 32), cmap="gray")
        road.set(title="a new road", xticks=[], yticks=[])
        answer.bar(DIRECTIONS, outputs[k], width=0.055, label="outputs")
        answer.plot(DIRECTIONS, bump(new_steering)[k], "k:", label="target")
        answer.set(xlabel="steering", ylim=(0, 1.05))
        weights.imshow(net.layers[0].weight.data[:, unit].reshape(30, 32), cmap="gray")
        weights.set(title=f"weights of hidden unit {unit + 1}", xticks=[], yticks=[])
    panels[1, 0].legend(frameon=False, loc="upper right")
    figure.savefig("alvinn.png")


if __name__ == "__main__":
    main()
