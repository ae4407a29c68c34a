"""Summaries, data frames, scores and plots."""

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyro
import pytest
from matplotlib import pyplot
from problems import close
from scipy import stats

import pyro_mtgp as mt

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("ignore:.*Raise")
rng = np.random.default_rng(0)
TASKS, x = ["_a", r"$\bad{ <b>$"], np.linspace(0, 6, 30)
DAYS = pd.DataFrame({"day": pd.Timestamp("2020-01-01") + pd.to_timedelta(x, "D")})
Y = pd.DataFrame(np.sin(x)[:, None] * [1, -5] + rng.normal(size=(30, 2)) * [0.1, 1], columns=TASKS)


@pytest.fixture(scope="module")
def posterior():
    return mt.fit(mt.MultitaskGP(DAYS, Y, kernel=mt.Matern52()), progress=False)


@pytest.fixture(scope="module")
def mixed():
    y = {"size": Y["_a"], "kind": np.array(list("xyz"))[(x // 2.1).astype(int)], "ok": np.sin(x) > 0}
    model = mt.MultitaskGP(x, y, likelihood=["gaussian", "softmax", "bernoulli"], inducing=4)
    return mt.fit(model, max_steps=10, progress=False), pd.DataFrame(y)


def test_the_summary_names_the_method_and_the_tasks(posterior):
    summary = posterior.summary()
    assert repr(summary).startswith("exact") and "ICM(Matern52()" in repr(summary)
    assert {"f.kernel.lengthscale[day]", "noise[_a]", f"f.correlation[_a, {TASKS[1]}]"} <= set(summary.index)
    assert "<b>" not in summary._repr_html_()


def test_a_frame_and_scores_are_those_of_the_normal(posterior):
    p, y = posterior.predict(DAYS), Y.mask(np.eye(30, 2, dtype=bool))
    normal, frame = stats.norm(p.mean, p.stddev), p.to_frame(0.5)
    assert frame.task.tolist() == TASKS * 30 and frame.row.tolist() == np.arange(30).repeat(2).tolist()
    close(frame[["mean", "sd", "lower", "upper"]].T, np.reshape([p.mean, p.stddev, *normal.interval(0.5)], (4, -1)))
    scores, error = p.score(pl.DataFrame(y.to_dict("list"))[TASKS[::-1]], 0.5), y - p.mean.numpy()
    assert scores.index.tolist() == TASKS and scores.rows.tolist() == [29, 29]
    close(scores.rmse, (error**2).mean() ** 0.5)
    close(scores.mae, error.abs().mean())
    close(scores.log_density, np.nanmean(normal.logpdf(y), 0))
    close(scores.coverage, (np.abs(normal.cdf(y) - 0.5) < 0.25).sum(0) / 29)


def test_mixed_outputs_are_each_scored_in_their_own_way(mixed):
    posterior, y = mixed
    p = posterior.predict(x)
    frame, scores, kind = p.to_frame(), p.score(y), posterior.predict(x, "kind")
    assert frame.label[frame.task == "kind"].tolist() == kind.label.tolist()
    close(frame["p(True)"].dropna(), posterior.predict(x, "ok").mean)
    close(scores.error_rate["kind"], np.mean(kind.label != y.kind))
    close(scores.log_density["kind"], kind.log_prob(y.kind).mean())
    assert scores.rmse.notna().tolist() == [True, False, False]


def test_plots_show_the_predictions_and_keep_labels_as_text(posterior):
    panels, (_, own) = mt.plot_predictions(posterior), pyplot.subplots(1, 2)
    assert [panel.get_title("left") for panel in panels] == TASKS
    assert (
        mt.plot_predictions(posterior, DAYS[::-1], ax=own[0]) is own[0]
        and mt.plot_correlation(posterior, ax=own[1]) is own[1]
    )
    days, mean = own[0].lines[0].get_data()
    close(mean, posterior.predict(DAYS, "_a").mean)
    assert abs(days - DAYS.day.to_numpy()).max() < np.timedelta64(1, "ms")
    assert [text.get_text() for text in own[0].get_legend().get_texts()] == TASKS
    close(own[1].images[0].get_array(), posterior.task_correlation())
    close((curve := mt.plot_training(posterior)).lines[0].get_xydata(), posterior.history)
    for ax in (panels[0], own[0], curve):
        ax.figure.canvas.draw()  # which would fail if a label were read as mathematics
    pyplot.close("all")


def test_labels_are_plotted_as_probabilities(mixed):
    panels = mt.plot_predictions(mixed[0], x)
    close(np.transpose([line.get_ydata() for line in panels[1].lines]), mixed[0].predict(x, "kind").probabilities)
    with pytest.raises(ValueError, match="`ax` has 2 axes"):
        mt.plot_predictions(mixed[0], ax=panels[:2])
    pyplot.close("all")


@pytest.mark.parametrize("inducing", [None, 4])
def test_pyro_draws_the_model(inducing):
    source = pyro.render_model(
        mt.MultitaskGP(x, Y, inducing=inducing), render_params=True, render_distributions=True
    ).source
    assert '"f.kernel.W" -> y' in source and "noise -> y" in source and ('"f.u" -> y' in source) == bool(inducing)


def test_pyro_draws_long_exact_data_and_a_function_as_the_likelihood():
    for options in ({}, {"likelihood": lambda f: pyro.distributions.Normal(f, 1.0), "inducing": 3}):
        assert '"f.kernel.lengthscale" -> y' in pyro.render_model(mt.MultitaskGP(x, Y["_a"], **options)).source


def test_labels_are_never_ignored(posterior):
    with pytest.raises(ValueError, match="same index in different orders"):
        posterior.predict(DAYS).score(Y[::-1])
    with pytest.raises(ValueError, match="not among the tasks"):
        posterior.predict(DAYS).score(Y.set_axis(["p", "q"], axis=1))
    with pytest.raises(ValueError, match="`X` has dates where"):
        posterior.predict(x)
    assert posterior.predict(DAYS[7:2:-4], "_a").to_frame().row.tolist() == [7, 3]
    held = mt.fixed(pd.Series({"q": 3.0, "p": 1.0}))
    kernel = mt.ICM(mt.Matern52(mt.fixed({"b": 5.0, "a": 2.0})), 2, diagonal=held)
    model = mt.MultitaskGP(
        {"a": x, "b": x}, {"p": x, "q": [None] * 30}, kernel=kernel, mean=held, noise={"q": 3, "p": 1}
    )
    close(
        [model.mean.constant, model.noise.value, *map(model.kernel.tensors().get, ["diagonal", "lengthscale"])],
        [[1, 3]] * 3 + [[2, 5]],
    )
    with pytest.raises(ValueError, match="`noise` has the labels"):
        mt.MultitaskGP(x, Y, noise=held)
