"""A belief about f, brought up to date by a few fresh readings with Gaussian noise."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..algebra.dense import NOISE_TOO_SMALL
from ..algebra.linalg import add_diagonal, whitener
from .function import Particle, blocks
from .prior import Prior

MAX_READINGS = 10_000


@dataclass(frozen=True, eq=False)
class Updated:
    """With C the covariance `before`, f moves by C(·, X) (C(X, X) + Σ)⁻¹ times the readings' surprise."""

    before: Particle
    X: Tensor  # (n, D)
    task: Tensor  # (n,)
    noise: Tensor  # (n,)
    readings: Tensor  # (n,)
    W: Tensor  # (n, n): the whitener of C(X, X) + Σ
    surprise: Tensor  # (n,): whitened

    @classmethod
    def of(cls, before: Particle, X: Tensor, task: Tensor, noise: Tensor, readings: Tensor) -> Updated:
        if len(X) > MAX_READINGS:
            raise ValueError(f"`given` has {len(X):,} values, and the limit is {MAX_READINGS:,}. Refit, with `init`.")
        W = whitener(add_diagonal(before.covariance(X, task), noise), "the covariance of `given`", NOISE_TOO_SMALL)
        return cls(before, X, task, noise, readings, W, W @ (readings - before.marginals(X, task)[0]))

    @property
    def prior(self) -> Prior:
        return self.before.prior

    def _gain(self, X: Tensor, task: Tensor) -> Tensor:
        """(n, N)."""
        return self.W @ self.before.covariance(self.X, self.task, X, task)

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        def change(X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
            return self.surprise @ (gain := self._gain(X, task)), gain.square().sum(0)

        (mean, variance), (shift, explained) = self.before.marginals(X, task), blocks(change, X, task, 256)
        return mean + shift, variance - explained

    def covariance(self, X: Tensor, task: Tensor, *others: Tensor) -> Tensor:
        gain = self._gain(X, task)
        return self.before.covariance(X, task, *others) - gain.T @ (self._gain(*others) if others else gain)

    def draw_functions(self, count: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        drawn, noise = self.before.draw_functions(count, like), like.new_empty(count, len(self.noise)).normal_()
        error = (self.readings - drawn(self.X, self.task) - self.noise.sqrt() * noise) @ self.W.T
        return lambda X, task: drawn(X, task) + error @ self._gain(X, task)
