"""Predictions at new rows: an equal mixture of one likelihood for each posterior draw."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algebra.quantiles import quantile
from ..checks import require_count
from ..likelihoods.base import Likelihood
from ..likelihoods.classes import Classes
from ..likelihoods.gaussian import Gaussian, LogGaussian
from .classes import Labels
from .state import seeded


class Prediction:
    """The distribution of y at new rows, noise included. `latent` is that of f.

    Every result is a float64 tensor with the rows' `shape`: (N,), or (N, T) for a column a task.
    """

    def __init__(
        self,
        component: Callable[[int, Callable[[Likelihood], Any]], Any],
        count: int,
        shape: tuple[int, ...] | None = None,
        labels: Labels | None = None,
        parts: Sequence[Likelihood] | None = None,
    ) -> None:
        """`component(i, use)` runs the model at draw i, and returns what `use` makes of the likelihood there."""
        self._component, self._labels = component, labels or Labels()
        self._parts = parts or [component(i, lambda likelihood: likelihood.pointwise()) for i in range(count)]
        self.shape = tuple(self._parts[0].batch_shape) if shape is None else shape

    def _apply(self, i: int, use: Callable[[Any], Any]) -> Any:
        """A user's function may read parameters, and so must run with the fitted ones in place."""
        with torch.no_grad():
            return self._component(i, use) if self._parts[i].opaque else use(self._parts[i])

    def _average(self, use: Callable[[Any], Tensor]) -> Tensor:
        return reduce(torch.add, (self._apply(i, use) for i in range(len(self._parts)))) / len(self._parts)

    def _shaped(self, value: Tensor, lead: int = 0) -> Tensor:
        return value.reshape(*value.shape[:lead], *self.shape, *value.shape[lead + len(self._parts[0].batch_shape) :])

    @cached_property
    def latent(self) -> "Prediction":
        """Of f. Several latent values a row, as classes have, go along a last dimension."""

        def noiseless(likelihood: Likelihood) -> Likelihood:
            return Gaussian(likelihood.latent.flat, 1e-300)

        def component(i: int, use: Callable[[Likelihood], Any]) -> Any:
            return self._component(i, lambda likelihood: use(noiseless(likelihood)))

        latent = self._parts[0].latent
        shape = (*self.shape, *latent.shape[latent.flat.mean.dim() :])
        return Prediction(component, len(self._parts), shape, parts=[noiseless(part) for part in self._parts])

    @cached_property
    def mean(self) -> Tensor:
        """For two classes it is the probability of the second, and for unordered ones that of each, (*shape, C)."""
        return self._shaped(self._average(lambda part: part.mean)).clone()

    @cached_property
    def variance(self) -> Tensor:
        """It includes the spread between posterior draws."""
        if len(self._parts) == 1:
            return self._shaped(self._average(lambda part: part.variance)).clone()
        total = self._average(lambda part: self._shaped(part.variance) + (self._shaped(part.mean) - self.mean).square())
        return total.masked_fill(self.mean.isinf(), math.inf)

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def covariance(self) -> Tensor:
        """The joint covariance across rows and tasks, (N, N), or (NT, NT) with each input's tasks together."""
        if not isinstance(self._parts[0], Gaussian | LogGaussian):
            raise ValueError(
                "Only Gaussian noise gives y a `covariance` in closed form. Use `latent.covariance`, or `sample`."
            )
        total: Any = 0.0
        for i, part in enumerate(self._parts):
            offset = part.mean - self.mean.flatten()
            total = total + self._component(i, lambda full: full.covariance).addr_(offset, offset)
        return total / len(self._parts)

    def log_prob(self, y: Any) -> Tensor:
        """The log predictive density of each value of `y`. It is NaN where y is."""
        y, first = self._labels.read(y), self._parts[0]
        if y.shape != self.shape + first.event_shape:
            raise ValueError(
                f"`y` has shape {tuple(y.shape)}, but the predictions have shape {self.shape}. Match them."
            )
        y = y.reshape(first.shape())
        absent = y.isnan().reshape(*first.batch_shape, -1).any(-1)
        if absent.any():  # any value in the support will do as a stand-in
            with seeded(0):
                y = torch.where(y.isnan(), self._apply(0, lambda part: part.sample().double()), y)
        y, total = first.observed(y, "y"), torch.tensor(-math.inf, dtype=torch.float64)
        for i in range(len(self._parts)):
            total = total.logaddexp(self._apply(i, lambda part: part.log_predictive(y)))
        return (total - math.log(len(self._parts))).masked_fill(absent, math.nan).reshape(self.shape)

    @cached_property
    def probabilities(self) -> Tensor:
        """For labels, the probability of each of `classes`, (*shape, K)."""
        if not isinstance(self._parts[0], Classes):
            raise ValueError("Only labels have `probabilities`. Predict one `task` whose likelihood has classes.")
        return self._shaped(self._average(lambda part: part.probabilities))

    @property
    def classes(self) -> list[Any]:
        """The class labels, in the order of `probabilities`."""
        return self._labels.classes or list(range(self.probabilities.shape[-1]))

    @property
    def label(self) -> np.ndarray:
        """The most probable of `classes` at each row."""
        return np.array(self.classes)[self.probabilities.argmax(-1).numpy()]

    def quantile(self, probability: float) -> Tensor:
        """Exact, except for a likelihood of the user's, where it comes from 2,000 repeatable draws."""
        if not 0 < probability < 1:
            raise ValueError(f"`probability` must lie between 0 and 1, but is {probability!r}.")
        first = self._parts[0]
        if first.opaque:
            found = self._sorted_draws[math.ceil(probability * len(self._sorted_draws)) - 1]
        elif len(self._parts) == 1:
            found = first.icdf(torch.tensor(probability, dtype=torch.float64))
        else:
            found = quantile(lambda y: self._average(lambda part: part.cdf(y)), probability, *first.bracket())
        return self._labels.write(self._shaped(found))

    @cached_property
    def _sorted_draws(self) -> Tensor:
        each = (math.ceil(2000 / len(self._parts)),)
        with seeded(0):
            draws = [self._apply(i, lambda part: part.pointwise().sample(each)) for i in range(len(self._parts))]
        return torch.cat(draws).double().sort(0).values

    @property
    def median(self) -> Tensor:
        return self.quantile(0.5)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval that holds `level` of the probability."""
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1, such as 0.9, but is {level!r}.")
        first, last = self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)
        return first.minimum(last), first.maximum(last)  # ordered labels may count down

    def sample(self, count: int = 1) -> Tensor:
        """Draws that are joint across rows and tasks, (count, *shape). They use torch's random state."""
        chosen, draws = torch.randint(len(self._parts), (require_count(count, "count"),)), []
        for i, times in zip(*(x.tolist() for x in chosen.unique(return_counts=True)), strict=True):
            draws.append(self._component(i, lambda full, n=times: full.sample_jointly(n).double()))  # type: ignore[misc]
        return self._labels.write(self._shaped(torch.cat(draws)[torch.randperm(count)], lead=1))

    def __repr__(self) -> str:
        return f"Prediction(shape={self.shape})"
