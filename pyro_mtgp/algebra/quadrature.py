"""Deterministic expectations under one-dimensional Gaussians."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

LOG_2PI = math.log(2 * math.pi)


@cache
def _hermite(count: int) -> np.ndarray:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return np.stack([nodes, weights / weights.sum()])


def gauss_hermite(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights, each (count,), for expectations under N(0, 1)."""
    nodes, weights = torch.from_numpy(_hermite(count)).to(like.device)
    return nodes, weights


def expectation(fn: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor, count: int) -> Tensor:
    """E[fn(f)] for f ~ N(mean, variance). `fn` gets the nodes along a new first dimension."""
    nodes, weights = gauss_hermite(count, mean)
    f = torch.addcmul(mean, variance.sqrt(), nodes.view(-1, *[1] * mean.dim()))
    return torch.tensordot(weights, fn(f).double(), 1)


def log_expectation(log_fn: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor) -> Tensor:
    """log E[exp log_fn(f)] for f ~ N(mean, variance), where the integrand may be narrow or far out.

    Finds the integrand's peak, then applies the trapezoid rule on a grid whose spacing grows
    in proportion to the distance from it, and so resolves every width at once.
    """

    def grid(end: float, count: int) -> Tensor:
        return torch.linspace(-end, end, count, dtype=mean.dtype, device=mean.device).view(-1, *[1] * mean.dim())

    def integrand(x: Tensor) -> Tensor:
        value = log_fn(mean + variance.sqrt() * x) - 0.5 * (x.square() + LOG_2PI)
        return value.nan_to_num(-math.inf, neginf=-math.inf)

    peak = torch.zeros_like(mean)
    for reach in (12.0 / 12**zoom for zoom in range(6)):
        x = peak + grid(reach, 25)
        peak = x.gather(0, integrand(x).argmax(0, keepdim=True))[0]
    t, finest = grid(12.5, 251), 1e-4
    log_width = (0.1 * finest * t.cosh()).log()
    return (integrand(peak + finest * t.sinh()) + log_width).logsumexp(0)


def _log_ndtr_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    # erfc is five times faster than log_ndtr, and as accurate until it underflows.
    if x.numel() and x.min() > -35:
        value = torch.special.erfc(x * -math.sqrt(0.5)).mul(0.5).log()
        return value, (-0.5 * (x.square() + LOG_2PI) - value).exp()
    slope = math.sqrt(2 / math.pi) / torch.special.erfcx(x.clamp(max=25) * -math.sqrt(0.5))
    return torch.special.log_ndtr(x), slope


class _LogNdtr(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        value, slope = _log_ndtr_and_slope(x)
        ctx.save_for_backward(x, slope)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, slope = ctx.saved_tensors
        return grad * (_log_ndtr_and_slope(x)[1] if torch.is_grad_enabled() else slope)


def log_ndtr(x: Tensor) -> Tensor:
    """log Φ(x), with value and gradient right in both tails."""
    return _LogNdtr.apply(x)
