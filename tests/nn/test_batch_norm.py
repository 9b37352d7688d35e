"""Batch normalisation in training, where it has state and mixes examples."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim
from tinygrad_rl.errors import ShapeError

X = np.random.default_rng(0).normal(2, 3, (6, 3))


def network(momentum=0.1):
    norm = nn.BatchNorm1d(4, momentum=momentum, dtype=np.float64)
    return nn.Sequential(nn.Linear(3, 4, False, dtype=np.float64, rng=0), norm, nn.Tanh())


def test_running_statistics_move_towards_the_mean_and_the_unbiased_variance():
    norm = nn.BatchNorm1d(3, dtype=np.float64)
    np.testing.assert_allclose(norm(X).data, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))
    mean, variance = 0.1 * X.mean(0), 0.9 + 0.1 * X.var(0, ddof=1)
    np.testing.assert_allclose(norm.eval()(X[0]).data, (X[0] - mean) / np.sqrt(variance + 1e-5))
    assert norm.num_batches_tracked.item() == 1


def test_with_no_momentum_all_batches_count_alike():
    norm = nn.BatchNorm1d(3, momentum=None, dtype=np.float64)
    for batch in np.split(X, 3):
        norm(batch)
    np.testing.assert_allclose(norm.running_mean.data, X.mean(0))


def test_gradients_pass_through_the_statistics_and_looking_leaves_the_buffers():
    net = network()
    tg.check_grad(lambda: net(X) ** 3, wrt=net.parameters(), order=2)
    tg.diagnose(lambda: net(X).var())
    assert net[1].num_batches_tracked.item() == 0
    assert not net[1].running_mean.data.any()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_compiled_step_keeps_the_same_statistics_and_follows_eval(momentum):
    def learn(wrap):
        net = network(momentum)
        opt = optim.SGD(net.parameters(), lr=0.1)
        step = wrap(lambda x: opt.minimize(np.sin(net(x)).sum()))
        for k in range(5):
            net.train(k != 3)
            step(X + k)
        return net.state_dict()

    compiled, eager = learn(tg.jit), learn(lambda f: f)
    assert compiled["1.num_batches_tracked"] == 4
    for key, value in eager.items():
        np.testing.assert_allclose(compiled[key], value, atol=1e-12)


def test_a_checkpoint_holds_the_statistics(tmp_path):
    net = network()
    net(X)
    tg.save(net, tmp_path / "net")
    twin = tg.load(tmp_path / "net", into=network())
    np.testing.assert_array_equal(twin.eval()(X).data, net.eval()(X).data)


@pytest.mark.parametrize(
    ("x", "message"), [(X[:1], "eval"), (X[0], "eval"), (X.T, "3 channels"), (1.0, "3 channels")]
)
def test_a_batch_that_does_not_fit_is_refused_and_not_counted(x, message):
    norm = nn.BatchNorm1d(3)
    with pytest.raises(ShapeError, match=message):
        norm(x)
    assert norm.num_batches_tracked.item() == 0


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("ends", [[5], [4, 9], [4, 8, 13], [4, 8, 10]])
def test_fit_puts_one_example_that_is_left_over_in_the_batch_before_it(ends, jit):
    x = np.random.default_rng(0).normal(size=(ends[-1], 2))
    fitted, by_hand = (nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2, rng=0)) for _ in range(2))
    opt = optim.SGD(by_hand.parameters(), lr=0.1)
    for batch in np.split(x, ends[:-1]) * 2:
        opt.minimize(nn.mse_loss(by_hand(batch), batch**2))
    opt = optim.SGD(fitted.parameters(), lr=0.1)
    tg.fit(fitted, x, x**2, opt, batch_size=4, epochs=2, shuffle=False, jit=jit)
    np.testing.assert_allclose(fitted.eval()(x).data, by_hand.eval()(x).data, atol=1e-5)
