"""The optimal q(u) under Gaussian noise, from each task's sums over its rows.

A task's own latent functions meet those of other tasks only through the shared ones. So they
are eliminated a task at a time, and the cost grows with the number of tasks, not with its cube.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..algebra.cached import cached_with_graph
from ..algebra.linalg import add_diagonal, half_log_det, log_normaliser, outer, whitener
from ..kernels.tasks import Term
from .conditional import Excess, coloured, prior_diagonal
from .prior import total

_CAUSE = "The noise is too small beside the kernel's variance. Give it a floor of about 1e-8 of that variance."


def _times(A: Tensor, x: Tensor) -> Tensor:
    """Each task's matrix, (T, n, n), times its vectors, (..., T, n)."""
    return torch.einsum("tij,...tj->...ti", A, x)


@dataclass(frozen=True, eq=False)
class _Factor:
    """A Gaussian with `precision` (WᵀW)⁻¹ and mean Wᵀ white."""

    precision: Tensor
    projection: Tensor
    W: Tensor
    white: Tensor

    @classmethod
    def given(cls, gram: Tensor, projection: Tensor) -> _Factor:
        """N(0, I), times a likelihood with precision `gram` and linear term `projection`."""
        W = whitener(precision := add_diagonal(gram, 1.0), "the precision of u", _CAUSE)
        return cls(precision, projection, W, (W @ projection[..., None])[..., 0])

    def log_normaliser(self) -> Tensor:
        return log_normaliser(self.precision, self.projection, self.W, self.white)


class Optimal:
    """Built from Σ aaᵀ / σ², (T, n, n), and Σ ra / σ², (T, n), where a stacks the Q terms' M whitened features."""

    def __init__(self, terms: list[Term], gram: Tensor, projection: Tensor) -> None:
        self.terms, self.gram, self.projection = terms, gram, projection
        T, Q = len(gram), len(terms)
        self.M = M = gram.shape[-1] // Q
        # (T, R, Q): each shared function's loadings, in the slot of its term.
        self.loadings = torch.cat(
            [t.W[..., None] * slot for t, slot in zip(terms, torch.eye(Q).to(gram), strict=True)], 1
        )
        self.own: _Factor | None = None
        self.shared: _Factor | None = None
        if any(t.own is not None for t in terms):
            scales = [gram.new_zeros(T) if t.own is None else t.own for t in terms]
            self.scale = torch.stack(scales, 1).repeat_interleave(M, 1)
            scaled = self.scale[..., None] * gram
            self.own = _Factor.given(scaled * self.scale[:, None], self.scale * projection)
        if R := self.loadings.shape[1]:
            if self.own:
                self.coupling = self.own.W @ scaled
                gram = gram - outer(self.coupling.mT)
                projection = projection - _times(self.coupling.mT, self.own.white)
            pairs = torch.einsum("trq,tsp->rstqp", self.loadings, self.loadings)
            gram = torch.einsum("rstqp,tqmpn->rmsn", pairs, gram.reshape(T, Q, M, Q, M))
            projection = torch.einsum("trq,tqm->rm", self.loadings, projection.reshape(T, Q, M))
            self.shared = _Factor.given(gram.reshape(R * M, R * M), projection.flatten())

    def log_normaliser(self) -> Tensor:
        """log N(r; 0, Qff + Σ) - log N(r; 0, Σ)."""
        return sum((f.log_normaliser() for f in (self.own, self.shared) if f), self.gram.new_zeros(()))

    def _mix(self, shared: Tensor) -> Tensor:
        """(..., RM) as each task sees it, (..., T, n)."""
        return torch.einsum("trq,...rm->...tqm", self.loadings, shared.unflatten(-1, (-1, self.M))).flatten(-2)

    def _assemble(self, shared: Tensor, own: Tensor) -> Tensor:
        """Back-substitutes white values, (..., RM) and (..., T, n), into v, (..., JM)."""
        if self.shared:
            shared = shared @ self.shared.W
        if self.own:
            own = _times(self.own.W.mT, own - _times(self.coupling, self._mix(shared)) if self.shared else own)
        pieces = []
        for q, (term, part) in enumerate(
            zip(self.terms, shared.split([t.rank * self.M for t in self.terms], -1), strict=True)
        ):
            pieces += [part] if term.own is None else [part, own[..., q * self.M : (q + 1) * self.M].flatten(-2)]
        return torch.cat(pieces, -1)

    @cached_with_graph
    def loc(self) -> Tensor:
        return self._assemble(*(f.white if f else self.gram.new_zeros(0) for f in (self.shared, self.own)))

    def colour(self, noise: Tensor) -> Tensor:
        T, shared, own = len(self.gram), [], []
        for term, part in zip(self.terms, noise.split([t.size * self.M for t in self.terms], -1), strict=True):
            shared.append(part[..., : term.rank * self.M])
            rest = part[..., term.rank * self.M :]
            own.append(rest.new_zeros(*rest.shape[:-1], T, self.M) if term.own is None else rest.unflatten(-1, (T, -1)))
        return self._assemble(torch.cat(shared, -1), torch.cat(own, -1))

    def log_det(self) -> Tensor:
        """Of the map that `colour` is."""
        return sum((half_log_det(f.W) for f in (self.own, self.shared) if f), self.gram.new_zeros(()))

    def spread(self, features: Sequence[Tensor], loadings: Tensor) -> Tensor:
        return outer(coloured(self, (loadings[..., None] * torch.stack(list(features), 1)[:, None]).flatten(2)))

    def excess(self, terms: list[Term]) -> list[Excess]:
        return [Excess(list(range(len(terms))), self.by_task() - prior_diagonal(terms, self.M).diag_embed())]

    def by_task(self) -> Tensor:
        """The covariance of the variables as each task mixes them, (T, n, n)."""
        parts = []
        own = self.scale[..., None] * self.own.W.mT if self.own else None
        if own is not None:
            parts.append(outer(own))
        if self.shared:
            root = self._mix(self.shared.W).permute(1, 2, 0)
            parts.append(outer(root if own is None else root - own @ self.coupling @ root))
        return total(parts)

    def block_precisions(self) -> Tensor:
        """Those of the best q(u) that has a block for each latent function, (J, M, M)."""
        grams = self.gram.unflatten(2, (-1, self.M)).unflatten(1, (-1, self.M))
        parts = [torch.tensordot(t.loadings.square().T, grams[:, q, :, q], 1) for q, t in enumerate(self.terms)]
        return add_diagonal(torch.cat(parts), 1.0)
