"""``tg.scan`` and random draws under ``jit``, beside ``jax.lax.scan``."""

import sys
import time

import numpy as np

import tinygrad_rl as tg
from examples.benchmarks.harness import Row, assert_same, in_new_process, race
from examples.rl import pqn

RNG = np.random.default_rng(0)
JAX, PQN_STEPS = "JAX, lax.scan", 500_000


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def side_by_side(work, program, *arrays, per=1):
    """Race ``program(numpy, scan, grad, *arrays)``, which is written once for both tools."""
    import jax

    ours = tg.jit(lambda *xs: program(np, tg.scan, tg.grad, *xs))
    theirs = jax.jit(lambda *xs: program(jax.numpy, jax.lax.scan, jax.grad, *xs))
    on_device = jax.device_put(arrays)
    assert_same(ours(*arrays), theirs(*on_device), 2e-3)
    return race(
        work, lambda: ours(*arrays), JAX, lambda: theirs(*on_device).block_until_ready(), per=per
    )


def returns(xp, scan, grad, rewards):
    return scan(lambda g, r: (r + 0.9 * g,) * 2, rewards[0] * 0, rewards, reverse=True)[1]


def rnn_loss(xp, scan, w, xs):
    return (scan(lambda h, x: (xp.tanh(h @ w + x), h), xs[0], xs)[1] ** 2).mean()


def rnn_gradient(xp, scan, grad, w, xs):
    return grad(lambda w: rnn_loss(xp, scan, w, xs))(w)


def rnn_curvature(xp, scan, grad, w, xs):
    return grad(lambda w: (rnn_gradient(xp, scan, grad, w, xs) ** 2).sum())(w)


def lookup_gradient(xp, scan, grad, table, tokens):
    def loss(table):
        return scan(lambda h, k: (xp.tanh(h + table[k]), None), table[tokens[0]], tokens)[0].sum()

    return grad(loss)(table)


def buffer_writes(xp, scan, grad, xs):
    def write(carry, x):
        buffer, k = carry
        if xp is np:
            buffer[k] = x
        else:
            buffer = buffer.at[k].set(x)
        return (buffer, k + 1), None

    return scan(write, (xp.zeros_like(xs), 0), xs)[0][0]


def scans():
    for shape in ((10_000,), (1000, 1024)):
        work = f"Discounted returns, shape {shape}"
        yield side_by_side(work, returns, normal(*shape))
    for steps, batch, size in ((100, 1, 8), (100, 32, 64), (200, 64, 256)):
        arrays = normal(size, size) / (2 * size**0.5), normal(steps, batch, size)
        title = f"RNN of {size}, {steps} steps, batch {batch}"
        yield side_by_side(f"{title}: gradient", rnn_gradient, *arrays)
        yield side_by_side(f"{title}: second order", rnn_curvature, *arrays)
    tokens = RNG.integers(10_000, size=(200, 16))
    work = "Gradient of a table of 10,000 × 64, read at 200 steps"
    yield side_by_side(work, lookup_gradient, normal(10_000, 64), tokens)
    yield side_by_side("Filling a carry of 10,000 × 16, by rows", buffer_writes, normal(10_000, 16))


def draws():
    """The two tools have different generators, so only the shapes can be compared."""
    import jax

    p = np.float32([0.1, 0.2, 0.3, 0.4])
    kinds = {
        "normal": (lambda n: RNG.normal(size=n), lambda k, n: jax.random.normal(k, (n,))),
        "integers": (
            lambda n: RNG.integers(9, size=n),
            lambda k, n: jax.random.randint(k, (n,), 0, 9),
        ),
        "choice with p": (
            lambda n: RNG.choice(4, n, p=p),
            lambda k, n: jax.random.choice(k, 4, (n,), p=p),
        ),
        "permutation": (lambda n: RNG.permutation(n), jax.random.permutation),
    }

    def row(name, our_draw, their_draw, size, steps):
        ours = tg.jit(lambda: tg.scan(lambda c, _: (c, our_draw(size)), None, length=steps)[1])

        @jax.jit
        def theirs(key):
            keys = jax.random.split(key, steps)
            return jax.lax.scan(lambda c, k: (c, their_draw(k, size)), None, keys)[1]

        key = jax.random.key(0)
        assert ours().shape == theirs(key).shape
        work = f"A draw in a scan: {name}, {size:,} numbers"
        return race(work, ours, JAX, lambda: theirs(key).block_until_ready(), per=steps)

    for name, pair in kinds.items():
        yield row(name, *pair, 4, 1000)
        yield row(name, *pair, 10_000, 10)


