"""The primitives among the rest of Pyro."""

import subprocess
import sys

import dense
import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS, close, jiggle, sparse_model
from pyro import infer, poutine
from pyro.infer import autoguide
from scipy import stats

import pyro_mtgp as mt

X, task, y = map(torch.tensor, problems.rows())
X, y = X.float(), y.float()
PRIOR = dist.LogNormal(0.0, 0.5)


def bayesian_model(kind="sparse", batch_size=None):
    kernel = mt.ICM(mt.Matern52(PRIOR.expand([2]), PRIOR), 3, rank=2, W=dist.Normal(0.0, 1.0))
    gp = (
        {"sparse": mt.SparseGP, "collapsed": mt.CollapsedGP}[kind]("f", kernel, X[:4])
        if kind != "exact"
        else mt.GP("f", kernel)
    )

    def model(y=None):
        if kind != "sparse":
            return pyro.sample(
                "y", gp.marginal(X, task, noise=pyro.sample("noise", PRIOR.expand([3]).to_event(1))), obs=y
            )
        f, noise = gp(), pyro.sample("noise", PRIOR)
        with pyro.plate("data", len(X), subsample_size=batch_size) as i:
            pyro.sample("y", mt.Gaussian(f(X[i], task[i]), noise), obs=None if y is None else y[i])

    return gp, model


def improves(model, guide, *args, optimiser=None, steps=40, **options):
    svi = infer.SVI(model, guide, optimiser or mt.NaturalGradient(adam_lr=0.05), infer.Trace_ELBO(**options))
    losses = [svi.step(*args) for _ in range(steps)]
    return np.isfinite(losses).all() and np.mean(losses[-8:]) < np.mean(losses[:4])


@pytest.mark.parametrize("kind", ["sparse", "collapsed", "exact"])
@pytest.mark.parametrize(
    "guide", [mt.AutoSVGP, autoguide.AutoNormal, autoguide.AutoMultivariateNormal, autoguide.AutoDelta]
)
def test_any_autoguide_fits_the_whole_model(kind, guide):
    model = bayesian_model(kind)[1]
    assert improves(
        model, guide(model), y, optimiser=pyro.optim.Adam({"lr": 0.05}), num_particles=2, vectorize_particles=True
    )


def mixed_guide(gp, model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, hide=["f.u"]), init_loc_fn=autoguide.init_to_sample))
    guide.append(gp.guide)
    return guide


def test_q_sits_beside_a_stock_guide_for_theta_with_minibatches():
    gp, model = bayesian_model(batch_size=10)
    assert improves(model, mixed_guide(gp, model), y, num_particles=3, vectorize_particles=True)


@pytest.mark.parametrize("kind", ["sparse", "sparse with q", "collapsed", "exact"])
def test_vectorised_particles_equal_a_loop(kind):
    gp, model = bayesian_model(kind.split()[0])
    guide, plate = (
        mixed_guide(gp, model) if kind.endswith("q") else autoguide.AutoNormal(model),
        "num_particles_vectorized",
    )
    guide(y), jiggle()
    draws = poutine.trace(pyro.plate(plate, 5, dim=-2)(guide)).get_trace(y)
    site = poutine.trace(poutine.replay(pyro.plate(plate, 5, dim=-2)(model), draws)).get_trace(y).nodes["y"]
    together = site["fn"].log_prob(y).reshape(5, -1)
    for i in range(5):
        values = {
            name: s["value"][i, 0]
            for name, s in draws.iter_stochastic_nodes()
            if name in ("noise", "f.u") or "kernel" in name
        }
        one = poutine.trace(poutine.condition(guide, values)).get_trace(y)
        for name in values.keys() & one.nodes.keys():
            one.nodes[name]["is_observed"] = False
        close(
            poutine.trace(poutine.replay(model, one)).get_trace(y).nodes["y"]["fn"].log_prob(y).flatten(),
            together[i].detach(),
            1e-6,
        )


@pytest.mark.parametrize("kind", ["sparse", "collapsed", "exact"])
def test_parallel_predictive_pairs_each_draw_with_its_own_values(kind):
    model = bayesian_model(kind)[1]
    traces = [dict(poutine.trace(model).get_trace(y).iter_stochastic_nodes()) for _ in range(6)]
    draws = {name: torch.stack([t[name]["value"] for t in traces]) for name in traces[0] if name != "data"}
    assert infer.Predictive(model, draws, parallel=True)()["y"].shape == (6, 21)
    together = infer.Predictive(model, draws, parallel=True).get_vectorized_trace().nodes["y"]["fn"].log_prob(y)
    for i in range(6):
        one = poutine.trace(poutine.condition(model, {name: value[i] for name, value in draws.items()})).get_trace(y)
        close(one.nodes["y"]["fn"].log_prob(y), together[i].detach(), 1e-6)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_under_the_guide_has_the_moments_of_q(parallel):
    gp = mt.SparseGP("f", KERNELS["icm"](), X[:4])
    model = sparse_model(gp, X, task, y, lambda f: mt.Gaussian(f, 0.2))
    guide = mt.AutoSVGP(model)
    assert improves(model, guide, steps=15)
    draws = infer.Predictive(model, guide=guide, num_samples=1000, parallel=parallel)(observe=False)["y"]
    f = gp.posterior(guide)(X, task)
    standard = ((draws - f.mean) / (f.variance + 0.2).sqrt()).detach()
    close(standard.mean(0), 0, 0.13)
    close(standard.std(0), 1, 0.05)


