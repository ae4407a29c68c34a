"""On a GPU, everything gives what it gives on the CPU. Without one, all but the first test are skipped."""

from functools import cache

import numpy as np
import problems
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import KERNELS
from test_families import TRUTHS, N, task, x

import pyro_mtgp as mt
from pyro_mtgp.algebra.tape import Taped
from pyro_mtgp.workflow.loss import Loss

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore:.*Raise")


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="`device` is 'cuda:99'"):
        mt.fit(mt.MultitaskGP([0.0, 1.0], [0.0, 1.0]), device="cuda:99")


def same(on_gpu, on_cpu, tolerance=1e-7):
    assert on_gpu.is_cuda
    problems.close(on_gpu.cpu(), on_cpu.detach(), tolerance)


def primitives(kind, kernel, device):
    X, task, y = (torch.tensor(a, device=device) for a in problems.rows("repeated", inputs=12))
    noise, Z = [0.1, 0.3, 0.2], X.unique(dim=0)[:5]
    if kind in ("exact", "collapsed"):
        gp = mt.GP("f", kernel, mean="linear") if kind == "exact" else mt.CollapsedGP("f", kernel, Z, mean="linear")
        return lambda: pyro.sample("y", gp.marginal(X, task, noise=noise), obs=y)
    gp = mt.SparseGP("f", kernel, Z, mean=[0.0, 0.1, 0.2])

    def model():
        f = gp()
        with pyro.plate("data", len(X), device=device):
            pyro.sample("y", mt.Probit(3 * f(X, task)), obs=y > 0)

    return model


@gpu
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("kind", ["exact", "collapsed", "coupled", "blocks"])
def test_stock_svi_follows_its_tensors(kind, kernel):
    ends = {}
    for device in ("cpu", "cuda"):
        pyro.clear_param_store()
        model = primitives(kind, KERNELS[kernel](), device)
        svi = pyro.infer.SVI(
            model, mt.AutoSVGP(model, kind == "coupled"), mt.NaturalGradient(), pyro.infer.Trace_ELBO()
        )
        ends[device] = [svi.step() for _ in range(4)]
        assert all(p.device.type == device for p in pyro.get_param_store().values())
    problems.close(ends["cuda"], ends["cpu"], 1e-6)


@gpu
@pytest.mark.parametrize("sampler", [pyro.infer.NUTS, mt.NUTS])
@pytest.mark.parametrize("kind", ["exact", "collapsed", "coupled"])
def test_stock_mcmc_follows_its_tensors(kind, sampler):
    wide = dist.LogNormal(torch.tensor(0.0).double(), 0.5)
    model = primitives(
        kind, mt.ICM(mt.Matern52(wide), 3, cholesky=mt.LKJCholesky(3, wide.scale * 4), scale=wide), "cuda"
    )
    mcmc = pyro.infer.MCMC(sampler(model, max_tree_depth=3), 10, 15, disable_progbar=True)
    mcmc.run()
    assert all(draws.is_cuda and draws.std(0).max() > 0 for draws in mcmc.get_samples().values())


CASES = {name: {"likelihood": name, "inducing": mt.fixed(np.linspace(-3, 3, 8))} for name in TRUTHS} | {
    "exact": {"kernel": mt.Matern52()},
    "searched": {},
    "collapsed": {"inducing": 8, "kernel": mt.Matern52(), "transform": "log", "mean": "linear"},
    "mixed": {"likelihood": ["poisson", lambda f: dist.Laplace(f, 1.0)], "inducing": 8},
}


@cache
def fits(name):
    torch.manual_seed(0)
    truth, beside = TRUTHS.get(name, TRUTHS["poisson"])
    y, beside = truth.sample()[:150] + (name not in TRUTHS), {k: v[:150] for k, v in beside.items() if name in TRUTHS}
    model = mt.MultitaskGP(x[:150], y, task[:150], **CASES[name], **beside)
    return y, beside, *(mt.fit(model, device=device, progress=False) for device in ("cuda", "cpu"))


RESULTS = {
    "mean": lambda p, y: p.mean,
    "variance": lambda p, y: p.latent.variance,
    "log_prob": lambda p, y: p.log_prob(y),
    "interval": lambda p, y: p.interval(0.8)[1].mean(),
}


