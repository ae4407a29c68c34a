"""Covariances that depend on scaled distance alone, with a hand-written adjoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Profile = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps r², which it may overwrite, to k(r) and its slope, -k'(r) / r."""


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """|aᵢ - bⱼ|², (N, M), for points near the origin. Equal points give exactly zero."""
    b2 = b.square().sum(1, keepdim=True)
    a2 = b2 if a is b else a.square().sum(1, keepdim=True)
    extent = b2.detach().amax() if len(b) else 0.0
    if extent < 1e4:
        left = torch.cat([-2 * a, a2, torch.ones_like(a2)], 1)
        right = torch.cat([b, torch.ones_like(b2), b2 - 4e-15 * extent], 1)  # less than rounding can add
        return (left @ right.T).clamp_(min=0.0)
    # Beyond 100 lengthscales the product above rounds away the distance between neighbours.
    r2 = a.new_zeros(len(a), len(b))
    for column_a, column_b in zip(a.T, b.T, strict=True):
        difference = column_a[:, None] - column_b
        r2.addcmul_(difference, difference)
    return torch.threshold_(r2, 1e-20, 0.0)


def _evaluate(
    a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile, single: bool = False
) -> tuple[Tensor, ...]:
    """The scaled inputs, the covariance and its slope."""
    # Centring comes before scaling, so that a large offset costs no digits.
    centre = b.detach().mean(0)
    scaled = (b - centre) / lengthscale
    a, b = scaled if a is b else (a - centre) / lengthscale, scaled
    if single and b.square().sum(1).amax() < 100:  # further out, float32 would round away short distances
        a, b = a.float(), b.float()
    if torch.is_grad_enabled():
        return a, b, *(variance * part for part in profile(squared_distances(a, b).clone()))
    k, slope = profile(squared_distances(a, b))
    return a, b, k.mul_(variance), slope if slope is k else slope.mul_(variance)


class _Radial(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile, single: bool
    ) -> Tensor:
        parts = _evaluate(a, b, lengthscale, variance, profile, single)
        ctx.profile = profile
        ctx.save_for_backward(a, b, lengthscale, variance, *parts)
        return parts[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, lengthscale, variance, *parts = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the parts' own graph
            parts = list(_evaluate(a, b, lengthscale, variance, ctx.profile))
        a, b, K, slope = parts
        H = slope * grad
        # One pass over H gives its sums against 1, a and a², over each column.
        sums = torch.cat([torch.ones_like(a[:, :1]), a, a.square()], 1).T @ H
        columns, Ha, Ha2 = sums.T.double().split([1, a.shape[1], a.shape[1]], 1)
        grad_a = (H @ b - H.sum(1, keepdim=True) * a) / lengthscale if ctx.needs_input_grad[0] else None
        pull = torch.addcmul(Ha, columns, b, value=-1)
        spread = torch.addcmul(Ha2, b, Ha + pull, value=-1).sum_to_size(lengthscale.shape)  # Σᵢⱼ Hᵢⱼ (aᵢ - bⱼ)²
        weight = columns.sum() if K.data_ptr() == slope.data_ptr() else grad.reshape(-1) @ K.reshape(-1)
        return grad_a, pull / lengthscale, spread / lengthscale, weight / variance, None, None


def radial(
    a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile, single: bool = False
) -> Tensor:
    """variance · k(|aᵢ - bⱼ| / lengthscale), (N, M), for a of shape (N, D) and b of shape (M, D).

    With `single`, it is in float32 if that costs few digits.
    """
    return _Radial.apply(a, b, lengthscale, variance, profile, single)