def test_a_guide_written_by_hand_and_two_gps_with_one_kernel():
    kernel = mt.Matern52(PRIOR)
    signal, trend = mt.SparseGP("f", mt.ICM(kernel, 3), X[:4]), mt.SparseGP("g", kernel, X[4:7])

    def model():
        f, g = signal(), trend()
        with pyro.plate("data", len(X)):
            pyro.sample("y", mt.Gaussian(f(X, task) - 0.5 * g(X) + 1, 0.3), obs=y)

    def guide():
        for gp in signal, trend:
            scale = pyro.param(f"{gp.name}_scale", torch.tensor(1.0), constraint=dist.constraints.positive)
            pyro.sample(f"{gp.name}.kernel.lengthscale", dist.Delta(scale))
            gp.guide()

    assert improves(model, guide)
    f, g = signal.posterior(guide)(X, task), trend.posterior(guide)(X)
    trace, mean = poutine.trace(guide).get_trace(), f.mean - 0.5 * g.mean + 1
    elbo = (dist.Normal(mean, 0.3**0.5).log_prob(y) - (f.variance + g.variance / 4) / 0.6).sum()
    for name in "fg":
        q = trace.nodes[f"{name}.u"]["fn"]
        elbo += PRIOR.log_prob(pyro.param(f"{name}_scale"))
        elbo -= dense.kl(q.mean.detach().numpy(), q.covariance_matrix.detach().numpy(), np.eye(len(q.mean)))
    close(elbo, -infer.TraceMeanField_ELBO().loss(model, guide), 1e-6)
    close((f - 0.5 * g).covariance, (f.covariance + g.covariance / 4).detach())


def test_a_gp_on_a_neural_network_trains_the_network():
    net = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    gp, before = mt.SparseGP("f", mt.ICM(mt.Matern32(), 3), net(X[:5])), net[0].weight.clone()

    def model():
        f = gp()
        with pyro.plate("data", len(X)):
            pyro.sample("y", mt.Probit(f(pyro.module("net", net)(X), task)), obs=y > 0)

    assert improves(model, mt.AutoSVGP(model))
    assert (net[0].weight - before).abs().min() > 1e-3


def test_local_latents_and_a_gp_made_inside_the_model():
    def model():
        scale = pyro.sample("scale", PRIOR)
        f = mt.SparseGP("f", mt.ICM(mt.Matern52(mt.fixed(scale)), 3), X[:4])()
        with pyro.plate("data", len(X), subsample_size=10) as i:
            offset = pyro.sample("offset", dist.Normal(0.0, 0.3))
            pyro.sample("y", mt.Expected(lambda f: dist.Normal(f + offset, 0.5), f(X[i], task[i])), obs=y[i])

    guide = mt.AutoSVGP(model)
    assert improves(model, guide, num_particles=2, vectorize_particles=True)
    assert pyro.param("offset.mode").shape == (21,) and (pyro.param("f.inducing") - X[:4]).abs().max() > 0.1


def test_laplace_has_its_second_derivatives():
    for gp in mt.GP("f", mt.Matern52(PRIOR)), mt.CollapsedGP("f", mt.Matern52(PRIOR), mt.fixed(X)):

        def model(gp=gp):
            pyro.sample("y", gp.marginal(X, noise=0.2), obs=y)

        def log_density(z):
            K = dense.stationary("Matern52", np.exp(z), 1.0)(X.double().numpy(), X.double().numpy())
            return dense.log_normal(y.numpy(), K + 0.2 * np.eye(21)) + stats.norm.logpdf(z, 0, 0.5)

        guide = autoguide.AutoLaplaceApproximation(model)
        guide()
        z, h = guide.loc.item(), 1e-3
        curvature = -(log_density(z + h) - 2 * log_density(z) + log_density(z - h)) / h**2
        close(guide.laplace_approximation().get_posterior().variance, 1 / curvature, 1e-3)


def test_gps_of_one_name_keep_their_own_values():
    first, second = (mt.SparseGP("f", mt.Matern52(scale), X[:size]) for scale, size in [(0.5, 4), (2.0, 6)])
    model = sparse_model(first, X, 0 * task, y > 0, mt.Probit)
    assert improves(model, first.guide)
    learned = first.posterior(first.guide)(X).mean.detach()
    assert second().inducing.equal(X[:6].double()) and pyro.param("f.kernel.lengthscale") == 2.0
    close(first.posterior(first.guide)(X).mean, learned)


def test_the_param_store_can_be_saved_and_loaded(tmp_path):
    gp = mt.SparseGP("f", KERNELS["icm"](), X[:4])
    assert improves(sparse_model(gp, X, task, y > 0, mt.Probit), gp.guide)
    learned = gp.posterior(gp.guide)(X, task).mean.detach()
    pyro.get_param_store().save(tmp_path / "store")
    pyro.clear_param_store()
    pyro.get_param_store().load(tmp_path / "store")
    fresh = mt.SparseGP("f", KERNELS["icm"](), X[:4])
    close(fresh.posterior(fresh.guide)(X, task).mean, learned)


def test_importing_changes_no_global_setting():
    script = """
import pyro, torch
def settings():
    return (torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(), pyro.settings.get(),
            torch.distributions.Distribution._validate_args, list(pyro.get_param_store()))
before = settings()
import pyro_mtgp
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
