"""PPO (Schulman and others, 2017) on a pendulum written in NumPy, wholly inside ``jit``.

Result: after 300,000 steps it swings the pendulum up, for a mean return above −250 in an episode of
200 steps. It starts from below −1,000.
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim
from tinygrad_rl.nn.distributions import Normal

PENDULUMS, EPISODE, EPOCHS, MINIBATCHES = 16, 200, 10, 16
DISCOUNT, LAMBDA, CLIP = 0.9, 0.95, 0.2


def swing(angle, spin, torque):
    """Take one step of Gymnasium's Pendulum. At angle 0 it stands upright."""
    torque = np.clip(torque, -2, 2)
    cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = np.clip(spin + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
    return (angle + 0.05 * spin, spin), -cost


def observe(angle, spin):
    return np.stack([np.cos(angle), np.sin(angle), spin / 4], -1).astype(np.float32)


def main(steps=300_000, seed=0):
    rng = np.random.default_rng(seed)
    actor, critic = (nn.MLP([3, 64, 64, 1], "tanh", rng=rng) for _ in range(2))
    log_scale = tg.Parameter(np.float32(0))
    opt = optim.Adam([*actor.parameters(), *critic.parameters(), log_scale], lr=1e-3)

    def policy(seen):
        return Normal(actor(seen)[..., 0], np.exp(log_scale))

    def act(state, _):
        seen = observe(*state)
        torques = policy(seen)
        torque = torques.sample(rng=rng)
        state, reward = swing(*state, torque)
        return state, (seen, torque, torques.log_prob(torque).data, reward.astype(np.float32))

    def look_back(advantage, td_error):
        advantage = td_error + DISCOUNT * LAMBDA * advantage
        return advantage, advantage

    def learn(_, batch):
        seen, torque, old_log_prob, advantage, target = batch
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = np.exp(policy(seen).log_prob(torque) - old_log_prob)
        gain = np.minimum(ratio * advantage, np.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        opt.minimize(nn.mse_loss(critic(seen)[:, 0], target) / 2 - gain.mean(), max_norm=0.5)
        return None, None

    def epoch(data, _):
        order = rng.permutation(EPISODE * PENDULUMS).reshape(MINIBATCHES, -1)
        tg.scan(learn, None, [x.reshape(-1, *x.shape[2:])[order] for x in data])
        return data, None

    def update(*_):
        start = rng.uniform(-np.pi, np.pi, PENDULUMS), rng.uniform(-1, 1, PENDULUMS)
        end, (seen, torque, log_prob, reward) = tg.scan(act, start, length=EPISODE)
        value = critic(np.concatenate([seen, observe(*end)[None]])).data[..., 0]
        td_error = reward / 10 + DISCOUNT * value[1:] - value[:-1]
        _, advantage = tg.scan(look_back, np.zeros_like(value[0]), td_error, reverse=True)
        tg.scan(epoch, (seen, torque, log_prob, advantage, advantage + value[:-1]), length=EPOCHS)
        return None, reward.sum(0).mean()

    _, returns = tg.jit(lambda: tg.scan(update, None, length=steps // (EPISODE * PENDULUMS)))()
    print(f"Mean return: {returns[0]:.0f} at first, and {returns[-5:].mean():.0f} at the end")
    return returns


if __name__ == "__main__":
    main()
