"""Binary and ordered labels, which have one latent value a row."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid, pad

from ..algebra.links import expected_log_ndtr, expected_log_sigmoid, expected_sigmoid
from ..algebra.quadrature import log_expectation
from ..checks import as_tensor, holds
from ..processes.latent import Latent
from .base import Likelihood, require_latent, shape_of


class Classes(Likelihood):
    """Labels 0, 1, ..., K - 1."""

    @property
    def probabilities(self) -> Tensor:
        """Of each class, (..., N, K)."""
        raise NotImplementedError

    def cdf(self, y: Tensor) -> Tensor:
        p = self.probabilities
        below = (p * (torch.arange(p.shape[-1]).to(y) <= y[..., None])).sum(-1)
        return below.where(y < p.shape[-1] - 1, 1.0)

    def bracket(self) -> tuple[Tensor, Tensor, Tensor]:
        zeros = self.f.mean.new_zeros(self.batch_shape)
        return zeros, zeros + 1, zeros == 0

    def icdf(self, probability: Tensor) -> Tensor:
        return (self.probabilities.cumsum(-1)[..., :-1] < probability[..., None]).sum(-1).double()

    def _remedy(self) -> str:
        return f"Number the classes from 0 to {self.support.upper_bound}."


def take(values: Tensor, y: Tensor) -> Tensor:
    """Element y of the last dimension of `values`, with broadcasting."""
    values, index = torch.broadcast_tensors(values, y.long()[..., None])
    return values.gather(-1, index[..., :1])[..., 0]


class _Binary(Classes):
    support = constraints.boolean

    def __init__(self, f: Latent) -> None:
        require_latent(f)
        super().__init__(f, f.shape)

    def _remedy(self) -> str:
        return f"{type(self).__name__} takes labels 0 and 1. For labels -1 and 1, pass obs > 0."

    def _chance(self, sign: float) -> Tensor:
        raise NotImplementedError

    @property
    def probabilities(self) -> Tensor:
        return torch.stack([self._chance(-1), self._chance(1)], -1).expand(*self.batch_shape, 2)

    @property
    def mean(self) -> Tensor:
        return self._chance(1).expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self.probabilities.prod(-1)


class Probit(_Binary):
    """Labels 0 and 1, with p(y = 1 | f) = Φ(f)."""

    def given(self, f: Tensor) -> Any:
        return dist.Bernoulli(logits=torch.special.log_ndtr(f) - torch.special.log_ndtr(-f), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return expected_log_ndtr((2 * y - 1) * self.f.mean, self.f.variance)

    @property
    def _margin(self) -> Tensor:
        return (self.f.mean / (1 + self.f.variance).sqrt()).expand(self.batch_shape)

    def log_predictive(self, y: Tensor) -> Tensor:
        return torch.special.log_ndtr((2 * y - 1) * self._margin)

    def _chance(self, sign: float) -> Tensor:
        return torch.special.log_ndtr(sign * self._margin).exp()  # ndtr rounds to zero below -8


class Logit(_Binary):
    """Labels 0 and 1, with p(y = 1 | f) = 1 / (1 + exp(-f))."""

    def given(self, f: Tensor) -> Any:
        return dist.Bernoulli(logits=f, validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return expected_log_sigmoid((2 * y - 1) * self.f.mean, self.f.variance)

    def log_predictive(self, y: Tensor) -> Tensor:
        return log_expectation(logsigmoid, *self._full((2 * y - 1) * self.f.mean, self.f.variance))

    def _chance(self, sign: float) -> Tensor:
        return expected_sigmoid(sign * self.f.mean, self.f.variance)


class Ordinal(Classes):
    """Ordered labels 0 to K - 1, with p(y ≤ k | f) = 1 / (1 + exp(f - cutpoints[k])) for K - 1 rising `cutpoints`.

    In `mean` and `variance` each class counts as its number, or as its element of `scores`.
    """

    def __init__(self, f: Latent, cutpoints: Any, *, scores: Any = None) -> None:
        require_latent(f)
        self.cutpoints = c = as_tensor(cutpoints, "cutpoints", f.mean)
        if c.dim() == 0 or c.shape[-1] == 0 or (c.dim() > 1 and c.shape[-2] not in (1, f.shape[-1])):
            raise ValueError(f"`cutpoints` has shape {tuple(c.shape)}. Pass a vector, or a row of them for each row.")
        # A sampler's proposal may close a gap or overflow, which is a divergence and no error.
        if not (holds(~(c.diff() < 0)) if c.requires_grad else holds(c.diff() > 0) and holds(c.isfinite())):
            raise ValueError("`cutpoints` must be finite and rising. To learn them, use constraints.ordered_vector.")
        count = c.shape[-1] + 1
        self.scores = torch.arange(count).to(c) if scores is None else as_tensor(scores, "scores", c)
        if self.scores.shape != (count,):
            raise ValueError(f"`scores` has shape {tuple(self.scores.shape)}. Pass one for each of {count} classes.")
        self.support = constraints.integer_interval(0, count - 1)
        super().__init__(f, shape_of(f.mean, c[..., 0]))

    def given(self, f: Tensor) -> Any:
        return dist.OrderedLogistic(f, self.cutpoints, validate_args=False)

    def _edges(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """a, b and c, where log p(y | f) = log σ(f - a) + log σ(b - f) + c."""
        edges = pad(pad(self.cutpoints, (1, 0), value=-1e30), (0, 1), value=1e30)
        a, b = take(edges, y), take(edges, y + 1)
        return a, b, (a - b).expm1().neg().log()

    def expected_log_prob(self, y: Tensor) -> Tensor:
        (a, b, c), mean, variance = self._edges(y), self.f.mean, self.f.variance
        return expected_log_sigmoid(mean - a, variance) + expected_log_sigmoid(b - mean, variance) + c

    def log_predictive(self, y: Tensor) -> Tensor:
        a, b, c = self._edges(y)
        moments = self._full(self.f.mean, self.f.variance, y)[:2]
        return log_expectation(lambda f: logsigmoid(f - a) + logsigmoid(b - f), *moments) + c

    @property
    def probabilities(self) -> Tensor:
        below = expected_sigmoid(self.cutpoints - self.f.mean[..., None], self.f.variance[..., None])
        return pad(pad(below, (1, 0)), (0, 1), value=1.0).diff().clamp(min=0).expand(*self.batch_shape, -1)

    @property
    def mean(self) -> Tensor:
        return self.probabilities @ self.scores

    @property
    def variance(self) -> Tensor:
        p = self.probabilities
        return (p * (self.scores - (p @ self.scores)[..., None]).square()).sum(-1)
