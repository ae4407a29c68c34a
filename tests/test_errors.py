"""Bad input gets an error that names the argument."""

import numpy as np
import pandas as pd
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer

import pyro_mtgp as mt

X, task, y = map(torch.tensor, problems.rows())
K = mt.Matern52()


def spoiled(values, bad):
    values = values.double().clone()
    values[2] = bad
    return values


def f():
    return mt.SparseGP("f", mt.ICM(K, 3), X[:4])()


def exact():
    return mt.GP("f", mt.ICM(K, 3))


def in_plate(fn):
    with pyro.plate("data", len(X)):
        fn()


def observed_in_plate():
    marginal = exact().marginal(X, task, noise=0.1)
    in_plate(lambda: pyro.sample("y", marginal, obs=y))


def computed_inside():
    scale = pyro.param("scale", torch.tensor(1.0))
    mt.SparseGP("f", mt.Matern52(2 * scale), X[:4])()


def posterior():
    return mt.fit(mt.MultitaskGP(X, y, np.array(list("abc"))[task], kernel=K), progress=False)


class Indefinite(mt.Kernel):
    def covariance(self, a, b):
        return 1 - torch.cdist(a, b).square()

    def diagonal(self, a):
        return a.new_ones(len(a))


CASES = [
    ("`X` holds NaN", lambda: f()(spoiled(X, np.nan), task)),
    ("`X` holds NaN or infinity", lambda: f()(spoiled(X, np.inf), task)),
    ("`X` has 1 columns", lambda: f()(X[:, 0], task)),
    ("`X` has shape", lambda: f()(X.expand(5, -1, -1), task)),
    ("`task` must hold whole", lambda: f()(X, spoiled(task, 0.5))),
    ("`task` holds 3", lambda: f()(X, spoiled(task, 3))),
    ("`task` holds -1", lambda: f()(X, spoiled(task, -1).long())),
    ("`task` has shape", lambda: f()(X, task[1:])),
    ("`task` has shape", lambda: f()(X, task[:, None])),
    ("`task` is missing", lambda: f()(X)),
    (r"`obs` has shape \(21, 1\)", lambda: mt.Gaussian(f()(X, task), 0.1).log_prob(y[:, None])),
    ("`obs` has shape", lambda: mt.Gaussian(f()(X, task), 0.1).log_prob(y[:1])),
    ("`obs` has shape", lambda: mt.Probit(f()(X, task)).log_prob(y[1:] > 0)),
    ("`obs` holds NaN", lambda: mt.Gaussian(f()(X, task), 0.1).log_prob(spoiled(y, np.nan))),
    ("`obs` holds -1", lambda: mt.Probit(f()(X, task)).log_prob(y.sign())),
    (
        "`obs` holds 0.5",
        lambda: mt.Expected(lambda f: dist.Poisson(f.exp()), f()(X, task)).log_prob(spoiled(task, 0.5)),
    ),
    ("`variance` has shape", lambda: mt.Gaussian(f()(X, task), torch.ones(21, 1))),
    ("`variance` has 5 values", lambda: mt.Gaussian(f()(X, task), torch.ones(5))),
    ("`variance` must be positive", lambda: mt.Gaussian(f()(X, task), -1.0)),
    ('by="row"', lambda: mt.Gaussian(f()(X[:3], [1, 1, 0]), [0.1, 0.2, 0.3])),
    ("`fn` turned", lambda: mt.Expected(lambda f: dist.Normal(f, torch.ones(21, 1)), f()(X, task))),
    ("`f` must be latent", lambda: mt.Probit(y)),
    ("operand` has shape", lambda: f()(X, task) + y[:, None]),
    ("same GP", lambda: (g := f())(X, task) + g(X, task)),
    ("`lengthscale` must be positive", lambda: mt.Matern32(-1.0)),
    ("`lengthscale` has 3 values", lambda: mt.SparseGP("f", mt.Matern32([1, 2, 3]), X)),
    ("prior of `variance` allows negative", lambda: mt.Matern32(variance=dist.Normal(0.0, 1.0))),
    ("`columns` is", lambda: mt.SparseGP("f", mt.Linear(columns=[2]), X)),
    ("`W` must have shape", lambda: mt.ICM(K, 3, rank=2, W=torch.ones(2, 3))),
    ("`rank` has 3 settings", lambda: mt.LMC([K, K], 3, rank=[1, 1, 1])),
    ("`num_tasks` must be", lambda: mt.ICM(K, 2.5)),
    ("same `num_tasks`", lambda: mt.ICM(K, 2) + mt.ICM(K, 3)),
    ("`cholesky` must be lower", lambda: mt.ICM(K, 2, cholesky=torch.ones(2, 2))),
    ("ambiguous", lambda: mt.ICM(K, 3) + K),
    ("ambiguous", lambda: K + mt.ICM(K, 3)),
    ("`inducing` holds NaN", lambda: mt.SparseGP("f", K, spoiled(X, np.nan))),
    ("`inducing` must be the inducing inputs", lambda: mt.SparseGP("f", K, 20)),
    ("GB.*`coupled=False`", lambda: mt.SparseGP("f", mt.ICM(K, 139), torch.randn(200, 1)).guide(coupled=True)),
    ("outside the data plate", lambda: in_plate(f)),
    (r"fixed\(value\)", lambda: pyro.poutine.trace(computed_inside)()),
    ("outside the plate", lambda: in_plate(lambda: exact().marginal(X, task, noise=0.1))),
    ("outside the plate", observed_in_plate),
    ("`obs` has shape", lambda: exact().marginal(X, task, noise=0.1).log_prob(y[:, None])),
    ("`y` has shape", lambda: exact().condition(X, task, y[1:], noise=0.1)),
    ("`noise` has 2 values", lambda: exact().marginal(X, task, noise=[0.1, 0.2])),
    ("`mean` returned", lambda: mt.GP("f", K, mean=torch.nn.Linear(2, 2)).condition(X, None, y, noise=0.1)),
    ("noise is too small", lambda: mt.GP("f", K, dense=True).marginal(X[[0] * 9], noise=1e-20).log_prob(y[:9])),
    ("kernel may not be positive definite", lambda: mt.SparseGP("f", Indefinite(), X)()),
    ("GB.*inducing=", lambda: mt.GP("f", K).marginal(torch.randn(60_000), noise=0.1).log_prob(torch.zeros(60_000))),
    ("GB.*inducing=", lambda: mt.MultitaskGP(torch.randn(60_000), torch.randn(60_000), inducing=None)),
    ("joint covariance of 30,000", lambda: f()(torch.zeros(30_000, 2), torch.zeros(30_000)).covariance),
    ("`lr` must be", lambda: mt.NaturalGradient({"lr": 0.1})),
    ("`X` holds NaN", lambda: mt.MultitaskGP(spoiled(X, np.nan), y, task)),
    ("`X` has the column 'site'", lambda: mt.MultitaskGP(pd.DataFrame({"x": y, "site": "a"}), y, task)),
    ("`y` has shape", lambda: mt.MultitaskGP(X, y[1:], task)),
    ("`y` has shape", lambda: mt.MultitaskGP(X, y[:, None], task)),
    ("`y` must hold", lambda: mt.MultitaskGP(X, spoiled(y, np.inf), task)),
    ("`y` holds", lambda: mt.MultitaskGP(X, task, likelihood="bernoulli")),
    ("`y` holds", lambda: mt.MultitaskGP(X, y, likelihood=lambda f: dist.Poisson(f.exp()))),
    ("`y` holds.*positive", lambda: mt.MultitaskGP(X, y, transform="log")),
    ("`task` has shape", lambda: mt.MultitaskGP(X, y, task[1:])),
    ("`task` holds fractional", lambda: mt.MultitaskGP(X, y, spoiled(task, 0.5))),
    ("`task` is missing in", lambda: mt.MultitaskGP(X, y, spoiled(task, np.nan))),
    ("`task` holds.*out of range", lambda: mt.MultitaskGP(X, y, spoiled(task, 7), kernel=mt.ICM(K, 3))),
    ("same index in different orders", lambda: mt.MultitaskGP(pd.DataFrame(X.numpy()), pd.Series(y).sort_values())),
    ("`likelihood` is", lambda: mt.MultitaskGP(X, y, likelihood="normal")),
    ("`inducing` must be", lambda: mt.MultitaskGP(X, y, inducing=0)),
    ("`inducing=None`", lambda: mt.MultitaskGP(X, y > 0, likelihood="bernoulli", inducing=None)),
    ("`known_noise` has shape", lambda: mt.MultitaskGP(X, y, known_noise=y[1:].abs())),
    ("`batch_size` needs inducing", lambda: mt.fit(mt.MultitaskGP(X, y), batch_size=5, progress=False)),
    ("`task` holds 'd'", lambda: posterior().predict(X, "d")),
    ("`task` is missing", lambda: posterior().predict(X)),
    ("`y` has shape", lambda: posterior().predict(X, "a").log_prob(y[:, None])),
    ("`level` must", lambda: posterior().predict(X, "a").interval(90)),
    ("`init` must", lambda: mt.sample(mt.MultitaskGP(X, y), init=posterior())),
    ("nothing to sample", lambda: mt.sample(mt.MultitaskGP(X, y, kernel=K, priors=False), progress=False)),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_the_error_names_the_argument(message, call):
    with pytest.raises((ValueError, TypeError, torch.linalg.LinAlgError), match=message):
        call()


@pytest.mark.parametrize("labels", [y.sign(), (y > 0)[:, None]], ids=["outside the support", "a column"])
def test_bad_labels_are_refused_under_mcmc_and_by_fit(labels):
    model = problems.sparse_model(mt.SparseGP("f", mt.ICM(K, 3), X[:4]), X, task, labels, mt.Probit)
    with pytest.raises(ValueError, match="`obs`"):
        infer.MCMC(infer.NUTS(model), 2, disable_progbar=True).run()
    with pytest.raises(ValueError, match="`obs`"):
        mt.fit(model, progress=False)
