"""Arrays, series and data frames as users hold them, read as numbers or as labels."""

from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial
from itertools import pairwise
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..checks import as_inputs, as_tensor
from ..devices import CPU


def _wrapped(value: Any) -> Any:
    if isinstance(value, dict):
        value = pd.DataFrame(
            {name: x if isinstance(x, pd.Series) else np.atleast_1d(as_array(x)) for name, x in value.items()}
        )
    return nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)


def as_frame(value: Any) -> Any:
    frame = _wrapped(value)
    if isinstance(frame, nw.Series):
        return frame.alias(str(frame.name)).to_frame()
    return frame if isinstance(frame, nw.DataFrame) else None


def column_names(value: Any) -> list[str] | None:
    frame = _wrapped(value)
    return [str(name) for name in frame.columns] if isinstance(frame, nw.DataFrame) else None


def as_array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def rows_of(frame: Any, rows: np.ndarray) -> Any:
    return _wrapped(frame)[rows].to_native()


def show(labels: Sequence[Any]) -> str:
    return repr(list(labels[:8]))[:-1] + (", ...]" if len(labels) > 8 else "]")


def require_aligned(**arguments: Any) -> None:
    indexes = {name: v.index for name, v in arguments.items() if isinstance(v, pd.DataFrame | pd.Series)}
    for (first, index), (name, other) in pairwise(indexes.items()):
        if len(other) == len(index) and not other.equals(index) and other.sort_values().equals(index.sort_values()):
            raise ValueError(
                f"`{name}` and `{first}` have the same index in different orders. Reindex one by the other."
            )


def _days(times: np.ndarray) -> np.ndarray:
    return (times - np.datetime64(0, "s") if times.dtype.kind == "M" else times) / np.timedelta64(1, "D")


def as_dates(days: np.ndarray) -> np.ndarray:
    return (days * 86400e6).astype("datetime64[us]")


def dated_columns(X: Any, width: int) -> list[bool]:
    """Which columns hold dates."""
    if (frame := as_frame(X)) is not None:
        return [dtype in (nw.Date, nw.Datetime) for dtype in frame.schema.values()]
    return [isinstance(as_array(X[:1]).flat[0], date | np.datetime64)] * width


def _holds_times(value: Any) -> bool:
    """Whether a list, or an array of objects, starts with a date or a duration."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return len(value) > 0 and _holds_times(value[0])
    return isinstance(value, date | timedelta | np.datetime64 | np.timedelta64)


def read_numbers(value: Any, name: str) -> Tensor:
    """A float64 copy of `value` on the CPU, with NaN for nulls. Dates and durations count days."""
    if (frame := as_frame(value)) is None:
        if isinstance(value, np.ma.MaskedArray):
            value = np.ma.filled(value.astype(float), np.nan)
        elif isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
            return read_numbers(pd.Series(value), name)
        elif not isinstance(value, Tensor) and _holds_times(value):
            cells = np.asarray(value, dtype=object)
            convert = (
                pd.to_timedelta
                if isinstance(cells.flat[0], timedelta | np.timedelta64)
                else partial(pd.to_datetime, utc=True)
            )
            return read_numbers(convert(cells.ravel().tolist()), name).reshape(cells.shape)
        timed = isinstance(value, np.ndarray) and value.dtype.kind in "mM"
        return as_tensor(_days(value) if timed else value, name).detach().to(CPU, copy=True)
    columns = []
    for column in frame.iter_columns():
        if column.dtype.is_temporal():
            zoned = getattr(column.dtype, "time_zone", None)
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zoned else column
            columns.append(_days(column.to_numpy()))
        elif column.dtype.is_numeric() or column.dtype == nw.Boolean:
            columns.append(column.cast(nw.Float64).to_numpy())
        elif column.null_count() == len(column):
            columns.append(np.full(len(column), np.nan))
        else:
            raise ValueError(
                f"`{name}` has the column {column.name!r} of type {column.dtype}. Encode it as numbers, or drop it."
            )
    numbers = as_tensor(np.stack(columns, 1), name).cpu()
    return numbers if column_names(value) else numbers[:, 0]


def read_inputs(X: Any, name: str, columns: list[str] | None = None, dated: list[bool] | None = None) -> Tensor:
    """(N, D). If both have names, the columns of X are matched to `columns`, and others are not read.

    `dated` says which must be dates. A tensor cannot hold those, and counts days since 1970.
    """
    if columns and (names := column_names(X)):
        if absent := [column for column in columns if column not in names]:
            raise ValueError(f"`{name}` lacks the columns {show(absent)}, which the model was built on.")
        X = as_frame(X)[:, [names.index(column) for column in columns]].to_native()
    given, X = X, as_inputs(read_numbers(X, name), name, len(dated) if dated else None)
    if X.dim() != 2 or len(X) == 0:
        raise ValueError(
            f"`{name}` has shape {tuple(X.shape)}. Pass a matrix with a row for each input, and at least one."
        )
    if dated and not isinstance(given, Tensor) and dated_columns(given, len(dated)) != dated:
        raise ValueError(f"`{name}` has dates where the training data had numbers, or the reverse. Pass the same kind.")
    return X


def distinct(labels: np.ndarray) -> list[Any]:
    return sorted(pd.Index(labels).unique().tolist(), key=lambda label: (isinstance(label, str), label))


def encode(labels: np.ndarray, known: list[Any], name: str) -> Tensor:
    codes = pd.Index(known, dtype=object).get_indexer(pd.Index(labels, dtype=object))
    if (codes < 0).any():
        raise ValueError(f"`{name}` holds {labels[codes < 0][:1].tolist()[0]!r}, which is not one of {show(known)}.")
    return torch.from_numpy(codes).long()
