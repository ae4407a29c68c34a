"""The one conditional behind SVI, MCMC and prediction: f given a belief about its inducing variables.

Each latent function j has u_j = Lz v_j, where Lz Lzᵀ = k(Z, Z) for its term's kernel and the
whitened v_j is N(0, I) under the prior. With A = k(X, Z) Lz⁻ᵀ and v ~ N(m, S), its values at X have
mean A m and covariance k(X, X) + A (S - I) Aᵀ. A sampled v is the case S = 0.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from ..algebra.cached import cached_with_graph
from ..algebra.grouped import Frame, joined, moments, row_dot
from ..algebra.linalg import add_symmetric_product, block_diagonal, congruence, solve_lower
from ..algebra.single import has_float32, in_single, rounding_is_slight
from ..kernels.tasks import Term, all_loadings
from .factors import Factors
from .function import blocks
from .prior import Prior, pick, total
from .sites import rows_sampled_from

Block = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps some rows' X and task to their mean, and to the change in their variance from the prior's."""


@dataclass(frozen=True)
class Excess:
    """The S - I of some terms' whitened variables, which are independent of the other terms'.

    It comes in k slots of M variables, and `terms` names the term of each slot. Without
    `loadings`, the slots are already mixed for each task, and `matrix` is (T, kM, kM). With
    `loadings`, (T, k), the slots are latent functions, and `matrix` is (1, kM, kM).
    """

    terms: list[int]
    matrix: Tensor
    loadings: Tensor | None = None
    frame: Frame | None = None

    def unwhitened(self, whiteners: list[Tensor]) -> Excess:
        """The same, for features k(X, Z) in place of A."""
        return replace(self, matrix=congruence(block_diagonal([whiteners[q] for q in self.terms]), self.matrix))

    def single(self, weights: Tensor, whiteners: list[Tensor], turns: Sequence[Tensor]) -> tuple[Excess, Tensor]:
        """The same and its `weights`, for features k(X, Z) in float32."""
        own = [[each[q] for q in self.terms] for each in (whiteners, turns)]
        weights, matrix, frame = in_single(weights, self.matrix, *own)
        return replace(self, matrix=matrix, frame=frame), weights

    def weights(self, terms: list[Term], v: Sequence[Tensor]) -> Tensor:
        """The slots' means, (T, kM) or (1, kM), from each term's, (J_q, M)."""
        if self.loadings is None:
            return joined([terms[q].mix(v[q]) for q in self.terms])
        return joined([v[q].reshape(1, -1) for q in sorted(set(self.terms))])

    def moments(self, features: Sequence[Tensor], weights: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """What these terms add to each row's mean and variance, (N,), given each term's features, (N, M)."""
        slots = [features[q] for q in self.terms]
        if self.loadings is not None:
            loadings = self.loadings.index_select(0, task).unbind(1)
            if len(slots) == 1:
                mean, variance = moments(slots[0], weights, self.matrix, task, self.frame)
                return loadings[0] * mean, loadings[0].square() * variance
            slots = [A * w[:, None].to(A.dtype) for A, w in zip(slots, loadings, strict=True)]
        return moments(joined(slots), weights, self.matrix, task, self.frame)


def prior_diagonal(terms: list[Term], M: int) -> Tensor:
    """The prior variances of each task's mixed whitened variables, (T, QM)."""
    return torch.stack([term.task_variance for term in terms], 1).repeat_interleave(M, 1)


class Belief(Protocol):
    """A Gaussian over the whitened variables of all J latent functions."""

    @property
    def loc(self) -> Tensor:
        """The mean, (JM,)."""

    def colour(self, noise: Tensor) -> Tensor:
        """R noise, for noise of shape (..., JM) and some R with RRᵀ = S."""

    def excess(self, terms: list[Term]) -> list[Excess]: ...

    def spread(self, features: Sequence[Tensor], loadings: Tensor) -> Tensor:
        """The covariance, (N, C, C), of `loadings`, (N, C, J), times each latent function's `features` · v."""


def dense_root(q: Belief) -> Tensor:
    """Rᵀ, (JM, JM)."""
    return q.colour(torch.eye(len(q.loc)).to(q.loc))


def coloured(q: Belief, design: Tensor) -> Tensor:
    """`design`, (..., JM), times R. `colour` is linear, so its adjoint multiplies by R from the right."""
    return torch.func.vjp(q.colour, torch.zeros_like(design))[1](design)[0]


def _add_product(total: Tensor, A: Tensor, B: Tensor) -> Tensor:
    return total.addmm_(A.T, B)


@dataclass(eq=False)
class Notes:
    """What inference may leave with a GP at its site, for the calls of f that follow."""

    features: list[tuple[Tensor, list[Tensor]]] = field(default_factory=list)
    """Some X, and A there, which need not be found again."""
    watch: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    """Sees each X and task, and may replace f's mean there, less the prior's, and its variance."""


@dataclass(frozen=True, eq=False)
class Conditional:
    prior: Prior
    factors: Factors
    v: Tensor  # (..., JM): sampled values, or the mean of q
    q: Belief | None = None
    notes: Notes = field(default_factory=Notes)

    @classmethod
    def of(cls, prior: Prior, jitter: float, v: Tensor, q: Belief | None = None) -> Conditional:
        return cls(prior, Factors(prior, jitter), v, q)

    @property
    def whiteners(self) -> list[Tensor]:
        return self.factors.whiteners

    def split(self, v: Tensor) -> Sequence[Tensor]:
        """(..., JM) as (..., J_q, M) for each term."""
        latent, sizes = v.unflatten(-1, (-1, len(self.prior.Z))), [term.size for term in self.prior.terms]
        return latent.split(sizes, -2) if len(sizes) > 1 else [latent]

    @cached_with_graph
    def _excess(self) -> list[Excess]:
        return [] if self.q is None else self.q.excess(self.prior.terms)

    def features(self, X: Tensor, whiten: bool = True) -> list[Tensor]:
        """A for each term, (N, M), or k(X, Z) itself."""
        if whiten and (known := self._known(X)):
            return known
        Kxz = [term.kernel.covariance(X, self.prior.Z) for term in self.prior.terms]
        return [K @ W.T for K, W in zip(Kxz, self.whiteners, strict=True)] if whiten else Kxz

    def _known(self, X: Tensor) -> list[Tensor] | None:
        return next((A for seen, A in self.notes.features if not X.requires_grad and seen.equal(X)), None)

    def _in_blocks(self, block: Block, X: Tensor, task: Tensor, width: int) -> Sequence[Tensor]:
        mean, spread = block(X, task) if self._known(X) else blocks(block, X, task, width)
        return self.notes.watch(X, task, mean, spread) if self.notes.watch else (mean, spread)

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, (..., N), and variance, (N,), of f at each row."""
        # Where X has a gradient, a loss may hold f's slope in X, and float32 has no second derivatives.
        population = rows_sampled_from() if has_float32(self.v) and not X.requires_grad else 0
        mean, variance = self._from_tape(X, task, population) or self._centred(X, task, population)
        return self.prior.shifted(mean, X, task), variance

    def _centred(self, X: Tensor, task: Tensor, population: int) -> tuple[Tensor, Tensor]:
        """`marginals` less the prior's mean. If the rows are a minibatch of a `population`, float32 may serve."""
        block, width = self._given_v() if self.q is None else self._given_q(len(X), population)
        mean, change = self._in_blocks(block, X, task, width)
        return mean, self.prior.variance(X, task) + change

    def _from_tape(self, X: Tensor, task: Tensor, population: int) -> Sequence[Tensor] | None:
        if self.notes.watch or not self.factors.may_be_spared:
            return None
        jitter, (values, prior_at) = self.factors.jitter, self.prior.flattened()
        family, belief = (None, [self.v]) if self.q is None else (type(self.q), [self.q.m, self.q.L])  # type: ignore

        def centred(X: Tensor, task: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
            prior, own = prior_at(tensors[: len(values)]), tensors[len(values) :]
            q = family(*own) if family else None
            return Conditional.of(prior, jitter, q.loc if q else own[0], q)._centred(X, task, population)

        return self.factors.replayed(population, centred, X, task, *values, *belief)

    def _given_v(self) -> tuple[Block, int]:
        terms = self.prior.terms
        weights = [term.mix(part) for term, part in zip(terms, self.split(self.v), strict=True)]

        def block(X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
            features = self.features(X)
            explained = [t.task_variance[task] * row_dot(A, A) for t, A in zip(terms, features, strict=True)]
            return pick(total([w @ A.T for w, A in zip(weights, features, strict=True)]), task), -total(explained)

        return block, len(terms) * len(self.prior.Z) + math.prod(weights[0].shape[:-1])

    def _given_q(self, rows: int, population: int) -> tuple[Block, int]:
        terms, v, single = self.prior.terms, self.split(self.v), self._single_will_do(rows, population)
        excess = self.q.excess(terms, single=True) if single else self._excess  # type: ignore
        # Lz⁻¹ goes on whichever side of k(X, Z) Lz⁻ᵀ (S - I) Lz⁻¹ k(Z, X) is smaller.
        whiten = rows < 2 * max(math.prod(e.matrix.shape[:2]) for e in excess)
        single = single and not whiten
        if not (whiten or single):
            v = [part @ W for part, W in zip(v, self.whiteners, strict=True)]
            excess = [e.unwhitened(self.whiteners) for e in excess]
        parts = [(e, e.weights(terms, v)) for e in excess]
        if single:
            parts = [e.single(weights, self.whiteners, self.factors.turns) for e, weights in parts]

        def block(X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
            features = [t.kernel.single(X, self.prior.Z) for t in terms] if single else self.features(X, whiten)
            means, variances = zip(*(e.moments(features, weights, task) for e, weights in parts), strict=True)
            return total(means), total(variances)

        larger = 4 if single else 1 if torch.is_grad_enabled() else 1.5  # where less is kept of a block
        return block, math.ceil(len(terms) * len(self.prior.Z) / larger)

    def _single_will_do(self, rows: int, population: int) -> bool:
        """Whether this is a large step on a minibatch, whose noise is far above the rounding of float32."""
        large = population > 0 and torch.is_grad_enabled() and rows * len(self.prior.Z) ** 2 > 4e6
        return large and hasattr(self.q, "L") and rounding_is_slight(self.whiteners, self.q.L, population)  # type: ignore

    def covariance(self, X: Tensor, task: Tensor, *others: Tensor) -> Tensor:
        """Between these rows and the X and task in `others`, or these again."""
        terms, add_product = self.prior.terms, _add_product if others else add_symmetric_product

        def side(X: Tensor, task: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
            features = self.features(X)
            if self.q is None:
                return task, features, X[:, :0]
            design = [(t.loadings[task, :, None] * A[:, None]).flatten(1) for t, A in zip(terms, features, strict=True)]
            return task, features, coloured(self.q, joined(design))

        left = side(X, task)
        (task, features, root), (task2, features2, root2) = left, side(*others) if others else left
        unexplained = [
            t.between(task, task2) * add_product(t.kernel.covariance(X, others[0] if others else X).clone(), A.T, -A2.T)
            for t, A, A2 in zip(terms, features, features2, strict=True)
        ]
        return add_product(total(unexplained), root.T, root2.T)

    def across(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """For C tasks at each input, (N, C): the means, (..., NC), and each row's covariance, flat, (NCC,)."""
        terms, v = self.prior.terms, self.split(self.v)
        loadings = all_loadings(terms)

        def block(X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
            pairs, W = list(zip(terms, self.features(X), strict=True)), loadings[task]
            latent = torch.cat([part @ A.T for part, (_, A) in zip(v, pairs, strict=True)], -2)
            left = [(t.kernel.diagonal(X) - row_dot(A, A)).clamp(min=0)[:, None].expand(-1, t.size) for t, A in pairs]
            covariance = (W * joined(left)[:, None]) @ W.mT
            if self.q is not None:
                covariance = covariance + self.q.spread([A for t, A in pairs for _ in range(t.size)], W)
            return torch.einsum("ncj,...jn->...nc", W, latent).flatten(-2), covariance.flatten()

        mean, covariance = self._in_blocks(block, X, task, self.v.shape[-1])
        return self.prior.shifted(mean, X.repeat_interleave(task.shape[1], 0), task.flatten()), covariance

    def draw(self, *shape: int) -> Tensor:
        """Draws of v, (*shape, JM)."""
        v = self.v.expand(*shape, *self.v.shape)
        return v if self.q is None else v + self.q.colour(torch.randn_like(v))

    def draw_functions(self, count: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Draws from the prior, each moved to pass through a draw of u (Wilson et al. 2020)."""
        prior = self.prior
        v, latent, weights = self.draw(count), prior.draw_latent(count, prior.Z), []
        for term, W, part, at_Z in zip(prior.terms, self.whiteners, self.split(v), latent(prior.Z), strict=True):
            jitter = (solve_lower(W, torch.eye(len(W)).to(W)).square().sum(1) - term.kernel.diagonal(prior.Z)).abs()
            weights.append((part - (at_Z + jitter.sqrt() * torch.randn_like(at_Z)) @ W.T) @ W)

        def function(X: Tensor, task: Tensor) -> Tensor:
            parts = zip(latent(X), weights, self.features(X, whiten=False), strict=True)
            return prior.mean(X, task) + prior.mix([drawn + w @ K.T for drawn, w, K in parts], task)

        return function

    def unwhiten(self, v: Tensor) -> Tensor:
        """u = Lz v, from (..., JM) to (..., J, M)."""
        return torch.cat(
            [solve_lower(W, part.mT).mT for part, W in zip(self.split(v), self.whiteners, strict=True)], -2
        )
