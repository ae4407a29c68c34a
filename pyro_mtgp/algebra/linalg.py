"""Factorisations, built from matrix products wherever they can be.

On a CPU a product runs several times faster than a triangular solve or a Cholesky factorisation
of the same size. So factors are kept as inverses, and large ones are found by halving.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_LEAF = 384
_SPLIT = 192
_WIDE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
OVERFLOW = "It holds NaN or infinity, so a hyperparameter has overflowed: give it a prior, or fix it."


def not_positive_definite(what: str, cause: str) -> RuntimeError:
    # Pyro's samplers count an error with this phrase as a divergence, and go on.
    return torch.linalg.LinAlgError(f"Cannot factorise {what}: the input is not positive-definite. {cause}")


def add_diagonal(K: Tensor, diagonal: Tensor | float) -> Tensor:
    """K + diag(diagonal), for K of shape (..., n, n)."""
    K = K.clone()
    K.diagonal(dim1=-2, dim2=-1).add_(diagonal)
    return K


def block_diagonal(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)


def solve_lower(L: Tensor, B: Tensor) -> Tensor:
    """L⁻¹B."""
    return torch.linalg.solve_triangular(L, B, upper=False)


def lower_root(A: Tensor) -> Tensor:
    """The lower Cholesky factor of AᵀA, without forming it."""
    L = torch.linalg.qr(A, mode="r").R.mT
    return L * L.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def correlated(K: Tensor, noise: Tensor) -> Tensor:
    """R noise, for some R with RRᵀ = K to ten digits. K may be singular, and is overwritten."""
    K.diagonal().mul_(1 + 1e-10)
    L, failed = try_factor(K)
    if not failed:
        return lower_product(L, noise)
    variances, directions = torch.linalg.eigh(K)
    return directions * variances.clamp(min=0).sqrt() @ noise


def half_log_det(L: Tensor) -> Tensor:
    """½ log det LLᵀ, summed over any leading dimensions."""
    return L.diagonal(dim1=-2, dim2=-1).abs().log().sum()


def _suits_onednn(A: Tensor, B: Tensor) -> bool:
    plain = A.dtype == torch.float32 and A.dim() == B.dim() == 2 and A.is_cpu and not torch.is_grad_enabled()
    return plain and A.numel() > 5000 and _WIDE_ONEDNN


def product(A: Tensor, B: Tensor) -> Tensor:
    """AB. In float32 on AMD's AVX-512, torch's oneDNN is twice as fast as its BLAS, which outweighs any structure."""
    return torch.ops.mkldnn._linear_pointwise(A, B.T, None, "none", [], "") if _suits_onednn(A, B) else A @ B


def strips(n: int, width: int) -> list[slice]:
    """range(n) in pieces of `width`, but for the first. BLAS likes multiples of 12, and there are at most 16 or so."""
    width = max(width, n // 384 * 48)
    return [slice(*ends) for ends in pairwise([0, *reversed(range(n, min(n - 1, width // 2), -width))])]


def lower_product(L: Tensor, B: Tensor, transpose: bool = False) -> Tensor:
    """LB or LᵀB for lower-triangular L, (n, n) or (G, n, n). Without a gradient, it may skip L's zero corner."""
    if B.dim() == 3 and B.shape[0] == 1 == math.prod(L.shape[:-2]):
        return lower_product(L if L.dim() == 2 else L[0], B[0], transpose)[None]
    if _suits_onednn(L, B):
        return product(L.T if transpose else L, B)
    if not L.is_cpu or L.shape[-1] < _SPLIT or torch.is_grad_enabled() or max(L.dim(), B.dim()) > 2:
        L = L.mT if transpose else L
        return L.expand(B.shape[0], -1, -1).bmm(B) if B.dim() == 3 else L @ B
    result = B.new_empty(B.shape) if B.stride(1) == 1 else B.new_empty(B.shape[::-1]).T
    for rows in strips(len(L), 96):
        if transpose:
            torch.mm(L[rows.start :, rows].T, B[rows.start :], out=result[rows])
        else:
            torch.mm(L[rows, : rows.stop], B[: rows.stop], out=result[rows])
    return result


def whitened(K: Tensor, W: Tensor) -> Tensor:
    """KWᵀ for lower-triangular W."""
    return product(K, W.T) if _suits_onednn(K, W) else lower_product(W, K.T).T


