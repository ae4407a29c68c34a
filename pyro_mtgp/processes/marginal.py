"""GPs with Gaussian noise, whose f is integrated out: one joint distribution over all rows."""

import copy
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..checks import By, as_inputs, as_noise, as_tasks, as_tensor, is_single, require_finite
from .function import LatentFunction
from .prior import Prior, Process
from .sites import by_particle, drawn_from, plate_shape, users_plates


@dataclass(frozen=True, eq=False)
class Rows:
    """Where y is observed, and with what noise."""

    X: Tensor  # (N, D)
    task: Tensor  # (N,)
    noise: Tensor  # (N,)
    noise_by_row: bool
    """Whether rows of one task may have different noise."""
    sharded: bool = False
    """Whether other processes hold more of them."""


class JointProcess(Process):
    """A process that scores all rows at once. Subclasses say how, at one setting of the hyperparameters."""

    width: Any = None
    """The number of columns of X, where inducing inputs set it."""

    @property
    def settings(self) -> tuple[Any, ...]:
        """All that `log_density` reads beside its arguments."""
        raise NotImplementedError

    def log_density(self, prior: Prior, rows: Rows, residual: Tensor) -> Tensor:
        """That of y, given y less the prior's mean."""
        raise NotImplementedError

    def posterior(self, prior: Prior, rows: Rows, y: Tensor) -> LatentFunction:
        raise NotImplementedError

    def cost(self, prior: Prior, rows: Rows) -> float:
        """About how many floating-point operations the density and its gradient take."""
        raise NotImplementedError

    def marginal(self, X: Any, task: Any = None, *, noise: Any, by: By = None, sharded: bool = False) -> Marginal:
        """The distribution of y at all rows, to observe outside any plate. It samples any hyperparameters.

        `noise` is a variance: one number, one for each task or one for each row, as in `Gaussian`. For a
        `CollapsedGP`, `sharded` says that each process of torch.distributed passes its own share of the rows.
        """
        if sharded and self.inducing is None:
            raise ValueError("`sharded` needs inducing inputs, and this GP is exact. Use a CollapsedGP.")
        _require_no_plate(self.name)
        dtype, X = torch.float32 if is_single(X) else torch.float64, as_inputs(X, width=self.width, like=self.like)
        task, given, plates = as_tasks(task, X, self.num_tasks), as_tensor(noise, "noise", X), plate_shape()
        if plates.numel() > 1 and given.shape == plates:  # a scalar, with the plates' dimensions alone
            given = given[..., None]
        noise = as_noise(given, "noise", task, self.num_tasks, by)
        by_row = noise is given and math.prod(noise.shape[-1:]) > 1
        noises = by_particle(noise.expand(*noise.shape[:-1], len(task)), task.shape, "noise")
        inputs, priors = by_particle(X, X.shape[-2:], "X"), self.priors(X.shape[-1], X.device)
        for name, values in (("X", inputs), ("noise", noises)):
            if len(values) not in (1, plates.numel()):
                raise ValueError(f"`{name}` has too many dimensions. Pass one row of it for each observation.")
        count = max(len(priors), len(inputs), len(noises))
        rows = [Rows(inputs[i % len(inputs)], task, noises[i % len(noises)], by_row, sharded) for i in range(count)]
        return Marginal(self, [(priors[i % len(priors)], rows[i]) for i in range(count)], plates, dtype)

    def condition(self, X: Any, task: Any, y: Any, *, noise: Any, by: By = None) -> LatentFunction:
        """f given the observations. In a model that has called `marginal`, use that result's `condition`."""
        return self.marginal(X, task, noise=noise, by=by).condition(y)


def _require_no_plate(name: str) -> None:
    if plates := users_plates():
        raise ValueError(
            f'The marginal of "{name}" is one joint distribution, which the plate "{next(iter(plates))}" would count '
            "once for each row. Observe it outside the plate. For minibatches, use SparseGP."
        )


class Marginal(dist.TorchDistribution):
    """y at N rows, as one event."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(
        self, process: JointProcess, particles: list[tuple[Prior, Rows]], plates: torch.Size, dtype: torch.dtype
    ) -> None:
        self.process, self.particles, self.dtype = process, particles, dtype
        self.prior, self.rows = particles[0]
        self._plates = plates if len(particles) > 1 else torch.Size()
        super().__init__(self._plates, self.rows.task.shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Self:
        _require_no_plate(self.process.name)
        other = copy.copy(self)
        other._batch_shape = torch.Size(batch_shape)
        return other

    def observed(self, y: Any, name: str = "obs") -> Tensor:
        y = as_tensor(y, name, self.rows.X)
        if y.shape != self.event_shape:
            raise ValueError(
                f"`{name}` has shape {tuple(y.shape)}, but `X` has {self.event_shape[0]} rows. "
                "Pass a vector with one value for each."
            )
        require_finite(y, name, "Drop those rows, with their rows of `X` and `task`.")
        return y

    def log_prob(self, y: Any) -> Tensor:
        dtype, y = self.dtype if is_single(y) else torch.float64, self.observed(y)
        densities = torch.stack([self._log_density(prior, rows, y) for prior, rows in self.particles])
        densities = drawn_from(densities, self.prior.values.values())
        return densities.reshape(self._plates).to(dtype).expand(self.batch_shape)

    def _log_density(self, prior: Prior, rows: Rows, y: Tensor) -> Tensor:
        process, residual = self.process, y - prior.mean(rows.X, rows.task)
        if not process.shortcut or len(self.particles) > 1 or rows.sharded:
            return process.log_density(prior, rows, residual)
        key, (values, prior_at) = (process.settings, rows.noise_by_row), prior.flattened()

        def density(X: Tensor, task: Tensor, noise: Tensor, residual: Tensor, *values: Tensor) -> list[Tensor]:
            return [process.log_density(prior_at(values), Rows(X, task, noise, rows.noise_by_row), residual)]

        found = process.shortcut(key, density, rows.X, rows.task, rows.noise, residual, *values)
        return found[0] if found else process.log_density(prior, rows, residual)

    def condition(self, y: Any) -> LatentFunction:
        """f given `y`, which predicts as a `SparseGP`'s f does."""
        if len(self.particles) > 1:
            raise ValueError("`condition` needs one particle at a time. Call it without vectorised particles.")
        return self.process.posterior(self.prior, self.rows, self.observed(y, "y"))

    @property
    def cost(self) -> float:
        return self.process.cost(self.prior, self.rows)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Draws from the prior, noise included."""
        shape = torch.Size(sample_shape) + self.batch_shape
        count = (shape.numel() // len(self.particles),)
        draws = [
            LatentFunction([prior], rows.X.shape[1])(rows.X, rows.task).sample(count)
            + rows.noise.sqrt() * rows.noise.new_empty(*count, len(rows.task)).normal_()
            for prior, rows in self.particles
        ]
        return torch.stack(draws, 1).reshape(shape + self.event_shape)

    def __repr__(self) -> str:
        return f"Marginal({self.process.name!r}, rows={self.event_shape[0]})"
