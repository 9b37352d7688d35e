"""Baird's counterexample: the semi-gradient diverges, and the residual gradient does not.

All rewards are 0, so w = 0 would be exact. The policy to be valued always moves to the seventh
state, but all seven states are updated equally often: the updates are off-policy.

Usage: python -m examples.rl.baird [PICTURE]
"""

import sys

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import optim, rl

#: V(i) = 2 w_i + w_8 for six states, and V(7) = w_7 + 2 w_8.
FEATURES = np.column_stack([np.diag([2, 2, 2, 2, 2, 2, 1.0]), [1, 1, 1, 1, 1, 1, 2]])


def sweep_states(semi_gradient: bool, sweeps: int = 1000) -> np.ndarray:
    """Return the weights before and after each sweep, which averages the update over all states."""
    w = tg.Parameter([1, 1, 1, 1, 1, 1, 10, 1.0], name="w")
    optimizer = optim.SGD([w], lr=0.01)
    history = [w.data]
    for _ in range(sweeps):
        next_values = FEATURES[[6] * 7] @ w
        target = rl.td_target(0.0, next_values, False, discount=0.99, semi_gradient=semi_gradient)
        optimizer.minimize(rl.td_loss(FEATURES @ w, target))
        history.append(w.data)
    return np.array(history)


def main(picture: str = "baird.png") -> dict:
    curves = {}
    for name, semi_gradient in (("semi-gradient", True), ("residual gradient", False)):
        weights = sweep_states(semi_gradient)
        curves[name] = np.linalg.norm(weights, axis=1)
        print(f"{name:18} w =", *[f"{weight:8.3f}" for weight in weights[-1]])
    ax = tg.plots.learning_curves(curves, xlabel="sweep", ylabel="length of w", log=True)
    ax.figure.savefig(picture)
    print(f"The curves are in {picture}")
    return curves


if __name__ == "__main__":
    main(*sys.argv[1:])
