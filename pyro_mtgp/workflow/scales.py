"""What the training data says about scale, before any fit. Nothing here depends on row order or units."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..devices import on
from .data import Table

_SAMPLE = 10_000


def spread(X: Tensor) -> Tensor:
    """Each column's standard deviation, (D,), or one where it is constant."""
    return torch.where((X[0] != X).any(0), X.std(0, correction=0), 1.0)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


@dataclass(frozen=True, eq=False)
class Scales:
    data: Table
    num_tasks: int

    def by_task(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.num_tasks).index_add_(0, self.data.task, values)

    @cached_property
    def counts(self) -> Tensor:
        return self.by_task(torch.ones_like(self.data.y))

    @cached_property
    def y_mean(self) -> Tensor:
        """(T,). A task with no rows takes the mean of the others."""
        means = self.by_task(self.data.y) / self.counts
        return means.nan_to_num(float(means.nanmean().nan_to_num()))

    @cached_property
    def y_sd(self) -> Tensor:
        """(T,). A task that does not vary takes the others' spread, and failing that the size of y."""
        y = self.data.y
        sd = (self.by_task((y - self.y_mean[self.data.task]).square()) / self.counts).sqrt()
        varies = sd > 1e-13 * self.y_mean.abs()
        fallback = sd[varies].log().mean().exp() if varies.any() else y.square().mean().sqrt()
        return torch.where(varies, sd, float(fallback.nan_to_num()) or 1.0)

    @cached_property
    def x_sd(self) -> Tensor:
        return spread(self.data.X)

    @cached_property
    def _inputs(self) -> tuple[Tensor, Tensor]:
        """The distinct inputs in a shuffled order that the rows' own order does not affect, and each row's place."""
        X = self.data.X
        direction = torch.rand(X.shape[1], generator=_generator(), dtype=X.dtype) + 1
        key = X.new_zeros(len(X))
        for column, weight in zip((X - X.amin(0)).T, direction / self.x_sd, strict=True):
            key += column * weight  # a matrix product need not round equal rows alike
        keys, place = key.unique(return_inverse=True)
        place = torch.randperm(len(keys), generator=_generator())[place]
        return X.new_empty(len(keys), X.shape[1]).index_copy_(0, place, X), place

    @property
    def distinct(self) -> Tensor:
        return self._inputs[0]

    @cached_property
    def order(self) -> Tensor:
        """All rows, in a repeatable shuffle that keeps those with one input together."""
        with on(self.data.X.device):
            order = self.data.y.argsort()
            return order[(self._inputs[1] * self.num_tasks + self.data.task)[order].argsort(stable=True)]

    def inducing(self, count: int) -> Tensor:
        """Inputs that cover the data, by k-means++ seeding with a few trials at each step."""
        if count >= len(self.distinct):
            return self.distinct
        X = self.distinct[: max(_SAMPLE, 2 * count)]
        points, generator = (X - X.mean(0)) / self.x_sd, _generator()
        chosen, gaps = [0], (points - points[0]).square().sum(1)
        for _ in range(count - 1):
            total = gaps.cumsum(0)
            trials = torch.searchsorted(total, total[-1] * torch.rand(4, generator=generator, dtype=X.dtype))
            after = torch.cdist(points[trials], points).square_().clamp_(max=gaps)
            best = (after.sum(1) * (1 + 1e-9 * torch.arange(4).to(X))).argmin()  # ties must not turn on rounding
            chosen.append(int(trials[best]))
            gaps = after[best]
        return X[chosen]

    @cached_property
    def principal_loadings(self) -> Tensor:
        """Columns of a W, (T, T), largest first, from the tasks' correlation at the inputs they share."""
        rows = self.order[: _SAMPLE * 5]
        place, task = self._inputs[1][rows], self.data.task[rows]
        seen = self.data.y.new_zeros(int(place.max()) + 1, self.num_tasks)
        values = seen.index_put(
            (place, task), (self.data.y[rows] - self.y_mean[task]) / self.y_sd[task], accumulate=True
        )
        seen.index_put_((place, task), seen.new_ones(()), accumulate=True)
        values, seen = values / seen.clamp(min=1), seen.clamp(max=1)
        # Pairs with little in common start out positively related, which the fit can undo.
        correlation = ((values.T @ values + 0.5 * 5) / (seen.T @ seen + 5)).clamp(-1, 1).fill_diagonal_(1.0)
        variances, directions = torch.linalg.eigh(correlation)
        signs = torch.where(directions.T @ torch.linspace(1, 2, self.num_tasks).to(directions).sqrt() < 0, -1.0, 1.0)
        return (directions * signs * variances.clamp(min=0.05).sqrt()).flip(1)

    def period(self, column: int) -> Tensor:
        """The period of the strongest sinusoid along one column, with at least two cycles in the data."""
        data = self.data[self.order[:2000]]
        x, y = data.X[:, column] - data.X[:, column].mean(), (data.y - self.y_mean[data.task]) / self.y_sd[data.task]
        span = (x.max() - x.min()).clamp(min=1e-300)
        y = y - x * (x @ y) / (x @ x).clamp(min=1e-300)
        cycles = torch.arange(2, max(3, len(x.unique()) // 2), 0.2).to(x)
        angles = (2 * math.pi * cycles[:, None]) * (x / span)
        power = (angles.cos() @ y).square() + (angles.sin() @ y).square()
        return span / cycles[power.reshape(-1).argmax()] if x.any() else x.new_ones(())
