"""pyro_mtgp on the workloads, through Pyro's stock SVI: python with_pyro_mtgp.py JOB... | flights

Or on one of the posteriors, through `sample`: python with_pyro_mtgp.py WORK SEED [COORDINATES]
"""

import sys
import time
from functools import partial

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
    return (mt.Matern52 if w.matern else mt.SquaredExponential)(lengthscale=torch.ones(w.D))


def noise(*shape):
    return pyro.param("noise", lambda: tensor(np.ones(shape)), constraints.positive)


def stochastic(w):
    X, task, y = map(tensor, (w.X, w.task, w.y))
    kernel = se(w) if w.T == 1 else mt.LMC([se(w) for _ in range(w.Q)], w.T, rank=1, diagonal=None)
    gp = mt.SparseGP("f", kernel, inducing=tensor(w.Z))

    def model():
        f = gp()
        with pyro.plate("data", w.N, subsample=torch.randint(w.N, (w.B,), device=X.device), device=X.device) as i:
            pyro.sample("y", mt.Probit(f(X[i])) if w.binary else mt.Gaussian(f(X[i], task[i]), noise()), obs=y[i])

    return model, gp.posterior


def marginal(w):
    X, task, y = map(tensor, (w.X, w.task, w.y))
    if w.sparse:
        gp = mt.CollapsedGP("f", se(w), inducing=tensor(w.Z))
    elif w.grid:
        gp = mt.GP("f", mt.ICM(se(w), w.T, rank=2))
        X, task, y = X.repeat_interleave(w.T, 0), torch.arange(w.T).to(task).repeat(w.N), y.flatten()
    else:
        gp = mt.GP("f", mt.LMC([se(w) for _ in range(w.Q)], w.T, rank=1))

    def rows():
        return gp.marginal(X, task, noise=noise(w.T) if w.grid else noise())

    return lambda: pyro.sample("y", rows(), obs=y), lambda _guide: rows().condition(y)


def stock(w):
    """Pyro's own SVI on a workload, from a fresh store, and the map from its guide to f."""
    pyro.clear_param_store()
    model, posterior = stochastic(w) if hasattr(w, "B") else marginal(w)
    guide = mt.AutoSVGP(model, coupled=False)
    return pyro.infer.SVI(model, guide, mt.NaturalGradient(), pyro.infer.Trace_ELBO()), posterior


@torch.no_grad()
def predict(f, X, task, kind):
    if kind == "functions":
        return f.draw_functions(100)(X, task).sum().item()
    values = f(X, task)
    return (values.sample([100]) if kind == "draws" else values.mean + values.variance).sum().item()


def flights():
    """All of a default fit."""
    w, start = workloads.flights(), time.perf_counter()
    posterior = mt.fit(mt.MultitaskGP(w.X, w.y, likelihood="bernoulli"), device=workloads.DEVICE, progress=False)
    seconds, p = time.perf_counter() - start, posterior.predict(w.X_test).mean.numpy(force=True)
    workloads.report("pyro_mtgp", "flights", seconds=round(seconds, 1), nlp=workloads.score(p, w.y_test))


def step_of_fit(model, guide, rows):
    """The same step from a tape, as `fit` takes it."""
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
    if sys.argv[1] == "flights":
        sys.exit(flights())
    if sys.argv[1] in workloads.POSTERIORS:
        sys.exit(free_form(sys.argv[1], int(sys.argv[2]), coordinates=(sys.argv[3:] or ["auto"])[0]))
    for job, kind, w in workloads.jobs():
        svi, posterior = stock(w)
        if kind == "step":
            workloads.time_step("pyro_mtgp", job, svi.step)
            with pyro.validation_enabled(False):
                workloads.time_step("pyro_mtgp in fit", job, step_of_fit(svi.model, svi.guide, w.N))
            continue
        svi.step()
        X, task = tensor(w.X_new), tensor(w.task_new)
        if w.grid:
            X, task = X.repeat_interleave(w.T, 0), torch.arange(w.T).to(task).repeat(len(X))
        with torch.no_grad():
            workloads.time_step("pyro_mtgp", job, partial(predict, posterior(svi.guide), X, task, kind))
