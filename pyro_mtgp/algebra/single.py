"""The batch-sized products of a minibatch step, in single precision.

Features k(X, Z) against Lz⁻ᵀ(S - I)Lz⁻¹ would square the condition number. So the features are whitened first,
by a constant copy of Lz⁻¹, and the gradient reaches Lz⁻¹ through the small matrices instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .grouped import Frame
from .linalg import block_diagonal, lower_product, product


class _Turned(torch.autograd.Function):
    """weights R and RᵀPR in single precision, where R is block diagonal and its value is I."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, P: Tensor, *turns: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weights := weights.float(), P := P.float())
        ctx.size = len(turns[0])
        return weights, P

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_weights: Tensor, grad_P: Tensor) -> tuple[Tensor, ...]:
        weights, P = ctx.saved_tensors
        blocks = zip(*(x.flatten(0, -2).split(ctx.size, 1) for x in (weights, grad_weights, P, grad_P)), strict=True)
        turns = [product(S.T, G).addmm_(w.T, b, beta=2).double() for w, b, S, G in blocks]
        return grad_weights.double(), grad_P.double(), *turns


def has_float32(like: Tensor) -> bool:
    """Whether products in float32 are faster there, and the user has not asked torch to round them further."""
    return like.is_cpu and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


@torch.no_grad()
def rounding_is_slight(whiteners: Sequence[Tensor], L: Tensor, rows: int) -> bool:
    """Whether float32 leaves every gradient's error well under 1% of a minibatch's noise, for q(u)'s factor L.

    The worst is that in Z, a small difference of large terms. Its share measures about 3e-4 / (gap · noise), both in
    units of the prior's spread: what each inducing variable adds to the others, and the noise that q(u) implies.
    """
    W = torch.stack(list(whiteners)) if len(whiteners) > 1 else whiteners[0][None]
    unit = W[:, 0, 0]
    gap = unit / W.square().sum(1).median(1).values.sqrt()
    noise = L.diagonal(dim1=1, dim2=2).abs().amin() * rows**0.5
    return bool(((gap * noise.clamp(max=10) > 0.1) & (unit.log().abs() < 14)).all())


def in_single(
    weights: Tensor, P: Tensor, whiteners: Sequence[Tensor], turns: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Frame]:
    """Arguments of `moments` for features that are not yet whitened, from `weights` and P for whitened ones."""
    weights, P = _Turned.apply(weights, P, *turns)
    with torch.no_grad():
        W = block_diagonal([W.float() for W in whiteners])
        return weights, P, Frame(W, weights @ W, lower_product(W, P, True).mT)
