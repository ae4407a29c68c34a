"""Data as users hold it, read into one long table of tensors."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..checks import holds
from .classes import class_numbers, read_cells
from .columns import (
    as_array,
    column_names,
    dated_columns,
    distinct,
    encode,
    read_inputs,
    read_numbers,
    require_aligned,
    show,
)

BESIDE = {
    "known_noise": (lambda x: x >= 0, "finite variances, zero or more"),
    "exposure": (lambda x: x > 0, "positive numbers"),
    "trials": (lambda x: (x >= 0) & (x == x.round()), "whole numbers, zero or more"),
}
"""What a row may have beside y, and the values that each allows."""


@dataclass(frozen=True, eq=False)
class Table:
    """A row for each observed value."""

    X: Tensor  # (N, D)
    task: Tensor  # (N,)
    y: Any = None  # (N,), or None at new rows. Classes count from zero.
    known_noise: Any = None  # (N,), or None, as are the next two
    exposure: Any = None
    trials: Any = None

    def __len__(self) -> int:
        return len(self.task)

    @property
    def columns(self) -> dict[str, Tensor]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def to(self, device: torch.device) -> Table:
        return Table(**{name: column.to(device) for name, column in self.columns.items()})

    def __getitem__(self, rows: Tensor | slice) -> Table:
        return Table(**{name: column[rows] for name, column in self.columns.items()})

    @staticmethod
    def joined(parts: list[Table]) -> Table:
        return Table(**{name: torch.cat([part.columns[name] for part in parts]) for name in parts[0].columns})


@dataclass(frozen=True)
class Schema:
    """How the training data was laid out, so that new rows are read the same way."""

    width: int
    columns: list[str] | None
    tasks: list[Any]
    wide: bool
    dated: list[bool]
    """Which columns held dates."""
    classes: list[Any] = field(default_factory=list)
    """For each task, the labels of its classes in order, or None if y is a number."""
    takes: dict[str, list[bool]] = field(default_factory=dict)
    """Which tasks take each of `BESIDE`."""
    constants: dict[str, Any] = field(default_factory=dict)
    """The value of those that may be left out."""

    def new_rows(self, X: Any, task: Any = None, y: Any = None, **beside: Any) -> tuple[Table, tuple[int, ...]]:
        """More rows, laid out as the training data was, and the shape to give their predictions."""
        require_aligned(X=X, y=y, task=task, **beside)
        X, T = read_inputs(X, "X", self.columns, self.dated), len(self.tasks)
        if task is None and self.wide:
            codes = torch.arange(T).expand(len(X), T)
        elif task is None and T > 1:
            raise ValueError(f"`task` is missing. Pass one for each row of `X`, from {show(self.tasks)}.")
        else:
            codes = encode(_labels(self.tasks[0] if task is None else task, len(X)), self.tasks, "task")
        return self.table(X, codes, None if y is None else self.outputs(y, codes), beside), tuple(codes.shape)

    def table(self, X: Tensor, task: Tensor, y: Tensor | None, beside: dict[str, Any]) -> Table:
        """A row for each cell of `task`, (N,) or (N, T), unless `y` is NaN there."""
        if y is not None and y.isinf().any():
            raise ValueError("`y` must hold finite values and no infinity. Mark unobserved values with NaN.")
        seen = torch.ones_like(task, dtype=torch.bool) if y is None else ~y.isnan()
        columns = {name: self._beside(name, beside.get(name), task, seen) for name in BESIDE}
        return Table(X[seen.nonzero()[:, 0]], task[seen], None if y is None else y[seen], **columns)

    def _beside(self, name: str, value: Any, task: Tensor, seen: Tensor) -> Tensor | None:
        takes = torch.tensor(self.takes.get(name, [False] * len(self.tasks)))
        if value is not None and not takes.any():
            raise ValueError(f"`{name}` does not go with this model's likelihood. Leave it out.")
        value, needed = self.constants.get(name) if value is None else value, takes[task] & seen
        if value is None:
            if name != "known_noise" and needed.any():
                raise ValueError(f"`{name}` is missing. Pass one for each row, or one number for all of them.")
            return None
        numbers, (allowed, kind) = self._by_name(value, read_numbers(value, name)), BESIDE[name]
        if numbers.shape not in ((task.shape,) if name == "known_noise" else ((), task.shape, task.shape[:1])):
            raise ValueError(
                f"`{name}` has shape {tuple(numbers.shape)}. Pass one for each value of y, {tuple(task.shape)}."
            )
        numbers = (numbers[:, None] if 0 < numbers.dim() < task.dim() else numbers).where(needed, 1.0)[seen]
        if not holds(numbers.isfinite() & allowed(numbers)):
            raise ValueError(f"`{name}` must hold {kind}, wherever y is observed.")
        return numbers

    def _by_name(self, given: Any, values: Any) -> Any:
        """`values`, with their columns in the tasks' order if `given` names them. Absent ones are NaN."""
        names, tasks = column_names(given) or [], list(map(str, self.tasks))
        named = any(isinstance(task, str) for task in self.tasks) and not all(map(str.isdigit, names))
        if not (self.wide and (named or set(names) & set(tasks))):
            return values
        if unknown := [name for name in names if name not in tasks]:
            raise ValueError(
                f"The columns {show(unknown)} are not among the tasks, {show(tasks)}. Rename or drop them."
            )
        ordered = pd.DataFrame(as_array(values), columns=names).reindex(columns=tasks).to_numpy(copy=True)
        return torch.from_numpy(ordered) if isinstance(values, Tensor) else ordered

    def outputs(self, y: Any, task: Tensor) -> Tensor:
        """Observations as numbers, with NaN where there are none. `task` has the shape that they need."""
        values = read_cells(y) if any(self.classes) else read_numbers(y, "y").numpy()
        values = self._by_name(y, values)
        if values.shape != task.shape:
            raise ValueError(f"`y` has shape {values.shape}, but its rows have shape {tuple(task.shape)}. Match them.")
        return class_numbers(values, task, self.classes) if any(self.classes) else torch.from_numpy(values)


