"""pyro_mtgp on the workloads, through Pyro's stock SVI: python with_pyro_mtgp.py WORK...

Or on one of the posteriors, through `sample`: python with_pyro_mtgp.py WORK SEED [COORDINATES]
"""

import sys
import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import workloads
from pyro.distributions import constraints

import pyro_mtgp as mt
from pyro_mtgp.workflow.loss import Loss


def tensor(a):
    return torch.tensor(a, device=workloads.DEVICE)


def se(w):
    return mt.SquaredExponential(lengthscale=torch.ones(w.D))


def noise(*shape):
    return pyro.param("noise", lambda: tensor(np.ones(shape)), constraints.positive)


def stochastic(w):
    X, task, y = map(tensor, (w.X, w.task, w.y))
    kernel = se(w) if w.T == 1 else mt.LMC([se(w) for _ in range(w.Q)], w.T, rank=1, diagonal=None)
    gp = mt.SparseGP("f", kernel, inducing=tensor(w.Z))

    def model():
        f = gp()
        with pyro.plate("data", w.N, subsample_size=w.B, device=X.device) as i:
            pyro.sample("y", mt.Probit(f(X[i])) if w.binary else mt.Gaussian(f(X[i], task[i]), noise()), obs=y[i])

    return model


def marginal(name, w):
    X, task, y = map(tensor, (w.X, w.task, w.y))
    if name == "collapsed":
        gp = mt.CollapsedGP("f", se(w), inducing=tensor(w.Z))
    elif name == "kronecker":
        gp = mt.GP("f", mt.ICM(se(w), w.T, rank=2))
        X, task, y = X.repeat_interleave(w.T, 0), torch.arange(w.T).to(task).repeat(w.N), y.flatten()
    else:
        gp = mt.GP("f", mt.LMC([se(w) for _ in range(w.Q)], w.T, rank=1))
    return lambda: pyro.sample("y", gp.marginal(X, task, noise=noise(w.T) if w.grid else noise()), obs=y)


def step_of_fit(model, guide, rows):
    """The step that `fit` takes on minibatches."""
    loss = Loss(model, guide, rows)
    step = loss.stepper(mt.NaturalGradient())
    return lambda: (step(), loss.params[0].sum().item())


def free_form(name, seed, **options):
    """All of `sample`, with its defaults."""
    w, wide = workloads.POSTERIORS[name](), dist.LogNormal(0.0, 1.0)
    X, y, start = torch.tensor(w.X), torch.tensor(w.y), time.perf_counter()
    if w.likelihood == "gaussian":
        inputs = mt.SquaredExponential(wide.expand([w.D]), mt.fixed(1.0))
        gp = mt.CollapsedGP("f", mt.ICM(inputs, 3, 2, W=dist.Normal(0.0, 1.0), diagonal=wide), mt.fixed(w.Z))
    else:
        gp = mt.SparseGP("f", mt.SquaredExponential(wide.expand([w.D]), wide), mt.fixed(w.Z))

    def model():
        if w.likelihood == "gaussian":
            noise = pyro.sample("noise", wide.expand([3]).to_event())
            return pyro.sample("y", gp.marginal(X, w.task, noise=noise), obs=y)
        f = gp()
        with pyro.plate("data", w.N):
            pyro.sample("y", {"probit": mt.Probit, "poisson": mt.Poisson}[w.likelihood](f(X)), obs=y)

    posterior = mt.sample(model, seed=seed, progress=False, **options)
    seconds, gradients = time.perf_counter() - start, posterior.run.statistics["n_steps"].sum()
    theta = {site.rpartition(".")[2]: x.double().numpy() for site, x in posterior.draws.items() if site != "f.u"}
    workloads.report_draws("pyro_mtgp", name, seconds, posterior.diverged.sum(), gradients, **theta)


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1] in workloads.POSTERIORS:
        sys.exit(free_form(sys.argv[1], int(sys.argv[2]), coordinates=(sys.argv[3:] or ["auto"])[0]))
    for name in sys.argv[1:] or workloads.STEPS:
        w = workloads.synthetic(name)
        optimisers = {"pyro_mtgp": mt.NaturalGradient()}
        if hasattr(w, "B"):
            optimisers["pyro_mtgp adam"] = pyro.optim.Adam({"lr": 0.01})
        for label, optimiser in optimisers.items():
            pyro.clear_param_store()
            model = stochastic(w) if hasattr(w, "B") else marginal(name, w)
            svi = pyro.infer.SVI(model, mt.AutoSVGP(model, coupled=False), optimiser, pyro.infer.Trace_ELBO())
            workloads.time_step(label, name, svi.step)
        with pyro.validation_enabled(False):
            workloads.time_step("pyro_mtgp in fit", name, step_of_fit(model, svi.guide, w.N))
