"""Several correlated latent values in each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..algebra.cubature import root_of
from ..checks import as_tensor, require_rows
from .latent import Latent, concatenated


@dataclass(frozen=True, eq=False)
class LatentMatrix:
    """Gaussian values of f, C in each of N rows, with `mean` and `variance` of shape (..., N, C).

    They can be shifted and scaled by numbers, and `columns` gives each column alone.
    """

    flat: Latent
    """The same values, row after row."""
    row_covariance: Tensor  # (..., N, C, C)

    __array_ufunc__ = None

    def _folded(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, self.row_covariance.shape[-3:-1])

    @property
    def mean(self) -> Tensor:
        return self._folded(self.flat.mean)

    @property
    def variance(self) -> Tensor:
        return self._folded(self.flat.variance)

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def shape(self) -> torch.Size:
        return self.mean.shape

    @property
    def covariance(self) -> Tensor:
        """The joint covariance, (NC, NC), with each row's values together."""
        return self.flat.covariance

    @property
    def columns(self) -> list[Latent]:
        return [self.flat.at(rows) for rows in self._folded(torch.arange(len(self.flat.task))).T]

    def pointwise(self) -> LatentMatrix:
        return replace(self, flat=self.flat.pointwise())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws, (*sample_shape, N, C)."""
        return self._folded(self.flat.sample(sample_shape))

    @torch.no_grad()
    def sample_rows(self, shape: torch.Size) -> Tensor:
        """Draws of (*shape, C) whose rows are independent given the sampled u, as the rows of a plate are."""

        def noise(covariance: Tensor) -> Tensor:
            return (root_of(covariance) @ covariance.new_empty(*shape, self.shape[-1], 1).normal_())[..., 0]

        def draw(f: Any, X: Tensor, task: Tensor) -> Tensor:
            mean, covariance = (f.sampled or f).across(X, self._folded(task))
            return mean + noise(covariance).flatten(-2)

        if all(source[1].sampled is None for source in self.flat.sources):
            return self.mean + noise(self.row_covariance)
        return self.mean + self._folded(self.flat.deviation(draw))

    def _operand(self, value: Any) -> Tensor:
        """(..., N, C), from one number, one for each column, or one for each value."""
        value, (N, C) = as_tensor(value, "the operand", self.flat.mean), self.shape[-2:]
        rows, columns = (1, 1, *value.shape)[-2:]
        if rows not in (1, N) or columns not in (1, C):
            raise ValueError(
                f"The operand has shape {tuple(value.shape)}, but there are {N} rows of {C} latent values. "
                f"Pass one number, or the shape ({C},), ({N}, 1) or ({N}, {C})."
            )
        return value.expand(*value.shape[:-2], N, C)

    def __add__(self, other: Any) -> LatentMatrix:
        if not isinstance(other, LatentMatrix):
            return replace(self, flat=self.flat + self._operand(other).flatten(-2))
        if other.shape[-2:] != self.shape[-2:]:
            raise ValueError(f"The operand has shape {tuple(other.shape)}, but needs {tuple(self.shape)}.")
        return LatentMatrix(self.flat + other.flat, self.row_covariance + other.row_covariance)

    def __mul__(self, other: Any) -> LatentMatrix:
        c = self._operand(other)
        return LatentMatrix(self.flat * c.flatten(-2), c[..., None] * self.row_covariance * c[..., None, :])

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return f"LatentMatrix(mean={self.mean}, variance={self.variance})"


def stack(columns: Sequence[Latent]) -> LatentMatrix:
    """Latent values side by side. Those of one GP keep their correlation, and those of different GPs have none."""
    rows = len(columns[0].task)
    for column in columns:
        require_rows(column.mean, "f", rows)
    places = torch.arange(rows * len(columns), device=columns[0].task.device)
    flat = concatenated(columns).at(places.view(-1, rows).T.flatten())
    variance = flat.variance.unflatten(-1, (rows, -1))
    covariance = variance.diag_embed()
    for weight, f, X, task in flat.sources:
        if sum(source[1] is f for column in columns for source in column.sources) > 1:
            c = weight.unflatten(-1, (rows, -1))  # type: ignore[union-attr]
            part = c[..., None] * f.across(X, task.view(rows, -1))[1] * c[..., None, :]
            covariance = covariance + part.triu(1) + part.tril(-1)
    return LatentMatrix(flat, covariance)
