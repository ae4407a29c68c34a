"""Plots on matplotlib, which is optional. Each takes axes to draw on, or makes its own, and returns them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import matplotlib.pyplot as pyplot
lazy from matplotlib.dates import ConciseDateFormatter

from ..checks import require_share
from ..likelihoods.classes import Classes
from .columns import as_dates, read_inputs, show
from .posterior import Posterior
from .tables import TablePosterior

MAX_PANELS = 24
MAX_POINTS = 5_000
_PLAIN = {"parse_math": False, "usetex": False}


def _subplots(rows: int = 1, columns: int = 1, **options: Any) -> Any:
    return pyplot.subplots(rows, columns, layout="constrained", **options)[1]


def _legend(ax: Any, lines: list[Any], labels: Sequence[Any]) -> None:
    """The labels are set afterwards, since matplotlib would drop one that starts with an underscore."""
    for text, label in zip(ax.legend(lines, [" "] * len(lines), frameon=False).get_texts(), labels, strict=True):
        text.set(text=str(label), **_PLAIN)


def _short_dates(axis: Any) -> None:
    axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def _panels(count: int, ax: Any) -> Any:
    if ax is None:
        columns = math.ceil(count / 4)
        rows = math.ceil(count / columns)
        grid = _subplots(rows, columns, squeeze=False, figsize=(5 + 3 * columns, 1.5 + 1.8 * rows)).ravel()
        for spare in grid[count:]:
            spare.remove()
        return grid[:count] if count > 1 else grid[0]
    if np.ndim(ax) and np.size(ax) != count:
        raise ValueError(f"`ax` has {np.size(ax)} axes for {count} tasks. Pass one for each, or one for all.")
    return ax


def _line_through(inputs: Tensor, column: int) -> Tensor:
    """Inputs that span one column, with the others at their medians."""
    X = inputs.median(0).values.repeat(300, 1)
    X[:, column] = torch.linspace(inputs[:, column].min(), inputs[:, column].max(), len(X), dtype=X.dtype)
    return X


def plot_predictions(
    posterior: Posterior,
    X: Any = None,
    *,
    column: Any = None,
    tasks: Sequence[Any] | None = None,
    level: float = 0.9,
    ax: Any = None,
    **beside: Any,
) -> Any:
    """Each task's mean and central interval along one column, or for labels each class's probability.

    Args:
        X: Where to predict. By default `column` spans its training range, with the others at their medians.
        column: The name or number of the column on the horizontal axis, if there are several.
        tasks: The labels of those to show. By default all.
        ax: One for each task, or one for all.
        beside: Any `exposure` or `trials`, as in `predict`.
    """
    if not isinstance(posterior, TablePosterior):
        raise TypeError("`posterior` must be of a MultitaskGP. For your own model, plot `predict(...).to_frame()`.")
    require_share(level, "level")
    model, schema = posterior.model, posterior.model.schema
    tasks, names = posterior.tasks if tasks is None else tasks, schema.columns or list(range(schema.width))
    if isinstance(tasks, str) or not 0 < len(tasks) <= MAX_PANELS or not set(tasks) <= set(posterior.tasks):
        raise ValueError(f"`tasks` must list from 1 to {MAX_PANELS} of {show(posterior.tasks)}.")
    column = 0 if column is None and schema.width == 1 else names.index(column) if column in names else column
    if column not in range(schema.width):
        raise ValueError(f"`column` is {column!r}. Name the one for the horizontal axis, from {show(names)}.")
    data = model.data.to(torch.device("cpu"))
    if X is None:
        X = _line_through(data.X if posterior.has_rows else posterior.function().inducing, column)  # type: ignore[attr-defined]
    X = read_inputs(X, "X", schema.columns, schema.dated)
    place: Any = as_dates if schema.dated[column] else np.asarray
    order = X[:, column].argsort().numpy()
    x, ax, lines = place(X[:, column].numpy()[order]), _panels(len(tasks), ax), []
    overlaid = len(tasks) > 1 and not np.ndim(ax)
    for i, (task, panel) in enumerate(zip(tasks, np.resize(np.array(ax, dtype=object), len(tasks)), strict=True)):
        code, colour = posterior.tasks.index(task), f"C{i if overlaid else 0}"
        p = posterior.predict(
            X, task, **{key: x for key, x in beside.items() if schema.takes.get(key, {code: 1})[code]}
        )
        if isinstance(p.likelihood, Classes):
            shown = slice(len(p.classes) == 2, None)
            curves = panel.plot(x, p.probabilities.numpy(force=True)[order, shown])
            lines += [
                (curve, f"{task}: " * overlaid + f"p({c})") for curve, c in zip(curves, p.classes[shown], strict=True)
            ]
            _legend(panel, *map(list, zip(*lines[-len(curves) :], strict=True)))
        else:
            mean, low, high = (values.numpy(force=True)[order] for values in (p.mean, *p.interval(level)))
            panel.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0)
            lines.append((panel.plot(x, mean, color=colour)[0], task))
            if schema.width == 1 and posterior.has_rows:
                own = data[data.task == code]
                own = own[:: max(1, len(own) // MAX_POINTS)]
                y = own.y.exp() if model.transform else own.y
                panel.plot(
                    place(own.X[:, 0].numpy()), y.numpy(), ".", color=colour if overlaid else "0.2", markersize=3
                )
        if schema.dated[column]:
            _short_dates(panel.xaxis)
        panel.set_xlabel(str(names[column]) if schema.columns else "", **_PLAIN)
        if not overlaid and len(posterior.tasks) > 1:
            panel.set_title(str(task), loc="left", **_PLAIN)
    if overlaid:
        _legend(ax, *map(list, zip(*lines, strict=True)))
    return ax


def plot_correlation(posterior: Posterior, *, site: str | None = None, ax: Any = None) -> Any:
    """The tasks' correlation matrix, with its values if the tasks are few."""
    correlation, ax = posterior.task_correlation(site).numpy(force=True), _subplots() if ax is None else ax
    labels = list(map(str, getattr(posterior, "latent_tasks", range(len(correlation)))))
    ax.figure.colorbar(ax.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1), ax=ax, label="correlation")
    ticks = slice(None, None, math.ceil(len(labels) / 30))
    ax.set_xticks(range(len(labels))[ticks], labels[ticks], rotation=45, ha="right", **_PLAIN)
    ax.set_yticks(range(len(labels))[ticks], labels[ticks], **_PLAIN)
    for (i, j), value in np.ndenumerate(correlation) if len(labels) <= 10 else ():
        ax.text(j, i, f"{value:.2f}", ha="center", va="center", color="white" if abs(value) > 0.6 else "black")
    return ax


def plot_training(posterior: Posterior, *, ax: Any = None) -> Any:
    """The loss, priors included, against the optimiser's steps."""
    ax = _subplots() if ax is None else ax
    ax.plot(*np.transpose(posterior.history), marker=".")
    ax.set(xlabel="step", ylabel="loss")
    return ax
