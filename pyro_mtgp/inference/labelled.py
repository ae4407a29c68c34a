"""Probit labels as a linear model in the whitened inducing variables, which EP and mean field both start from."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..algebra.grouped import grouped_dot, grouped_gram, grouped_sum, joined, moments
from ..kernels.tasks import Term
from ..processes.conditional import Conditional
from ..processes.latent import Latent
from ..processes.optimal import Optimal


@dataclass(frozen=True, eq=False)
class Labelled:
    """Row i has f = offset + h + N(0, unexplained), where h is its `features` times its task's mix of v ~ N(0, I)."""

    terms: list[Term]
    features: Tensor  # (N, n), with M columns for each term
    task: Tensor  # (N,)
    offset: Tensor  # (N,)
    unexplained: Tensor  # (N,): the diagonal of Kff - Qff
    sign: Tensor  # (N,): the labels as -1 and 1

    @classmethod
    def at(cls, f: Latent, labels: Tensor) -> Labelled:
        """From one sparse GP's latent values given u = 0."""
        ((weight, function, X, task),) = f.sources
        conditional = function.single()
        assert isinstance(conditional, Conditional)
        features = joined(conditional.features(X))
        features = features if weight is None else weight.reshape(-1, 1) * features
        return cls(conditional.prior.terms, features, task, f.mean, f.variance, 2 * labels - 1)

    def gram(self, precision: Tensor) -> Tensor:
        """Σ precisionᵢ aᵢaᵢᵀ over each task's rows, (T, n, n)."""
        return grouped_gram(self.features, precision, self.task, len(self.terms[0].W))

    def given(self, gram: Tensor, shift: Tensor) -> Optimal:
        """v after a factor exp(shift · h - ½ precision · h²) at each row, where `gram` is that of the precisions."""
        return Optimal(self.terms, gram, grouped_sum(self.features, shift, self.task, len(gram)))

    def _weights(self, q: Optimal) -> Tensor:
        parts: Sequence[Tensor] = q.loc.view(-1, q.M).split([term.size for term in self.terms])
        return joined([term.mix(part) for term, part in zip(self.terms, parts, strict=True)])

    def mean(self, q: Optimal) -> Tensor:
        """Of each row's h."""
        return grouped_dot(self.features, self._weights(q), self.task)

    def moments(self, q: Optimal) -> tuple[Tensor, Tensor]:
        """The mean and variance of each row's h."""
        mean, variance = moments(self.features, self._weights(q), q.by_task(), self.task)
        return mean, variance.clamp(min=0)
