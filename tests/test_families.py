"""Every likelihood by name in MultitaskGP."""

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import close
from scipy import special

import pyro_mtgp as mt

rng = np.random.default_rng(0)
N = 400
x, task = rng.uniform(-3, 3, 2 * N), rng.choice(["a", "b"], 2 * N)
f = 1.5 * np.sin(1.5 * x) * np.where(task == "a", 1, -1)
exposure, trials = rng.uniform(0.5, 20, 2 * N), rng.integers(1, 30, 2 * N)
F, E, TRIALS = map(torch.tensor, (f, exposure, trials))
LOGITS = torch.stack([2 * F, -2 * F, 1 + 0 * F], 1)
TRUTHS = {
    "student_t": (dist.StudentT(3.0, 50 + 10 * F, 2.0), {}),
    "heteroscedastic": (dist.Normal(50 + 10 * F, torch.tensor(np.exp(0.6 * x))), {}),
    "bernoulli": (dist.Bernoulli(torch.special.ndtr(F)), {}),
    "logit": (dist.Bernoulli(logits=2 * F), {}),
    "binomial": (dist.Binomial(TRIALS.double(), logits=F), {"trials": trials}),
    "poisson": (dist.Poisson(E * F.exp()), {"exposure": exposure}),
    "negative_binomial": (dist.NegativeBinomial(3.0, logits=F + (E / 3).log()), {"exposure": exposure}),
    "ordinal": (dist.OrderedLogistic(2 * F, torch.tensor([-2.0, 0.0, 1.0]).double()), {}),
    "softmax": (dist.Categorical(logits=LOGITS), {}),
    "robust_max": (dist.Categorical(0.03 + 0.91 * torch.eye(3)[LOGITS.argmax(1)]), {}),
}


def fit(*data, batch_size=None, **options):
    return mt.fit(mt.MultitaskGP(*data, **{"inducing": 10} | options), batch_size=batch_size, progress=False)


def briefly_sampled(posterior):
    options = {"chains": 1, "warmup": 15, "draws": 5, "max_tree_depth": 3, "progress": False}
    return mt.sample(posterior.model, init=posterior, **options)


@pytest.mark.filterwarnings("ignore:.*followed a divergence")
@pytest.mark.parametrize("name", TRUTHS)
def test_each_family_predicts_new_rows_nearly_as_well_as_the_truth(name):
    truth, beside = TRUTHS[name]
    y = truth.sample().double()
    train, test = ({key: value[rows] for key, value in beside.items()} for rows in (slice(N), slice(N, None)))
    posterior = fit(x[:N], y[:N], task[:N], likelihood=name, **train)
    for result, slack in ((posterior, 0.12), (briefly_sampled(posterior), 0.16)):
        p = result.predict(x[N:], task[N:], **test)
        assert p.log_prob(y[N:]).mean() > truth.log_prob(y)[N:].mean() - slack
        low, high = p.interval(0.9)
        assert ((low <= y[N:]) & (y[N:] <= high)).double().mean() > 0.82  # its standard error is 0.02
        assert p.log_prob(p.sample(2)[0]).isfinite().all() and (p.variance >= 0).all()
        assert p.mean.shape == ((N, 3) if name in ("softmax", "robust_max") else (N,))
        assert p.latent.mean.shape == (N, *{"softmax": [3], "robust_max": [3], "heteroscedastic": [2]}.get(name, []))
        assert len(result.summary()) and result.to_arviz(2) and result.task_correlation().isfinite().all()
    learned = posterior.values
    if name == "negative_binomial":
        assert ((learned["concentration"] > 2) & (learned["concentration"] < 5)).all()
    if name == "student_t":
        assert (learned["df"] < 7).all() and "df[a]" in posterior.summary().index
    if name == "logit":
        assert posterior.task_correlation()[0, 1] < -0.8


