"""The delta rule, w_i ← w_i + lr · (D − Y) · X_i, is gradient descent on E = ½(D − Y)²."""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


def main(steps=2):
    x, target, lr = np.array([0.5, 0.5, 1.0]), 1.0, 0.5  # the last input is the bias, fixed at 1
    w = tg.Parameter([0.3, 0.5, 0.0])
    opt = optim.SGD([w], lr=lr)

    for _ in range(steps):
        y = w @ x
        error = nn.half_sse_loss(y, target)
        by_hand = w.data + lr * (target - y.item()) * x
        opt.minimize(error)
        print(f"Y = {y:.4f}  E = {error:.4f}  delta rule {by_hand}  gradient descent {w.data}")
    print(f"Y = {w @ x:.4f}")


if __name__ == "__main__":
    main()
