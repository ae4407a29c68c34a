"""Likelihoods of one latent value a row, against SciPy's densities and adaptive integration."""

from itertools import pairwise, product

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import close, latent
from scipy import integrate, special, stats

import pyro_mtgp as mt

CUTS = np.array([-0.5, 1.0, 4.0])


def poisson(y, f):
    return y * (f + np.log(2.5)) - 2.5 * np.exp(np.minimum(f, 600)) - special.gammaln(y + 1)


def negative_binomial(y, f):
    odds = f + np.log(2.5 / 3)
    return np.log(special.comb(y + 2, y)) + y * special.log_expit(odds) + 3 * special.log_expit(-odds)


def binomial(y, f):
    return np.log(special.comb(20, y)) + y * special.log_expit(f) + (20 - y) * special.log_expit(-f)


def ordinal(y, f):
    low, high = np.array([-np.inf, *CUTS, np.inf])[int(y) : int(y) + 2] - f
    sign = 1 if y == 0 or (y < 3 and f > 0) else -1  # the difference is taken in the tail that keeps its digits
    small, large = sorted(special.log_expit([sign * low, sign * high]))
    return large + np.log(-np.expm1(small - large))


def logit(y, f):
    return special.log_expit((2 * y - 1) * f)


def student(y, f):
    return (
        special.gammaln(2) - special.gammaln(1.5) - np.log(0.2 * (3 * np.pi) ** 0.5) - 2 * np.log1p((y - f) ** 2 / 0.12)
    )


def by_quadrature(fn):
    return lambda f: mt.Expected(fn, f)


CASES = {
    "gaussian": (
        lambda f: mt.Gaussian(f, 0.3),
        lambda y, f: -((y - f) ** 2 / 0.3 + np.log(0.6 * np.pi)) / 2,
        [0.1, -9],
    ),
    "student": (lambda f: mt.StudentT(f, 3, 0.2), student, [0.1, -9]),
    "probit": (mt.Probit, lambda y, f: special.log_ndtr((2 * y - 1) * f), [0, 1]),
    "logit": (mt.Logit, logit, [0, 1]),
    "poisson": (lambda f: mt.Poisson(f, 2.5), poisson, [0, 3, 400]),
    "negative binomial": (lambda f: mt.NegativeBinomial(f, 3, 2.5), negative_binomial, [0, 3, 400]),
    "binomial": (lambda f: mt.Binomial(f, 20), binomial, [0, 7, 20]),
    "ordinal": (lambda f: mt.Ordinal(f, CUTS), ordinal, [0, 1, 2, 3]),
    "any: logit": (by_quadrature(lambda f: dist.Bernoulli(logits=f)), logit, [0, 1]),
    "any: student": (by_quadrature(lambda f: dist.StudentT(f.new_tensor(3.0), f, 0.2)), student, [0.1, -9]),
    "any: laplace": (by_quadrature(lambda f: dist.Laplace(f, 0.5)), lambda y, f: -2 * abs(y - f), [0.1]),
}
BUILT_IN = [name for name in CASES if not name.startswith("any")]
MEAN, VARIANCE = np.array([-2.0, 0.3, 1.5, 0.0]), np.array([0.2, 1.0, 0.6, 0.01])


def adaptive(fn, mean, variance, y, peak=0.0):
    """∫ fn(f, log N(f)) df in standard units, in pieces around the Gaussian, the integrand's peak and each knee."""
    sd = variance**0.5
    knees = (np.add.outer([0, y, np.log1p(abs(y)), *CUTS], [-30, -3, 0, 3, 30]).ravel() - mean) / sd
    ends = np.array([-12, -3, 0, 3, 12])
    edges = np.unique([*ends, *(peak + ends), *knees[(abs(knees) < 12) | (abs(knees - peak) < 12)]])

    def integrand(x):
        return fn(mean + sd * x, -(x**2 + np.log(2 * np.pi)) / 2)

    return sum(integrate.quad(integrand, a, b, epsabs=1e-12, epsrel=1e-10, limit=200)[0] for a, b in pairwise(edges))


