"""The error as a function of the weight, for Y = w · X and the one example (1, 2)."""

import tinygrad_rl as tg
from tinygrad_rl import optim


def error(w):
    return 0.5 * (2.0 - w * 1.0) ** 2


def main(steps=8):
    paths = {}
    for lr, start in [(0.3, -1.0), (1.7, 4.5)]:  # the large step overshoots, and swings back
        w = tg.Parameter(start)
        opt = optim.SGD([w], lr=lr)
        path = paths[f"lr {lr}"] = [w.item()]
        for _ in range(steps):
            opt.minimize(error(w))
            path.append(w.item())
        print(f"lr {lr}: w =", *(f"{value:.3f}" for value in path))

    ax = tg.plots.error_landscape(error, paths)
    ax.set_title("E = ½(2 − w)²")
    ax.figure.savefig("error_landscape.png")


if __name__ == "__main__":
    main()
