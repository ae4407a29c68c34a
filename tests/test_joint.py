"""Exact and collapsed GPs, against dense algebra."""

import dense
import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import KERNELS, assert_gradients, close, jiggle, sparse_model
from pyro import infer

import pyro_mtgp as mt
from pyro_mtgp.processes.solvers import KroneckerSolver

PATTERNS = ["shared", "partly shared", "disjoint", "repeated", "an empty task"]
every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
every_pattern = pytest.mark.parametrize("pattern", PATTERNS)
NEW_X, NEW_TASK = np.random.default_rng(5).normal(size=(8, 2)), np.arange(8) % 3
Z = np.random.default_rng(1).normal(size=(4, 2))


def noise():
    return pyro.param("noise", torch.tensor([0.1, 0.3, 0.2]).double(), constraint=dist.constraints.positive)


def started(gp, X, task, y):
    """Makes y a parameter too, so that its gradient is checked with the rest."""
    pyro.param("y", torch.tensor(y))
    gp.marginal(X, task, noise=noise())
    jiggle()
    return gp.marginal(X, task, noise=noise()), pyro.param("y")


def dense_evidence(X, task):
    values = problems.stored()
    return dense.log_normal(values["y"], dense.covariance(problems.terms(), X, task) + np.diag(values["noise"][task]))


def is_kronecker(marginal):
    return isinstance(marginal.process.solver(marginal.prior, marginal.rows), KroneckerSolver)


@every_kernel
@every_pattern
def test_exact_evidence_gradients_and_predictions(kernel, pattern):
    X, task, y = problems.rows(pattern)
    marginal, y = started(mt.GP("f", kernel()), X, task, y)
    close(marginal.log_prob(y), dense_evidence(X, task), 1e-11)
    assert_gradients(marginal.log_prob(y), lambda: dense_evidence(X, task))
    f, y, variance = marginal.condition(y), y.detach().numpy(), problems.stored()["noise"][task]
    mean, covariance = dense.exact(problems.terms(), X, task, y, variance, NEW_X, NEW_TASK)
    close(f(NEW_X, NEW_TASK).mean, mean)
    close(f(NEW_X, NEW_TASK).covariance, covariance)
    left_out = f.leave_one_out()
    for i, rest in enumerate(~np.eye(len(X), dtype=bool)):
        mean, covariance = dense.exact(
            problems.terms(), X[rest], task[rest], y[rest], variance[rest], X[[i]], task[[i]]
        )
        close(torch.stack([left_out.mean[i], left_out.variance[i]]), [mean[0], covariance[0, 0]])


@pytest.mark.parametrize("name", ["icm", "one latent function", "cholesky"])
@pytest.mark.parametrize("pattern", ["shared", "partly shared", "an empty task"])
def test_a_grid_in_any_row_order_takes_the_kronecker_form(name, pattern):
    X, task, y = problems.rows(pattern, inputs=12)
    assert is_kronecker(started(mt.GP("f", KERNELS[name]()), X, task, y)[0])


@pytest.mark.parametrize(("lengthscale", "variance"), [(1e-3, 0.1), (0.5, 1e-4), (30.0, 1e-3)])
def test_kronecker_gradients_survive_repeated_eigenvalues(lengthscale, variance):
    X, task, y = problems.rows("partly shared", inputs=40)
    results = []
    for structure in False, True:
        pyro.clear_param_store()
        gp = mt.GP("f", mt.ICM(mt.SquaredExponential(lengthscale), 3, W=1.0, diagonal=0.5), dense=not structure)
        marginal = gp.marginal(X, task, noise=pyro.param("noise", torch.full((3,), variance).double()))
        assert is_kronecker(marginal) == structure
        value = marginal.log_prob(y)
        results.append([value, *torch.autograd.grad(value, [p for _, p in pyro.get_param_store().named_parameters()])])
    for want, got in zip(*results, strict=True):
        close(got, want.detach(), 1e-6)


@pytest.mark.parametrize("pattern", ["shared", "partly shared"])
def test_rows_of_equal_noise_and_equal_inputs_each_get_their_own_gradient(pattern):
    X, task, y = problems.rows(pattern, inputs=12)
    gp = mt.GP("f", KERNELS["icm"]())
    marginal = gp.marginal(X, task, noise=pyro.param("rows", torch.tensor(0.1 + task / 10)))
    assert is_kronecker(marginal)

    def truth():
        values = problems.stored()
        return dense.log_normal(
            y, dense.covariance(problems.terms(), values.get("X", X), task) + np.diag(values["rows"])
        )

    assert_gradients(marginal.log_prob(y), truth)
    assert_gradients(gp.marginal(pyro.param("X", torch.tensor(X)), task, noise=pyro.param("rows")).log_prob(y), truth)


@pytest.mark.parametrize(("name", "pattern"), [("lmc", "disjoint"), ("icm", "partly shared")])
def test_exact_beyond_one_panel(name, pattern):
    X, task, y = problems.rows(pattern, inputs=230)
    marginal, y = started(mt.GP("f", KERNELS[name]()), X, task, y)
    close(marginal.log_prob(y), dense_evidence(X, task), 1e-11)
    assert_gradients(marginal.log_prob(y), lambda: dense_evidence(X, task))