def test_a_count_beside_a_label_beside_a_measurement():
    g = 1.5 * np.sin(1.5 * x[:N])
    frame = pd.DataFrame(
        {
            "size": 100 + 20 * g + 3 * rng.normal(size=N),
            "visits": rng.poisson(exposure[:N] * np.exp(-g)),
            "ill": np.where(rng.normal(size=N) < g, "yes", "no"),
            "grade": pd.Categorical.from_codes(
                np.digitize(2 * g + rng.logistic(size=N), [-1, 1]), ["low", "mid", "high"], True
            ),
        }
    )
    hidden, seen = x[:N] > 0.5, frame.copy()
    seen.loc[hidden, ["ill", "grade"]] = None
    names = {"ill": "bernoulli", "size": "gaussian", "grade": "ordinal", "visits": "poisson"}
    posterior = fit(x[:N], seen, likelihood=names, exposure=exposure[:N])
    correlation = posterior.task_correlation()
    assert correlation[0, 1] < -0.9 and correlation[0, 2] > 0.8 and correlation[0, 3] > 0.8
    ill = posterior.predict(x[:N][hidden], "ill")
    assert ill.classes == ["no", "yes"] and np.abs(ill.mean.numpy() - special.ndtr(g[hidden])).mean() < 0.08
    assert posterior.predict([0.0], "grade").classes == ["low", "mid", "high"]
    assert posterior.predict([1.0, -1.0], "grade").label.tolist() == ["high", "low"]
    for result in (posterior, briefly_sampled(posterior)):
        together = result.predict(x[:9], exposure=exposure[:9])
        for t, name in enumerate(frame):
            alone = result.predict(x[:9], name, exposure=exposure[:9])
            close(together.mean[:, t], alone.mean)
            close(together.median[:, t], alone.median, 1e-6)
            close(together.latent.variance[:, t], alone.latent.variance)
            close(together.log_prob(frame[:9])[:, t], alone.log_prob(frame[name][:9]), 1e-7)
        assert together.sample(3).shape == (3, 9, 4)
    long = (
        seen.astype(object)
        .assign(x=x[:N], exposure=exposure[:N])
        .melt(["x", "exposure"])
        .sample(frac=1, random_state=0)
    )
    options = {"likelihood": names, "exposure": long.exposure, "classes": {"grade": ["low", "mid", "high"]}}
    again = fit(long.x, long.value, long.variable, tasks=list(frame), **options)
    close(again.predict(x[:N][hidden], "ill").mean, ill.mean, 0.02)


def test_a_multiclass_task_beside_a_heteroscedastic_one_in_minibatches():
    y = pl.DataFrame({"kind": np.array(["x", "y", "z"])[np.digitize(x, [-1, 1])], "level": x + rng.normal(size=2 * N)})
    posterior = fit(x, y, likelihood=["softmax", "heteroscedastic"], inducing=5, batch_size=200)
    assert posterior.predict([-2.0, 0.0, 2.0], "kind").label.tolist() == ["x", "y", "z"]
    assert "f.correlation[kind: y, level]" in posterior.summary().index
    p = posterior.predict([-2.0, 2.0])
    assert p.sample(4).shape == (4, 2, 2) and p.median[:, 0].tolist() == [0, 2]
    assert posterior.draw_functions(2)([0.0], "kind").shape == (2, 1, 3)
    with pytest.raises(ValueError, match="Predict that `task` alone"):
        _ = p.mean


@pytest.mark.parametrize(
    ("likelihood", "labels"),
    [("bernoulli", [-1, 1]), ("logit", [False, True]), ("softmax", ["cat", "dog", "emu"]), ("ordinal", [1, 2, 5])],
)
def test_labels_come_back_as_they_went_in(likelihood, labels):
    codes = np.digitize(x[:60] + rng.normal(size=60), [0.0] if len(labels) == 2 else [-1, 1])
    y = np.array(labels)[codes]
    p, plain = (fit(x[:60], values, likelihood=likelihood, inducing=4).predict(x[:60]) for values in (y, codes))
    close(p.log_prob(y), plain.log_prob(codes))
    assert p.classes == labels and p.label.dtype == y.dtype and (p.label == y).mean() > 0.6
    if likelihood != "softmax":
        assert set(p.sample(20).unique().tolist()) == set(labels) >= set(p.median.tolist())
        close(p.mean, p.probabilities @ torch.tensor(labels if likelihood == "ordinal" else [0, 1]).double())


