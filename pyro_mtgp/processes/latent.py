"""The values of a latent function at some rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..algebra.linalg import correlated
from ..checks import as_tensor, require_rows
from .prior import total

if TYPE_CHECKING:
    from .function import LatentFunction

MAX_JOINT_ROWS = 20_000
"""A joint covariance of this many rows takes 3.2 GB."""
_FACTORISED_ROWS = 3_000
_NO_TENSOR = (
    "since they are a distribution and not a tensor. Pass them to a likelihood, or transform them inside one, "
    "as in Expected(lambda f: dist.Poisson(f.exp()), f)."
)


@dataclass(frozen=True, eq=False)
class Latent:
    """Gaussian values of f at N rows, with `mean` and `variance` of shape (..., N).

    They can be shifted and scaled by numbers, and added to the values of another GP.
    """

    mean: Tensor
    variance: Tensor
    sources: list[tuple[Tensor | None, LatentFunction, Tensor, Tensor]]
    """The weight, f, X and task of each summand."""
    task: Tensor
    num_tasks: int
    dtype: torch.dtype

    __array_ufunc__ = None  # so that an array on the left defers to the methods below

    @property
    def shape(self) -> torch.Size:
        return self.mean.shape

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def covariance(self) -> Tensor:
        """The joint covariance across rows, and so across inputs and tasks, (N, N)."""
        covariance = self._rough_covariance()
        return ((covariance + covariance.T) / 2).diagonal_scatter(self.variance)

    def _rough_covariance(self) -> Tensor:
        """A new matrix, which is symmetric but for rounding."""
        if not self.sources:
            raise ValueError("Each of these values is conditioned on other data, so they have no joint distribution.")
        require_joint(self.shape[-1])
        parts = [(weight, f.single().covariance(X, task)) for weight, f, X, task in self.sources]
        return total([K if weight is None else weight.reshape(-1, 1) * K * weight for weight, K in parts])

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws, (*sample_shape, N)."""
        count, rows = torch.Size(sample_shape).numel(), self.shape[-1]
        if rows <= _FACTORISED_ROWS or not self.sources:
            (covariance := self._rough_covariance()).diagonal().copy_(self.variance)
            noise = correlated(covariance, self.mean.new_empty(count, rows).normal_().T).T
        else:
            noise = self.deviation(lambda f, X, task: f.draw_functions(count)(X, task))
        return (self.mean + noise).reshape(*sample_shape, rows)

    @torch.no_grad()
    def sample_rows(self, shape: torch.Size) -> Tensor:
        """Draws of `shape` whose rows are independent given the sampled u, as the rows of a plate are."""

        def draw(f: LatentFunction, X: Tensor, task: Tensor) -> Tensor:
            mean, variance = (f.sampled or f).marginals(X, task)
            return mean + variance.sqrt() * mean.new_empty(shape).normal_()

        if all(source[1].sampled is None for source in self.sources):
            return self.mean + self.stddev * self.mean.new_empty(shape).normal_()
        return self.mean + self.deviation(draw)

    def deviation(self, draw: Callable[[LatentFunction, Tensor, Tensor], Tensor]) -> Any:
        return sum(
            (1 if weight is None else weight) * (draw(f, X, task) - f.marginals(X, task)[0])
            for weight, f, X, task in self.sources
        )

    def pointwise(self) -> Latent:
        """A copy that keeps only its marginals, and so none of the GP's matrices."""
        return replace(self, sources=[])

    @property
    def flat(self) -> Latent:
        return self

    def at(self, rows: Tensor) -> Latent:
        """The values at these indices."""

        def part(weight: Tensor | None) -> Tensor | None:
            return weight if weight is None or math.prod(weight.shape[-1:]) == 1 else weight[..., rows]

        sources = [(part(weight), f, X[..., rows, :], task[rows]) for weight, f, X, task in self.sources]
        moments = self.mean[..., rows], self.variance[..., rows]
        return Latent(*moments, sources, self.task[rows], self.num_tasks, self.dtype)

    def _operand(self, value: Any) -> Tensor:
        value = as_tensor(value, "the operand", self.mean)
        require_rows(value, "the operand", self.shape[-1], constant=True)
        return value

    def __add__(self, other: Any) -> Latent:
        if not isinstance(other, Latent):
            mean = self.mean + self._operand(other)
            return replace(self, mean=mean, variance=self.variance.expand_as(mean))
        if {source[1] for source in self.sources} & {source[1] for source in other.sources}:
            raise ValueError("Values of the same GP are correlated, so they cannot be added. Use two GPs.")
        require_rows(other.mean, "the operand", self.shape[-1])
        return replace(
            max(self, other, key=lambda f: f.num_tasks),
            mean=self.mean + other.mean,
            variance=self.variance + other.variance,
            sources=self.sources + other.sources,
        )

    def __mul__(self, other: Any) -> Latent:
        if isinstance(other, Latent):
            raise TypeError("A product of latent values is not Gaussian. They can be scaled by numbers only.")
        c = self._operand(other)
        sources = [(c if weight is None else c * weight, *rest) for weight, *rest in self.sources]
        return replace(self, mean=c * self.mean, variance=floored(c.square() * self.variance), sources=sources)  # type: ignore[arg-type]

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Latent:
        return self * -1.0

    def __sub__(self, other: Any) -> Latent:
        return self + -other

    def __rsub__(self, other: Any) -> Latent:
        return -self + other

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise TypeError(f"torch and its distributions cannot take latent values, {_NO_TENSOR}")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"Latent values have no `{name}`, {_NO_TENSOR}")

    def __repr__(self) -> str:
        return f"Latent(mean={self.mean}, variance={self.variance})"


def floored(variance: Tensor) -> Tensor:
    """Rounding or a zero weight can leave a variance at zero or just below, where its root has no gradient."""
    return variance.clamp(min=1e-200)


def concatenated(parts: Sequence[Latent]) -> Latent:
    """The rows of `parts`, one after another. Those of one GP stay correlated."""
    sources = []
    for f, (_, _, some_X, _) in {source[1]: source for part in parts for source in part.sources}.items():
        weights, inputs, tasks = [], [], []
        for part in parts:
            ones = part.mean.new_ones(len(part.task))
            padding = some_X if some_X.shape[-2] == len(ones) else some_X[..., torch.zeros_like(part.task), :]
            absent = (0 * ones, f, padding, torch.zeros_like(part.task))
            weight, _, X, task = next((source for source in part.sources if source[1] is f), absent)
            weights.append(ones if weight is None else weight * ones)
            inputs.append(X)
            tasks.append(task)
        sources.append((along_rows(weights, -1), f, along_rows(inputs, -2), torch.cat(tasks)))
    mean, variance = along_rows([p.mean for p in parts], -1), along_rows([p.variance for p in parts], -1)
    lead = max(parts, key=lambda part: part.num_tasks)
    return Latent(mean, variance, sources, torch.cat([p.task for p in parts]), lead.num_tasks, lead.dtype)  # type: ignore[arg-type]


def along_rows(parts: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, after broadcasting the particles' dimensions on the left of `dim`."""
    lead = torch.broadcast_shapes(*(part.shape[:dim] for part in parts))
    return torch.cat([part.expand(lead + part.shape[dim:]) for part in parts], dim)


def require_joint(rows: int) -> None:
    if rows > MAX_JOINT_ROWS:
        raise ValueError(
            f"A joint covariance of {rows:,} rows needs {8e-9 * rows**2:.1f} GB, and the limit is "
            f"{MAX_JOINT_ROWS:,} rows. Pass fewer in `X`, or use `variance` or `sample`, which have no limit."
        )
