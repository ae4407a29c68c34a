import numpy as np
import pyro.distributions as dist
import pytest
import torch
from problems import close
from scipy import integrate, special, stats

import pyro_mtgp as mt

MEAN, VARIANCE = np.array([-2.0, 0.3, 1.5, 0.0]), np.array([0.2, 1.0, 2.0, 0.01])
CUTS = torch.tensor([-0.5, 1.0]).double()
CASES = {
    "gaussian": (lambda f: mt.Gaussian(f, 0.3), lambda y, f: stats.norm.logpdf(y, f, 0.3**0.5), [0.1, 2.0, -1.0, 0.0]),
    "probit": (mt.Probit, lambda y, f: special.log_ndtr((2 * y - 1) * f), [1.0, 0.0, 1.0, 1.0]),
    "poisson": (
        lambda f: mt.Expected(lambda f: dist.Poisson(f.exp()), f),
        lambda y, f: stats.poisson.logpmf(y, np.exp(f)),
        [0.0, 3.0, 40.0, 1.0],
    ),
    "ordinal": (
        lambda f: mt.Expected(lambda f: dist.OrderedLogistic(f, CUTS), f),
        lambda y, f: np.log(np.diff([0, *special.expit(CUTS.numpy() - f), 1])[int(y)]),
        [0.0, 2.0, 1.0, 1.0],
    ),
}
every_case = pytest.mark.parametrize(("likelihood", "log_density", "y"), CASES.values(), ids=CASES)


def latent():
    """Far from Z, where f has its prior moments."""
    f = mt.SparseGP("f", mt.Matern52(), inducing=[[1e3]])()(np.arange(4))
    return np.sqrt(VARIANCE) * f + MEAN


def expect(fn, i):
    return integrate.quad(lambda e: fn(MEAN[i] + VARIANCE[i] ** 0.5 * e) * stats.norm.pdf(e), -9, 9, points=[0, 1.5])[0]


@every_case
def test_both_expectations_match_adaptive_integration(likelihood, log_density, y):
    d, observed = likelihood(latent()), torch.tensor(y).double()
    close(d.log_prob(observed), [expect(lambda f, i=i: log_density(y[i], f), i) for i in range(4)], 1e-6)
    close(
        d.log_predictive(observed),
        [np.log(expect(lambda f, i=i: np.exp(log_density(y[i], f)), i)) for i in range(4)],
        1e-5,
    )
    close(d.log_prob(observed.expand(3, 4))[2], d.log_prob(observed).detach())


@pytest.mark.parametrize("name", ["gaussian", "probit", "poisson"])
def test_draws_have_the_stated_moments(name):
    d = CASES[name][0](latent())
    draws = d.sample((200_000,))
    np.testing.assert_allclose(draws.mean(0), d.mean.detach(), rtol=0.02, atol=0.01)
    np.testing.assert_allclose(draws.var(0), d.variance.detach(), rtol=0.15 if name == "poisson" else 0.03)


def test_a_distribution_with_an_event_dimension():
    d = mt.Expected(lambda f: dist.Normal(torch.stack([f, -f], -1), 0.5).to_event(1), latent())
    y = torch.randn(4, 2).double()
    close(
        d.log_prob(y),
        (mt.Gaussian(latent(), 0.25).log_prob(y[:, 0]) + mt.Gaussian(-latent(), 0.25).log_prob(y[:, 1])).detach(),
    )


def test_noise_follows_tasks_or_rows():
    f = mt.SparseGP("f", mt.ICM(mt.Matern52(), 3), inducing=[[0.0]])()
    noise = torch.tensor([0.1, 0.2, 0.4]).double()
    four, three = f(np.arange(4), [2, 0, 0, 1]), f(np.arange(3), [2, 0, 1])
    for d, want in [
        (mt.Gaussian(four, noise), noise[[2, 0, 0, 1]]),
        (mt.Gaussian(four, noise[[0, 0, 1, 2]]), noise[[0, 0, 1, 2]]),
        (mt.Gaussian(three, noise, by="task"), noise[[2, 0, 1]]),
        (mt.Gaussian(three, noise, by="row"), noise),
    ]:
        close(d.variance - d.f.variance, want)
