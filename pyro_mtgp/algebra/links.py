"""E[g(f)] for Gaussian f, for the few functions g of which the built-in likelihoods are made.

Each bends at a known place and is nearly a polynomial elsewhere. Gauss-Hermite nodes serve the rows
whose Gaussian is narrower than that bend, and the knee rule serves the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .memory import block
from .quadrature import NODES, average, gauss_hermite, knee_rule
from .recording import opaque

_BLOCK = 8192
_NARROW, _WIDE = 0.35, 0.6
"""The standard deviations, in widths of the bend, up to which 16 and 32 nodes are right to 3e-7."""


@dataclass(frozen=True)
class _Curve:
    value_and_slope: Callable[[Tensor], tuple[Tensor, Tensor]]
    singularity: complex
    """The one nearest to the real line, which says where the curve bends and how sharply."""

    @opaque("mean")
    def moments(self, mean: Tensor, variance: Tensor) -> Tensor:
        """E[g] and its derivatives in the mean and the variance, (3, N), from vectors."""
        if len(mean) <= (size := block(mean, _BLOCK)):
            return self._block(mean, variance.sqrt())
        parts = zip(mean.split(size), variance.sqrt().split(size), strict=True)
        return torch.cat([self._block(*part) for part in parts], 1)

    def _block(self, mean: Tensor, stddev: Tensor) -> Tensor:
        bend = self.singularity.imag
        if not mean.is_cpu:  # a GPU would sooner do every row than wait to hear which
            return self._wide(mean, stddev).where(stddev > _WIDE * bend, self._narrow(mean, stddev, NODES))
        if (stddev <= _NARROW * bend).all():
            return self._narrow(mean, stddev, NODES // 2)
        moments, wide = self._narrow(mean, stddev, NODES), stddev > _WIDE * bend
        return moments.masked_scatter(wide, self._wide(mean[wide], stddev[wide])) if wide.any() else moments

    def _narrow(self, mean: Tensor, stddev: Tensor, count: int) -> Tensor:
        x, weights = gauss_hermite(count, mean)
        value, slope = self.value_and_slope(torch.addr(mean, x, stddev))
        return torch.stack([weights @ value, weights @ slope, (0.5 * weights * x) @ slope / stddev])

    def _wide(self, mean: Tensor, stddev: Tensor) -> Tensor:
        def at(x: Tensor) -> Tensor:
            value, slope = self.value_and_slope(torch.addcmul(mean, stddev, x))
            return torch.stack([value, slope, slope * x / (2 * stddev)], -1)

        rule = knee_rule((self.singularity.real - mean) / stddev, self.singularity.imag / stddev)
        return average(at, rule).T

    def __call__(self, mean: Tensor, variance: Tensor) -> Tensor:
        return _Expectation.apply(self, *torch.broadcast_tensors(mean, variance))


class _Expectation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, curve: _Curve, mean: Tensor, variance: Tensor) -> Tensor:
        ctx.curve, moments = curve, curve.moments(mean.flatten(), variance.flatten())
        ctx.save_for_backward(mean, variance, moments)
        return moments[0].view_as(mean).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        mean, variance, moments = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the slopes' own graph
            moments = ctx.curve.moments(mean.flatten(), variance.flatten())
        return None, grad * moments[1].view_as(grad), grad * moments[2].view_as(grad)


def log_ndtr_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    """log Φ(x) and φ(x) / Φ(x), right in both tails."""
    # erfc is five times faster than log_ndtr, and as accurate until it underflows.
    if not torch.is_grad_enabled() and x.is_cpu and x.numel() and x.min() > -35:
        x = x * -math.sqrt(0.5)
        twice = x.erfc()
        density = x.square_().div_(-math.log(2)).clamp_(min=-1000.0).exp2_()
        return twice.log().sub_(math.log(2)), density.div_(twice).mul_(math.sqrt(2 / math.pi))
    slope = math.sqrt(2 / math.pi) / torch.special.erfcx(x.clamp(max=25) * -math.sqrt(0.5))
    return torch.special.log_ndtr(x), slope


def _log_sigmoid_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.nn.functional.logsigmoid(x), (-x).sigmoid()


def _sigmoid_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    value = x.sigmoid()
    return value, value * (1 - value)


def _log1p_square_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    square = x.square()
    return square.log1p(), 2 * x / (1 + square)


expected_log_ndtr = _Curve(log_ndtr_and_slope, 1.9 + 2.8j)
"""E[log Φ(f)], from the mean and variance of f."""
expected_log_sigmoid = _Curve(_log_sigmoid_and_slope, math.pi * 1j)
"""E[-log(1 + exp(-f))]."""
expected_log1p_square = _Curve(_log1p_square_and_slope, 1j)
"""E[log(1 + f²)]."""
expected_sigmoid = _Curve(_sigmoid_and_slope, math.pi * 1j)
"""E[1 / (1 + exp(-f))]."""
