"""The natural-gradient step on a Gaussian N(m, LLᵀ)."""

import torch
from torch import Tensor

from .linalg import add_diagonal


def natural_step(m: Tensor, L: Tensor, grad_m: Tensor, grad_L: Tensor, size: float) -> tuple[Tensor, Tensor]:
    """The change of m, (K, n), and the new L, (K, n, n), after a step of `size` down the gradient.

    With S = LLᵀ, the step is S⁻¹ += 2 size ∂/∂S and m -= size S_new ∂/∂m. It is taken as
    S_new⁻¹ = L⁻ᵀ(I + size H)L⁻¹ with H = 2 Lᵀ(∂/∂S)L, so that S is never formed or inverted.
    A block whose precision would not stay positive takes a shorter step.
    """
    lower = (L.mT @ grad_L).tril()
    # Reversed, so that the Cholesky factor V of I + size H = VᵀV comes out lower triangular.
    H = (lower + lower.tril(-1).mT).flip(-2, -1)
    sizes = m.new_full((len(m), 1, 1), size)
    V, failures = torch.linalg.cholesky_ex(add_diagonal(sizes * H, 1.0))
    if failures.any():
        # This size leaves at least half of the precision in every direction.
        safe = 0.5 / -torch.linalg.eigvalsh(H)[:, 0].clamp(max=-1e-12 * H.abs().amax((1, 2)))
        sizes = torch.where(failures > 0, safe.clamp(max=size), size)[:, None, None]
        V = torch.linalg.cholesky(add_diagonal(sizes * H, 1.0))
    L = torch.linalg.solve_triangular(V.mT.flip(-2, -1), L, upper=False, left=False)
    return -(sizes * (L @ (L.mT @ grad_m[..., None])))[..., 0], L
