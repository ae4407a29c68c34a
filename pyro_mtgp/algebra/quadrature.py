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
    if not torch.is_grad_enabled() and x.numel() and x.min() > -35:
        x = x * -math.sqrt(0.5)
        twice = x.erfc()
        return twice.log().sub_(math.log(2)), x.square_().div_(-math.log(2)).exp2_().div_(twice).mul_(
            math.sqrt(2 / math.pi)
        )
    slope = math.sqrt(2 / math.pi) / torch.special.erfcx(x.clamp(max=25) * -math.sqrt(0.5))
    return torch.special.log_ndtr(x), slope


def _expected_log_ndtr(mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    nodes, weights = gauss_hermite(count, mean)
    stddev = variance.sqrt()
    value, slope = _log_ndtr_and_slope(torch.addcmul(mean[..., None], stddev[..., None], nodes))
    return value @ weights, slope @ weights, slope @ (0.5 * weights * nodes) / stddev


class _ExpectedLogNdtr(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, count: int) -> Tensor:
        value, *slopes = _expected_log_ndtr(mean, variance, count)
        ctx.count = count
        ctx.save_for_backward(mean, variance, *slopes)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        mean, variance, *slopes = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the slopes' own graph
            _, *slopes = _expected_log_ndtr(mean, variance, ctx.count)
        return grad * slopes[0], grad * slopes[1], None


def expected_log_ndtr(mean: Tensor, variance: Tensor, count: int) -> Tensor:
    """E[log Φ(f)] for f ~ N(mean, variance), with value and gradient right in both tails."""
    return _ExpectedLogNdtr.apply(mean, variance, count)
