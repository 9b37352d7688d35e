"""Categorical and Normal, against closed forms."""

import numpy as np
import pytest
from scipy import stats

import tinygrad_rl as tg
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn.distributions import Categorical, Normal, kl_divergence

P = np.array([[0.2, 0.0, 0.8], [0.5, 0.25, 0.25]])


def test_classes_are_drawn_as_often_as_their_probabilities_say():
    draws = Categorical(3 * P).sample((20_000,), rng=0)
    np.testing.assert_allclose((draws[..., None] == range(3)).mean(0), P, atol=0.01)
    assert not (draws[:, 0] == 1).any()


def test_a_masked_class_gives_no_nan_and_gets_no_gradient():
    logits = tg.Parameter([np.log(0.2), -np.inf, np.log(0.8)])
    policy = Categorical(logits=logits)
    divergence = kl_divergence(policy, Categorical(P[1]))
    assert policy.entropy().item() == pytest.approx(stats.entropy(P[0]))
    assert divergence.item() == pytest.approx(stats.entropy(*P))
    policy.log_prob(0).backward()
    np.testing.assert_allclose(logits.grad, [0.8, 0, -0.8])
    (policy.entropy() + divergence).backward()
    assert np.isfinite(logits.grad).all()
    assert logits.grad[1] == 0


def test_a_normal_has_the_published_density_entropy_and_divergence():
    ours, theirs, x = Normal([0.5, -1.0], 2.0), stats.norm([0.5, -1.0], 2.0), [[1, 2], [0, -9]]
    np.testing.assert_allclose(ours.log_prob(x).data, theirs.logpdf(x))
    np.testing.assert_allclose(ours.cdf(x).data, theirs.cdf(x))
    np.testing.assert_allclose(ours.entropy().data, theirs.entropy())
    assert kl_divergence(Normal(1, 2), Normal(0, 1)).item() == pytest.approx(2 - np.log(2))
    draws = ours.sample((20_000,), rng=0)
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [[0.5, -1], [2, 2]], atol=0.05)


def objective(x, rng):
    choice, normal = Categorical(x), Normal(x[0], x[1])
    chosen = choice.log_prob(choice.sample(rng=rng)) * choice.entropy()
    return chosen.sum() + (normal.log_prob(normal.rsample(rng=rng) ** 2) * normal.entropy()).sum()


def test_gradients_match_finite_differences_and_float32_stays():
    tg.check_grad(lambda x: objective(x, 0), P + 0.3, order=2)
    assert objective((P + 0.3).astype(np.float32), 0).dtype == np.float32


def test_each_example_of_a_vmap_draws_for_itself():
    noise = tg.vmap(lambda loc: Normal(loc, 1.0).sample(rng=0))(np.zeros(5000))
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert set(tg.vmap(lambda p: Categorical(p).sample(rng=0))(np.ones((50, 3)))) == {0, 1, 2}


def test_a_compiled_step_draws_what_the_eager_one_does():
    def run(wrap):
        rng = np.random.default_rng(0)
        step = wrap(lambda x: objective(x, rng))
        return [step(P + 0.3).item() for _ in range(4)]

    np.testing.assert_allclose(run(tg.jit), run(lambda f: f))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Categorical([1.0, -2.0]), "logits="),
        (lambda: Categorical([0.0, 0.0]), "sum above 0"),
        (lambda: Categorical(logits=[-np.inf, -np.inf]), "finite"),
        (lambda: Categorical(logits=[np.nan, 0.0]), "finite"),
        (lambda: Categorical(P).log_prob([0, 3]), "from 0 to 2"),
        (lambda: Categorical(P).log_prob([[0], [1]]), "one value for each"),
        (lambda: Categorical(P).sample(np.random.default_rng(0)), "rng=rng"),
        (lambda: Normal(0.0, -1.0), "above 0"),
        (lambda: Normal(np.zeros((4, 1)), 1.0).log_prob(np.zeros(4)), "one value for each"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_under_vmap_each_example_draws_from_a_distribution_that_all_share():
    rng = np.random.default_rng(0)
    draws = tg.vmap(lambda x: x + Normal(0.0, 1.0).sample(rng=rng))(np.zeros(999))
    assert draws.std() == pytest.approx(1, 0.1)
