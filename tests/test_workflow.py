"""MultitaskGP, fit, sample and predict."""

import dense
import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import close
from pyro import infer
from scipy import optimize, special, stats

import pyro_mtgp as mt

rng = np.random.default_rng(0)
X = rng.uniform(0, 6, size=(30, 1))
F = np.sin(X) * [1.0, -20.0, 0.5] + [0.0, 100.0, 3.0]
Y = F + rng.normal(size=F.shape) * [0.1, 2.0, 0.05]
Y[(X[:, 0] > 2) & (X[:, 0] < 4), 0] = np.nan
ROW, TASK = np.nonzero(~np.isnan(Y))
NEW = np.linspace(0.5, 5.5, 7)[:, None]
TRUTH, SD = np.sin(NEW) * [1.0, -20.0, 0.5] + [0.0, 100.0, 3.0], np.array([1.0, 20.0, 0.5])


def fit(*data, batch_size=None, **options):
    return mt.fit(mt.MultitaskGP(*data, **options), batch_size=batch_size, progress=False)


@pytest.fixture(scope="module")
def exact():
    return fit(X, Y, kernel=mt.Matern52())


def test_an_exact_fit_is_dense_algebra_in_the_datas_units(exact):
    values = {name: value.numpy() for name, value in exact.values.items()}
    A = np.hstack([values["f.kernel.W"], np.diag(values["f.kernel.diagonal"] ** 0.5)])
    terms, centre = [(A, dense.stationary("Matern52", values["f.kernel.lengthscale"], 1.0))], np.nanmean(Y, 0)
    y, noise, tasks = Y[ROW, TASK] - centre[TASK], values["noise"], np.tile(np.arange(3), 7)
    close(exact.objective, dense.log_normal(y, dense.covariance(terms, X[ROW], TASK) + np.diag(noise[TASK])), 1e-5)
    mean, covariance = dense.exact(terms, X[ROW], TASK, y, noise[TASK], NEW.repeat(3, 0), tasks)
    p = exact.predict(NEW)
    normal = stats.norm(mean.reshape(7, 3) + centre, np.sqrt(np.diag(covariance).reshape(7, 3) + noise))
    for got, want in [
        (p.mean, normal.mean()),
        (p.variance, normal.var()),
        (p.latent.covariance, covariance),
        (p.covariance, covariance + np.diag(noise[tasks])),
        (p.log_prob(TRUTH), normal.logpdf(TRUTH)),
        (torch.stack(p.interval(0.8)), normal.interval(0.8)),
        (exact.task_correlation(), A @ A.T / np.outer(*[np.linalg.norm(A, axis=1)] * 2)),
    ]:
        close(got, want, 1e-4)
    close(p.sample(5000).flatten(1).T.corrcoef(), p.covariance / p.stddev.flatten().outer(p.stddev.flatten()), 0.06)
    assert p.log_prob(np.where(np.eye(7, 3), np.nan, TRUTH)).isnan().equal(torch.eye(7, 3).bool())
    assert exact.task_correlation()[0, 1] < -0.9 and "noise[1]" in exact.summary().index


@pytest.mark.parametrize(
    "options", [{}, {"inducing": 8}, {"inducing": 8, "tighter": True}, {"inducing": 8, "batch_size": 40}]
)
def test_each_representation_fills_a_gap_from_the_other_tasks(options):
    p = fit(X, Y, kernel=mt.Matern52(), **options).predict(NEW)
    assert np.abs((p.mean.numpy() - TRUTH) / SD).max() < 0.15


def test_without_priors_fit_reaches_the_maximum_likelihood():
    y = Y[:, 2] - Y[:, 2].mean()

    def loss(z):
        return -dense.log_normal(
            y, dense.stationary("SquaredExponential", *np.exp(z[:2]))(X, X) + np.exp(z[2]) * np.eye(30)
        )

    best = optimize.minimize(loss, [0.0, 0.0, -3.0], method="Nelder-Mead", options={"xatol": 1e-6})
    posterior = fit(X, Y[:, 2], kernel=mt.SquaredExponential(), priors=False)
    close(posterior.objective, -best.fun, 1e-5)
    close(posterior.values["f.kernel.lengthscale"], np.exp(best.x[0]), 1e-2)


def test_fit_escapes_the_optimum_that_calls_everything_noise():
    x = torch.linspace(0, 1e4, 150).double()
    y = (x / 150).sin() + 0.1 * torch.randn(150)
    gp = mt.GP("f", mt.SquaredExponential(lengthscale=1e5))

    def model(x, y=None):
        pyro.sample("y", gp.marginal(x, noise=pyro.param("noise", torch.tensor(1.0), dist.constraints.positive)), obs=y)

    assert mt.fit(model, x, y, progress=False).values["noise"] < 0.02


