"""Whether `sample` draws from the right posterior: python benchmarks/calibration.py [REPLICATES]

Simulation-based calibration (Talts et al. 2018) draws θ, f and y from the prior, in NumPy, and ranks the truth among
the posterior draws. Those ranks are uniform if the sampler is right. Z = X, so the free form is the true posterior.
Then the draws in each coordinate system are set beside those of Pyro's own NUTS.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

import pyro_mtgp as mt

INPUTS, TASKS = np.linspace(0, 4, 6), 3
GAPS = np.abs(INPUTS[:, None] - INPUTS)
WIDE = dist.LogNormal(torch.tensor(0.0).double(), 0.5)


def matern(lengthscale):
    s = 3**0.5 * GAPS / np.asarray(lengthscale)[..., None, None]
    return (1 + s) * np.exp(-s) + 1e-6 * np.eye(len(INPUTS))


class Multitask:
    """An ICM of rank two with Gaussian noise, and every task seen twice at every input."""

    place, task = (x.ravel().repeat(2) for x in np.meshgrid(range(len(INPUTS)), range(TASKS)))

    def __init__(self, rng):
        positive = partial(rng.lognormal, 0, 0.5)
        self.truth = {
            "f.kernel.lengthscale": positive(size=()),
            "f.kernel.W": rng.normal(size=(TASKS, 2)),
            "f.kernel.diagonal": positive(TASKS),
            "noise": positive(TASKS),
            "f.u": rng.normal(size=(2 + TASKS) * len(INPUTS)),
        }
        self.y = rng.normal(self.latent(self.truth), self.truth["noise"][self.task] ** 0.5)
        kernel = mt.ICM(mt.Matern32(WIDE, mt.fixed(1.0)), TASKS, 2, W=dist.Normal(WIDE.loc, 1.0), diagonal=WIDE)
        self.gp = mt.SparseGP("f", kernel, mt.fixed(INPUTS))

    def __call__(self):
        f, noise = self.gp(), pyro.sample("noise", WIDE.expand([TASKS]).to_event())
        with pyro.plate("data", len(self.y)):
            pyro.sample("y", mt.Gaussian(f(INPUTS[self.place], self.task), noise), obs=torch.tensor(self.y))

    def loadings(self, x):
        return np.concatenate([x["f.kernel.W"], x["f.kernel.diagonal"][..., None] ** 0.5 * np.eye(TASKS)], -1)

    def latent(self, x):
        v = x["f.u"].reshape(*x["f.u"].shape[:-1], -1, len(INPUTS))
        root = np.linalg.cholesky(matern(x["f.kernel.lengthscale"]))
        return (self.loadings(x) @ v @ root.swapaxes(-1, -2))[..., self.task, self.place]

    def quantities(self, x):
        B, f = self.loadings(x) @ self.loadings(x).swapaxes(-1, -2), self.latent(x)
        return {
            "lengthscale": x["f.kernel.lengthscale"],
            "noise[0]": x["noise"][..., 0],
            "B[0, 0]": B[..., 0, 0],
            "correlation[1, 2]": B[..., 1, 2] / np.sqrt(B[..., 1, 1] * B[..., 2, 2]),
            "second singular value of W": np.linalg.svd(x["f.kernel.W"], compute_uv=False)[..., 1],
            "f[0]": f[..., 0],
            "log likelihood": stats.norm.logpdf(self.y, f, x["noise"][..., self.task] ** 0.5).sum(-1),
        }


class Probit:
    """Eight labels at every input."""

    place = np.arange(len(INPUTS)).repeat(8)

    def __init__(self, rng):
        self.truth = {f"f.kernel.{name}": rng.lognormal(0, 0.5, ()) for name in ("lengthscale", "variance")}
        self.truth["f.u"] = rng.normal(size=len(INPUTS))
        self.y = 1.0 * (rng.normal(self.latent(self.truth)) > 0)
        self.gp = mt.SparseGP("f", mt.Matern32(WIDE, WIDE), mt.fixed(INPUTS))

    def __call__(self):
        f = self.gp()
        with pyro.plate("data", len(self.y)):
            pyro.sample("y", mt.Probit(f(INPUTS[self.place])), obs=torch.tensor(self.y))

    def latent(self, x):
        K = x["f.kernel.variance"][..., None, None] * matern(x["f.kernel.lengthscale"])
        return (np.linalg.cholesky(K) @ x["f.u"][..., None])[..., self.place, 0]

    def quantities(self, x):
        f = self.latent(x)
        theta = {name: x[f"f.kernel.{name}"] for name in ("lengthscale", "variance")}
        return theta | {"f[0]": f[..., 0], "log likelihood": stats.norm.logcdf((2 * self.y - 1) * f).sum(-1)}


def drawn(model, **options):
    with warnings.catch_warnings(action="ignore"):  # of short chains
        draws = mt.sample(model, progress=False, **options).draws
    return model.quantities({name: x.numpy() for name, x in draws.items()})


def ranks(kind, seed, warmup=80, kept=39, thin=4):
    """Of each true quantity among `kept` draws, from 0 to `kept`."""
    model = kind(np.random.default_rng(seed))
    draws = drawn(model, seed=seed, chains=1, warmup=warmup, draws=kept * thin)
    return {name: int((draws[name][0, ::thin] < true).sum()) for name, true in model.quantities(model.truth).items()}


def by_plain_nuts(model, draws):
    pyro.set_rng_seed(0)
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model), draws, 200, disable_progbar=True)
    mcmc.run()
    return model.quantities({name: x.numpy() for name, x in mcmc.get_samples(group_by_chain=True).items()})


def largest_gap(ours, theirs):
    """In Monte Carlo standard errors, over the shares of draws below each quantity's 10%, 50% and 90% points."""
    gaps = []
    for name in ours:
        for point in np.quantile(np.concatenate([ours[name].ravel(), theirs[name].ravel()]), [0.1, 0.5, 0.9]):
            below = [1.0 * (x[name] < point) for x in (ours, theirs)]
            error = sum(x.var() / float(arviz.ess(x, method="mean")) for x in below) ** 0.5
            gaps.append(abs(below[0].mean() - below[1].mean()) / error)
    return max(gaps), len(gaps)


def agreement(kind):
    model = kind(np.random.default_rng(0))
    plain = by_plain_nuts(model, 2000)
    return {
        name: largest_gap(drawn(model, coordinates=name, chains=1, draws=4000), plain)
        for name in ("auto", "recentred", "whitened")
    }


if __name__ == "__main__":
    replicates = int((sys.argv[1:] or [200])[0])
    with ProcessPoolExecutor(initializer=partial(torch.set_num_threads, 1)) as pool:
        for kind in (Multitask, Probit):
            table = pd.DataFrame(pool.map(partial(ranks, kind), range(replicates)))
            for name, column in table.items():
                counts = np.bincount(column // 4, minlength=10)
                print(f"{kind.__name__:<10}{name:<28}{counts}  p = {stats.chisquare(counts).pvalue:.3f}", flush=True)
        for kind, gaps in zip((Multitask, Probit), pool.map(agreement, (Multitask, Probit)), strict=True):
            for name, (gap, count) in gaps.items():
                print(f"{kind.__name__:<10}{name:<10} within {gap:.1f} standard errors of plain NUTS on {count} shares")
