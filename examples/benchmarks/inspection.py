"""How long a user waits for explain, draw and diagnose. No peer does this work."""

import gc
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import tinygrad_rl as tg
from examples.benchmarks.harness import Row
from tinygrad_rl import nn


def timed(work, function):
    """Return the median of three calls. The harness's many rounds would take minutes here."""
    return Row(work, sorted(timeit.repeat(function, gc.enable, number=1, repeat=3))[1])


def inspect(label, output, weight, folder):
    def save(view, suffix):
        tg.draw(output, view, highlight=weight).save(Path(folder, f"picture.{suffix}"))

    yield timed(f"{label}: explain, as text", lambda: str(tg.explain(output, weight)))
    yield timed(f"{label}: diagnose", lambda: tg.diagnose(output))
    for view in ("ops", "neurons"):
        yield timed(f"{label}: draw {view}, as SVG", lambda view=view: tg.draw(output, view).svg())
        for suffix in ("png", "html"):
            work = f"{label}: draw {view} with a highlight, save .{suffix}"
            yield timed(work, partial(save, view, suffix))


def chain(length):
    y = x = tg.Tensor(1.0, requires_grad=True, name="x")
    for _ in range(length):
        y = y + x
    return y


def rows():
    rng = np.random.default_rng(0)
    net = nn.MLP([784, 512, 512, 10], rng=0)
    images, labels = rng.random((256, 784)), rng.integers(10, size=256)
    one, loss = net(images[0])[3], nn.cross_entropy(net(images), labels)
    # A weight into a unit that is on, or there would be no paths to find.
    unit = np.argmax(net.layers[0](images[0]).data) + 1
    with tempfile.TemporaryDirectory() as folder:
        yield from inspect("784-512-512-10, one example", one, f"w_1_400_{unit}", folder)
        yield from inspect("784-512-512-10, batch 256", loss, f"w_1_400_{unit}", folder)
    yield timed("784-512-512-10, batch 256: matrix form, checked", lambda: str(tg.explain(loss)))
    for activation in ("tanh", "relu"):
        deep = nn.MLP([16] * 101, activation, rng=0)
        total = nn.mse_loss(deep(images[:32, :16]), np.zeros((32, 16)))
        work = f"100 {activation} layers of 16, batch 32: matrix form, checked"
        yield timed(work, lambda total=total: str(tg.explain(total)))
    for length in (10_000, 100_000):
        y = chain(length)
        yield timed(f"Chain of {length:,}: explain, as text", lambda y=y: str(tg.explain(y, "x")))
        yield timed(f"Chain of {length:,}: diagnose", partial(tg.diagnose, y))
        for view in ("ops", "neurons"):
            work = f"Chain of {length:,}: draw {view}, as SVG"
            yield timed(work, lambda y=y, view=view: tg.draw(y, view).svg())