@pytest.mark.parametrize(("family", "rank"), [("Matern12", 1), ("SquaredExponential", 2)])
def test_the_default_kernel_finds_roughness_and_rank(family, rank):
    rng = np.random.default_rng(1)
    x = np.linspace(0, 10, 200)[:, None]
    root = np.linalg.cholesky(dense.stationary(family, 1.0, 1.0)(x, x) + 1e-9 * np.eye(200))
    y = root @ rng.normal(size=(200, rank)) @ rng.normal(size=(rank, 5)) + 0.02 * rng.normal(size=(200, 5))
    assert repr(fit(x, y).model.kernel) == f"ICM({family}(), 5, rank={rank})"


def test_the_default_kernel_finds_a_second_scale():
    x = np.linspace(0, 100, 200)
    y = 5 * np.sin(x / 15) + 0.3 * np.sin(2 * x) + 0.05 * np.random.default_rng(0).normal(size=200)
    short, long = sorted(float(value) for name, value in fit(x, y).values.items() if name.endswith("lengthscale"))
    assert long > 10 * short


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([1e-8, 1.0, 1e8]), st.sampled_from([None, 6]), st.sampled_from([pd, pl]))
def test_order_labels_containers_and_units_change_nothing(seed, unit, inducing, frames):
    options = {"kernel": mt.Matern52(), "inducing": inducing}
    want = fit(X, Y, **options).predict(NEW, 1)
    i, labels = np.random.default_rng(seed).permutation(len(ROW)), np.array(["a", "b<i>", "c"])
    table = frames.DataFrame(
        {"x": (X[ROW[i], 0] + 1e3) / unit, "y": (Y[ROW, TASK][i] - 7) * unit, "t": labels[TASK[i]].tolist()}
    )
    posterior = fit(table[["x"]], table["y"], table["t"], **options)
    got = posterior.predict(frames.DataFrame({"other": NEW[:, 0], "x": (NEW[:, 0] + 1e3) / unit}), "b<i>")
    assert posterior.tasks == ["a", "b<i>", "c"]
    np.testing.assert_allclose(got.mean / unit + 7, want.mean, atol=0.03)
    np.testing.assert_allclose(got.stddev / unit, want.stddev, rtol=0.02)


def test_dates_count_days_and_a_period_is_found_in_them():
    times = pd.Series(pd.date_range("2020-01-01", periods=80, freq="13h", tz="Europe/Oslo"))
    y = np.sin(2 * np.pi * np.arange(80) * 13 / 24 / 7) + 0.1 * np.random.default_rng(0).normal(size=80)
    close(fit(times, y, kernel=mt.Periodic()).values["f.kernel.period"], 7, 0.01)


def test_given_values_stay_in_the_datas_units():
    kernel = mt.Independent(mt.Matern52(mt.fixed(1.5), mt.fixed(4.0)), 3)
    posterior = fit(X, Y, kernel=kernel, noise=mt.fixed([0.1, 4.0, 0.2]), inducing=mt.fixed(NEW))
    terms, y = [(np.eye(3), dense.stationary("Matern52", 1.5, 4.0))], (Y - np.nanmean(Y, 0))[ROW, TASK]
    close(posterior.objective, dense.collapsed(terms, NEW, X[ROW], TASK, y, np.array([0.1, 4.0, 0.2])[TASK]), 1e-5)
    far = posterior.predict([[1e3]]).latent
    close(torch.cat([far.mean, far.variance]), [np.nanmean(Y, 0), [4.0] * 3])


@pytest.mark.parametrize("options", [{}, {"inducing": 30}, {"inducing": 30, "batch_size": 30}])
def test_known_noise_adds_to_the_tasks_noise(options):
    known, kernel = 0.3 * rng.random(30), mt.Matern52(mt.fixed(1.5), mt.fixed(0.3))
    posterior = fit(X, Y[:, 2], kernel=kernel, noise=mt.fixed(0.05), known_noise=known, **options)
    K = dense.stationary("Matern52", 1.5, 0.3)(X, X) + np.diag(known + 0.05)
    close(posterior.objective, dense.log_normal(Y[:, 2] - Y[:, 2].mean(), K), 1e-4)
    p = posterior.predict(NEW, known_noise=known[:7])
    close(p.variance - p.latent.variance, known[:7] + 0.05, 1e-6)


