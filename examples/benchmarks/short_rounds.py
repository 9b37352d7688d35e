"""DQN with few steps between its updates, where the loop around them counts most."""

import os
import tempfile
import time

import numpy as np

from examples.benchmarks.harness import Row
from tinygrad_rl import nn, rl

ENV, SEED, STEPS = "CartPole-v1", 1000, 500_000
#: PureJaxRL's recipe, on one environment. It needs its squared error: with Huber's, the rare large
#: errors of a fall count for too little, and neither side learns.
RECIPE = {
    "loss": nn.mse_loss,
    "hidden": (120, 84),
    "lr": 2.5e-4,
    "final_lr_fraction": 1.0,
    "batch_size": 128,
    "train_every": 10,
    "updates": 1,
    "warmup": 10_000,
    "replay_size": 10_000,
    "target_every": 500,
    "n_step": 1,
    "double": False,
    "max_hold": 1,
    "final_epsilon": 0.05,
    "exploration_fraction": 0.5,
    "scale_observations": False,
    "evaluations": 0,
}


def ours(steps: int, **settings) -> float:
    """Train, and return the mean return of the last 100 episodes."""
    agent = rl.DQN(ENV, SEED, **settings).learn(steps)
    return float(np.mean([episode.reward for episode in agent.episodes[-100:]]))


def in_jax(steps: int) -> float:
    """The same, with the environment, the replay and the updates all inside ``lax.scan``."""
    import gymnax
    import jax
    import jax.numpy as jnp
    import optax

    (env, _), adam = gymnax.make(ENV), optax.adam(RECIPE["lr"])
    every, size = RECIPE["train_every"], RECIPE["replay_size"]

    def q(weights, x):
        for w, b in weights[:-1]:
            x = jax.nn.relu(x @ w + b)
        return x @ weights[-1][0] + weights[-1][1]

    def loss(weights, target, rows):
        s, a, r, terminated, s_next = rows[:, :4], *rows[:, 4:7].T, rows[:, 7:]
        wanted = r + 0.99 * (1 - terminated) * q(target, s_next).max(1)
        taken = jnp.take_along_axis(q(weights, s), a.astype(int)[:, None], 1)[:, 0]
        return ((taken - wanted) ** 2).mean()

    def one_round(carry, given):
        (weights, target, memory, replay, world), (t, key) = carry, given
        epsilon = jnp.interp(t, jnp.array([0, steps / 2]), jnp.array([1, RECIPE["final_epsilon"]]))

        def step(world, given):
            (s, state), (u, key) = world, given
            a = jnp.where(u[0] < epsilon, u[1] < 0.5, q(weights, s).argmax())
            s_next, state, r, terminated, truncated, info = env.step(key, state, a)
            row = jnp.hstack([s, a, r, terminated, info["final_observation"]])
            return (s_next, state), (row, terminated | truncated)

        def update(weights, memory, rows):
            change, memory = adam.update(jax.grad(loss)(weights, target, rows), memory)
            return optax.apply_updates(weights, change), memory

        keys = jax.random.split(key, every + 2)
        draws = jax.random.uniform(keys[0], (every, 2))
        world, (rows, ended) = jax.lax.scan(step, world, (draws, keys[2:]))
        replay = jax.lax.dynamic_update_slice(replay, rows, (t % size, 0))
        rows = replay[jax.random.randint(keys[1], (RECIPE["batch_size"],), 0, size)]
        is_warm, is_due = t + every >= RECIPE["warmup"], t % RECIPE["target_every"] == 0
        weights, memory = jax.lax.cond(is_warm, update, lambda *x: x[:2], weights, memory, rows)
        target = jax.lax.cond(is_due, lambda: weights, lambda: target)
        return (weights, target, memory, replay, world), ended

    @jax.jit
    def train(weights, key):
        carry = weights, weights, adam.init(weights), jnp.zeros((size, 11)), env.reset(key)
        given = jnp.arange(0, steps, every), jax.random.split(key, steps // every)
        return jax.lax.scan(one_round, carry, given)[1]

    layers = rl.DQN(ENV, SEED, **RECIPE).q.net.layers
    ended = train([(layer.weight.data, layer.bias.data) for layer in layers], jax.random.key(SEED))
    return float(np.diff(np.flatnonzero(ended))[-100:].mean())


def timed(function, *args, **kwargs) -> tuple[float, float]:
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def rows():
    import gymnax  # noqa: F401  (neither side is timed on its imports)
    import llvmlite.binding  # noqa: F401
    import optax  # noqa: F401

    with tempfile.TemporaryDirectory() as cache:
        os.environ["TINYGRAD_RL_CACHE"] = cache
        (seconds, score), (theirs, their_score) = timed(ours, STEPS, **RECIPE), timed(in_jax, STEPS)
        work = f"DQN on CartPole, {STEPS:,} steps, an update every 10, compiling included"
        note = f"the last 100 episodes average {score:.0f} against {their_score:.0f}, on one seed"
        yield Row(work, seconds, "lax.scan on gymnax", theirs, 1, note)

        agents = [rl.DQN(ENV, SEED, train_every=n, updates=n, evaluations=0) for n in (1, 64)]
        times = [[timed(agent.learn, 6400)[0] / 6400 for agent in agents] for _ in range(8)]
        short, usual = np.median(times[1:], axis=0)
        yield Row("A step of DQN with an update after each", short, "rounds of 64", usual, 0.75)