def jax_pqn(steps=PQN_STEPS):
    """Train as ``pqn.train`` does, on gymnax. Return the function that runs it."""
    import gymnax
    import jax
    import jax.numpy as jnp
    import optax

    env, settings = gymnax.make("CartPole-v1")
    updates, scan, split = steps // (pqn.ROLLOUT * pqn.CARTS), jax.lax.scan, jax.random.split
    rate = optax.linear_schedule(pqn.LR, 0, updates * pqn.EPOCHS * pqn.MINIBATCHES)
    radam = optax.chain(optax.clip_by_global_norm(10), optax.radam(rate))

    def q(weights, x):
        for k in (0, 4):
            w, b, gain, shift = weights[k : k + 4]
            x = jax.nn.relu(jax.nn.standardize(x @ w + b, epsilon=1e-5) * gain + shift)
        return x @ weights[8] + weights[9]

    def loss(weights, state, action, target):
        return 0.5 * ((q(weights, state)[jnp.arange(len(action)), action] - target) ** 2).mean()

    def learn(learner, batch):
        change, memory = radam.update(jax.grad(loss)(learner[0], *batch), learner[1])
        return (optax.apply_updates(learner[0], change), memory), None

    def look_back(later, row):
        (target, best), (done, best_here) = later, row
        mixed = pqn.LAMBDA * target + (1 - pqn.LAMBDA) * best
        target = pqn.REWARD + pqn.DISCOUNT * jnp.where(done, 0, mixed)
        return (target, best_here), target

    def update(carry, row):
        (learner, carts), (progress, key) = carry, row

        def act(carts, key):
            keys, values = split(key, 3), q(learner[0], carts[0])
            explores = jax.random.uniform(keys[0], (pqn.CARTS,)) < jnp.fmax(0.2, 1 - 4 * progress)
            guess = jax.random.randint(keys[1], (pqn.CARTS,), 0, 2)
            action = jnp.where(explores, guess, values.argmax(1))
            step = jax.vmap(env.step, (0, 0, 0, None))
            seen, state, _, *ends, _ = step(split(keys[2], pqn.CARTS), carts[1], action, settings)
            return (seen, state), (carts[0], action, jnp.any(jnp.stack(ends), 0), values.max(1))

        def epoch(learner, key):
            order = jax.random.permutation(key, done.size).reshape(pqn.MINIBATCHES, -1)
            data = [x.reshape(-1, *x.shape[2:])[order] for x in (state, action, targets)]
            return scan(learn, learner, data)

        keys = split(key)
        carts, (state, action, done, best) = scan(act, carts, split(keys[0], pqn.ROLLOUT))
        last = q(learner[0], carts[0]).max(1)
        _, targets = scan(look_back, (last, last), (done, best), reverse=True)
        return (scan(epoch, learner, split(keys[1], pqn.EPOCHS))[0], carts), done.sum()

    @jax.jit
    def train(weights, key):
        carts = jax.vmap(env.reset, (0, None))(split(key, pqn.CARTS), settings)
        rows = jnp.arange(updates) / updates, split(jax.random.fold_in(key, 1), updates)
        return scan(update, ((weights, radam.init(weights)), carts), rows)[1]

    weights = [p.data for p in pqn.q_network(np.random.default_rng(0)).parameters()]
    return lambda: np.asarray(train(weights, jax.random.key(0)))


def our_pqn(steps=PQN_STEPS):
    import llvmlite.binding  # noqa: F401  (neither side is timed on importing its compiler)

    rng = np.random.default_rng(0)
    q = pqn.q_network(rng)
    return lambda: pqn.train(q, rng, steps)


def rows():
    yield from scans()
    yield from draws()
    (ours, our_length), (theirs, their_length) = (
        in_new_process(__spec__.name, name) for name in ("our_pqn", "jax_pqn")
    )
    note = f"Late episodes last {our_length:.0f} and {their_length:.0f} steps."
    yield Row("PQN, 500,000 steps, compile included", ours, "JAX on gymnax", theirs, 2, note)


if __name__ == "__main__":
    run = globals()[sys.argv[1]]()
    start = time.perf_counter()
    result = run()
    print(time.perf_counter() - start, pqn.ROLLOUT * pqn.CARTS / result[-20:].mean())
