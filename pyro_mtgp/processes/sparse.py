"""The GP whose inducing variables are a sample site."""

from dataclasses import dataclass, replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..checks import as_inputs
from ..kernels.base import Kernel
from ..kernels.constraints import Scaled
from ..kernels.hyper import Hyper, hyper
from ..kernels.tasks import MultitaskKernel
from .conditional import Conditional, factorise
from .latent import LatentFunction
from .prior import Process
from .sites import by_particle, plate_shape, sample_with_guide, users_plates
from .variational import Factor, WhitenedNormal

JITTER = 1e-6
MAX_COUPLED_BY_DEFAULT = 2_000
MAX_FACTOR_ELEMENTS = 200_000_000
"""A step keeps about ten arrays the size of L, so this takes about 16 GB."""


class InducedProcess(Process):
    """A process summarised at inducing inputs."""

    inducing: Hyper

    def __init__(
        self, name: str, kernel: Kernel | MultitaskKernel, inducing: Any, *, mean: Any = None, jitter: float = JITTER
    ) -> None:
        super().__init__(name, kernel, mean)
        if not 0 <= jitter < 1:
            raise ValueError(f"`jitter` is a small share of the prior variance, such as 1e-6, but is {jitter!r}.")
        self.jitter, self.inducing = jitter, _read_inducing(inducing)
        self.M, self.width = self.inducing.shape
        with torch.no_grad():
            layout = self.recipes(self.width)[f"{name}.kernel."]
            layout = layout.bind({p: o.hypers[k].value[(0,) * o.hypers[k].particles] for p, o, k in layout.walk()})
            self._layout = layout.terms()
        self.num_latent = sum(term.size for term in self._layout)
        require_factor_fits(len(self._layout), self.M, "Use fewer `inducing` inputs.")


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
class SparseFunction(LatentFunction):
    """A latent function that also shows its inducing variables, unwhitened.

    There are J latent functions, one for each column of `loadings`, and task t is loadings[t] times them.
    """

    def _conditional(self) -> Conditional:
        conditional = self.single()
        assert isinstance(conditional, Conditional)
        return conditional

    @property
    def inducing(self) -> Tensor:
        """Z, (M, D)."""
        return self._conditional().prior.Z

    @property
    def loadings(self) -> Tensor:
        """(T, J)."""
        return torch.cat([term.loadings for term in self.single().prior.terms], 1)

    @property
    def u(self) -> Tensor:
        """The sampled latent functions at Z, (J, M)."""
        return self.sampled.u if isinstance(self.sampled, SparseFunction) else self.m

    @property
    def m(self) -> Tensor:
        """The mean of u, (J, M)."""
        return self._conditional().unwhiten(self._conditional().v)

    @property
    def L(self) -> Tensor:
        """The lower Cholesky factor of the covariance of the flattened u, (JM, JM)."""
        conditional = self._conditional()
        if conditional.q is None:
            raise ValueError("u was sampled, so it has no L. Run the GP under its guide, with gp.posterior(guide).")
        eye = torch.eye(len(conditional.v)).to(conditional.v)
        root = conditional.unwhiten(conditional.q.colour(eye)).flatten(1)
        L = torch.linalg.qr(root, mode="r").R.T
        return L * L.diagonal().sign()


class SparseGP(InducedProcess):
    """A GP with explicit inducing variables, for any likelihood, under SVI or MCMC.

    Call `f = gp()` once in the model, outside the data plate, and `f(X, task)` inside it.
    `inducing`, (M, D), is learned, sampled or fixed, as the kernel's hyperparameters are. `mean`
    is a constant a task, "linear" or any module. `jitter` is added to k(Z, Z), as a share of its diagonal.
    """

    def __init__(
        self, name: str, kernel: Kernel | MultitaskKernel, inducing: Any, *, mean: Any = None, jitter: float = JITTER
    ) -> None:
        super().__init__(name, kernel, inducing, mean=mean, jitter=jitter)
        self.site = f"{name}.u"
        # Pyro's samplers cast every site to the potential's dtype, so a float32 model must stay float32.
        dtype = torch.float32 if self.inducing.single else torch.float64
        zeros = self.inducing.value.new_zeros(self.num_latent * self.M, dtype=dtype)
        self._standard = dist.Independent(dist.Normal(zeros, 1.0, validate_args=False), 1, validate_args=False)

    def __call__(self) -> SparseFunction:
        """Samples the hyperparameters that have priors, then the whitened u, and returns f."""
        plates = plate_shape()
        if plates and -1 in users_plates().values():
            raise ValueError(f'Call the GP "{self.name}" outside the data plate, as f = gp(), and f(X, task) inside it.')
        priors = self.priors(self.width)
        u, q = sample_with_guide(self.site, self._standard, {"gp": self})
        v = by_particle(u, self._standard.event_shape, self.site).double()
        factors = [factorise(prior, self.jitter) for prior in priors]
        draws = [v.squeeze(0)] if len(priors) == 1 else v.expand(len(priors), -1)
        sampled = [Conditional(*parts) for parts in zip(priors, factors, draws, strict=True)]
        f = SparseFunction(sampled, self.width, plates[:-1] if plates[-1:] == (1,) else plates, u.dtype)
        if q is None:
            return f
        # With q at hand, the analytic KL replaces its estimate at the sampled u, and f integrates over q.
        pyro.factor(f"{self.name}.kl", q.log_prob(u) - self._standard.log_prob(u) - q.kl())
        return replace(f, particles=[replace(c, v=q.loc, q=q) for c in sampled], sampled=f)

    def guide(self, *_args: Any, coupled: bool | None = None, **_kwargs: Any) -> dict[str, Tensor]:
        """q(u) = N(m, LLᵀ) alone, to call in a guide or to use as one. It ignores the model's arguments.

        `coupled=True` has one L over all latent functions, and `False` a block for each. The default
        couples them where tasks mix them, up to 2,000 inducing variables in all.
        """
        overlap = sum(term.overlap for term in self._layout)
        if coupled is None:
            coupled = overlap > 1 and self.num_latent * self.M <= MAX_COUPLED_BY_DEFAULT
        blocks, size = (1, self.num_latent * self.M) if coupled else (self.num_latent, self.M)
        require_factor_fits(blocks, size, "Use fewer `inducing` inputs" + (", or `coupled=False`." if coupled else "."))
        name, Z = f"{self.name}.{'q' if blocks == 1 else 'q_blocks'}", self.inducing.value
        m = self.sites.param(f"{name}.m", lambda: Z.new_zeros(blocks, size), constraints.real)
        factor = Factor(f"{name}.m", 1 if coupled else overlap)
        L = self.sites.param(f"{name}.L", lambda: Z.new_ones(blocks, size).diag_embed(), factor)
        q = WhitenedNormal(m, L)
        return {self.site: pyro.sample(self.site, q, infer={"q": q})}

    def posterior(self, guide: Any, *args: Any, **kwargs: Any) -> SparseFunction:
        """f under a fitted `guide`, which is called with the other arguments."""
        return poutine.replay(self, poutine.trace(guide).get_trace(*args, **kwargs))()
