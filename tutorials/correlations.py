# %% [markdown]
# # Task correlations with intervals
#
# Four metals are simulated along a river. Three are assayed at 60 stations, and mercury at only 8. A fit gives one
# number for each pair, however little data stands behind it. Sampling says how far to trust each.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_mtgp as mt

size = {"warmup": 60, "draws": 60} if os.environ.get("QUICK") else {}
metals = ["lead", "zinc", "nickel", "mercury"]
truth = pd.DataFrame(
    [[1, 0.85, -0.4, 0.5], [0.85, 1, -0.3, 0.4], [-0.4, -0.3, 1, 0], [0.5, 0.4, 0, 1]], metals, metals, dtype=float
)
rng = np.random.default_rng(0)
km = np.linspace(0, 60, 60)
along = np.linalg.cholesky(mt.Matern52(lengthscale=3.0)(km).numpy())
levels = along @ rng.normal(size=(60, 4)) @ np.linalg.cholesky(truth).T
assays = pd.DataFrame(levels + 0.2 * rng.normal(size=levels.shape), columns=metals)
assays.loc[assays.index % 8 != 3, "mercury"] = np.nan

# %% [markdown]
# `cholesky=True` gives B a full correlation matrix, and `MultitaskGP` gives that an LKJ prior.

# %%
model = mt.MultitaskGP(km, assays, kernel=mt.ICM(mt.Matern52(), 4, cholesky=True))
point = mt.fit(model)
posterior = mt.sample(model, init=point, **size)

table = posterior.summary().filter(like="f.correlation", axis=0).rename(lambda name: name[len("f.correlation[") : -1])
table["fit"] = point.summary().estimate.filter(like="f.correlation").to_numpy()
table["truth"] = [truth.loc[*pair.split(", ")] for pair in table.index]
print(table.round(2), "\n")
width, scarce = table["95%"] - table["5%"], table.index.str.contains("mercury")
print(f"Without mercury, intervals are on average this wide: {width[~scarce].mean():.2f}")
print(f"With mercury, they are this wide: {width[scarce].mean():.2f}")

# %%
figure, panel = plt.subplots(figsize=(8, 4), layout="constrained")
panel.axvline(0, color="0.85")
panel.hlines(table.index, table["5%"], table["95%"], color="C0", linewidth=4, alpha=0.4, label="90% interval")
panel.plot(table.estimate, table.index, "o", color="C0", label="Posterior mean")
panel.plot(table.fit, table.index, "|", color="C1", markersize=14, markeredgewidth=2, label="Point estimate")
panel.plot(table.truth, table.index, "x", color="black", label="Truth")
panel.set(xlim=(-1, 1), xlabel="Correlation")
panel.invert_yaxis()
figure.legend(loc="outside upper center", ncols=4, frameon=False)
figure.savefig("correlations.png", dpi=110)
print("\nSaved correlations.png")
