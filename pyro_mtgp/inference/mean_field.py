"""VarDTC with mean field (Hensman, Matthews and Ghahramani 2015, section 3).

Each label is the sign of g = f + N(0, 1). Titsias's bound integrates u out of the regression on g, and
q(g) is a product of truncated Gaussians. Row i's has the spread σᵢ of gᵢ given the others, and its
centre lies zᵢσᵢ inside the half-line that the label allows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..algebra.links import log_ndtr_and_slope
from ..processes.conditional import dense_root
from .labelled import Labelled

MAX_STEPS = 100


@dataclass(frozen=True, eq=False)
class _Regression:
    """What the regression on g does not owe to g's values."""

    rows: Labelled
    gram: Tensor
    leverage: Tensor  # (N,): the variance of each h
    spread: Tensor  # (N,): σ

    @classmethod
    def on(cls, rows: Labelled) -> _Regression:
        gram = rows.gram(torch.ones_like(rows.sign))
        leverage = rows.moments(rows.given(gram, torch.zeros_like(rows.sign)))[1]
        return cls(rows, gram, leverage, (1 - leverage).rsqrt())

    def moments(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of each g less its offset, and its variance."""
        ratio = log_ndtr_and_slope(z)[1]
        variance = self.spread.square() * (1 - ratio * (ratio + z)).clamp(min=1e-12)
        return self.rows.sign * self.spread * (z + ratio) - self.rows.offset, variance

    def bound(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The bound, and its gradient in the means of g."""
        (log_mass, ratio), residual = log_ndtr_and_slope(z), self.moments(z)[0]
        q = self.rows.given(self.gram, residual)
        each = log_mass + self.spread.log() + 0.5 * (ratio.square() - residual.square() - self.rows.unexplained)
        with torch.no_grad():
            gradient = self.rows.sign * ratio / self.spread - residual + self.rows.mean(q)
        return q.log_normaliser() + each.sum(), gradient


class MeanField:
    """It keeps q(g) between calls, so each new θ starts from the last one's."""

    name = "Mean field"

    def __init__(self) -> None:
        self.z: Tensor | None = None
        self.converged = False

    @torch.no_grad()
    def settle(self, rows: Labelled, tolerance: float) -> None:
        """Newton's method, since the bound is concave in the means of g. Updating them in turn takes far longer."""
        regression = _Regression.on(rows)
        self.z = z = torch.zeros_like(rows.sign) if self.z is None else self.z
        value, gradient = regression.bound(z)
        for _ in range(MAX_STEPS):
            variance = regression.moments(z)[1]
            diagonal = regression.leverage + 1 / variance  # the Hessian is this less a matrix of low rank
            step = (gradient + rows.mean(rows.given(rows.gram(1 - 1 / diagonal), gradient / diagonal))) / diagonal
            self.converged = bool(step @ gradient < tolerance**2)
            if self.converged:
                return
            step = rows.sign * regression.spread * step / variance
            for _ in range(30):
                trial = regression.bound(z + step)
                if trial[0] >= value - 1e-12 * value.abs():
                    break
                step = step / 2
            else:
                return
            self.z, (value, gradient) = (z := z + step), trial

    def objective(self, rows: Labelled) -> Tensor:
        """It is stationary in a settled q(g), so its gradient in θ and Z needs none through Newton's steps."""
        assert self.z is not None
        return _Regression.on(rows).bound(self.z)[0]

    def posterior(self, rows: Labelled) -> tuple[Tensor, Tensor]:
        """The mean of v, and R with RᵀR its covariance: S + S Aᵀ var(g) A S, where S is that for a known g."""
        assert self.z is not None
        regression = _Regression.on(rows)
        residual, variance = regression.moments(self.z)
        q, wider = rows.given(regression.gram, residual), rows.given(rows.gram(1 + variance), residual)
        root = dense_root(q)
        return q.loc, torch.linalg.solve(dense_root(wider).T, root.T @ root)
