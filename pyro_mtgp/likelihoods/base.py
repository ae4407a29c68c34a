"""What all likelihoods share."""

import copy
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..algebra.quantiles import quantile
from ..checks import as_tensor, holds, require_finite, require_rows
from ..processes.latent import Latent
from ..processes.matrix import LatentMatrix


class Likelihood(dist.TorchDistribution):
    """Observations y whose distribution is `given(f)`, for Gaussian latent values f.

    `log_prob(y)` is E[log p(y | f)], which is what the ELBO and the free-form posterior need.
    `log_predictive(y)` is log E[p(y | f)]. That, `mean`, `variance`, `cdf` and `icdf` describe y itself.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support: Any = constraints.real
    opaque = False
    """Whether it calls a function of the user's, which may read parameters and has no known `cdf`."""
    resolution = 0.0
    """The gain in `log_prob` a row that is too small beside its error of integration to be worth optimising."""

    def __init__(self, f: Any, batch_shape: torch.Size, event_shape: tuple[int, ...] = ()) -> None:
        self.f = f
        super().__init__(batch_shape, torch.Size(event_shape), validate_args=False)

    def given(self, f: Tensor) -> Any:
        """p(y | f). Dimensions of f to the left of `batch_shape` are independent evaluations."""
        raise NotImplementedError

    def expected_log_prob(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def log_predictive(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, y: Any) -> Tensor:
        log_prob = self.expected_log_prob(self.observed(y)).to(self.f.flat.dtype)
        return log_prob if log_prob.shape == self.batch_shape else log_prob + log_prob.new_zeros(self.batch_shape)

    def observed(self, y: Any, name: str = "obs") -> Tensor:
        """`y` in float64, checked whether or not Pyro's validation is on."""
        y = as_tensor(y, name, self.like)
        if y.shape[y.dim() - self.event_dim :] != self.event_shape:
            raise ValueError(f"`{name}` has shape {tuple(y.shape)}, but each row needs {tuple(self.event_shape)}.")
        require_rows(y[(..., *[0] * self.event_dim)] if self.event_dim else y, name, self.batch_shape[-1])
        require_finite(y, name, "Drop those rows, with their rows of `X` and `task`.")
        if self.support is not constraints.real and not holds(inside := self.support.check(y)):
            first = y.expand(inside.shape + self.event_shape)[~inside][0].tolist()
            raise ValueError(f"`{name}` holds {first}, which is outside the likelihood's support. {self._remedy()}")
        return y

    @property
    def like(self) -> Tensor:
        """A tensor on its device."""
        return self.f.flat.task

    def _remedy(self) -> str:
        return f"Recode it to lie in {self.support}, or choose another likelihood."

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Self:
        other = copy.copy(self)
        other._batch_shape = torch.Size(batch_shape)
        return other

    def pointwise(self) -> Self:
        """A copy that keeps only its marginals, and so none of the GP's matrices."""
        other = copy.copy(self)
        other.f = self.f.pointwise()
        return other

    @property
    def latent(self) -> Latent | LatentMatrix:
        return self.f

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.given(self.f.sample_rows(torch.Size(sample_shape) + self.batch_shape)).sample()

    def sample_jointly(self, count: int) -> Tensor:
        """Draws that keep the correlation between rows."""
        return self.given(self.f.sample((count,))).sample()

    def bracket(self) -> tuple[Tensor, Tensor, Tensor]:
        """Where a search for a quantile starts: a typical y, its rough spread, and whether y is a whole number."""
        raise NotImplementedError

    def icdf(self, probability: Tensor) -> Tensor:
        return quantile(self.cdf, probability, *self.bracket())

    def _full(self, *values: Tensor) -> tuple[Tensor, ...]:
        """`values` in one shape, which includes the batch shape."""
        shape = torch.broadcast_shapes(self.batch_shape, *(value.shape for value in values))
        return tuple(value.expand(shape) for value in values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


def shape_of(*values: Tensor) -> torch.Size:
    return torch.broadcast_tensors(*values)[0].shape


class NotLatent(TypeError):
    pass


def require_latent(f: Any, name: str = "f", kind: Any = Latent) -> None:
    if not isinstance(f, Latent | LatentMatrix):
        raise NotLatent(
            f"`{name}` must be latent values, as in f = gp() and then f(X, task), but is a {type(f).__name__}."
        )
    if not isinstance(f, kind):
        needs = "one value a row: pass a vector" if kind is Latent else "several values a row: pass an N x C matrix"
        raise ValueError(f"`{name}` has shape {tuple(f.shape)}, but this likelihood needs {needs} as `task`.")
