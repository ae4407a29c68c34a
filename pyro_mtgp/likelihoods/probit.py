"""Binary labels."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..algebra.quadrature import expected_log_ndtr
from ..processes.latent import Latent
from .expected import Likelihood, require_latent


class Probit(Likelihood):
    """Labels 0 and 1, with p(y = 1 | f) = Φ(f)."""

    support = constraints.boolean

    def __init__(self, f: Latent) -> None:
        require_latent(f)
        super().__init__(f, f.shape)

    def _remedy(self) -> str:
        return "Probit takes labels 0 and 1. For labels -1 and 1, pass obs > 0."

    def given(self, f: Tensor) -> Any:
        return dist.Bernoulli(logits=torch.special.log_ndtr(f) - torch.special.log_ndtr(-f), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return expected_log_ndtr((2 * y - 1) * self.f.mean, self.f.variance, self.nodes)

    @property
    def _margin(self) -> Tensor:
        return (self.f.mean / (1 + self.f.variance).sqrt()).expand(self.batch_shape)

    def log_predictive(self, y: Tensor) -> Tensor:
        return torch.special.log_ndtr((2 * y - 1) * self._margin)

    @property
    def mean(self) -> Tensor:
        return torch.special.ndtr(self._margin)

    @property
    def variance(self) -> Tensor:
        return self.mean * torch.special.ndtr(-self._margin)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.where(y >= 1, 1.0, (y >= 0) * torch.special.ndtr(-self._margin))

    def icdf(self, probability: Tensor) -> Tensor:
        return (probability > torch.special.ndtr(-self._margin)).double()
