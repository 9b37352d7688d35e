"""Reads printed formulas as a student would: looks each symbol up, and does the arithmetic."""

import itertools
import json
import re

import numpy as np

from tinygrad_rl import nn

_PLAIN = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "σ": sigmoid,
    "σ_d": lambda x: np.exp(-x) * sigmoid(x) ** 2,
    "tanh": np.tanh,
    "tanh_d": lambda x: np.cosh(x) ** -2,
    "relu": lambda x: max(x, 0),
    "relu_d": lambda x: float(x > 0),
    "leaky_relu": lambda x: max(x, 0.01 * x),
    "leaky_relu_d": lambda x: 1.0 if x > 0 else 0.01,
    "softplus": lambda x: np.log1p(np.exp(x)),
    **{name: getattr(np, name) for name in ("sin", "cos", "exp", "log", "sqrt", "sign", "abs")},
}


def evaluate(text, values):
    """Return the value of a formula, given that of each symbol by its printed name."""

    def look_up(match):
        word = match[0].replace("'", "_d")
        return word if word in FUNCTIONS else f"({float(values[match[0]])!r})"

    text = re.sub(r"(?<![\d.])[A-Za-zσδ][A-Za-z0-9_]*'?(⁽.*?⁾)?(#\d+)?", look_up, text)
    for printed, python in (("·", "*"), ("−", "-"), ("²", "**2"), ("^", "**")):
        text = text.replace(printed, python)
    return eval(text, dict(FUNCTIONS))


def backward_equations(drawing):
    """Return the sides of each equation of a page's backward pass."""
    data = json.loads(re.search(r'application/json">(.*?)</script>', drawing.html(), re.S)[1])
    equations = []
    steps = [step for step in data[0]["scene"]["steps"] if step["phase"] == "Backward"]
    for line in (line for step in steps for line in step["lines"]):
        if line["symbol"]:
            equations.append([line["symbol"]])
        equations[-1] += line["sides"]
    return equations


def name(base, *positions, example=None):
    """Return the printed name of an element, such as w_1_12_3 or z_21⁽³⁾."""
    parts = list(map(str, positions))
    raised = {digit: mark for mark, digit in _PLAIN.items()}
    above = "" if example is None else f"⁽{str(example).translate(raised)}⁾"
    return f"{base}_{('' if all(len(p) == 1 for p in parts) else '_').join(parts)}{above}"


def entries(base, layer, array, batched=False):
    """Return the elements of a layer's tensor by their printed names."""
    found = {}
    for index in itertools.product(*map(range, array.shape)):
        positions = [k + 1 for k in index]
        example = positions.pop(0) if batched else None
        found[name(base, layer, *positions, example=example)] = array[index]
    return found


def reference_network():
    net = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", dtype=np.float64)
    weights = ([[0.3, -0.2], [0.5, 0.4]], [0.1, -0.1], [[0.7], [-0.6]], [0.2])
    for parameter, value in zip(net.parameters(), weights, strict=True):
        parameter.assign(value)
    return net


def reference_q():
    return reference_network()([1.0, 0.5])[0].named("Q")