def test_the_densities_used_as_truth_are_scipys():
    f = 0.7
    close(poisson(3, f), stats.poisson.logpmf(3, 2.5 * np.exp(f)))
    close(negative_binomial(4, f), stats.nbinom.logpmf(4, 3, 3 / (3 + 2.5 * np.exp(f))))
    close(binomial(7, f), stats.binom.logpmf(7, 20, special.expit(f)))
    close(student(2.0, f), stats.t.logpdf(2.0, 3, f, 0.2))
    close(np.exp([ordinal(y, f) for y in range(4)]), np.diff([0, *special.expit(CUTS - f), 1]))


@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")
@pytest.mark.parametrize("name", CASES)
def test_both_expectations_match_adaptive_integration_over_a_wide_range(name):
    likelihood, log_density, values = CASES[name]
    cases = list(product([-30.0, -2.0, 0.3, 8.0], [1e-6, 0.1, 2.0, 9.0, 100.0, 1e4], map(float, values)))
    mean, variance, y = map(np.array, zip(*cases, strict=True))
    d = likelihood(latent(mean, variance))
    expected, predictive = d.log_prob(y).tolist(), d.log_predictive(torch.tensor(y)).tolist()
    for (m, v, y), got, got_predictive in zip(cases, expected, predictive, strict=True):
        if name != "poisson" or v < 10:  # beyond that, E[exp f] comes from outside the range that is integrated
            want = adaptive(lambda f, log_normal, y=y: log_density(y, f) * np.exp(log_normal), m, v, y)
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, err_msg=str((m, v, y)))
        x = np.sinh(np.linspace(-7, 7, 1401))
        heights = np.array([log_density(y, m + v**0.5 * e) for e in x]) - x**2 / 2
        peak, top = x[heights.argmax()], heights.max()
        mass = adaptive(lambda f, log_normal, y=y, top=top: np.exp(log_density(y, f) + log_normal - top), m, v, y, peak)
        want = top + np.log(mass)
        np.testing.assert_allclose(
            got_predictive, want, rtol=1e-7, atol=1e-5 if v < 1e3 else 5e-4, err_msg=str((m, v, y))
        )


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_batches_of_observations(name):
    likelihood, _, values = CASES[name]
    y = torch.tensor(np.resize(values, 4)).double()
    mean, variance = (torch.tensor(x, requires_grad=True) for x in (MEAN, np.array([0.05, 1.0, 6.0, 30.0])))
    assert torch.autograd.gradcheck(
        lambda *moments: likelihood(latent(*moments)).log_prob(y), (mean, variance), eps=1e-4, atol=1e-4
    )
    d = likelihood(latent(mean, variance))
    close(d.log_prob(y.expand(3, 4))[2], d.log_prob(y).detach())
    close(d.log_predictive(y.expand(3, 4))[2], d.log_predictive(y).detach())


def test_gradients_in_the_parameters():
    def log_prob(df, scale, concentration, cutpoints):
        f, y = latent(MEAN, 10 * VARIANCE), torch.tensor([0.0, 3.0, 1.0, 2.0])
        parts = mt.StudentT(f, df, scale), mt.NegativeBinomial(f, concentration), mt.Ordinal(f, cutpoints)
        return torch.stack([part.log_prob(y) for part in parts])

    values = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (3.0, 0.4, 2.0, CUTS)]
    assert torch.autograd.gradcheck(log_prob, values, eps=1e-4)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_predictive_density_normalises_and_gives_the_moments_and_the_cdf(name):
    d = CASES[name][0](latent(MEAN, VARIANCE))
    if d.support.is_discrete:
        y = torch.arange(3000.0).double()
        y, widths = y[d.support.check(y)][:, None], 1.0
    else:
        t = torch.linspace(-14, 14, 2801).double()[:, None]
        y, widths = t.sinh(), 0.01 * t.cosh()
    mass = (d.log_predictive(y).exp() * widths).detach()
    close(mass.sum(0), np.ones(4), 1e-6)
    close(d.mean, (mass * y).sum(0), 1e-4)
    close(d.variance, (mass * (y - d.mean.detach()) ** 2).sum(0), 1e-2 if "negative" in name else 2e-4)
    close(d.cdf(y[:1600]), (mass.cumsum(0) - (0 if d.support.is_discrete else mass / 2))[:1600], 2e-4)