def test_a_log_transform_is_right_on_the_original_scale():
    y = np.exp(Y[:, 2])
    posterior, on_logs = fit(X, y, kernel=mt.Matern52(), transform="log"), fit(X, np.log(y), kernel=mt.Matern52())
    p, q = posterior.predict(NEW), on_logs.predict(NEW)
    want = stats.lognorm(q.stddev, scale=q.mean.exp())
    close(
        torch.stack([p.mean, p.variance, p.median, *p.interval(0.9)]),
        [want.mean(), want.var(), want.median(), *want.interval(0.9)],
    )
    close(p.log_prob(y[:7]), want.logpdf(y[:7]))
    close(p.sample(4000).mean(0), want.mean(), 0.01)
    close(posterior.objective, on_logs.objective - np.log(y).sum())
    close(posterior.leave_one_out().median, on_logs.leave_one_out().mean.exp())


@pytest.mark.parametrize("batch_size", [None, 100])
def test_classification(batch_size):
    rng = np.random.default_rng(3)
    x, task = rng.uniform(0, 6, 400), rng.integers(2, size=400)
    label = np.where(2 * np.sin(x) * (2 * task - 1) + rng.normal(size=400) > 0, "yes", "no")
    p = fit(x, label, task, likelihood="bernoulli", inducing=8, batch_size=batch_size).predict(NEW, 1)
    np.testing.assert_allclose(p.mean, special.ndtr(2 * np.sin(NEW[:, 0])), atol=0.13)
    close(p.log_prob(["yes"] * 7).exp(), p.mean)
    close(p.interval(0.5)[1], p.mean > 0.25)


@pytest.mark.parametrize(
    "likelihood", [lambda f: dist.Poisson(f.exp()), lambda f: mt.Expected(lambda f: dist.Poisson(f.exp()), f)]
)
def test_a_likelihood_of_the_users(likelihood):
    counts = np.random.default_rng(0).poisson(np.exp(5 + np.sin(X[:, 0])))
    p = fit(X, counts, likelihood=likelihood, inducing=8).predict(NEW)
    np.testing.assert_allclose(p.mean, np.exp(5 + np.sin(NEW[:, 0])), rtol=0.15)
    low, high = p.interval(0.9)
    np.testing.assert_allclose(high - low, 3.29 * p.stddev, rtol=0.15)


HARD = {
    "one row": (X[:1], Y[:1, 1], None),
    "a task with one row": (X[:, 0], Y[:, 1], np.arange(30) == 0),
    "a constant output and column": (np.c_[X, np.ones(30)], np.c_[Y[:, 1], np.full(30, 0.1)], None),
    "no noise": (X, F[:, :2], None),
    "every row repeated": (X.repeat(2, 0), Y[:, 1].repeat(2), None),
    "a task with no rows": (X, np.c_[Y[:, 1], np.full(30, np.nan)], None),
    "tiny scales": (X * 1e-8, Y[:, :2] * [1e-8, 1e8], None),
    "huge scales": (np.c_[X * 1e8, X**2 * 1e-8], Y[:, 1] * 1e8, None),
    "more inducing inputs than rows": (X[:3], Y[:3, 1:], None),
    "a large offset": (X + 1e9, Y[:, 1] + 1e9, None),
}


