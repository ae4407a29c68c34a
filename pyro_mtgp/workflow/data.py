"""Data as users hold it, read into one long table of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..checks import as_inputs, as_tensor, holds


@dataclass(frozen=True, eq=False)
class Table:
    """A row for each observed value."""

    X: Tensor  # (N, D)
    task: Tensor  # (N,)
    y: Any = None  # (N,), or None at new rows
    known_noise: Any = None  # (N,), or None

    def __len__(self) -> int:
        return len(self.task)

    def __getitem__(self, rows: Tensor) -> "Table":
        return replace(self, **{name: column[rows] for name, column in vars(self).items() if column is not None})


@dataclass(frozen=True)
class Schema:
    """How the training data was laid out, so that new rows are read the same way."""

    width: int
    columns: list[str] | None
    tasks: list[Any]
    wide: bool
    classes: list[Any] | None = None
    """The labels of classes 0 and 1."""

    def new_rows(self, X: Any, task: Any, known_noise: Any = None) -> tuple[Table, tuple[int, ...]]:
        """The rows to predict, and the shape to give the predictions."""
        _require_aligned(X=X, task=task)
        X, T = read_inputs(X, "X", self.columns, self.width), len(self.tasks)
        if task is None and self.wide:
            shape: tuple[int, ...] = (len(X), T)
            table = Table(X.repeat_interleave(T, 0), torch.arange(T).repeat(len(X)))
        elif task is None and T > 1:
            raise ValueError(f"`task` is missing. Pass one for each row of `X`, from {_show(self.tasks)}.")
        else:
            labels = _labels(self.tasks[0] if task is None else task, len(X))
            shape, table = (len(X),), Table(X, _encode(labels, self.tasks, "task"))
        return replace(table, known_noise=_known_noise(known_noise, shape)), shape

    def outputs(self, y: Any) -> Tensor:
        """New observations as numbers, with NaN where there are none."""
        if self.wide and (names := _column_names(y)) and sorted(names) == sorted(map(str, self.tasks)):
            return self.outputs(_array(y)[:, [names.index(str(task)) for task in self.tasks]])
        return read_numbers(y, "y") if self.classes is None else _class_numbers(_array(y), self.classes)


def _frame(value: Any) -> Any:
    frame = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series):
        return frame.alias(str(frame.name)).to_frame()
    return frame if isinstance(frame, nw.DataFrame) else None


def _column_names(value: Any) -> list[str] | None:
    frame = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    return [str(name) for name in frame.columns] if isinstance(frame, nw.DataFrame) else None


def _array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def _show(labels: Sequence[Any]) -> str:
    return repr(list(labels[:8]))[:-1] + (", ...]" if len(labels) > 8 else "]")


def _require_aligned(**arguments: Any) -> None:
    indexes = {name: v.index for name, v in arguments.items() if isinstance(v, pd.DataFrame | pd.Series)}
    for (first, index), (name, other) in pairwise(indexes.items()):
        if len(other) == len(index) and not other.equals(index) and other.sort_values().equals(index.sort_values()):
            raise ValueError(
                f"`{name}` and `{first}` have the same index in different orders. Reindex one by the other."
            )


def _days(times: np.ndarray) -> np.ndarray:
    return (times - np.datetime64(0, "s") if times.dtype.kind == "M" else times) / np.timedelta64(1, "D")


def read_numbers(value: Any, name: str) -> Tensor:
    """A float64 copy of `value`, with NaN for nulls. Dates and durations count days."""
    if (frame := _frame(value)) is None:
        if isinstance(value, np.ma.MaskedArray):
            value = np.ma.filled(value.astype(float), np.nan)
        elif isinstance(value, pd.DatetimeIndex):
            return read_numbers(value.to_series(), name)
        timed = isinstance(value, np.ndarray) and value.dtype.kind in "mM"
        return as_tensor(_days(value) if timed else value, name).detach().clone()
    columns = []
    for column in frame.iter_columns():
        if column.dtype.is_temporal():
            zoned = getattr(column.dtype, "time_zone", None)
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zoned else column
            columns.append(_days(column.to_numpy()))
        elif column.dtype.is_numeric() or column.dtype == nw.Boolean:
            columns.append(column.cast(nw.Float64).to_numpy())
        else:
            raise ValueError(
                f"`{name}` has the column {column.name!r} of type {column.dtype}. Encode it as numbers, or drop it."
            )
    numbers = as_tensor(np.stack(columns, 1), name)
    return numbers if _column_names(value) else numbers[:, 0]


def read_inputs(X: Any, name: str, columns: list[str] | None = None, width: int | None = None) -> Tensor:
    """(N, D). If both have names, the columns of X are matched to `columns`, and others are not read."""
    if columns and (names := _column_names(X)):
        if absent := [column for column in columns if column not in names]:
            raise ValueError(f"`{name}` lacks the columns {_show(absent)}, which the model was built on.")
        X = _frame(X)[:, [names.index(column) for column in columns]].to_native()
    X = as_inputs(read_numbers(X, name), name, width)
    if X.dim() != 2 or len(X) == 0:
        raise ValueError(
            f"`{name}` has shape {tuple(X.shape)}. Pass a matrix with a row for each input, and at least one."
        )
    return X


def _labels(task: Any, rows: int) -> np.ndarray:
    """A label for each row. One label stands for all of them."""
    labels = _array(task)
    if labels.shape not in ((), (rows,)):
        raise ValueError(
            f"`task` has shape {labels.shape}, but `X` has {rows} rows. Pass a vector with a task for each."
        )
    if np.any(pd.isna(labels)):
        raise ValueError("`task` is missing in some rows. Give each row a task, or drop those rows.")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise ValueError("`task` holds fractional numbers. Tasks are labels: whole numbers or strings.")
        labels = labels.astype(int)
    return np.broadcast_to(labels, (rows,))


def _distinct(labels: np.ndarray) -> list[Any]:
    return sorted(pd.Index(labels).unique().tolist(), key=lambda label: (isinstance(label, str), label))


def _encode(labels: np.ndarray, known: list[Any], name: str) -> Tensor:
    codes = pd.Index(known, dtype=object).get_indexer(pd.Index(labels, dtype=object))
    if (codes < 0).any():
        raise ValueError(f"`{name}` holds {labels[codes < 0][:1].tolist()[0]!r}, which is not one of {_show(known)}.")
    return torch.from_numpy(codes).long()


def _classes(y: np.ndarray) -> list[Any]:
    seen = _distinct(y[~pd.isna(y)])
    for classes in ([0, 1], [-1, 1]):
        if set(seen) <= set(classes):
            return classes
    if len(seen) != 2 or not all(isinstance(label, str) for label in seen):
        raise ValueError(f"`y` holds {_show(seen)}, but binary labels are 0 and 1, -1 and 1, booleans or two strings.")
    return seen


def _class_numbers(y: np.ndarray, classes: list[Any]) -> Tensor:
    numbers, seen = torch.full(y.shape, torch.nan, dtype=torch.float64), ~pd.isna(y)
    labels = y[seen] if isinstance(classes[0], str) else y[seen].astype(float)
    numbers[torch.from_numpy(seen)] = _encode(labels, classes, "y").double()
    return numbers


def _known_noise(known_noise: Any, shape: tuple[int, ...], observed: Any = slice(None)) -> Tensor | None:
    if known_noise is None:
        return None
    noise = read_numbers(known_noise, "known_noise")
    if noise.shape != shape:
        raise ValueError(
            f"`known_noise` has shape {tuple(noise.shape)}. It needs a variance for each value of y, {shape}."
        )
    noise = noise.flatten()[observed]
    if not holds(noise.isfinite() & (noise >= 0)):
        raise ValueError("`known_noise` must hold finite variances, zero or more, wherever y is observed.")
    return noise


def _declare(seen: list[Any], tasks: Any, num_tasks: int | None) -> list[Any]:
    """The labels of all tasks, in the order of the kernel's."""
    if tasks is not None:
        seen = list(tasks) if isinstance(tasks, list | tuple) else _array(tasks).tolist()
        if len(set(seen)) < len(seen):
            raise ValueError("`tasks` lists a label twice. List each once.")
    elif num_tasks and len(seen) != num_tasks and all(isinstance(label, int) for label in seen):
        if not 0 <= seen[0] <= seen[-1] < num_tasks:
            raise ValueError(f"`task` holds {_show(seen)}, out of range for a kernel with num_tasks={num_tasks}.")
        seen = list(range(num_tasks))
    if num_tasks not in (None, len(seen)):
        raise ValueError(
            f"`kernel` has num_tasks={num_tasks}, but the data has the tasks {_show(seen)}. "
            "Match them, or list all tasks in `tasks`."
        )
    return seen


