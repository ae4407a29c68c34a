"""Under stock SVI and MCMC, a GP that replays its work from a tape gives what one that never does gives."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS, close
from torch.autograd import gradcheck, gradgradcheck

import pyro_mtgp as mt
from pyro_mtgp.algebra.shortcut import PATIENCE, Shortcut

X, TASK, Y = map(torch.tensor, problems.rows("repeated", inputs=12))
Z = X.unique(dim=0)[:5]
STEPS = PATIENCE + 8
every_kind = pytest.mark.parametrize("kind", ["exact", "collapsed", "sparse"])


def process(kind, kernel):
    if kind == "exact":
        return mt.GP("f", kernel, mean="linear")
    return (mt.CollapsedGP if kind == "collapsed" else mt.SparseGP)("f", kernel, Z, mean="linear")


def model_of(gp, calls=1):
    def model(X=X, task=TASK, y=Y):
        noise = pyro.param("noise", torch.tensor([0.1, 0.3, 0.2]).double(), dist.constraints.positive)
        if not isinstance(gp, mt.SparseGP):
            return pyro.sample("y", gp.marginal(X, task, noise=noise), obs=y)
        f = gp()
        for call in range(calls):
            with pyro.plate(f"data {call}", len(X), subsample_size=20) as i:
                pyro.sample(f"y {call}", mt.Gaussian(f(X[i], task[i]), noise), obs=y[i])

    return model


def both_ways(make, run):
    """Checks that `run(gp)` gives the same with a tape and without, and returns the GP that may have one."""
    results = []
    for taped in (False, True):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        gp = make()
        gp.shortcut = gp.shortcut if taped else None
        results.append(run(gp))
    close(*results, 1e-9)
    return gp


def svi_of(model, particles=1):
    return pyro.infer.SVI(model, mt.AutoSVGP(model), mt.NaturalGradient(), pyro.infer.Trace_ELBO(particles))


def losses(svi, steps=STEPS, *arguments):
    return [svi.step(*arguments) for _ in range(steps)]


def in_use(gp):
    return gp.shortcut.tape is not None and gp.shortcut.tape.credit > 15


@every_kind
@pytest.mark.parametrize("kernel", KERNELS)
def test_svi_takes_the_same_steps(kind, kernel):
    assert in_use(both_ways(lambda: process(kind, KERNELS[kernel]()), lambda gp: losses(svi_of(model_of(gp)))))


@every_kind
def test_nuts_takes_the_same_steps(kind):
    def draws(gp):
        mcmc = pyro.infer.MCMC(pyro.infer.HMC(model_of(gp), step_size=0.01, num_steps=6), 8, 0, disable_progbar=True)
        mcmc.run(X[:20], TASK[:20], Y[:20])
        return mcmc.get_samples()["f.kernel.lengthscale"]

    wide = dist.LogNormal(torch.zeros(()).double(), 0.5)
    assert in_use(both_ways(lambda: process(kind, mt.ICM(mt.Matern52(wide), 3)), draws))


@every_kind
def test_other_rows_and_settings_are_noticed(kind):
    def run(gp):
        found = losses(svi := svi_of(model_of(gp)))
        for rows in (X.flip(0), TASK, Y), (X, TASK.roll(1), Y), (X, TASK, -Y), (X[3:], TASK[3:], Y[3:]):
            found += losses(svi, 1, *rows) + losses(svi, 5)
        gp.jitter = 0.1
        return found + losses(svi, 2)

    both_ways(lambda: process(kind, KERNELS["lmc"]()), run)


def test_a_model_that_calls_f_twice_goes_back_to_one_factorisation():
    gp = both_ways(lambda: process("sparse", KERNELS["icm"]()), lambda gp: losses(svi_of(model_of(gp, 2)), 2 * STEPS))
    assert gp.shortcut.tape is None and gp.shortcut.interval > PATIENCE


@every_kind
def test_losses_may_be_added_before_their_gradient_is_taken(kind):
    def run(gp):
        losses(svi := svi_of(model_of(gp)))
        loss = pyro.infer.Trace_ELBO(3).differentiable_loss(svi.model, svi.guide)
        parameters = [p for _, p in pyro.get_param_store().named_parameters()]
        return torch.cat(
            [g.flatten() for _ in range(2) for g in torch.autograd.grad(loss, parameters, retain_graph=True)]
        )

    both_ways(lambda: process(kind, KERNELS["icm"]()), run)


def test_a_replayed_function_has_both_derivatives_on_both_branches():
    def function(x, w):
        return [(x * w).sin() if x.sum() > 0 else (x * w).cos(), w.exp().sum()]

    shortcut, x, w = Shortcut(), torch.rand(4).double().requires_grad_(), torch.rand(4).double().requires_grad_()
    while shortcut(None, function, x, w) is None:
        pass

    def either(x, w):
        shortcut.tape.credit = 20
        return tuple(shortcut(None, function, x, w) or function(x, w))

    assert gradcheck(either, (x, w)) and gradgradcheck(either, (x, w))
    assert shortcut(None, function, -x, w) is None


def test_a_users_kernel_always_runs():
    scale = torch.ones(())

    class Scaled(mt.Matern52):
        def covariance(self, a, b):
            return float(scale) * super().covariance(a, b)

    for kernel in Scaled(), mt.CustomKernel(lambda a, b, v: scale * v * (a @ b.T + 1), v=1.0) + mt.Matern12():
        pyro.clear_param_store()
        scale.fill_(1)
        before = losses(svi := svi_of(model_of(mt.GP("f", mt.ICM(kernel, 3)))))[-1]
        scale.fill_(100)
        assert svi.step() > before + 5


def test_threads_may_share_a_gp():
    gp = mt.GP("f", KERNELS["icm"]())
    marginal, ys = gp.marginal(X, TASK, noise=0.1), [Y * i for i in range(8 * STEPS)]
    with torch.no_grad():
        want = [marginal.log_prob(y) for y in ys]
    with ThreadPoolExecutor(4) as pool:
        close(torch.stack(list(pool.map(marginal.log_prob, ys))), want)
    assert in_use(gp)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("task", [TASK, torch.arange(3).expand(len(X), 3)], ids=["vector", "matrix"])
@pytest.mark.parametrize("coupled", [False, True])
def test_a_look_at_f_without_a_graph_changes_no_gradient(mode, task, coupled):
    def gradients(look):
        f = gp.posterior(gp.guide, coupled=coupled)
        with mode():
            look(f)
        values = f(X, task)
        return torch.autograd.grad((values.mean + values.variance).sum(), parameters)

    gp = mt.SparseGP("f", KERNELS["icm"](), Z)
    gp.posterior(gp.guide, coupled=coupled)
    problems.jiggle()
    parameters = [p for _, p in pyro.get_param_store().named_parameters()]
    torch.testing.assert_close(gradients(lambda f: (f.loadings, f.u, f(X, task))), gradients(lambda f: None))


def test_a_gp_with_a_tape_can_be_copied():
    losses(svi_of(model_of(gp := mt.GP("f", KERNELS["icm"]()))))
    assert in_use(gp) and copy.deepcopy(gp).shortcut.tape is None and pickle.loads(pickle.dumps(gp)).name == "f"