@every_kernel
@pytest.mark.parametrize(
    ("pattern", "inputs"), [("an empty task", 4), ("shared", 7), ("partly shared", 7), ("disjoint", 7)]
)
@pytest.mark.parametrize("tighter", [False, True])
def test_collapsed_bound_gradients_and_optimal_q(kernel, pattern, inputs, tighter):
    X, task, y = problems.rows(pattern, inputs)
    marginal, y = started(mt.CollapsedGP("f", kernel(), Z, tighter=tighter), X, task, y)

    def arguments():
        values = problems.stored()
        return problems.terms(), values["f.inducing"], X, task, values["y"], values["noise"][task]

    close(marginal.log_prob(y), dense.collapsed(*arguments(), tighter), 1e-10)
    assert_gradients(marginal.log_prob(y), lambda: dense.collapsed(*arguments(), tighter))
    f, (m, S) = marginal.condition(y), dense.optimal(*arguments())
    close(f.m.flatten(), m)
    close(f.L @ f.L.T, S)
    mean, covariance = dense.conditional(*arguments()[:2], NEW_X, NEW_TASK, m, S)
    close(f(NEW_X, NEW_TASK).mean, mean)
    close(f(NEW_X, NEW_TASK).covariance, covariance)


@pytest.mark.parametrize("tighter", [False, True])
def test_collapsed_across_blocks_with_gradients_in_x_and_in_noise_by_row(tighter):
    X, task, y = problems.rows("disjoint", 800)
    X, variance = torch.tensor(X, requires_grad=True), (0.1 + torch.rand(len(y)).double()).requires_grad_()
    gp = mt.CollapsedGP("f", KERNELS["latent factors"](), X[:130].detach() + 0.01, tighter=tighter)
    value = gp.marginal(X, task, noise=variance).log_prob(y)
    grads, steps = (
        torch.autograd.grad(value, [X, variance]),
        [1e-7 * torch.randn_like(x).numpy() for x in (X, variance)],
    )

    def truth(sign):
        at, noise = (x.detach().numpy() + sign * step for x, step in zip((X, variance), steps, strict=True))
        return dense.collapsed(problems.terms(), problems.stored()["f.inducing"], at, task, y, noise, tighter)

    above, below = truth(1), truth(-1)
    close(value, (above + below) / 2, 1e-9)
    np.testing.assert_allclose(
        sum((g.numpy() * s).sum() for g, s in zip(grads, steps, strict=True)), (above - below) / 2, rtol=1e-3
    )


@given(st.sampled_from(list(KERNELS)), st.sampled_from(PATTERNS), st.integers(0, 1000), st.booleans())
def test_the_bounds_are_ordered_and_meet_at_z_equal_x(name, pattern, seed, at_data):
    pyro.clear_param_store()
    X, task, y = problems.rows(pattern, inputs=5, seed=seed)
    inducing, variance = np.unique(X, axis=0) if at_data else Z, 0.1 + np.random.default_rng(seed).random(len(y))
    collapsed, tighter = (mt.CollapsedGP("f", KERNELS[name](), inducing, tighter=flag) for flag in (False, True))
    sparse = mt.SparseGP("g", KERNELS[name](), inducing)
    model, explicit = sparse_model(sparse, X, task, y, lambda f: mt.Gaussian(f, variance)), []
    for coupled in False, True:
        sparse.start_from(collapsed.condition(X, task, y, noise=variance), coupled)
        explicit.append(-infer.Trace_ELBO().loss(model, mt.AutoSVGP(model, coupled)))
    joint = [
        gp.marginal(X, task, noise=variance).log_prob(y).item()
        for gp in (collapsed, tighter, mt.GP("f", KERNELS[name]()))
    ]
    assert (np.diff(explicit + joint) > -1e-9).all()
    close(explicit[1], joint[0])
    assert (joint[2] - joint[0] < 1e-3) == at_data


def test_start_from_gives_the_best_blocks_and_the_learned_values():
    X, task, y = problems.rows()
    collapsed, sparse = mt.CollapsedGP("f", KERNELS["lmc"](), Z), mt.SparseGP("g", KERNELS["lmc"](), Z)
    f = started(collapsed, X, task, y)[0].condition(y)
    sparse.start_from(f, coupled=False)
    model = sparse_model(sparse, X, task, y, lambda f: mt.Gaussian(f, noise()))
    infer.Trace_ELBO().loss_and_grads(model, mt.AutoSVGP(model, coupled=False))
    for name in "mL":
        close(pyro.param(f"g.q_blocks.{name}").unconstrained().grad, 0)
    close(pyro.param("g.inducing"), problems.stored()["f.inducing"])


