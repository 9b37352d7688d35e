import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

X = np.random.default_rng(0).normal(size=(10, 3))
Y = X @ [[1.0], [-2.0], [0.5]]


def line(lr=0.05, **settings):
    net = nn.Linear(3, 1, bias=False, init="zeros", dtype=np.float64)
    return net, optim.SGD(net.parameters(), lr, **settings)


@pytest.mark.parametrize("batch_size", [None, 1, 4, 5, 99])
@pytest.mark.parametrize(("loss", "summed"), [(nn.half_sse_loss, True), (nn.mse_loss, False)])
def test_weights_and_history_follow_the_delta_rule(batch_size, loss, summed):
    w, expected, size = np.zeros((3, 1)), [], batch_size or 10
    for _ in range(3):
        squares = 0.0
        for start in range(0, 10, size):
            x, error = X[start : start + size], (Y - X @ w)[start : start + size]
            squares += (error**2).sum()
            w = w + 0.05 * x.T @ error * (1 if summed else 2 / len(x))
        expected.append(squares / (2 if summed else 10))

    net, opt = line()
    history = tg.fit(net, X, Y, opt, loss, batch_size=batch_size, epochs=3, shuffle=False)
    np.testing.assert_allclose(net.weight.data, w)
    np.testing.assert_allclose(history.loss, expected)
    assert (history.epochs, history.stopped) == (3, "epochs")


def orders(**settings):
    seen, w = [], tg.Parameter(0.0)

    def model(x):
        if (output := w * x).requires_grad:
            seen.extend(x.tolist())
        return output

    tg.fit(model, range(7), range(7), optim.SGD([w]), batch_size=3, epochs=4, **settings)
    return np.reshape(seen, (4, 7)).tolist()


def test_each_epoch_sees_each_example_once_in_a_new_order_that_the_seed_fixes():
    first = orders()
    assert all(sorted(order) == list(range(7)) for order in first)
    assert len(set(map(tuple, first))) == 4
    assert first == orders() == orders(callback=lambda history: None) != orders(rng=1)


def test_it_stops_at_the_first_epoch_with_a_small_enough_error():
    w = tg.Parameter(0.0)  # each step halves the error, so the losses are 1, 1/4, 1/16, ...
    history = tg.fit(lambda x: w * x, [1.0], [1.0], optim.SGD([w], 0.25), target_loss=1 / 16)
    assert (history.loss, history.stopped, w.item()) == ([1, 1 / 4, 1 / 16], "target_loss", 7 / 8)


@pytest.mark.parametrize("loss", [nn.half_sse_loss, nn.mse_loss])
def test_validation_and_metrics_cover_all_examples_after_each_epoch(loss):
    x = np.random.default_rng(1).normal(size=(600, 3))  # more than one batch of evaluation
    y = x[:, :1]
    net, opt = line()
    metrics = {"error": lambda prediction, target: abs(prediction - target).mean()}
    history = tg.fit(
        net,
        X,
        Y,
        opt,
        loss,
        epochs=2,
        validation=(x, y),
        metrics=metrics,
        record={"w": lambda: net.weight},
    )
    start, *weights = history.recorded["w"]
    assert not start.any()
    np.testing.assert_allclose(history.validation_loss, [loss(x @ w, y).item() for w in weights])
    np.testing.assert_allclose(history.metrics["error"], [abs(x @ w - y).mean() for w in weights])


def test_patience_stops_and_keeps_the_best_weights():
    w = tg.Parameter(0.0)  # it passes 0.5, 0.75, 0.875, ... and validation wants 0.75
    settings = {"validation": ([1.0], [0.75]), "patience": 3}
    history = tg.fit(lambda x: w * x, [1.0], [1.0], optim.SGD([w], 0.25), **settings)
    assert (history.epochs, history.best_epoch, history.stopped) == (5, 2, "patience")
    assert w.item() == 0.75


def test_a_schedule_steps_each_epoch_and_clipping_limits_each_step():
    w = tg.Parameter(0.0)
    opt = optim.SGD([w], 1.0)
    schedule = optim.lr_scheduler.ExponentialLR(opt, 0.5)
    tg.fit(lambda x: w * x, [1.0], [100.0], opt, epochs=3, schedule=schedule, max_norm=2.0)
    assert w.item() == pytest.approx(2 * (1 + 0.5 + 0.25))


def test_only_true_from_a_callback_stops():
    net, opt = line()
    assert tg.fit(net, X, Y, opt, callback=lambda h: h.epochs == 2).epochs == 2
    assert tg.fit(net, X, Y, opt, epochs=3, callback=lambda h: "a path").stopped == "epochs"


