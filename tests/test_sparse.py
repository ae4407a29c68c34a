"""The ELBO and the conditional, against dense algebra."""

from unittest.mock import patch

import dense
import numpy as np
import precision
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS, assert_gradients, close, jiggle, sparse_model
from pyro import infer
from scipy import linalg, stats

import pyro_mtgp as mt
from pyro_mtgp.processes.conditional import Conditional

NOISE = np.array([0.1, 0.3, 0.2])
every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
both_forms = pytest.mark.parametrize("coupled", [True, False], ids=["coupled", "blocks"])


def unwhitened(X, task):
    """The dense terms, Z, and q(u)'s mean and covariance, from the param store."""
    values = problems.stored()
    terms, Z = problems.terms(values), values["f.inducing"]
    m, L = (next(value for name, value in values.items() if name.endswith(end)) for end in (".m", ".L"))
    root = np.linalg.cholesky(dense.inducing(terms, Z, X, task)[0])
    L = root @ linalg.block_diag(*L)
    return terms, Z, root @ m.ravel(), L @ L.T


def dense_elbo(X, task, log_likelihood):
    terms, Z, m, S = unwhitened(X, task)
    mean, covariance = dense.conditional(terms, Z, X, task, m, S)
    return dense.expected(log_likelihood, mean, np.diag(covariance)).sum() - dense.kl(
        m, S, dense.inducing(terms, Z, X, task)[0]
    )


def started(kernel, X, task, y, likelihood, coupled=None, M=4):
    gp = mt.SparseGP("f", kernel(), inducing=np.random.default_rng(1).normal(size=(M, 2)))
    model = sparse_model(gp, X, task, y, likelihood)
    guide = mt.AutoSVGP(model, coupled=coupled)
    infer.Trace_ELBO().loss(model, guide)
    jiggle()
    return gp, model, guide


@every_kernel
@both_forms
@pytest.mark.parametrize(("pattern", "inputs"), [("an empty task", 3), ("disjoint", 19)], ids=["few rows", "many rows"])
def test_elbo_and_all_its_gradients(kernel, coupled, pattern, inputs):
    X, task, y = problems.rows(pattern, inputs)
    _, model, guide = started(kernel, X, task, y, lambda f: mt.Gaussian(f, NOISE), coupled)

    def truth():
        return dense_elbo(X, task, dense.gaussian(y, NOISE[task]))

    elbo = -infer.Trace_ELBO().differentiable_loss(model, guide)
    close(elbo, truth(), 1e-10)
    assert_gradients(elbo, truth)


@pytest.mark.parametrize("name", ["probit", "student"])
def test_elbo_by_quadrature(name):
    X, task, y = problems.rows("partly shared")
    if name == "probit":
        y, likelihood, truth = 1.0 * (y > 0), mt.Probit, dense.probit(1.0 * (y > 0))
    else:
        likelihood = lambda f: mt.Expected(lambda f: dist.StudentT(6.0, f, 2.0), f, nodes=100)  # noqa: E731
        truth = lambda f: stats.t.logpdf(y, 6, f, 2)  # noqa: E731
    _, model, guide = started(KERNELS["icm"], X, task, y, likelihood)
    elbo = -infer.Trace_ELBO().differentiable_loss(model, guide)
    close(elbo, dense_elbo(X, task, truth), 1e-7)
    assert_gradients(elbo, lambda: dense_elbo(X, task, truth), rtol=1e-5)


def test_many_more_tasks_than_latent_functions():
    rng = np.random.default_rng(0)
    X, task, y = rng.normal(size=(60, 2)), rng.integers(11, size=60), rng.normal(size=60)
    kernel = lambda: mt.LMC([mt.Matern52(1.0), mt.Matern12(0.5)], 11, rank=[2, 1], diagonal=None)  # noqa: E731
    _, model, guide = started(kernel, X, task, y, lambda f: mt.Gaussian(f, 0.2), coupled=True)
    elbo = -infer.Trace_ELBO().differentiable_loss(model, guide)
    close(elbo, dense_elbo(X, task, dense.gaussian(y, 0.2)), 1e-10)
    assert_gradients(elbo, lambda: dense_elbo(X, task, dense.gaussian(y, 0.2)))


