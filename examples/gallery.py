"""Rebuild the pictures of docs/gallery.md.

Usage: python examples/gallery.py [FOLDER]
"""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import tinygrad_rl as tg
from tinygrad_rl import nn, rl

IMAGES = Path(__file__).parents[1] / "docs" / "images"
SLIDES = Path(__file__).with_name("slides")


def reference_q():
    """Return Q of the lecture's 2-2-1 sigmoid network."""
    net = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", dtype=np.float64)
    weights = [[[0.3, -0.2], [0.5, 0.4]], [0.1, -0.1], [[0.7], [-0.6]], [0.2]]
    for parameter, value in zip(net.parameters(), weights, strict=True):
        parameter.assign(value)
    return net([1.0, 0.5])[0].named("Q")


def reference_neurons():
    return tg.draw(reference_q(), view="neurons", highlight="w_111")


def reference_ops():
    return tg.draw(reference_q())


def scalar_ops():
    x, target = tg.Tensor(0.5, name="x"), tg.Tensor(1.0, name="d")
    w, b = tg.Parameter(0.8, name="w"), tg.Parameter(-0.1, name="b")
    y = np.tanh(w * x + b).named("y")
    return tg.draw(((target - y) ** 2).named("E"), highlight=w)


def several_paths():
    net = nn.MLP([2, 3, 2, 1], "tanh", rng=3)
    return tg.draw(net([1.0, -0.5])[0].named("Q"), view="neurons", highlight="w_112")


def wide():
    net = nn.MLP([4, 64, 64, 2], "tanh", rng=0)
    return tg.draw(net([0.2, -1.0, 0.6, 1.4])[1].named("Q"), view="neurons", highlight="w_1_2_12")


def encoder():
    net = nn.MLP([8, 3, 8], "sigmoid", "sigmoid", rng=0)
    pattern = np.eye(8)[2]
    error = (np.sum((pattern - net(pattern)) ** 2) / 2).named("E")
    return tg.draw(error, view="neurons", highlight="w_223")


def hand_wired():
    x1, x2 = tg.Tensor(1.0, name="x_1"), tg.Tensor(0.5, name="x_2")
    values = [0.9, -0.7, 0.4, 1.2, -0.8, 0.3]
    w1, w2, w3, w4, w5, w6 = (tg.Parameter(v, name=f"w_{k}") for k, v in enumerate(values, 1))
    h1 = np.tanh((w1 * x1 + w2 * x2).named("a_1")).named("h_1")
    h2 = np.tanh((w3 * x2).named("a_2")).named("h_2")
    return tg.draw((w4 * h1 + w5 * h2 + w6 * x1).named("y"), view="neurons")


def td_loss():
    net = nn.MLP([2, 2, 1], "sigmoid", rng=1)
    target = rl.td_target(1.0, net([0.0, 1.0])[0], False, discount=0.9).named("d")
    return rl.td_loss(net([1.0, 0.5])[0].named("V"), target).named("E")


def td_neurons():
    return tg.draw(td_loss(), view="neurons", notation="wiering")


def batch():
    rng = np.random.default_rng(0)
    net = nn.MLP([784, 512, 512, 10], rng=0)
    loss = nn.cross_entropy(net(rng.random((256, 784))), rng.integers(10, size=256))
    return tg.draw(loss.named("L"), view="neurons")


def folded_layers():
    net = nn.MLP([4, *[32] * 40, 1], "tanh", rng=0)
    return tg.draw(net([0.2, -1.0, 0.6, 1.4])[0].named("Q"), max_nodes=10)


def folded_modules():
    class Autoencoder(nn.Module):
        def __init__(self):
            self.encoder = nn.MLP([4, *[16] * 12, 2], "tanh", rng=0)
            self.decoder = nn.MLP([2, *[16] * 12, 4], "tanh", rng=1)

        def forward(self, x):
            return self.decoder(self.encoder(x))

    x = tg.Tensor(np.linspace(-1, 1, 4), name="x")
    return tg.draw(nn.half_sse_loss(Autoencoder()(x), x).named("E"), "matrix")


def folded_chain():
    rate, y = tg.Parameter(0.0004, name="h"), tg.Tensor(0.3, requires_grad=True, name="x")
    for _ in range(5000):
        y = y + rate * np.sin(y)
    return tg.draw(y.named("y"))


def dead_units():
    net = nn.MLP([2, 4, 1], "relu", rng=1)
    net.layers[0].bias.assign([0.1, -9.0, 0.2, -9.0])
    inputs = np.random.default_rng(0).normal(size=(64, 2))
    loss = np.mean((net(inputs)[:, 0] - inputs[:, 0]) ** 2).named("L")
    return tg.draw(loss, view="neurons", findings=tg.diagnose(loss))


def not_finite():
    x = tg.Tensor([3.0, 4.0], requires_grad=True, name="x")
    distance = np.sqrt(np.sum((x - tg.Tensor([3.0, 4.0], name="goal")) ** 2)).named("D")
    return tg.draw(distance, findings=tg.diagnose(distance))


def slide(name):
    """Return the function that draws one of the programs in examples/slides."""

    def picture():
        program = runpy.run_path(str(SLIDES / f"{name}.py"))
        return tg.draw(program["loss"], "matrix")

    picture.__name__ = name
    return picture


def heat_maps():
    convolution = nn.Conv2d(1, 4, 5, rng=0)
    ring = np.abs(np.hypot(*np.indices((1, 28, 28))[1:] - 14) - 8) < 2

    def loss():
        features = tg.relu(convolution(tg.Tensor(ring * np.float32(1), name="x"))).named("h")
        return np.mean(features**2).named("L")

    return tg.draw(loss, "matrix")


def true_gradient():
    w = tg.Parameter([0.5, -1.0], name="w")
    now, after = tg.Tensor([1.0, 0.5], name="x"), tg.Tensor([0.0, 2.0], name="x′")

    def loss():
        target = rl.td_target(1.0, (after @ w).named("V′"), False, discount=0.9).named("y")
        return rl.td_loss((now @ w).named("V"), target).named("L")

    return tg.draw(loss, "matrix", true_gradient=True)


PICTURES = [
    reference_neurons,
    reference_ops,
    scalar_ops,
    several_paths,
    wide,
    encoder,
    hand_wired,
    td_neurons,
    batch,
    folded_layers,
    folded_chain,
    folded_modules,
    dead_units,
    not_finite,
    heat_maps,
    true_gradient,
    *(slide(path.stem) for path in sorted(SLIDES.glob("*.py"))),
]


def file_of(picture):
    return picture.__name__.replace("_", "-") + ".png"


def shrink(path):
    """Store a PNG with a palette, at a third of the size."""
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(path)
    print(path)


def rebuild(folder):
    for picture in PICTURES:
        drawing = picture()
        drawing.graph.attr(dpi="110")
        shrink(drawing.save(Path(folder, file_of(picture))))


def photograph_stepper(path):
    """Take a screenshot of the stepper's last step, if there is a Chromium."""
    if not (chromium := shutil.which("chromium")):
        print(f"There is no chromium on PATH, so {path} stays as it is.")
        return
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page(device_scale_factor=1.5)
        tab.set_content(reference_neurons().html())
        tab.keyboard.press("End")
        tab.screenshot(path=path)
    shrink(path)


if __name__ == "__main__":
    destination = sys.argv[1] if len(sys.argv) > 1 else IMAGES
    rebuild(destination)
    photograph_stepper(Path(destination, "stepper.png"))
