"""Reading the training data, given the choice of a likelihood for each task."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from .classes import category_order, find_classes, read_cells
from .columns import require_aligned, show
from .data import Schema, Table, read_layout
from .families import FAMILIES


def _name(likelihood: Any) -> Any:
    """A family's name, or the user's own function."""
    if not (callable(likelihood) or (isinstance(likelihood, str) and likelihood in FAMILIES)):
        raise ValueError(f"`likelihood` is {likelihood!r}. Pass a function of f, or one of {list(FAMILIES)}.")
    return next((name for name, family in FAMILIES.items() if family.likelihood is likelihood), likelihood)


def _for_each_task(likelihood: Any, tasks: list[Any]) -> list[Any]:
    if not isinstance(likelihood, list | tuple | Mapping):
        return [_name(likelihood)] * len(tasks)
    if len(likelihood) != len(tasks) or (isinstance(likelihood, Mapping) and set(likelihood) != set(tasks)):
        raise ValueError(f"`likelihood` must have one entry for each of the {len(tasks)} tasks, {show(tasks)}.")
    return [_name(likelihood[task if isinstance(likelihood, Mapping) else i]) for i, task in enumerate(tasks)]


def _classes(y: Any, task: torch.Tensor, labels: list[Any], kinds: list[Any], pooled: bool, declared: Any) -> list[Any]:
    """Each task's class labels. Tasks that were given one likelihood between them are `pooled`, and share theirs."""
    labelled = {label for label, kind in zip(labels, kinds, strict=True) if kind}
    if declared is not None and (not labelled or (isinstance(declared, Mapping) and not labelled >= set(declared))):
        raise ValueError("`classes` is for tasks whose likelihood has class labels. Leave it out for the others.")
    if not labelled:
        return [None] * len(labels)
    cells, by_task = read_cells(y), isinstance(declared, Mapping)

    def find(t: int, own: np.ndarray) -> list[Any]:
        given = declared.get(labels[t]) if by_task else declared
        return find_classes(own, kinds[t], category_order(y, t) if given is None and kinds[t] == "ordered" else given)

    def find_own(t: int) -> list[Any]:
        try:
            return find(t, cells[task.numpy() == t])
        except ValueError as error:
            raise ValueError(f"In task {labels[t]!r}: {error} `classes` may be a dict by task.") from None

    if pooled and not by_task and (declared is not None or cells.ndim == 1 or _one_scale(y, cells)):
        return [find(0, cells)] * len(labels)
    return [find_own(t) if kind else None for t, kind in enumerate(kinds)]


def _one_scale(y: Any, cells: np.ndarray) -> bool:
    """Whether the columns of a wide `y` have the same labels: one has them all, and no two disagree on their order."""
    seen = [set(column[~pd.isna(column)].tolist()) for column in cells.T]
    orders = [category_order(y, t) for t in range(len(seen))]
    return all(order == orders[0] for order in orders) and (orders[0] is not None or set.union(*seen) in seen)


def read_responses(
    X: Any, y: Any, task: Any, tasks: Any, kernel: Any, likelihood: Any, classes: Any, beside: dict[str, Any]
) -> tuple[Table, Schema, list[Any]]:
    """The observed values, their schema, and each task's family by name or the user's function."""
    require_aligned(X=X, y=y, task=task, **beside)
    pooled = not isinstance(likelihood, list | tuple | Mapping)
    listed = [likelihood] if pooled else likelihood.values() if isinstance(likelihood, Mapping) else likelihood
    # A kernel counts each class of a multiclass task as a task, so it then says nothing of the data's own tasks.
    multiclass = any(getattr(FAMILIES.get(_name(each)), "labels", None) == "unordered" for each in listed)
    X, codes, schema = read_layout(X, y, task, tasks, None if multiclass else getattr(kernel, "num_tasks", None))
    names = _for_each_task(likelihood, schema.tasks)
    kinds, columns = ([getattr(FAMILIES.get(name), key, None) for name in names] for key in ("labels", "column"))
    takes = {name: [column == name for column in columns] for name in ("exposure", "trials")}
    constants = {"exposure": 1.0} if beside["exposure"] is None and any(takes["exposure"]) else {}
    schema = replace(
        schema,
        classes=_classes(y, codes, schema.tasks, kinds, pooled, classes),
        takes=takes | {"known_noise": [set(names) == {"gaussian"}] * len(names)},
        constants=constants | {name: beside[name] for name in takes if np.isscalar(beside[name])},
    )
    y = schema.outputs(y, codes)
    if y.isnan().all():
        raise ValueError("`y` must hold some finite values, but all of them are missing.")
    if pooled and multiclass and y.dim() == 2 and y.max() == 1 and (y.sum(1) == 1).all():
        raise ValueError("`y` has a column for each class, but a column is a task. Pass one column of class labels.")
    return schema.table(X, codes, y, beside), schema, names
