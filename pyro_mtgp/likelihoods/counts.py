"""Counts."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid
lazy from scipy.special import betainc

from ..algebra.links import expected_log_sigmoid, expected_sigmoid
from ..algebra.quadrature import average, knee_rule, log_expectation
from ..checks import By, as_positive, as_tensor, holds, require_rows
from ..processes.latent import Latent
from .base import Likelihood, require_latent, shape_of

_LOG_MOST = 36.0
"""Draws stop at about this log mean, since torch counts them in 64-bit integers."""


def _incomplete_beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """By SciPy, since torch has none."""
    return torch.from_numpy(betainc(*(value.detach().cpu().numpy() for value in (a, b, x)))).to(x)


class _Counts(Likelihood):
    support: Any = constraints.nonnegative_integer

    def _remedy(self) -> str:
        return "Counts are whole numbers, zero or more."

    def _step(self, cdf: Callable[[Tensor], Tensor], knee: Tensor, width: Tensor) -> Tensor:
        """E[cdf(f)], where that falls from one to zero within about `width` of `knee`."""
        mean, stddev, knee, width = self._full(self.f.mean, self.f.stddev, knee, width.clamp(max=1))
        return average(lambda x: cdf(mean + stddev * x), knee_rule((knee - mean) / stddev, 2 * width / stddev, 6.0))

    def bracket(self) -> tuple[Tensor, Tensor, Tensor]:
        middle, high = self.given(self.f.mean), self.given(self.f.mean + self.f.stddev.clamp(max=1))
        guess, spread = self._full(middle.mean, middle.stddev + high.mean - middle.mean)
        return guess, spread, torch.ones_like(guess, dtype=torch.bool)


class Poisson(_Counts):
    """Counts with mean `exposure` · exp(f). `exposure` is one number, or one for each row."""

    def __init__(self, f: Latent, exposure: Any = 1.0) -> None:
        require_latent(f)
        self.offset = as_positive(exposure, "exposure", f.task, f.num_tasks, "row").log()
        super().__init__(f, shape_of(f.mean, self.offset))

    def given(self, f: Tensor) -> Any:
        return dist.Poisson((f + self.offset).clamp(max=_LOG_MOST).exp(), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return y * (self.f.mean + self.offset) - self.mean - (y + 1).lgamma()

    def log_predictive(self, y: Tensor) -> Tensor:
        moments = self._full(self.f.mean + self.offset, self.f.variance, y)[:2]
        return log_expectation(lambda f: y * f - f.exp(), *moments) - (y + 1).lgamma()

    @property
    def mean(self) -> Tensor:
        return (self.f.mean + self.offset + self.f.variance / 2).exp().expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self.mean + self.mean.square() * self.f.variance.expm1()

    def cdf(self, y: Tensor) -> Tensor:
        k = y.floor().clamp(min=0) + 1
        below = self._step(lambda f: k.igammac((f + self.offset).exp()), k.log() - self.offset, k.rsqrt())
        return below * (y >= 0)


class NegativeBinomial(Poisson):
    """Counts with mean μ = `exposure` · exp(f), and variance μ + μ² / `concentration`.

    `concentration` is one number, one for each task or one for each row, as the variance of `Gaussian` is.
    """

    def __init__(self, f: Latent, concentration: Any, exposure: Any = 1.0, *, by: By = None) -> None:
        super().__init__(f, exposure)
        self.concentration = as_positive(concentration, "concentration", f.task, f.num_tasks, by)
        self._shift = self.offset - self.concentration.log()  # from f to the log odds
        self._batch_shape = shape_of(f.mean, self._shift)

    def given(self, f: Tensor) -> Any:
        odds = (f + self.offset).clamp(max=_LOG_MOST) - self.concentration.log()
        return dist.NegativeBinomial(self.concentration, logits=odds, validate_args=False)

    def _log_ways(self, y: Tensor) -> Tensor:
        return (y + self.concentration).lgamma() - self.concentration.lgamma() - (y + 1).lgamma()

    def expected_log_prob(self, y: Tensor) -> Tensor:
        odds = self.f.mean + self._shift
        return self._log_ways(y) + y * odds + (y + self.concentration) * expected_log_sigmoid(-odds, self.f.variance)

    def log_predictive(self, y: Tensor) -> Tensor:
        total, moments = y + self.concentration, self._full(self.f.mean + self._shift, self.f.variance, y)[:2]
        return self._log_ways(y) + log_expectation(lambda odds: y * odds + total * logsigmoid(-odds), *moments)

    @property
    def variance(self) -> Tensor:
        return super().variance + self.mean.square() * self.f.variance.exp() / self.concentration

    def cdf(self, y: Tensor) -> Tensor:
        k, r = y.floor().clamp(min=0) + 1, self.concentration
        knee, width = k.log() - self.offset, (1 / k + 1 / r).sqrt()
        return self._step(lambda f: _incomplete_beta(r, k, (-f - self._shift).sigmoid()), knee, width) * (y >= 0)


class Binomial(_Counts):
    """Successes in `trials` trials, each with probability 1 / (1 + exp(-f)). `trials` is one number, or one a row."""

    def __init__(self, f: Latent, trials: Any) -> None:
        require_latent(f)
        self.trials = n = as_tensor(trials, "trials", f.mean)
        require_rows(n, "trials", f.shape[-1], constant=True)
        if not holds(constraints.nonnegative_integer.check(n)):
            raise ValueError("`trials` must hold whole numbers, zero or more.")
        self.support = constraints.integer_interval(0, n)
        super().__init__(f, shape_of(f.mean, n))

    def _remedy(self) -> str:
        return "Binomial takes numbers of successes, from 0 to `trials`, and not proportions."

    def given(self, f: Tensor) -> Any:
        return dist.Binomial(self.trials, logits=f, validate_args=False)

    def _log_ways(self, y: Tensor) -> Tensor:
        return (self.trials + 1).lgamma() - (y + 1).lgamma() - (self.trials - y + 1).lgamma()

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return self._log_ways(y) + y * self.f.mean + self.trials * expected_log_sigmoid(-self.f.mean, self.f.variance)

    def log_predictive(self, y: Tensor) -> Tensor:
        moments = self._full(self.f.mean, self.f.variance, y)[:2]
        return self._log_ways(y) + log_expectation(lambda f: y * f + self.trials * logsigmoid(-f), *moments)

    @property
    def mean(self) -> Tensor:
        return (self.trials * expected_sigmoid(self.f.mean, self.f.variance)).expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        mean, n = self.mean, self.trials

        def given(f: Tensor) -> Tensor:
            return n * f.sigmoid() * (-f).sigmoid() + (n * f.sigmoid() - mean).square()

        return self._step(given, torch.zeros_like(mean), torch.ones_like(mean))

    def cdf(self, y: Tensor) -> Tensor:
        k, rest = y.floor().clamp(min=0) + 1, (self.trials - y.floor()).clamp(min=1)
        below = self._step(
            lambda f: _incomplete_beta(rest, k, (-f).sigmoid()), (k / rest).log(), (1 / k + 1 / rest).sqrt()
        )
        return (below * (y >= 0)).where(y < self.trials, 1.0)
