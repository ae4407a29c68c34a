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
from .linalg import block_diagonal, lower_product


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
        turns = [torch.addmm(w.T @ b, S.T, G, alpha=2).double() for w, b, S, G in blocks]
        return grad_weights.double(), grad_P.double(), *turns


def in_single(
    weights: Tensor, P: Tensor, whiteners: Sequence[Tensor], turns: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Frame]:
    """The last arguments of `moments` for features that are not yet whitened, from `weights` and P for whitened ones."""
    weights, P = _Turned.apply(weights, P, *turns)
    with torch.no_grad():
        W = block_diagonal([W.float() for W in whiteners])
        return weights, P, Frame(W, weights @ W, lower_product(W, P, True).mT)
