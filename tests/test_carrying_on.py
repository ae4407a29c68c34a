"""Fresh readings, warm starts and Ctrl-C."""

import dense
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from problems import close

import pyro_mtgp as mt
from pyro_mtgp.workflow import fitting

pytestmark = pytest.mark.filterwarnings("ignore:.*Raise")
rng = np.random.default_rng(0)
X, TASK = rng.uniform(0, 6, (60, 1)), np.arange(60) % 3
SIGN, NOISE, W = np.array([1.0, -2.0, 0.5]), np.array([0.02, 0.05, 0.01]), np.array([[1.0], [-2.0], [0.5]])
Y = np.sin(X[:, 0]) * SIGN[TASK] + rng.normal(size=60) * NOISE[TASK] ** 0.5
FRESH = np.array([[5.5], [7.0], [7.5], [8.0]]), np.array([-0.7, 0.6, -1.9, 1.0]), np.array([0, 0, 1, 0])
NEW, NEW_TASK, Z = np.array([[5.0], [7.2], [8.0]]), np.array([2, 2, 1]), np.linspace(0, 6, 6)[:, None]
KERNEL = mt.ICM(mt.Matern52(mt.fixed(1.5), mt.fixed(1.0)), 3, W=mt.fixed(W), diagonal=mt.fixed(0.04))
TERMS = [(np.hstack([W, 0.2 * np.eye(3)]), dense.stationary("Matern52", 1.5, 1.0))]
HELD = {"kernel": KERNEL, "noise": mt.fixed(NOISE), "mean": mt.fixed(0.0)}


def fit(*data, init=None, batch_size=None, **options):
    return mt.fit(mt.MultitaskGP(*data, **options), init=init, batch_size=batch_size, progress=False)


def conditioned(mean, covariance):
    """The first three values, given that the others are the fresh readings."""
    gain = covariance[:3, 3:] @ np.linalg.inv(covariance[3:, 3:] + np.diag(NOISE[FRESH[2]]))
    return mean[:3] + gain @ (FRESH[1] - mean[3:]), covariance[:3, :3] - gain @ covariance[3:, :3]


def assert_moments(p, mean, covariance, tolerance=1e-5):
    close(p.mean, mean, tolerance)
    close(p.latent.covariance, covariance, tolerance)
    close(p.variance, np.diag(covariance) + NOISE[NEW_TASK], tolerance)


def test_fresh_readings_give_what_an_exact_gp_on_all_rows_does():
    posterior, tasks = fit(X, Y, TASK, inducing=None, **HELD), np.r_[TASK, FRESH[2]]
    truth = dense.exact(TERMS, np.r_[X, FRESH[0]], tasks, np.r_[Y, FRESH[1]], NOISE[tasks], NEW, NEW_TASK)
    assert_moments(posterior.predict(NEW, NEW_TASK, given=FRESH), *truth)
    assert_moments(posterior.predict(NEW, NEW_TASK), *dense.exact(TERMS, X, TASK, Y, NOISE[TASK], NEW, NEW_TASK))


@pytest.mark.parametrize("how", ["collapsed", "explicit", "sampled", "loaded", "own"])
def test_fresh_readings_condition_a_sparse_posterior(how, tmp_path):
    posterior = fit(X, Y, TASK, inducing=mt.fixed(Z), batch_size=60 if how == "explicit" else None, **HELD)
    given = FRESH
    if how == "sampled":
        posterior = mt.sample(posterior.model, init=posterior, draws=4, progress=False)
    if how == "loaded":
        posterior.save(tmp_path / "fit")
        posterior = mt.load(tmp_path / "fit")
    if how == "own":
        gp, given = mt.CollapsedGP("f", KERNEL, mt.fixed(Z)), (FRESH[0], FRESH[2], FRESH[1])

        def model(X, task, y=None):
            pyro.sample("y", gp.marginal(X, task, noise=NOISE, by="task"), obs=y)

        posterior = mt.fit(model, X, TASK, Y, progress=False)
    q = dense.optimal(TERMS, Z, X, TASK, Y, NOISE[TASK])
    joint = dense.conditional(TERMS, Z, np.r_[NEW, FRESH[0]], np.r_[NEW_TASK, FRESH[2]], *q)
    assert_moments(posterior.predict(NEW, NEW_TASK, given=given), *conditioned(*joint), 1e-4)


