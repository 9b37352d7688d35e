"""``vmap``, Jacobians and gradients by a Module, beside JAX and PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import tinygrad_rl as tg
from examples.benchmarks.eager import torch_twin
from examples.benchmarks.harness import assert_same, race
from tinygrad_rl import nn, optim

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def jax_forward(weights, x):
    count = len(weights) // 2
    for k in range(count):
        x = x @ weights[f"layers.{k}.weight"] + weights[f"layers.{k}.bias"]
        x = jnp.tanh(x) if k < count - 1 else x
    return x


def jax_loss(weights, x, y):
    return ((jax_forward(weights, x) - y) ** 2).mean()


def our_loss(net, x, y):
    return nn.mse_loss(net(x), y)


def title(sizes):
    return "-".join(map(str, sizes))


def per_example_gradients(sizes, count, target=None):
    net, x, y = nn.MLP(sizes, "tanh", rng=0), normal(count, sizes[0]), normal(count, sizes[-1])
    each = tg.no_grad()(tg.vmap(tg.grad(our_loss), (None, 0, 0)))
    ours = tg.jit(lambda x, y: each(net, x, y))
    theirs = jax.jit(jax.vmap(jax.grad(jax_loss), (None, 0, 0)))
    on_device = jax.device_put((net.state_dict(), x, y))
    assert_same(ours(x, y)["layers.0.weight"], theirs(*on_device)["layers.0.weight"])
    work = f"Gradients of {count} examples, {title(sizes)}"
    yield race(
        f"{work}, compiled",
        lambda: ours(x, y),
        "jax.jit of vmap",
        lambda: jax.block_until_ready(theirs(*on_device)),
        target=target,
    )

    twin = torch_twin(net, torch.nn.Tanh)
    weights = {name: p.detach() for name, p in twin.named_parameters()}
    twin_x, twin_y = torch.tensor(x), torch.tensor(y)

    def torch_loss(weights, x, y):
        return ((torch.func.functional_call(twin, weights, x) - y) ** 2).mean()

    torch_each = torch.func.vmap(torch.func.grad(torch_loss), (None, 0, 0))
    assert_same(each(net, x, y)["layers.0.bias"], torch_each(weights, twin_x, twin_y)["0.bias"])
    yield race(
        f"{work}, eager",
        lambda: each(net, x, y),
        "torch.func",
        lambda: torch_each(weights, twin_x, twin_y),
    )


def many_networks(sizes, count, batch, target=None):
    nets = [nn.MLP(sizes, "tanh", rng=seed) for seed in range(count)]
    weights, x, y = nn.stack_parameters(nets), normal(batch, sizes[0]), normal(batch, sizes[-1])
    opt, adam = optim.Adam(weights.values()), optax.adam(1e-3)
    theirs = jax.device_put({name: p.data for name, p in weights.items()})
    state = [theirs, adam.init(theirs)]

    @tg.jit
    def ours(x, y):
        losses = tg.vmap(lambda w: our_loss(nets[0].with_parameters(w), x, y))(weights)
        opt.minimize(losses.sum())

    def update(weights, memory, x, y):
        gradients = jax.vmap(jax.grad(jax_loss), (0, None, None))(weights, x, y)
        changes, memory = adam.update(gradients, memory)
        return [optax.apply_updates(weights, changes), memory]

    update, on_device = jax.jit(update, donate_argnums=(0, 1)), jax.device_put((x, y))

    def their_step():
        state[:] = jax.block_until_ready(update(*state, *on_device))

    ours(x, y)
    their_step()
    assert_same(weights["layers.0.weight"].data, state[0]["layers.0.weight"], 1e-3)
    work = f"Adam step of {count} networks, {title(sizes)}, batch {batch}, compiled"
    return race(work, lambda: ours(x, y), "jax.jit of vmap", their_step, target=target)


def derivatives_by_the_input(sizes):
    net, x = nn.MLP(sizes, "tanh", rng=0).freeze(), normal(sizes[0])
    twin, twin_x = torch_twin(net, torch.nn.Tanh).requires_grad_(False), torch.tensor(x)
    pairs = {
        "Jacobian": (tg.jacobian(net), torch.func.jacrev(twin)),
        "Hessian": (
            tg.hessian(lambda x: (net(x) ** 2).sum()),
            torch.func.hessian(lambda x: (twin(x) ** 2).sum()),
        ),
    }
    for name, (ours, theirs) in pairs.items():
        assert_same(ours(x), theirs(twin_x), 1e-3)
        work = f"{name} by the input, {title(sizes)}, eager"
        yield race(work, lambda f=ours: f(x), "torch.func", lambda f=theirs: f(twin_x))


def gradient_by_a_module(sizes, batch):
    net, x, y = nn.MLP(sizes, "tanh", rng=0), normal(batch, sizes[0]), normal(batch, sizes[-1])
    twin, twin_x, twin_y = torch_twin(net, torch.nn.Tanh), torch.tensor(x), torch.tensor(y)
    weights = dict(twin.named_parameters())
    ours = tg.grad(our_loss)
    theirs = torch.func.grad(
        lambda w: ((torch.func.functional_call(twin, w, twin_x) - twin_y) ** 2).mean()
    )
    assert_same(ours(net, x, y)["layers.0.bias"].data, theirs(weights)["0.bias"].detach())
    work = f"Gradient by a Module, with its graph, {title(sizes)}, batch {batch}, eager"
    return race(work, lambda: ours(net, x, y), "torch.func", lambda: theirs(weights))


def rows():
    torch.set_num_threads(1)
    yield from per_example_gradients([4, 64, 64, 2], 256, target=1.5)
    yield from per_example_gradients([100, 300, 10], 100)
    yield many_networks([4, 64, 64, 2], 32, 32, target=1.5)
    yield many_networks([20, 200, 200, 5], 6, 100)
    yield from derivatives_by_the_input([8, 32, 8])
    yield from derivatives_by_the_input([300, 500, 300])
    yield gradient_by_a_module([4, 64, 64, 2], 32)
    yield gradient_by_a_module([784, 512, 512, 10], 256)
