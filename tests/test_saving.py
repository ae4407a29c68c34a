"""`save` and `load`."""

import json
import signal
import subprocess
import sys
import zipfile
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import close

import pyro_mtgp as mt

pytestmark = pytest.mark.filterwarnings("ignore:.*Raise")
rng = np.random.default_rng(0)
X, TASK = pd.DataFrame({"depth": rng.uniform(0, 6, 40), "age": rng.normal(size=40)}), rng.choice(["a", "$b$"], 40)
Y = np.sin(X.depth.to_numpy()) + (TASK == "a") + 0.1 * rng.normal(size=40)
GRADE, NEW = np.digitize(Y, [0, 1]), X[:5] + 0.1
BRIEFLY = {"chains": 1, "warmup": 8, "draws": 5, "max_tree_depth": 2, "progress": False}
RICH = mt.LMC([mt.Linear(columns=1) + mt.Matern12(dist.Gamma(2.0, 1.0)), mt.Periodic(period=mt.fixed(6.0))], 2)


def quadratic(a, b, scale):
    return (1 + torch.cdist(a, b).square() / scale) ** -1


CASES = {
    "exact": (Y, {"inducing": None, "kernel": mt.ICM(mt.Matern52(), 2, cholesky=True)}, {}),
    "collapsed": (np.exp(Y), {"kernel": RICH * mt.Matern32(), "mean": "linear", "transform": "log"}, {}),
    "minibatches": (Y, {"kernel": mt.Matern52(), "priors": False}, {"batch_size": 20, "coupled": False}),
    "ep": (np.where(Y > 0.5, "yes", "no"), {"likelihood": "bernoulli"}, {"method": "ep"}),
    "softmax": (np.array(["x", "y", "z"])[GRADE], {"likelihood": "softmax"}, {}),
    "ordinal": (10 * GRADE, {"likelihood": "ordinal"}, {}),
    "mixed": (GRADE, {"likelihood": ["negative_binomial", "heteroscedastic"], "exposure": 2.0}, {}),
    "custom": (
        Y,
        {
            "likelihood": lambda f, width: dist.Normal(f, width),
            "parameters": {"width": 1.0},
            "kernel": mt.CustomKernel(quadratic, scale=dist.LogNormal(0.0, 1.0)),
            "mean": torch.nn.Linear(2, 1),
        },
        {},
    ),
}


def assert_alike(loaded, posterior, *rows):
    p, q = loaded.predict(*rows), posterior.predict(*rows)
    for name in ("mean", "variance", "median"):
        close(getattr(p, name), getattr(q, name), 1e-9)
    close(p.latent.covariance, q.latent.covariance, 1e-9)
    assert loaded.task_correlation().equal(posterior.task_correlation())
    assert repr(loaded.summary()) == repr(posterior.summary())
    for name in ("objective", "tasks", "held", "problems", "history", "shape"):
        assert getattr(loaded, name) == getattr(posterior, name)


@pytest.mark.parametrize("name", CASES)
def test_a_fit_and_its_draws_come_back(name, tmp_path):
    y, options, how = CASES[name]
    model, path = mt.MultitaskGP(X, y, TASK, **{"inducing": 4} | options), tmp_path / "posterior"
    fitted = mt.fit(model, max_steps=10, progress=False, **how)
    for posterior in (fitted, mt.sample(model, init=fitted, **BRIEFLY)):
        posterior.save(path)
        own = (
            mt.MultitaskGP(X[:9], y[:9], TASK[:9], **options | {"mean": torch.nn.Linear(2, 1)})
            if name == "custom"
            else None
        )
        mt.load(path, own).save(path)
        assert_alike(loaded := mt.load(path, own), posterior, NEW, "a")
        assert name == "custom" or loaded.draw_functions(2)(NEW, "a").isfinite().all()
        with np.load(path) as arrays:
            numbers = np.concatenate([x.ravel() for key, x in arrays.items() if key != "header"])
        assert np.isin(X.depth, numbers).any() == (name == "exact")
    close(loaded.to_arviz().posterior["f.B"], posterior.to_arviz().posterior["f.B"])
    if name == "custom":
        other = mt.CustomKernel(quadratic, columns=0, scale=1.0)
        with pytest.raises(ValueError, match="another kernel"):
            mt.load(path, mt.MultitaskGP(X, y, TASK, **options | {"kernel": other}))
    with pytest.raises(ValueError, match="init=posterior"):
        mt.fit(loaded.model)
    assert not pyro.get_param_store().keys()


