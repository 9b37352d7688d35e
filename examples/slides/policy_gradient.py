"""REINFORCE: the log-probability of each action taken, weighted by the return that followed."""

import numpy as np

import tinygrad_rl as tg

theta = tg.Parameter([[0.5, -0.5], [0.2, 0.4]], name="θ")
states = tg.Tensor([[1.0, 0.0], [0.5, 1.0], [-1.0, 2.0]], name="s")
actions, returns = np.array([0, 1, 1]), tg.Tensor([2.0, 1.0, -1.0], name="G")


def loss():
    preferences = (states @ theta).named("h")
    taken = tg.log_softmax(preferences)[np.arange(3), actions].named("ℓ")
    return (-np.mean(returns * taken)).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("policy_gradient.svg")
