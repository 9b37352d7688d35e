"""Steps of convolutional, recurrent and attention networks: forward, loss, backward and Adam."""

import functools
import os
import sys
import time

import tinygrad_rl as tg
from examples.benchmarks.architectures import Convolutional, Recurrent, Transformer
from examples.benchmarks.harness import Row, assert_same, in_new_process, time_each
from tinygrad_rl import nn, optim

NETWORKS = {
    "digits": lambda: Convolutional((64, 1, 28, 28), (16, 32), (10,), pooled=True),
    "minatar": lambda: Convolutional((32, 4, 10, 10), (16,), (128, 6), pooled=False),
    "lstm": lambda: Recurrent(64, 100, 32, inputs=32),
    "transformer": lambda: Transformer(2, 64, 4, (16, 64)),
    "untuned images": lambda: Convolutional((40, 3, 24, 24), (24, 40, 56), (50, 7), pooled=True),
    "untuned lstm": lambda: Recurrent(100, 35, 20, inputs=50),
    "untuned transformer": lambda: Transformer(3, 96, 4, (6, 100), words=200),
}
TARGETS = {"digits": 2, "minatar": 2.5, "lstm": 1.7, "transformer": 1.7}
LARGE = ("digits", "lstm", "transformer")


def our_step(network, form="compiled"):
    opt = optim.Adam([p for layer in network.layers for p in layer.parameters()])

    def step(x, labels):
        loss = nn.cross_entropy(network.ours(x), labels)
        opt.minimize(loss)
        return loss

    run = tg.jit(step) if form == "compiled" else step
    return lambda: run(*network.batch).item()


def torch_step(network, form):
    import torch

    forward, parameters, x = network.torch(form)
    opt, labels = torch.optim.Adam(parameters, fused=True), torch.tensor(network.batch[1])

    def run():
        loss = torch.nn.functional.cross_entropy(forward(x), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
        return loss.item()

    return run


def jax_step(network, form):
    import jax
    import optax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    (forward, weights, x), adam = network.jax(form), optax.adam(1e-3)

    def loss_of(weights, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(forward(weights, x), labels).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, memory, *batch):
        loss, grads = jax.value_and_grad(loss_of)(weights, *batch)
        change, memory = adam.update(grads, memory)
        return optax.apply_updates(weights, change), memory, loss

    weights = jax.tree.map(jax.numpy.array, weights)
    state, batch = [weights, adam.init(weights)], jax.device_put((x, network.batch[1]))

    def run():
        *state[:], loss = step(*state, *batch)
        return float(loss)

    return run


STEPS = {"PyTorch": torch_step, "jax.jit": jax_step, "ours": our_step}


def sides(network, form):
    """Return each tool with each of its forms. Ours comes last, as it changes the weights."""
    peers = [("PyTorch", x) for x in network.torch_forms]
    peers += [("jax.jit", x) for x in network.jax_forms if form == "compiled"]
    return [*peers, ("ours", form)]


def compared(work, times, target):
    """Return our row beside the quickest of the peers. The note gives the others."""
    *peers, (_, ours) = [(", ".join(side).removesuffix(", usual"), t) for side, t in times.items()]
    (peer, theirs), *others = sorted(peers, key=lambda pair: pair[1])
    note = "; ".join(f"{name}: {seconds / ours:.2f}×" for name, seconds in others)
    return Row(work, ours, peer, theirs, target, note)


def on_one_core(name, form, target):
    network = NETWORKS[name]()
    steps = {side: STEPS[side[0]](network, side[1]) for side in sides(network, form)}
    for _ in range(3):  # a later loss shows that the updates agree too
        *theirs, ours = [step() for step in steps.values()]
        assert_same(theirs, ours)
    times = dict(zip(steps, time_each(*steps.values()), strict=True))
    return compared(f"{form.capitalize()} step: {network.title}", times, target)


def on_two_cores(name):
    """Each side has a process of its own, where no other's idle threads take a core."""
    network = NETWORKS[name]()
    runs = {
        side: in_new_process(__spec__.name, "steady", name, *side, cores=2)
        for side in sides(network, "compiled")
    }
    *theirs, ours = [loss for _, loss in runs.values()]
    assert_same(theirs, ours)
    times = {side: seconds for side, (seconds, _) in runs.items()}
    return compared(f"Compiled step on two cores: {network.title}", times, 1.5)


def first_call(name):
    (ours, our_loss), (theirs, their_loss) = (
        in_new_process(__spec__.name, "first", name, *side)
        for side in (("ours", "compiled"), ("jax.jit", NETWORKS[name]().jax_forms[0]))
    )
    assert_same(our_loss, their_loss)
    return Row(f"First call: {NETWORKS[name]().title}", ours, "jax.jit, compiling", theirs, 1)


def rows():
    yield from (on_one_core(name, "compiled", TARGETS.get(name)) for name in NETWORKS)
    if (os.cpu_count() or 1) > 1:
        yield from map(on_two_cores, LARGE)
    yield from (on_one_core(name, "eager", 1) for name in LARGE)
    yield first_call("lstm")


if __name__ == "__main__":
    calls, name, tool, form = sys.argv[1:]
    step = STEPS[tool](NETWORKS[name](), form)
    start = time.perf_counter()
    losses = [step() for _ in range(1 if calls == "first" else 3)]
    seconds = time.perf_counter() - start
    print(seconds if calls == "first" else time_each(step, rounds=50)[0], losses[-1])
