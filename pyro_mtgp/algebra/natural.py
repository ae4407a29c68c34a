"""A Gaussian N(m, LLᵀ) in blocks: its divergence from N(0, I), and the natural-gradient step."""

from typing import Any

import torch
from torch import Tensor

from .linalg import half_log_det, lower_product, solve_lower, try_factor


class _StandardKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, m: Tensor, L: Tensor) -> Tensor:
        ctx.save_for_backward(m, L)
        return 0.5 * (m.square().sum() + torch.linalg.vector_norm(L).square() - m.numel()) - half_log_det(L)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        m, L = ctx.saved_tensors
        grad_L = grad * L
        grad_L.diagonal(dim1=1, dim2=2).addcdiv_(grad, L.diagonal(dim1=1, dim2=2), value=-1)
        return grad * m, grad_L


def standard_kl(m: Tensor, L: Tensor) -> Tensor:
    """KL(N(m, LLᵀ) ‖ N(0, I)), for m of shape (K, n) and L of shape (K, n, n)."""
    return _StandardKL.apply(m, L)


def natural_step(L: Tensor, grad_m: Tensor, grad_L: Tensor, size: Tensor | float) -> tuple[Tensor, Tensor]:
    """The change of m, (K, n), and the new L, (K, n, n), after a step of `size` down the gradient.

    With S = LLᵀ, the step is S⁻¹ += 2 size ∂/∂S and m -= size S_new ∂/∂m. It is taken as
    S_new⁻¹ = L⁻ᵀ(I + size H)L⁻¹ with H = 2 Lᵀ(∂/∂S)L, so that S is never formed or inverted.
    A block whose precision would not stay positive takes a shorter step.
    """
    # One triangle of H, reversed, so that the new L comes out lower triangular.
    H = lower_product(L, grad_L, True).flip(-2, -1).mT

    def attempt(sizes: Tensor) -> tuple[Tensor, Tensor]:
        precision = sizes * H
        precision.diagonal(dim1=-2, dim2=-1).add_(1.0)
        return try_factor(precision)

    sizes = L.new_zeros(len(L), 1, 1) + size
    root, failed = attempt(sizes)
    if failed.any():
        # This size leaves at least half of the precision in every direction.
        curvatures = torch.linalg.eigvalsh(H)
        safe = 0.5 / (1e-12 * curvatures[:, -1].abs() - curvatures[:, 0].clamp(max=0))
        sizes = safe[:, None, None].minimum(sizes / 2).where(failed[:, None, None], sizes)
        root, _ = attempt(sizes)
    L = solve_lower(root, L.flip(-1).mT).mT.flip(-1)
    return -(sizes * grad_m[:, None].bmm(L).bmm(L.mT))[:, 0], L
