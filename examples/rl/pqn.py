"""PQN (Gallici and others, 2024) on CartPole: Q-learning with no replay and no target network.

The environment is written for one cart, in NumPy. ``vmap`` runs 32 of them, and ``scan`` keeps the
whole of training in one compiled call.

Result: after 500,000 steps, the greedy policy holds the pole for 475 steps of 500 or more.
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

CARTS, ROLLOUT, EPOCHS, MINIBATCHES = 32, 64, 4, 16
LR, DISCOUNT, LAMBDA, REWARD = 1e-4, 0.99, 0.95, 0.1


@tg.vmap
def cartpole(state, age, action, fresh):
    """Push one cart. If its episode ends, it starts again from the state ``fresh``."""
    _, speed, angle, spin = state
    sin, cos = np.sin(angle), np.cos(angle)
    push = ((20 * action - 10).astype(np.float32) + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    state = state + 0.02 * np.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn])
    done = (abs(state[0]) > 2.4) | (abs(state[2]) > 0.2095) | (age + 1 == 500)
    return np.where(done, fresh, state), np.where(done, 0, age + 1), done


def fresh_states(rng):
    return rng.uniform(-0.05, 0.05, (CARTS, 4)).astype(np.float32)


class RAdam(optim.Optimizer):
    """Adam with its first, noisy steps damped (Liu and others, 2020)."""

    memory, counts_steps = ("mean", "mean_square"), True

    def rule(self, w, g, m, v, t):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        decay = np.power(0.999, t)
        rho = 1999 - 2 * t * decay / (1 - decay)
        damping = np.sqrt(abs((1 - decay) * (rho - 4) * (rho - 2) / rho) * (1999 / 1995 / 1997))
        scale = np.where(rho >= 5, damping.item() / (np.sqrt(v) + 1e-8), 1)
        return w - (self.lr / (1 - np.power(0.9, t))).item() * scale * m, m, v


def q_network(rng, width=256):
    return nn.Sequential(
        *(nn.Linear(4, width, rng=rng), nn.LayerNorm(width), nn.ReLU()),
        *(nn.Linear(width, width, rng=rng), nn.LayerNorm(width), nn.ReLU()),
        nn.Linear(width, 2, rng=rng),
    )


def train(q, rng, steps):
    """Train a network, and return how many episodes ended in each rollout."""
    opt = RAdam(q.parameters(), LR)

    def act(carts, epsilon):
        state, age = carts
        values = q(state).data
        explores = rng.random(CARTS) < epsilon
        action = np.where(explores, rng.integers(2, size=CARTS), values.argmax(1))
        next_state, age, done = cartpole(state, age, action, fresh_states(rng))
        return (next_state, age), (state, action, done, values.max(1))

    def look_back(later, row):
        (target, best), (done, best_here) = later, row
        target = REWARD + DISCOUNT * np.where(done, 0, LAMBDA * target + (1 - LAMBDA) * best)
        return (target, best_here), target

    def learn(_, batch):
        state, action, target = batch
        error = q(state)[np.arange(len(action)), action] - target
        opt.minimize(0.5 * (error**2).mean(), max_norm=10)
        return None, None

    def update(carts, progress):
        opt.lr = LR * (1 - progress)
        epsilon = np.maximum(0.2, 1 - 0.8 * progress / 0.2)
        carts, (state, action, done, best) = tg.scan(act, carts, np.repeat(epsilon, ROLLOUT))
        last = q(carts[0]).data.max(1)
        _, targets = tg.scan(look_back, (last, last), (done, best), reverse=True)
        orders = np.stack([rng.permutation(ROLLOUT * CARTS) for _ in range(EPOCHS)])
        rows = orders.reshape(EPOCHS * MINIBATCHES, -1)
        tg.scan(learn, None, [x.reshape(-1, *x.shape[2:])[rows] for x in (state, action, targets)])
        return carts, done.sum()

    progress = np.linspace(0, 1, steps // (ROLLOUT * CARTS), endpoint=False)
    carts = fresh_states(rng), np.zeros(CARTS, int)
    return tg.jit(lambda: tg.scan(update, carts, progress)[1])()


def greedy_length(q, rng):
    """Return the mean length of each cart's first episode."""

    def act(carts, _):
        state, age, done = cartpole(*carts, q(carts[0]).data.argmax(1), fresh_states(rng))
        return (state, age), done

    _, done = tg.scan(act, (fresh_states(rng), np.zeros(CARTS, int)), length=500)
    return (done.argmax(0) + 1).mean()


def main(steps=500_000, width=256, seed=0):
    rng = np.random.default_rng(seed)
    q = q_network(rng, width)
    train(q, rng, steps)
    length = greedy_length(q, rng)
    print(f"The greedy policy holds the pole for {length:.0f} steps.")
    return length


if __name__ == "__main__":
    main()
