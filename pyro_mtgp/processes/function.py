"""The latent function f that a GP hands to a model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor

from ..algebra.memory import block
from ..checks import as_inputs, as_tasks, require_count
from .latent import Latent, floored
from .matrix import LatentMatrix
from .prior import FEATURES, Prior

_BLOCK_ELEMENTS = 2**19
_SHARING = 128
"""Drawn functions that have the same random features, whose error is small beside the scatter of so few draws."""


def blocks(fn: Callable[[Tensor, Tensor], Sequence[Tensor]], X: Tensor, task: Tensor, width: int) -> Sequence[Tensor]:
    """`fn` on blocks of rows small enough for the cache, when it takes `width` numbers a row."""
    count = round(len(X) / max(512, block(X, _BLOCK_ELEMENTS) // width))
    if count <= 1:
        return fn(X, task)
    parts = map(fn, inputs := X.chunk(count), task.chunk(count), strict=True)
    first = next(parts)
    if any(x.requires_grad for x in first):
        return [torch.cat(part, -1) for part in zip(first, *parts, strict=True)]
    # Small results, if kept, would pin the holes that large temporaries leave, and the heap would grow with each block.
    results = [x.new_empty(*x.shape[:-1], x.shape[-1] // len(inputs[0]) * len(X)) for x in first]
    places = zip(*(result.split(x.shape[-1], -1) for result, x in zip(results, first, strict=True)), strict=True)
    for own, part in zip(places, chain([first], parts), strict=True):
        torch._foreach_copy_(own, tuple(part))
    return results


class Particle(Protocol):
    """A Gaussian belief about f at one setting of the hyperparameters."""

    @property
    def prior(self) -> Prior: ...

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]: ...

    def covariance(self, X: Tensor, task: Tensor, *others: Tensor) -> Tensor: ...

    def draw_functions(self, count: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]: ...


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
    sampled: LatentFunction | None = None
    """f at the sampled u, where this one integrates over q(u)."""

    @property
    def num_tasks(self) -> int:
        return self.particles[0].prior.num_tasks

    def __call__(self, X: Any, task: Any = None) -> Any:
        """A `Latent` for a vector of tasks, (N,), and a `LatentMatrix` for a matrix of them, (N, C)."""
        X = as_inputs(X, width=self.width, like=self.particles[0].prior.terms[0].W)
        task = as_tasks(task, X, self.num_tasks, matrix=True)
        if task.dim() == 1:
            return self._latent(*self.marginals(X, task), X, task)
        X = X.repeat_interleave(task.shape[1], -2)
        mean, covariance = self.across(X, task)
        variance = covariance.diagonal(dim1=-2, dim2=-1).flatten(-2)
        return LatentMatrix(self._latent(mean, floored(variance).expand_as(mean), X, task.flatten()), covariance)

    def _latent(self, mean: Tensor, variance: Tensor, X: Tensor, task: Tensor) -> Latent:
        return Latent(mean, variance, [(None, self, X, task)], task, self.num_tasks, self.dtype)

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self._each(lambda particle, X: particle.marginals(X, task), X)
        return mean, floored(variance).expand_as(mean)

    def across(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """The means, (..., NC), and each row's covariance, (..., N, C, C), at X, (..., NC, D), and task, (N, C)."""

        def evaluate(particle: Any, X: Tensor) -> tuple[Tensor, Tensor]:
            X = X.unflatten(0, task.shape)
            if hasattr(particle, "across") and (X[:, :1] == X).all():
                return particle.across(X[:, 0], task)
            return _across_by_blocks(particle, X, task)

        mean, covariance = self._each(evaluate, X)
        return mean, covariance.unflatten(-1, (*task.shape, task.shape[1]))

    def _each(self, moments: Callable[[Particle, Tensor], tuple[Tensor, Tensor]], X: Tensor) -> tuple[Tensor, Tensor]:
        """The two flat `moments` of each particle, with the plates' shape on their left where they differ."""
        count = torch.Size(self.plates).numel()
        if X.dim() > 2 and math.prod(X.shape[:-2]) not in (1, count):
            raise ValueError(f"`X` has shape {tuple(X.shape)}. Pass a matrix, with a row for each input.")
        inputs = X.flatten(0, -3) if X.dim() > 2 else [X]
        if len(inputs) == len(self.particles) == 1:
            mean, spread = moments(self.particles[0], inputs[0])
        else:  # a particle's mean has a row for every particle if only X tells them apart
            each = [moments(self.particles[i % len(self.particles)], inputs[i % len(inputs)]) for i in range(count)]
            mean = torch.stack([m[i] if m.dim() > 1 else m for i, (m, _) in enumerate(each)])
            spread = torch.stack([v for _, v in each]).reshape(*self.plates, -1)
        return mean.reshape(*self.plates, -1) if mean.dim() > 1 else mean, spread

    def single(self) -> Particle:
        if torch.Size(self.plates).numel() > 1:
            raise ValueError("This needs one particle at a time. Call it without vectorised particles.")
        return self.particles[0]

    def draw_functions(self, count: int) -> Callable[..., Tensor]:
        """Draws whole functions. The result maps (X, task) to (count, N), and is differentiable in X."""
        like = self.single().prior.terms[0].W.new_zeros(1, self.width)
        starts = range(0, require_count(count, "count"), _SHARING)
        groups = [self.single().draw_functions(min(_SHARING, count - start), like) for start in starts]

        def evaluate(X: Any, task: Any = None) -> Tensor:
            X = as_inputs(X, width=self.width, like=like)
            task = as_tasks(task, X, self.num_tasks)
            return blocks(lambda *rows: [torch.cat([f(*rows) for f in groups])], X, task, FEATURES)[0]

        return evaluate


def _across_by_blocks(particle: Particle, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
    """`across` for any particle, and an input for each value, (N, C, D), from joint covariances of a few rows."""
    size, found = max(1, 256 // task.shape[1]), []
    for X_part, task_part in zip(X.split(size), task.split(size), strict=True):
        joint = particle.covariance(X_part.flatten(0, 1), task_part.flatten()).view(2 * task_part.shape)
        found.append(joint.diagonal(dim1=0, dim2=2).permute(2, 0, 1))
    return particle.marginals(X.flatten(0, 1), task.flatten())[0], torch.cat(found).flatten()
