"""Our NUTS, and the coordinates that it moves in."""

from functools import partial

import arviz
import calibration
import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import close, sparse_model
from pyro import poutine
from scipy import signal, special, stats
from test_mcmc import NOISE, WIDE, sampled_kernel

import pyro_mtgp as mt
from pyro_mtgp.algebra.metric import Metric
from pyro_mtgp.inference.coordinates import Coordinates
from pyro_mtgp.inference.potential import ModelPotential
from pyro_mtgp.workflow.diagnosis import convergence

pytestmark = pytest.mark.filterwarnings("ignore:.*(Raise|Interrupted)")


def run(model, draws=1500, warmup=200, **options):
    mcmc = pyro.infer.MCMC(mt.NUTS(model, **options), draws, warmup, disable_progbar=True)
    mcmc.run()
    return mcmc


def test_nuts_draws_from_a_known_posterior():
    scale = torch.tensor([[100.0, 0], [0.99, 0.1]]).double()

    def model():
        pyro.sample("x", dist.MultivariateNormal(torch.ones(2).double(), scale_tril=scale))
        pyro.sample("g", dist.Gamma(torch.tensor(2.0).double(), 3.0))

    mcmc = run(model)
    white = torch.linalg.solve(scale, (mcmc.get_samples()["x"] - 1).T).numpy()
    for x, law in ((white[0], stats.norm), (white[1], stats.norm), (mcmc.get_samples()["g"], stats.gamma(2, 0, 1 / 3))):
        assert stats.kstest(x[::3], law.cdf).pvalue > 0.005
    assert np.mean(mcmc.diagnostics()["n_steps"]["chain 0"]) < 8  # the mass matrix has found the correlation


def test_a_few_gradients_give_a_gaussians_mass_matrix():
    rng = np.random.default_rng(0)
    root = np.diag(10.0 ** np.arange(-2, 3)) @ (np.eye(5) + 3 * np.ones((5, 5)))
    x = rng.normal(size=(12, 5)) @ root.T
    metric = Metric.estimate(x, x @ np.linalg.inv(root @ root.T))
    assert np.linalg.cond(metric.whiten(root.T)) < 1.6 < 1e4 < np.linalg.cond(root)
    close(metric.whiten(metric.push(x)), x)
    close(metric.pull(x[0]) @ x[1], x[0] @ metric.push(x[1]))


def test_a_failed_factorisation_is_a_divergence_and_the_chain_goes_on():
    def model():
        x = pyro.sample("x", dist.Normal(WIDE.loc, 1.0))
        pyro.factor("wall", 0 * torch.linalg.cholesky((0.5 - x).view(1, 1)).sum())

    mcmc = run(model, init_strategy=pyro.infer.autoguide.init_to_mean)
    assert mcmc.diagnostics()["divergences"]["chain 0"]
    assert stats.kstest(mcmc.get_samples()["x"][::10], stats.truncnorm(-np.inf, 0.5).cdf).pvalue > 0.005


def coordinates(likelihood, name, y=None, kernel=None):
    X, task, values = problems.rows("partly shared")
    gp = mt.SparseGP("f", kernel or sampled_kernel(), mt.fixed(X[:4] + 0.2))
    model = sparse_model(gp, X, task, values if y is None else y(values), likelihood)
    trained = mt.fit(model, progress=False).trained
    return model, Coordinates.first(model, trained.guide_trace, name)


def test_recentring_changes_the_density_by_its_jacobian_alone():
    model, moving = coordinates(mt.Probit, "recentred", lambda y: y > 0)
    plain, ours = ModelPotential(model), moving.potential
    x = ours.flatten(ours.start) + 0.3 * np.random.default_rng(0).normal(size=len(ours.flatten(ours.start)))

    def whitened(x):
        return plain.unconstrained(moving.draws(torch.tensor(x)))

    jacobian = np.array([whitened(x + step) - whitened(x - step) for step in 1e-5 * np.eye(len(x))]) / 2e-5
    close(ours(x)[0], plain(whitened(x))[0] - np.linalg.slogdet(jacobian)[1], 1e-6)


def test_gaussian_noise_is_collapsed_unless_u_has_another_use():
    assert coordinates(lambda f: mt.Gaussian(2 * f + 1, NOISE), "auto")[1].name == "collapsed"

    def penalised(f):
        pyro.factor("penalty", -(f.mean**4))
        return mt.Gaussian(f, NOISE)

    assert coordinates(penalised, "auto")[1].name == "recentred"


def test_a_symmetry_at_the_fit_alone_is_not_used():
    def gated(f):
        gate = pyro.sample("gate", dist.Normal(WIDE.loc, 0.2))
        pyro.factor("penalty", -(gate**2) * f.mean**4)
        return mt.Gaussian(f, NOISE)

    assert coordinates(gated, "auto")[1].name == "recentred"
    uneven = dist.Normal(WIDE.loc, torch.tensor([[0.1, 0.3]] * 3).double())
    kernel = mt.ICM(mt.Matern52(WIDE, mt.fixed(1.0)), 3, rank=2, W=uneven, diagonal=WIDE)
    assert not coordinates(lambda f: mt.Gaussian(f, 1e4), "auto", kernel=kernel)[1].turns.triangles


