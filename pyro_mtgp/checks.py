"""Arguments as users give them, turned into tensors or refused with the argument's name."""

import math
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .devices import device_of

By = Literal["row", "task"] | None


def as_tensor(value: Any, name: str, like: Tensor | None = None) -> Tensor:
    """`value` in float64, on the device of any `like`. A tensor keeps its graph; anything else is copied."""
    if not isinstance(value, Tensor):
        try:
            value = torch.from_numpy(np.array(value, dtype=np.float64, order="C"))
        except (TypeError, ValueError) as error:
            raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    return value.to(device_of(value) if like is None else like.device, torch.float64)


def is_single(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def holds(condition: Tensor) -> bool:
    """Whether `condition` is true everywhere."""
    return bool(condition.all())


class NotFinite(ValueError):
    """In a sampler's own proposal, this is a divergence."""


def require_finite(value: Tensor, name: str, remedy: str = "Drop those rows or fill them in.") -> None:
    if value.detach().sum().abs() < math.inf:
        return
    if not holds(finite := value.isfinite()):
        first = (~finite).nonzero()[0].tolist()
        raise NotFinite(f"`{name}` holds NaN or infinity, first at index {first}. {remedy}")


def require_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def require_share(value: Any, name: str) -> None:
    if not (isinstance(value, Real | Tensor) and 0 < float(value) < 1):
        raise ValueError(f"`{name}` must lie between 0 and 1, such as 0.9, but is {value!r}.")


def as_inputs(X: Any, name: str = "X", width: int | None = None, like: Tensor | None = None) -> Tensor:
    """Finite inputs, (..., N, D). A vector is one column."""
    X = as_tensor(X, name, like)
    if X.dim() == 0:
        raise ValueError(f"`{name}` is one number. Pass an array with a row for each input.")
    if X.dim() == 1:
        X = X[:, None]
    if X.shape[-1] == 0 or width not in (None, X.shape[-1]):
        raise ValueError(
            f"`{name}` has {X.shape[-1]} columns, but this GP takes {width or 'at least one'}. "
            "Pass a row for each input, with the same columns throughout."
        )
    require_finite(X, name)
    return X


def as_tasks(task: Any, X: Tensor, num_tasks: int, matrix: bool = False) -> Tensor:
    """The task of each row of X, (N,), as integers below `num_tasks`. `matrix` admits several a row, (N, C)."""
    rows = X.shape[-2]
    if task is None:
        if num_tasks > 1:
            raise ValueError(f"`task` is missing, but the kernel has {num_tasks} tasks. Pass one for each row.")
        return X.new_zeros(rows, dtype=torch.long)
    if not (isinstance(task, Tensor) and task.dtype == torch.long):
        task = as_tensor(task, "task")
        if not holds(task.isfinite() & (task == task.round())):
            raise ValueError("`task` must hold whole numbers, but some are fractional or missing.")
        task = task.long()
    if task.shape != (rows,) and not (matrix and task.dim() == 2 and task.shape[0] == rows and task.shape[1] > 1):
        raise ValueError(
            f"`task` has shape {tuple(task.shape)}, but `X` has {rows} rows. Pass a vector with a task for each."
        )
    if not holds(known := (task >= 0) & (task < num_tasks)):
        raise ValueError(
            f"`task` holds {int(task[~known][0])}, which is out of range: "
            f"the kernel has num_tasks={num_tasks}, numbered from 0."
        )
    # A CUDA graph judges that check after it has used the index, and one out of range would be fatal there.
    return task.to(X.device) if X.is_cpu else task.to(X.device).clamp(0, num_tasks - 1)


def require_rows(value: Tensor, name: str, rows: int, constant: bool = False) -> None:
    """Refuses a shape that would broadcast against `rows` latent values. `constant` admits one value for all."""
    column = value.dim() > 1 and value.shape[-2:] == (rows, 1) and rows > 1
    if value.shape[-1:] != (rows,) and (not constant or math.prod(value.shape[-1:]) > 1 or column):
        remedy = "Drop its last dimension, with squeeze(-1)." if column else "Pass one value for each row."
        raise ValueError(f"`{name}` has shape {tuple(value.shape)}, but there are {rows} rows. {remedy}")


def at_rows(by_task: Tensor, task: Tensor) -> Tensor:
    """A value for each task, (..., T), at each row. Vectorised particles leave a spare dimension for the data plate."""
    return (by_task.squeeze(-2) if by_task.dim() > 2 else by_task).index_select(-1, task)


def as_noise(variance: Any, name: str, task: Tensor, num_tasks: int, by: By) -> Tensor:
    return as_positive(variance, name, task, num_tasks, by, " It is a variance, in the squared units of y.")


def as_positive(value: Any, name: str, task: Tensor, num_tasks: int, by: By, hint: str = "") -> Tensor:
    """A likelihood's parameter, for all rows, each task or each row, as (), (..., 1) or (..., N)."""
    value, rows = as_tensor(value, name, task), len(task)
    # A sampler's proposal may underflow to zero or overflow, which is a divergence and no error.
    if not holds(~(value < 0) if value.requires_grad else (value > 0) & value.isfinite()):
        raise ValueError(f"`{name}` must be positive and finite.{hint}")
    if by not in (None, "row", "task"):
        raise ValueError(f'`by` must be "row" or "task", but is {by!r}.')
    count = math.prod(value.shape[-1:])
    if count == num_tasks > 1 and by != "row":
        each = at_rows(value, task)
        if by is None and count == rows and not holds(each == value):
            raise ValueError(
                f"`{name}` has {count} values, and there are {count} rows and {count} tasks. "
                'Say which it follows, with by="row" or by="task".'
            )
        return each
    if count > 1 and (by == "task" or count != rows):
        raise ValueError(
            f"`{name}` has {count} values, but there are {rows} rows and {num_tasks} tasks. "
            f"Give one value, or one for each {by or 'row or task'}."
        )
    require_rows(value, name, rows, constant=True)
    return value
