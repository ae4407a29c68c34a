"""Quantiles from a cumulative distribution function."""

from collections.abc import Callable

import torch
from torch import Tensor


def quantile(
    cdf: Callable[[Tensor], Tensor], probability: Tensor | float, guess: Tensor, spread: Tensor, whole: Tensor
) -> Tensor:
    """The least y with cdf(y) ≥ probability for each element, among whole numbers where `whole` is true.

    It steps out from `guess` by `spread`, doubling until it has passed the answer, and then halves the gap.
    On a normal scale most cdfs are nearly straight, so where y is continuous it first tries secants there.
    """
    spread = spread.ceil().clamp(min=1).where(whole, spread)
    y, step = guess.floor().where(whole, guess), spread
    low, high = torch.full_like(y, -torch.inf), torch.full_like(y, torch.inf)
    target, last = torch.special.ndtri(torch.as_tensor(probability, dtype=y.dtype, device=y.device)), None
    for i in range(300):
        reached, miss = (share := cdf(y)) >= probability, torch.special.ndtri(share) - target
        hit = ~whole & (miss.abs() < 1e-10)
        low, high = low.where(reached & ~hit, y), y.where(reached | hit, high)
        middle = (low + high) / 2
        if ((high - low <= torch.where(whole, 1.0, 1e-8 * spread)) | (middle.isfinite() & (middle == high))).all():
            break
        slope, last = (y - last[0]) / (miss - last[1]) if last else spread, (y, miss)
        secant = y - miss * slope
        y = torch.where(high.isinf(), low + step, torch.where(low.isinf(), high - step, middle))
        y = secant.where(~whole & (low < secant) & (secant < high) & (i < 10), y)
        y, step = y.ceil().where(whole, y), 2 * step
    return high + 0.0  # not -0.0
