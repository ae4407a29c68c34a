"""Effective draws a second beside NumPyro, as a Markdown table: python benchmarks/posteriors.py [WORK ...]

Each figure is the smallest bulk effective size over θ, by ArviZ, over the seconds of a whole run, start-up and
warm-up included. The libraries take turns, and the table has the median over seeds.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import arviz
import numpy as np
import pandas as pd
import workloads

HERE = Path(__file__).parent
COMMANDS = {"ours": [sys.executable, HERE / "with_pyro_mtgp.py"], "numpyro": [HERE / "peers", "numpyro"]}


def measure(library, work, seed, *options):
    run = subprocess.run([*COMMANDS[library], work, str(seed), *options], stdout=subprocess.PIPE, check=True)
    figures = json.loads(run.stdout)
    theta = np.moveaxis(figures.pop("theta"), -1, 0)
    ess = min(float(arviz.ess(x)) for x in theta)
    figures |= {"ess": ess, "r_hat": max(float(arviz.rhat(x)) for x in theta), "rate": ess / figures["seconds"]}
    print(json.dumps(figures := figures | {"cost": figures["gradients"] / ess}), file=sys.stderr, flush=True)
    return figures


def table(works, seeds):
    runs = pd.DataFrame(measure(library, work, seed) for work in works for seed in range(seeds) for library in COMMANDS)
    print("| Posterior | Ours | NumPyro | Ratio | Gradients an effective draw | Worst R-hat | Most divergences |")
    print("| --- " * 7 + "|")
    for work in works:
        ours, peer = (runs[(runs.work == work) & (runs.library == name)] for name in ("pyro_mtgp", "numpyro"))
        print(
            f"| `{work}` | {ours.rate.median():.3g} | {peer.rate.median():.3g} "
            f"| {ours.rate.median() / peer.rate.median():.1f} | {ours.cost.median():.0f} and {peer.cost.median():.0f} "
            f"| {ours.r_hat.max():.3f} | {ours.divergences.max()} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(workloads.POSTERIORS)}")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    table(arguments.works or list(workloads.POSTERIORS), arguments.seeds)
