"""A sampler's mass matrix, estimated from positions and gradients together (Seyboldt et al., nutpie).

For a Gaussian of covariance Σ, the gradient is Σ⁻¹x, so Σ cov(gradient) Σ = cov(x) for any cloud of points.
Solving that for Σ needs far fewer points than cov(x) alone does.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

CUTOFF = 1.5
"""A direction whose variance is within this factor of the diagonal's own is left to the diagonal."""


@dataclass(frozen=True, eq=False)
class Metric:
    """Σ = RRᵀ, where R = diag(scale) (I + directions diag(stretch - 1) directionsᵀ)."""

    scale: Array  # (d,)
    directions: Array  # (d, k), orthonormal
    stretch: Array  # (k,)

    @classmethod
    def diagonal(cls, scale: Array) -> Metric:
        return cls(scale, np.zeros((len(scale), 0)), np.zeros(0))

    @classmethod
    def estimate(cls, positions: Array, gradients: Array) -> Metric:
        """From n points, each (n, d)."""
        x, g = positions - positions.mean(0), gradients - gradients.mean(0)
        scale = np.sqrt((x.std(0) + 1e-100) / (g.std(0) + 1e-100))
        x, g = x / scale, g * scale
        basis = np.linalg.qr(np.concatenate([x, g]).T)[0]
        x, g = x @ basis, g @ basis
        ridge = (1e-4 * (x * x + g * g).sum() / basis.shape[1] + 1e-100) * np.eye(basis.shape[1])
        root = np.linalg.cholesky(g.T @ g + ridge)
        values, vectors = np.linalg.eigh(root.T @ (x.T @ x + ridge) @ root)
        directions, stretch, _ = np.linalg.svd(np.linalg.solve(root.T, vectors * np.abs(values) ** 0.25))
        kept = np.abs(2 * np.log(stretch)) > np.log(CUTOFF)
        return cls(scale, basis @ directions[:, kept], stretch[kept])

    def _stretched(self, x: Array, power: int = 1) -> Array:
        return x + (x @ self.directions * (self.stretch**power - 1)) @ self.directions.T

    def push(self, white: Array) -> Array:
        """R white, for (..., d)."""
        return self.scale * self._stretched(white)

    def pull(self, gradient: Array) -> Array:
        """Rᵀ gradient."""
        return self._stretched(self.scale * gradient)

    def whiten(self, x: Array) -> Array:
        """R⁻¹ x."""
        return self._stretched(x / self.scale, -1)
