"""EP and mean field, against dense versions, brute force and NUTS."""

import dense
import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS, close, sparse_model
from pyro import poutine
from scipy import stats

import pyro_mtgp as mt
from pyro_mtgp.inference import propagation
from pyro_mtgp.inference.integrated import Integrated

METHODS = ["svi", "mean_field", "ep"]
X, task, y = problems.rows(inputs=4)
labels, sign = 1.0 * (y > 0), np.sign(y)


def dense_ep(K, offset):
    """A site at a time: the log evidence, and the sites' means and variances."""
    n = len(K)
    tau, nu, cavities = np.zeros(n), np.zeros(n), np.zeros((3, n))
    for i in list(range(n)) * 40:
        S = np.linalg.solve(np.eye(n) + K * tau, K)
        v = 1 / (1 / S[i, i] - tau[i])
        m = v * ((S @ nu)[i] / S[i, i] - nu[i])
        z = sign[i] * (m + offset[i]) / np.sqrt(1 + v)
        ratio = stats.norm.pdf(z) / stats.norm.cdf(z)
        tilted_m, tilted_v = m + sign[i] * v * ratio / np.sqrt(1 + v), v - v**2 * ratio * (z + ratio) / (1 + v)
        tau[i], nu[i], cavities[:, i] = 1 / tilted_v - 1 / v, tilted_m / tilted_v - m / v, (m, v, z)
    m, v, z = cavities
    scales = stats.norm.logcdf(z) - stats.norm.logpdf(m, nu / tau, np.sqrt(v + 1 / tau))
    return dense.log_normal(nu / tau, K + np.diag(1 / tau)) + scales.sum(), nu / tau, 1 / tau


def dense_mean_field(Q, gap, offset):
    """Updates each truncated Gaussian in turn: the bound, and the means and variances of g less the offset."""
    P, g = np.linalg.inv(Q + np.eye(len(Q))), np.zeros(len(Q))
    sd, centre = np.diag(P) ** -0.5, np.zeros(len(Q))
    for i in list(range(len(Q))) * 150:
        centre[i] = offset[i] + g[i] - P[i] @ g / P[i, i]
        z = sign[i] * centre[i] / sd[i]
        g[i] = (
            centre[i] + sign[i] * sd[i] * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / dense.special.ndtr(z) - offset[i]
        )
    q = stats.truncnorm(-sign * centre / sd, 40, sign * centre, sd)
    bound = dense.log_normal(g, Q + np.eye(len(Q))) - np.diag(P) @ q.var() / 2 + q.entropy().sum() - gap.sum() / 2
    return bound, g, q.var()


def integrated(kernel, Z, method, **options):
    model = sparse_model(mt.SparseGP("f", kernel, Z, **options), X, task, labels, mt.Probit)
    return Integrated(model, poutine.trace(model).get_trace(), method)


def truth(method):
    """The objective, and the mean and covariance of u, at the stored values."""
    terms, values = problems.terms(), problems.stored()
    (Kuu, Kfu), offset = dense.inducing(terms, values["f.inducing"], X, task), values["f.mean.constant"][task]
    Q = Kfu @ np.linalg.solve(Kuu, Kfu.T)
    gap = np.diag(dense.covariance(terms, X, task) - Q)
    if method == "ep":
        objective, g, noise = dense_ep(Q + np.diag(gap), offset)
        noise, spread = noise + gap, np.zeros(len(X))
    else:
        (objective, g, spread), noise = dense_mean_field(Q, gap, offset), np.ones(len(X))
    gain = np.linalg.solve(Q + np.diag(noise), Kfu).T
    return objective, gain @ g, Kuu - gain @ Kfu + (gain * spread) @ gain.T, np.linalg.cholesky(Kuu)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_objective_and_posterior_equal_dense_algebra(kernel, method):
    model = integrated(KERNELS[kernel](), X[:5], method, mean=[0.3, -0.2, 0.1])
    problems.jiggle()
    with torch.no_grad():
        (objective, q), (want, m, S, Lz) = model.posterior(), truth(method)
    close(objective, want, 1e-7)
    close(Lz @ q.loc.numpy(), m, 1e-5)
    close(Lz @ q.covariance_matrix.numpy() @ Lz.T, S, 1e-5)
    if kernel in ("independent", "lmc"):
        problems.assert_gradients(poutine.trace(model).get_trace().log_prob_sum(), lambda: truth(method)[0], 1e-4)


def held(variance=2.0):
    return mt.ICM(mt.Matern52(mt.fixed(2.0), mt.fixed(variance)), 3, W=mt.fixed(W), diagonal=mt.fixed(0.3))


