"""TD(λ) on the 19-state random walk, whose true values are V(i) = i/10 − 1.

The walk starts in the middle and ends at 0 with reward −1 or at 20 with reward +1. As in Sutton and
Barto, the error is averaged over the first ten episodes. A λ between 0 and 1 does best.

Usage: python -m examples.rl.random_walk [PICTURE]
"""

import math
import sys

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import optim, rl

TRUE_VALUES = np.arange(1, 20) / 10 - 1
STEP_SIZES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0)
DECAYS = (0.0, 0.4, 0.8, 0.9, 1.0)


def learner_for(trace_decay: float, lr: float = 0.1) -> rl.TDLearner:
    v = rl.VTable(21)
    return rl.TDLearner(v, optim.SGD(v.parameters(), lr=lr), discount=1.0, trace_decay=trace_decay)


def walk(learner: rl.TDLearner, rng: np.random.Generator) -> float:
    """Learn from one episode, and return the root mean square error of the values after it."""
    state, ended = 10, False
    while not ended:
        following = state + (1 if rng.random() < 0.5 else -1)
        ended = following in (0, 20)
        learner.update(state, (following - 10) / 10 if ended else 0.0, following, ended)
        state = following
    return math.dist(learner.v.table.data[1:20], TRUE_VALUES) / math.sqrt(19)


def early_error(learner: rl.TDLearner, lr: float, runs: int) -> float:
    """Every setting sees the same walks. A run that blows up counts as an infinite error."""
    learner.optimizer.lr = lr
    rng, errors = np.random.default_rng(0), []
    for _ in range(runs):
        learner.v.table.assign(np.zeros(21))
        for _ in range(10):
            try:
                errors.append(walk(learner, rng))
            except tg.DivergenceError:
                learner.reset_traces()
                return np.inf
            if errors[-1] > 100:
                return np.inf
    return np.mean(errors)


def main(picture: str = "random_walk.png", runs: int = 10) -> dict:
    curves = {}
    for decay in DECAYS:
        learner = learner_for(decay)
        errors = curves[f"λ = {decay:g}"] = [early_error(learner, lr, runs) for lr in STEP_SIZES]
        print(f"lambda {decay:<4g} error {min(errors):.3f} at lr {STEP_SIZES[np.argmin(errors)]}")
    ax = tg.plots.learning_curves(curves, STEP_SIZES, xlabel="step size", ylabel="RMS error")
    ax.set_ylim(0.2, 0.56)
    ax.figure.savefig(picture)
    print(f"The curves are in {picture}")
    return curves


if __name__ == "__main__":
    main(*sys.argv[1:2])