def own_model(kind):
    kernel, net = mt.ICM(mt.Matern52(dist.LogNormal(0.0, 1.0)), 2), torch.nn.Linear(2, 1).double()
    gp = mt.GP("f", kernel) if kind is mt.GP else kind("f", kernel, np.linspace(-1, 1, 4))

    def model(X, task, y=None):
        X, noise = pyro.module("net", net)(X), pyro.param("noise", torch.tensor(0.5), dist.constraints.positive)
        if kind is not mt.SparseGP:
            return pyro.sample("y", gp.marginal(X, task, noise=noise), obs=y)
        f = gp()
        with pyro.plate("data", len(X)):
            pyro.sample("y", mt.Gaussian(f(X, task), noise), obs=y)

    return model, net


@pytest.mark.parametrize("kind", [mt.GP, mt.CollapsedGP, mt.SparseGP])
def test_a_model_of_the_users_is_passed_back_in(kind, tmp_path):
    data, path, (model, _) = (torch.tensor(X.values), (TASK == "a") * 1, Y), tmp_path / "own", own_model(kind)
    fitted = mt.fit(model, *data, max_steps=10, progress=False)
    for posterior in (fitted, mt.sample(model, init=fitted, **BRIEFLY)):
        posterior.save(path)
        fresh, net = own_model(kind)
        weight = net.weight.detach().clone()
        assert_alike(mt.load(path, fresh), posterior, data[0][:5] + 0.1, data[1][:5])
        assert net.weight.equal(weight)
    with pytest.raises(ValueError, match="`model`"):
        mt.load(path)
    with pytest.raises(ValueError, match="`model` has a `other`"):
        mt.load(path, lambda X: pyro.param("other", X)).predict(data[0])


def test_a_posteriors_function_keeps_fitted_values_that_have_no_constraint():
    gp, x = mt.CollapsedGP("f", mt.ICM(mt.Matern52(), 2), X.values[:4], mean=torch.nn.Linear(2, 1)), X.values
    task = (TASK == "a") * 1
    posterior = mt.fit(lambda: pyro.sample("y", gp.marginal(x, task, noise=0.1), obs=Y), max_steps=10, progress=False)
    f, p = posterior.function()(x, task), posterior.predict().latent
    close(torch.stack([f.mean, f.variance]), torch.stack([p.mean, p.variance]))


@pytest.fixture
def saved(tmp_path):
    labels = [date(2020, 1, 1 + (task == "a")) for task in TASK]
    posterior = mt.fit(mt.MultitaskGP(X, Y, labels, kernel=mt.Matern52(), inducing=4), max_steps=10, progress=False)
    posterior.save(tmp_path / "fit")
    return posterior, tmp_path / "fit"


def test_a_process_that_is_killed_while_it_saves_leaves_the_earlier_file(saved):
    posterior, path = saved
    before = path.read_bytes()
    script = f"""
import os, numpy, pyro_mtgp as mt
loaded = mt.load({str(path)!r})
print(loaded.predict([[1.0, 0.0]], loaded.tasks[1]).mean.item(), flush=True)
numpy.savez = lambda file, **_: (file.write(b"half"), file.flush(), os.kill(os.getpid(), 9))
loaded.save({str(path)!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL and path.read_bytes() == before
    close(posterior.predict([[1.0, 0.0]], date(2020, 1, 2)).mean, float(done.stdout), 1e-12)


def test_a_damaged_or_newer_file_is_refused(saved):
    posterior, path = saved
    whole, inside = path.read_bytes(), zipfile.ZipFile(path).getinfo("1.npy").header_offset - 2
    for damaged in (b"", whole[: len(whole) // 2], whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            mt.load(path)
    with open(path, "wb") as file:
        np.savez(file, header=json.dumps({"kind": "posterior", "version": 99, "contents": None}))
    with pytest.raises(ValueError, match="format 99"):
        mt.load(path)
    with open(path, "wb") as file:
        np.savez(file, header=np.array([print], dtype=object))
    with pytest.raises(ValueError, match="is damaged"):
        mt.load(path)
    with pytest.raises(ValueError, match="`path`"):
        posterior.save(path / "no" / "folder")


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("saved/*.npz")), ids=lambda path: path.stem)
def test_a_file_of_each_format_still_opens(path):
    """Each was written by the release that brought in its format, which also gave the predictions beside it."""
    expected, p = json.loads(path.with_suffix(".json").read_text()), mt.load(path).predict(NEW, "a")
    close(torch.stack([p.mean, p.variance]), expected, 1e-7)
