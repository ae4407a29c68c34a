"""A different likelihood for each task, at one site."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from ..processes.latent import Latent, along_rows, concatenated
from .base import Likelihood, require_latent


class Stitched(Likelihood):
    """Each of `parts` is some rows' indices and their likelihood. Together they hold each row once."""

    def __init__(self, parts: Sequence[tuple[Tensor, Likelihood]]) -> None:
        self.rows, self.parts = [rows for rows, _ in parts], [part for _, part in parts]
        self._order, self.opaque = torch.cat(self.rows).argsort(), any(part.opaque for part in self.parts)
        self.resolution = min(part.resolution for part in self.parts)
        lead = torch.broadcast_shapes(*(part.batch_shape[:-1] for part in self.parts))
        dist.TorchDistribution.__init__(self, lead + self._order.shape, validate_args=False)

    @cached_property
    def f(self) -> Latent:
        """All latent values, part after part."""
        return concatenated([part.f.flat for part in self.parts])

    @property
    def latent(self) -> Latent:
        if len(self.f.task) > len(self._order):
            raise ValueError("These tasks have different numbers of latent values. Predict one `task` at a time.")
        return self.f.at(self._order)

    @property
    def like(self) -> Tensor:
        return self._order

    def _joined(self, values: Sequence[Tensor]) -> Tensor:
        return along_rows(list(values), -1)[..., self._order]

    def _each(self, method: str, y: Tensor, *arguments: Any) -> Tensor:
        pairs = zip(self.parts, self.rows, strict=True)
        return self._joined([getattr(part, method)(y[..., rows], *arguments) for part, rows in pairs])

    def _moment(self, name: str) -> Tensor:
        values = [getattr(part, name) for part in self.parts]
        if any(value.shape != part.batch_shape for value, part in zip(values, self.parts, strict=True)):
            raise ValueError(f"A multiclass task's `{name}` has a column for each class. Predict that `task` alone.")
        return self._joined(values).expand(self.batch_shape)

    def observed(self, y: Any, name: str = "obs") -> Tensor:
        return self._each("observed", super().observed(y, name), name)

    def log_prob(self, y: Any) -> Tensor:
        log_prob = self._each("log_prob", super().observed(y))
        return log_prob + log_prob.new_zeros(self.batch_shape)

    def log_predictive(self, y: Tensor) -> Tensor:
        return self._each("log_predictive", y)

    def cdf(self, y: Tensor) -> Tensor:
        return self._each("cdf", y)

    def icdf(self, probability: Tensor) -> Tensor:
        return self._each("icdf", probability.expand(self.batch_shape))

    def bracket(self) -> Any:
        return tuple(map(self._joined, zip(*(part.bracket() for part in self.parts), strict=True)))

    @property
    def mean(self) -> Tensor:
        return self._moment("mean")

    @property
    def variance(self) -> Tensor:
        return self._moment("variance")

    def pointwise(self) -> Self:
        other = copy.copy(self)
        other.parts = [part.pointwise() for part in self.parts]
        other.__dict__.pop("f", None)
        return other

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        parts = (part.expand(self.batch_shape[:-1] + part.batch_shape[-1:]) for part in self.parts)
        return self._joined([part.sample(sample_shape).double() for part in parts])

    def sample_jointly(self, count: int) -> Tensor:
        draws = self.f.sample((count,)).split([len(part.f.flat.task) for part in self.parts], -1)
        pairs = zip(self.parts, draws, strict=True)
        return self._joined([part.given(f.reshape(count, *part.f.shape)).sample().double() for part, f in pairs])


class Mixed(Stitched):
    """A likelihood for each task: `Mixed(f, [Probit, Poisson, lambda f: Gaussian(f, 0.1)])`.

    Each of `likelihoods` is called with the latent values of its own task's rows.
    """

    def __init__(self, f: Latent, likelihoods: Sequence[Callable[[Latent], Likelihood]]) -> None:
        require_latent(f)
        if not isinstance(likelihoods, Sequence) or len(likelihoods) != f.num_tasks:
            raise ValueError(f"`likelihoods` must be a list with one for each of the {f.num_tasks} tasks.")
        each = [((f.task == task).nonzero()[:, 0], likelihood) for task, likelihood in enumerate(likelihoods)]
        parts = [(rows, likelihood(f.at(rows))) for rows, likelihood in each if len(rows)]
        if not all(isinstance(part, Likelihood) and not part.event_shape for _, part in parts):
            raise TypeError("Each of `likelihoods` must return a likelihood of one value a row, such as Probit(f).")
        super().__init__(parts)
