"""`sample` as users meet it, and what its posterior reports."""

import os
import subprocess
import sys

import arviz
import dense
import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import close
from scipy import stats

import pyro_mtgp as mt
from pyro_mtgp.workflow import prediction, sampling
from pyro_mtgp.workflow.diagnosis import problems

pytestmark = pytest.mark.filterwarnings("ignore:.*Raise")
matplotlib.use("agg")

rng = np.random.default_rng(0)
X = pd.DataFrame({"depth": np.linspace(100, 700, 24)})
Y = pd.DataFrame(np.sin(X.to_numpy() / 90) * [5, -0.1] + rng.normal(size=(24, 2)) * [1, 0.03], columns=["lead", "zinc"])
SHORT = {"warmup": 40, "draws": 30, "progress": False}


def fitted(y=Y, **options):
    return mt.fit(mt.MultitaskGP(X, y, kernel=mt.Matern52(), **options), progress=False)


@pytest.fixture(scope="module")
def labels():
    return fitted(Y.lead > 0, likelihood="bernoulli", inducing=5)


@pytest.fixture(scope="module")
def drawn():
    fit = fitted(inducing=6)
    return mt.sample(fit.model, init=fit, **SHORT)


def test_a_seed_gives_the_same_draws_on_any_number_of_cores(labels):
    state = torch.get_rng_state()
    one, two, other = (
        mt.sample(labels.model, init=labels, cores=cores, seed=seed, **SHORT).draws["f.kernel.variance"]
        for cores, seed in ((1, 3), (2, 3), (2, 4))
    )
    close(one, two, 1e-6)
    assert not one[0].equal(one[1]) and not torch.allclose(one, other) and torch.get_rng_state().equal(state)


SCRIPT = """
import os, torch, pyro, pyro.distributions as dist, pyro_mtgp as mt
print("top")
{before}
X = torch.linspace(0, 5, 20)
gp = mt.SparseGP("f", mt.Matern52(dist.LogNormal(0.0, 1.0)), mt.fixed(X[::5]))
def model():
    f = gp()
    with pyro.plate("data", 20):
        pyro.sample("y", mt.Probit(f(X)), obs=X.sin() > 0)
print(tuple(mt.sample(model, warmup=20, draws=10, cores=2, progress=False).draws["f.u"].shape))
"""


@pytest.mark.parametrize("before", ["", "del os.fork"], ids=["fork", "spawn"])
def test_chains_run_from_a_script_with_no_main_guard(before, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(before=before))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, env=os.environ)
    assert done.stdout == "top\n(2, 10, 4)\n" and "run in turn" not in done.stderr, done.stderr


@pytest.mark.parametrize("cores", [1, 2])
def test_ctrl_c_keeps_the_draws_so_far(labels, monkeypatch, cores):
    class Impatient(sampling.tqdm):
        seen = 0

        def update(self, n=1):
            self.seen += n
            if self.seen == 250:
                raise KeyboardInterrupt

    monkeypatch.setattr(sampling, "tqdm", Impatient)
    with pytest.warns(UserWarning, match="Interrupted"):
        kept = mt.sample(labels.model, init=labels, cores=cores, **SHORT | {"draws": 100_000})
    assert 100 < kept.shape.numel() <= 210 and kept.predict(X).mean.isfinite().all()


def test_holding_theta_leaves_the_free_form_q(labels):
    held = mt.sample(labels.model, init=labels, hold=True, **SHORT | {"draws": 300})
    assert list(held.draws) == ["f.u"] and "f.kernel.variance" in held.held
    close(held.predict(X).mean, labels.predict(X).mean, 0.06)
    with pytest.raises(ValueError, match="`hold` names"):
        mt.sample(labels.model, init=labels, hold=["variance"])


def test_u_is_drawn_exactly_under_gaussian_noise():
    x, y, Z = X.to_numpy() / 100, Y.lead.to_numpy(), np.array([[2.0], [4.0], [6.0]])
    gp = mt.SparseGP("f", mt.Matern52(mt.fixed(1.5), mt.fixed(9.0)), mt.fixed(Z))

    def model():
        f = gp()
        with pyro.plate("data", len(y)):
            pyro.sample("y", mt.Gaussian(f(x), 2.0), obs=y)

    u = mt.sample(model, draws=400, progress=False).to_arviz().posterior["f.u"].values.reshape(-1, 3)
    terms = [(np.ones((1, 1)), dense.stationary("Matern52", 1.5, 9.0))]
    m, S = dense.optimal(terms, Z, x, np.zeros(len(y), int), y, np.full(len(y), 2.0))
    white = np.linalg.solve(np.linalg.cholesky(S), (u - m).T)
    assert np.abs(white.mean(1)).max() < 0.13 and np.abs(np.cov(white) - np.eye(3)).max() < 0.18


def test_a_prediction_is_the_mixture_over_draws_whatever_it_keeps(drawn, monkeypatch):
    kept = drawn.predict(X[:3], "zinc")
    monkeypatch.setattr(prediction, "MAX_KEPT", 0)
    streamed = drawn.predict(X[:3], "zinc")
    each = [drawn.function(i)(X[:3].to_numpy(), [1] * 3) for i in range(60)]
    means, variances = torch.stack([f.mean for f in each]), torch.stack([f.variance for f in each])
    for p in (kept, streamed):
        close(p.latent.mean, means.mean(0))
        close(p.latent.variance, variances.mean(0) + means.var(0, correction=0))
    close(streamed.interval(0.8)[1], kept.interval(0.8)[1])
    assert len(streamed._parts) == 1


