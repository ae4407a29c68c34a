"""Reproduces published results with default settings: python benchmarks/published.py DATA [NAME ...]

DATA is a folder of the public data sets that docs/results.md lists. Prints a Markdown table.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import workloads

import pyro_mtgp as mt

Row = tuple[str, str, str]
"""What was measured, our figure, and the published ones."""


def fit(*data, **options) -> mt.Posterior:
    return mt.fit(mt.MultitaskGP(*data, **options), progress=False)


def snelson(folder: Path) -> Iterator[Row]:
    table = pd.read_csv(folder / "snelson.csv")
    for label, inducing, published in (("exact", None, -55.5647), ("15 inducing inputs", 15, -55.5708)):
        posterior = fit(table.x, table.y, kernel=mt.SquaredExponential(), inducing=inducing, priors=False)
        yield f"Snelson, log marginal likelihood, {label}", f"{posterior.objective:.4f}", f"{published}"


def jura(folder: Path) -> Iterator[Row]:
    table = pd.read_csv(folder / "jura.csv")
    X, test = table[["x_km", "y_km"]], table.split == "test"

    def error(metals: list[str], **options) -> str:
        Y = table[metals].copy()
        Y.loc[test, metals[0]] = np.nan
        predicted = fit(X, Y, **options).predict(X[test], metals[0]).median.numpy()
        return f"{np.abs(predicted - table[metals[0]][test]).mean():.4f}"

    cadmium, copper = ["Cd", "Ni", "Zn"], ["Cu", "Pb", "Ni", "Zn"]
    yield "Jura cadmium, mean absolute error", error(cadmium), "ICM 0.4608, convolved GP 0.4552"
    yield "Jura cadmium, the 359 sites as inducing inputs", error(cadmium, inducing=X), ""
    yield "Jura cadmium, median on logs", error(cadmium, transform="log"), "ICM 0.4114, GPAR 0.3996"
    yield "Jura cadmium alone", error(cadmium[:1]), "0.5739"
    yield "Jura copper, mean absolute error", error(copper), "ICM 7.17, cokriging 7.8"


def exchange(folder: Path) -> Iterator[Row]:
    table = pd.read_csv(folder / "fx2007.csv").dropna(subset="usd_per_unit")
    train, test = table[table.split == "train"], table[table.split == "test"]
    p, y = fit(train.day, train.usd_per_unit, train.series).predict(test.day, test.series), test.usd_per_unit
    low, high = (end.numpy() for end in p.interval(0.9))
    baseline = test.series.map(train.groupby("series").usd_per_unit.mean())
    errors = pd.DataFrame({"ours": (p.mean.numpy() - y) ** 2, "mean": (baseline - y) ** 2}).groupby(test.series).mean()
    yield "Exchange rates, SMSE", f"{(errors.ours / errors['mean']).mean():.4f}", "COGP 0.2125, ILMM 0.19"
    yield "Exchange rates, NLPD", f"{-p.log_prob(y).mean():.2f}", "COGP -0.84, convolved GP -2.95"
    yield "Exchange rates, coverage of 90% intervals", f"{((low <= y) & (y <= high)).mean():.0%}", ""


def schools(folder: Path, splits: int = 10) -> Iterator[Row]:
    table, explained = pd.read_csv(folder / "school.csv"), []
    features = table.columns.drop(["school", "score"])
    for seed in range(splits):
        train = table.sample(frac=0.75, random_state=seed)
        test = table.drop(train.index)
        predicted = fit(train[features], train.score, train.school).predict(test, test.school).mean.numpy()
        explained.append(100 * (1 - ((predicted - test.score) ** 2).mean() / test.score.var(ddof=0)))
    ours = f"{np.mean(explained):.1f}% ({min(explained):.1f} to {max(explained):.1f})"
    yield f"Schools, variance explained, {splits} splits", ours, "independent 31.1%, multitask 36.2%"


def flights(folder: Path) -> Iterator[Row]:
    w = workloads.flights(folder)
    p = fit(w.X, w.y, likelihood="bernoulli", inducing=200).predict(w.X_test)
    yield "Late flights, negative log probability", f"{-p.log_prob(w.y_test).mean():.4f}", "none"


PROBLEMS = {problem.__name__: problem for problem in (snelson, jura, exchange, schools, flights)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PROBLEMS)}")
    arguments = parser.parse_args()
    print("| Problem | pyro_mtgp | Published | Seconds |\n| --- | --- | --- | --- |")
    for name in arguments.names or PROBLEMS:
        start = time.perf_counter()
        for row in PROBLEMS[name](arguments.data):
            print(f"| {' | '.join(row)} | {time.perf_counter() - start:.0f} |", flush=True)
            start = time.perf_counter()