def fitted_function(kind, X, task, y, mean=None):
    if kind == "exact":
        return mt.GP("f", KERNELS["lmc"](), mean=mean).condition(X, task, y, noise=0.2)
    if kind == "kronecker":
        return mt.GP("f", KERNELS["icm"](), mean=mean).condition(X, task, y, noise=0.2)
    f = mt.CollapsedGP("f", KERNELS["lmc"](), Z, mean=mean).condition(X, task, y, noise=0.2)
    if kind == "collapsed":
        return f
    gp = mt.SparseGP("f", KERNELS["lmc"](), Z, mean=mean)
    model = sparse_model(gp, X, task, y, lambda f: mt.Gaussian(f, 0.2))
    infer.SVI(model, gp.guide, mt.NaturalGradient(1.0, 0.0), infer.Trace_ELBO()).step()
    return gp.posterior(gp.guide)


every_kind = pytest.mark.parametrize("kind", ["exact", "kronecker", "collapsed", "sparse"])


@every_kind
def test_joint_draws_and_whole_functions_have_the_posterior_moments(kind):
    f = fitted_function(kind, *problems.rows("partly shared"), mean=[1.0, -2.0, 0.5])
    X, latent = torch.tensor(NEW_X, requires_grad=True), f(NEW_X, NEW_TASK)
    with torch.no_grad():
        root = torch.linalg.cholesky(latent.covariance)
        for draws in latent.sample((1500,)), f.draw_functions(1500)(X, NEW_TASK):
            white = torch.linalg.solve(root, (draws - latent.mean).T)
            close(white.mean(1), 0, 0.1)
            np.testing.assert_allclose(white.cov(), np.eye(8), atol=0.13)
    if kind == "kronecker":  # the others have a term that is rough everywhere
        functions = f.draw_functions(2)
        assert torch.autograd.gradcheck(lambda X: functions(X, NEW_TASK), X)
    assert torch.autograd.gradcheck(lambda X: torch.stack([f(X, NEW_TASK).mean, f(X, NEW_TASK).variance]), X)


SLOPE, LEVEL = np.array([[1.0, 2.0], [0.0, -1.0], [3.0, 0.5]]), np.array([1.0, -2.0, 0.5])


def linear_module():
    module = torch.nn.Linear(2, 3).double()
    module.load_state_dict({"weight": torch.tensor(SLOPE), "bias": torch.tensor(LEVEL)})
    return module


@every_kind
@pytest.mark.parametrize(
    "mean", [lambda: LEVEL, lambda: mt.LinearMean(SLOPE, LEVEL), linear_module], ids=["constant", "linear", "module"]
)
def test_a_mean_shifts_the_problem(kind, mean):
    X, task, y = problems.rows("partly shared")
    slope = 0 * SLOPE if mean() is LEVEL else SLOPE
    want = fitted_function(kind, X, task, y - LEVEL[task] - (slope[task] * X).sum(1))(NEW_X, NEW_TASK)
    got = fitted_function(kind, X, task, y, mean())(NEW_X, NEW_TASK)
    close(got.mean - want.mean, LEVEL[NEW_TASK] + (slope[NEW_TASK] * NEW_X).sum(1))
    close(got.variance, want.variance.detach())


@pytest.mark.parametrize("mean", ["constant", "linear", "module"])
def test_a_mean_is_learned(mean):
    X, task, _ = problems.rows(inputs=15)
    y = torch.tensor(LEVEL[task] + (SLOPE[task] * X).sum(1) * (mean != "constant"))
    gp = mt.GP(
        "f",
        mt.Independent(mt.Matern52(mt.fixed(0.1), mt.fixed(0.01)), 3),
        mean=torch.nn.Linear(2, 3) if mean == "module" else mean,
    )

    def model(X, task, y=None):
        pyro.sample("y", gp.marginal(X, task, noise=0.01), obs=y)

    want = LEVEL[NEW_TASK] + (SLOPE[NEW_TASK] * (NEW_X + 9)).sum(1) * (mean != "constant")
    close(mt.fit(model, X, task, y, progress=False).predict(NEW_X + 9, NEW_TASK).mean, want, 1e-3)


def test_a_marginal_draws_from_the_prior():
    X, task, _ = problems.rows("repeated", 3)
    draws = mt.GP("f", KERNELS["icm"](), mean=LEVEL).marginal(X, task, noise=[0.1, 0.5, 0.2]).sample((20_000,))
    close(draws.mean(0), LEVEL[task], 0.04)
    close(draws.T.cov(), dense.covariance(problems.terms(), X, task) + np.diag(np.array([0.1, 0.5, 0.2])[task]), 0.04)


def test_many_joint_draws_go_through_whole_functions():
    f = fitted_function("kronecker", *problems.rows("shared"))
    X, task = np.tile(NEW_X, (400, 1)), np.tile(NEW_TASK, 400)
    draws = (2 * f(X, task) + 1).sample((60,))
    close(draws[:, :8], draws[:, -8:])
    close(((draws - 1 - 2 * f(X, task).mean) / f(X, task).stddev).square().mean().sqrt(), 2, 0.1)
