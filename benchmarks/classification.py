"""Held-out scores of likelihoods other than Gaussian, with default settings:
python benchmarks/classification.py DATA [NAME ...]

DATA is a folder of the public data sets that docs/results.md lists. Prints a Markdown table for each NAME.
Every score is the mean negative log probability of the test rows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import workloads
from scipy import stats

import pyro_mtgp as mt

TABLE_1 = {
    "thyroid": (0.13, 0.09),
    "heart": (0.42, 0.47),
    "twonorm": (0.08, 0.09),
    "german": (0.49, 0.51),
    "diabetes": (0.47, 0.51),
}
"""Hensman, Matthews and Ghahramani (2015), with 8 inducing inputs and with 30% of the data."""


def row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def score(X, y, train, method="svi", **options) -> tuple[float, float]:
    """The score on the other rows, and the seconds that the fit took."""
    start = time.perf_counter()
    posterior = mt.fit(mt.MultitaskGP(X[train], y[train], **options), method=method, progress=False)
    seconds = time.perf_counter() - start
    return -float(posterior.predict(X[~train]).log_prob(y[~train]).mean()), seconds


def binary(folder: Path) -> None:
    header("Data", "Inducing inputs", "Published", "`svi`", "`mean_field`", "`ep`")
    for name, published in TABLE_1.items():
        table = pd.read_csv(next(folder.glob(f"{name}.csv*")))
        splits = (pd.read_csv(next(folder.glob(f"{name}_*splits.csv"))) == "train").to_numpy().T
        X, y = table.drop(columns="label"), table.label
        for M, figure in zip((8, round(0.3 * splits[0].sum())), published, strict=True):
            cells = []
            for method in ("svi", "mean_field", "ep"):
                runs = np.array([score(X, y, train, method, likelihood="bernoulli", inducing=M) for train in splits])
                (low, _), (median, seconds), (high, _) = np.quantile(runs, [0, 0.5, 1], 0)
                cells.append(f"{median:.3f} ({low:.2f} to {high:.2f}), {seconds:.1f} s")
            row(name, M, f"{figure:.2f}", *cells)


def linear_softmax(X: np.ndarray, y: np.ndarray, train: np.ndarray) -> float:
    """The score of multinomial logistic regression on standardised columns, with N(0, 1) weights."""
    sd = X[train].std(0)
    X = torch.tensor(np.c_[(X - X[train].mean(0)) / np.where(sd > 0, sd, 1), np.ones(len(X))])
    y = torch.tensor(np.unique(y, return_inverse=True)[1])
    weights = X.new_zeros(X.shape[1], int(y.max()) + 1).requires_grad_()
    optimiser = torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(X[train] @ weights, y[train], reduction="sum")
        (loss := loss + weights.square().sum() / 2).backward()
        return loss

    optimiser.step(closure)
    return torch.nn.functional.cross_entropy(X[~train] @ weights, y[~train]).item()


def halves(points: np.ndarray, bins: int, extent: list, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centres of a grid's cells, and the counts in them of two random halves of the points."""
    first, second = np.array_split(np.random.default_rng(seed).permutation(points)[: len(points) // 2 * 2], 2)
    (train, edges), (test, _) = (np.histogramdd(part, bins, extent) for part in (first, second))
    centres = np.stack(np.meshgrid(*[(e[1:] + e[:-1]) / 2 for e in edges], indexing="ij"), -1)
    return centres.reshape(-1, len(edges)), train.ravel(), test.ravel()


def others(folder: Path) -> None:
    header("Data", "Likelihood", "Score", "Baseline", "Its score", "Seconds a fit")
    table = pd.read_csv(folder / "image_segmentation_7class.csv")
    X, y, train = table.drop(columns=["label", "split"]), table.label, np.array(table.split == "train")
    baseline = linear_softmax(X.to_numpy(), y.to_numpy(), train)
    for name in ("softmax", "robust_max"):
        ours, seconds = score(X, y, train, likelihood=name)
        row("Segmentation", f"`{name}`", f"{ours:.3f}", "Logistic regression", f"{baseline:.3f}", f"{seconds:.0f}")

    for name, file, bins, extent in (
        ("Coal", "coal", 100, [(1851, 1963)]),
        ("Pines", "finnish_pines", 32, [(0, 1)] * 2),
    ):
        runs = []
        for seed in range(10):
            X, train, test = halves(pd.read_csv(folder / f"{file}.csv").to_numpy(), bins, extent, seed)
            start = time.perf_counter()
            p = mt.fit(mt.MultitaskGP(X, train, likelihood="poisson"), progress=False).predict(X)
            constant = -stats.poisson.logpmf(test, train.mean()).mean()
            runs.append((-float(p.log_prob(test).mean()), constant, time.perf_counter() - start))
        ours, baseline, seconds = np.mean(runs, 0)
        row(name, "`poisson`", f"{ours:.4f}", "A constant rate", f"{baseline:.4f}", f"{seconds:.0f}")

    table = pd.read_csv(folder / "mcycle.csv")
    folds = np.random.default_rng(0).permutation(len(table)) % 10
    (ours, seconds), (baseline, _) = (
        np.mean([score(table.time_ms, table.acceleration_g, folds != k, likelihood=name) for k in range(10)], 0)
        for name in ("heteroscedastic", "gaussian")
    )
    row(
        "Motorcycle",
        "`heteroscedastic`",
        f"{ours:.3f}",
        "A GP with constant noise",
        f"{baseline:.3f}",
        f"{seconds:.0f}",
    )


def carriers(folder: Path) -> None:
    header("Late flights", "Score", "Seconds")
    w, start = workloads.flights(folder), time.perf_counter()

    def report(name: str, value: float) -> None:
        nonlocal start
        row(name, f"{value:.4f}", f"{time.perf_counter() - start:.0f}")
        start = time.perf_counter()

    def log_prob(train, test, task=None, test_task=None):
        model = mt.MultitaskGP(w.X[train], w.y[train], task, likelihood="bernoulli")
        return mt.fit(model, progress=False).predict(w.X_test[test], test_task).log_prob(w.y_test[test])

    X, y = np.r_[w.X, w.X_test], np.r_[w.y, w.y_test]
    report("Logistic regression", linear_softmax(X, y, np.arange(len(y)) < w.N))
    report("One pooled GP", -log_prob(..., ...).mean())
    report(
        "A GP for each carrier",
        -torch.cat([log_prob(w.carrier == c, w.carrier_test == c) for c in np.unique(w.carrier_test)]).mean(),
    )
    report("Carriers as tasks", -log_prob(..., ..., w.carrier, w.carrier_test).mean())


PROBLEMS = {problem.__name__: problem for problem in (binary, others, carriers)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PROBLEMS)}")
    arguments = parser.parse_args()
    for name in arguments.names or PROBLEMS:
        PROBLEMS[name](arguments.data)
