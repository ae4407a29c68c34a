"""The exact GP with Gaussian noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.base import Kernel
from ..kernels.tasks import MultitaskKernel
from .cells import Cells
from .function import LatentFunction, blocks
from .latent import Latent
from .marginal import JointProcess, Rows
from .prior import Prior, total
from .solvers import Solver, choose_solver, require_room


class GP(JointProcess):
    """The exact GP: `pyro.sample("y", gp.marginal(X, task, noise=variance), obs=y)`, then `gp.condition`.

    It finds structure in the data that gives the same answer sooner: repeated rows, independent
    tasks, and B ⊗ K where most tasks are seen at most inputs. `dense=True` uses none of it.
    """

    def __init__(self, name: str, kernel: Kernel | MultitaskKernel, *, mean: Any = None, dense: bool = False) -> None:
        super().__init__(name, kernel, mean)
        self.dense = dense
        self._seen: tuple[Tensor, Tensor, Cells] | None = None

    @property
    def settings(self) -> tuple[Any, ...]:
        return (self.dense,)

    def _solver(self, prior: Prior, rows: Rows, residual: Tensor) -> tuple[Solver, Tensor, Tensor]:
        """The solver, the cells' residuals, and the log density of the rows' scatter about those."""
        X, task = rows.X, rows.task
        # Equal inputs may have different gradients.
        dense = self.dense or X.requires_grad
        if dense:
            cells = Cells.apart(task, self.num_tasks)
        else:
            if (seen := self._seen) is None or not (seen[0].equal(X) and seen[1].equal(task)):
                self._seen = seen = X.clone(), task.clone(), Cells.find(X, task, self.num_tasks)
            cells = seen[2]
        residual, noise, scatter = cells.merge(residual, rows.noise)
        return choose_solver(prior, cells, X, noise, rows.noise_by_row, dense), residual, scatter

    def solver(self, prior: Prior, rows: Rows) -> Solver:
        return self._solver(prior, rows, torch.zeros_like(rows.noise))[0]

    def cost(self, prior: Prior, rows: Rows) -> float:
        return self.solver(prior, rows).cost()[0]

    def log_density(self, prior: Prior, rows: Rows, residual: Tensor) -> Tensor:
        solver, residual, scatter = self._solver(prior, rows, residual)
        return require_room(solver).log_density(residual) + scatter

    def posterior(self, prior: Prior, rows: Rows, y: Tensor) -> ExactFunction:
        prior, rows = prior.detached(), Rows(rows.X.detach(), rows.task, rows.noise.detach().clone(), rows.noise_by_row)
        with torch.no_grad():
            residual = y - prior.mean(rows.X, rows.task)
            solver, merged, _ = self._solver(prior, rows, residual)
        posterior = ExactPosterior(prior, require_room(solver), merged)
        return ExactFunction([posterior], rows.X.shape[1], rows=rows, y=y.detach().clone(), residual=residual)


@dataclass(frozen=True, eq=False)
class ExactPosterior:
    """f given the cells' residuals. It has gradients in new inputs, and treats all else as constant."""

    prior: Prior
    solver: Solver
    residual: Tensor  # (C,)

    @cached_property
    def alpha(self) -> Tensor:
        return self.solver.solve(self.residual)

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        order = task.argsort(stable=True)
        parts = blocks(partial(self.solver.at, alpha=self.alpha), X[order], task[order], 512)
        mean, explained = (part[order.argsort()] for part in parts)
        return self.prior.mean(X, task) + mean, self.prior.variance(X, task) - explained

    def covariance(self, X: Tensor, task: Tensor, *others: Tensor) -> Tensor:
        return self.prior.covariance(X, task, *others) - self.solver.explained_between(X, task, *others)

    def draw_functions(self, count: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Draws from the prior, each moved by the posterior mean of its own error (Wilson et al. 2020)."""
        prior, solver, latent = self.prior, self.solver, self.prior.draw_latent(count, self.solver.inputs)
        drawn = total([t.mix(values) for t, values in zip(prior.terms, latent(solver.inputs), strict=True)])
        drawn = drawn[:, solver.cells.task, solver.cells.input]
        noisy = drawn + solver.noise.sqrt() * torch.randn_like(drawn)
        shift = solver.interpolant(solver.solve(self.residual - noisy))
        return lambda X, task: prior.mean(X, task) + prior.mix(latent(X), task) + shift(X, task)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExactFunction(LatentFunction):
    rows: Rows
    y: Tensor
    residual: Tensor

    def leave_one_out(self) -> Latent:
        """Each observed row's f, given all the other rows, in closed form."""
        posterior, noise = self.single(), self.rows.noise
        assert isinstance(posterior, ExactPosterior)
        cell = posterior.solver.cells.of_row
        share = posterior.solver.noise[cell] / noise  # of its cell's precision
        alpha = (self.residual - posterior.residual[cell]) / noise + share * posterior.alpha[cell]
        precision = (1 - share) / noise + share.square() * posterior.solver.precision()[cell]
        mean, variance = self.y - alpha / precision, (1 / precision - noise).clamp(min=0)
        return Latent(mean, variance, [], self.rows.task, self.num_tasks, self.dtype)