def read_training(
    X: Any, y: Any, task: Any, *, tasks: Any, num_tasks: int | None, known_noise: Any, binary: bool
) -> tuple[Table, Schema, Tensor]:
    """The observed values, their schema, and which values of y those are."""
    _require_aligned(X=X, y=y, task=task, known_noise=known_noise)
    columns, names, X = _column_names(X), _column_names(y), read_inputs(X, "X")
    classes = _classes(_array(y)) if binary else None
    y = read_numbers(y, "y") if classes is None else _class_numbers(_array(y), classes)
    if y.dim() not in ((1, 2) if task is None else (1,)) or len(y) != len(X):
        raise ValueError(
            f"`y` has shape {tuple(y.shape)}, but `X` has {len(X)} rows. Pass a vector with a value for each, "
            "or leave out `task` and pass a column for each task."
        )
    if y.isinf().any() or y.isnan().all():
        raise ValueError("`y` must hold some finite values and no infinity. Mark unobserved values with NaN.")
    if y.dim() == 2:
        labels = _declare([], tasks if tasks is not None else names or range(y.shape[1]), num_tasks)
        if len(labels) != y.shape[1] or (names and list(map(str, labels)) != names):
            raise ValueError(f"`tasks` must name the {y.shape[1]} columns of `y`, in their order.")
        rows, codes = (~y.isnan()).nonzero().T
    else:
        if task is None and (num_tasks or 1) > 1:
            raise ValueError(f"`task` is missing, but `kernel` has {num_tasks} tasks. Pass one for each row.")
        given = _labels(0 if task is None else task, len(X))
        labels, rows = _declare(_distinct(given), tasks, num_tasks), (~y.isnan()).nonzero()[:, 0]
        codes = _encode(given, labels, "task")[rows]
    observed = ~y.isnan()
    table = Table(
        X[rows], codes.contiguous(), y[observed], _known_noise(known_noise, tuple(y.shape), observed.flatten())
    )
    return table, Schema(X.shape[1], columns, labels, y.dim() == 2, classes), observed
