"""Times us beside the peers, and prints Markdown tables: python benchmarks/compare.py [PART | JOB ...]

The parts are step, predict, draws, functions, single, fit and sample, and a job is such as svgp:step. The libraries
take turns on each job for several rounds, since a shared machine drifts. fit and sample read their data from $DATA.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import posteriors
import workloads

HERE = Path(__file__).parent
COMMANDS = {
    "ours": [sys.executable, HERE / "with_pyro_mtgp.py"],
    **{peer: [HERE / "peers", peer] for peer in ("gpytorch", "gpflow", "jax")},
}
JOBS = {
    "step": list(workloads.STEPS),
    "predict": ["svgp", "svgp-million", "lmc", "collapsed", "kronecker", "heterotopic", "exact-small"],
    "draws": ["svgp", "collapsed", "heterotopic"],
    "functions": ["svgp", "svgp-million"],
}


def supports(library, job):
    name, kind = job.split(":")
    w = workloads.STEPS[name]
    if kind == "functions":
        return library in ("ours", "jax")
    if library == "jax":  # its collapsed model keeps no cache to predict from
        return "T" not in w and (kind == "step" or "B" in w)
    return not (library == "gpflow" and "grid" in w)


def run(library, *arguments):
    done = subprocess.run([*COMMANDS[library], *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr or f"{library} was killed on {arguments}")
    print(done.stdout, end="", file=sys.stderr, flush=True)
    return list(map(json.loads, done.stdout.splitlines()))


def in_single(job):
    """Each peer's milliseconds with all its work in float32, unless its fit fails within those few seconds."""
    cells = []
    for peer in (peer for peer in list(COMMANDS)[1:] if supports(peer, job)):
        done = subprocess.run([*COMMANDS[peer], job], capture_output=True, text=True, env=os.environ | {"SINGLE": "1"})
        times = [json.loads(line)["ms"] for line in done.stdout.splitlines()]
        cells.append(f"{peer} {'fails' if done.returncode else f'{min(times):.3g}'}")
        print(done.stderr[-300:] * bool(done.returncode), end="", file=sys.stderr)
    print(f"`{job}` in float32: {', '.join(cells)}")


def table(jobs, rounds):
    """A peer with several settings counts at its best one."""
    each = [
        pd.DataFrame(row for job in jobs for library in COMMANDS if supports(library, job) for row in run(library, job))
        for _ in range(rounds)
    ]
    best = pd.concat(frame.groupby(["work", "library"]).min() for frame in each).groupby(["work", "library"]).median()
    print("| Job | Ours | In `fit` | GPyTorch | GPflow | GPJax | Ratio | GB, ours and theirs |\n" + "| --- " * 8 + "|")
    for job in jobs:
        own = best.loc[job].reindex(["pyro_mtgp", "pyro_mtgp in fit", "gpytorch", "gpflow", "gpjax"])
        cells, ours, peer = (
            ("" if pd.isna(x) else f"{x:.3g}" for x in own.ms),
            own.iloc[0],
            own.loc[own.ms[2:].idxmin()],
        )
        print(f"| `{job}` | {' | '.join(cells)} | {peer.ms / ours.ms:.2f} | {ours.gb:.1f}, {peer.gb:.1f} |")


def fit():
    (ours,), (peer,) = run("ours", "flights"), run("gpytorch", "flights")
    print(f"A default fit to the flights ends at a test score of {ours['nlp']} in {ours['seconds']} s.")
    for target in (0.548, ours["nlp"]):
        marks = [mark for mark, score in peer["nlp_by_second"].items() if score <= target]
        when = f"by {marks[0]} s" if marks else f"not within {list(peer['nlp_by_second'])[-1]} s"
        print(f"Tuned GPyTorch reaches {target} {when}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*JOBS, "single", "fit", "sample"])
    parser.add_argument("--rounds", type=int, default=3)
    parts, rounds = vars(parser.parse_args()).values()
    if jobs := [
        job for part in parts for job in [f"{name}:{part}" for name in JOBS.get(part, ())] or [part] if ":" in job
    ]:
        table(jobs, rounds)
    for name in ("svgp", "svgp-big", "lmc", "svgp-million", "lmc-200") if "single" in parts else ():
        in_single(f"{name}:step")
    if "fit" in parts:
        fit()
    if "sample" in parts:
        posteriors.table(list(workloads.POSTERIORS), rounds)
