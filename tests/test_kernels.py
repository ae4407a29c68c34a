import dense
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import close

import pyro_mtgp as mt

SCALES = np.array([0.7, 1.1, 2.3])
matern, seasonal = dense.stationary("Matern32", 0.8, 1.5), dense.periodic(0.6, 1.2, 1.7)
PAIRS = {
    **{name: (getattr(mt, name)(SCALES, 1.4), dense.stationary(name, SCALES, 1.4)) for name in dense.PROFILES},
    "one lengthscale": (mt.Matern32(0.8, 1.5), matern),
    "linear": (mt.Linear(SCALES), dense.linear(SCALES)),
    "periodic": (mt.Periodic(0.6, 1.2, period=1.7), seasonal),
    "periods": (mt.Periodic(SCALES, 1.2, period=SCALES[::-1]), dense.periodic(SCALES, 1.2, SCALES[::-1])),
    "columns": (mt.Matern32(0.8, 1.5, columns=[2, 0]), lambda a, b: matern(a[:, [2, 0]], b[:, [2, 0]])),
    "sum of a product": (
        mt.Matern32(0.8, 1.5) * mt.Periodic(0.6, 1.2, period=1.7, columns=1) + mt.Linear(SCALES),
        lambda a, b: matern(a, b) * seasonal(a[:, [1]], b[:, [1]]) + dense.linear(SCALES)(a, b),
    ),
}
every_kernel = pytest.mark.parametrize(("kernel", "truth"), PAIRS.values(), ids=PAIRS)


@every_kernel
@given(seed=st.integers(0, 1000), spread=st.sampled_from([0.01, 1.0, 300.0]))
def test_values_and_positive_definiteness(kernel, truth, seed, spread):
    rng = np.random.default_rng(seed)
    a, b = spread * rng.normal(size=(11, 3)), spread * rng.normal(size=(6, 3))
    a[3], b[0], b[1] = a[2], a[0], a[1] + 0.3
    close(kernel(a, b), truth(a, b), 1e-9)
    K = kernel(a).numpy()
    close(kernel.diagonal(torch.tensor(a)), np.diag(K), 1e-12)
    assert np.linalg.eigvalsh(K).min() > -1e-10 * K.max()


@every_kernel
def test_random_features_have_the_kernel_as_their_covariance(kernel, truth):
    X = torch.randn(5, 3).double()
    phi = kernel.features(200_000, X)(X)
    K = truth(X.numpy(), X.numpy())
    np.testing.assert_allclose(phi @ phi.T / 200_000, K, atol=0.02 * K.max())


@pytest.mark.parametrize("name", dense.PROFILES)
def test_one_set_of_features_has_the_little_variance_that_dense_data_leave(name):
    X, new, k = np.linspace(-2, 2, 21)[:, None], np.linspace(-1.9, 1.9, 20)[:, None], dense.stationary(name, 1.0, 1.0)
    gain = np.linalg.solve(k(X, X) + 1e-6 * np.eye(21), k(X, new)).T
    want = 1 - (gain * k(new, X)).sum(1) - 1e-6 * (gain**2).sum(1)
    for _ in range(5):
        phi = getattr(mt, name)().features(1024, torch.tensor(X))
        left = phi(torch.tensor(new)).numpy() - gain @ phi(torch.tensor(X)).numpy()
        np.testing.assert_allclose((left**2).mean(1), want, rtol=0.3)


@pytest.mark.parametrize("name", [*dense.PROFILES, "periodic"])
def test_an_offset_costs_no_digits(name):
    kernel, X = PAIRS[name][0], torch.randint(-200, 200, (9, 3)).double() / 64
    close(kernel(X + 2**30), kernel(X), 1e-12)


def test_long_series_keep_their_neighbours_apart():
    x = np.array([[0.0], [1e7], [1e7 + 0.5]])
    close(mt.Matern12(1.0)(x), dense.stationary("Matern12", 1.0, 1.0)(x, x))


def test_values_are_learned_priors_are_sampled_and_fixed_values_are_held():
    kernel = mt.Matern52(dist.LogNormal(0.0, 1.0).expand([2]), mt.fixed(2.0)) + mt.Linear()
    gp = mt.SparseGP("f", mt.ICM(kernel, 3, rank=2, W=dist.Normal(0.0, 1.0)), inducing=torch.randn(4, 2))
    nodes = pyro.poutine.trace(gp).get_trace().nodes
    assert {name: (site["type"], tuple(site["value"].shape)) for name, site in nodes.items() if name[0] == "f"} == {
        "f.kernel.0.lengthscale": ("sample", (2,)),
        "f.kernel.1.variance": ("param", (2,)),
        "f.kernel.W": ("sample", (3, 2)),
        "f.kernel.diagonal": ("param", (3,)),
        "f.inducing": ("param", (4, 2)),
        "f.u": ("sample", (20,)),
    }


def prior_covariance(kernel, X, task):
    marginal = mt.GP("g", kernel).marginal(X, task, noise=1.0)
    return marginal.prior.covariance(torch.tensor(X), torch.tensor(task)).detach()


def test_multitask_kernels_add_and_multiply_by_input_kernels():
    rng = np.random.default_rng(0)
    X, task, W = rng.normal(size=(8, 3)), rng.integers(4, size=8), rng.normal(size=(2, 4, 1))
    k, linear = PAIRS["one lengthscale"][0], PAIRS["linear"]
    kernel = linear[0] * (mt.LMC([k, PAIRS["periodic"][0]], 4, W=W, diagonal=None) + mt.Independent(k, 4))
    want = dense.covariance([(W[0], matern), (W[1], seasonal), (np.eye(4), matern)], X, task) * linear[1](X, X)
    close(prior_covariance(kernel, X, task), want)


def test_the_forms_of_b_agree():
    rng = np.random.default_rng(1)
    X, task, W, diagonal = rng.normal(size=(8, 3)), np.arange(8) % 3, rng.normal(size=(3, 2)), np.array([0.2, 0.5, 0.1])
    C, k = np.linalg.cholesky(W @ W.T + np.diag(diagonal)), PAIRS["one lengthscale"][0]
    want = dense.covariance([(C, matern)], X, task)
    for kernel in (
        mt.ICM(k, 3, W=W, diagonal=diagonal),
        mt.ICM(k, 3, cholesky=C),
        mt.LMC([k], 3, W=[W], diagonal=diagonal),
    ):
        close(prior_covariance(kernel, X, task), want)
    scaled = mt.ICM(k, 3, cholesky=True, scale=diagonal)
    close(prior_covariance(scaled, X, task), dense.covariance([(np.diag(diagonal), matern)], X, task))


@pytest.mark.parametrize("kind", [mt.LKJCholesky, dist.LKJCholesky])
def test_lkj_draws_have_the_right_spread(kind):
    factors = mt.ICM(mt.Matern52(), 4, cholesky=kind(4, torch.tensor(1.5))).hypers["cholesky"].prior.sample((40_000,))
    correlations = (factors @ factors.mT)[:, *np.tril_indices(4, -1)]
    np.testing.assert_allclose(correlations.var(0), 1 / (2 * 1.5 + 4 - 1), rtol=0.03)
