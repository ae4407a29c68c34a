# %% [markdown]
# # A log-Gaussian Cox process
#
# Simulated failures arrive over twenty years, at a rate exp(f) that drifts. Counted in narrow bins they are Poisson,
# with the bin's width as exposure. Here the model is written in Pyro, with priors of our own.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_mtgp as mt

size = {"warmup": 60, "draws": 100} if os.environ.get("QUICK") else {}


def intensity(year):
    return 8 * np.exp(np.sin(year / 2) - year / 20)


rng = np.random.default_rng(0)
candidates = rng.uniform(0, 20, rng.poisson(25 * 20))  # at 25 a year, and then thinned
events = candidates[25 * rng.random(len(candidates)) < intensity(candidates)]
counts, edges = np.histogram(events, 100, (0, 20))
centres, width = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]

# %%
kernel = mt.Matern52(lengthscale=dist.LogNormal(1.0, 1.0), variance=dist.LogNormal(0.0, 1.0))
gp = mt.SparseGP("f", kernel, inducing=mt.fixed(np.linspace(0, 20, 25)), mean=dist.Normal(0.0, 3.0))


def model(years, counts=None):
    f = gp()
    with pyro.plate("bins", len(years)):
        pyro.sample("counts", mt.Poisson(f(years), exposure=width), obs=counts)


posterior = mt.sample(model, centres, counts, **size)
print(posterior.summary().round(2), "\n")

# %% [markdown]
# Quantiles pass through exp, so those of f give the intensity's. A question about the whole curve needs joint draws.

# %%
f = posterior.predict(centres).latent
low, high = (end.exp().numpy() for end in f.interval(0.9))
covered = (low < intensity(centres)) & (intensity(centres) < high)
print(f"Bins whose true intensity lies in its 90% interval: {100 * covered.mean():.0f}%")
torch.manual_seed(0)
curves = f.sample(200).exp()
fell = curves[:, :50].sum(1) > curves[:, 50:].sum(1)
print(f"Chance that the first decade's rate was above the second's: {fell.double().mean():.2f}")

figure, panel = plt.subplots(figsize=(9, 4), layout="constrained")
panel.fill_between(centres, low, high, color="C0", alpha=0.2, linewidth=0, label="90% interval")
panel.plot(centres, curves[:5].T, color="C0", linewidth=0.5, alpha=0.7)
panel.plot(centres, f.median.exp(), color="C0", linewidth=2, label="Median")
panel.plot(centres, intensity(centres), "--", color="0.3", label="Truth")
panel.plot(events, 0 * events, "|", color="black", label="Failures")
panel.set(xlabel="Year", ylabel="Failures a year")
panel.legend(frameon=False)
figure.savefig("events.png", dpi=110)
print("\nSaved events.png")
