"""Factorisations and triangular solves."""

from typing import Any

import torch
from torch import Tensor


def not_positive_definite(what: str, cause: str) -> RuntimeError:
    # Pyro's samplers count an error with this phrase as a divergence, and go on.
    return torch.linalg.LinAlgError(f"Cannot factorise {what}: the input is not positive-definite. {cause}")


def cholesky(K: Tensor, what: str, cause: str) -> Tensor:
    """The lower factor of K, (..., n, n), or an error that names the matrix and the likely cause."""
    L, failures = torch.linalg.cholesky_ex(K)
    if not torch.jit.is_tracing() and failures.any():
        overflow = "It holds NaN or infinity, so a hyperparameter has overflowed: give it a prior, or fix it."
        raise not_positive_definite(what, cause if K.isfinite().all() else overflow)
    return L


def add_diagonal(K: Tensor, diagonal: Tensor | float) -> Tensor:
    """K + diag(diagonal), for K of shape (..., n, n)."""
    K = K.clone()
    K.diagonal(dim1=-2, dim2=-1).add_(diagonal)
    return K


def solve_lower(L: Tensor, B: Tensor) -> Tensor:
    """L⁻¹B."""
    return torch.linalg.solve_triangular(L, B, upper=False)


def solve_upper(L: Tensor, B: Tensor) -> Tensor:
    """L⁻ᵀB."""
    return torch.linalg.solve_triangular(L.mT, B, upper=True)


def congruence(L: Tensor, S: Tensor, transpose: bool = False) -> Tensor:
    """L⁻¹ S L⁻ᵀ, or L⁻ᵀ S L⁻¹, for symmetric S, (G, kM, kM), and the k diagonal blocks of L, (k, M, M)."""
    solve = solve_upper if transpose else solve_lower
    for _ in range(2):
        S = solve(L, S.mT.unflatten(-2, L.shape[:2])).flatten(-3, -2)
    return S


def half_log_det(L: Tensor) -> Tensor:
    """½ log det LLᵀ, summed over any leading dimensions."""
    return L.diagonal(dim1=-2, dim2=-1).abs().log().sum()


def symmetric_product(A: Tensor, B: Tensor) -> Tensor:
    """AᵀB for A and B of shape (N, n), where the result is known to be symmetric."""
    half = A.shape[1] // 2
    if half < 64:
        return A.T @ B
    # torch has no syrk. Mirroring one corner at each level saves up to half of the work.
    product = A.new_empty(A.shape[1], A.shape[1])
    product[:half, :half] = symmetric_product(A[:, :half], B[:, :half])
    product[half:, half:] = symmetric_product(A[:, half:], B[:, half:])
    product[half:, :half] = corner = A[:, half:].T @ B[:, :half]
    product[:half, half:] = corner.T
    return product


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, C: Tensor) -> Tensor:
        ctx.save_for_backward(C)
        return C @ C.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return (grad + grad.mT) @ ctx.saved_tensors[0]


def outer(C: Tensor) -> Tensor:
    """CCᵀ, with one product in its adjoint where autograd makes two."""
    return _Outer.apply(C)
