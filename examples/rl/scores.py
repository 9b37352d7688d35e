"""The score table of docs/reinforcement-learning.md: the agents' defaults, on fresh episodes.

The defaults were tuned on seeds below 1000. LunarLander needs ``pip install "gymnasium[box2d]"``,
and the MinAtar games ``pip install minatar``.

Usage: python -m examples.rl.scores [TASK ...] [--seeds N] [--workers N]
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium
import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import rl

FIRST_SEED = 1000


def greedy_mean(agent) -> tuple[float, float]:
    result = rl.evaluate(agent, episodes=100, seed=agent.seed)
    return result.mean, result.error


def exploring_mean(agent) -> tuple[float, float]:
    """MinAtar's published scores are with ε = 0.1."""
    rng = np.random.default_rng(agent.seed)

    def policy(observation):
        return int(rng.choice(agent.actions)) if rng.random() < 0.1 else agent.act(observation)

    result = rl.evaluate(policy, agent.env, episodes=300, seed=agent.seed)
    return result.mean, result.error


def blackjack_value(agent) -> tuple[float, float]:
    """Return the exact expected reward. A million hands would still leave 0.001 of noise."""
    cards = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}

    def draw(hand, card):
        total, has_ace = hand[0] + card, hand[1]  # an ace that counts 11
        if card == 1 and total <= 11:
            return total + 10, 1
        return (total - 10, 0) if total > 21 and has_ace else (total, has_ace)

    @functools.cache
    def dealer(hand):
        """The chance of each final total, with 0 for a bust."""
        if hand[0] >= 17:
            return {hand[0] * (hand[0] <= 21): 1.0}
        ends = Counter()
        for card, chance in cards.items():
            ends.update({end: chance * p for end, p in dealer(draw(hand, card)).items()})
        return ends

    @functools.cache
    def value(hand, shown, is_natural=False):
        if hand[0] > 21:
            return -1.0
        if agent.act((hand[0], shown, hand[1])):
            return sum(chance * value(draw(hand, card), shown) for card, chance in cards.items())
        if is_natural:  # only the dealer's own natural ties with it
            return 1 - {1: cards[10], 10: cards[1]}.get(shown, 0)
        return sum(p * np.sign(hand[0] - end) for end, p in dealer(draw((0, 0), shown)).items())

    exact = sum(
        cards[a]
        * cards[b]
        * cards[shown]
        * value(draw(draw((0, 0), a), b), shown, {a, b} == {1, 10})
        for a in cards
        for b in cards
        for shown in cards
    )
    return exact, 0.0


@dataclass
class Task:
    env: str
    steps: int
    #: Gives an agent's score and its standard error.
    judge: Callable[..., tuple[float, float]] = greedy_mean
    #: The rewards are multiplied by this, and the score is divided by it.
    factor: float = 1.0
    agent: type = rl.DQN
    settings: dict = field(default_factory=dict)


TASKS = {
    "CartPole": Task("CartPole-v1", 50_000),
    "CartPole-x0.001": Task("CartPole-v1", 50_000, factor=1e-3),
    "CartPole-x1000": Task("CartPole-v1", 50_000, factor=1e3),
    "Acrobot": Task("Acrobot-v1", 100_000),
    "MountainCar": Task("MountainCar-v0", 120_000),
    "Taxi": Task("Taxi-v4", 100_000),
    "Taxi-unmasked": Task("Taxi-v4", 100_000, settings={"action_masks": False}),
    "Blackjack": Task("Blackjack-v1", 100_000, blackjack_value),
    "FrozenLake": Task("FrozenLake-v1", 50_000),
    "CliffWalking": Task("CliffWalking-v1", 50_000),
    "StreamQ": Task("CartPole-v1", 300_000, agent=rl.StreamQ),
}
#: These need another package, and run only when they are named.
EXTRAS = {"LunarLander": Task("LunarLander-v3", 200_000)} | {  # v0 has all six actions
    game: Task(f"MinAtar/{game}-v0", 1_000_000, exploring_mean)
    for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
}


def score(name: str, steps: int | None, seed: int) -> tuple[float, bool, float, int, int, float]:
    """Return the score, whether the run diverged, the score's error, the steps without and with
    evaluations, and the CPU time. A run that diverges is scored on the weights that it keeps."""
    task = (TASKS | EXTRAS).get(name, Task(name, 100_000))
    if task.env.startswith("MinAtar/") and task.env not in gymnasium.registry:
        from minatar.gym import register_envs

        register_envs()
    env = rl.make_env(task.env)
    if task.factor != 1:
        env = gymnasium.wrappers.TransformReward(env, lambda reward: task.factor * reward)
    start = time.process_time()
    agent, steps = task.agent(env, seed, **task.settings), steps or task.steps
    with contextlib.suppress(tg.DivergenceError):
        agent.learn(steps)
    seconds = time.process_time() - start
    mean, error = task.judge(agent)
    counts = agent.steps, agent.total_steps
    return mean / task.factor, agent.steps < steps, error / task.factor, *counts, seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = f"{', '.join(TASKS)} (the default), {', '.join(EXTRAS)}, or a Gymnasium id"
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=choices)
    parser.add_argument("--steps", type=int, help="(default: as in the table, or 100000)")
    parser.add_argument("--seeds", type=int, default=10, help=f"how many, from {FIRST_SEED}")
    parser.add_argument("--workers", type=int, help="(default: one for each core)")
    options = parser.parse_args(argv)
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    grid = {"name": options.tasks or list(TASKS), "steps": options.steps, "seed": seeds}
    tasks = tg.sweep(score, grid, workers=options.workers).grouped("name")
    print("The last three columns are medians over the seeds. A * marks a run that diverged.")
    print("| Task | Steps | Median | Lowest | Highest | Each seed | Error | All steps | Time |")
    print("|---|--:|--:|--:|--:|---|--:|--:|--:|")
    for name, runs in tasks.items():
        means, diverged, *others = zip(*runs.values, strict=True)
        error, steps, all_steps, seconds = map(statistics.median, others)
        summary = [f"{f(means):.4g}" for f in (statistics.median, min, max)]
        each = " ".join(f"{x:.4g}{'*' * bad}" for x, bad in zip(means, diverged, strict=True))
        cells = [name, f"{steps:,.0f}", *summary, each, f"{error:.2g}", f"{all_steps:,.0f}"]
        print(f"| {' | '.join(cells)} | {seconds:.1f} s |")


if __name__ == "__main__":
    main()
