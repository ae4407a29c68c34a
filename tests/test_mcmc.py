import dense
import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS, close, sparse_model
from pyro import infer
from pyro.ops.stats import effective_sample_size
from scipy import stats

import pyro_mtgp as mt

NOISE = np.array([0.4, 0.3, 0.6])
WIDE = dist.LogNormal(torch.tensor(0.0).double(), 0.5)


def potential(model):
    nuts = infer.NUTS(model)
    nuts.setup(0)
    return nuts.potential_fn, {
        name: (0.5 * torch.randn_like(z)).requires_grad_() for name, z in nuts.initial_params.items()
    }


def assert_potential(model, log_density):
    """`log_density` takes the unconstrained point, and includes its Jacobian."""
    fn, point = potential(model)
    value, at = fn(point), {name: z.detach().numpy() for name, z in point.items()}
    close(-value, log_density(at), 1e-7)
    for name, grad in zip(point, torch.autograd.grad(value, list(point.values())), strict=True):
        step = 1e-5 * np.random.default_rng(0).normal(size=grad.shape)
        slope = log_density(at | {name: at[name] + step}) - log_density(at | {name: at[name] - step})
        np.testing.assert_allclose(-2 * (grad.numpy() * step).sum(), slope, rtol=1e-4)


def sampled_kernel():
    return mt.ICM(
        mt.Matern52(WIDE.expand([2]), mt.fixed(1.3)),
        3,
        rank=2,
        W=dist.Normal(torch.tensor(0.0).double(), 1.0),
        diagonal=WIDE,
    )


def sampled_terms(z):
    """The dense terms at an unconstrained point, and its log prior."""
    values = {name: value if name.endswith("W") else np.exp(value) for name, value in z.items()}
    prior = sum(
        stats.norm.logpdf(z[f"f.kernel.{name}"], 0, sd).sum()
        for name, sd in [("W", 1), ("lengthscale", 0.5), ("diagonal", 0.5)]
    )
    return problems.terms(values | {"f.kernel.variance": 1.3}), prior


@pytest.mark.parametrize("binary", [False, True])
def test_the_potential_is_the_free_form_density(binary):
    X, task, y = problems.rows("partly shared")
    y, Z = 1.0 * (y > 0) if binary else y, X[:4] + 0.2
    likelihood = mt.Probit if binary else lambda f: mt.Gaussian(f, NOISE)

    def log_density(z):
        terms, prior = sampled_terms(z)
        Kuu = dense.inducing(terms, Z, X, task)[0]
        u = np.linalg.cholesky(Kuu) @ z["f.u"]
        mean, covariance = dense.conditional(terms, Z, X, task, u, 0 * Kuu)
        fit = dense.expected(dense.probit(y) if binary else dense.gaussian(y, NOISE[task]), mean, np.diag(covariance))
        return fit.sum() + dense.log_normal(u, Kuu) + dense.logdet(Kuu) / 2 + prior

    assert_potential(sparse_model(mt.SparseGP("f", sampled_kernel(), Z), X, task, y, likelihood), log_density)


@pytest.mark.parametrize("collapsed", [False, True])
def test_the_potential_of_a_joint_model_is_its_evidence(collapsed):
    X, task, y = problems.rows("partly shared")
    Z = X[:4] + 0.2
    gp = mt.CollapsedGP("f", sampled_kernel(), Z) if collapsed else mt.GP("f", sampled_kernel())

    def log_density(z):
        terms, prior = sampled_terms(z)
        if collapsed:
            return dense.collapsed(terms, Z, X, task, y, NOISE[task]) + prior
        return dense.log_normal(y, dense.covariance(terms, X, task) + np.diag(NOISE[task])) + prior

    assert_potential(lambda: pyro.sample("y", gp.marginal(X, task, noise=NOISE), obs=torch.tensor(y)), log_density)


@pytest.mark.parametrize(
    "sampler", [infer.NUTS, lambda model: infer.HMC(model, trajectory_length=2.5)], ids=["NUTS", "HMC"]
)
def test_draws_match_the_optimal_q(sampler):
    X, task, y = problems.rows()
    gp = mt.SparseGP("f", KERNELS["icm without diagonal"](), inducing=X[:3])
    mcmc = infer.MCMC(
        sampler(sparse_model(gp, X, task, y, lambda f: mt.Gaussian(f, NOISE))), 800, 150, disable_progbar=True
    )
    mcmc.run()
    v = mcmc.get_samples()["f.u"]
    u = torch.stack([pyro.condition(gp, {"f.u": draw})().u.flatten() for draw in v]).detach()
    m, S = dense.optimal(problems.terms(), X[:3], X, task, y, NOISE[task])
    white = torch.tensor(np.linalg.solve(np.linalg.cholesky(S), (u.numpy() - m).T).T)
    moments = torch.cat([white, (white[:, :, None] * white[:, None] - torch.eye(6)).flatten(1)], 1)
    error = moments.std(0) / effective_sample_size(moments[None]).clamp(max=len(v)).sqrt()
    assert (moments.mean(0).abs() < 4 * error).all() and error.max() < 0.15


@pytest.mark.parametrize("joint", [False, True])
def test_a_float32_model_stays_float32_under_nuts(joint):
    X = torch.randn(12, 2)
    y, kernel = X[:, 0].sin(), mt.Matern52(dist.LogNormal(0.0, 0.5))
    gp = mt.GP("f", kernel) if joint else mt.SparseGP("f", kernel, mt.fixed(X[:3]))

    def model():
        trend = X @ pyro.sample("slope", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        if joint:
            return pyro.sample("y", gp.marginal(X, noise=0.1), obs=y - trend)
        f = gp()
        with pyro.plate("data", 12):
            pyro.sample("y", mt.Gaussian(f(X) + trend, 0.1), obs=y)

    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=3), 10, 10, disable_progbar=True)
    mcmc.run()
    assert all(draws.dtype == torch.float32 and draws.std(0).min() > 0 for draws in mcmc.get_samples().values())


def test_an_overflow_is_a_divergence():
    X, task, y = problems.rows()
    fn, point = potential(
        sparse_model(mt.SparseGP("f", mt.ICM(mt.Matern52(WIDE, WIDE), 3), X[:4]), X, task, y > 0, mt.Probit)
    )
    point = {name: z.detach() + (900 if name.endswith("variance") else 0) for name, z in point.items()}
    with pyro.validation_enabled(False):
        assert pyro.ops.integrator.potential_grad(fn, point)[1].isnan()
