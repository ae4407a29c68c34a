"""A Gaussian with a dense covariance, which is built and differentiated in panels that stay in cache."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .deferred import Pullback, deferred
from .grouped import row_dot
from .linalg import half_log_det, lower_product, whitener
from .memory import block
from .quadrature import LOG_2PI

Panel = Callable[[slice, slice], Tensor]
"""Some rows and columns of a covariance."""

NOISE_TOO_SMALL = (
    "The noise is too small beside the kernel's variance, or the kernel is not positive definite. "
    "Give the noise a floor of about 1e-8 of that variance."
)


def _lower_panels(noise: Tensor) -> Iterator[tuple[slice, slice]]:
    for start in range(0, len(noise), height := block(noise, 256)):
        stop = min(len(noise), start + height)
        yield slice(start, stop), slice(stop)


def dense_whitener(panel: Panel, noise: Tensor) -> Tensor:
    """L⁻¹, where LLᵀ = K + diag(noise). Only the lower triangle of K is evaluated."""
    K = noise.new_zeros(len(noise), len(noise))
    for rows, columns in _lower_panels(noise):
        K[rows, columns] = panel(rows, columns)
    if torch.is_grad_enabled():
        K = K.tril() + K.tril(-1).T
    K.diagonal().add_(noise)
    return whitener(K, "the covariance of y", NOISE_TOO_SMALL)


def dense_solve(W: Tensor, R: Tensor) -> Tensor:
    """(K + diag(noise))⁻¹ applied to each row of R, (..., N), given its whitener."""
    return R @ W.T @ W


def dense_explained(W: Tensor, cross: Tensor) -> Tensor:
    """crossᵢ (K + diag(noise))⁻¹ crossᵢᵀ for each row of `cross`, (N*, N)."""
    return row_dot(white := lower_product(W, cross.T).T, white)


def _as_found(K: Tensor) -> Panel:
    return lambda _rows, _columns: K


def dense_log_density(
    panels: Callable[..., Panel], arguments: Sequence[Tensor], noise: Tensor, residual: Tensor
) -> Tensor:
    """log N(residual; 0, K + diag(noise)), where `panels(*arguments)` gives the pieces of K.

    Its gradient in K is ½(ααᵀ - K⁻¹), with α = K⁻¹ residual, so the factorisation is never differentiated.
    """
    whole = len(list(_lower_panels(noise))) == 1
    if whole:  # one panel is cheaper to keep than to find again
        panels, arguments = _as_found, [panels(*arguments)(slice(None), slice(None))]

    def evaluate(noise: Tensor, residual: Tensor, *arguments: Tensor) -> tuple[list[Tensor], Pullback]:
        W = dense_whitener(panels(*arguments), noise)
        white = W @ residual

        def pullback(grads: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
            alpha, scale, diagonal = white @ W, grads[0], []
            for rows, columns in _lower_panels(noise):
                below = W[rows.start :]
                # Entries left of the panel's diagonal square stand for their mirror images too.
                inverse = lower_product(W, W, True) if whole else below[:, rows].T @ below[:, columns]
                grad = inverse.addr_(alpha[rows], alpha[columns], beta=-1).mul_(scale)
                diagonal.append(grad[:, rows].mul_(0.5).diagonal().clone())
                if any(leaf.requires_grad for leaf in leaves[2:]):
                    with torch.enable_grad():
                        panels(*leaves[2:])(rows, columns).backward(grad)
            leaves[0].grad, leaves[1].grad = torch.cat(diagonal), -scale * alpha

        return [half_log_det(W) - 0.5 * (white @ white + len(W) * LOG_2PI)], pullback

    return deferred(evaluate, noise, residual, *arguments)[0]
