"""Class labels as users have them, to and from class numbers that count from zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..checks import as_tensor
from .columns import as_array, as_frame, column_names, distinct, encode, show

MAX_CLASSES = 200


def read_cells(y: Any) -> np.ndarray:
    """The values of `y`, each with its own type where they differ."""
    if (frame := as_frame(y)) is not None:
        columns = [column.to_numpy() for column in frame.iter_columns()]
        alike = len({column.dtype for column in columns}) == 1
        cells = np.stack(columns if alike else [column.astype(object) for column in columns], 1)
        return cells if column_names(y) else cells[:, 0]
    if isinstance(y, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(y), np.array(None), y.data.astype(object))
    return np.array(y, dtype=object) if isinstance(y, list | tuple) else as_array(y)


def category_order(y: Any, column: int) -> list[Any] | None:
    """The categories of a column of `y`, if they have an order."""
    if (frame := as_frame(pd.Series(y) if isinstance(y, pd.Categorical) else y)) is None:
        return None
    dtype = frame[:, min(column, frame.shape[1] - 1)].dtype
    return list(dtype.categories) if isinstance(dtype, nw.Enum) else None


def is_text(classes: Sequence[Any]) -> bool:
    """Whether the labels are anything but numbers."""
    return not all(isinstance(label, Real | np.bool_) for label in classes)


def find_classes(cells: np.ndarray, kind: str, declared: Sequence[Any] | None) -> list[Any]:
    """The labels of some tasks' classes, in order, from their values of y."""
    if declared is not None:
        classes = as_array(declared).tolist()
        if len(set(classes)) != len(classes) or len(classes) < 2 or (kind == "binary" and len(classes) > 2):
            raise ValueError(
                f"`classes` is {show(classes)}. List {'two' if kind == 'binary' else 'two or more'}, once each."
            )
        return classes
    seen = distinct(cells[~pd.isna(cells)])
    if kind == "binary":
        return _two_classes(seen)
    if kind == "ordered" and is_text(seen):
        raise ValueError(f"`y` holds {show(seen)}, whose order is unknown. List them from the lowest in `classes`.")
    fractional = kind == "unordered" and any(isinstance(label, float) and not label.is_integer() for label in seen)
    if fractional or not 2 <= len(seen) <= MAX_CLASSES:
        raise ValueError(
            f"`y` holds {show(seen)}, but this likelihood takes the labels of 2 to {MAX_CLASSES} classes. "
            "Choose another, or list all labels in `classes`."
        )
    return [int(label) if isinstance(label, float) and label.is_integer() else label for label in seen]


def _two_classes(seen: list[Any]) -> list[Any]:
    if seen and all(isinstance(label, bool | np.bool_) for label in seen):
        return [False, True]
    for classes in ([0, 1], [-1, 1]):
        if set(seen) <= set(classes):
            return classes
    if len(seen) != 2 or not all(isinstance(label, str) for label in seen):
        raise ValueError(
            f"`y` holds {show(seen)}, but binary labels are 0 and 1, -1 and 1, booleans, two strings, or the two in "
            '`classes`. For more classes use likelihood="softmax". If tasks differ in their labels, '
            "pass a list with a likelihood for each."
        )
    return seen


def class_numbers(cells: np.ndarray, task: Tensor, classes: Sequence[list[Any] | None]) -> Tensor:
    """`cells` as numbers, with NaN where there are none. `classes` has each task's labels, or None for numbers."""
    numbers, seen = torch.full(cells.shape, torch.nan, dtype=torch.float64), ~pd.isna(cells)
    for labels in {repr(labels): labels for labels in classes}.values():
        own = seen & np.array([other == labels for other in classes])[task.numpy()]
        values = cells[own]
        if labels is None:
            numbers[torch.from_numpy(own)] = as_tensor(values, "y")
            continue
        if cells.dtype.kind == "f" and is_text(labels):  # such as our own draws, which cannot be text
            labels = list(range(len(labels)))
        if not is_text(labels):
            values, labels = as_tensor(values, "y").numpy(), [float(label) for label in labels]
        numbers[torch.from_numpy(own)] = encode(values, labels, "y").double()
    return numbers


@dataclass(frozen=True, eq=False)
class Labels:
    """How a prediction's numbers stand for the user's values of y."""

    read: Callable[[Any], Tensor] = lambda y: as_tensor(y, "y")
    task: Any = None
    by_task: Sequence[list[Any] | None] = ()
    tasks: Sequence[Any] = ()
    index: Any = None
    """That of X, if it came from pandas."""

    def of(self, task: int) -> list[Any] | None:
        return self.by_task[task] if self.by_task else None

    @property
    def classes(self) -> list[Any] | None:
        """Those of the predicted tasks."""
        first, *rest = [self.by_task[task] for task in self.task.unique()] if self.by_task else [None]
        if any(other != first for other in rest):
            raise ValueError("These tasks have different class labels. Predict one `task` at a time.")
        return first

    def write(self, numbers: Tensor) -> Tensor:
        """Class numbers as their labels, where those are numbers too."""
        for task, labels in enumerate(self.by_task):
            if labels and not is_text(labels) and labels != list(range(len(labels))):
                own = self.task.to(numbers.device) == task
                numbers = numbers.new_tensor(labels)[numbers.where(own, 0).long()].where(own, numbers)
        return numbers
