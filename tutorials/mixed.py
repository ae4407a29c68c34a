# %% [markdown]
# # A measurement, a count and a label
#
# A simulated lake is sampled for a season. A probe reads its chlorophyll, cells are counted in samples of
# varying volume, and a test says whether a toxin is present. All three follow the same blooms. The counting
# and the testing stop after day 70, and we predict both from the probe.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import ndtr

import pyro_mtgp as mt

rng = np.random.default_rng(0)
day = np.arange(120.0)
bloom = np.sin(day / 7) + 0.6 * np.sin(day / 3.7 + 1)
volume = rng.uniform(0.5, 2, len(day))
truth = pd.DataFrame({"chlorophyll": 30 + 8 * bloom, "cells": 6 * np.exp(bloom), "toxin": ndtr(1.5 * bloom - 0.3)})
lake = pd.DataFrame(
    {
        "chlorophyll": rng.normal(truth.chlorophyll, 2),
        "cells": rng.poisson(volume * truth.cells),
        "toxin": np.where(rng.random(len(day)) < truth.toxin, "present", "absent"),
    }
)
late, seen = day > 70, lake.copy()
seen.loc[late, ["cells", "toxin"]] = None

# %% [markdown]
# Each column gets its own likelihood, and the volume is the count's exposure. For comparison, B = I keeps them apart.

# %%
likelihood = {"chlorophyll": "gaussian", "cells": "poisson", "toxin": "bernoulli"}
options = {"likelihood": likelihood, "exposure": volume, "inducing": 30}
together = mt.fit(mt.MultitaskGP(day, seen, **options))
apart = mt.fit(mt.MultitaskGP(day, seen, kernel=mt.Independent(mt.Matern52(), 3), **options))
print(pd.DataFrame(together.task_correlation(), together.tasks, together.tasks).round(2), "\n")

print(f"{'Negative log probability after day 70':<40}{'cells':>8}{'toxin':>8}")
for name, posterior in {"Apart": apart, "Together": together}.items():
    _, cells, toxin = -posterior.predict(day[late], exposure=volume[late]).log_prob(lake[late]).mean(0)
    print(f"{name:<40}{cells:>8.2f}{toxin:>8.2f}")

# %%
figure, panels = plt.subplots(3, sharex=True, figsize=(9, 8), layout="constrained")
shown = lake.assign(cells=lake.cells / volume, toxin=lake.toxin == "present")
titles = {"chlorophyll": "Chlorophyll, µg/L", "cells": "Cells in 1 mL", "toxin": "Chance of toxin"}
for panel, (task, title) in zip(panels, titles.items(), strict=True):
    p, hidden = together.predict(day, task, exposure=1), seen[task].isna()
    band = [ndtr(end) for end in p.latent.interval(0.9)] if task == "toxin" else p.interval(0.9)
    panel.fill_between(day, *band, color="C0", alpha=0.2, linewidth=0, label="90% interval")
    panel.plot(day, p.mean, color="C0", label="Predicted")
    panel.plot(day, truth[task], "--", color="0.4", linewidth=1, label="Truth")
    panel.plot(day[~hidden], shown[task][~hidden], ".", color="black", markersize=4, label="Seen")
    panel.plot(day[hidden], shown[task][hidden], ".", color="C3", markersize=5, label="Hidden")
    panel.set_ylabel(title)
panels[-1].set_xlabel("Day")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
figure.savefig("mixed.png", dpi=110)
print("\nSaved mixed.png")
