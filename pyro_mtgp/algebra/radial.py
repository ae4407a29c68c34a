"""Covariances that depend on scaled distance alone, with a hand-written adjoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import threshold_

Profile = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps r² to k(r) and its slope, -k'(r) / r."""


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """|aᵢ - bⱼ|², (N, M), for points near the origin. Equal points give exactly zero."""
    a2, b2 = a.square().sum(1, keepdim=True), b.square().sum(1, keepdim=True)
    extent = float(b2.detach().max()) if len(b) else 0.0
    if extent < 1e4:
        left = torch.cat([-2 * a, a2, torch.ones_like(a2)], 1)
        right = torch.cat([b, torch.ones_like(b2), b2], 1)
        return threshold_(left @ right.T, 4e-15 * extent, 0.0)
    # Beyond 100 lengthscales the product above rounds away the distance between neighbours.
    r2 = a.new_zeros(len(a), len(b))
    for column_a, column_b in zip(a.T, b.T, strict=True):
        difference = column_a[:, None] - column_b
        r2.addcmul_(difference, difference)
    return threshold_(r2, 1e-20, 0.0)


def _evaluate(a: Tensor, b: Tensor, lengthscale: Tensor, profile: Profile) -> tuple[Tensor, ...]:
    # Centring comes before scaling, so that a large offset costs no digits.
    centre = b.detach().mean(0)
    a, b = (a - centre) / lengthscale, (b - centre) / lengthscale
    return a, b, *profile(squared_distances(a, b))


class _Radial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile) -> Tensor:
        parts = _evaluate(a, b, lengthscale, profile)
        ctx.profile = profile
        ctx.save_for_backward(a, b, lengthscale, variance, *parts)
        return variance * parts[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, lengthscale, variance, *parts = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the parts' own graph
            parts = list(_evaluate(a, b, lengthscale, ctx.profile))
        a, b, correlation, slope = parts
        H, scale = grad * slope, variance / lengthscale
        rows, columns, Ha = H.sum(1), H.sum(0), (a.T @ H).T
        grad_a = scale * (H @ b - rows[:, None] * a) if ctx.needs_input_grad[0] else None
        grad_b = Ha - columns[:, None] * b
        spread = rows @ a.square() - (b * (Ha + grad_b)).sum(0)  # Σᵢⱼ Hᵢⱼ (aᵢ - bⱼ)²
        grad_variance = grad.reshape(-1) @ correlation.reshape(-1) if ctx.needs_input_grad[3] else None
        return grad_a, scale * grad_b, (scale * spread).sum_to_size(lengthscale.shape), grad_variance, None


def radial(a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile) -> Tensor:
    """variance · k(|aᵢ - bⱼ| / lengthscale), (N, M), for a of shape (N, D) and b of shape (M, D)."""
    return _Radial.apply(a, b, lengthscale, variance, profile)