W = np.array([[0.9], [0.7], [-0.6]])


def held_terms(variance=2.0):
    return [(np.hstack([W, 0.3**0.5 * np.eye(3)]), dense.stationary("Matern52", 2.0, variance))]


def fit(method, Z, variance=2.0):
    gp = mt.SparseGP("f", held(variance), mt.fixed(Z))

    def model(X, task, y=None):
        f = gp()
        with pyro.plate("data", len(X)):
            pyro.sample("y", mt.Probit(f(X, task)), obs=y)

    return mt.fit(model, X, task, labels, method=method, progress=False)


def test_ep_at_the_training_inputs_is_dense_ep():
    K, posterior = dense.covariance(held_terms(), X, task), fit("ep", X)
    evidence, means, variances = dense_ep(K, np.zeros(len(X)))
    mean, covariance = dense.exact(held_terms(), X, task, means, variances, X + 0.4, task[::-1])
    p = posterior.predict(X + 0.4, task[::-1])
    close(posterior.objective, evidence, 1e-5)
    close(p.latent.mean, mean, 1e-4)
    close(p.latent.covariance, covariance, 1e-4)


@pytest.mark.parametrize("variance", [0.5, 10.0])
def test_both_bounds_lie_below_the_marginal_likelihood_and_ep_is_near_it(variance):
    K = dense.covariance(held_terms(variance), X, task) + np.eye(len(X))
    exact = np.log(stats.multivariate_normal(cov=sign[:, None] * K * sign, seed=0, abseps=1e-8).cdf(np.zeros(len(X))))
    for Z in (X[:3], X):
        assert fit("mean_field", Z, variance).objective < fit("svi", Z, variance).objective < exact
    assert exact - 0.05 * variance < fit("svi", X, variance).objective
    close(fit("ep", X, variance).objective, exact, 0.005)


def test_all_three_predict_as_a_long_nuts_run_does():
    posteriors = {method: fit(method, X) for method in METHODS}
    best = posteriors["svi"]
    nuts = mt.sample(best.model, X, task, labels, init=best, chains=1, warmup=100, draws=800, progress=False)
    want = nuts.predict(X + 0.4, task).mean
    assert want.std() > 0.1
    for method, posterior in posteriors.items():
        np.testing.assert_allclose(posterior.predict(X + 0.4, task).mean, want, atol=0.03, err_msg=method)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_the_kernel_and_z_and_returns_the_same_kind_of_posterior(method):
    rng = np.random.default_rng(0)
    x, which = rng.uniform(-3, 3, 400), rng.choice(["a", "b"], 400)
    chance = stats.norm.cdf(2 * np.sin(2 * x) * np.where(which == "a", 1, -1))
    model = mt.MultitaskGP(
        x, np.where(rng.random(400) < chance, "yes", "no"), which, likelihood="bernoulli", inducing=8
    )
    posterior = mt.fit(model, method=method, progress=False)
    assert np.abs(posterior.predict(x, which).mean.numpy() - chance).mean() < 0.07
    assert posterior.task_correlation()[0, 1] < -0.8
    assert not posterior.values["f.inducing"].allclose(model.inducing.value, atol=0.01)
    assert len(posterior.summary()) and posterior.to_arviz(5).posterior["f.u"].shape[:2] == (1, 5)
    assert mt.sample(model, init=posterior, chains=1, warmup=0, draws=1, max_tree_depth=1, progress=False).draws


def test_ep_says_when_it_has_not_converged(monkeypatch):
    monkeypatch.setattr(propagation, "MAX_SWEEPS", 1)
    with pytest.warns(UserWarning, match="Expectation propagation had not converged"):
        fit("ep", X)


@pytest.mark.parametrize("method", METHODS[1:])
def test_what_they_cannot_serve_is_refused(method):
    gp = mt.SparseGP("f", held(), X[:4])
    table = mt.MultitaskGP(X, labels, likelihood="bernoulli")
    for message, model, options in [
        ("all rows at once", table, {"batch_size": 5}),
        ("all rows at once", sparse_model(gp, X, task, labels, mt.Probit, batch_size=5), {}),
        ('likelihood="bernoulli"', mt.MultitaskGP(X, y), {}),
        ('likelihood="bernoulli"', mt.MultitaskGP(X, labels, likelihood="logit"), {}),
        (
            "observes Expected",
            sparse_model(gp, X, task, y, lambda f: mt.Expected(lambda f: dist.Normal(f, 1.0), f)),
            {},
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            mt.fit(model, method=method, progress=False, **options)
