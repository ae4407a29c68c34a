"""A function of the user's, and the kernels of GPyTorch and pyro.contrib.gp."""

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels, priors
from problems import close
from pyro.contrib import gp

import pyro_mtgp as mt

pytestmark = pytest.mark.filterwarnings("ignore:.*Raise")
rng = np.random.default_rng(0)
X, TASK = rng.normal(size=(30, 2)), np.arange(30) % 2
Y, PRIOR = np.sin(2 * X[:, 1]) * (1 + TASK) + 0.1 * rng.normal(size=30), dist.Gamma(4.0, 2.0)


def own():
    def bell(a, b, lengthscale, variance):
        return variance * (-0.5 * ((a - b.T) / lengthscale).square()).exp()

    return mt.CustomKernel(bell, columns=1, lengthscale=PRIOR, variance=2.0)


def of_gpytorch():
    kernel = kernels.ScaleKernel(kernels.RBFKernel(active_dims=[1], lengthscale_prior=priors.GammaPrior(4.0, 2.0)))
    kernel.outputscale = 2.0
    return kernel


def of_pyro():
    kernel = gp.kernels.RBF(1, torch.tensor(2.0), active_dims=[1])
    kernel.lengthscale = pyro.nn.PyroSample(PRIOR)
    return kernel


def fit(kernel, inducing):
    across = mt.ICM(mt.Linear(mt.fixed(0.1)) + kernel, 2, W=mt.fixed([[1.0], [2.0]]), diagonal=mt.fixed(0.1))
    model = mt.MultitaskGP(X, Y, TASK, kernel=across, inducing=inducing and mt.fixed(X[:inducing]))
    return mt.fit(model, progress=False)


@pytest.mark.parametrize("inducing", [None, 8])
@pytest.mark.parametrize("make", [own, of_gpytorch, of_pyro])
def test_each_fits_as_ours_does_with_its_prior(make, inducing):
    kernel = make()
    before = {name: x.clone() for name, x in getattr(kernel, "state_dict", dict)().items()}
    ours, theirs = fit(mt.SquaredExponential(PRIOR, 2.0, columns=1), inducing), fit(kernel, inducing)
    close(theirs.trained.loss, ours.trained.loss, 1e-3)
    close(theirs.predict(X + 0.1, TASK).latent.stddev, ours.predict(X + 0.1, TASK).latent.stddev, 2e-3)
    drawn = mt.sample(theirs.model, init=theirs, chains=1, warmup=15, draws=10, max_tree_depth=3, progress=False)
    assert [x.std() > 0 for name, x in drawn.draws.items() if name.endswith("lengthscale")] == [True]
    assert all(x.equal(kernel.state_dict()[name]) for name, x in before.items())


def test_a_kernel_with_bounds_and_many_parts_keeps_its_values():
    bounded = kernels.MaternKernel(ard_num_dims=2, lengthscale_constraint=gpytorch.constraints.Interval(0.5, 3.0))
    contrib = gp.kernels.Product(gp.kernels.Periodic(2), gp.kernels.Linear(2))
    for kernel in ((bounded + kernels.SpectralMixtureKernel(2, ard_num_dims=2)).double(), contrib.double()):
        values = mt.fit(mt.MultitaskGP(X, Y, kernel=kernel), max_steps=10, progress=False).values
        close((mt.Linear(mt.fixed(1e-12)) + kernel)(X), kernel(torch.tensor(X)).to_dense().detach(), 1e-6)
        assert all(
            ((x >= 0.5) & (x <= 3)).all() for name, x in values.items() if name.endswith("kernels.0.lengthscale")
        )


@pytest.mark.parametrize(
    ("message", "kernel"),
    [
        ("prior on `lengthscale`", kernels.RBFKernel(lengthscale_prior=priors.SmoothedBoxPrior(0.1, 2.0))),
        ("allows negative values", kernels.RBFKernel(lengthscale_prior=priors.NormalPrior(1.0, 1.0))),
        ("several outputs", kernels.MultitaskKernel(kernels.RBFKernel(), 2)),
        ("WhiteNoise", gp.kernels.WhiteNoise(2)),
        ("`function` returned shape", mt.CustomKernel(lambda a, b: a[:, 0])),
    ],
)
def test_what_cannot_be_honoured_is_refused(message, kernel):
    with pytest.raises(ValueError, match=message):
        mt.fit(mt.MultitaskGP(X, Y, kernel=kernel), progress=False)
