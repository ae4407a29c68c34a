"""The sparse GP with Gaussian noise, whose optimal q(u) is built in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..algebra.grouped import joined
from ..algebra.linalg import block_diagonal
from ..algebra.quadrature import LOG_2PI
from ..algebra.shards import summed
from ..algebra.summary import summarise
from ..checks import holds
from ..kernels.base import Kernel
from ..kernels.hyper import flatten
from ..kernels.tasks import MultitaskKernel
from .conditional import Conditional, prior_diagonal
from .factors import Factors
from .induced import JITTER, MAX_FACTOR_ELEMENTS, InducedFunction, InducedProcess, require_factor_fits
from .marginal import JointProcess, Rows
from .optimal import Optimal
from .prior import Prior


def _factor_sizes(process: InducedProcess) -> list[tuple[int, int]]:
    """How many matrices, and of what size, the tasks' own latent functions need, and the shared ones."""
    layout, M = process.layout, process.M
    return [(process.num_tasks, len(layout) * M), (1, sum(term.rank for term in layout) * M)]


def collapsed_cost(process: InducedProcess, rows: int) -> tuple[float, float]:
    """About how many operations the sums over rows take, with their gradient, and how many the optimal q(u) does."""
    (tasks, n), (_, shared) = _factor_sizes(process)
    return rows * n * (4 * n + 400), 25 * tasks * n**3 + 8 * shared**3


class CollapsedGP(InducedProcess, JointProcess):
    """Titsias's (2009) bound, log N(y; μ, Qff + Σ) - ½ Σᵢ (Kff - Qff)ᵢᵢ / σᵢ², used as `GP` is.

    `tighter=True` takes log(1 + x) of each term x in that sum (Titsias 2025; Bui et al. 2025). The
    optimal q(u) is the same for both. The other arguments are `SparseGP`'s.
    """

    def __init__(
        self,
        name: str,
        kernel: Kernel | MultitaskKernel,
        inducing: Any,
        *,
        mean: Any = None,
        jitter: float = JITTER,
        tighter: bool = False,
    ) -> None:
        super().__init__(name, kernel, inducing, mean=mean, jitter=jitter)
        self.tighter = tighter
        for blocks, size in _factor_sizes(self):
            require_factor_fits(blocks, size, "Use fewer `inducing` inputs, or SparseGP.")

    @staticmethod
    def fits(process: InducedProcess) -> bool:
        """Whether a collapsed GP with the kernel and inducing inputs of `process` is within the size limit."""
        return all(blocks * size**2 <= MAX_FACTOR_ELEMENTS for blocks, size in _factor_sizes(process))

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.jitter, self.tighter

    def cost(self, prior: Prior, rows: Rows) -> float:
        return sum(collapsed_cost(self, len(rows.task)))

    def _optimal(self, prior: Prior, rows: Rows, residual: Tensor, tighter: bool) -> tuple[Factors, Optimal, Tensor]:
        """Lz⁻¹ for each term, the optimal q(u), and the sum over rows that the bound subtracts half of."""
        terms, factors, weight = prior.terms, Factors(prior, self.jitter), 1 / rows.noise
        signal = weight * prior.variance(rows.X, rows.task)
        # Whitening the sums costs M³ rather than NM², but magnifies their rounding by 1 / jitter.
        late = not tighter and len(weight) > self.num_tasks * self.M and holds(signal.sum() < 1e13 * self.jitter)
        values, rebuild = flatten([term.kernel for term in terms])

        def features(Z: Tensor, *tensors: Tensor) -> Callable[[Tensor], Tensor]:
            kernels, early = rebuild(tensors[: len(values)]), tensors[len(values) :]

            def phi(X: Tensor) -> Tensor:
                parts = [
                    k.covariance(X, Z) @ early[q].T if early else k.covariance(X, Z) for q, k in enumerate(kernels)
                ]
                return joined(parts)

            return phi

        arguments = [prior.Z, *values, *([] if late else factors.whiteners)]
        shape = self.num_tasks, len(terms) * self.M
        gram, projection, norms = summarise(
            features, arguments, rows.X, rows.task, weight, residual, shape, len(terms) * tighter
        )
        if late:
            W = block_diagonal(factors.whiteners)
            gram, projection = W @ gram @ W.T, projection @ W.T
        if tighter:
            explained = (norms * torch.stack([t.task_variance for t in terms], 1)[rows.task]).sum(1)
            shortfall = (signal - weight * explained).clamp(min=0).log1p().sum()
        else:
            shortfall = signal.sum() - (gram.diagonal(dim1=1, dim2=2) * prior_diagonal(terms, self.M)).sum()
        misfit = shortfall + (residual.square() * weight + rows.noise.log()).sum() + len(weight) * LOG_2PI
        if rows.sharded:
            gram, projection, misfit = summed([gram, projection, misfit])
        return factors, Optimal(terms, gram, projection), misfit

    def log_density(self, prior: Prior, rows: Rows, residual: Tensor) -> Tensor:
        _, q, misfit = self._optimal(prior, rows, residual, self.tighter)
        return q.log_normaliser() - 0.5 * misfit

    def posterior(self, prior: Prior, rows: Rows, y: Tensor) -> InducedFunction:
        factors, q, _ = self._optimal(prior, rows, y - prior.mean(rows.X, rows.task), tighter=False)
        return InducedFunction([Conditional(prior, factors, q.loc, q)], rows.X.shape[1])
