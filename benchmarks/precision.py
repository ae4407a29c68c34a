"""The error that single precision puts in a minibatch's gradient, beside its noise: python benchmarks/precision.py"""

import itertools
from unittest.mock import patch

import pyro
import torch

import pyro_mtgp as mt
from pyro_mtgp.processes.conditional import Conditional


def problem(columns, kernel, noise, tasks, rows=20_000, inducing=100):
    """Probit labels if `noise` is None. Returns a model of a minibatch, and its guide."""
    pyro.clear_param_store()
    X, task = torch.randn(rows, columns).double(), torch.randint(tasks, (rows,))
    f = ((X @ torch.randn(columns, 2).double() * 2 / columns**0.5).sin() * torch.randn(tasks, 2)[task]).sum(1)
    y, inputs = f + (noise or 0.3) * torch.randn(rows), [kernel(torch.ones(columns)) for _ in range(2)]
    Z = torch.cartesian_prod(*[torch.linspace(-2.5, 2.5, 10).double()] * 2) if columns == 2 else X[:inducing]
    gp = mt.SparseGP("f", mt.LMC(inputs, tasks, 1, diagonal=None) if tasks > 1 else inputs[0], Z)
    gp.shortcut = None  # a tape would go on in the precision in which it was recorded

    def model(i):
        f = gp()
        with pyro.plate("data", rows, subsample=i):
            values = f(X[i], task[i])
            pyro.sample(
                "y", mt.Gaussian(values, noise**2) if noise else mt.Probit(values), obs=y[i] if noise else y[i] > 0
            )

    return model, mt.AutoSVGP(model, coupled=False)


def gradients(model, guide, batch):
    """Of each parameter. Those of q(u) are in its own metric, as the natural gradient takes them."""
    pyro.infer.Trace_ELBO().loss_and_grads(model, guide, batch)
    params, found = dict(pyro.get_param_store().named_parameters()), {}
    for name, p in params.items():
        found[name], p.grad = p.grad, None
        if ".q" in name:
            L = params[name[:-1] + "L"].detach()
            found[name] = (L.mT @ found[name].reshape(*L.shape[:2], -1)).tril()
    return found


def worst_share(model, guide, batches):
    """The largest error of any parameter's gradient as a share of its noise, which is zero in double precision."""
    single = [gradients(model, guide, batch) for batch in batches]
    with patch.object(Conditional, "_single_will_do", return_value=False):
        double = [gradients(model, guide, batch) for batch in batches]
    pairs = ([torch.stack([each[name] for each in run]) for run in (single, double)] for name in single[0])
    return max(float((a - b).norm() / (b - b.mean(0)).norm()) for a, b in pairs)


def shares(model, guide, stages=(5, 45, 250), rows=20_000):
    """At each stage of a fit."""
    svi = pyro.infer.SVI(model, guide, mt.NaturalGradient(0.1, 0.02), pyro.infer.Trace_ELBO())
    for steps in stages:
        for batch in torch.randint(rows, (steps, 1000)):
            svi.step(batch)
        yield worst_share(model, guide, torch.randint(rows, (5, 1000)))


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = itertools.product((1, 2, 3, 5, 10), (mt.SquaredExponential, mt.Matern32), (None, 0.2, 0.02), (1, 4))
    found = [share for case in cases for share in shares(*problem(*case))]
    used = torch.tensor([share for share in found if share])
    print(f"Single precision was used at {len(used)} of {len(found)} points.")
    print(f"Error as a share of the noise: median {used.median():.3%}, largest {used.max():.3%}.")
