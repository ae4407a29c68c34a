import dense
import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS, close, sparse_model
from pyro import infer

import pyro_mtgp as mt

NOISE = np.array([0.1, 0.3, 0.2])


def svi_for(model, optimiser, **options):
    return infer.SVI(model, mt.AutoSVGP(model, **options), optimiser, infer.Trace_ELBO())


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("pattern", ["shared", "partly shared", "disjoint"])
def test_one_unit_step_at_z_equal_x_reaches_the_exact_evidence(kernel, pattern):
    X, task, y = problems.rows(pattern)
    gp = mt.SparseGP("f", kernel(), inducing=np.unique(X, axis=0))
    svi = svi_for(
        sparse_model(gp, X, task, y, lambda f: mt.Gaussian(f, NOISE)), mt.NaturalGradient(1.0, 0.0), coupled=True
    )
    svi.step()
    terms = problems.terms()
    close(-svi.evaluate_loss(), dense.collapsed(terms, np.unique(X, axis=0), X, task, y, NOISE[task]), 1e-10)
    close(-svi.evaluate_loss(), dense.log_normal(y, dense.covariance(terms, X, task) + np.diag(NOISE[task])), 1e-4)


def test_unit_steps_on_overlapping_blocks_reach_the_optimal_mean():
    X, task, y = problems.rows()
    gp = mt.SparseGP("f", KERNELS["lmc"](), inducing=X[:5])
    svi = svi_for(
        sparse_model(gp, X, task, y, lambda f: mt.Gaussian(f, NOISE)), mt.NaturalGradient(1.0, 0.0), coupled=False
    )
    assert (np.diff([svi.step() for _ in range(400)]) < 1e-9).all()
    close(gp.posterior(svi.guide).m.flatten(), dense.optimal(problems.terms(), X[:5], X, task, y, NOISE[task])[0], 1e-3)


@pytest.mark.parametrize("rate", [1.0, 3.0])
def test_a_step_that_would_break_q_is_shortened(rate):
    X, task, y = problems.rows(inputs=20)
    gp = mt.SparseGP("f", mt.ICM(mt.Matern52(variance=0.01), 3), inducing=X[:8])
    # Outliers under heavy tails have negative curvature.
    model = sparse_model(gp, X, task, 0.3 * np.sign(y), lambda f: mt.Expected(lambda f: dist.StudentT(3.0, f, 0.01), f))
    svi = svi_for(model, mt.NaturalGradient(rate))
    losses = [svi.step() for _ in range(30)]
    assert np.isfinite(losses).all() and min(losses) < losses[0]
    assert (pyro.param("f.q.L").diagonal(dim1=1, dim2=2) > 0).all()


@pytest.mark.filterwarnings("ignore:Encountered")
def test_a_step_that_overflows_is_taken_back():
    X = torch.linspace(0, 1, 30)
    gp = mt.SparseGP("f", mt.Matern52(), inducing=X[::6])
    counts = torch.full((30,), 5000.0)
    model = sparse_model(gp, X, torch.zeros(30), counts, lambda f: mt.Expected(lambda f: dist.Poisson(f.exp()), f))
    svi = svi_for(model, mt.NaturalGradient(1.0))
    for _ in range(40):
        svi.step()
    close(gp.posterior(svi.guide)(X).mean.exp(), counts, 0.1)  # five inducing inputs leave ripples


def test_everything_is_learned_and_the_users_arrays_are_not_touched():
    X, task, y = map(torch.tensor, problems.rows())
    Z, W = X[:4].clone(), torch.ones(3, 1).double()
    model = sparse_model(mt.SparseGP("f", mt.ICM(mt.Matern52(), 3, W=W), Z), X, task, y > 0, mt.Probit)
    svi = svi_for(model, mt.NaturalGradient())
    svi.evaluate_loss()
    before = {name: value.copy() for name, value in problems.stored().items()}
    assert np.diff([svi.step() for _ in range(20)]).sum() < 0
    assert len(before) == 7 and all(
        np.abs(value - before[name]).max() > 0.01 for name, value in problems.stored().items()
    )
    assert Z.equal(X[:4]) and (W == 1).all() and not Z.requires_grad


def test_a_saved_state_resumes_the_same_path():
    X, task, y = problems.rows()
    ends = []
    for interrupted in False, True:
        pyro.clear_param_store()
        svi = svi_for(
            sparse_model(mt.SparseGP("f", KERNELS["icm"](), X[:4]), X, task, y > 0, mt.Probit), mt.NaturalGradient()
        )
        for step in range(6):
            if interrupted and step == 3:
                state, svi.optim = svi.optim.get_state(), mt.NaturalGradient()
                svi.optim.set_state(state)
            svi.step()
        ends.append(svi.evaluate_loss())
    close(*ends, 1e-12)
