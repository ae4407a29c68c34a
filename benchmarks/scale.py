"""Time and memory on large problems: python benchmarks/scale.py collapsed | kronecker | disk ROWS | tasks"""

import re
import resource
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import torch
import workloads

import pyro_mtgp as mt


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def collapsed() -> None:
    """A step on a million rows of 8 columns, with 200 inducing inputs."""
    X = torch.randn(1_000_000, 8, dtype=torch.float64)
    y, gp = X[:, 0].sin(), mt.CollapsedGP("f", mt.SquaredExponential(torch.ones(8)), inducing=X[:200])

    def model():
        pyro.sample("y", gp.marginal(X, noise=pyro.param("log_noise", torch.tensor(0.0)).exp()), obs=y)

    svi, before = pyro.infer.SVI(model, mt.AutoSVGP(model), mt.NaturalGradient(), pyro.infer.Trace_ELBO()), peak_gb()
    svi.step()
    start = time.perf_counter()
    svi.step()
    print(f"a step: {time.perf_counter() - start:.1f} s, and {peak_gb() - before:.2f} GB beyond the data")


def disk(rows: str) -> None:
    """A default fit to probit labels in memory-mapped files, with 8 columns. Memory is Linux's, less mapped files."""
    N, rng, peak = int(float(rows)), np.random.default_rng(0), [0.0]

    def watch() -> None:
        while not time.sleep(0.02):
            peak[0] = max(peak[0], int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]))

    def chance(X):
        return torch.special.ndtr(torch.tensor(2 * np.sin(X[:, 0]) + X[:, 1] * X[:, 2])).numpy()

    with tempfile.TemporaryDirectory() as folder:
        X, y = np.memmap(f"{folder}/X", "f8", "w+", shape=(N, 8)), np.memmap(f"{folder}/y", "?", "w+", shape=N)
        for start in range(0, N, 100_000):
            X[start : start + 100_000] = part = rng.normal(size=(100_000, 8))
            y[start : start + 100_000] = rng.random(100_000) < chance(part)
        threading.Thread(target=watch, daemon=True).start()
        clock = [time.perf_counter()]
        model = mt.MultitaskGP(X, y, likelihood="bernoulli")
        clock.append(time.perf_counter())
        posterior = mt.fit(model, progress=False)
        clock.append(time.perf_counter())
        objective = posterior.objective
        clock.append(time.perf_counter())
        p = posterior.predict(X[:1_000_000]).mean.numpy()
        clock.append(time.perf_counter())
        print(
            "checking: {:.1f} s; fit: {:.1f} s; a pass: {:.1f} s; predicting a million: {:.1f} s".format(
                *np.diff(clock)
            )
        )
        print(f"peak: {peak[-1] / 1e6:.2f} GB; bound a row: {objective / N:.4f}")
        print(f"mean error of the probability: {np.abs(p - chance(X[:1_000_000])).mean():.4f}")


def tasks() -> None:
    """A minibatch step of a rank-two ICM with its diagonal, a block q(u), 100 inducing inputs and 1,000 rows."""
    X = torch.randn(100_000, 4, dtype=torch.float64)
    for T in (2, 20, 200):
        pyro.clear_param_store()
        kernel = mt.ICM(mt.Matern52(), T, rank=2)
        model = mt.MultitaskGP(X, X[:, 0].sin(), torch.randint(T, (len(X),)), kernel=kernel, inducing=100)
        svi = pyro.infer.SVI(model, mt.AutoSVGP(model, coupled=False), mt.NaturalGradient(), pyro.infer.Trace_ELBO())
        workloads.time_step("pyro_mtgp", f"{T} tasks", partial(svi.step, batch_size=1000))


def kronecker() -> None:
    """An exact ICM on 2,000 inputs by 100 tasks, with 1% of the cells missing and noise of 0.2."""
    X = torch.randn(2000, 4, dtype=torch.float64)
    F = (X @ torch.randn(4, 3).double() / 2).sin() @ torch.randn(3, 100).double()
    missing, start = torch.rand(F.shape) < 0.01, time.perf_counter()
    Y = (F + 0.2 * torch.randn_like(F)).masked_fill(missing, torch.nan)
    posterior = mt.fit(mt.MultitaskGP(X, Y, kernel=mt.ICM(mt.Matern52(), 100, rank=3), inducing=None))
    fitted, (row, task) = time.perf_counter(), missing.nonzero().T
    error = (posterior.predict(X[row], task).mean - F[row, task]).square().mean().sqrt()
    print(f"fit: {fitted - start:.0f} s; predict: {time.perf_counter() - fitted:.0f} s; peak: {peak_gb():.1f} GB")
    print(f"RMS error of f in the missing cells: {error:.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    {work.__name__: work for work in (collapsed, kronecker, disk, tasks)}[sys.argv[1]](*sys.argv[2:])
