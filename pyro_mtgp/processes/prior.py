"""A multitask GP prior: as a recipe with sites (`Process`), and at given hyperparameters (`Prior`)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro.nn import PyroModule
from torch import Tensor

from ..algebra.cached import cached_with_graph
from ..algebra.memory import keep_heap
from ..algebra.shortcut import Shortcut
from ..devices import device_of
from ..kernels.base import Kernel
from ..kernels.hyper import Hyper, Parameterised
from ..kernels.inputs import Stationary
from ..kernels.tasks import Independent, MultitaskKernel, Term, read_kernel
from .means import FunctionMean, as_mean
from .sites import Sites, register_module

FEATURES = 1024
"""Random features in one drawn function."""


@dataclass(frozen=True, eq=False)
class Prior:
    """Inputs are (N, D) and tasks are (N,) throughout."""

    recipes: dict[str, Any]
    """The kernel, and any mean, by the prefix of their paths."""
    values: dict[str, Tensor]
    """Every hyperparameter by its path, and the inducing inputs of a sparse process."""

    @cached_with_graph
    def terms(self) -> list[Term]:
        return self.recipes["kernel."].bind(self.values, "kernel.").terms()

    @property
    def num_tasks(self) -> int:
        return self.recipes["kernel."].num_tasks

    @property
    def Z(self) -> Tensor:
        return self.values["inducing"]

    @property
    def prior(self) -> Prior:
        return self

    def detached(self) -> Prior:
        return Prior(self.recipes, {path: value.detach().clone() for path, value in self.values.items()})

    def flattened(self) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Prior]]:
        """The tensors that the covariance reads, and a function from others like them to a prior of zero mean."""
        paths = [path for path in self.values if not path.startswith("mean.")]
        recipes = {"kernel.": self.recipes["kernel."]}

        def prior_at(others: Sequence[Tensor]) -> Prior:
            return Prior(recipes, dict(zip(paths, others, strict=True)))

        return [self.values[path] for path in paths], prior_at

    def mean(self, X: Tensor, task: Tensor) -> Tensor | float:
        return self.recipes["mean."].bind(self.values, "mean.")(X, task) if "mean." in self.recipes else 0.0

    def shifted(self, values: Tensor, X: Tensor, task: Tensor) -> Tensor:
        """`values` plus the mean."""
        return values + self.mean(X, task) if "mean." in self.recipes else values

    def variance(self, X: Tensor, task: Tensor) -> Tensor:
        return total([t.task_variance.index_select(0, task) * t.kernel.diagonal(X) for t in self.terms])

    def covariance(self, X: Tensor, task: Tensor, *others: Tensor) -> Tensor:
        """Between these rows and the X and task in `others`, or these again."""
        X2, task2 = others or (X, task)
        return total([t.between(task, task2) * t.kernel.covariance(X, X2) for t in self.terms])

    def marginals(self, X: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        return X.new_zeros(len(X)) + self.mean(X, task), self.variance(X, task)

    def task_covariance(self, X: Tensor) -> Tensor:
        """The covariance of the tasks at one input, (T, T), averaged over the rows of X."""
        return total([t.B * t.kernel.diagonal(X).mean() for t in self.terms])

    def draw_latent(self, count: int, like: Tensor) -> Callable[[Tensor], list[Tensor]]:
        """Draws every latent function. The result maps X to their values, (count, J_q, N) for each term."""
        draws = [
            (t.kernel.features(FEATURES, like), like.new_empty(count, t.size, FEATURES).normal_() / FEATURES**0.5)
            for t in self.terms
        ]
        return lambda X: [weights @ features(X).T for features, weights in draws]

    def draw_functions(self, count: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        latent = self.draw_latent(count, like)
        return lambda X, task: self.mean(X, task) + self.mix(latent(X), task)

    def mix(self, latent: list[Tensor], task: Tensor) -> Tensor:
        """Each row's own task, (..., N), from the latent functions' values, (..., J_q, N) for each term."""
        return pick(total([t.mix(values) for t, values in zip(self.terms, latent, strict=True)]), task)


def total(parts: Sequence[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])


def pick(values: Tensor, task: Tensor) -> Tensor:
    """Column i of `values`, (..., T, N), at row task[i]."""
    return values.gather(-2, task.expand(*values.shape[:-2], 1, -1)).squeeze(-2)


def _is_built_in(kernel: Parameterised) -> bool:
    """Whether it reads its hyperparameters and nothing else, which cannot be known of a user's code."""
    own = type(kernel).__module__ in (Kernel.__module__, Stationary.__module__, MultitaskKernel.__module__)
    return own and all(map(_is_built_in, kernel.parts))


class Process:
    """What the three representations share: a name, a kernel, a mean, and the reading of their sites."""

    def __init__(self, name: str, kernel: Kernel | MultitaskKernel, mean: Any = None) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"`name` must be a string, which starts the names of this GP's sites, but is {name!r}.")
        kernel = read_kernel(kernel)
        keep_heap()
        self.name, self.sites = name, Sites()
        self.kernel = Independent(kernel, 1) if isinstance(kernel, Kernel) else kernel
        self.num_tasks = self.kernel.num_tasks
        self.mean = as_mean(mean, self.num_tasks)
        self.inducing: Hyper | None = None
        self._recipes: dict[int, dict[str, Any]] = {}
        self.shortcut = Shortcut() if _is_built_in(self.kernel) else None

    @property
    def like(self) -> Tensor | None:
        """A tensor on the device where it works, if inducing inputs set that."""
        return None if self.inducing is None else self.inducing.to(device_of(self.inducing.value)).value

    def recipes(self, width: int) -> dict[str, Any]:
        """The kernel and any mean, checked against inputs of `width` columns, by their paths' prefix."""
        if width not in self._recipes:
            parts: dict[str, Parameterised | None] = {"kernel": self.kernel, "mean": self.mean}
            self._recipes[width] = {f"{k}.": part.sized(width) for k, part in parts.items() if part}
        return self._recipes[width]

    def hypers(self, width: int) -> dict[str, Hyper]:
        """Every hyperparameter by its path. Its site is named f"{name}.{path}"."""
        recipes = self.recipes(width).items()
        hypers = {path: owner.hypers[key] for prefix, recipe in recipes for path, owner, key in recipe.walk(prefix)}
        return hypers if self.inducing is None else hypers | {"inducing": self.inducing}

    def priors(self, width: int, device: torch.device) -> list[Prior]:
        """Reads every hyperparameter. There is one prior, unless vectorised particles differ in them."""
        values = {path: self.sites.read(f"{self.name}.{path}", h.to(device)) for path, h in self.hypers(width).items()}
        recipes = self.recipes(width)
        module = self.mean.function if isinstance(self.mean, FunctionMean) else None
        if isinstance(module, torch.nn.Module) and not isinstance(module, PyroModule):
            register_module(f"{self.name}.mean", module)
            if not torch.is_grad_enabled():
                recipes = recipes | {"mean.": recipes["mean."].as_it_stands()}
        count = max(map(len, values.values()))
        return [Prior(recipes, {p: v[i % len(v)] for p, v in values.items()}) for i in range(count)]