def test_large_sizes_take_every_shortcut_and_stay_right():
    X, task, y = problems.rows("disjoint", 1000)
    gp = mt.SparseGP("f", KERNELS["one latent function"](), inducing=X[:300])
    model = sparse_model(gp, X, task, y, lambda f: mt.Gaussian(f, NOISE))
    guide = mt.AutoSVGP(model)
    infer.Trace_ELBO().loss(model, guide)
    jiggle(0.05)

    def truth():
        terms, Z, m, S = unwhitened(X, task)
        parts = [dense.conditional(terms, Z, X[i], task[i], m, S) for i in np.split(np.arange(len(X)), 6)]
        mean, variance = np.concatenate([p[0] for p in parts]), np.concatenate([np.diag(p[1]) for p in parts])
        fit = dense.gaussian(y, NOISE[task])(mean) - variance / NOISE[task] / 2
        return fit.sum() - dense.kl(m, S, dense.inducing(terms, Z, X[:1], task[:1])[0])

    elbo = -infer.Trace_ELBO().differentiable_loss(model, guide)
    close(elbo, truth(), 1e-9)
    assert_gradients(elbo, truth, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*found no sample sites")
@pytest.mark.parametrize(
    "elbo",
    [
        infer.Trace_ELBO,
        infer.TraceGraph_ELBO,
        infer.TraceMeanField_ELBO,
        infer.TraceEnum_ELBO,
        infer.TraceTMC_ELBO,
        infer.RenyiELBO,
    ],
)
@pytest.mark.parametrize("vectorised", [False, True])
def test_every_stock_elbo_is_the_same_and_has_no_noise(elbo, vectorised):
    X, task, y = problems.rows()
    _, model, guide = started(KERNELS["lmc"], X, task, y, lambda f: mt.Gaussian(f, NOISE))
    elbo = elbo(num_particles=2, vectorize_particles=vectorised, max_plate_nesting=2)
    params = [p for _, p in pyro.get_param_store().named_parameters()]
    for _ in range(2):
        want = torch.autograd.grad(infer.Trace_ELBO().differentiable_loss(model, guide), params)
        close(-elbo.loss_and_grads(model, guide), dense_elbo(X, task, dense.gaussian(y, NOISE[task])), 1e-10)
        for p, grad in zip(params, want, strict=True):
            close(p.grad, grad)
            p.grad = None
        jiggle(0.05)


@both_forms
def test_minibatches_average_to_the_elbo(coupled):
    X, task, y = problems.rows()
    _, model, guide = started(KERNELS["lmc"], X, task, y, lambda f: mt.Gaussian(f, NOISE), coupled)
    batches = [-infer.Trace_ELBO().loss(model, guide, i) for i in torch.randperm(21).split(7)]
    close(np.mean(batches), dense_elbo(X, task, dense.gaussian(y, NOISE[task])), 1e-10)


@every_kernel
@both_forms
def test_q_can_be_read_unwhitened_and_gives_the_joint_of_f(kernel, coupled):
    X, task, y = problems.rows()
    gp, _, guide = started(kernel, X, task, y, lambda f: mt.Gaussian(f, NOISE), coupled)
    f, (terms, Z, m, S) = gp.posterior(guide), unwhitened(X, task)
    close(f.m.flatten(), m)
    close(f.L, np.linalg.cholesky(S))
    close(f.loadings, np.hstack([A for A, _ in terms]))
    mean, covariance = dense.conditional(terms, Z, X, task, m, S)
    close(f(X, task).mean, mean)
    close(f(X, task).covariance, covariance)


def test_q_is_an_honest_distribution():
    X, task, y = problems.rows()
    _, _, guide = started(KERNELS["icm"], X, task, y, lambda f: mt.Gaussian(f, NOISE), coupled=False)
    q = pyro.poutine.trace(guide).get_trace().nodes["f.u"]["fn"]
    normal, draws = dist.MultivariateNormal(q.mean, scale_tril=q.scale_tril), q.rsample((20_000,))
    for value in draws, draws[:5] + 1:
        close(q.log_prob(value), normal.log_prob(value).detach())
    close(draws.T.cov(), q.covariance_matrix.detach(), 0.05)


@every_kernel
def test_far_from_z_the_prior_returns(kernel):
    X, task, y = problems.rows()
    gp, _, guide = started(kernel, X, task, y, lambda f: mt.Gaussian(f, NOISE))
    far = gp.posterior(guide)(X + 500, task)
    close(far.mean, 0, 1e-12)
    close(far.variance, np.diag(dense.covariance(problems.terms(), X, task)), 1e-12)


@pytest.mark.parametrize(
    "family", [mt.SquaredExponential, mt.Matern12, mt.Matern32, mt.Matern52, mt.Periodic, mt.Linear]
)
@pytest.mark.parametrize("offset", [0.0, 1e9])
def test_repeated_rows_z_on_x_and_offsets_stay_finite(family, offset):
    X, task, y = problems.rows("repeated")
    gp = mt.SparseGP("f", mt.ICM(family(), 3), inducing=X + offset)
    model = sparse_model(gp, X + offset, task, y > 0, mt.Probit)
    guide = mt.AutoSVGP(model)
    svi = infer.SVI(model, guide, mt.NaturalGradient(), infer.Trace_ELBO())
    assert np.isfinite([svi.step() for _ in range(3)]).all()
    infer.Trace_ELBO().loss_and_grads(model, guide)
    assert all(p.grad.isfinite().all() for _, p in pyro.get_param_store().named_parameters())


def test_many_tasks_get_a_block_each():
    X, task = torch.randn(500, 2), torch.arange(500) % 139
    model = sparse_model(mt.SparseGP("f", mt.ICM(mt.Matern32(), 139, rank=2), X[:50]), X, task, X[:, 0] > 0, mt.Probit)
    svi = infer.SVI(model, mt.AutoSVGP(model), mt.NaturalGradient(), infer.Trace_ELBO())
    assert svi.step() > [svi.step() for _ in range(3)][-1]
    assert pyro.param("f.q_blocks.L").shape == (141, 50, 50)


@pytest.mark.parametrize(
    ("columns", "noise", "tasks", "single"), [(5, None, 1, True), (8, 0.2, 4, True), (1, 0.02, 1, False)]
)
def test_single_precision_is_used_only_where_its_error_is_slight(columns, noise, tasks, single):
    model, guide = precision.problem(columns, mt.Matern32, noise, tasks)
    (share,) = precision.shares(model, guide, stages=[8])
    assert share < 0.01 and (share > 0) == single
    assert precision.worst_share(model, guide, [torch.arange(20_000), torch.arange(20_000) // 2]) == 0  # all rows


def test_a_large_minibatch_is_reported_in_full_precision():
    model, guide = precision.problem(8, mt.Matern52, 0.2, 1, inducing=210)
    svi, batch = infer.SVI(model, guide, mt.NaturalGradient(), infer.Trace_ELBO()), torch.arange(1000)
    for _ in range(3):
        svi.step(batch)
    with patch.object(Conditional, "_single_will_do", return_value=False):
        exact = infer.Trace_ELBO().differentiable_loss(model, guide, batch).item()
    close(svi.evaluate_loss(batch), exact, 1e-11)
    assert 0 < abs(svi.step(batch) / exact - 1) < 1e-5