@pytest.mark.parametrize("data", HARD.values(), ids=HARD)
@pytest.mark.parametrize("options", [{}, {"inducing": 5, "priors": False, "kernel": mt.SquaredExponential()}])
def test_hard_data_gives_finite_predictions_near_the_data(data, options):
    x, y, task = data
    p = fit(x, y, task, **options).predict(x, task)
    assert p.mean.isfinite().all() and (p.variance > 0).all() and p.variance.isfinite().all()
    assert np.nanmax(np.abs(p.mean.numpy() - y) / p.stddev.numpy()) < 4


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [("bernoulli", X[:, 0] > 3), ("logit", X[:, 0] > 9), ("softmax", X[:, 0] // 2), ("ordinal", X[:, 0] // 2)],
)
def test_separable_classes_stay_finite(likelihood, y):
    p = fit(X, y, likelihood=likelihood, inducing=6).predict(X)
    assert p.log_prob(y).isfinite().all() and (p.latent.variance > 0).all() and np.mean(p.label == y) > 0.9


@settings(max_examples=12)
@given(
    st.integers(0, 99),
    st.booleans(),
    st.sampled_from([np.array, torch.tensor, np.ndarray.tolist, pd.Series, pl.Series]),
)
def test_form_container_and_label_type_change_nothing(exact, seed, wide, hold):
    rng, want = np.random.default_rng(seed), exact.predict(NEW, 2)
    if wide:
        i = rng.permutation(30)
        columns = {name: hold(Y[i, t]) for t, name in enumerate("abc")}
        y = pl.DataFrame(columns).fill_nan(None) if hold is pl.Series else columns
        got = fit(hold(X[i, 0]), y, kernel=mt.Matern52()).predict(hold(NEW[:, 0]), "c")
    else:
        i, labels = rng.permutation(len(ROW)), [[-5, 0, 70], ["a", "b", "c"]][seed % 2]
        task = [labels[t] for t in TASK[i]]
        task = pd.Categorical(task) if seed % 3 == 0 else pl.Series(task) if seed % 3 == 1 else task
        got = fit(hold(X[ROW[i], 0]), hold(Y[ROW, TASK][i]), task, kernel=mt.Matern52()).predict(NEW, labels[2])
    close(torch.stack([got.mean, got.stddev]), torch.stack([want.mean, want.stddev]), 1e-3)


def test_a_model_runs_under_stock_pyro():
    model = mt.MultitaskGP(X, Y, inducing=6)
    guide = mt.AutoSVGP(model)
    svi = infer.SVI(
        model, guide, mt.NaturalGradient(0.3, 0.03), infer.Trace_ELBO(num_particles=2, vectorize_particles=True)
    )
    for _ in range(100):
        svi.step(batch_size=40)
    draws = infer.Predictive(model, guide=guide, num_samples=200, parallel=True)(NEW, 1)["y"]
    np.testing.assert_allclose(draws.mean(0), TRUTH[:, 1], atol=4)
    model = mt.MultitaskGP(X, Y)
    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=3), 20, 30, disable_progbar=True)
    mcmc.run()
    np.testing.assert_allclose(infer.Predictive(model, mcmc.get_samples())(NEW, 1)["y"].mean(0), TRUTH[:, 1], atol=5)


def deep_model():
    net = torch.nn.Linear(1, 2)
    gp = mt.SparseGP("f", mt.Matern52(dist.LogNormal(0.0, 0.5)), torch.randn(5, 2))

    def model(x, y=None):
        f, scale = gp(), pyro.param("scale", torch.tensor(1.0), dist.constraints.positive)
        with pyro.plate("data", len(x), subsample_size=10) as i:
            latent = f(pyro.module("net", net)(x[i]))
            pyro.sample(
                "y", mt.Expected(lambda f: dist.Normal(f, scale), latent, nodes=3), obs=None if y is None else y[i]
            )

    return net, model


def test_fits_leave_each_other_and_all_global_state_alone():
    net, model = deep_model()
    x, y = torch.tensor(X).float(), torch.tensor(Y[:, 2] - 3).float()
    pyro.param("scale", torch.tensor(9.0))
    weight, random = net.weight.clone(), torch.get_rng_state()
    first = mt.fit(model, x, y, progress=False)
    before, objective = first.predict(x).mean, first.objective
    second = mt.fit(model, x, -y, progress=False)
    assert first.predict(x).mean.equal(before) and (before - y).abs().max() < 0.2
    assert (second.predict(x).mean + y).abs().max() < 0.2
    assert mt.fit(model, x, y, progress=False).objective == objective
    assert list(pyro.get_param_store()) == ["scale"] and pyro.param("scale") == 9 and net.weight.equal(weight)
    assert torch.get_rng_state().equal(random) and dist.is_validation_enabled() and net.weight.grad is None


def test_sample_uses_all_rows_holds_what_was_learned_and_repeats():
    _, model = deep_model()
    x, y = torch.tensor(X).float(), torch.tensor(Y[:, 2] - 3).float()
    fitted = mt.fit(model, x, y, progress=False)
    first, second = (
        mt.sample(model, x, y, init=fitted, chains=1, warmup=15, draws=10, max_tree_depth=3, progress=False)
        for _ in "12"
    )
    assert first.draws["f.u"].shape == (1, 10, 5) and first.draws["f.u"].equal(second.draws["f.u"])
    assert {"scale", "f.inducing"} < set(first.held) and "f.kernel.lengthscale" not in first.held
    assert first.predict(x).mean.shape == (30,) and (first.predict(x).mean - y).abs().max() < 0.2