def _labels(task: Any, rows: int) -> np.ndarray:
    """A label for each row. One label stands for all of them."""
    labels = as_array(task)
    if labels.shape not in ((), (rows,)):
        raise ValueError(
            f"`task` has shape {labels.shape}, but `X` has {rows} rows. Pass a vector with a task for each."
        )
    if np.any(pd.isna(np.array(task, dtype=object) if isinstance(task, list | tuple) else labels)):
        raise ValueError("`task` is missing in some rows. Give each row a task, or drop those rows.")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise ValueError("`task` holds fractional numbers. Tasks are labels: whole numbers or strings.")
        labels = labels.astype(int)
    return np.broadcast_to(labels, (rows,))


def _declare(seen: list[Any], tasks: Any, num_tasks: int | None) -> list[Any]:
    """The labels of all tasks, in the order of the kernel's."""
    if tasks is not None:
        seen = list(tasks) if isinstance(tasks, list | tuple) else as_array(tasks).tolist()
        if len(set(seen)) < len(seen):
            raise ValueError("`tasks` lists a label twice. List each once.")
    elif num_tasks and len(seen) != num_tasks and all(isinstance(label, int) for label in seen):
        if not 0 <= seen[0] <= seen[-1] < num_tasks:
            raise ValueError(f"`task` holds {show(seen)}, out of range for a kernel with num_tasks={num_tasks}.")
        seen = list(range(num_tasks))
    if num_tasks not in (None, len(seen)):
        raise ValueError(
            f"`kernel` has num_tasks={num_tasks}, but the data has the tasks {show(seen)}. "
            "Match them, or list all tasks in `tasks`."
        )
    return seen


def read_layout(X: Any, y: Any, task: Any, tasks: Any, num_tasks: int | None) -> tuple[Tensor, Tensor, Schema]:
    """X, the task of each value of y, (N,) or (N, T), and the schema so far."""
    columns, names, given_X, X = column_names(X), column_names(y), X, read_inputs(X, "X")
    shape = tuple(y.shape if hasattr(y, "shape") else read_cells(y).shape)
    if len(shape) not in ((1, 2) if task is None else (1,)) or shape[0] != len(X):
        raise ValueError(
            f"`y` has shape {shape}, but `X` has {len(X)} rows. Pass a vector with a value for each, "
            "or leave out `task` and pass a column for each task."
        )
    if len(shape) == 2:
        labels = _declare([], tasks if tasks is not None else names or range(shape[1]), num_tasks)
        if len(labels) != shape[1] or (names and list(map(str, labels)) != names):
            raise ValueError(f"`tasks` must name the {shape[1]} columns of `y`, in their order.")
        codes = torch.arange(shape[1]).expand(shape)
    else:
        if task is None and (num_tasks or 1) > 1:
            raise ValueError(f"`task` is missing, but `kernel` has {num_tasks} tasks. Pass one for each row.")
        given = _labels(0 if task is None else task, len(X))
        labels = _declare(distinct(given), tasks, num_tasks)
        codes = encode(given, labels, "task")
    return X, codes, Schema(X.shape[1], columns, labels, len(shape) == 2, dated_columns(given_X, X.shape[1]))
