"""The score table of docs/reinforcement-learning.md: DQN's defaults, over 100 fresh episodes.

The defaults were tuned on seeds below 1000, in the first three environments only.

Usage: python -m examples.rl.scores [ENV ...] [--seeds N] [--workers N]
"""

import argparse
import statistics
import time

import tinygrad_rl as tg
from tinygrad_rl import rl

FIRST_SEED = 1000
STEPS = {
    "CartPole-v1": 50_000,
    "Acrobot-v1": 100_000,
    "MountainCar-v0": 120_000,
    "Taxi-v4": 100_000,
    "FrozenLake-v1": 50_000,
    "CliffWalking-v1": 50_000,
}


def score(env: str, steps: int, seed: int) -> tuple[float, float]:
    """Return the mean return, and the CPU time of training with its own evaluations."""
    start = time.process_time()
    agent = rl.DQN(env, seed).learn(steps)
    seconds = time.process_time() - start
    return rl.evaluate(agent, episodes=100, seed=seed).mean, seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"(default: {', '.join(STEPS)})")
    parser.add_argument("--steps", type=int, help="(default: as in the table, or 100000)")
    parser.add_argument("--seeds", type=int, default=10, help=f"how many, from {FIRST_SEED}")
    parser.add_argument("--workers", type=int, help="(default: one for each core)")
    options = parser.parse_args(argv)
    print("| Environment | Steps | Median | Lowest | Highest | Each seed | Median time |")
    print("|---|--:|--:|--:|--:|---|--:|")
    for env in options.envs or STEPS:
        steps = options.steps or STEPS.get(env, 100_000)
        grid = {"env": env, "steps": steps, "seed": range(FIRST_SEED, FIRST_SEED + options.seeds)}
        means, seconds = zip(*tg.sweep(score, grid, workers=options.workers).values, strict=True)
        summary = [f"{f(means):.4g}" for f in (statistics.median, min, max)]
        each = " ".join(f"{mean:.4g}" for mean in means)
        cells = [env, f"{steps:,}", *summary, each, f"{statistics.median(seconds):.1f} s"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