def test_wide_readings_may_name_some_tasks_and_follow_the_transform():
    x = np.linspace(0, 6, 20)
    wide = pd.DataFrame(np.exp(np.sin(x)[:, None] * SIGN), columns=list("abc"))
    posterior = fit(x, wide, transform="log", **HELD)
    p = posterior.predict([7.5], given=([7.5], {"b": [np.exp(-2.0)]}))
    q = fit(np.r_[x, 7.5], pd.concat([wide, pd.DataFrame({"b": [np.exp(-2.0)]})]), transform="log", **HELD)
    close(p.mean, q.predict([7.5]).mean, 1e-6)
    many = posterior.predict(np.full(1001, 7.5), given=([7.5], {"b": [np.exp(-2.0)]})).latent  # as drawn functions
    assert ((many.sample(60)[:, 0].mean(0) - p.latent.mean) / p.latent.stddev).abs().max() < 0.5
    with pytest.raises(ValueError, match=r"`given`.*\['z'\]"):
        posterior.predict([7.5], given=([7.5], {"b": [1.0], "z": [1.0]}))
    with pytest.raises(ValueError, match="`given` needs"):
        fit(x, x > 3, likelihood="bernoulli", inducing=3).predict([1.0], given=([1.0], [True]))


@pytest.mark.parametrize("options", [{}, {"likelihood": "student_t", "inducing": 8}])
def test_a_fit_takes_in_a_new_task_from_where_it_ended(options, tmp_path):
    labels, old = np.array(["m", "z", "a"])[TASK], TASK < 2
    fit(X[old], Y[old], labels[old], **options).save(tmp_path / "fit")
    rows, before = old | (np.arange(60) < 24), mt.load(tmp_path / "fit")
    warm, cold = (fit(X[rows], Y[rows], labels[rows], init=init, **options) for init in (before, None))
    assert warm.tasks == ["a", "m", "z"] and warm.model.form == before.model.form
    close(warm.predict(Z, "a").mean, 0.5 * np.sin(Z[:, 0]), 0.2)
    assert warm.objective > cold.objective - 2


@pytest.mark.parametrize("options", [{"kernel": mt.Matern52()}, {"likelihood": "student_t", "inducing": 8}])
def test_more_rows_start_near_their_optimum(options):
    before = fit(X[:54], Y[:54], TASK[:54], **options)
    warm, cold = (fit(X, Y, TASK, init=init, **options) for init in (before, None))
    assert warm.history[0][1] < warm.history[-1][1] + 10 and abs(warm.objective - cold.objective) < 1
    with pytest.raises(ValueError, match="other columns"):
        fit(np.c_[X, X], Y, TASK, init=before, **options)


def test_inducing_inputs_follow_rows_in_a_new_region():
    before, x = fit(X, np.sin(X[:, 0]), kernel=mt.Matern52(mt.fixed(2.0)), inducing=12), np.r_[X, X + 30]
    after = fit(x, np.sin(x[:, 0]), kernel=mt.Matern52(mt.fixed(2.0)), inducing=12, init=before)
    close(after.predict(Z[1:5] + 30).mean, np.sin(Z[1:5, 0] + 30), 0.15)


@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": mt.Matern52()}, {"inducing": 8, "batch_size": 20}, {"likelihood": "student_t", "inducing": 8}],
)
def test_ctrl_c_returns_the_fit_so_far(options, monkeypatch):
    calls, threads = iter(range(100)), torch.get_num_threads()

    def report(*_):
        if next(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(fitting._Plan, "report", report)
    with pytest.warns(UserWarning, match="Interrupted"):
        posterior = fit(X, Y, TASK, **options)
    close(posterior.predict(Z[1:5], 1).mean, -2 * np.sin(Z[1:5, 0]), 0.4)
    assert not pyro.get_param_store().keys() and torch.is_grad_enabled() and torch.get_num_threads() == threads