def test_likelihood_parameters_are_fixed_learned_or_given_priors():
    parameters = {"df": mt.fixed(4.0), "scale": dist.LogNormal(0.0, 1.0)}
    drawn = briefly_sampled(fit(x[:40], f[:40], likelihood="student_t", parameters=parameters))
    assert "scale" in drawn.draws and "df" not in drawn.values
    counts = rng.negative_binomial(1, 0.2, 40)
    drawn = briefly_sampled(fit(x[:40], counts, likelihood="negative_binomial", parameters={"concentration": 30.0}))
    assert "concentration" in drawn.held and drawn.values["concentration"] < 5


@pytest.mark.parametrize(
    ("message", "y", "options"),
    [
        ("`y` holds -1", [0, -1, 2], {"likelihood": "poisson"}),
        ("`y` holds 0.5", [0, 0.5, 2], {"likelihood": "negative_binomial"}),
        ("`y` holds 3", [0, 3, 2], {"likelihood": "binomial", "trials": 2}),
        ("`trials` is missing", [0, 1, 2], {"likelihood": "binomial"}),
        ("`trials` does not go", [0, 1, 2], {"likelihood": "poisson", "trials": 3}),
        ("`exposure` must hold positive", [0, 1, 2], {"likelihood": "poisson", "exposure": [1, 0, 1]}),
        ("`exposure` has shape", [0, 1, 2], {"likelihood": "poisson", "exposure": [1, 1]}),
        ("order is unknown", ["lo", "hi", "lo"], {"likelihood": "ordinal"}),
        ("`y` holds 'mid'", ["lo", "hi", "mid"], {"likelihood": "ordinal", "classes": ["lo", "hi"]}),
        ('likelihood="softmax"', ["a", "b", "c"], {"likelihood": "bernoulli"}),
        ("`y` holds", [0.1, 0.2, 0.3], {"likelihood": "softmax"}),
        ("`classes` is for", [0, 1, 2], {"classes": [0, 1, 2]}),
        ("`kernel` has num_tasks=2", [0, 1, 2], {"likelihood": "softmax", "kernel": mt.ICM(mt.Matern52(), 2)}),
        ("`likelihood` must have one entry", [0, 1, 2], {"likelihood": ["poisson", "gaussian"]}),
        ("`df` is no parameter", [0, 1, 2], {"likelihood": "poisson", "parameters": {"df": 3}}),
        ("`cutpoints` must be rising", [0, 1, 2], {"likelihood": "ordinal", "parameters": {"cutpoints": [1, 0]}}),
    ],
)
def test_bad_input_is_refused_by_name(message, y, options):
    with pytest.raises(ValueError, match=message):
        mt.MultitaskGP([0.0, 1.0, 2.0], y, **options)


def test_an_exposure_that_varied_must_be_given_again():
    posterior = fit(x[:20], trials[:20], likelihood="poisson", exposure=exposure[:20])
    close(
        posterior.predict(x[:3], exposure=[1, 2, 3]).mean,
        posterior.predict(x[:3], exposure=1).mean * torch.arange(1, 4),
    )
    with pytest.raises(ValueError, match="`exposure` is missing"):
        posterior.predict(x[:3])


def test_counts_of_very_different_sizes_each_return_to_their_own_level():
    counts = pd.DataFrame({"cases": rng.poisson(1e4, 60), "deaths": rng.poisson(2, 60)})
    far = fit(x[:60], counts, likelihood="poisson", inducing=4).predict([1e6]).latent.mean[0].exp()
    close(far / torch.tensor(counts.mean().to_numpy()), [1, 1], 0.02)


def test_a_wide_exposure_is_matched_by_name():
    counts, sizes = pd.DataFrame({"a": trials[:9], "b": trials[9:18]}), pd.DataFrame({"b": [5.0] * 9, "a": 2.0})
    data = mt.MultitaskGP(x[:9], counts, likelihood="poisson", exposure=sizes).data
    close(data.exposure, 2 + 3 * data.task)


