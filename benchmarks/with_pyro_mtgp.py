"""pyro_mtgp on the workloads, through Pyro's stock SVI: python with_pyro_mtgp.py WORK..."""

import sys

import pyro
import torch
import workloads
from pyro.distributions import constraints

import pyro_mtgp as mt


def se(w):
    return mt.SquaredExponential(lengthscale=torch.ones(w.D))


def noise(*shape):
    return pyro.param("noise", lambda: torch.ones(shape, dtype=torch.float64), constraints.positive)


def stochastic(w):
    X, task, y = map(torch.tensor, (w.X, w.task, w.y))
    kernel = se(w) if w.T == 1 else mt.LMC([se(w) for _ in range(w.Q)], w.T, rank=1, diagonal=None)
    gp = mt.SparseGP("f", kernel, inducing=w.Z)

    def model():
        f = gp()
        with pyro.plate("data", w.N, subsample_size=w.B) as i:
            pyro.sample("y", mt.Probit(f(X[i])) if w.binary else mt.Gaussian(f(X[i], task[i]), noise()), obs=y[i])

    return model


def marginal(name, w):
    X, task, y = map(torch.tensor, (w.X, w.task, w.y))
    if name == "collapsed":
        gp = mt.CollapsedGP("f", se(w), inducing=w.Z)
    elif name == "kronecker":
        gp = mt.GP("f", mt.ICM(se(w), w.T, rank=2))
        X, task, y = X.repeat_interleave(w.T, 0), torch.arange(w.T).repeat(w.N), y.flatten()
    else:
        gp = mt.GP("f", mt.LMC([se(w) for _ in range(w.Q)], w.T, rank=1))
    return lambda: pyro.sample("y", gp.marginal(X, task, noise=noise(w.T) if w.grid else noise()), obs=y)


if __name__ == "__main__":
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
