"""Several latent values a row: their covariance, and the likelihoods that take them."""

import dense
import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS, close
from scipy import integrate, special, stats

import pyro_mtgp as mt

X, task, y = problems.rows()
NEW, TASKS = X[:5] + 0.3, np.array([[0, 1], [2, 0], [1, 1], [2, 1], [0, 2]])


def own_blocks(covariance, C):
    return np.stack([covariance[i : i + C, i : i + C] for i in range(0, len(covariance), C)])


def fitted(kernel, coupled):
    gp = mt.SparseGP("f", KERNELS[kernel](), X[:4], mean=[0.1, -0.2, 0.3])
    gp.posterior(gp.guide, coupled=coupled)
    problems.jiggle()
    return gp.posterior(gp.guide, coupled=coupled)


@pytest.mark.parametrize("coupled", [True, False])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_matrix_of_tasks_has_the_dense_moments(kernel, coupled):
    f = fitted(kernel, coupled)
    m, L, Z = (value.detach().numpy() for value in (f.m, f.L, f.inducing))
    mean, covariance = dense.conditional(problems.terms(), Z, NEW.repeat(2, 0), TASKS.ravel(), m.ravel(), L @ L.T)
    F = f(NEW, TASKS)
    close(F.mean, mean.reshape(5, 2) + problems.stored()["f.mean.constant"][TASKS], 1e-7)
    close(F.row_covariance, own_blocks(covariance, 2), 1e-7)
    close(F.covariance, covariance, 1e-7)


@pytest.mark.parametrize("kind", ["sampled", "exact", "collapsed"])
def test_every_kind_of_f_takes_a_matrix_of_tasks(kind):
    kernel = KERNELS["lmc"]()
    gp = mt.GP("f", kernel) if kind == "exact" else mt.CollapsedGP("f", kernel, X[:4])
    f = mt.SparseGP("f", kernel, X[:4])() if kind == "sampled" else gp.condition(X, task, y, noise=0.2)
    F, flat = f(NEW, TASKS), f(NEW.repeat(2, 0), TASKS.ravel())
    close(F.mean.flatten(), flat.mean.detach())
    close(F.row_covariance, own_blocks(flat.covariance.detach().numpy(), 2))


def test_separate_arguments_keep_their_correlation_at_any_inputs():
    f, g = fitted("lmc", True), mt.SparseGP("g", mt.Matern32(), X[:3])()
    for other in (NEW, NEW[::-1] + 0.1):
        joint = f(np.stack([NEW, other], 1).reshape(10, 2), TASKS.ravel()).covariance.detach().numpy()
        a, b = 2 * f(NEW, TASKS[:, 0]) + g(NEW), f(other, TASKS[:, 1])
        d = mt.Expected(lambda a, b: dist.Normal(a - b, 0.5), a, b)
        spread = own_blocks(joint, 2) @ [2, -1] @ [2, -1] + g(NEW).variance.detach().numpy()
        close(d.variance, spread + 0.25, 1e-6)
        close(d.log_prob(y[:5]), stats.norm.logpdf(y[:5], (a.mean - b.mean).detach(), 0.5) - 2 * spread, 1e-6)


def row(mean, root):
    """One row of latent values with this mean and covariance root."""
    kernel = mt.ICM(mt.Matern52(mt.fixed(1.0), mt.fixed(1.0)), len(mean), W=mt.fixed(root), diagonal=None)
    return mt.SparseGP("row", kernel, mt.fixed([[-1e3]]))()([0.0], [list(range(len(mean)))]) + mean


def random_row(C, sd, seed):
    rng = np.random.default_rng(seed)
    return (1 + sd) * rng.normal(size=C), sd * (np.eye(C) + 0.4 * rng.normal(size=(C, C)))


@pytest.mark.parametrize("sd", [0.01, 0.5, 2.0, 10.0])
def test_softmax_of_three_classes_matches_adaptive_integration(sd):
    mean, root = random_row(3, sd, seed=1)
    gaps = root[1:] - root[0]
    L, d = np.linalg.cholesky(gaps @ gaps.T), mt.Softmax(row(mean, root))

    def integrand(x):
        log_p = special.log_softmax(np.pad(mean[1:] - mean[0] + x @ L.T, [(0, 0), (1, 0)]), 1)
        return np.hstack([log_p, np.exp(log_p)]) * stats.norm.pdf(x).prod(1)[:, None]

    want = integrate.cubature(integrand, [-8, -8], [8, 8], atol=1e-8).estimate
    tolerance = 1e-6 if sd < 1 else 1e-3 * sd
    np.testing.assert_allclose(d.log_prob(torch.arange(3)[:, None])[:, 0].detach(), want[:3], atol=tolerance)
    np.testing.assert_allclose(d.probabilities[0].detach(), want[3:], atol=tolerance)


