"""A prediction as a data frame, and its scores on held-out values."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..algebra.grouped import members
from ..likelihoods.classes import Classes

if TYPE_CHECKING:
    from .prediction import Prediction


def _by_task(p: Prediction, level: float) -> Iterator[tuple[Any, np.ndarray, dict[str, np.ndarray], list[Any]]]:
    """Each task's label, its places among the flattened predictions, what is known there, and its classes."""
    for places, part in p.by_likelihood():
        if labelled := isinstance(part.likelihood, Classes):
            known = {"probabilities": part.probabilities}
        else:
            known = dict(
                zip(("mean", "sd", "lower", "upper"), (part.mean, part.stddev, *part.interval(level)), strict=True)
            )
            if part.mean.dim() > 1:
                raise ValueError("This likelihood has several values a row, which no one column holds. Use `mean`.")
        for task, rows in members(part.labels.task):
            own = {name: values.cpu()[rows].numpy() for name, values in known.items()}
            classes = part.labels.of(task) or range(own["probabilities"].shape[1]) if labelled else ()
            yield part.labels.tasks[task], places[rows].numpy(), own, list(classes)


def prediction_frame(p: Prediction, level: float) -> pd.DataFrame:
    frames, width = [], np.prod(p.shape[1:], dtype=int)
    for task, places, known, classes in _by_task(p, level):
        if classes:
            chances = known.pop("probabilities")
            known["label"] = np.array(classes, dtype=object)[chances.argmax(1)]
            known |= {f"p({label})": column for label, column in zip(classes, chances.T, strict=True)}
        rows = places // width if p.labels.index is None else p.labels.index[places // width].to_numpy()
        frames.append(pd.DataFrame({"row": rows, "task": [task] * len(places), **known}, places))
    return pd.concat(frames).sort_index().infer_objects()


def score_frame(p: Prediction, y: Any, level: float) -> pd.DataFrame:
    density, y = (x.numpy(force=True).ravel() for x in (p.log_prob(y), p.labels.read(y)))
    scores = {}
    for task, places, known, classes in _by_task(p, level):
        if not (seen := ~np.isnan(y[places])).any():
            continue
        truth, known = y[places][seen], {name: values[seen] for name, values in known.items()}
        scores[task] = {"rows": len(truth), "log_density": density[places][seen].mean()}
        if classes:
            scores[task]["error_rate"] = np.mean(known["probabilities"].argmax(1) != truth)
        else:
            error, covered = truth - known["mean"], (known["lower"] <= truth) & (truth <= known["upper"])
            scores[task] |= {"rmse": np.mean(error**2) ** 0.5, "mae": np.abs(error).mean(), "coverage": covered.mean()}
    tasks = [task for task in p.labels.tasks if task in scores]
    return pd.DataFrame([scores[task] for task in tasks], pd.Index(tasks, name="task", tupleize_cols=False))
