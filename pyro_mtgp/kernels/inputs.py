"""The input kernels.

Every hyperparameter may be a value (learned from there), a distribution (a sample site) or
`fixed(value)`. `columns` picks the columns of X that a kernel reads.
"""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ..algebra.radial import GAUSSIAN, MATERN12, MATERN32, MATERN52, Profile, radial
from ..algebra.spectrum import fourier_features
from .base import Features, Kernel
from .hyper import hyper, shaped


class Linear(Kernel):
    """k(x, x') = Σ_d variance_d x_d x'_d. By default each column has its own variance."""

    per_column = ("variance",)
    variance: Tensor

    def __init__(self, variance: Any = None, *, columns: Any = None) -> None:
        super().__init__(columns, variance=hyper(variance, "variance"))

    def sized(self, width: int) -> Self:
        kernel, variance = super().sized(width), self.hypers["variance"]
        if variance.given or variance.shape:
            return kernel
        return kernel.replaced(variance=shaped(variance, "variance", (len(self.columns or range(width)),)))

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return self.select(a) @ (self.variance * self.select(b)).T

    def diagonal(self, a: Tensor) -> Tensor:
        return (self.variance * self.select(a).square()).sum(-1)

    def features(self, count: int, like: Tensor) -> Features:
        slopes = self.variance.sqrt() * like.new_empty(count, self.select(like).shape[1]).normal_()
        return lambda X: self.select(X) @ slopes.T


class Stationary(Kernel):
    """k(x, x') = variance · profile(r), where r is the Euclidean distance in lengthscales.

    `lengthscale` is one number, or one for each column.
    """

    per_column: tuple[str, ...] = ("lengthscale",)
    smoothness: float
    """Matérn's ν."""
    profile: Profile
    lengthscale: Tensor
    variance: Tensor

    def __init__(self, lengthscale: Any = None, variance: Any = None, *, columns: Any = None) -> None:
        super().__init__(
            columns, lengthscale=hyper(lengthscale, "lengthscale"), variance=hyper(variance, "variance", shape=())
        )

    def embed(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates in which distance is measured, and their lengthscales."""
        return self.select(X), self.lengthscale

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return radial(self.embed(a)[0], *self.embed(b), self.variance, self.profile)

    def single(self, a: Tensor, b: Tensor) -> Tensor:
        if type(self).covariance is not Stationary.covariance:
            return super().single(a, b)
        return radial(self.embed(a)[0], *self.embed(b), self.variance, self.profile, single=True).float()

    def diagonal(self, a: Tensor) -> Tensor:
        return self.variance.expand(len(a))

    def features(self, count: int, like: Tensor) -> Features:
        points, lengthscale = self.embed(like)
        phi, centre = fourier_features(count, self.smoothness, self.variance, points), points.detach().mean(0)
        return lambda X: phi((self.embed(X)[0] - centre) / lengthscale)


class SquaredExponential(Stationary):
    """variance · exp(-r² / 2)."""

    smoothness, profile = math.inf, GAUSSIAN


class Matern12(Stationary):
    """variance · exp(-r)."""

    smoothness, profile = 1 / 2, MATERN12


class Matern32(Stationary):
    """variance · (1 + √3 r) exp(-√3 r)."""

    smoothness, profile = 3 / 2, MATERN32


class Matern52(Stationary):
    """variance · (1 + √5 r + 5r² / 3) exp(-√5 r)."""

    smoothness, profile = 5 / 2, MATERN52


class Periodic(SquaredExponential):
    """variance · exp(-Σ_d sin²(π (x_d - x'_d) / period_d) / (2 lengthscale_d²)).

    `lengthscale` has no units. It is GPflow's, and half of scikit-learn's.
    """

    per_column = ("lengthscale", "period")
    period: Tensor

    def __init__(
        self, lengthscale: Any = None, variance: Any = None, *, period: Any = None, columns: Any = None
    ) -> None:
        super().__init__(lengthscale, variance, columns=columns)
        Kernel.__init__(self, columns, (), **self.hypers, period=hyper(period, "period"))

    def embed(self, X: Tensor) -> tuple[Tensor, Tensor]:
        # Points on a circle of diameter one lie |sin(half their angle)| apart.
        angle = 2 * math.pi / self.period * self.select(X).remainder(self.period)
        lengthscale = self.lengthscale.expand(angle.shape[1]).repeat(2)
        return torch.cat([angle.cos(), angle.sin()], 1) / 2, lengthscale
