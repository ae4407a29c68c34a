"""What the two sparse processes share: inducing inputs, and an f that shows its inducing variables."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..algebra.linalg import lower_root
from ..checks import as_inputs
from ..kernels.base import Kernel
from ..kernels.constraints import Scaled
from ..kernels.hyper import Hyper, hyper
from ..kernels.tasks import MultitaskKernel, all_loadings
from .conditional import Conditional, dense_root
from .function import LatentFunction
from .prior import Prior, Process

JITTER = 1e-6
MAX_FACTOR_ELEMENTS = 200_000_000
"""A step keeps about ten arrays the size of L, so this takes about 16 GB."""


class InducedProcess(Process):
    """A process summarised at inducing inputs."""

    inducing: Hyper
    width: int
    like: Tensor

    def __init__(
        self, name: str, kernel: Kernel | MultitaskKernel, inducing: Any, *, mean: Any = None, jitter: float = JITTER
    ) -> None:
        super().__init__(name, kernel, mean)
        if not 0 <= jitter < 1:
            raise ValueError(f"`jitter` is a small share of the prior variance, such as 1e-6, but is {jitter!r}.")
        self.jitter, self.inducing = jitter, _read_inducing(inducing)
        self.M, self.width = self.inducing.shape
        hypers, Z = self.hypers(self.width).items(), self.inducing.value
        starts = {path: h.value[(0,) * h.particles].detach().to(Z.device) for path, h in hypers}
        self.layout = self.prior_at(starts).terms  # for their sizes alone
        self.num_latent = sum(term.size for term in self.layout)
        require_factor_fits(len(self.layout), self.M, "Use fewer `inducing` inputs.")

    def prior_at(self, values: dict[str, Tensor]) -> Prior:
        return Prior(self.recipes(self.width), values)


def _read_inducing(inducing: Any) -> Hyper:
    if isinstance(inducing, int):
        raise ValueError("`inducing` must be the inducing inputs themselves, (M, D). Only MultitaskGP takes a count.")
    if isinstance(inducing, Hyper) and not inducing.fixed:
        return inducing
    Z = hyper(inducing, "inducing", constraints.real)
    if len(Z.shape) == 1 and not isinstance(inducing, Distribution):
        Z = replace(Z, value=Z.value[..., None])
    if len(Z.shape) != 2 or 0 in Z.shape:
        raise ValueError(f"`inducing` must be a matrix with a row for each input, but has shape {tuple(Z.shape)}.")
    as_inputs(Z.value, "inducing")
    spread = Z.value.detach().std(-2, correction=0)
    return replace(Z, constraint=Scaled(Z.value, torch.where(spread > 0, spread, 1.0)))


def require_factor_fits(blocks: int, size: int, remedy: str) -> None:
    if blocks * size**2 > MAX_FACTOR_ELEMENTS:
        raise ValueError(
            f"{blocks:,} covariance(s) over {size:,} inducing variables need about {8e-8 * blocks * size**2:.0f} GB, "
            f"and the limit is {8e-8 * MAX_FACTOR_ELEMENTS:.0f} GB. {remedy}"
        )


@dataclass(frozen=True, eq=False)
class InducedFunction(LatentFunction):
    """A latent function that also shows its inducing variables, unwhitened.

    There are J latent functions, one for each column of `loadings`, and task t is loadings[t] times them.
    """

    def conditional(self) -> Conditional:
        conditional = self.single()
        assert isinstance(conditional, Conditional)
        return conditional

    @property
    def inducing(self) -> Tensor:
        """Z, (M, D)."""
        return self.conditional().prior.Z

    @property
    def loadings(self) -> Tensor:
        """(T, J)."""
        return all_loadings(self.single().prior.terms)

    @property
    def u(self) -> Tensor:
        """The latent functions at Z, (J, M): the site's value, or a fresh draw where there is no site."""
        conditional = (self.sampled if isinstance(self.sampled, InducedFunction) else self).conditional()
        return conditional.unwhiten(conditional.draw())

    @property
    def m(self) -> Tensor:
        """The mean of u, (J, M)."""
        return self.conditional().unwhiten(self.conditional().v)

    @property
    def L(self) -> Tensor:
        """The lower Cholesky factor of the covariance of the flattened u, (JM, JM)."""
        conditional = self.conditional()
        if conditional.q is None:
            raise ValueError("u was sampled, so it has no L. Run the GP under its guide, with gp.posterior(guide).")
        return lower_root(conditional.unwhiten(dense_root(conditional.q)).flatten(1))
