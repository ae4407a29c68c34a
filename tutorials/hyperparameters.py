# %% [markdown]
# # Full Bayes beside a point estimate
#
# Sixty simulated labels say little about a kernel's lengthscale and variance. One model is treated in three ways:
# a Gaussian q(u) at a point estimate of them, the free-form q(u) at that same point, and the posterior over both.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import ndtr

import pyro_mtgp as mt

size = {"warmup": 60, "draws": 100} if os.environ.get("QUICK") else {}
rng = np.random.default_rng(0)
dose, grid = rng.uniform(0, 10, 60), np.linspace(-2, 12, 100)
responded = rng.random(60) < ndtr(2.5 * np.sin(0.8 * dose))

model = mt.MultitaskGP(dose, responded, likelihood="bernoulli", inducing=mt.fixed(np.linspace(0, 10, 12)))
point = mt.fit(model)
posteriors = {
    "Gaussian q(u)": point,
    "Free-form q(u)": mt.sample(model, init=point, hold=True, **size),
    "Full Bayes": mt.sample(model, init=point, **size),
}
print(posteriors["Full Bayes"].summary().round(2), "\n")

# %% [markdown]
# At the point estimate, the Gaussian is close to the free form. What it misses is the doubt about θ: where the labels
# all agree they bound f on one side only, and a larger variance lets it go much further.

# %%
figure, axes = plt.subplot_mosaic("AAA;BCD", figsize=(10, 7), layout="constrained")
print("Average standard deviation of f")
for (name, posterior), colour in zip(posteriors.items(), ("C1", "C2", "C0"), strict=True):
    f = posterior.predict(grid).latent
    print(f"{name:<16}{f.stddev.mean():.2f}")
    axes["A"].plot(grid, f.mean, color=colour, label=name)
    axes["A"].plot(grid, np.transpose(f.interval(0.9)), color=colour, linewidth=0.8, linestyle=":")
axes["A"].plot(grid, 2.5 * np.sin(0.8 * grid), "--", color="0.4", label="Truth")
axes["A"].plot(dose, 2 * responded - 1, "|", color="black", label="Labels")
axes["A"].set(xlabel="Dose", ylabel="f, with 90% intervals")
axes["A"].legend(ncols=5, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))

draws, sites = posteriors["Full Bayes"].draws, ("f.kernel.lengthscale", "f.kernel.variance")
for key, site in zip("BC", sites, strict=True):
    values = draws[site].flatten().numpy()
    axes[key].hist(values, np.geomspace(values.min(), values.max(), 30), color="C0", alpha=0.6)
    axes[key].axvline(float(point.values[site]), color="C1")
    axes[key].set(xscale="log", xlabel=site.rpartition(".")[2].title(), yticks=[])
axes["D"].loglog(*(draws[site].flatten() for site in sites), ".", color="C0", alpha=0.3, markersize=3)
axes["D"].loglog(*(point.values[site] for site in sites), "o", color="C1")
axes["D"].set(xlabel="Lengthscale", ylabel="Variance")
for key in "BD":
    axes[key].set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes[key].minorticks_off()
figure.savefig("hyperparameters.png", dpi=110)
print("\nSaved hyperparameters.png")
