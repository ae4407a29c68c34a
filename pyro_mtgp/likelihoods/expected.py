"""Any Pyro distribution as a likelihood, through quadrature."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import Categorical

from ..algebra.cubature import root_of, spread_points
from ..algebra.quadrature import expectation, log_expectation
from ..checks import require_count
from ..processes.latent import Latent
from ..processes.matrix import LatentMatrix, stack
from .base import Likelihood, require_latent

POINTS = 1024


class Expected(Likelihood):
    """The likelihood `fn(f)`, for any function from a tensor of latent values to a Pyro distribution.

    With several latent values a row it is `fn(f, g, ...)`, or `fn(F)` for the (N, C) values at a matrix of
    tasks, and their correlation counts. `fn` must act on each row alone, since it is called with nodes along
    a new first dimension. The integration is deterministic, so NUTS stays valid.

    With one latent value, nodes go where `fn` needs them, unless `nodes` asks for that many Gauss-Hermite
    nodes. With several, `nodes` is the number of points in all, by default 1,024.
    """

    opaque = True

    def __init__(self, fn: Callable[..., Any], f: Any, *others: Latent, nodes: int | None = None) -> None:
        for value in (f, *others):
            require_latent(value, kind=Latent if others else Latent | LatentMatrix)
        self.nodes = nodes if nodes is None else require_count(nodes, "nodes")
        self.fn = (lambda F: fn(*F.unbind(-1))) if others else fn
        f = stack([f, *others]) if others else f
        example, rows = self.fn(f.mean), f.shape if isinstance(f, Latent) else f.shape[:-1]
        if not isinstance(example, torch.distributions.Distribution):
            raise TypeError(f"`fn` must return a distribution, but returned a {type(example).__name__}.")
        plates = torch.broadcast_shapes(rows, *((*source[1].plates, 1) for source in f.flat.sources))
        if math.prod(example.batch_shape) not in (math.prod(rows), math.prod(plates)):
            raise ValueError(
                f"`fn` turned latent values of shape {tuple(f.shape)} into a distribution with batch shape "
                f"{tuple(example.batch_shape)}. Its other parameters need one value, or one for each row. "
                "For several observations a row, use to_event(1)."
            )
        self.support, self._categorical = example.support, isinstance(example, Categorical)
        super().__init__(f, example.batch_shape, example.event_shape)

    def given(self, f: Tensor) -> Any:
        return self.fn(f)

    def _integrate(self, use: Callable[[Any], Tensor], y: Tensor | None = None, log: bool = False) -> Tensor:
        """E[use(p(· | f))], or with `log`, log E[exp use(p(· | f))]."""

        def at(f: Tensor) -> Tensor:
            return use(self.given(f)).double()

        shape = torch.broadcast_shapes(self.batch_shape, () if y is None else y.shape[: y.dim() - self.event_dim])
        with pyro.validation_enabled(False):  # far nodes may overflow a parameter, where they have no weight
            if isinstance(self.f, Latent):
                moments = self.f.mean.expand(shape), self.f.variance.expand(shape)
                return log_expectation(at, *moments, concave=False) if log else expectation(at, *moments, self.nodes)
            root = root_of(self.f.row_covariance)
            points = spread_points(self.f.mean.expand(*shape, -1), root, self.nodes or POINTS)
            if log:
                return reduce(torch.logaddexp, ((at(f).movedim(0, -1) + w.log()).logsumexp(-1) for f, w in points))
            return reduce(torch.add, (torch.tensordot(w, at(f), 1) for f, w in points))

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return self._integrate(lambda given: given.log_prob(y), y)

    def log_predictive(self, y: Tensor) -> Tensor:
        return self._integrate(lambda given: given.log_prob(y), y, log=True)

    @property
    def mean(self) -> Tensor:
        """For a Categorical, the probability of each class."""
        return self._integrate(lambda given: given.probs if self._categorical else given.mean)

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        if self._categorical:
            return mean * (1 - mean)
        return self._integrate(lambda given: given.variance + (given.mean - mean).square())
