"""Times a training step beside the peers, and prints a Markdown table: python benchmarks/steps.py [WORK ...]

The libraries take turns on each workload for several rounds, since a shared machine's speed drifts.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import workloads

HERE = Path(__file__).parent
COMMANDS = {
    "ours": [sys.executable, HERE / "with_pyro_mtgp.py"],
    **{peer: [HERE / "peers", peer] for peer in ("gpytorch", "gpflow", "jax")},
}
UNSUPPORTED = {"gpflow": ["kronecker"], "jax": ["lmc", "kronecker", "heterotopic"]}


def results(works: list[str], rounds: int):
    for work in works * rounds:
        for library, command in COMMANDS.items():
            if work not in UNSUPPORTED.get(library, []):
                run = subprocess.run([*command, work], capture_output=True, text=True)
                if run.returncode:
                    sys.exit(run.stderr)
                print(run.stdout, end="", file=sys.stderr)
                yield from map(json.loads, run.stdout.splitlines())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(workloads.STEPS)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    works = arguments.works or list(workloads.STEPS)
    times = pd.DataFrame(results(works, arguments.rounds)).groupby(["work", "library"]).ms.median()
    print(
        "| Workload | Ours | With plain Adam | GPyTorch | GPflow | GPJax | Fastest peer ÷ ours |\n" + "| --- " * 7 + "|"
    )
    for work in works:
        ms = times[work]
        peers = [ms[ms.index.str.startswith(peer)].min() for peer in ("gpytorch", "gpflow", "gpjax")]
        cells = ["" if pd.isna(x) else f"{x:.3g}" for x in (ms["pyro_mtgp"], ms.get("pyro_mtgp adam"), *peers)]
        print(f"| `{work}` | {' | '.join(cells)} | {pd.Series(peers).min() / ms['pyro_mtgp']:.2f} |")