@gpu
@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("name", CASES)
def test_fit_takes_a_device(name, result):
    y, beside, *both = fits(name)
    same(*(RESULTS[result](fit.predict(x[:150], task[:150], **beside), y) for fit in both), 0.05)


REPORTS = {
    "sample": lambda fit, beside: fit.predict(x[:150], task[:150], **beside).sample(2),
    "functions": lambda fit, _: fit.draw_functions(2)(x[:5], "a"),
    "summary": lambda fit, _: torch.tensor(fit.summary().estimate.to_numpy()).cuda() + fit.task_correlation().sum(),
    "arviz": lambda fit, _: torch.tensor(fit.to_arviz(30).log_likelihood["y"].values).cuda(),
}


@gpu
@pytest.mark.parametrize("report", REPORTS)
@pytest.mark.parametrize("name", CASES)
def test_every_report_works_there(name, report):
    _, beside, fit, _ = fits(name)
    found = REPORTS[report](fit, beside)
    assert found.is_cuda and found.isfinite().all()


@gpu
@pytest.mark.parametrize("name", ["exact", "collapsed", "bernoulli", "student_t", "softmax"])
def test_sample_takes_a_device(name):
    _, _, fit, _ = fits(name)
    state, options = torch.cuda.get_rng_state(), {"warmup": 100, "draws": 50, "max_tree_depth": 5, "progress": False}
    drawn = mt.sample(fit.model, init=fit, **options)
    p, q = (posterior.predict(x[:9], "a").latent for posterior in (drawn, fit))
    assert p.mean.is_cuda and ((p.mean - q.mean).abs() < p.stddev).all() and torch.cuda.get_rng_state().equal(state)
    assert drawn.to_arviz().posterior.sizes["draw"] == 50 and len(drawn.summary())


@gpu
@pytest.mark.parametrize("options", [{"batch_size": 100}, {"method": "ep"}, {"method": "mean_field"}])
def test_a_table_of_tensors_is_fitted_where_it_is(options):
    X, y = torch.tensor(x[:N]), torch.tensor(np.sin(2 * x[:N]) + x[N:] / 2 > 0)
    models = (mt.MultitaskGP(X.to(d), y.to(d), task[:N], likelihood="bernoulli", inducing=8) for d in ("cuda", "cpu"))
    same(*(mt.fit(model, progress=False, **options).predict(X[:20], "a").mean for model in models), 0.05)


@gpu
def test_a_model_of_the_users_is_moved_with_its_arguments():
    gp = mt.SparseGP("f", mt.Matern52(dist.LogNormal(0.0, 1.0)), np.linspace(-3, 3, 8))

    def model(X, y=None):
        f = gp()
        with pyro.plate("data", len(X)):
            pyro.sample("y", mt.Gaussian(f(X), pyro.sample("noise", dist.LogNormal(0.0, 1.0)).mean()), obs=y)

    X = torch.tensor(x[:30])
    same(*(mt.fit(model, X, X.sin(), device=d, progress=False).predict(X).mean for d in ("cuda", "cpu")), 0.02)


@gpu
@pytest.mark.parametrize("name", ["bernoulli", "student_t", "softmax", "collapsed", "ordinal", "poisson"])
def test_a_step_of_fit_waits_for_the_gpu_only_at_its_end(name):
    model = fits(name)[2].model
    guide = mt.AutoSVGP(program := lambda: model(batch_size=50))
    with pyro.validation_enabled(False):
        guide()
        step = Loss(program, guide, 150).stepper(mt.NaturalGradient())
        for _ in range(20):
            step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            step()
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert len(waits) == 1


@gpu
def test_a_graph_takes_each_branch_and_keeps_the_random_stream():
    def noisy(x):
        y = x + torch.randn_like(x)
        return [y.sin() if y.sum() > 0 else y.cos()]

    streams, taped = [], Taped(noisy)
    for function in (noisy, taped):
        torch.manual_seed(0)
        streams.append(torch.stack([function(x)[0] for x in torch.randn(60, 6).double().cuda()]))
    assert streams[0].equal(streams[1]) and taped.hits > 40
