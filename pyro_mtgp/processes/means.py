"""Mean functions. Each maps inputs, (N, D), and tasks, (N,), to prior means, (N,)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..kernels.hyper import Parameterised, hyper, shaped


class Mean(Parameterised):
    def __call__(self, X: Tensor, task: Tensor) -> Tensor:
        raise NotImplementedError


class ConstantMean(Mean):
    """A constant for each of `num_tasks` tasks."""

    constant: Tensor

    def __init__(self, constant: Any = None, num_tasks: int = 1) -> None:
        super().__init__(constant=hyper(constant, "mean", constraints.real, 0.0, (num_tasks,)))

    def __call__(self, X: Tensor, task: Tensor) -> Tensor:
        return self.constant.index_select(0, task)


class LinearMean(Mean):
    """intercept[task] + slope[task] · (x - origin), with shapes (T,), (T, D) and (D,).

    Each of `slope` and `intercept` is learned, sampled or fixed, as a kernel's hyperparameters are.
    """

    slope: Tensor
    intercept: Tensor

    def __init__(self, slope: Any = None, intercept: Any = None, *, origin: Any = 0.0, num_tasks: int = 1) -> None:
        super().__init__(
            slope=hyper(slope, "slope", constraints.real, 0.0),
            intercept=hyper(intercept, "intercept", constraints.real, 0.0),
        )
        self.origin, self.num_tasks = hyper(origin, "origin", constraints.real).value, num_tasks

    def sized(self, width: int) -> Self:
        slope = self.hypers["slope"]
        if self.num_tasks == 1 and slope.shape == (width,) and slope.prior is None:
            slope = replace(slope, value=slope.value.unsqueeze(-2))
        return self.replaced(
            slope=shaped(slope, "slope", (self.num_tasks, width)),
            intercept=shaped(self.hypers["intercept"], "intercept", (self.num_tasks,)),
        )

    def __call__(self, X: Tensor, task: Tensor) -> Tensor:
        return self.intercept[task] + torch.linalg.vecdot(self.slope[task], X - self.origin.to(X))


class FunctionMean(Mean):
    """Any function or module of X that gives a value a row, or a column a task."""

    def __init__(self, function: Callable[[Tensor], Tensor], num_tasks: int) -> None:
        super().__init__()
        self.function, self.num_tasks, self.weights = function, num_tasks, dict[str, Tensor]()

    def as_it_stands(self) -> Self:
        """A copy that keeps its module's present weights, when a posterior takes them out of the module again."""
        other = self.replaced()
        other.weights = {name: p.detach() for name, p in self.function.named_parameters()}  # type: ignore[attr-defined]
        return other

    def __call__(self, X: Tensor, task: Tensor) -> Tensor:
        parameters = self.function.parameters() if isinstance(self.function, torch.nn.Module) else iter(())
        function: Any = self.function
        inputs = X.to(next(parameters, X).dtype)
        mean = (
            torch.func.functional_call(function, self.weights, inputs) if self.weights else function(inputs)
        ).double()
        if mean.shape in ((len(X),), (len(X), 1)):
            return mean.reshape(-1)
        if mean.shape != (len(X), self.num_tasks):
            raise ValueError(
                f"`mean` returned shape {tuple(mean.shape)} for {len(X)} rows and {self.num_tasks} tasks. "
                "Return a value for each row, or a column for each task."
            )
        return mean.gather(1, task[:, None])[:, 0]


def as_mean(mean: Any, num_tasks: int) -> Mean | None:
    """Reads the argument `mean`."""
    if isinstance(mean, str):
        if mean not in ("constant", "linear"):
            raise ValueError(f'`mean` is {mean!r}. The names are "constant" and "linear".')
        mean = ConstantMean(None, num_tasks) if mean == "constant" else LinearMean()
    if isinstance(mean, LinearMean):
        mean = mean.replaced()
        mean.num_tasks = num_tasks
    if mean is None or isinstance(mean, Mean):
        return mean
    if callable(mean) and not isinstance(mean, Distribution):
        return FunctionMean(mean, num_tasks)
    return ConstantMean(mean, num_tasks)
