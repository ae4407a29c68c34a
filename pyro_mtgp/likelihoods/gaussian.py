"""Gaussian noise, in closed form."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..algebra.quadrature import LOG_2PI
from ..checks import By, as_noise
from ..processes.function import LatentFunction
from ..processes.latent import Latent
from ..processes.updated import Updated
from .base import Likelihood, require_latent, shape_of


def log_normal(gap: Tensor, variance: Tensor) -> Tensor:
    return -0.5 * (gap.square() / variance + variance.log() + LOG_2PI)


class Gaussian(Likelihood):
    """y = f + noise, where the noise `variance` is one number, one for each task or one for each row.

    Its length tells which. Where the rows are as many as the tasks, say `by="row"` or `by="task"`.
    """

    def __init__(self, f: Latent, variance: Any, *, by: By = None) -> None:
        require_latent(f)
        self.noise = as_noise(variance, "variance", f.task, f.num_tasks, by)
        super().__init__(f, shape_of(f.mean, self.noise))

    def given(self, f: Tensor) -> Any:
        return dist.Normal(f, self.noise.sqrt(), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return -0.5 * (((y - self.f.mean).square() + self.f.variance) / self.noise + (self.noise.log() + LOG_2PI))

    def log_predictive(self, y: Tensor) -> Tensor:
        return log_normal(y - self.mean, self.variance)

    @property
    def mean(self) -> Tensor:
        return self.f.mean.expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return (self.f.variance + self.noise).expand(self.batch_shape)

    @property
    def covariance(self) -> Tensor:
        return self.f.covariance.diagonal_scatter(self.variance)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.special.ndtr((y - self.mean) / self.variance.sqrt())

    def updated(self, seen: Gaussian, y: Any) -> Gaussian:
        """This, once `seen`, at other rows of the same GP, is observed to be `y`."""
        if any(len(own.f.sources) > 1 or own.f.sources[0][0] is not None for own in (self, seen)):
            raise ValueError("`given` needs the values of one GP, and this site scales or adds them. Refit instead.")
        (_, f, X, task), (_, _, seen_X, seen_task) = self.f.sources[0], seen.f.sources[0]
        readings = seen.observed(y, "given") - seen.mean + f.marginals(seen_X, seen_task)[0]
        after = Updated.of(f.single(), seen_X, seen_task, seen.noise.expand_as(readings), readings)
        shift = self.f.mean - f.marginals(X, task)[0]
        return Gaussian(LatentFunction([after], f.width)(X, task) + shift, self.noise, by="row")

    def bracket(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.mean, self.variance.sqrt(), torch.zeros_like(self.mean, dtype=torch.bool)

    def icdf(self, probability: Tensor) -> Tensor:
        return self.mean + self.variance.sqrt() * torch.special.ndtri(probability)


class LogGaussian(Likelihood):
    """Positive y, whose logarithm follows `on_logs`."""

    support = constraints.positive

    def __init__(self, on_logs: Gaussian) -> None:
        self.on_logs = on_logs
        super().__init__(on_logs.f, on_logs.batch_shape)

    def pointwise(self) -> LogGaussian:
        return LogGaussian(self.on_logs.pointwise())

    def _remedy(self) -> str:
        return "A log transform needs positive values."

    def given(self, f: Tensor) -> Any:
        return dist.LogNormal(f, self.on_logs.noise.sqrt(), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return self.on_logs.expected_log_prob(y.log()) - y.log()

    def log_predictive(self, y: Tensor) -> Tensor:
        return self.on_logs.log_predictive(y.log()) - y.log()

    @property
    def mean(self) -> Tensor:
        return (self.on_logs.mean + self.on_logs.variance / 2).exp()

    @property
    def variance(self) -> Tensor:
        return self.on_logs.variance.expm1() * self.mean.square()

    @property
    def covariance(self) -> Tensor:
        return self.on_logs.covariance.expm1() * self.mean.outer(self.mean)

    def cdf(self, y: Tensor) -> Tensor:
        return self.on_logs.cdf(y.clamp(min=0).log())

    def bracket(self) -> tuple[Tensor, Tensor, Tensor]:
        guess, spread, whole = self.on_logs.bracket()
        return guess.exp(), guess.exp() * spread.clamp(max=1), whole

    def icdf(self, probability: Tensor) -> Tensor:
        return self.on_logs.icdf(probability).exp()
