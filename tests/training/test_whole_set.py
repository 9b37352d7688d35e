"""What fit reports is the value for the whole set, whatever the batch size."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

X = np.random.default_rng(0).normal(size=(600, 3))
SORTED = np.array([0] * 550 + [1] * 47 + [2] * 3)

LOSSES = {
    "mean": nn.cross_entropy,
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "class weights": nn.CrossEntropyLoss(weight=[1, 20, 1]),
    "a rare weight": lambda z, t: nn.cross_entropy(z, t, weight=[1, 1, 100]),
    "ignored labels": nn.CrossEntropyLoss(ignore_index=0),
    "a root": lambda z, t: np.sqrt(nn.mse_loss(z[:, 0], t) + 1e-3),
    "the worst": lambda z, t: abs(z[:, 0] - t).max(),
}


def still(model, loss, y=SORTED, parameters=None, **settings):
    """Fit with a step size of 0, so that every epoch has one right value."""
    opt = optim.SGD(parameters or model.parameters(), lr=0)
    return tg.fit(model, X, y, opt, loss, **{"epochs": 1, "validation": (X, y)} | settings)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("batch_size", [None, 7, 32, 599])
@pytest.mark.parametrize("init", ["glorot", "zeros"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_training_and_validation_losses_are_those_of_the_whole_set(name, batch_size, init, shuffle):
    net = nn.Linear(3, 3, init=init, dtype=np.float64, rng=0)
    history = still(net, LOSSES[name], batch_size=batch_size, shuffle=shuffle)
    expected = LOSSES[name](net(X), SORTED).item()
    assert [*history.loss, *history.validation_loss] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("validation", [None, (X, SORTED)])
def test_metrics_that_are_no_mean_see_all_examples_at_once(validation):
    net = nn.Linear(3, 3, dtype=np.float64, rng=0)
    metrics = {
        "auc": lambda z, t: roc_auc_score(t == 1, z[:, 1]),
        "f1": lambda z, t: f1_score(t, z.argmax(1), average="macro"),
        "count": lambda z, t: len(z),
    }
    history = still(net, nn.cross_entropy, batch_size=32, metrics=metrics, validation=validation)
    for name, metric in metrics.items():
        assert history.metrics[name] == pytest.approx([metric(net(X).data, SORTED)])


def test_a_loss_that_reads_what_forward_left_behind_covers_all_examples():
    class Leaving(nn.Linear):
        def forward(self, x):
            self.activity = (y := super().forward(x)) ** 2
            return y

    net = Leaving(3, 3, dtype=np.float64, rng=0)
    history = still(net, lambda z, t: nn.cross_entropy(z, t) + net.activity.mean(), batch_size=32)
    expected = nn.cross_entropy(net(X), SORTED).item() + (net(X).data ** 2).mean()
    assert [*history.loss, *history.validation_loss] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("second", [lambda z: z**2, lambda z: (z**2).mean()])
def test_a_model_may_give_several_outputs(second):
    net = nn.Linear(3, 3, dtype=np.float64, rng=0)

    def model(x):
        return net(x), second(net(x))

    def loss(outputs, t):
        return nn.cross_entropy(outputs[0], t) + outputs[1].mean()

    history = still(model, loss, parameters=net.parameters(), batch_size=32)
    expected = loss(model(X), SORTED).item()
    assert [*history.loss, *history.validation_loss] == pytest.approx([expected] * 2)


def test_a_loss_on_all_pairs_is_never_given_a_whole_epoch():
    sizes = set()

    def loss(z, t):
        sizes.add(len(t))
        return nn.cross_entropy(z @ z.T, np.arange(len(t)))

    still(nn.Linear(3, 3, rng=0), loss, batch_size=30, validation=None)
    assert max(sizes) < 100


def test_dropout_is_off_for_validation_when_a_plain_function_calls_the_network():
    net = nn.Sequential(nn.Linear(3, 3, dtype=np.float64, rng=0), nn.Dropout(rng=0))
    history = still(lambda x: net(x), nn.cross_entropy, parameters=net.parameters())
    assert net.training
    assert history.validation_loss == pytest.approx([nn.cross_entropy(net[0](X), SORTED).item()])


@pytest.mark.parametrize("batch_size", [None, 32])
def test_a_model_a_loss_and_a_metric_that_edit_in_place_get_copies(batch_size):
    net, x, y = nn.Linear(3, 1, dtype=np.float64, rng=0), X.copy(), X[:, :1].copy()

    def model(x):
        x /= 255
        return net(x)

    def loss(prediction, target):
        target *= 2
        return nn.mse_loss(prediction, target)

    def metric(prediction, target):
        prediction -= target
        target += 1
        return abs(prediction).mean()

    settings = {"validation": (x, y), "metrics": {"a": metric, "b": metric}, "epochs": 2}
    opt = optim.SGD(net.parameters(), lr=0)
    history = tg.fit(model, x, y, opt, loss, batch_size=batch_size, **settings)
    np.testing.assert_equal((x, y), (X, X[:, :1]))
    assert x.flags.writeable and y.flags.writeable
    prediction = net(X / 255).data
    expected = ((prediction - 2 * y) ** 2).mean()
    assert history.loss + history.validation_loss == pytest.approx([expected] * 4)
    assert history.metrics["a"] + history.metrics["b"] == pytest.approx(
        [abs(prediction - y).mean()] * 4
    )


LINE = np.linspace(-1, 1, 600)[:, None]


class Counting(nn.Module):
    def __init__(self):
        self.layer, self.steps = nn.Linear(1, 1, rng=0), np.zeros(())
        self.register_buffer("calls", 0.0)

    def forward(self, x):
        self.calls = self.calls.data + 1
        self.steps += self.training
        return self.layer(x)


def test_a_model_that_centres_its_batch_is_validated_on_the_whole_set():
    w = tg.Parameter(1.0)
    settings = {"batch_size": 32, "epochs": 1, "validation": (LINE, LINE)}
    history = tg.fit(lambda x: w * (x - x.mean()), LINE, LINE, optim.SGD([w], 0.0), **settings)
    assert history.validation_loss == pytest.approx([0])


def test_dropout_inside_the_loss_is_off_in_validation():
    w, dropout = tg.Parameter(1.0), nn.Dropout(0.5, rng=0)

    def loss(prediction, target):
        return nn.mse_loss(dropout(prediction), target)

    settings = {"epochs": 1, "validation": (LINE, LINE)}
    history = tg.fit(lambda x: w * x, LINE, LINE, optim.SGD([w], 0.0), loss, **settings)
    assert history.validation_loss == [0] and history.loss[0] > 0.1


def test_trying_the_model_out_leaves_its_buffers_alone():
    net = Counting()
    tg.fit(net, LINE, LINE, optim.SGD(net.parameters(), 0.1), batch_size=300, epochs=1)
    assert net.calls.item() == 2


def test_patience_brings_back_the_arrays_of_a_network_behind_a_function():
    net = Counting()
    settings = {"validation": (LINE, -9 * LINE), "patience": 2}
    history = tg.fit(lambda x: net(x), LINE, 9 * LINE, optim.SGD(net.parameters(), 0.1), **settings)
    assert (history.epochs, history.best_epoch, net.steps) == (3, 1, 1)