def test_sampled_predictions_are_the_mixture_over_the_true_posterior():
    x, y = X[:8], Y[:8, 2]
    model = mt.MultitaskGP(x, y, kernel=mt.Matern52(dist.LogNormal(0.0, 1.0), mt.fixed(0.3)), noise=mt.fixed(0.01))
    posterior = mt.sample(model, chains=2, warmup=100, draws=700, progress=False)
    grid, weights, normals, tasks = np.linspace(-4, 4, 200), [], [], np.zeros(8, int)
    for z in grid:
        terms = [(np.ones((1, 1)), dense.stationary("Matern52", np.exp(z), 0.3))]
        weights.append(dense.log_normal(y - y.mean(), dense.covariance(terms, x, tasks) + 0.01 * np.eye(8)) - z**2 / 2)
        mean, covariance = dense.exact(terms, x, tasks, y - y.mean(), np.full(8, 0.01), NEW, tasks[:7])
        normals.append([mean + y.mean(), np.sqrt(np.diag(covariance) + 0.01)])
    weights, normal = special.softmax(weights), stats.norm(*np.swapaxes(normals, 0, 1))
    p, mean = posterior.predict(NEW), weights @ normal.mean()
    close(posterior.draws["f.kernel.lengthscale"].log().mean(), weights @ grid, 0.08)
    np.testing.assert_allclose(p.mean, mean, atol=0.02)
    np.testing.assert_allclose(p.variance, weights @ (normal.var() + (normal.mean() - mean) ** 2), rtol=0.15)
    np.testing.assert_allclose(p.log_prob(TRUTH[:, 2]), np.log(weights @ normal.pdf(TRUTH[:, 2])), atol=0.08)
    np.testing.assert_allclose(weights @ normal.cdf(p.interval(0.8)[1].numpy()), 0.9, atol=0.02)
    assert posterior.summary().r_hat.max() < 1.05


def test_posteriors_convert_to_arviz():
    model = mt.MultitaskGP(X, pd.DataFrame(Y, columns=list("abc")), kernel=mt.Matern52(), inducing=5)
    fitted = mt.fit(model, progress=False)
    sampled = mt.sample(model, init=fitted, chains=2, warmup=5, draws=6, max_tree_depth=2, progress=False)
    noise = sampled.to_arviz().posterior["noise"]
    close(noise.sel(task="b").values, sampled.draws["noise"][..., 1])
    close(fitted.to_arviz(draws=4).posterior["noise"].mean(["chain", "draw"]).values, fitted.values["noise"])


def test_whole_functions_take_labels_and_have_slopes(exact):
    x = torch.tensor(NEW, requires_grad=True)
    draws = exact.draw_functions(50)(x)
    assert draws.shape == (50, 7, 3)
    np.testing.assert_allclose(torch.autograd.grad(draws[..., 1].mean(0).sum(), x)[0], -20 * np.cos(NEW), atol=4)


def test_auto_stays_exact_while_it_can_and_says_what_it_chose(capsys):
    x = torch.randn(8000, 2)
    assert mt.MultitaskGP(x[:500], x[:500, 0]).method == "exact"
    assert mt.MultitaskGP(x[:500], torch.randn(500, 40)).method == "exact, Kronecker"
    assert mt.MultitaskGP(x, x[:, 0]).method == "500 inducing inputs"
    mt.fit(mt.MultitaskGP(X, Y[:, 1], inducing=99, kernel=mt.Matern52()))
    assert "30 inducing inputs" in capsys.readouterr().err


def test_dates_count_days_in_any_container():
    days = pd.date_range("2020-01-01", periods=4, tz="UTC")
    spans, want = days - days[0], 18262.0 + np.arange(4)
    for dates in (
        days,
        days.array,
        list(days),
        list(days.date),
        list(days.tz_localize(None).to_numpy()),
        [[d] for d in days],
    ):
        close(mt.MultitaskGP(dates, want).data.X[:, 0], want)
    for durations in (spans, spans.array, list(spans), list(spans.to_numpy())):
        close(mt.MultitaskGP(durations, want).data.X[:, 0], np.arange(4))


@pytest.mark.parametrize("inducing", [None, 3])
def test_the_model_at_new_rows_is_in_the_units_of_y_and_takes_known_noise(inducing):
    model = mt.MultitaskGP(np.arange(6), 1000 + np.arange(6), transform="log", inducing=inducing)
    site = pyro.poutine.trace(model).get_trace([2.5], known_noise=[0.25]).nodes["y"]
    assert 100 < site["value"] < 10_000
    close(site["fn"].on_logs.noise, [0.25], 1e-4)


def test_sample_passes_options_on_to_fit():
    model = mt.MultitaskGP(np.arange(6), np.arange(6) % 2, likelihood="bernoulli")
    assert mt.sample(model, chains=1, warmup=0, draws=1, max_tree_depth=1, max_steps=500, progress=False).draws
