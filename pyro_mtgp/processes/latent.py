"""The latent function f that a GP hands to a model, and its values at some rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..checks import as_inputs, as_tasks, as_tensor, require_count, require_rows
from .prior import FEATURES, Prior

MAX_JOINT_ROWS = 20_000
"""A joint covariance of this many rows takes 3.2 GB."""
_FACTORISED_ROWS = 3_000
_BLOCK_ELEMENTS = 2**19


def blocks(fn: Callable[[Tensor, Tensor], Sequence[Tensor]], X: Tensor, task: Tensor, width: int) -> Sequence[Tensor]:
    """`fn` on blocks of rows small enough for the cache, when it takes `width` numbers a row."""
    count = round(len(X) / max(512, _BLOCK_ELEMENTS // width))
    if count <= 1:
        return fn(X, task)
    parts = [fn(*block) for block in zip(X.chunk(count), task.chunk(count), strict=True)]
    return [torch.cat(part, -1) for part in zip(*parts, strict=True)]


class Particle(Protocol):
    """A Gaussian belief about f at one setting of the hyperparameters."""

    @property
    def prior(self) -> Prior: ...

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]: ...

    def covariance(self, X: Tensor, task: Tensor) -> Tensor: ...

    def draw_function(self, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]: ...


@dataclass(frozen=True, eq=False)
class LatentFunction:
    """`f(X, task)` gives latent values, for a likelihood to take."""

    particles: Sequence[Particle]
    width: int
    """The number of columns of X."""
    plates: tuple[int, ...] = ()
    """The shape that particles take, left of the rows."""
    dtype: torch.dtype = torch.float64
    """The dtype that log densities should have."""
    sampled: "LatentFunction | None" = None
    """f at the sampled u, where this one integrates over q(u)."""

    @property
    def num_tasks(self) -> int:
        return self.particles[0].prior.num_tasks

    def __call__(self, X: Any, task: Any = None) -> "Latent":
        X = as_inputs(X, width=self.width)
        task = as_tasks(task, X, self.num_tasks)
        return Latent(*self.marginals(X, task), [(None, self, X, task)], task, self.num_tasks, self.dtype)

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        count = torch.Size(self.plates).numel()
        if X.dim() > 2 and X.shape[:-2].numel() not in (1, count):
            raise ValueError(f"`X` has shape {tuple(X.shape)}. Pass a matrix, with a row for each input.")
        inputs = X.flatten(0, -3) if X.dim() > 2 else [X]
        if len(inputs) == len(self.particles) == 1:
            mean, variance = self.particles[0].marginals(inputs[0], task)
        else:  # a particle's mean has a row for every particle if only X tells them apart
            each = [
                self.particles[i % len(self.particles)].marginals(inputs[i % len(inputs)], task) for i in range(count)
            ]
            mean = torch.stack([m[i] if m.dim() > 1 else m for i, (m, _) in enumerate(each)])
            variance = torch.stack([v for _, v in each]).reshape(*self.plates, -1)
        if mean.dim() > 1:
            mean = mean.reshape(*self.plates, -1)
        # Rounding can leave a variance just below zero, where its root has no gradient.
        return mean, variance.clamp(min=1e-200).expand_as(mean)

    def single(self) -> Particle:
        if torch.Size(self.plates).numel() > 1:
            raise ValueError("This needs one particle at a time. Call it without vectorised particles.")
        return self.particles[0]

    def draw_functions(self, count: int) -> Callable[..., Tensor]:
        """Draws whole functions. The result maps (X, task) to (count, N), and is differentiable in X."""
        like = self.single().prior.terms[0].W.new_zeros(1, self.width)
        functions = [self.single().draw_function(like) for _ in range(require_count(count, "count"))]

        def evaluate(X: Any, task: Any = None) -> Tensor:
            X = as_inputs(X, width=self.width)
            task = as_tasks(task, X, self.num_tasks)
            return blocks(lambda *rows: [torch.stack([f(*rows) for f in functions])], X, task, FEATURES)[0]

        return evaluate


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
        if not self.sources:
            raise ValueError("Each of these values is conditioned on other data, so they have no joint distribution.")
        require_joint(self.shape[-1])
        covariance = torch.zeros(())
        for weight, f, X, task in self.sources:
            part = f.single().covariance(X, task)
            covariance = covariance + (part if weight is None else weight.reshape(-1, 1) * part * weight)
        return ((covariance + covariance.T) / 2).diagonal_scatter(self.variance)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws, (*sample_shape, N)."""
        count, rows = torch.Size(sample_shape).numel(), self.shape[-1]
        if rows <= _FACTORISED_ROWS or not self.sources:
            variances, directions = torch.linalg.eigh(self.covariance)  # it may well be singular
            noise = (self.mean.new_empty(count, rows).normal_() * variances.clamp(min=0).sqrt()) @ directions.T
        else:
            noise = self._deviation(lambda f, X, task: torch.cat([f.draw_functions(1)(X, task) for _ in range(count)]))
        return (self.mean + noise).reshape(*sample_shape, rows)

    @torch.no_grad()
    def sample_rows(self, shape: torch.Size) -> Tensor:
        """Draws of `shape` whose rows are independent given the sampled u, as the rows of a plate are."""

        def draw(f: LatentFunction, X: Tensor, task: Tensor) -> Tensor:
            mean, variance = (f.sampled or f).marginals(X, task)
            return mean + variance.sqrt() * mean.new_empty(shape).normal_()

        if all(source[1].sampled is None for source in self.sources):
            return self.mean + self.stddev * self.mean.new_empty(shape).normal_()
        return self.mean + self._deviation(draw)

    def _deviation(self, draw: Callable[[LatentFunction, Tensor, Tensor], Tensor]) -> Any:
        return sum(
            (1 if weight is None else weight) * (draw(f, X, task) - f.marginals(X, task)[0])
            for weight, f, X, task in self.sources
        )

    def _operand(self, value: Any) -> Tensor:
        value = as_tensor(value, "the operand")
        require_rows(value, "the operand", self.shape[-1], constant=True)
        return value

    def __add__(self, other: Any) -> "Latent":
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

    def __mul__(self, other: Any) -> "Latent":
        if isinstance(other, Latent):
            raise TypeError("A product of latent values is not Gaussian. They can be scaled by numbers only.")
        c = self._operand(other)
        sources = [(c if weight is None else c * weight, *rest) for weight, *rest in self.sources]
        return replace(self, mean=c * self.mean, variance=c.square() * self.variance, sources=sources)  # type: ignore[arg-type]

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Latent":
        return self * -1.0

    def __sub__(self, other: Any) -> "Latent":
        return self + -other

    def __rsub__(self, other: Any) -> "Latent":
        return -self + other

    def __repr__(self) -> str:
        return f"Latent(mean={self.mean}, variance={self.variance})"


def require_joint(rows: int) -> None:
    if rows > MAX_JOINT_ROWS:
        raise ValueError(
            f"A joint covariance of {rows:,} rows needs {8e-9 * rows**2:.1f} GB, and the limit is "
            f"{MAX_JOINT_ROWS:,} rows. Pass fewer in `X`, or use `variance` or `sample`, which have no limit."
        )
