"""Unordered labels, which have a latent value for each class. Only the differences between those matter."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import one_hot, pad

from ..algebra.cubature import expected_log_sum_exp, expected_softmax, orthant, root_of
from ..algebra.links import expected_log_sigmoid
from ..checks import as_tensor, holds, require_rows
from ..processes.matrix import LatentMatrix
from .base import require_latent, shape_of
from .classes import Classes, take

SOFTMAX_POINTS = 512
ORTHANT_POINTS = 128


class _Unordered(Classes):
    resolution = 3e-4

    def __init__(self, f: LatentMatrix, *parameters: Tensor) -> None:
        require_latent(f, kind=LatentMatrix)
        self.count = f.shape[-1]
        self.support = constraints.integer_interval(0, self.count - 1)
        super().__init__(f, shape_of(f.mean[..., 0], *parameters))

    def _leads(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, (..., N, C - 1), and its covariance's root, of f at class y less f at each other class."""
        y, others = y.long()[..., None], torch.arange(self.count - 1, device=y.device)
        contrast = (one_hot(y, self.count) - one_hot(others + (others >= y), self.count)).double()
        mean = (contrast @ self.f.mean[..., None])[..., 0]
        return mean, root_of(contrast @ self.f.row_covariance @ contrast.mT).expand(*mean.shape, -1)

    def log_predictive(self, y: Tensor) -> Tensor:
        return take(self.probabilities, y).log()

    @property
    def mean(self) -> Tensor:
        """The probability of each class, (..., N, C)."""
        return self.probabilities

    @property
    def variance(self) -> Tensor:
        return (p := self.probabilities) * (1 - p)


class Softmax(_Unordered):
    """Labels 0 to C - 1, with p(y | f) ∝ exp(f[y]), for the values of f at an N x C matrix of tasks."""

    def given(self, f: Tensor) -> Any:
        return dist.Categorical(logits=f, validate_args=False)

    def _relative(self) -> tuple[Tensor, Tensor]:
        """The mean, (..., N, C), and root, (..., N, C, C - 1), of f less its first element."""
        mean, root = self._leads(self.f.mean.new_zeros(()))
        return pad(-mean, (1, 0)), pad(root, (0, 0, 1, 0))

    def expected_log_prob(self, y: Tensor) -> Tensor:
        mean, root = self._relative()
        if self.count == 2:
            return expected_log_sigmoid((2 * y - 1) * mean[..., 1], root[..., 1, 0].square())
        return take(mean, y) - expected_log_sum_exp(mean, root, SOFTMAX_POINTS)

    @property
    def probabilities(self) -> Tensor:
        return expected_softmax(*self._relative(), SOFTMAX_POINTS).expand(*self.batch_shape, -1)


class RobustMax(_Unordered):
    """Labels 0 to C - 1: the class with the largest f, or with probability `epsilon` any of the others."""

    def __init__(self, f: LatentMatrix, epsilon: Any = 1e-3) -> None:
        self.epsilon = e = as_tensor(epsilon, "epsilon", f.mean)
        super().__init__(f, e[..., :1] if e.dim() else e)
        require_rows(e, "epsilon", f.shape[-2], constant=True)
        if not holds(~((e < 0) | (e > 1)) if e.requires_grad else (e > 0) & (e < 1)):
            raise ValueError("`epsilon` must lie between 0 and 1. It is the share of labels that are wrong.")

    def _blurred(self, largest: Tensor) -> Tensor:
        """Class probabilities, from those of having the largest f."""
        return largest * (1 - self.epsilon[..., None]) + (1 - largest) * self.epsilon[..., None] / (self.count - 1)

    def given(self, f: Tensor) -> Any:
        return dist.Categorical(self._blurred(one_hot(f.argmax(-1), self.count)), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        largest = orthant(*self._leads(y), ORTHANT_POINTS)
        return largest * (-self.epsilon).log1p() + (1 - largest) * (self.epsilon / (self.count - 1)).log()

    @property
    def probabilities(self) -> Tensor:
        largest = torch.stack([orthant(*self._leads(y), ORTHANT_POINTS) for y in torch.arange(self.count)], -1)
        return self._blurred(largest / largest.sum(-1, keepdim=True)).expand(*self.batch_shape, -1)
