"""Covariances that depend on scaled distance alone, with a hand-written adjoint."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LOG2_E = 1 / math.log(2)


class Profile(NamedTuple):
    """`curve` maps stretch · r², which it may overwrite, to k(r) and g(r), where -k'(r) / r = steepness · g(r).

    Rounding can leave r² just below zero. The constants stand apart since each would cost a pass over the matrix.
    """

    curve: Callable[[Tensor], tuple[Tensor, Tensor]]
    stretch: float
    steepness: float


def _halvings(like: Tensor) -> float:
    """How far a covariance may decay. Underflow is slow."""
    return 200.0 if like.dtype == torch.float64 else 40.0


def _over(x: Tensor) -> Tensor | None:
    """Where to put a result that may take the place of x, which is still in cache."""
    return None if torch.is_grad_enabled() else x


def _gaussian(power: Tensor) -> tuple[Tensor, Tensor]:
    k = power.clamp_(-_halvings(power), 0.0).exp2_()  # torch finds 2ˣ sooner than eˣ
    return k, k


def _root_and_decay(s2: Tensor) -> tuple[Tensor, Tensor]:
    """s and exp(-s)."""
    s2.clamp_(torch.finfo(s2.dtype).tiny ** 0.5, (_halvings(s2) / _LOG2_E) ** 2)
    s = torch.mul(inverse := s2.rsqrt(), s2, out=_over(inverse))  # sooner than torch's sqrt
    return s, (-_LOG2_E * s).exp2_()


def _matern12(r2: Tensor) -> tuple[Tensor, Tensor]:
    r, k = _root_and_decay(r2)
    return k, (k / r).masked_fill_(r2 < 1e-18, 0.0)  # the kink at r = 0 takes the mean of its two slopes


def _matern32(s2: Tensor) -> tuple[Tensor, Tensor]:
    s, decay = _root_and_decay(s2)
    return torch.addcmul(decay, s, decay, out=_over(s)), decay


def _matern52(s2: Tensor) -> tuple[Tensor, Tensor]:
    s, decay = _root_and_decay(s2)
    head = torch.addcmul(decay, s, decay, out=_over(s))
    return torch.addcmul(head, s2, decay, value=1 / 3, out=_over(s2)), head


GAUSSIAN = Profile(_gaussian, stretch=-_LOG2_E / 2, steepness=1)
MATERN12 = Profile(_matern12, stretch=1, steepness=1)
MATERN32 = Profile(_matern32, stretch=3, steepness=3)
MATERN52 = Profile(_matern52, stretch=5, steepness=5 / 3)


def _squared_distances(a: Tensor, b: Tensor, stretch: float, single: bool) -> tuple[Tensor, Tensor, Tensor]:
    """a, b and stretch · |aᵢ - bⱼ|², (N, M), for points near the origin. Equal points are not found to be apart."""
    b2 = b.square().sum(1, keepdim=True)
    extent = b2.detach().amax() if len(b) else 0.0
    single = single and bool(extent < 100)  # further out, float32 would round away short distances
    if single or extent < 1e4:
        right = torch.cat([-2 * b, torch.ones_like(b2), b2 - 4e-15 * extent], 1) * stretch  # less than rounding can add
        a2 = b2 if a is b else a.square().sum(1, keepdim=True)
        left = torch.cat([a, a2, torch.ones_like(a2)], 1)
        if single:
            left, right, b = left.float(), right.float(), b.float()
        return left[:, :-2], b, left @ right.T
    # Beyond 100 lengthscales the product above rounds away the distance between neighbours.
    r2 = a.new_zeros(len(a), len(b))
    for column_a, column_b in zip(a.T, b.T, strict=True):
        difference = column_a[:, None] - column_b
        r2.addcmul_(difference, difference, value=stretch)
    return a, b, r2


def _evaluate(
    a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile, single: bool = False
) -> tuple[Tensor, ...]:
    """The scaled inputs, the covariance, and g. Where g is k, it is the covariance itself, variance included."""
    # Centring comes before scaling, so that a large offset costs no digits.
    centre = b.detach().sum(0) / len(b)
    scaled = (b - centre) / lengthscale
    a, b, r2 = _squared_distances(scaled if a is b else (a - centre) / lengthscale, scaled, profile.stretch, single)
    k, g = profile.curve(r2)
    K = torch.mul(k, variance, out=_over(k))
    return a, b, K, K if g is k else g


class _Radial(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile, single: bool
    ) -> Tensor:
        parts = _evaluate(a, b, lengthscale, variance, profile, single)
        ctx.profile, ctx.gaussian = profile, parts[2] is parts[3]
        ctx.save_for_backward(a, b, lengthscale, variance, *parts)
        return parts[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, lengthscale, variance, *parts = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the parts' own graph
            parts = list(_evaluate(a, b, lengthscale, variance, ctx.profile))
        a, b, K, g = parts
        H, unit = g * grad, lengthscale if ctx.gaussian else lengthscale / (ctx.profile.steepness * variance)
        # One pass over H gives its sums against 1, a and a², over each column.
        sums = torch.cat([torch.ones_like(a[:, :1]), a, a.square()], 1).T @ H
        columns, Ha, Ha2 = sums.T.double().split([1, a.shape[1], a.shape[1]], 1)
        grad_a = (H @ b - H.sum(1, keepdim=True) * a) / unit if ctx.needs_input_grad[0] else None
        pull = torch.addcmul(Ha, columns, b, value=-1)
        spread = torch.addcmul(Ha2, b, Ha + pull, value=-1).sum_to_size(lengthscale.shape)  # Σᵢⱼ Hᵢⱼ (aᵢ - bⱼ)²
        weight = columns.sum() if ctx.gaussian else grad.reshape(-1) @ K.reshape(-1)
        return grad_a, pull / unit, spread / unit, weight / variance, None, None


def radial(
    a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor, profile: Profile, single: bool = False
) -> Tensor:
    """variance · k(|aᵢ - bⱼ| / lengthscale), (N, M), for a of shape (N, D) and b of shape (M, D).

    With `single`, it is in float32 if that costs few digits.
    """
    return _Radial.apply(a, b, lengthscale, variance, profile, single)