@pytest.mark.parametrize("sd", [0.1, 1.0, 5.0])
@pytest.mark.parametrize("C", [2, 4, 7])
def test_softmax_of_any_size_matches_a_long_quasi_random_run(C, sd):
    mean, root = random_row(C, sd, seed=C)
    log_p = special.log_softmax(mean + stats.qmc.MultivariateNormalQMC(np.zeros(C), seed=0).random(2**17) @ root.T, 1)
    F, labels = row(mean, root), torch.arange(C)[:, None]
    for d in (mt.Softmax(F), mt.Expected(lambda F: dist.Categorical(logits=F), F)):
        np.testing.assert_allclose(d.log_prob(labels)[:, 0].detach(), log_p.mean(0), atol=0.02 * min(sd, sd**2))
        np.testing.assert_allclose(d.mean[0].detach(), np.exp(log_p).mean(0), atol=0.01 * min(sd, 2))
        close(d.log_predictive(labels).exp().sum(), 1.0)


@pytest.mark.parametrize("sd", [0.05, 1.0, 30.0])
@pytest.mark.parametrize("C", [2, 3, 4, 7])
def test_robust_max_matches_scipys_orthant_probabilities(C, sd):
    mean, root = random_row(C, sd, seed=C)
    largest = []
    for c in range(C):
        gaps = np.delete(np.eye(C), c, 0) - np.eye(C)[c]
        largest.append(
            stats.multivariate_normal(gaps @ mean, gaps @ root @ root.T @ gaps.T, seed=0).cdf(np.zeros(C - 1))
        )
    d, P, wrong = mt.RobustMax(row(mean, root), 0.05), np.array(largest), 0.05 / (C - 1)
    labels, tolerance = torch.arange(C)[:, None], 1e-5 if C < 3 else 1e-3 if C == 3 else 1e-2
    want = P * np.log(0.95) + (1 - P) * np.log(wrong)
    np.testing.assert_allclose(d.log_prob(labels)[:, 0].detach(), want, atol=5 * tolerance)
    np.testing.assert_allclose(d.probabilities[0].detach(), 0.95 * P + wrong * (1 - P), atol=tolerance)
    close(d.log_predictive(labels).exp().sum(), 1.0)


@pytest.mark.parametrize("likelihood", [mt.Softmax, lambda F: mt.RobustMax(F, 0.1)])
def test_class_draws_and_gradients(likelihood):
    mean, root = (torch.tensor(x, requires_grad=True) for x in random_row(4, 1.0, seed=0))
    assert torch.autograd.gradcheck(lambda *moments: likelihood(row(*moments)).log_prob([2]), (mean, root))
    d = likelihood(row(mean, root))
    for draws in (d.sample((20_000,)), d.sample_jointly(20_000)):
        close(draws[:, 0].bincount() / 20_000, d.probabilities[0].detach(), 0.015)


@pytest.mark.parametrize("sd", [0.05, 0.7, 2.0])
def test_input_dependent_noise_matches_adaptive_integration(sd):
    mean, root = random_row(2, sd, seed=3)
    d, values = mt.Heteroscedastic(row(mean, root)), torch.tensor([[-1.0], [0.4], [6.0]]).double()

    def integrand(x):
        f, g = (mean + x @ root.T).T[:, :, None]
        given = stats.norm(f, np.exp(g / 2))
        parts = [given.logpdf(values.T), given.pdf(values.T), given.cdf(values.T), (f - mean[0]) ** 2 + np.exp(g)]
        return np.hstack(parts) * stats.norm.pdf(x).prod(1)[:, None]

    want = integrate.cubature(integrand, [-10, -10], [10, 10], rtol=1e-6, atol=1e-7).estimate
    got = torch.cat([d.log_prob(values), d.log_predictive(values).exp(), d.cdf(values), d.variance[None]])
    close(got[:, 0], want, 1e-4)
    by_hand = mt.Expected(lambda f, g: dist.Normal(f, (g / 2).exp()), *row(mean, root).columns)
    close(by_hand.log_prob(values)[:, 0], want[:3], 1e-3)
    close((d.sample((40_000,)) <= d.icdf(values.new_tensor(0.8))).double().mean(), 0.8, 0.01)


def softmax_model(gp):
    classes, labels = torch.arange(3).expand(len(X), 3), torch.tensor(task)

    def model(observe=True):
        f = gp()
        with pyro.plate("data", len(X)):
            pyro.sample("y", mt.Softmax(f(X, classes)), obs=labels if observe else None)

    return model


def test_stock_pyro_takes_a_matrix_of_tasks():
    model = softmax_model(mt.SparseGP("f", mt.ICM(mt.Matern52(dist.LogNormal(0.0, 1.0)), 3), X[:4]))
    guide = mt.AutoSVGP(model)
    loss = pyro.infer.Trace_ELBO().loss(model, guide)
    close(
        pyro.infer.Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1).loss(model, guide), loss
    )
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model, max_tree_depth=3), 4, disable_progbar=True)
    mcmc.run()
    for parallel in (False, True):
        for source in ({"posterior_samples": mcmc.get_samples()}, {"guide": guide, "num_samples": 4}):
            assert pyro.infer.Predictive(model, **source, parallel=parallel)(observe=False)["y"].shape == (4, len(X))
