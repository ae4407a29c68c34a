"""The natural-gradient step on a Gaussian N(m, LLᵀ)."""

import torch
from torch import Tensor

from .linalg import lower_product, try_whitener


def natural_step(L: Tensor, grad_m: Tensor, grad_L: Tensor, size: float) -> tuple[Tensor, Tensor]:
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
        return try_whitener(precision)

    sizes = L.new_full((len(L), 1, 1), size)
    root, failed = attempt(sizes)
    if failed.any():
        # This size leaves at least half of the precision in every direction.
        curvatures = torch.linalg.eigvalsh(H)
        safe = 0.5 / (1e-12 * curvatures[:, -1].abs() - curvatures[:, 0].clamp(max=0))
        sizes = torch.where(failed, safe.clamp(max=size / 2), size)[:, None, None]
        root, _ = attempt(sizes)
    L = lower_product(L, root.flip(-2, -1).mT)
    return -(sizes * ((grad_m[:, None] @ L) @ L.mT))[:, 0], L