def test_w_is_held_at_one_rotation_only_where_its_prior_allows():
    def turns(prior):
        kernel = mt.ICM(mt.Matern52(WIDE, mt.fixed(1.0)), 3, rank=2, W=prior, diagonal=WIDE)
        return list(coordinates(lambda f: mt.Gaussian(f, NOISE), "auto", kernel=kernel)[1].turns.triangles)

    assert turns(dist.Normal(WIDE.loc, 1.0)) == ["f.kernel.W"]
    assert turns(dist.Laplace(WIDE.loc, 1.0)) == turns(dist.Normal(WIDE.loc + 1, 1.0)) == []


def test_one_rotation_of_w_keeps_the_prior_of_b():
    """With noise so large that the data says nothing, the diagonal of WWᵀ is χ² and its determinant is known too."""
    kernel = mt.ICM(mt.Matern52(mt.fixed(1.0), mt.fixed(1.0)), 2, rank=2, W=dist.Normal(WIDE.loc, 1.0), diagonal=None)
    gp = mt.GP("f", kernel)
    start = {"f.kernel.W": torch.tensor([[1.0, 0.2], [0.3, -0.8]]).double()}

    def model():
        pyro.sample("y", gp.marginal([0.0, 1.0], [0, 1], noise=1e8), obs=torch.zeros(2).double())

    guide = poutine.trace(lambda: [pyro.sample(k, dist.Delta(v, event_dim=2)) for k, v in start.items()]).get_trace()
    moving = Coordinates.first(model, guide, "auto")
    x = run(moving.potential, 2400).get_samples()["f.kernel.W_triangle"][::4]
    W = moving.draws(x)["f.kernel.W"]
    assert stats.kstest(W[:, 1].square().sum(1), stats.chi2(2).cdf).pvalue > 0.005
    assert stats.kstest(W.det().abs(), stats.expon.cdf).pvalue > 0.005


def by_importance(model, count=200_000):
    """Draws from the probit model's posterior, by resampling its prior."""
    rng = np.random.default_rng(1)
    prior = {name: rng.lognormal(0, 0.5, count) for name in ("f.kernel.lengthscale", "f.kernel.variance")}
    found = model.quantities(prior | {"f.u": rng.normal(size=(count, len(calibration.INPUTS)))})
    chosen = rng.choice(count, 1500, p=special.softmax(found["log likelihood"]))
    return {name: x[None, chosen] for name, x in found.items()}


@pytest.mark.parametrize("name", ["recentred", "whitened"])
def test_draws_in_each_coordinate_system_agree_with_importance_sampling(name):
    model = calibration.Probit(np.random.default_rng(0))
    ours = calibration.drawn(model, coordinates=name, chains=1, warmup=120, draws=1000)
    assert calibration.largest_gap(ours, by_importance(model))[0] < 4


def test_stock_nuts_takes_the_reparameteriser():
    model = calibration.Probit(np.random.default_rng(0))
    guide = mt.AutoSVGP(model)
    svi = pyro.infer.SVI(model, guide, mt.NaturalGradient(0.5, 0.05), pyro.infer.Trace_ELBO())
    for _ in range(50):
        svi.step()
    moved = mt.Recentre(model, guide).reparam(model)
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(moved), 250, 50, disable_progbar=True)
    mcmc.run()
    draws = mcmc.get_samples()
    assert draws["f.u_recentred"].std(0).sub(1).abs().max() < 0.3
    draws |= pyro.infer.Predictive(moved, draws, return_sites=["f.u"])()
    ours = model.quantities({name: x.detach().reshape(1, 250, -1).squeeze(-1).numpy() for name, x in draws.items()})
    assert calibration.largest_gap(ours, by_importance(model))[0] < 4


@pytest.mark.parametrize("kind", [calibration.Multitask, calibration.Probit])
def test_ranks_of_the_truth_are_uniform(kind):
    """The large version is benchmarks/calibration.py."""
    ranks = list(map(partial(calibration.ranks, kind, warmup=40, kept=19, thin=2), range(12)))
    scores = special.ndtri((np.array([list(own.values()) for own in ranks]) + 0.5) / 20)
    assert np.abs(scores.mean(0)).max() < 3.3 / 12**0.5 and 0.7 < scores.std() < 1.25


def test_diagnostics_match_arviz():
    x = np.exp(signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=(2, 1000))))
    ess, r_hat = convergence(torch.tensor(x)[..., None])
    np.testing.assert_allclose([ess[0], r_hat[0]], [arviz.ess(x), arviz.rhat(x)], rtol=0.05)
