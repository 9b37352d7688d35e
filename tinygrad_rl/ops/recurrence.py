"""A recurrent layer over a whole sequence. Its rule is backpropagation through time.

x has shape (steps, batch, inputs). The weights W and U, and the biases, have each gate's rows in
turn. A cell is given W x + b and U h + b with the gates on the first axis, each whole in memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.operation import Value
from tinygrad_rl.ops.activations import sigmoid, stable_sigmoid
from tinygrad_rl.ops.compound import compound
from tinygrad_rl.ops.joining import stacked
from tinygrad_rl.ops.shortcuts import contiguous, into, product, total

#: h, and then whatever else a cell carries.
State = Sequence[Value]


class Cell(NamedTuple):
    """One step of a recurrent layer."""

    gates: int
    state_names: tuple[str, ...]
    #: Whether W x + b and U h + b are only ever added.
    adds: bool
    #: ``step(state, from_x, from_h)`` returns the next state, and the values that ``back`` reads.
    step: Callable[..., tuple[State, Any]]
    #: ``back(g, *those)`` takes the next state's gradient. It returns those of the state (but for
    #: the way through U), of from_x and of from_h, which have the gates side by side.
    back: Callable[..., tuple[State, Value, Value]]


def _lstm_step(state: State, from_x: Value, from_h: Value) -> tuple[State, Any]:
    z = from_x + from_h
    gate = stable_sigmoid if type(z) is np.ndarray else sigmoid  # arrays need no dispatch
    i, f, g, o = gate(z[0]), gate(z[1]), np.tanh(z[2]), gate(z[3])
    c = f * state[1] + i * g
    h = o * (squashed := np.tanh(c))
    return (h, c), (i, f, g, o, state[1], squashed, h)


def _lstm_back(gradient: State, *values: Value) -> tuple[State, Value, Value]:
    """σ′ = σ − σ² and tanh′ = 1 − tanh², multiplied out so that each product serves twice."""
    (by_h, by_c), (i, f, g, o, last_c, squashed, h) = gradient, values
    out = by_h * h
    by_c = by_c + by_h * o - out * squashed
    by_g, by_last_c = by_c * i, by_c * f
    new, old = by_g * g, by_last_c * last_c
    by_z = np.concatenate([new - new * i, old - old * f, by_g - new * g, out - out * o], 1)
    return (None, by_last_c), by_z, by_z


def _gru_step(state: State, from_x: Value, from_h: Value) -> tuple[State, Any]:
    gates = sigmoid(from_x[:2] + from_h[:2])
    r, z = gates[0], gates[1]
    n = np.tanh(from_x[2] + (recalled := r * from_h[2]))
    return (n + (kept := z * (state[0] - n)),), (r, z, n, recalled, kept)


def _gru_back(gradient: State, *values: Value) -> tuple[State, Value, Value]:
    (by_h,), (r, z, n, recalled, kept) = gradient, values
    by_last_h = by_h * z
    by_n = by_h - by_last_h
    by_sum = by_n - by_n * n * n
    by_recall = by_sum * r
    by_gates = [(by_sum - by_recall) * recalled, by_n * kept]
    by_x, by_u = (np.concatenate([*by_gates, last], 1) for last in (by_sum, by_recall))
    return (by_last_h,), by_x, by_u


CELLS = {
    "lstm": Cell(4, ("h", "c"), True, _lstm_step, _lstm_back),
    "gru": Cell(3, ("h",), False, _gru_step, _gru_back),
}


def stepper(cell: Cell, x: Value, w: Value, u: Value, *biases: Value) -> tuple[Any, Value]:
    """Return ``step(state, from_x)``, and from_x for all steps, which needs no loop."""
    gates, size = cell.gates, u.shape[1]
    w, u = (contiguous(matrix.reshape(gates, size, -1).mT) for matrix in (w, u))
    from_x, b_h = x[:, None] @ w, None
    if biases:
        b_x, b_h = (b.reshape(gates, 1, size) for b in biases)
        if cell.adds:  # then once for all steps will do
            b_x, b_h = b_x + b_h, None
        from_x = into(np.add, from_x, b_x)

    def step(state: State, from_x: Value) -> tuple[State, Any]:
        from_h = state[0] @ u
        return cell.step(state, from_x, from_h if b_h is None else from_h + b_h)

    return step, from_x


def _run(x: Value, *others: Value, cell: str) -> tuple[Value, Any]:
    count = len(CELLS[cell].state_names)
    step, from_x = stepper(CELLS[cell], x, *others[count:])
    state, hs, values = others[:count], [], []
    for row in from_x:
        state, of_step = step(state, row)
        hs.append(state[0])
        values.append(of_step)
    y = stacked(*hs, *state[1:], axis=0)
    return y, (y, values)


def _rows(a: Value) -> Value:
    return a.reshape((a.shape[0] * a.shape[1], a.shape[2]))


def _shares(g: Value, by_products: Callable[[], Any], x: Value, *others: Value, cell: str) -> Any:
    (y, values), steps = by_products(), len(x)
    w, u, *biases = others[len(CELLS[cell].state_names) :]
    back, adds = CELLS[cell].back, CELLS[cell].adds
    by_h, *by_rest = g[steps - 1 :]
    by_xs, by_us = [], []
    for t in reversed(range(steps)):
        (direct, *by_rest), by_x, by_u = back((by_h, *by_rest), *values[t])
        by_xs.append(by_x)
        by_us.append(by_u)
        by_h = product(by_u, u)
        for other in (direct, g[t - 1] if t else None):
            by_h = by_h if other is None else by_h + other
    by_x = np.concatenate(by_xs[::-1])
    by_u = by_x if adds else np.concatenate(by_us[::-1])
    by_bias = functools.cache(lambda k: total((by_x, by_u)[k], (0,), False))
    return [
        lambda: (by_x @ w).reshape(x.shape),
        *[lambda share=share: share for share in (by_h, *by_rest)],
        lambda: by_x.T @ _rows(x),
        lambda: by_u.T @ _rows(np.concatenate([others[0][None], y[: steps - 1]])),
        *[lambda: by_bias(0), lambda: by_bias(int(not adds))][: len(biases)],
    ]


#: Of x, the parts of the first state, W, U and perhaps two biases. It gives h at every step, and
#: after those the rest of the last state.
recurrence = compound("recurrence", _run, _shares, kind="linalg")