def test_a_function_takes_parameters_with_priors_and_starts_on_the_scale_of_y():
    y = 5000 + 300 * np.sin(x[:150]) + 50 * rng.normal(size=150)
    parameters = {"df": dist.Gamma(2.0, 0.1), "scale": 10.0}
    posterior = fit(x[:150], y, likelihood=lambda f, df, scale: dist.StudentT(df, f, scale), parameters=parameters)
    assert 35 < posterior.values["scale"] < 60 and "df" in briefly_sampled(posterior).draws
    close(posterior.predict([-1.5, 1.5]).latent.mean, [4700, 5300], 0.01)
    with pytest.raises(ValueError, match='samples "df"'):
        mt.MultitaskGP(x[:150], y, likelihood=lambda f: mt.StudentT(f, pyro.sample("df", parameters["df"]), 1.0))


def test_ordered_bins_with_given_cutpoints():
    y, held = pd.qcut(pd.Series(f[:90]), 3), {"cutpoints": mt.fixed([11.0, 13.0])}
    p = fit(x[:90], y, likelihood="ordinal", parameters=held, inducing=3).predict([1e6])
    assert p.classes == y.cat.categories.tolist()
    close(p.latent.mean, [12.0], 0.01)


def test_one_hot_labels_are_refused():
    with pytest.raises(ValueError, match="a column for each class"):
        mt.MultitaskGP(x[:30], pd.get_dummies(trials[:30] % 3), likelihood="softmax")


def test_ep_takes_tasks_whose_labels_differ():
    y = pd.DataFrame({"a": np.where(f[:50] > 0, "yes", "no"), "b": f[50:100] > 0})
    posterior = mt.fit(mt.MultitaskGP(x[:50], y, likelihood=["bernoulli"] * 2, inducing=3), method="ep", progress=False)
    assert [posterior.predict([0.0], task).classes for task in y] == [["no", "yes"], [False, True]]


@pytest.mark.parametrize("nesting", [1, 2])
@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "ordinal", ["negative_binomial", "softmax"]])
def test_vectorised_particles_count_the_data_once(likelihood, nesting):
    model = mt.MultitaskGP(x[:30], trials[:30] % 3, task[:30], likelihood=likelihood, inducing=3)
    theta = pyro.infer.autoguide.AutoNormal(pyro.poutine.block(model, hide=["f.u"]), init_scale=1e-9)

    def guide():
        theta()
        model.gp.guide()

    one = pyro.infer.Trace_ELBO().loss(model, guide)
    many = pyro.infer.Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=nesting)
    assert abs(many.loss(model, guide) - one) < 15  # the entropy of θ is sampled


def test_wide_columns_with_different_labels_keep_their_own():
    k, order = np.digitize(x[:30], [-1, 1]), ["low", "mid", "high"]
    ordered = [pd.Categorical.from_codes(k, labels, ordered=True) for labels in (order, order[::-1])]
    for columns, want in [
        ([k, 5 * k], [[0, 1, 2], [0, 5, 10]]),
        ([k, k % 2], [[0, 1, 2]] * 2),
        (ordered, [order, order[::-1]]),
    ]:
        y = pd.DataFrame(dict(zip("ab", columns, strict=True)))
        assert mt.MultitaskGP(x[:30], y, likelihood="ordinal").schema.classes == want


@pytest.mark.parametrize("rows", [0, 1])
def test_a_task_with_hardly_any_rows_stays_uncertain(rows):
    y = np.sin(2 * x[:60]) + 0.1 * rng.normal(size=60)
    posterior = fit(x[:60], y, ["b"] * rows + ["a"] * (60 - rows), tasks=["a", "b"], kernel=mt.Matern52())
    assert posterior.predict([-3.0, 0.0, 3.0], "b").stddev.max() > 0.8 * y.std()


def test_a_missing_task_in_a_list_is_refused():
    with pytest.raises(ValueError, match="`task` is missing in some rows"):
        mt.MultitaskGP([0, 1, 2], [0, 1, 2], ["a", "b", np.nan])