def test_arviz_gets_labels_statistics_and_rows(drawn):
    data = drawn.to_arviz()
    B, u = data.posterior["f.B"], data.posterior["f.u"]
    assert B.dims == ("chain", "draw", "task", "other_task") and list(B.task.values) == ["lead", "zinc"]
    assert u.shape == (2, 30, 2, 6) and "f.kernel.W" not in data.posterior
    assert {"diverging", "energy", "tree_depth", "step_size"} <= set(data.sample_stats.data_vars)
    close(B.values.reshape(-1, 2, 2), drawn.task_covariances())
    f, rows = drawn.function(7), drawn.model.data
    close(data.observed_data["y"].values, rows.y)
    assert data.posterior_predictive["y"].shape == (2, 30, 48) and data.prior_predictive["y"].shape == (1, 60, 48)
    assert abs(np.corrcoef(data.posterior_predictive["y"].mean(["chain", "draw"]), rows.y)[0, 1]) > 0.9
    # u is each task's f at Z, less its mean, which a draw knows to within a few standard deviations.
    at_Z = f(f.inducing, [0] * 6)
    assert ((torch.tensor(u.values[0, 7, 0]) + Y.lead.mean() - at_Z.mean).abs() < 4.5 * at_Z.stddev).all()
    assert "f.correlation[lead, zinc]" in arviz.summary(data, var_names=["f.correlation", "noise"]).index
    arviz.plot_trace(data, var_names=["noise"])
    arviz.plot_energy(data)


@pytest.mark.filterwarnings("ignore")
def test_loo_agrees_with_the_closed_form_and_compares_models(drawn, labels):
    exact = fitted()
    closed = float(exact.leave_one_out().log_prob(exact.model.data.y).sum())
    sampled = mt.sample(exact.model, init=exact, **SHORT | {"draws": 100}).to_arviz()
    loo = arviz.loo(sampled)
    assert closed - 8 < float(getattr(loo, "elpd_loo", None) or loo.elpd) < closed
    ranking = arviz.compare({"exact": sampled, "one point": fitted(inducing=1).to_arviz(200)})
    assert list(ranking.index) == ["exact", "one point"]
    assert labels.to_arviz(50).log_likelihood["y"].shape == (1, 50, 24)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_default_priors_predict_on_the_scale_of_the_data(unit):
    data = fitted(unit * (Y + 50), inducing=6).to_arviz(400)
    y, drawn = data.observed_data["y"].values.reshape(24, 2), data.prior_predictive["y"].values.reshape(-1, 24, 2)
    low, middle, high = np.quantile(np.sqrt(((drawn - y.mean(0)) ** 2).mean(1)) / y.std(0), [0.05, 0.5, 0.95], 0)
    assert (low > 0.2).all() and (low < 1).all() and (abs(np.log(middle)) < np.log(2.2)).all() and (high < 8).all()
    correlation = data.prior["f.correlation"].values.ravel()
    assert stats.kstest(correlation, stats.uniform(-1, 2).cdf).statistic < 0.2


def test_poor_convergence_is_put_in_words():
    good = torch.randn(2, 1000, 2).double()
    fine = {"diverging": torch.zeros(2, 1000).bool(), "lp": good[..., 0], "reached_max_treedepth": torch.zeros(2, 1000)}
    assert problems(["a", "b"], good, fine) == []
    apart, sticky = good + torch.tensor([[[0, 0]], [[0, 1]]]), good[:, :50].repeat_interleave(20, 1)
    assert "disagree on b" in problems(["a", "b"], apart, fine)[0]
    assert "Raise `draws` to about" in problems(["a", "b"], sticky, fine)[-1]
    assert "`target_accept`" in problems(["a", "b"], good, fine | {"diverging": good[..., 0] > 2})[0]
    assert "never moved" in problems(["a", "b"], good, fine | {"lp": torch.ones(2, 1000)})[0]


def test_a_chain_that_fails_says_why(labels):
    parent = os.getpid()

    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0), obs=pyro.sample("z", dist.Normal(0.0, 1.0)))
        if os.getpid() != parent:
            raise OSError("no licence")

    with pytest.raises(RuntimeError, match=r"(?s)A chain failed.*no licence"):
        mt.sample(model, warmup=0, draws=5, cores=2, progress=False)


def test_masked_rows_are_not_scored_and_deterministic_sites_are_kept():
    gp, seen = mt.SparseGP("f", mt.Matern52(dist.LogNormal(0.0, 1.0)), mt.fixed([0.0, 3.0])), torch.arange(6) != 2

    def model():
        f = gp()
        pyro.deterministic("ends", f([0.0, 5.0]).mean)
        with pyro.plate("data", 6), pyro.poutine.mask(mask=seen):
            pyro.sample("y", mt.Gaussian(f(torch.arange(6)), 1.0), obs=torch.where(seen, 1.0, -999.0))

    data = mt.sample(model, chains=1, **SHORT).to_arviz()
    assert data.log_likelihood["y"].shape == (1, 30, 5) and data.log_likelihood["y"].min() > -10
    assert data.posterior["ends"].shape == (1, 30, 2)


def test_models_that_nuts_would_get_wrong_are_refused():
    def bounded():
        top = pyro.sample("top", dist.LogNormal(0.0, 0.5))
        pyro.sample("y", dist.Normal(pyro.sample("b", dist.Uniform(0.0, top)), 1.0), obs=torch.tensor(0.3))

    def noisy():
        pyro.sample("y", dist.Normal(pyro.sample("b", dist.Normal(0.0, 1.0)) + torch.rand(()), 1.0), obs=torch.ones(()))

    for model, message in ((bounded, 'bounds of the site "b"'), (noisy, "at random")):
        with pytest.raises(ValueError, match=message):
            mt.sample(model, **SHORT)
