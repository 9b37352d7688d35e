"""The 8-3-8 encoder (Mitchell): to copy eight inputs through three units, it invents a code."""

import numpy as np
from matplotlib import pyplot

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

PATTERNS = np.eye(8)


def encoder(seed):
    return nn.MLP([8, 3, 8], "sigmoid", "sigmoid", init=0.1, rng=seed)


def codes(net):
    return tg.sigmoid(net.layers[0](PATTERNS)).data


def train(net, epochs, record=None):
    opt = optim.SGD(net.parameters(), lr=0.3)
    settings = {"batch_size": 1, "epochs": epochs, "record": record}
    return tg.fit(net, PATTERNS, PATTERNS, opt, nn.half_sse_loss, **settings)


def distinct_codes(seed, epochs):
    train(net := encoder(seed), epochs)
    return len(np.unique(codes(net).round(), axis=0))


def main(restarts=20, epochs=5000):
    runs = tg.sweep(distinct_codes, {"seed": range(restarts), "epochs": epochs})
    print(f"{runs.values.count(8)} of {restarts} restarts learned eight distinct codes")

    net = encoder(runs.best(highest=True).settings["seed"])  # train that one again, and watch
    watched = {
        "errors": lambda: ((net(PATTERNS) - PATTERNS) ** 2).sum(axis=0),
        "code": lambda: codes(net)[1],
        "weights": lambda: np.append(net.layers[0].weight.data[:, 0], net.layers[0].bias.data[0]),
    }
    recorded = train(net, epochs, watched).recorded

    print("input     hidden values   code  output")
    for pattern, code, output in zip(PATTERNS, codes(net), net(PATTERNS).data, strict=True):
        print(bits(pattern), " ".join(f"{h:.2f}" for h in code), bits(code), bits(output), sep="  ")

    figure, panels = pyplot.subplots(3, figsize=(8, 10), layout="constrained")
    errors = {f"output {k}": curve for k, curve in enumerate(np.transpose(recorded["errors"]), 1)}
    tg.plots.learning_curves(errors, ylabel="sum of squared errors", ax=panels[0])
    tg.plots.hidden_codes(recorded["code"], ax=panels[1])
    inputs = [*(f"input {k}" for k in range(1, 9)), "bias"]
    tg.plots.weights(recorded["weights"], labels=inputs, ax=panels[2])
    panels[0].set_title("The error of each output")
    panels[1].set_title("The code for 01000000")
    panels[2].set_title("The weights into hidden unit 1")
    figure.savefig("encoder.png")


def bits(values):
    return "".join(f"{value:.0f}" for value in values)


if __name__ == "__main__":
    main()
