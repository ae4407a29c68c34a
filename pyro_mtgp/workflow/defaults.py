"""Starting values and weak priors, in the data's own units, for whatever the user left open.

The data is never rescaled. Positive values are learned on a log scale and real ones in units of
their own spread, so a fit takes the same path in any units.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.base import Kernel, Product, Sum
from ..kernels.constraints import Scaled, above
from ..kernels.hyper import Hyper, Parameterised, in_order
from ..kernels.inputs import Linear, Periodic, Stationary
from ..kernels.priors import LKJCholesky, WeakPrior
from ..kernels.tasks import ICM, Independent, MultitaskKernel, MultitaskProduct, waves
from ..processes.means import ConstantMean, LinearMean, Mean, as_mean
from .scales import Scales


def weak(centre: Tensor, spread: Tensor | float, floor: float = 0.0) -> Hyper:
    """A value above `floor`, by a gap within a factor exp(±2 spread) of `centre`'s, with 95% prior probability."""
    return Hyper(centre, above(floor), WeakPrior(centre, spread, positive=True, floor=floor))


@dataclass(frozen=True, eq=False)
class Defaults:
    scales: Scales
    priors: bool
    sd: Tensor
    """The likely spread of f in each of the kernel's tasks, (T,)."""

    def positive(self, centre: Tensor, spread: Tensor | float) -> Hyper:
        return weak(centre, spread) if self.priors else Hyper(centre, above(0.0))

    def real(self, start: Tensor, centre: Tensor, unit: Tensor) -> Hyper:
        prior = WeakPrior(centre.expand_as(start), unit, positive=False) if self.priors else None
        return Hyper(start, Scaled(centre, unit), prior)

    def _filled(self, recipe: Any, parts: Any = None, **defaults: Hyper) -> Any:
        """`recipe` with the defaults that it needs. Real values that the user gave take their units."""
        filled = {}
        for name in recipe.hypers.keys() & defaults.keys():
            own, default = recipe.hypers[name], defaults[name]
            scaled = isinstance(default.constraint, Scaled)
            filled[name] = (replace(own, constraint=default.constraint) if scaled else own) if own.given else default
        return recipe.replaced(parts, **filled)

    def kernel(self, kernel: Kernel | MultitaskKernel, rank: int = 2) -> MultitaskKernel:
        """`kernel`, completed. Several tasks share an input kernel through an ICM of up to this `rank`."""
        T, width = len(self.sd), self.scales.data.X.shape[1]
        if isinstance(kernel, Kernel) and T == 1:
            return Independent(self._input(kernel.sized(width), self.sd[0] ** 2, held=False), 1)
        kernel = (ICM(kernel, T, min(rank, T - 1)) if isinstance(kernel, Kernel) else kernel).sized(width)
        return self._across(kernel, len(kernel.terms()), iter(range(len(kernel.terms()))))

    def _input(self, kernel: Any, variance: Tensor, held: bool, shorter: float = 1.0) -> Any:
        """An input kernel of about this `variance`, one factor of which is `held` if B has a scale of its own."""
        if isinstance(kernel, Sum):  # like parts start at different lengthscales, or they would stay alike
            parts = enumerate(kernel.parts)
            share = variance / len(kernel.parts)
            return kernel.replaced([self._input(k, share, held and i == 0, shorter * 3**i) for i, k in parts])
        if isinstance(kernel, Product):
            first, *rest = kernel.parts
            rest = [self._input(k, torch.ones_like(variance), True, shorter) for k in rest]
            variance = variance / self._amplitude(Product(parts=rest))
            return kernel.replaced([self._input(first, variance, held, shorter), *rest])
        X, sd = kernel.select(self.scales.data.X), kernel.select(self.scales.x_sd[None])[0]
        if isinstance(kernel, Linear):
            size = X.square().mean(0)
            return self._filled(kernel, variance=self.positive(variance / len(sd) / size.where(size > 0, 1.0), 2.0))
        if not isinstance(kernel, Stationary):
            return kernel
        defaults = {"variance": Hyper(variance, fixed=True) if held else self.positive(variance, 1.5)}
        if isinstance(kernel, Periodic):
            if not kernel.hypers["period"].given:
                periods = [self.scales.period(column) for column in kernel.columns or range(len(sd))]
                defaults["period"] = self.positive(torch.stack(periods), 0.5)
            return self._filled(
                kernel, lengthscale=self.positive(torch.full_like(sd, 0.5 * len(sd) ** 0.5), 1.0), **defaults
            )
        # Distances grow as the root of the number of columns, and so must lengthscales.
        lengthscale = self.positive(sd * len(sd) ** 0.5, 1.5)
        return self._filled(kernel, lengthscale=replace(lengthscale, value=lengthscale.value / shorter), **defaults)

    def _amplitude(self, kernel: Kernel) -> Tensor:
        return kernel.diagonal(self.scales.distinct[:1000]).mean().clamp(min=1e-300)

    def _across(self, kernel: Any, count: int, index: Any, outside: Tensor | float = 1.0) -> Any:
        """`count` terms, numbered by `index`, that share the data's variance. `outside` already multiplies them."""
        one = self.sd.new_ones(())
        if isinstance(kernel, MultitaskProduct):
            factor = self._input(kernel.parts[1], one, held=True)
            return kernel.replaced(
                [self._across(kernel.parts[0], count, index, outside * self._amplitude(factor)), factor]
            )
        if not isinstance(kernel, ICM | Independent):
            return kernel.replaced([self._across(part, count, index, outside) for part in kernel.parts])
        q, free = next(index), any(not h.fixed for h in kernel.hypers.values())
        sd, share = self.sd, one / count / outside
        if isinstance(kernel, Independent) and len(sd) > 1 and not _sets_variance(kernel):
            # B = I on the standardised tasks, since they may have no units in common.
            return kernel.replaced([self._input(kernel.parts[0], share, False, 3**q)], scale=Hyper(sd, fixed=True))
        if not free or any(h.given for h in kernel.hypers.values()):
            variance = share * (sd.square() / kernel.terms()[0].task_variance.clamp(min=1e-300)).median()
            inner = self._input(kernel.parts[0], one if free else variance, False, 3**q)
        else:
            inner = self._input(kernel.parts[0], one, True, 3**q)
        if not free:
            return kernel.replaced([inner])
        sd = sd * (share / self._amplitude(inner)).sqrt()
        return self._filled(kernel, [inner], **self._task_covariance(kernel, sd, q))

    def _task_covariance(self, kernel: MultitaskKernel, sd: Tensor, q: int) -> dict[str, Hyper]:
        T = len(sd)
        if "W" not in kernel.hypers:
            factor = kernel.hypers["cholesky"]
            prior = LKJCholesky(T, sd.new_tensor(2.0)) if self.priors and T > 1 else None
            return {"cholesky": replace(factor, prior=prior, fixed=T == 1), "scale": self.positive(sd, 1.0)}
        rank = kernel.hypers["W"].shape[1]
        # The data says how tasks correlate, but not how the classes within one do.
        loadings = self.scales.principal_loadings if self.scales.num_tasks == T else waves(T, T)
        # With no diagonal, the terms need different columns to span the tasks between them.
        columns = torch.arange(rank) + (0 if "diagonal" in kernel.hypers else q * rank)
        W = 0.9 * loadings[:, columns % T] / (1 + columns // T) + 0.05 * kernel.hypers["W"].value * (
            not kernel.hypers["W"].given
        )
        # A task with few rows leaves its W near zero, so its diagonal has to keep the variance that it may have.
        unseen = (1 - self.scales.counts / 10).clamp(min=0) if self.scales.num_tasks == T else torch.zeros_like(sd)
        return {
            "W": self.real(sd[:, None] * W, sd.new_zeros(()), sd[:, None]),
            "diagonal": self.positive((0.1 + 0.9 * unseen) * sd.square(), 2.0 - 1.5 * unseen),
        }

    def mean(self, mean: Any, centre: Tensor, doubt: Tensor | None = None) -> Mean | None:
        """By default each task's `centre`, held. With `doubt`, how far off that may be, it is a constant to learn."""
        T, sd = len(self.sd), self.sd
        if mean is None and doubt is None:
            return ConstantMean(Hyper(centre, fixed=True), T)
        unit = sd if doubt is None else doubt
        recipe: Any = as_mean("constant" if mean is None else mean, T)
        level, X = self.real(centre, centre, unit), self.scales.data.X
        if isinstance(recipe, LinearMean):
            recipe = recipe.sized(X.shape[1])
            if not recipe.hypers["intercept"].given:
                recipe.origin = X.mean(0)
            slope = self.real(sd.new_zeros(T, X.shape[1]), sd.new_zeros(()), sd[:, None] / self.scales.x_sd)
            return self._filled(recipe, slope=slope, intercept=level)
        return self._filled(recipe, constant=level)


def by_label(recipe: Any, tasks: list[Any], columns: list[str] | None) -> Any:
    """`recipe`, with the values that came with labels in the order of the tasks, or of the columns that it reads."""
    if recipe is None:
        return None
    read = columns and [columns[i] for i in getattr(recipe, "columns", None) or range(len(columns))]
    labels = read if isinstance(recipe, Kernel) else tasks
    hypers = {name: in_order(own, name, labels) for name, own in recipe.hypers.items() if labels}
    return recipe.replaced([by_label(part, tasks, columns) for part in recipe.parts], **hypers)


def _sets_variance(kernel: Parameterised) -> bool:
    return any(name == "variance" and owner.hypers[name].given for _, owner, name in kernel.walk())
