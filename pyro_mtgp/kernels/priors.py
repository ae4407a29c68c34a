"""The weak priors that `MultitaskGP` puts on whatever the user leaves open."""

import copy
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Chi2, constraints

from ..algebra.quadrature import LOG_2PI
from .constraints import Scaled, above


class WeakPrior(dist.TorchDistribution):
    """Independent normals on the elements of an array, or if `positive`, on the logs of their excess over `floor`.

    A point estimate under it is the mode on that same scale. The mode of a wide log-normal
    itself lies far below its median, and would drag variances and lengthscales down with it.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, centre: Tensor, spread: Tensor | float, positive: bool, floor: float = 0.0) -> None:
        self.positive, self.floor, self.loc = positive, floor, (centre - floor).log() if positive else centre
        self.spread = torch.as_tensor(spread).to(centre).expand_as(centre)
        self._constant = -self.spread.log().sum() - 0.5 * LOG_2PI * centre.numel()
        element = above(floor) if positive else Scaled(centre, self.spread)
        self._support = constraints.independent(element, centre.dim())
        super().__init__(torch.Size(), centre.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Self:
        other = copy.copy(self)
        other._batch_shape = torch.Size(batch_shape)
        return other

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        x = self.loc + self.spread * self.loc.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        return self.floor + x.exp() if self.positive else x

    def _sum(self, x: Tensor) -> Tensor:
        return x.sum(tuple(range(-self.event_dim, 0))) if self.event_dim else x

    def _log(self, value: Tensor) -> Tensor:
        return (value - self.floor if self.floor else value).log()

    def log_jacobian(self, value: Tensor) -> Tensor | float:
        return self._sum(self._log(value)) if self.positive else 0.0

    def log_prob(self, value: Tensor) -> Tensor:
        x = self._log(value) if self.positive else value
        density = -0.5 * ((x - self.loc) / self.spread).square()
        return self._constant + self._sum(density - x if self.positive else density)


class LKJCholesky(dist.LKJCholesky):
    """Pyro's LKJ prior on a correlation factor, with draws that are right for three or more tasks."""

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        # Bartlett's factor of a Wishart matrix with 2 concentration + dim - 1 degrees of freedom.
        concentration = self.concentration.expand(torch.Size(sample_shape) + self.batch_shape)
        freedom = 2 * concentration[..., None] + torch.arange(self.dim - 1, -1, -1).to(concentration)
        below = freedom.new_empty(*freedom.shape, self.dim).normal_().tril(-1)
        factor = below + Chi2(freedom).sample().sqrt().diag_embed()
        return factor / factor.norm(dim=-1, keepdim=True)
