"""q(u) = N(m, LLᵀ) over whitened inducing variables."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, constraints, transform_to

from ..algebra.cached import cached_with_graph
from ..algebra.grouped import moments
from ..algebra.linalg import half_log_det, outer, solve_lower
from ..algebra.natural import standard_kl
from ..algebra.quadrature import LOG_2PI
from ..kernels.tasks import Term, all_loadings
from .conditional import Conditional, Excess, prior_diagonal


class Factor(constraints.Constraint):
    """Marks a parameter as the L of a q(u), for `NaturalGradient` to find.

    `mean` names the matching m, and `overlap` counts the blocks that one row of data can touch.
    """

    event_dim = 2

    def __init__(self, mean: str, overlap: int) -> None:
        self.mean, self.overlap = mean, overlap

    def check(self, value: Tensor) -> Tensor:
        return constraints.lower_triangular.check(value)


class _LowerTriangle(Transform):
    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_triangular

    def _call(self, x: Tensor) -> Tensor:
        return x.tril()

    _inverse = _call


transform_to.register(Factor, lambda _: _LowerTriangle())


class _Cancelling:
    """A density that can be held constant at one value, where the ELBO both adds and subtracts it."""

    _memo: dict[str, Tensor]
    """Shared with the copies that plates make."""

    def _log_density(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        return self._memo["log_prob"] if value is self._memo.get("held") else self._log_density(value)

    @torch.no_grad()
    def hold(self, value: Tensor) -> Tensor:
        self._memo.update(held=value, log_prob=self._log_density(value))
        return self._memo["log_prob"]


class StandardNormal(_Cancelling, dist.Independent):
    """The prior of the whitened variables of `gp`. `given` is its f at zero, for each particle's hyperparameters."""

    def __init__(self, normal: Any, gp: Any, given: Sequence[Conditional]) -> None:
        super().__init__(normal, 1, validate_args=False)
        self.gp, self.given, self._memo = gp, given, {}

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> StandardNormal:
        other = StandardNormal(self.base_dist.expand(torch.Size(batch_shape) + self.event_shape), self.gp, self.given)
        other._memo = self._memo
        return other

    def _log_density(self, value: Tensor) -> Tensor:
        return _standard_density(value, self.batch_shape)


def _standard_density(x: Tensor, batch_shape: torch.Size) -> Tensor:
    density = -0.5 * (x.square().sum(-1) + x.shape[-1] * LOG_2PI)
    return density + density.new_zeros(batch_shape) if batch_shape else density


class WhitenedNormal(_Cancelling, dist.TorchDistribution):
    """N(m, LLᵀ) in K independent blocks: m is (K, n) and L is (K, n, n), and a draw is (Kn,).

    It has no registered KL divergence on purpose. `TraceMeanField_ELBO` would use one in place
    of the sampled terms that `SparseGP` has already cancelled.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, m: Tensor, L: Tensor, batch_shape: tuple[int, ...] = ()) -> None:
        self.m, self.L, self.loc, self._memo = m.view_as(m), L, m.flatten(), {}
        super().__init__(torch.Size(batch_shape), self.loc.shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> WhitenedNormal:
        other = WhitenedNormal(self.m, self.L, batch_shape)
        other._memo = self._memo
        return other

    def colour(self, noise: Tensor) -> Tensor:
        rows = noise.reshape(-1, *self.m.shape).transpose(0, 1)
        return rows.bmm(self.L.mT).transpose(0, 1).reshape(noise.shape)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        noise = self.loc.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        self._memo.update(noise=noise, drawn=self.loc + self.colour(noise))
        return self._memo["drawn"]

    def _log_density(self, value: Tensor) -> Tensor:
        if value is self._memo.get("drawn"):
            noise = self._memo["noise"]
        else:
            columns = (value - self.loc).reshape(-1, *self.m.shape).permute(1, 2, 0)
            noise = solve_lower(self.L, columns).permute(2, 0, 1).reshape(value.shape)
        return _standard_density(noise, self.batch_shape) - half_log_det(self.L)

    def kl(self) -> Tensor:
        return standard_kl(self.m, self.L)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.L.square().sum(-1).flatten().expand(self.shape())

    @property
    def scale_tril(self) -> Tensor:
        return torch.block_diag(*(self.L * self.L.diagonal(dim1=-2, dim2=-1).sign()[:, None]))

    @property
    def covariance_matrix(self) -> Tensor:
        return outer(self.scale_tril)

    def spread(self, features: Sequence[Tensor], loadings: Tensor) -> Tensor:
        if len(self.L) == len(features):
            one_group = loadings.new_zeros(len(loadings), dtype=torch.long)
            parts = zip(features, self.m.split(1), self._covariances.split(1), strict=True)
            variances = torch.stack([moments(A, m, S, one_group)[1] for A, m, S in parts], 1)
            return (loadings * variances.clamp(min=0)[:, None]) @ loadings.mT
        rows = self.L[0].chunk(len(features))
        return outer(loadings @ torch.stack([A @ part for A, part in zip(features, rows, strict=True)], 1))

    @cached_with_graph
    def _covariances(self) -> Tensor:
        return outer(self.L, lower=True)

    def excess(self, terms: list[Term], single: bool = False) -> list[Excess]:
        sizes = [term.size for term in terms]
        if len(self.L) == sum(sizes):
            excess = outer(self.L, -1.0, lower=True, single=single)
            return _block_excess(excess.split(sizes) if len(sizes) > 1 else (excess,), terms)
        if len(terms[0].W) * len(terms) ** 2 > sum(sizes) ** 2:  # far more tasks than latent functions
            slots = [q for q, size in enumerate(sizes) for _ in range(size)]
            return [Excess(slots, outer(self.L, -1.0, lower=True, single=single), all_loadings(terms))]
        M, rows = len(self.loc) // sum(sizes), self.L.reshape(sum(sizes), -1)
        mixed = [t.mix(rows[end - t.size : end]) for t, end in zip(terms, accumulate(sizes), strict=True)]
        roots = torch.stack(mixed, 1).reshape(-1, len(terms) * M, len(self.loc))
        return [Excess(list(range(len(terms))), outer(roots, -prior_diagonal(terms, M), single=single))]


def _block_excess(matrices: tuple[Tensor, ...], terms: list[Term]) -> list[Excess]:
    return [
        Excess([q], E, term.loadings)
        if term.size == 1
        else Excess([q], term.mix(E.flatten(1), power=2).unflatten(1, E.shape[1:]))
        for q, (term, E) in enumerate(zip(terms, matrices, strict=True))
    ]
