"""Predictions at new rows: an equal mixture of one likelihood for each posterior draw."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algebra.quantiles import quantile
from ..checks import require_count, require_share
from ..likelihoods.base import Likelihood
from ..likelihoods.classes import Classes
from ..likelihoods.gaussian import Gaussian, LogGaussian
from ..likelihoods.mixed import Stitched
from ..processes.latent import Latent
from .classes import Labels
from .frames import prediction_frame, score_frame
from .state import seeded

MAX_KEPT = 10_000_000
"""Latent values, over all draws, whose moments are kept. Beyond this, each result runs the model again."""


def _pointwise(likelihood: Likelihood) -> Likelihood:
    return likelihood.pointwise()


def chosen_draws(draws: int, count: int) -> list[tuple[int, int]]:
    """Picks `count` of a posterior's `draws` at random, and gives each one picked with how often it was."""
    chosen, times = torch.randint(draws, (require_count(count, "count"),)).unique(return_counts=True)
    return list(zip(chosen.tolist(), times.tolist(), strict=True))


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
        self._component, self._count, self.labels = component, count, labels or Labels()
        if parts is None:
            parts = [first := component(0, _pointwise)]
            # A user's function may read parameters, and so must run with the fitted ones in place.
            if count * first.f.flat.mean.numel() <= MAX_KEPT and not first.opaque:
                parts += [component(i, _pointwise) for i in range(1, count)]
        self._parts = parts
        if not self.labels.tasks:  # those of the user's own model are numbers
            f, zeros = self.likelihood.f, torch.zeros(self.likelihood.batch_shape.numel(), dtype=torch.long)
            if isinstance(self.likelihood, Stitched):
                f = self.likelihood.latent if len(f.task) == len(zeros) else None
            task = f.task.cpu() if isinstance(f, Latent) and f.task.shape == zeros.shape else zeros
            self.labels = Labels(task=task, tasks=range(int(task.max()) + 1 if len(task) else 1))
        self.shape = tuple(self._parts[0].batch_shape) if shape is None else shape

    @property
    def likelihood(self) -> Likelihood:
        """At the first draw."""
        return self._parts[0]

    def by_likelihood(self) -> Iterator[tuple[Tensor, Prediction]]:
        """The places, among the flattened rows, that have each kind of likelihood, and the prediction there."""
        task, mixed = self.labels.task.flatten(), isinstance(self.likelihood, Stitched)

        def own(k: int, whole: Any) -> Likelihood:
            return whole.parts[k] if mixed else whole

        def component(k: int, i: int, use: Callable[[Likelihood], Any]) -> Any:
            return self._component(i, lambda whole: use(own(k, whole)))

        for k, rows in enumerate(getattr(self.likelihood, "rows", [torch.arange(len(task))])):
            labels, parts = replace(self.labels, task=task[rows.cpu()]), [own(k, part) for part in self._parts]
            yield rows.cpu(), Prediction(partial(component, k), self._count, None, labels, parts)

    def to_frame(self, level: float = 0.9) -> Any:
        """A pandas table with a row for each input and task: its mean, sd and interval, or each class's probability."""
        require_share(level, "level")
        return prediction_frame(self, level)

    def score(self, y: Any, level: float = 0.9) -> Any:
        """A pandas table of each task's error, mean log density and coverage of its interval, on held-out `y`."""
        require_share(level, "level")
        return score_frame(self, y, level)

    def _apply(self, i: int, use: Callable[[Any], Any]) -> Any:
        with torch.no_grad():
            return (
                use(self._parts[i]) if i < len(self._parts) and not self._parts[i].opaque else self._component(i, use)
            )

    def _average(self, use: Callable[[Any], Tensor]) -> Tensor:
        return reduce(torch.add, (self._apply(i, use) for i in range(self._count))) / self._count

    def _shaped(self, value: Tensor, lead: int = 0) -> Tensor:
        return value.reshape(*value.shape[:lead], *self.shape, *value.shape[lead + len(self._parts[0].batch_shape) :])

    @cached_property
    def latent(self) -> Prediction:
        """Of f. Several latent values a row, as classes have, go along a last dimension."""

        def noiseless(likelihood: Likelihood) -> Likelihood:
            return Gaussian(likelihood.latent.flat, 1e-300)

        def component(i: int, use: Callable[[Likelihood], Any]) -> Any:
            return self._component(i, lambda likelihood: use(noiseless(likelihood)))

        latent = self._parts[0].latent
        shape = (*self.shape, *latent.shape[latent.flat.mean.dim() :])
        labels = (
            Labels(task=self.labels.task, tasks=self.labels.tasks, index=self.labels.index)
            if shape == self.shape
            else None
        )
        return Prediction(component, self._count, shape, labels, [noiseless(part) for part in self._parts])

    @cached_property
    def mean(self) -> Tensor:
        """For two classes it is the probability of the second, and for unordered ones that of each, (*shape, C)."""
        return self._moments[0] if self._count > 1 else self._shaped(self._average(lambda part: part.mean)).clone()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """The mean and variance in one pass, from sums about the first draw's mean."""
        origin = self._apply(0, lambda part: part.mean).nan_to_num(0.0, 0.0, 0.0)
        gap, square = self._average(lambda p: torch.stack([gap := p.mean - origin, p.variance + gap.square()]))
        return self._shaped(origin + gap), self._shaped((square - gap.square()).masked_fill(gap.isinf(), math.inf))

    @cached_property
    def variance(self) -> Tensor:
        """It includes the spread between posterior draws."""
        return self._moments[1] if self._count > 1 else self._shaped(self._average(lambda part: part.variance)).clone()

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
        mean = self.mean.flatten()

        def about_mean(full: Any) -> Tensor:
            return full.covariance.addr_(full.mean - mean, full.mean - mean)

        return reduce(torch.add, (self._component(i, about_mean) for i in range(self._count))) / self._count

    def log_prob(self, y: Any) -> Tensor:
        """The log predictive density of each value of `y`. It is NaN where y is."""
        y, first = self.labels.read(y).to(self._parts[0].like.device), self._parts[0]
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
        for i in range(self._count):
            total = total.logaddexp(self._apply(i, lambda part: part.log_predictive(y)))
        return (total - math.log(self._count)).masked_fill(absent, math.nan).reshape(self.shape)

    @cached_property
    def probabilities(self) -> Tensor:
        """For labels, the probability of each of `classes`, (*shape, K)."""
        if not isinstance(self._parts[0], Classes):
            raise ValueError("Only labels have `probabilities`. Predict one `task` whose likelihood has classes.")
        return self._shaped(self._average(lambda part: part.probabilities))

    @property
    def classes(self) -> list[Any]:
        """The class labels, in the order of `probabilities`."""
        return self.labels.classes or list(range(self.probabilities.shape[-1]))

    @property
    def label(self) -> np.ndarray:
        """The most probable of `classes` at each row."""
        return np.array(self.classes)[self.probabilities.argmax(-1).numpy(force=True)]

    def quantile(self, probability: float) -> Tensor:
        """Exact, except for a likelihood of the user's, where it comes from 2,000 repeatable draws."""
        require_share(probability, "probability")
        first = self._parts[0]
        if first.opaque:
            found = self._sorted_draws[math.ceil(probability * len(self._sorted_draws)) - 1]
        elif self._count == 1:
            found = first.icdf(first.like.new_tensor(probability, dtype=torch.float64))
        else:
            found = quantile(lambda y: self._average(lambda part: part.cdf(y)), probability, *first.bracket())
        return self.labels.write(self._shaped(found))

    @cached_property
    def _sorted_draws(self) -> Tensor:
        each = (math.ceil(2000 / self._count),)
        with seeded(0):
            draws = [self._apply(i, lambda part: part.pointwise().sample(each)) for i in range(self._count)]
        return torch.cat(draws).double().sort(0).values

    @property
    def median(self) -> Tensor:
        return self.quantile(0.5)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval that holds `level` of the probability."""
        require_share(level, "level")
        first, last = self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)
        return first.minimum(last), first.maximum(last)  # ordered labels may count down

    def sample(self, count: int = 1) -> Tensor:
        """Draws that are joint across rows and tasks, (count, *shape). They use torch's random state."""
        draws = []
        for i, times in chosen_draws(self._count, count):
            draws.append(self._component(i, lambda full, n=times: full.sample_jointly(n).double()))  # type: ignore[misc]
        return self.labels.write(self._shaped(torch.cat(draws)[torch.randperm(count)], lead=1))

    def __repr__(self) -> str:
        return f"Prediction(shape={self.shape})"
