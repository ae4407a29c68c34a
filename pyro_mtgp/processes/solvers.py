"""K + noise over the cells of some data, in the cheapest form that is exact."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..algebra.dense import Panel, dense_explained, dense_log_density, dense_solve, dense_whitener
from ..algebra.grouped import grouped_dot
from ..algebra.kronecker import Kronecker, kronecker_log_density
from ..algebra.linalg import add_symmetric_product, lower_product
from ..kernels.hyper import flatten
from .cells import Cells
from .function import blocks
from .prior import Prior, pick, total

MAX_EXACT_BYTES = 10e9


@dataclass(frozen=True, eq=False)
class Solver:
    prior: Prior
    cells: Cells
    inputs: Tensor  # (n, D)
    noise: Tensor  # (C,)

    def seen(self, part: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The X and task of a range of cells."""
        return self.inputs[self.cells.input[part]], self.cells.task[part]

    def cost(self) -> tuple[float, float]:
        """About how many operations and bytes the density and its gradient take."""
        raise NotImplementedError

    def log_density(self, residual: Tensor) -> Tensor:
        raise NotImplementedError

    def solve(self, values: Tensor) -> Tensor:
        """(K + noise)⁻¹ applied to (..., C)."""
        raise NotImplementedError

    def at(self, X: Tensor, task: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """K(new, cells) alpha, and how much the data take from the prior variance, at each new row."""
        raise NotImplementedError

    def interpolant(self, alpha: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Maps new rows to K(new, cells) applied to `alpha`, (..., C), as (..., N)."""
        grid = self.cells.on_grid(alpha)
        weights = [(term.kernel, term.B @ grid) for term in self.prior.terms]
        return lambda X, task: pick(total([w @ k.covariance(X, self.inputs).T for k, w in weights]), task)

    def explained_between(self, X: Tensor, task: Tensor, *others: Tensor) -> Tensor:
        """What the data take from the prior covariance of these rows with `others`, or with themselves."""
        X2, task2 = others or (X, task)

        def explained(X_part: Tensor, task_part: Tensor) -> Tensor:
            cross = self.prior.covariance(X_part, task_part, *self.seen())
            return self.interpolant(self.solve(cross))(X2, task2)

        rows = max(1, 2**23 // (self.cells.num_tasks * (len(self.inputs) + len(X2))))
        return torch.cat(list(map(explained, X.split(rows), task.split(rows), strict=True)))

    def precision(self) -> Tensor:
        """The diagonal of (K + noise)⁻¹, (C,)."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class DenseSolver(Solver):
    """One factorisation for each of `parts`: ranges of cells that are independent of one another."""

    parts: list[slice]

    def cost(self) -> tuple[float, float]:
        sizes = [len(self.cells.task[part]) for part in self.parts]
        return sum(n**3 + 500 * len(self.prior.terms) * n**2 for n in sizes), 8 * sum(n**2 for n in sizes) + 16 * max(
            sizes
        ) ** 2

    def _panels(self, part: slice) -> tuple[Callable[..., Panel], list[Tensor]]:
        """The part's covariance as a function of plain tensors, and those tensors."""
        Q, (values, rebuild) = len(self.prior.terms), flatten([term.kernel for term in self.prior.terms])

        def panels(X: Tensor, task: Tensor, *tensors: Tensor) -> Panel:
            pairs = list(zip(tensors[:Q], rebuild(tensors[Q:]), strict=True))
            return lambda a, b: total([_across(B, task[a], task[b]) * k.covariance(X[a], X[b]) for B, k in pairs])

        Bs = [term.B for term in self.prior.terms]
        return panels, [*self.seen(part), *Bs, *values]

    def log_density(self, residual: Tensor) -> Tensor:
        return total([dense_log_density(*self._panels(p), self.noise[p], residual[p]) for p in self.parts])

    @cached_property
    def _whiteners(self) -> list[tuple[slice, Tensor]]:
        pieces = [(part, *self._panels(part)) for part in self.parts]
        with torch.no_grad():
            return [(part, dense_whitener(panels(*tensors), self.noise[part])) for part, panels, tensors in pieces]

    def solve(self, values: Tensor) -> Tensor:
        return torch.cat([dense_solve(W, values[..., part]) for part, W in self._whiteners], -1)

    def at(self, X: Tensor, task: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        found = X.new_zeros(2, len(X))
        for part, W in self._whiteners:
            seen = self.seen(part)
            rows = torch.arange(len(X)).to(task) if len(self.parts) == 1 else (task == seen[1][0]).nonzero()[:, 0]
            cross = self.prior.covariance(X[rows], task[rows], *seen)
            found = found.index_add(1, rows, torch.stack([cross @ alpha[part], dense_explained(W, cross)]))
        return found[0], found[1]

    def explained_between(self, X: Tensor, task: Tensor, *others: Tensor) -> Tensor:
        if len(self.parts) > 1:
            return super().explained_between(X, task, *others)
        ((_, W),), seen = self._whiteners, self.seen()
        left = lower_product(W, self.prior.covariance(*seen, X, task))
        if others:
            return left.T @ lower_product(W, self.prior.covariance(*seen, *others))
        return add_symmetric_product(left.new_zeros(len(X), len(X)), left, left)

    def precision(self) -> Tensor:
        return torch.cat([W.square().sum(0) for _, W in self._whiteners])


def _across(B: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """B[rows][:, columns] for rows in order of task. A panel that lies in one task gets one row, to broadcast."""
    if rows[0] == rows[-1]:
        return B.index_select(0, rows[:1]).index_select(1, columns)
    first = int(rows[0])
    return B[first : int(rows[-1]) + 1].index_select(1, columns).index_select(0, rows - first)


@dataclass(frozen=True, eq=False)
class KroneckerSolver(Solver):
    """B ⊗ K on the grid of tasks and inputs, for one term and one noise variance a task."""

    noise_by_row: bool

    def cost(self) -> tuple[float, float]:
        T, n = self.cells.num_tasks, len(self.inputs)
        m = T * n - len(self.noise)
        missing = (8 * m**2 * n + 4 * (m + n) * n**2 + 3 * m**3 + 4 * T**3 * n + 200 * T * m * n) * (m > 0)
        return 15 * (n**3 + T**3) + 8 * T * n * (T + n) + missing, 8 * (10 * n * (n + T) + 4 * m * (m + n) + 8 * T**2)

    def _scale(self, noise: Tensor) -> Tensor:
        """Each task's noise standard deviation, (T,), which scaling by leaves unit noise."""
        firsts = [run.start for run in self.cells.runs]
        return noise.new_ones(self.cells.num_tasks).index_copy(0, self.cells.task[firsts], noise[firsts].sqrt())

    def _factors(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        (term,) = self.prior.terms
        return term.B / scale.outer(scale), term.kernel.covariance(self.inputs, self.inputs)

    def log_density(self, residual: Tensor) -> Tensor:
        # Rows whose noise merely happens to be equal each need their own gradient.
        apart = self.noise_by_row and self.noise.requires_grad
        noise = self.noise.detach() if apart else self.noise
        scale = self._scale(noise)
        Y = self.cells.on_grid(residual) / scale[:, None]
        density = kronecker_log_density(*self._factors(scale), Y, self.cells.missing) - 0.5 * noise.log().sum()
        if apart:
            with torch.no_grad():
                slope = 0.5 * (self.solve(residual).square() - self.precision())
            density = density + slope @ (self.noise - noise)
        return density

    @cached_property
    def _factorised(self) -> tuple[Kronecker, Tensor]:
        with torch.no_grad():
            scale = self._scale(self.noise)
            return Kronecker(*self._factors(scale), self.cells.missing), scale[:, None]

    def solve(self, values: Tensor) -> Tensor:
        factors, scale = self._factorised
        return (factors.solve(self.cells.on_grid(values) / scale) / scale)[..., self.cells.task, self.cells.input]

    def at(self, X: Tensor, task: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        (factors, scale), (term,) = self._factorised, self.prior.terms
        K, weights = term.kernel.covariance(X, self.inputs), term.B @ self.cells.on_grid(alpha)
        return grouped_dot(K, weights, task), factors.quadratic(term.B / scale.T, K, task)

    def precision(self) -> Tensor:
        factors, scale = self._factorised
        if not self.cells.missing.any():
            return (factors.U.square() @ factors.D @ factors.V.square().T / scale.square()).flatten()
        across, along = (1 / scale[:, 0]).diag(), torch.eye(len(self.inputs)).to(scale)
        return blocks(lambda i, t: [factors.quadratic(across, along[i], t)], self.cells.input, self.cells.task, 256)[0]


def choose_solver(prior: Prior, cells: Cells, X: Tensor, noise: Tensor, noise_by_row: bool, dense: bool) -> Solver:
    """The cheapest exact solver for `noise`, (C,), which may still be too large: see `require_room`."""
    known = (prior, cells, X[cells.first], noise)
    if dense or cells.num_tasks == 1:
        return DenseSolver(*known, [slice(None)])
    separate = all(term.rank == 0 for term in prior.terms)
    solvers: list[Solver] = [DenseSolver(*known, cells.runs if separate else [slice(None)])]
    on_grid = 2 * len(noise) > cells.num_tasks * len(cells.first)
    if len(prior.terms) == 1 and on_grid and ((noise[1:] == noise[:-1]) | (cells.task.diff() > 0)).all():
        solvers.append(KroneckerSolver(*known, noise_by_row))
    return min(solvers, key=lambda solver: (solver.cost()[1] > MAX_EXACT_BYTES, solver.cost()[0]))


def require_room(solver: Solver) -> Solver:
    if (size := solver.cost()[1]) > MAX_EXACT_BYTES:
        raise ValueError(
            f"An exact GP on these {len(solver.noise):,} distinct rows needs about {size / 1e9:,.0f} GB, and the limit "
            f"is {MAX_EXACT_BYTES / 1e9:.0f} GB. Use inducing inputs: MultitaskGP(..., inducing=500), "
            "or CollapsedGP(name, kernel, inducing=Z)."
        )
    return solver
