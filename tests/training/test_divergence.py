import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
Y = X[:, :1]


def unstable():
    net = nn.Sequential(nn.Dropout(0.2, rng=0), nn.Linear(3, 1, rng=0))
    return net, optim.SGD(net.parameters(), lr=5.0, momentum=0.5)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4, 10])
@pytest.mark.parametrize("callback", [None, lambda history: None])
def test_the_weights_and_optimizer_go_back_to_the_last_finite_loss(jit, batch_size, callback):
    net, opt = unstable()
    with np.errstate(all="ignore"):
        for start in list(range(0, 10, batch_size)) * 100:
            rows = slice(start, start + batch_size)
            if not np.isfinite((loss := nn.mse_loss(net(X[rows]), Y[rows])).data):
                break
            expected = net.state_dict() | opt.state_dict()
            opt.minimize(loss)

    net, opt = unstable()
    settings = {"batch_size": batch_size, "shuffle": False, "callback": callback, "jit": jit}
    with pytest.raises(tg.DivergenceError, match=r"loss became inf.*lower lr") as caught:
        tg.fit(net, X, Y, opt, **settings)
    for key, value in (net.state_dict() | opt.state_dict()).items():
        np.testing.assert_allclose(value, expected[key], rtol=1e-3)
    history = caught.value.history
    assert history.stopped == "divergence" and history.loss and np.isfinite(history.loss).all()


@pytest.mark.parametrize("epochs", [2, 3, 50])
def test_a_gradient_that_is_not_finite_is_named_even_on_the_last_step(epochs):
    w = tg.Parameter(1.0, name="w")  # the first step lands on 0, where the root is vertical
    with pytest.raises(tg.DivergenceError, match=r"epoch 2.*gradient of w was not finite"):
        tg.fit(lambda x: np.sqrt(w) * x, [1.0], [0.0], optim.SGD([w], 1.0), epochs=epochs)
    assert w.item() == 0


def test_a_last_step_that_leaves_finite_weights_with_no_finite_loss_is_undone():
    w = tg.Parameter(2.0)
    with pytest.raises(tg.DivergenceError, match="loss became nan"):
        tg.fit(lambda x: np.log(w) * x, [1.0], [0.0], optim.SGD([w], 10.0), epochs=1)
    assert w.item() == 2


def test_weights_that_go_bad_with_no_sign_in_the_loss_are_undone():
    w = tg.Parameter(0.0)
    with pytest.raises(tg.DivergenceError, match="weights were no longer finite"):
        tg.fit(
            lambda x: np.where(w >= 0, np.sqrt(w), 0) * x, [1.0], [-1.0], optim.SGD([w]), epochs=9
        )
    assert w.item() == 0


def test_a_loss_that_is_never_finite_does_not_blame_the_step_size():
    w = tg.Parameter(-1.0)
    with pytest.raises(tg.DivergenceError, match=r"Before the first step.*tg.diagnose"):
        tg.fit(lambda x: np.log(w * x), [1.0], [0.0], optim.SGD([w]))
    assert w.item() == -1


def test_a_validation_loss_that_stops_being_finite_stops_fit():
    w = tg.Parameter(3.0)  # it falls by 1 each epoch
    with pytest.raises(tg.DivergenceError, match="validation loss became -inf in epoch 2"):
        tg.fit(
            lambda x: w + x,
            [0.0],
            [0.0],
            optim.SGD([w], 1.0),
            lambda p, y: np.where(y == 0, p, np.log(p)).sum(),
            validation=([-1.0], [1.0]),
        )
    assert w.item() == 2


def test_with_patience_the_best_weights_are_kept():
    w = tg.Parameter(0.0)  # each step overshoots by more: 100, -9800, ...
    with pytest.raises(tg.DivergenceError, match="best ones, from epoch 1"):
        settings = {"validation": ([1.0], [1.0]), "patience": 999, "epochs": 999}
        tg.fit(lambda x: w * x, [1.0], [1.0], optim.SGD([w], 50.0), **settings)
    assert w.item() == 100