def test_a_frozen_part_in_evaluation_mode_keeps_its_statistics():
    frozen, learning = nn.BatchNorm1d(3).requires_grad_(False), nn.BatchNorm1d(3)
    net = nn.Sequential(frozen, learning, nn.Linear(3, 1)).eval()
    tg.fit(net, X, Y, optim.SGD(net.parameters()), epochs=2)
    assert (frozen.num_batches_tracked.item(), learning.num_batches_tracked.item()) == (0, 2)


def test_dropout_is_on_for_training_and_off_for_validation_and_modes_come_back():
    linear, _ = line()
    linear.weight.assign([[1.0], [-2.0], [0.5]])
    net = nn.Sequential(linear, dropout := nn.Dropout(rng=0))
    dropout.eval()
    with tg.no_grad():
        history = tg.fit(net, X, Y, optim.SGD(net.parameters(), 0), epochs=1, validation=(X, Y))
    assert history.loss[0] > 0.1 and history.validation_loss[0] < 1e-20
    assert (net.training, dropout.training) == (True, False)


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, tg.Tensor, np.asfortranarray, lambda a: a.astype(">f8")]
)
def test_data_in_any_usual_form_trains_alike(form):
    (net, opt), (other, other_opt) = line(), line()
    expected = tg.fit(net, X, Y, opt, batch_size=4, epochs=2).loss
    assert tg.fit(other, form(X), form(Y), other_opt, batch_size=4, epochs=2).loss == expected


def test_the_bar_shows_when_asked_and_stays_out_of_logs(capsys):
    net, opt = line()
    tg.fit(net, X, Y, opt, epochs=3)
    assert capsys.readouterr() == ("", "")
    history = tg.fit(net, X, Y, opt, epochs=3, progress=True)
    shown = capsys.readouterr().err
    assert "3/3" in shown and f"loss={history.loss[-1]:.4g}" in shown


def with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": with_value(X, (7, 2), np.nan)}, r"x\[7, 2\] is nan"),
        ({"y": with_value(Y, (3, 0), -np.inf)}, r"y\[3, 0\] is -inf"),
        ({"x": with_value(X, (1, 1), 1e300)}, "too large for float32"),
        ({"validation": (with_value(X, (0, 0), np.nan), Y)}, r"validation x\[0, 0\] is nan"),
        ({"x": X[:, :2]}, "Layer 1 .* takes 3 inputs, and got 2"),
        ({"validation": (X[:, :2], Y)}, "takes 3 inputs, and got 2"),
        ({"validation": (X, Y[:, 0])}, "validation y of shape"),
        ({"x": X[:9]}, r"\(9, 3\).*\(10, 1\)"),
        ({"x": X[:0], "y": Y[:0]}, "one or more"),
        ({"x": [["a"] * 3] * 10}, "cannot use x"),
        ({"y": Y[:, 0]}, "would broadcast"),
        ({"loss": lambda p, y: (p - y) ** 2}, "one number"),
        ({"loss": nn.MSELoss}, "loss must be a function"),
        ({"loss": "mse"}, "nn.mse_loss"),
        ({"metrics": {"wrong": lambda p, y: p != y}}, "metric 'wrong' to return one number"),
        ({"optimizer": "adam"}, "needs an optimizer"),
        ({"optimizer": line()[1]}, "none of this optimizer's Parameters"),
        ({"model": nn.Perceptron(3)}, "slope 0"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"epochs": 2.5}, "epochs must be"),
        ({"target_loss": np.nan}, "target_loss must be"),
        ({"patience": 2}, "Give validation"),
        ({"validation": 0.2}, r"pair \(x, y\)"),
        ({"record": [print]}, "dict of functions"),
        ({"schedule": optim.lr_scheduler.StepLR(line()[1], 1)}, "for this optimizer"),
    ],
)
def test_bad_input_names_the_cause_and_changes_no_weight(changes, message):
    net = nn.MLP([3, 2, 1], rng=0)
    before = net.state_dict()
    arguments = {"model": net, "x": X, "y": Y, "optimizer": optim.SGD(net.parameters())}
    with pytest.raises(tg.TinygradError, match=message):
        tg.fit(**arguments | changes)
    np.testing.assert_equal(net.state_dict(), before)


def test_an_mlp_reaches_96_percent_on_held_out_digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [450])
    net = nn.MLP([64, 64, 10], rng=0)
    opt = optim.Adam(net.parameters(), lr=0.003)
    tg.fit(net, images[train] / 16, labels[train], opt, nn.cross_entropy, batch_size=32, epochs=40)
    assert np.mean(net(images[test] / 16).data.argmax(axis=1) == labels[test]) >= 0.96
