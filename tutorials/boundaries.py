# %% [markdown]
# # Three ways to a decision boundary
#
# One probit model is fitted by the variational bound, by VarDTC with mean field, and by EP on the FITC prior,
# with more and more inducing inputs. Each method learns the kernel and where the inducing inputs go.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np

import pyro_mtgp as mt

QUICK = "QUICK" in os.environ  # a short run, for the tests


def spirals(count, rng):
    """Two noisy arms that wind around each other."""
    label, turn = rng.integers(2, size=count), 2.4 * np.pi * np.sqrt(rng.uniform(0.02, 1, count))
    angle = turn + np.pi * label
    return 0.42 * turn[:, None] * np.c_[np.cos(angle), np.sin(angle)] + 0.33 * rng.normal(size=(count, 2)), label


rng = np.random.default_rng(0)
(X, y), (X_test, y_test) = spirals(400, rng), spirals(5000, rng)
axis = np.linspace(-3.8, 3.8, 90)
grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)

# %% [markdown]
# The score is the mean negative log probability of new labels, so lower is better.

# %%
methods = {"svi": "Variational", "mean_field": "Mean field", "ep": "EP-FITC"}
counts = [4, 16] if QUICK else [4, 8, 16, 32, 64]
figure, panels = plt.subplots(
    3, len(counts), figsize=(2.5 * len(counts), 8), sharex=True, sharey=True, layout="constrained"
)
for column, count in zip(panels.T, counts, strict=True):
    model = mt.MultitaskGP(X, y, likelihood="bernoulli", inducing=count)
    for panel, (method, name) in zip(column, methods.items(), strict=True):
        posterior = mt.fit(model, method=method, progress=False)
        score = -posterior.predict(X_test).log_prob(y_test).mean()
        print(f"{name:<12}{count:>3} inducing inputs: score {score:.3f}, objective {posterior.objective:.1f}")

        chance = posterior.predict(grid).mean.reshape(len(axis), -1)
        panel.contourf(axis, axis, chance, np.linspace(0, 1, 11), cmap="RdBu", alpha=0.35)
        panel.contour(axis, axis, chance, [0.5], colors="black", linewidths=1.2)
        panel.scatter(*X.T, c=np.where(y, "C0", "C3"), s=5, linewidths=0)
        panel.plot(*posterior.values["f.inducing"].T, "o", color="black", markerfacecolor="white", markersize=4)
        panel.set(xlim=axis[[0, -1]], ylim=axis[[0, -1]], xticks=[], yticks=[], aspect="equal")
        panel.set_title(f"{name}, M = {count}: {score:.3f}", fontsize=10)
figure.savefig("boundaries.png", dpi=110)
print("Saved boundaries.png")
