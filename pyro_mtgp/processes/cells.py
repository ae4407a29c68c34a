"""The pattern of tasks and inputs in some data, found in any row order."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..algebra.grouped import distinct_rows
from ..algebra.quadrature import LOG_2PI


@dataclass(frozen=True, eq=False)
class Cells:
    """The C distinct pairs of task and input among N rows, in order of task, with n distinct inputs."""

    num_tasks: int
    first: Tensor  # (n,): a row that has each input
    task: Tensor  # (C,)
    input: Tensor  # (C,)
    of_row: Tensor  # (N,): the cell of each row

    @classmethod
    def find(cls, X: Tensor, task: Tensor, num_tasks: int) -> Cells:
        first, input_of_row = distinct_rows(X)
        cells, of_row = (task * len(first) + input_of_row).unique(return_inverse=True)
        return cls(num_tasks, first, cells // len(first), cells % len(first), of_row)

    @classmethod
    def apart(cls, task: Tensor, num_tasks: int) -> Cells:
        """Every row as a cell of its own."""
        ordered, order = task.sort(stable=True)
        return cls(num_tasks, torch.arange(len(task)).to(task), ordered, order, order.argsort())

    @cached_property
    def missing(self) -> Tensor:
        """(T, n)."""
        return self.on_grid(torch.ones_like(self.task)) == 0

    @cached_property
    def runs(self) -> list[slice]:
        """The cells of each task that has any."""
        counts = self.task.unique_consecutive(return_counts=True)[1]
        return [slice(end - n, end) for n, end in zip(counts.tolist(), counts.cumsum(0).tolist(), strict=True)]

    def on_grid(self, values: Tensor) -> Tensor:
        """(..., C) as (..., T, n), with zeros in the missing cells."""
        grid = values.new_zeros(*values.shape[:-1], self.num_tasks * len(self.first))
        return grid.index_copy(-1, self.task * len(self.first) + self.input, values).unflatten(-1, (self.num_tasks, -1))

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.task)).index_add(0, self.of_row, values)

    def merge(self, residual: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Repeated rows as one each: the cells' residuals and noise, and the log density that this leaves over."""
        if len(self.task) == len(self.of_row):
            return self.sum(residual), self.sum(noise), noise.new_zeros(())
        merged_noise = 1 / self.sum(1 / noise)
        merged = self.sum(residual / noise) * merged_noise
        scatter = ((residual - merged[self.of_row]).square() / noise + noise.log() + LOG_2PI).sum()
        return merged, merged_noise, 0.5 * ((merged_noise.log() + LOG_2PI).sum() - scatter)
