"""Quantiles from a cumulative distribution function."""

from collections.abc import Callable

import torch
from torch import Tensor


def quantile(
    cdf: Callable[[Tensor], Tensor], probability: Tensor | float, guess: Tensor, spread: Tensor, whole: Tensor
) -> Tensor:
    """The least y with cdf(y) ≥ probability for each element, among whole numbers where `whole` is true.

    It steps out from `guess` by `spread`, doubling until it has passed the answer, and then halves the gap.
    """
    spread = spread.ceil().clamp(min=1).where(whole, spread)
    y, step = guess.floor().where(whole, guess), spread
    low, high = torch.full_like(y, -torch.inf), torch.full_like(y, torch.inf)
    for _ in range(300):
        reached = cdf(y) >= probability
        low, high = low.where(reached, y), y.where(reached, high)
        middle = (low + high) / 2
        if ((high - low <= torch.where(whole, 1.0, 1e-8 * spread)) | (middle.isfinite() & (middle == high))).all():
            break
        y = torch.where(high.isinf(), low + step, torch.where(low.isinf(), high - step, middle))
        y, step = y.ceil().where(whole, y), 2 * step
    return high + 0.0  # not -0.0
