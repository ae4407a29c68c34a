"""Covariance across tasks: K((x, t), (x', t')) = Σ_q B_q[t, t'] k_q(x, x').

Every kernel here reduces to a list of `Term`s, and every algorithm is written against that list.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..algebra.cached import cached_with_graph
from ..checks import require_count
from .base import Kernel
from .foreign import as_kernel
from .hyper import Hyper, Parameterised, hyper
from .priors import LKJCholesky

DEFAULT: Any = object()
"""Stands for a `diagonal` that was left out, since None drops it."""


@dataclass(frozen=True, eq=False)
class Term:
    """B k(x, x') with B = WWᵀ + diag(own²).

    It has one latent function for each column of [W, diag(own)]: R that the tasks share,
    then one of each task's own, unless `own` is None.
    """

    kernel: Kernel
    W: Tensor  # (T, R)
    own: Tensor | None  # (T,)

    @property
    def rank(self) -> int:
        return self.W.shape[1]

    @property
    def size(self) -> int:
        """The number of latent functions, J."""
        return self.rank + (0 if self.own is None else len(self.own))

    @property
    def overlap(self) -> int:
        """How many of them one task uses."""
        return self.rank + (self.own is not None)

    @cached_with_graph
    def loadings(self) -> Tensor:
        """(T, J)."""
        if self.own is None:
            return self.W
        return torch.cat([self.W, self.own.diag()], 1) if self.rank else self.own.diag()

    @cached_with_graph
    def B(self) -> Tensor:
        return self.W @ self.W.T + (0 if self.own is None else self.own.square().diag())

    @cached_with_graph
    def task_variance(self) -> Tensor:
        """The diagonal of B, (T,)."""
        if self.own is None:
            return self.W.square().sum(1)
        return self.W.square().sum(1) + self.own.square() if self.rank else self.own.square()

    def between(self, task: Tensor, task2: Tensor) -> Tensor:
        """B at each pair of them, (N, N2), or (1, 1) for a single task. Whole rows are the quickest to gather."""
        return self.B if len(self.B) == 1 else self.B.index_select(1, task2).index_select(0, task)

    def mix(self, latent: Tensor, power: int = 1) -> Tensor:
        """loadings**power @ latent, from (..., J, n) to (..., T, n), skipping the zeros."""
        if self.own is None:
            return self.W**power @ latent
        if self.rank == 0:
            return self.own[:, None] ** power * latent
        shared, own = latent.split([self.rank, len(self.own)], -2)
        return torch.addcmul(self.W**power @ shared, self.own[:, None] ** power, own)


def all_loadings(terms: Sequence[Term]) -> Tensor:
    """Those of every term's latent functions, side by side, (T, J)."""
    return torch.cat([term.loadings for term in terms], 1)


class MultitaskKernel(Parameterised):
    """A covariance function of inputs and tasks. These add to one another, and multiply by input kernels."""

    def __init__(self, num_tasks: int, parts: Sequence[Parameterised], **hypers: Hyper) -> None:
        super().__init__(parts, **hypers)
        self.num_tasks = num_tasks

    def terms(self) -> list[Term]:
        raise NotImplementedError

    def __add__(self, other: Any) -> MultitaskKernel:
        if isinstance(as_kernel(other), Kernel):
            raise TypeError(
                "Adding an input kernel to a multitask kernel is ambiguous. Wrap it: Independent(kernel, num_tasks) "
                "gives each task its own function, and ICM(kernel, num_tasks) learns how they share one."
            )
        return MultitaskSum([self, other]) if isinstance(other, MultitaskKernel) else NotImplemented

    def __mul__(self, other: Any) -> MultitaskKernel:
        if isinstance(other, MultitaskKernel):
            raise TypeError("Multitask kernels do not multiply one another. Multiply by an input kernel instead.")
        other = as_kernel(other)
        return MultitaskProduct(self.num_tasks, [self, other]) if isinstance(other, Kernel) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__


class MultitaskSum(MultitaskKernel):
    def __init__(self, kernels: Sequence[MultitaskKernel]) -> None:
        if len(counts := {kernel.num_tasks for kernel in kernels}) > 1:
            raise ValueError(f"Kernels that are added need the same `num_tasks`, but have {sorted(counts)}.")
        parts = [part for k in kernels for part in (k.parts if isinstance(k, MultitaskSum) else [k])]
        super().__init__(counts.pop(), parts)

    def terms(self) -> list[Term]:
        return [term for part in self.parts for term in part.terms()]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class MultitaskProduct(MultitaskKernel):
    def terms(self) -> list[Term]:
        across, factor = self.parts
        return [replace(term, kernel=term.kernel * factor) for term in across.terms()]

    def __repr__(self) -> str:
        return "({!r}) * {!r}".format(*self.parts)


class Independent(MultitaskKernel):
    """B = I: unrelated tasks that share the hyperparameters of `kernel`."""

    scale: Tensor

    def __init__(self, kernel: Kernel, num_tasks: int) -> None:
        ones = torch.ones(require_count(num_tasks, "num_tasks"), dtype=torch.float64)
        super().__init__(num_tasks, [_input_kernel(kernel)], scale=Hyper(ones, fixed=True, given=False))

    def terms(self) -> list[Term]:
        return [Term(self.parts[0], self.scale.new_empty(self.num_tasks, 0), self.scale)]

    def __repr__(self) -> str:
        return f"Independent({self.parts[0]!r}, {self.num_tasks})"


class ICM(MultitaskKernel):
    """The intrinsic coregionalisation model, B k(x, x').

    B = WWᵀ + diag(diagonal), where W is (num_tasks, rank). `rank` defaults to that of W, or to one.
    `diagonal=None` drops the second part, and leaves `rank` latent functions.

    Or B = CCᵀ, with `cholesky` in place of those three. A value or a prior stands for C itself.
    `cholesky=True`, or a prior over correlation factors such as LKJCholesky, makes
    C = diag(scale) · (correlation factor), with each task's standard deviation in `scale`.
    """

    def __init__(
        self,
        kernel: Kernel,
        num_tasks: int,
        rank: int | None = None,
        *,
        W: Any = None,
        diagonal: Any = DEFAULT,
        cholesky: Any = None,
        scale: Any = None,
    ) -> None:
        T = require_count(num_tasks, "num_tasks")
        if cholesky is None or cholesky is False:
            hypers = _low_rank(T, rank, W, diagonal)
        elif rank is None and W is None and diagonal is DEFAULT:
            hypers = _factored(T, cholesky, scale)
        else:
            raise ValueError("`cholesky` describes all of B. Leave out `rank`, `W` and `diagonal`, or leave it out.")
        if scale is not None and "scale" not in hypers:
            raise ValueError("`scale` goes with `cholesky=True` or an LKJ prior. Otherwise B has its own scale.")
        super().__init__(T, [_input_kernel(kernel)], **hypers)

    def terms(self) -> list[Term]:
        values = {name: getattr(self, name) for name in self.hypers}
        if "W" in values:
            return [Term(self.parts[0], values["W"], values["diagonal"].sqrt() if "diagonal" in values else None)]
        C = values["scale"][:, None] * values["cholesky"] if "scale" in values else values["cholesky"]
        return [Term(self.parts[0], C, None)]

    def __repr__(self) -> str:
        form = f"rank={self.hypers['W'].shape[1]}" if "W" in self.hypers else "cholesky=True"
        dropped = ", diagonal=None" if set(self.hypers) == {"W"} else ""
        return f"ICM({self.parts[0]!r}, {self.num_tasks}, {form}{dropped})"


class LMC(MultitaskSum):
    """The linear model of coregionalisation: a sum of one `ICM` for each of `kernels`.

    The other arguments are `ICM`'s. Each is one setting for all terms, or a list with one for each.
    An array of one more dimension than the setting itself counts as such a list.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        num_tasks: int,
        rank: int | Sequence[int] | None = None,
        *,
        W: Any = None,
        diagonal: Any = DEFAULT,
        cholesky: Any = None,
        scale: Any = None,
    ) -> None:
        if not isinstance(kernels, Sequence) or not kernels:
            raise ValueError("`kernels` must be a list of input kernels, with at least one. For one, use ICM.")
        settings = {"rank": rank, "W": W, "diagonal": diagonal, "cholesky": cholesky, "scale": scale}
        dims = {"rank": 0, "W": 2, "diagonal": 1, "cholesky": 2, "scale": 1}
        each = {name: _per_term(value, name, dims[name], len(kernels)) for name, value in settings.items()}
        terms = [ICM(k, num_tasks, **{name: each[name][q] for name in each}) for q, k in enumerate(kernels)]
        # Terms that start alike get the same gradient, and would stay alike.
        for q, term in enumerate(terms):
            if "W" in term.hypers and not (start := term.hypers["W"]).given:
                terms[q] = term.replaced(W=replace(start, value=waves(num_tasks, start.shape[1], shift=q)))
        super().__init__(terms)


def read_kernel(kernel: Any) -> Kernel | MultitaskKernel:
    if not isinstance(kernel := as_kernel(kernel), Kernel | MultitaskKernel):
        raise TypeError(f"`kernel` must be a kernel, such as Matern52() or ICM(Matern52(), 3), but is {kernel!r}.")
    return kernel


def _input_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel := as_kernel(kernel), Kernel):
        raise TypeError(f"`kernel` must be an input kernel, such as Matern52(), but is {kernel!r}.")
    return kernel


def waves(num_tasks: int, rank: int, shift: int = 0) -> Tensor:
    """A repeatable W with distinct columns, the first of which relates all tasks positively."""
    t, r = torch.arange(num_tasks).double()[:, None], torch.arange(rank).double()
    waves = (2.4 * (t + 1) * (r + shift + 1)).sin()
    return torch.where(r == 0, 0.7 + 0.2 * waves * (shift > 0), 0.4 * waves / rank**0.5)


def _low_rank(T: int, rank: int | None, W: Any, diagonal: Any) -> dict[str, Hyper]:
    if rank is None:
        shape = hyper(W, "W", constraints.real).shape
        rank = shape[1] if len(shape) == 2 else 1
    rank = require_count(rank, "rank")
    hypers = {"W": hyper(W, "W", constraints.real, waves(T, rank), (T, rank))}
    if diagonal is not None:
        held = isinstance(diagonal, Hyper) and diagonal.fixed
        allowed = constraints.nonnegative if held else constraints.positive
        hypers["diagonal"] = hyper(None if diagonal is DEFAULT else diagonal, "diagonal", allowed, 0.5, (T,))
    return hypers


def _factored(T: int, cholesky: Any, scale: Any) -> dict[str, Hyper]:
    if isinstance(cholesky, dist.LKJCholesky):  # Pyro's own draws are wrong beyond two tasks
        cholesky = LKJCholesky(cholesky.dim, cholesky.concentration)
    if cholesky is True:
        factor = hyper(None, "cholesky", constraints.corr_cholesky, torch.eye(T), (T, T))
    else:
        factor = hyper(cholesky, "cholesky", constraints.lower_cholesky, shape=(T, T))
    if cholesky is True or (isinstance(cholesky, Distribution) and cholesky.support is constraints.corr_cholesky):
        return {"cholesky": factor, "scale": hyper(scale, "scale", shape=(T,))}
    return {"cholesky": factor}


def _depth(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + max(map(_depth, value), default=0)
    if isinstance(value, Distribution):
        return 2  # deep enough that a list of priors is always a list of settings
    return len(getattr(value, "shape", ())) + (2 if value is None or value is True else 0)


def _per_term(value: Any, name: str, dims: int, count: int) -> list[Any]:
    if isinstance(value, Hyper) and len(value.shape) > dims:
        value = [replace(value, value=part) for part in value.value.unbind(int(value.particles))]
    listed = isinstance(value, list | tuple) and any(isinstance(item, Hyper) for item in value)
    if not listed and not (hasattr(value, "__len__") and _depth(value) > dims):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"`{name}` has {len(value)} settings, but there are {count} kernels. Give one for each.")
    return list(value)
