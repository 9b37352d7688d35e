"""However fit ends, it leaves whole steps, the best weights and the history."""

import itertools
import sys

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

X = np.random.default_rng(0).normal(size=(6, 3))
Y = X[:, :1]


@pytest.mark.parametrize("place", ["model", "metric", "record", "callback"])
@pytest.mark.parametrize(
    ("error", "reason"), [(KeyboardInterrupt, "interrupt"), (ZeroDivisionError, "error")]
)
def test_an_early_end_keeps_the_best_weights_and_the_history(place, error, reason):
    w = tg.Parameter(0.0)  # it passes 0.5, 0.75, 0.875, ... and validation wants 0.75

    def passing(here, value):
        if here == place and w.item() > 0.9:
            raise error
        return value

    with pytest.raises(error) as caught:
        tg.fit(
            lambda x: passing("model", w * x),
            [1.0],
            [1.0],
            optim.SGD([w], 0.25),
            validation=([1.0], [0.75]),
            patience=50,
            metrics={"m": lambda p, y: passing("metric", 0)},
            record={"w": lambda: passing("record", w)},
            callback=lambda history: passing("callback", None),
        )
    history, epochs = caught.value.history, 4 if place == "callback" else 3
    assert (w.item(), history.best_epoch, history.stopped) == (0.75, 2, reason)
    assert history.loss == [1, 1 / 4, 1 / 16, 1 / 64][:epochs]
    assert len(history.validation_loss) == len(history.metrics["m"]) == epochs
    assert len(history.recorded["w"]) == epochs + 1


def fresh():
    net = nn.Sequential(nn.Dropout(0.2, rng=0), nn.Linear(3, 1, dtype=np.float64, rng=0))
    return net, optim.Adam(net.parameters(), lr=0.01)


def state_of(net, opt):
    numbers = [v for v in opt.state_dict().values() if np.asarray(v).dtype.kind in "fi"]
    return np.concatenate([*net.state_dict().values(), *numbers], axis=None)


def after_each_step(count):
    net, opt = fresh()
    states = [state_of(net, opt)]
    for step in range(count):
        rows = slice(step % 2 * 3, step % 2 * 3 + 3)
        opt.minimize(nn.mse_loss(net(X[rows]), Y[rows]))
        states.append(state_of(net, opt))
    return states


def fit_until(line, package, net, opt, **settings):
    """Press Ctrl-C at one of the lines that a package runs. Return the history and their count."""
    lines = itertools.count()

    def press(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return press if frame.f_globals.get("__name__", "").startswith(package) else None

    before = sys.gettrace()
    sys.settrace(press)
    try:
        history = tg.fit(net, X, Y, opt, batch_size=3, shuffle=False, **settings)
    except KeyboardInterrupt as error:
        history = error.history
    finally:
        sys.settrace(before)
    return history, next(lines)


def test_ctrl_c_at_any_line_of_the_optimizer_leaves_whole_steps():
    states, reached = after_each_step(2), set()
    for line in itertools.count(0, 3):
        net, opt = fresh()
        history, _ = fit_until(line, "tinygrad_rl.optim", net, opt, epochs=1, jit=False)
        if history.stopped == "epochs":
            break
        (steps,) = [k for k, s in enumerate(states) if np.array_equal(s, state_of(net, opt))]
        reached.add(steps)
    assert reached == {0, 1}


def test_ctrl_c_at_any_line_of_a_compiled_chunk_leaves_the_weights_of_the_history():
    def run(line):
        net, opt = fresh()
        trainer = "tinygrad_rl.training.trainer"
        history, lines = fit_until(line, trainer, net, opt, epochs=4, jit=True)
        (steps,) = {int(n) for key, n in opt.state_dict().items() if key.endswith(".steps")}
        return history.epochs, steps, lines

    *_, lines = run(None)
    assert {run(line)[:2] for line in range(lines - 45, lines)} == {(2, 4), (4, 8)}


def test_the_best_epoch_comes_back_with_its_schedule_and_plain_arrays():
    class Counting(nn.Module):
        def __init__(self):
            self.w, self.seen = tg.Parameter(0.0), np.zeros(1)

        def forward(self, x):
            self.seen += self.training
            return self.w * x

    net = Counting()
    opt = optim.SGD(net.parameters(), 0.25)
    schedule = optim.lr_scheduler.StepLR(opt, 3, 0.5)
    tg.fit(net, [1.0], [1.0], opt, validation=([1.0], [0.75]), patience=5, schedule=schedule)
    assert (net.w.item(), net.seen.item(), opt.lr) == (0.75, 2, 0.25)
    schedule.step()
    assert opt.lr == 0.125