@pytest.mark.parametrize("name", BUILT_IN)
@given(mean=st.floats(-5, 5), variance=st.floats(1e-4, 20), probability=st.floats(0.01, 0.99))
def test_a_quantile_is_the_least_value_that_reaches_its_probability(name, mean, variance, probability):
    d = CASES[name][0](latent(np.array([mean, 0.0]), np.array([variance, 1.0])))
    y = d.icdf(torch.tensor(probability, dtype=torch.float64))
    assert (d.cdf(y) >= probability - 1e-9).all()
    assert (d.cdf(y - (1 if d.support.is_discrete else 1e-4)) < probability).all()


@pytest.mark.parametrize("name", BUILT_IN)
def test_draws_follow_the_cdf(name):
    d = CASES[name][0](latent(MEAN, VARIANCE))
    draws = d.sample((40_000,))
    for probability in torch.tensor([0.1, 0.5, 0.9]).double():
        y = d.icdf(probability)
        close(d.cdf(y), (draws <= y).double().mean(0), 0.01)


def test_any_distribution_has_the_moments_of_its_closed_form():
    f = latent(MEAN, 8 * VARIANCE)
    for any_, closed in [
        (mt.Expected(lambda f: dist.Poisson(f.exp()), f), mt.Poisson(f)),
        (mt.Expected(lambda f: dist.Bernoulli(logits=3 * f), f), mt.Logit(3 * f)),
    ]:
        close(any_.mean, closed.mean.detach(), 1e-6)
        close(any_.variance, closed.variance.detach(), 1e-4)
    ordered = mt.Expected(lambda f: dist.OrderedLogistic(f, torch.tensor(CUTS)), f)
    close(ordered.mean, mt.Ordinal(f, CUTS).probabilities.detach(), 1e-6)


def test_a_distribution_with_an_event_dimension():
    f, y = latent(MEAN, VARIANCE), torch.randn(4, 2).double()
    d = mt.Expected(lambda f: dist.Normal(torch.stack([f, -f], -1), 0.5).to_event(1), f)
    close(d.log_prob(y), (mt.Gaussian(f, 0.25).log_prob(y[:, 0]) + mt.Gaussian(-f, 0.25).log_prob(y[:, 1])).detach())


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


def test_mixed_gives_each_row_its_own_tasks_likelihood():
    task, y = torch.tensor([2, 0, 1, 0, 2, 1, 1]), torch.tensor([0.3, 1, 4, 0, -1.2, 0, 2]).double()
    f = mt.SparseGP("f", mt.ICM(mt.Matern52(), 4), inducing=[[0.0]])()(np.arange(7) / 9, task)
    each = [mt.Probit, mt.Poisson, lambda f: mt.Gaussian(f, 0.3), mt.Logit]
    d = mt.Mixed(f, each)
    for t in range(3):
        alone, rows = each[t](f), task == t
        own = y.where(rows, 0.0)
        for method in ("log_prob", "log_predictive", "cdf"):
            close(getattr(d, method)(y)[rows], getattr(alone, method)(own)[rows].detach(), 1e-7)
        close(d.variance[rows], alone.variance[rows].detach())
    close(d.latent.covariance, f.covariance.detach())
    draws = d.sample_jointly(20_000)
    close(draws.mean(0), d.mean.detach(), 0.05)
    close(draws[:, [0, 4]].T.cov()[0, 1], f.covariance[0, 4].detach(), 0.05)
    with pytest.raises(ValueError, match=r"`obs` holds 0\.3"):
        d.log_prob(y.roll(1))


@pytest.mark.parametrize("name", CASES)
def test_a_latent_value_scaled_by_zero_has_finite_gradients(name):
    weight = torch.tensor([0.0, 1.0, 0.0, 2.0], dtype=torch.float64, requires_grad=True)
    log_prob = CASES[name][0](weight * latent(MEAN, VARIANCE)).log_prob(torch.ones(4))
    assert torch.autograd.grad(log_prob.sum(), weight)[0].abs().max() < 1e3


@pytest.mark.parametrize("name", ["poisson", "negative binomial"])
def test_draws_of_a_very_uncertain_count_do_not_overflow(name):
    assert CASES[name][0](latent(MEAN, 1e4 * VARIANCE)).sample((500,)).min() >= 0
