"""Time and memory on large problems: python benchmarks/scale.py collapsed | kronecker"""

import resource
import sys
import time

import pyro
import torch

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
    {"collapsed": collapsed, "kronecker": kronecker}[sys.argv[1]]()
