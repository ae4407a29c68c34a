"""Any Pyro distribution as a likelihood, through one-dimensional quadrature."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..algebra.quadrature import expectation, gauss_hermite, log_expectation
from ..checks import as_tensor, holds, require_count, require_finite, require_rows
from ..processes.latent import Latent

NODES = 32


class Likelihood(dist.TorchDistribution):
    """Observations y whose distribution is `given(f)`, for Gaussian latent values f.

    `log_prob(y)` is E[log p(y | f)], which is what the ELBO and the free-form posterior need.
    `log_predictive(y)` is log E[p(y | f)]. That, `mean`, `variance` and `cdf` describe y itself.
    Subclasses override them where a closed form exists.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support: Any = constraints.real
    nodes = NODES

    def __init__(self, f: Latent, batch_shape: torch.Size, event_shape: tuple[int, ...] = ()) -> None:
        self.f = f
        super().__init__(batch_shape, torch.Size(event_shape), validate_args=False)

    def given(self, f: Tensor) -> Any:
        """p(y | f). Dimensions of f to the left of `batch_shape` are independent evaluations."""
        raise NotImplementedError

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Self:
        other = copy.copy(self)
        other._batch_shape = torch.Size(batch_shape)
        return other

    def pointwise(self) -> Self:
        """A copy that keeps only its marginals, and so none of the GP's matrices."""
        other = copy.copy(self)
        other.f = replace(self.f, sources=[])
        return other

    def observed(self, y: Any, name: str = "obs") -> Tensor:
        """`y` in float64, checked whether or not Pyro's validation is on."""
        y = as_tensor(y, name)
        if y.shape[y.dim() - self.event_dim :] != self.event_shape:
            raise ValueError(f"`{name}` has shape {tuple(y.shape)}, but each row needs {tuple(self.event_shape)}.")
        require_rows(y[(..., *[0] * self.event_dim)] if self.event_dim else y, name, self.batch_shape[-1])
        require_finite(y, name, "Drop those rows, with their rows of `X` and `task`.")
        if self.support is not constraints.real and not holds(inside := self.support.check(y)):
            first = y.expand(inside.shape + self.event_shape)[~inside][0].tolist()
            raise ValueError(f"`{name}` holds {first}, which is outside the likelihood's support. {self._remedy()}")
        return y

    def _remedy(self) -> str:
        return f"Recode it to lie in {self.support}, or choose another likelihood."

    def _moments_against(self, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The latent moments, with as many dimensions as the result, so that nodes can go on their left."""
        dims = max(len(self.batch_shape), 0 if y is None else y.dim() - self.event_dim)
        shape = (1,) * (dims - self.f.mean.dim()) + self.f.shape
        return self.f.mean.reshape(shape), self.f.variance.reshape(shape)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return expectation(lambda f: self.given(f).log_prob(y), *self._moments_against(y), self.nodes)

    def log_prob(self, y: Any) -> Tensor:
        log_prob = self.expected_log_prob(self.observed(y)).to(self.f.dtype)
        return log_prob if log_prob.shape == self.batch_shape else log_prob + log_prob.new_zeros(self.batch_shape)

    def log_predictive(self, y: Tensor) -> Tensor:
        mean, variance = self._moments_against(y)
        shape = torch.broadcast_shapes(self.batch_shape, y.shape[: y.dim() - self.event_dim])
        return log_expectation(lambda f: self.given(f).log_prob(y), mean.expand(shape), variance)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.given(self.f.sample_rows(torch.Size(sample_shape) + self.batch_shape)).sample()

    def _at_nodes(self) -> tuple[Any, Tensor]:
        mean, variance = self._moments_against()
        nodes, weights = gauss_hermite(2 * self.nodes, mean)
        return self.given(mean + variance.sqrt() * nodes.view(-1, *[1] * mean.dim())), weights

    @property
    def mean(self) -> Tensor:
        given, weights = self._at_nodes()
        return torch.tensordot(weights, given.mean.double(), 1)

    @property
    def variance(self) -> Tensor:
        given, weights = self._at_nodes()
        return torch.tensordot(weights, given.variance + (given.mean - self.mean).square(), 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


class NotLatent(TypeError):
    pass


def require_latent(f: Any) -> None:
    if not isinstance(f, Latent):
        raise NotLatent(f"`f` must be latent values, as in f = gp() and then f(X, task), but is a {type(f).__name__}.")


class Expected(Likelihood):
    """The likelihood `fn(f)`, for any function from a tensor of latent values to a Pyro distribution.

    `fn` must act on each element alone, since it is called with `nodes` Gauss-Hermite nodes along a new
    first dimension. The integration is deterministic, so NUTS stays valid.
    """

    def __init__(self, fn: Callable[[Tensor], Any], f: Latent, *, nodes: int = NODES) -> None:
        require_latent(f)
        self.fn, self.nodes = fn, require_count(nodes, "nodes")
        example = fn(f.mean)
        if not isinstance(example, torch.distributions.Distribution):
            raise TypeError(f"`fn` must return a distribution, but returned a {type(example).__name__}.")
        plates = torch.broadcast_shapes(f.shape, *((*source[1].plates, 1) for source in f.sources))
        if not torch.jit.is_tracing() and example.batch_shape.numel() not in (f.shape.numel(), plates.numel()):
            raise ValueError(
                f"`fn` turned latent values of shape {tuple(f.shape)} into a distribution with batch shape "
                f"{tuple(example.batch_shape)}. Its other parameters need one value, or one for each row."
            )
        self.support = example.support
        super().__init__(f, example.batch_shape, example.event_shape)

    def given(self, f: Tensor) -> Any:
        return self.fn(f)
