"""Compiled steps against JAX, and against our own eager steps on work that was not tuned to."""

import copy
import sys
import tempfile
import time

import numpy as np

import tinygrad_rl as tg
from examples.benchmarks import compiled_untuned
from examples.benchmarks.harness import Row, assert_same, in_new_process, race
from tinygrad_rl import nn, optim, rl

RNG = np.random.default_rng(0)
SCAN_ROWS = 2000


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def weights_of(net):
    return [(layer.weight.data, layer.bias.data) for layer in net.layers]


def title(sizes):
    return "-".join(map(str, sizes))


def jax_mlp(params, x, activation):
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


class Work:
    """One step, written for both tools. JAX's takes and returns its state, which it may donate."""

    def ours(self, *batch):
        raise NotImplementedError

    def theirs(self):
        """Return ``step(state, *batch) -> (state, loss)`` and the first state."""
        raise NotImplementedError


class TD(Work):
    """Semi-gradient TD(0) on one transition, with SGD."""

    def __init__(self, sizes):
        self.name = f"TD step, {title(sizes)}"
        self.net = nn.MLP(sizes, "sigmoid", rng=0)
        self.opt = optim.SGD(self.net.parameters(), lr=1e-3)
        self.rows = normal(SCAN_ROWS, sizes[0]), normal(SCAN_ROWS), normal(SCAN_ROWS, sizes[0])
        self.batch = [column[0] for column in self.rows]

    def ours(self, s, r, s_next):
        target = rl.td_target(r, self.net(s_next)[0], False, discount=0.9)
        loss = rl.td_loss(self.net(s)[0], target)
        self.opt.minimize(loss)
        return loss

    def theirs(self):
        import jax

        def loss_of(params, s, r, s_next):
            target = r + 0.9 * jax_mlp(params, s_next, jax.nn.sigmoid)[0]
            return (
                0.5 * (jax_mlp(params, s, jax.nn.sigmoid)[0] - jax.lax.stop_gradient(target)) ** 2
            )

        def step(params, *batch):
            loss, grads = jax.value_and_grad(loss_of)(params, *batch)
            return jax.tree.map(lambda w, g: w - 1e-3 * g, params, grads), loss

        return step, jax.tree.map(jax.numpy.array, weights_of(self.net))


class WithAdam(Work):
    def __init__(self, sizes):
        self.net = nn.MLP(sizes, rng=0)
        self.opt = optim.Adam(self.net.parameters(), lr=1e-4)

    def their_loss(self, params, *batch):
        raise NotImplementedError

    def theirs(self):
        import jax
        import optax

        adam = optax.adam(1e-4)

        def step(state, *batch):
            loss, grads = jax.value_and_grad(self.their_loss)(state[0], *batch)
            updates, memory = adam.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), memory), loss

        params = jax.tree.map(jax.numpy.array, weights_of(self.net))
        return step, (params, adam.init(params))


class DQN(WithAdam):
    """Target network, Huber loss, backward and Adam."""

    def __init__(self, sizes, size):
        super().__init__(sizes)
        self.name = f"DQN update, {title(sizes)}, batch {size}"
        self.target = copy.deepcopy(self.net)
        actions, ended = RNG.integers(0, 2, size, np.int32), RNG.random(size) < 0.1
        self.batch = normal(size, 4), actions, normal(size), normal(size, 4), ended

    def ours(self, s, a, r, s_next, ended):
        with tg.no_grad():
            target = rl.q_target(r, self.target(s_next), ended, discount=0.99)
        loss = nn.huber_loss(self.net(s)[np.arange(len(a)), a], target)
        self.opt.minimize(loss)
        return loss

    def their_loss(self, params, s, a, r, s_next, ended):
        import jax
        import optax

        best = jax_mlp(weights_of(self.target), s_next, jax.nn.relu).max(axis=1)
        q = jax_mlp(params, s, jax.nn.relu)[np.arange(len(a)), a]
        return optax.huber_loss(q, r + 0.99 * jax.numpy.where(ended, 0, best)).mean()


