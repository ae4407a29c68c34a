"""The free-form posteriors, written by hand for NumPyro: python with_numpyro.py WORK SEED [dense]

Its chains run side by side. Seconds include compilation and warm-up.
"""

import os
import sys
import time

import numpyro
import workloads

# With this fusion, JAX 0.12 is slower here, and leaks up to a megabyte at each gradient.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_experimental_ynn_fusion_type=")
numpyro.set_host_device_count(workloads.CHAINS)
numpyro.enable_x64()
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular


def features(w, X):
    """Lz⁻¹ k(Z, X) at unit variance, (M, N)."""
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(0, 1).expand([w.D]))
    z, x = w.Z / lengthscale, X / lengthscale

    def k(a, b):
        return jnp.exp(a @ b.T - 0.5 * (a**2).sum(1)[:, None] - 0.5 * (b**2).sum(1))

    return solve_triangular(jnp.linalg.cholesky(k(z, z) + 1e-6 * jnp.eye(w.M)), k(z, x), lower=True)


def log_ndtr(x):
    """Several times faster than JAX's own. Far below any posterior mass, it goes on as a parabola."""
    near, far = jnp.maximum(x, -20), jnp.minimum(x, -20)
    return jnp.log(0.5 * jax.scipy.special.erfc(-near / 2**0.5)) - 0.5 * (far**2 - 400)


def whitened(w):
    A, variance = features(w, w.X), numpyro.sample("variance", dist.LogNormal(0, 1))
    mean = jnp.sqrt(variance) * numpyro.sample("v", dist.Normal(0, 1).expand([w.M])) @ A
    spread = variance * (1 - (A**2).sum(0))
    if w.likelihood == "poisson":
        return numpyro.factor("y", (w.y * mean - jnp.exp(mean + spread / 2)).sum())
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    f = mean[:, None] + jnp.sqrt(spread)[:, None] * nodes
    numpyro.factor("y", (log_ndtr((2 * w.y - 1)[:, None] * f) @ (weights / weights.sum())).sum())


def collapsed(w):
    """Titsias's bound on θ alone, from each task's sums, with as many latent functions as tasks."""
    A, masks = features(w, w.X), [w.task == t for t in range(3)]
    W = numpyro.sample("W", dist.Normal(0, 1).expand([3, 2]))
    diagonal, noise = (numpyro.sample(name, dist.LogNormal(0, 1).expand([3])) for name in ("diagonal", "noise"))
    B = W @ W.T + jnp.diag(diagonal)
    C, parts = jnp.linalg.cholesky(B), [A[:, mask] for mask in masks]
    gram = jnp.stack([a @ a.T for a in parts]) / noise[:, None, None]
    projection = jnp.stack([a @ w.y[mask] for a, mask in zip(parts, masks, strict=True)]) / noise[:, None]
    L = jnp.linalg.cholesky(jnp.eye(3 * w.M) + jnp.einsum("tr,ts,tmn->rmsn", C, C, gram).reshape(3 * w.M, -1))
    white = solve_triangular(L, (C.T @ projection).ravel(), lower=True)
    shortfall = (B.diagonal() / noise)[w.task].sum() - B.diagonal() @ jnp.trace(gram, axis1=1, axis2=2)
    misfit = (w.y**2 / noise[w.task] + jnp.log(noise)[w.task]).sum()
    numpyro.factor("y", 0.5 * (white @ white - misfit - shortfall) - jnp.log(L.diagonal()).sum())


if __name__ == "__main__":
    work, seed, *dense = sys.argv[1:]
    w = workloads.POSTERIORS[work]()
    model = collapsed if w.likelihood == "gaussian" else whitened
    kernel = numpyro.infer.NUTS(lambda: model(w), dense_mass=bool(dense))
    mcmc = numpyro.infer.MCMC(
        kernel, num_warmup=500, num_samples=workloads.DRAWS, num_chains=workloads.CHAINS, progress_bar=False
    )
    start = time.perf_counter()
    mcmc.run(jax.random.key(int(seed)), extra_fields=["num_steps"])
    draws = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    seconds, stats = time.perf_counter() - start, mcmc.get_extra_fields()
    theta = {name: np.asarray(value) for name, value in draws.items() if name != "v"}
    workloads.report_draws("numpyro", work, seconds, stats["diverging"].sum(), stats["num_steps"].sum(), **theta)