def add_symmetric_product(total: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """total += AᵀB for A and B of shape (N, n), where both sides are known to be symmetric."""
    N, n = A.shape
    if torch.is_grad_enabled() or N * n < 50_000 or not A.is_cpu:
        return total.addmm_(A.T, B)
    # BLAS shares a small result badly between threads, so for that the rows go as a batch of two halves.
    if (halved := n < 600) and N % 2:
        total.addr_(A[-1], B[-1])
        A, B = A[:-1], B[:-1]
    # torch has no syrk. Finding the lower triangle in strips, and mirroring it, saves up to half of the work.
    for rows in strips(n, 96):
        strip, left, right = total[rows, : rows.stop], A[:, rows], B[:, : rows.stop]
        if halved:
            strip.add_(left.unflatten(0, (2, -1)).mT.bmm(right.unflatten(0, (2, -1))).sum(0))
        else:
            strip.addmm_(left.T, right)
        if rows.start:
            total[: rows.start, rows] = strip[:, : rows.start].T
    return total


def try_factor(K: Tensor) -> tuple[Tensor, Tensor]:
    """L, where LLᵀ = K, and which matrices of (..., n, n) have none. Reads K's lower triangle."""
    U, failures = torch.linalg.cholesky_ex(K.mT, upper=True)  # LAPACK's layout, which spares a transposing copy
    return U.mT, failures > 0


def try_whitener(K: Tensor) -> tuple[Tensor, Tensor]:
    """L⁻¹, where LLᵀ = K, and which matrices of (n, n) or (G, n, n) have no such L. Reads K's lower triangle."""
    n, h = K.shape[-1], K.shape[-1] // 24 * 12
    if n <= _LEAF or not K.is_cpu:
        L, failed = try_factor(K)
        identity = torch.eye(n, dtype=K.dtype, device=K.device)
        return torch.linalg.solve_triangular(L.mT, identity, upper=True).mT, failed
    if K.dim() == 3:
        inverses, failures = zip(*map(try_whitener, K), strict=True)
        return inverses[0][None] if len(K) == 1 else torch.stack(inverses), torch.stack(failures)
    first, failed = try_whitener(K[:h, :h])
    corner = lower_product(first, K[h:, :h].T)  # of L, transposed
    second, failed_later = try_whitener(add_symmetric_product(K[h:, h:].clone(), corner, -corner))
    inverse = K.new_zeros(n, n)
    inverse[:h, :h], inverse[h:, h:] = first, second
    torch.neg(lower_product(second, lower_product(first, corner, True).T), out=inverse[h:, :h])
    return inverse, failed | failed_later


class _Whitener(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, K: Tensor, what: str, cause: str, jitter: float) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.share = jitter / max(1, K.shape[-1])
        inverse, failed = try_whitener(add_diagonal(K, ctx.share * K.trace() + 1e-100) if jitter else K)
        if failed.any():
            raise not_positive_definite(what, cause if K.isfinite().all() else OVERFLOW)
        ctx.save_for_backward(inverse)
        return inverse, K.new_zeros(()).expand_as(K)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, turn: Any) -> tuple[Tensor | None, None, None, None]:
        if grad is None and turn is None:
            return None, None, None, None
        (inverse,) = ctx.saved_tensors
        if grad is not None:
            own = lower_product(inverse, grad.mT).mT
            turn = own if turn is None else own + turn
        middle = turn.tril().add_(turn.tril(-1).mT).mul_(-0.5)
        # In float32, these two products would put an error of 2% of a minibatch's noise in some gradients.
        grad_K = lower_product(inverse, lower_product(inverse, middle, True).mT, True)
        if ctx.share:
            grad_K.diagonal().add_(ctx.share * grad_K.trace())
        return grad_K, None, None, None


def whitener(K: Tensor, what: str, cause: str, jitter: float = 0.0) -> Tensor:
    """L⁻¹, where LLᵀ = K, (n, n) or (G, n, n), or an error that names the matrix and the likely cause.

    `jitter` times the mean of a single matrix's diagonal is first added to that diagonal.
    """
    return whitener_and_turn(K, what, cause, jitter)[0]


def whitener_and_turn(K: Tensor, what: str, cause: str, jitter: float) -> tuple[Tensor, Tensor]:
    """L⁻¹, and its relative change, d(L⁻¹) L. That is zero, but a gradient may pass through it."""
    return _Whitener.apply(K, what, cause, jitter)


class _LogNormaliser(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, P: Tensor, b: Tensor, W: Tensor, white: Tensor) -> Tensor:
        ctx.save_for_backward(W, white)
        return half_log_det(W) + 0.5 * white.square().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        W, white = ctx.saved_tensors
        mean = white[..., None, :] @ W
        return (lower_product(W, W, True) + mean.mT * mean) * (-0.5 * grad), grad * mean[..., 0, :], None, None


def log_normaliser(P: Tensor, b: Tensor, W: Tensor, white: Tensor) -> Tensor:
    """½ bᵀP⁻¹b - ½ log det P, given P's whitener and `white` = Wb. Its gradient does not pass through those."""
    return _LogNormaliser.apply(P, b, W, white)


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, C: Tensor, shift: Tensor | float, lower: bool, single: bool) -> Tensor:
        ctx.lower = lower
        ctx.save_for_backward(C := C.float() if single else C)
        S = (lower_product(C, C.mT) if lower else C @ C.mT).double()
        S.diagonal(dim1=-2, dim2=-1).add_(shift)
        return S

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (C,) = ctx.saved_tensors
        both = (own := grad.to(C.dtype)) + own.mT
        grad_shift = grad.diagonal(dim1=-2, dim2=-1) if ctx.needs_input_grad[1] else None
        return lower_product(C, both, True).mT if ctx.lower else both @ C, grad_shift, None, None


def outer(C: Tensor, shift: Tensor | float = 0.0, lower: bool = False, single: bool = False) -> Tensor:
    """CCᵀ + diag(shift), with one product in its adjoint where autograd makes two. C may be `lower` triangular."""
    return _Outer.apply(C, shift, lower, single)


class _Congruence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, L: Tensor, S: Tensor) -> Tensor:
        LS = lower_product(L, S, True)
        ctx.save_for_backward(L, S, LS)
        return lower_product(L, LS.mT, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        L, S, LS = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the product's own graph
            LS = L.mT @ S
        grad = grad + grad.mT
        grad_L = LS.flatten(0, -2).T @ grad.flatten(0, -2) if ctx.needs_input_grad[0] else None
        return grad_L, lower_product(L, lower_product(L, grad).mT).mul_(0.5)


def congruence(L: Tensor, S: Tensor) -> Tensor:
    """LᵀSL for lower-triangular L, (n, n), and symmetric S, (..., n, n)."""
    return _Congruence.apply(L, S)
