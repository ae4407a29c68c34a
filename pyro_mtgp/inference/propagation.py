"""Expectation propagation under the FITC prior, Qff + diag(Kff - Qff) (Naish-Guzman and Holden 2007).

That diagonal is independent noise, so it joins the probit's own: p(y | h) = Φ(y (offset + h) / √(1 + unexplained)).
Each row's factor is replaced by a Gaussian site in h. All sites move at once, so a sweep is O(NM²).
"""

import math

import torch
from torch import Tensor

from ..algebra.links import log_ndtr_and_slope
from ..processes.conditional import dense_root
from .labelled import Labelled

MAX_SWEEPS = 200


def _sweep(rows: Labelled, precision: Tensor, shift: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log evidence at these sites, the sites that match moments, (2, N), and how far off they were."""
    q = rows.given(rows.gram(precision), shift)
    mean, variance = rows.moments(q)
    kept = 1 - precision * variance
    cavity_mean, cavity_variance = (mean - variance * shift) / kept, variance / kept
    scale = (1 + rows.unexplained + cavity_variance).sqrt()
    z = rows.sign * (rows.offset + cavity_mean) / scale
    log_tilted, ratio = log_ndtr_and_slope(z)
    exponent = 2 * shift * cavity_mean + shift.square() * cavity_variance - precision * cavity_mean.square()
    evidence = q.log_normaliser() + (log_tilted - 0.5 * (kept.log() + kept * exponent)).sum()
    with torch.no_grad():
        slope, curvature = rows.sign * ratio / scale, (ratio * (ratio + z)).clamp(0, 1) / scale.square()
        sites = torch.stack([curvature, slope + curvature * cavity_mean]) / (1 - curvature * cavity_variance)
        change = sites[0] - precision
        # In units of each marginal's own spread.
        gap = ((change * variance).square() + (sites[1] - shift - change * mean).square() * variance).sum().sqrt()
    return evidence, sites, gap


class ExpectationPropagation:
    """It keeps its sites between calls, so each new θ starts from the last one's."""

    name = "Expectation propagation"

    def __init__(self) -> None:
        self.sites: Tensor | None = None
        self.converged = False

    @torch.no_grad()
    def settle(self, rows: Labelled, tolerance: float) -> None:
        """Damped sweeps. The step halves whenever one leaves the sites further off."""
        sites = rows.offset.new_zeros(2, len(rows.sign)) if self.sites is None else self.sites
        step, last, self.sites = 0.9, math.inf, sites
        for _ in range(MAX_SWEEPS):
            _, matched, gap = _sweep(rows, *sites)
            self.converged = bool(gap < tolerance)
            if not gap.isfinite():
                return
            self.sites = sites
            if self.converged:
                return
            step, last = min(0.9, 1.1 * step) if gap < last else max(0.05, step / 2), float(gap)
            sites = sites.lerp(matched, step)

    def objective(self, rows: Labelled) -> Tensor:
        """It is stationary in settled sites, so its gradient in θ and Z needs none through the sweeps."""
        assert self.sites is not None
        return _sweep(rows, *self.sites)[0]

    def posterior(self, rows: Labelled) -> tuple[Tensor, Tensor]:
        """The mean of v, and R with RᵀR its covariance."""
        assert self.sites is not None
        q = rows.given(rows.gram(self.sites[0]), self.sites[1])
        return q.loc, dense_root(q)
