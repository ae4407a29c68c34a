"""A Gaussian on a grid of T tasks by n inputs, with covariance C = B ⊗ K + I and m cells missing.

With B = U diag(λ) Uᵀ and K = V diag(γ) Vᵀ, C⁻¹ is diagonal in the basis U ⊗ V, with entries
D = 1 / (λγᵀ + 1). The observed cells o need only the missing cells' block of C⁻¹ besides:

    (C_oo)⁻¹ = C⁻¹ - C⁻¹_:m H C⁻¹_m:    with H = (C⁻¹_mm)⁻¹,    and    det C_oo = det C / det H.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .deferred import Pullback, deferred
from .dense import NOISE_TOO_SMALL
from .grouped import members
from .linalg import OVERFLOW, add_symmetric_product, half_log_det, lower_product, not_positive_definite, whitener
from .quadrature import LOG_2PI


def _spectrum(K: Tensor) -> tuple[Tensor, Tensor]:
    if not K.sum().isfinite():
        raise not_positive_definite("the covariance of y", OVERFLOW)
    values, vectors = torch.linalg.eigh(K)
    if values[0] < -1e-8 * values[-1]:
        raise not_positive_definite("the covariance of y", "The kernel is not positive definite.")
    return values.clamp(min=0), vectors


class Kronecker:
    """The factorisation. Grids are (..., T, n), with zeros in the cells that `missing`, (T, n), marks."""

    def __init__(self, B: Tensor, K: Tensor, missing: Tensor) -> None:
        (self.lam, self.U), (self.gamma, self.V) = _spectrum(B), _spectrum(K)
        self.D = 1 / (self.lam.outer(self.gamma) + 1)
        self.tasks, self.inputs = missing.nonzero().T
        self.Vm = self.V[self.inputs]
        corner = K.new_zeros(len(self.tasks), len(self.tasks))
        for rows, columns, right in self._by_task(self.D, lower=True):
            corner[rows, : rows.stop].addmm_(self.Vm[rows, columns], right.T)
        self.Wm = whitener(corner, "the covariance of y", NOISE_TOO_SMALL)  # H = WmᵀWm

    def _missing_rows(self) -> Iterator[tuple[int, slice]]:
        return ((t, slice(int(rows[0]), int(rows[-1]) + 1)) for t, rows in members(self.tasks))

    def _chunks(self) -> Iterator[slice]:
        """Ranges of K's eigenvectors for which a value at every missing cell stays in cache."""
        width = max(32, 2**18 // max(1, len(self.tasks)))
        return (slice(start, start + width) for start in range(0, len(self.V), width))

    def _by_task(self, spectrum: Tensor, lower: bool = False) -> Iterator[tuple[slice, slice, Tensor]]:
        """For each task t with missing cells, in chunks of k: Σ_j U[t, j] U[t_b, j] spectrum[j, k] V[i_b, k].

        b runs over the missing cells, or over those up to t's own if `lower`.
        """
        tasks = list(self._missing_rows())
        for columns in self._chunks():
            Vm, part = self.Vm[:, columns].contiguous(), spectrum[:, columns]
            for t, rows in tasks:
                end = rows.stop if lower else None
                yield rows, columns, ((self.U[t] * self.U) @ part).index_select(0, self.tasks[:end]).mul_(Vm[:end])

    def _solve_whole(self, Y: Tensor) -> Tensor:
        return self.U @ (self.D * (self.U.T @ Y @ self.V)) @ self.V.T

    def solve(self, Y: Tensor) -> Tensor:
        A = self._solve_whole(Y)
        if len(self.tasks) == 0:
            return A
        fill = torch.zeros_like(A)
        fill[..., self.tasks, self.inputs] = A[..., self.tasks, self.inputs] @ self.Wm.T @ self.Wm
        return A - self._solve_whole(fill)

    def quadratic(self, across: Tensor, along: Tensor, task: Tensor) -> Tensor:
        """cᵀ(C_oo)⁻¹c, (N,), for each c = across[taskᵢ] ⊗ alongᵢ, where `across` is (T, T) and `along` is (N, n)."""
        across, along = across @ self.U, along @ self.V
        result = ((across.square() @ self.D)[task] * along.square()).sum(1)
        for t, rows in members(task) if len(self.tasks) else ():
            at_missing = (((across[t] * self.U) @ self.D)[self.tasks] * self.Vm) @ along[rows].T
            result = result.index_add(0, rows, lower_product(self.Wm, at_missing).square().sum(0), alpha=-1)
        return result

    def half_log_det(self) -> Tensor:
        return -0.5 * self.D.log().sum() - half_log_det(self.Wm)

    def log_det_gradients(self) -> tuple[Tensor, Tensor]:
        """The gradients of log det C_oo in B and in K. No gap between eigenvalues is assumed."""
        across, along = self.D @ self.gamma, self.lam @ self.D
        if len(self.tasks) == 0:
            return (self.U * across) @ self.U.T, add_symmetric_product(
                self.V.new_zeros(self.V.shape), self.V.T, (self.V * along).T
            )
        H = self.Wm.T @ self.Wm
        across, along = across.diag() - self._missing_across(H), along.diag() - self._missing_along(H)
        return self.U @ across @ self.U.T, self.V @ along @ self.V.T

    def _missing_across(self, H: Tensor) -> Tensor:
        """Σ_k γ_k D_jk D_j'k Σ_ab H_ab U[t_a, j] U[t_b, j'] V[i_a, k] V[i_b, k], (T, T)."""
        total, tasks = torch.zeros_like(self.U), list(self._missing_rows())
        for columns in self._chunks():
            Vm, D = self.Vm[:, columns].contiguous(), self.D[:, columns].T
            pairs = Vm.new_zeros(len(total), len(total), Vm.shape[1])
            for t, rows in tasks:  # each pair of tasks once, and so half of each task's own square
                end = rows.stop
                pairs[t].index_add_(0, self.tasks[:end], (H[:end, rows] @ Vm[rows]).mul_(Vm[:end]))[t] /= 2
            rotated = self.U.T @ pairs.permute(2, 0, 1) @ self.U
            total += (rotated * (self.gamma[columns, None] * D)[:, :, None] * D[:, None]).sum(0)
        return total + total.T

    def _missing_along(self, H: Tensor) -> Tensor:
        """Σ_j λ_j D_jk D_jl Σ_ab H_ab U[t_a, j] U[t_b, j] V[i_a, k] V[i_b, l], (n, n).

        λ_j D_jk D_jl is the divided difference of D_j between γ_k and γ_l, which separates k from l.
        Where the two are too close for that, the derivative takes its place.
        """

        def weighted_by(spectrum: Tensor) -> Tensor:
            right = torch.empty_like(self.Vm)
            for rows, columns, part in self._by_task(spectrum):
                right[rows, columns] = H[rows] @ part
            return self.Vm.T @ right

        value, slope = weighted_by(self.D), weighted_by(self.lam[:, None] * self.D.square())
        gap = self.gamma[:, None] - self.gamma
        close = self.lam[-1] * gap.abs() <= 1e-5 * (1 + self.lam[-1] * (self.gamma[:, None] + self.gamma) / 2)
        return torch.where(close, (slope + slope.T) / 2, (value - value.T) / gap)


def kronecker_log_density(B: Tensor, K: Tensor, Y: Tensor, missing: Tensor) -> Tensor:
    """log N(Y; 0, B ⊗ K + I) over the cells that are not `missing`."""

    def evaluate(B: Tensor, K: Tensor, Y: Tensor) -> tuple[list[Tensor], Pullback]:
        if torch.is_grad_enabled():
            raise NotImplementedError("The Kronecker form has no second derivatives. Use GP(..., dense=True).")
        factors = Kronecker(B, K, missing)
        A = factors.solve(Y)

        def pullback(grads: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
            (across, along), half = factors.log_det_gradients(), grads[0] / 2
            leaves[0].grad = half * (A @ K @ A.T - across)
            leaves[1].grad = along.addmm_(A.T, B @ A, beta=-1).mul_(half)
            leaves[2].grad = -2 * half * A

        observed = Y.numel() - len(factors.tasks)
        return [-0.5 * ((A * Y).sum() + observed * LOG_2PI) - factors.half_log_det()], pullback

    return deferred(evaluate, B, K, Y)[0]