class Classifier(WithAdam):
    """Cross-entropy, backward and Adam."""

    def __init__(self, sizes, size):
        super().__init__(sizes)
        self.name = f"Classifier step, {title(sizes)}, batch {size}"
        self.batch = normal(size, sizes[0]), RNG.integers(0, sizes[-1], size, np.int32)

    def ours(self, x, labels):
        loss = nn.cross_entropy(self.net(x), labels)
        self.opt.minimize(loss)
        return loss

    def their_loss(self, params, x, labels):
        import jax
        import optax

        logits = jax_mlp(params, x, jax.nn.relu)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def against_jax(work, target, *, scan=False, same_inputs=False):
    """JAX gets donated buffers and, unless ``same_inputs``, inputs that are its own arrays."""
    import jax

    step, state = work.theirs()
    ours, batch = tg.jit(work.ours), work.batch
    if scan:
        ours, batch, one = ours.scan, work.rows, step

        def step(state, *rows):
            return jax.lax.scan(lambda state, row: one(state, *row), state, rows)

    compiled = jax.jit(step, donate_argnums=0)
    their_batch = batch if same_inputs else jax.device_put(tuple(batch))

    def theirs():
        nonlocal state
        state, loss = compiled(state, *their_batch)
        return loss.block_until_ready()

    for _ in range(3):  # a later loss shows that the updates agree too
        assert_same(ours(*batch).data, theirs(), 1e-3)
    name, peer = (f"{work.name}, scanned", "jax.lax.scan") if scan else (work.name, "jax.jit")
    peer += ", given NumPy arrays" if same_inputs else ", given its own arrays"
    per = SCAN_ROWS if scan else 1
    return race(name, lambda: ours(*batch), peer, theirs, target=target, per=per)


FIRST_CALLS = {"td": lambda: TD([4, 32, 1]), "dqn": lambda: DQN([4, 64, 64, 2], 32)}


def time_first_call(tool, name):
    """Ours includes loading the compiler. JAX's excludes importing JAX and starting its backend."""
    work = FIRST_CALLS[name]()
    if tool == "ours":
        start = time.perf_counter()
        tg.jit(work.ours)(*work.batch)
    else:
        import jax

        step, state = work.theirs()
        jax.block_until_ready(state)
        start = time.perf_counter()
        jax.block_until_ready(jax.jit(step, donate_argnums=0)(state, *work.batch))
    return time.perf_counter() - start


def episodes_of_many_lengths():
    runs = [
        [in_new_process(__name__, tool, "reinforce") for tool in ("ours", "eager")]
        for _ in range(3)
    ]
    (ours, our_loss), (eager, eager_loss) = np.median(runs, axis=0)
    assert_same(our_loss, eager_loss, 1e-3)
    work = "150 REINFORCE updates, each episode of another length, cold"
    return Row(work, ours, "eager", eager, 0.8)


def first_calls(name):
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            tools = ("ours", "ours", "jax")
            times.append([in_new_process(__name__, tool, name, cache=cache)[0] for tool in tools])
    cold, cached, theirs = np.median(times, axis=0)
    work = FIRST_CALLS[name]().name
    yield Row(f"First call: {work}", cold, "jax.jit, compiling", theirs, 0.33)
    yield Row(f"First call from the disk cache: {work}", cached, "jax.jit, compiling", theirs, 1)


def rows():
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # quicker on one core
    for sizes in ([4, 32, 1], [198, 80, 1]):
        yield against_jax(TD(sizes), 5, same_inputs=True)
        yield against_jax(TD(sizes), 5)
        yield against_jax(TD(sizes), 1.3, scan=True)
    yield against_jax(DQN([4, 64, 64, 2], 32), 3)
    yield against_jax(DQN([4, 120, 84, 2], 128), 2)
    yield against_jax(DQN([4, 256, 256, 2], 64), 1.2)
    yield against_jax(Classifier([784, 512, 512, 10], 256), 1)
    for name in FIRST_CALLS:
        yield from first_calls(name)
    yield episodes_of_many_lengths()
    yield from compiled_untuned.against_eager()


if __name__ == "__main__":
    tool, name = sys.argv[1:]
    if name == "reinforce":
        print(*compiled_untuned.reinforce(tg.jit if tool == "ours" else lambda step: step))
    else:
        print(time_first_call(tool, name))
