"""Gaussian noise whose variance is itself uncertain. Given that variance, f integrates out in closed form."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..algebra.links import expected_log1p_square
from ..algebra.quadrature import LOG_2PI, average, batches, knee_rule, log_expectation, log_integral
from ..checks import By, as_positive
from ..processes.latent import Latent
from ..processes.matrix import LatentMatrix, stack
from .base import Likelihood, require_latent, shape_of
from .gaussian import log_normal


class StudentT(Likelihood):
    """y = f + `scale` · t, where t has Student's distribution with `df` degrees of freedom.

    Each parameter is one number, one for each task or one for each row, as the variance of `Gaussian` is.
    """

    def __init__(self, f: Latent, df: Any, scale: Any, *, by: By = None) -> None:
        require_latent(f)
        self.df = as_positive(df, "df", f.task, f.num_tasks, by)
        self.scale = as_positive(scale, "scale", f.task, f.num_tasks, by)
        super().__init__(f, shape_of(f.mean, self.df, self.scale))

    def given(self, f: Tensor) -> Any:
        return dist.StudentT(self.df, f, self.scale, validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        unit, power = self.scale * self.df.sqrt(), (self.df + 1) / 2
        constant = power.lgamma() - (self.df / 2).lgamma() - (unit * math.sqrt(math.pi)).log()
        return constant - power * expected_log1p_square((y - self.f.mean) / unit, self.f.variance / unit.square())

    # The noise is Gaussian with variance scale² / exp(s), where exp(s) ~ Gamma(df / 2, df / 2).
    def _log_density(self, s: Tensor) -> Tensor:
        a = self.df / 2
        return a * (s - s.expm1()) + (a * a.log() - a - a.lgamma())

    def _variance_at(self, s: Tensor) -> Tensor:
        return self.f.variance + self.scale.square() * (-s).exp()

    def log_predictive(self, y: Tensor) -> Tensor:
        (gap,) = self._full(y - self.f.mean)
        return log_integral(lambda s: self._log_density(s) + log_normal(gap, self._variance_at(s)), gap)

    def cdf(self, y: Tensor) -> Tensor:
        (gap,), reach = self._full(y - self.f.mean), 32 / self.df + 8 / self.df.sqrt()
        nodes = (torch.lerp(-reach, reach.log1p(), share) for share in batches(torch.linspace(0, 1, 48), gap))
        rule = ((s, self._log_density(s).exp()) for s in nodes)
        return average(lambda s: torch.special.ndtr(gap * self._variance_at(s).rsqrt()), rule)

    def bracket(self) -> tuple[Tensor, Tensor, Tensor]:
        guess, spread = self._full(self.f.mean, self.f.stddev + self.scale)
        return guess, spread, torch.zeros_like(guess, dtype=torch.bool)

    @property
    def mean(self) -> Tensor:
        """The centre of y, which is its mean if `df` is above one."""
        return self.f.mean.expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        """Infinite unless `df` is above two."""
        return (self.f.variance + self.scale.square() * self.df / (self.df - 2).clamp(min=0)).expand(self.batch_shape)


class Heteroscedastic(Likelihood):
    """y = f + Gaussian noise of variance exp(`log_variance`), where both are latent values and may be correlated.

    They may also come as one argument, the values at an N x 2 matrix of tasks.
    """

    def __init__(self, f: Any, log_variance: Latent | None = None) -> None:
        require_latent(f, kind=LatentMatrix if log_variance is None else Latent)
        if log_variance is not None:
            require_latent(log_variance, "log_variance")
            f = stack([f, log_variance])
        if f.shape[-1] != 2:
            raise ValueError(f"`f` has {f.shape[-1]} columns, but needs two: the mean and the log variance.")
        (self._f, self._g), (self._f_variance, self._g_variance) = f.mean.unbind(-1), f.variance.unbind(-1)
        self._covariance = f.row_covariance[..., 0, 1]
        super().__init__(f, f.shape[:-1])

    def given(self, f: Tensor) -> Any:
        return dist.Normal(f[..., 0], (f[..., 1] / 2).exp(), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        # Weighting by exp(-g) moves the mean of f by -cov(f, g).
        misfit = (y - self._f + self._covariance).square() + self._f_variance
        return -0.5 * (misfit * (self._g_variance / 2 - self._g).exp() + self._g + LOG_2PI)

    def _moments_at(self, g: Tensor) -> tuple[Tensor, Tensor]:
        slope = self._covariance / self._g_variance
        return self._f + slope * (g - self._g), (self._f_variance - slope * self._covariance).clamp(min=0) + g.exp()

    def log_predictive(self, y: Tensor) -> Tensor:
        def given(g: Tensor) -> Tensor:
            mean, variance = self._moments_at(g)
            return log_normal(y - mean, variance)

        return log_expectation(given, *self._full(self._g, self._g_variance, y)[:2])

    def cdf(self, y: Tensor) -> Tensor:
        g, stddev, y = self._full(self._g, self._g_variance.sqrt(), y)

        def given(x: Tensor) -> Tensor:
            mean, variance = self._moments_at(g + stddev * x)
            return torch.special.ndtr((y - mean) * variance.rsqrt())

        knee = ((y - self._f).square() + self._f_variance).log()  # where the noise reaches y
        return average(given, knee_rule((knee - g) / stddev, 2 / stddev, 6.0))

    def bracket(self) -> tuple[Tensor, Tensor, Tensor]:
        guess, spread = self._full(self._f, (self._f_variance + self._g.exp()).sqrt())
        return guess, spread, torch.zeros_like(guess, dtype=torch.bool)

    @property
    def mean(self) -> Tensor:
        return self._f.expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return (self._f_variance + (self._g + self._g_variance / 2).exp()).expand(self.batch_shape)
