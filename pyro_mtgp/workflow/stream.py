"""Rows that stay on disk: in memory-mapped arrays, or behind a torch `DataLoader`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from ..devices import CPU, on
from .classes import MAX_CLASSES
from .columns import as_array, as_frame, require_aligned, rows_of
from .data import BESIDE, Table
from .state import seeded
from .team import Team

WINDOW = 100_000
"""Rows that are read at a time. No more than this are simply kept in memory."""
SAMPLE = 30_000
"""Rows from which the starting values, the priors and the inducing inputs are chosen."""

Columns = dict[str, np.ndarray]
"""X and y, and any task and values beside y, as the user holds them."""


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _at(columns: Columns, rows: Any) -> Columns:
    return {name: np.asarray(column[rows]) for name, column in columns.items()}


class _Arrays:
    def __init__(self, given: dict[str, Any]) -> None:
        require_aligned(**given)
        columns, self.rows = {name: as_array(value) for name, value in given.items()}, len(given["X"])
        self.frames = {name: value for name, value in given.items() if as_frame(value) is not None}
        self.columns = columns | ({"row": np.arange(self.rows)} if self.frames else {})
        for name, column in columns.items():
            if len(column) != self.rows:
                raise ValueError(f"`{name}` has {len(column):,} rows, but `X` has {self.rows:,}. Pass one for each.")

    def blocks(self) -> Iterator[Columns]:
        return (_at(self.columns, slice(start, start + WINDOW)) for start in range(0, self.rows, WINDOW))

    def windows(self, team: Team) -> Iterator[Columns]:
        """Random rows from this process's shard: every `team.size`-th run of a thousand."""
        while True:
            rows = torch.randint(self.rows, (WINDOW * team.size,)).sort().values.numpy()
            yield _at(self.columns, rows[rows // 1000 % team.size == team.rank])

    def as_given(self, columns: Columns) -> dict[str, Any]:
        """With the names and categories of those that came as data frames."""
        framed = {name: rows_of(frame, columns["row"]) for name, frame in self.frames.items()}
        return {name: column for name, column in columns.items() if name != "row"} | framed


class _Loader:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def blocks(self) -> Iterator[Columns]:
        parts, rows = list[Columns](), 0
        for batch in self.loader:
            parts.append(_named(batch))
            if (rows := rows + len(parts[-1]["X"])) >= WINDOW:
                yield _joined(parts)
                parts, rows = [], 0
        if parts:
            yield _joined(parts)

    def windows(self, _team: Team) -> Iterator[Columns]:
        while True:
            yield from self.blocks()

    def as_given(self, columns: Columns) -> dict[str, Any]:
        return columns


def _named(batch: Any) -> Columns:
    if isinstance(batch, list | tuple) and len(batch) in (2, 3):
        batch = dict(zip(("X", "y", "task"), batch, strict=False))
    if not (isinstance(batch, Mapping) and {"X", "y"} <= set(batch) <= {"X", "y", "task", *BESIDE}):
        raise ValueError(
            "Each batch of the DataLoader must be (X, y), (X, y, task), "
            f"or a dict of X, y and any of {['task', *BESIDE]}."
        )
    return {name: as_array(column) for name, column in batch.items()}


def _rare(columns: Columns) -> np.ndarray:
    """Which rows a random sample might miss: the first few of each task, and one with each of its labels."""
    y = columns["y"].reshape(len(columns["y"]), -1)
    task, rare = pd.factorize(columns.get("task", np.zeros(len(y))))[0], np.zeros(len(y), dtype=bool)
    for values in map(pd.Series, y.T):
        few = values.groupby(task).transform("nunique") <= MAX_CLASSES
        rare |= (values.groupby([task, values.isna()]).cumcount() < 20).to_numpy()
        rare |= (few & ~pd.DataFrame({"task": task, "y": values}).duplicated()).to_numpy()
    return rare


def _sample(blocks: Iterator[Columns]) -> tuple[Columns, bool]:
    """About `SAMPLE` rows, with every task and label among them, and whether those are all the rows."""
    rng, (first, second) = np.random.default_rng(0), (next(blocks, None) for _ in range(2))
    if first is None:
        raise ValueError("The DataLoader in `X` gave no batches. It must start again each time that it is iterated.")
    if second is None:
        return first, True
    kept = _at(first, slice(0)) | {"luck": np.zeros(0)}
    for block in (block for part in ((first, second), blocks) for block in part):
        kept = _joined([kept, block | {"luck": rng.random(len(block["X"]))}])
        kept = _at(kept, _rare(kept) | (kept["luck"] <= np.partition(kept["luck"], SAMPLE)[SAMPLE]))
    return {name: column for name, column in kept.items() if name != "luck"}, False


def open_source(given: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The arguments of a model with a sample of its rows in place of all, and their source, if they are on disk."""
    given = given | {name: as_frame(x).to_native() for name, x in given.items() if isinstance(x, dict)}
    if isinstance(given["X"], DataLoader):
        if others := [name for name, value in given.items() if name != "X" and np.ndim(value) > 0]:
            raise ValueError(f"A DataLoader in `X` gives all that a row has, so leave out `{others[0]}`.")
        source: Any = _Loader(given["X"])
    elif isinstance(given["X"], np.memmap) and len(given["X"]) > WINDOW and np.ndim(given["y"]) > 0:
        source = _Arrays({name: value for name, value in given.items() if np.ndim(value) > 0})
    else:
        return given, None
    with seeded(0):
        sample, whole = _sample(source.blocks())
    return given | source.as_given(sample), None if whole else source


@dataclass(frozen=True, eq=False)
class Stream:
    source: Any
    read: Callable[[Columns], Table]
    rows: int = 0
    """Observed values in all."""

    def tables(self) -> Iterator[Table]:
        """One pass over all rows."""
        return map(self._table, self.source.blocks())

    def windows(self, team: Team) -> Iterator[Table]:
        """Random rows, without end."""
        return map(self._table, self.source.windows(team))

    def _table(self, columns: Columns) -> Table:
        return self.read(self.source.as_given(columns))

    def checked(self) -> Stream:
        """After a pass that refuses any bad row, and counts the others."""
        with seeded(0):
            each = (torch.column_stack([table.X, table.task, table.y]) for table in self.tables() if len(table))
            counts, moments = zip(
                *((len(x), torch.stack(torch.std_mean(x, 0, correction=0))) for x in each), strict=True
            )
        n, (sd, means) = torch.tensor(counts).double(), torch.stack(moments, 1)
        chance = (n @ sd / n.sum()) * (10 * n.rsqrt()).clamp(min=0.05)[:, None] + 1e-12 * means.abs()
        if isinstance(self.source, _Loader) and ((means - n @ means / n.sum()).abs() > chance).any():
            raise ValueError(
                "The DataLoader in `X` gives its rows in some order, which would bias a fit. Shuffle them."
            )
        return replace(self, rows=sum(counts))


class Feed:
    """A `batch` whose tensors take each minibatch in turn, so that one tape serves them all."""

    def __init__(self, stream: Stream, size: int, team: Team, device: torch.device) -> None:
        self.windows, self.size, self.device = stream.windows(team), size, device
        self.waiting: list[Table] = []
        self.first = [self._next() for _ in range(10)]
        self.batch = self.first[0][torch.arange(size)]
        self.tensors = list(self.batch.columns.values())

    def _next(self) -> Table:
        while not self.waiting:
            with on(CPU):
                parts = [next(self.windows)]
                while sum(map(len, parts)) < self.size:
                    parts.append(next(self.windows))
                table = Table.joined(parts)
                table = table[torch.randperm(len(table))].to(self.device)
            self.waiting = [table[end - self.size : end] for end in range(self.size, len(table) + 1, self.size)]
        return self.waiting.pop()

    def load(self, index: int | None = None) -> None:
        """The next minibatch, or one of the first ten again."""
        table = self._next() if index is None else self.first[index]
        torch._foreach_copy_(self.tensors, list(table.columns.values()))

    def discard(self) -> None:
        """Drops what it has read ahead, so that what follows depends on the random state alone."""
        self.waiting = []
