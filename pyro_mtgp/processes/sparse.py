"""The GP whose inducing variables are a sample site."""

from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import constraints

from ..algebra.linalg import lower_root, whitener
from ..kernels.base import Kernel
from ..kernels.tasks import MultitaskKernel
from .conditional import Conditional, dense_root
from .factors import Factors
from .induced import JITTER, InducedFunction, InducedProcess, require_factor_fits
from .optimal import Optimal
from .sites import by_particle, plate_shape, sample_with_guide, users_plates
from .variational import Factor, StandardNormal, WhitenedNormal

MAX_COUPLED_BY_DEFAULT = 2_000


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
        self._normals: dict[torch.device, Any] = {}

    def _normal(self, Z: Tensor) -> Any:
        if Z.device not in self._normals:
            # Pyro's samplers cast every site to the potential's dtype, so a float32 model must stay float32.
            zeros = Z.new_zeros(self.num_latent * self.M, dtype=torch.float32 if self.inducing.single else Z.dtype)
            self._normals[Z.device] = dist.Normal(zeros, zeros + 1, validate_args=False)
        return self._normals[Z.device]

    def __call__(self) -> InducedFunction:
        """Samples the hyperparameters that have priors, then the whitened u, and returns f."""
        plates = plate_shape()
        if plates and -1 in users_plates().values():
            raise ValueError(
                f'Call the GP "{self.name}" outside the data plate, as f = gp(), and f(X, task) inside it.'
            )
        normal = self._normal(self.like)
        priors = self.priors(self.width, normal.loc.device)
        shortcut = self.shortcut if torch.is_grad_enabled() and len(priors) == 1 else None
        given = [Conditional(prior, Factors(prior, self.jitter, shortcut), normal.loc) for prior in priors]
        standard = StandardNormal(normal, self, given)
        u, q = sample_with_guide(self.site, standard, {"gp": self})
        v = [part.double() for part in by_particle(u, standard.event_shape, self.site)]
        if len(given) == 1 < len(v):  # draws of u alone share all of the work
            v = [torch.stack(v)]
        sampled = [replace(conditional, v=v[i % len(v)]) for i, conditional in enumerate(given)]
        f = InducedFunction(sampled, self.width, plates[:-1] if plates[-1:] == (1,) else plates, u.dtype)
        if q is None:
            return f
        # With q at hand, the analytic KL replaces its estimate at the sampled u, and f integrates over q.
        pyro.factor(f"{self.name}.kl", q.hold(u) - standard.hold(u) - q.kl())
        return replace(f, particles=[replace(c, v=q.loc, q=q) for c in sampled], sampled=f)

    def guide(self, *_args: Any, coupled: bool | None = None, **_kwargs: Any) -> dict[str, Tensor]:
        """q(u) = N(m, LLᵀ) alone, to call in a guide or to use as one. It ignores the model's arguments.

        `coupled=True` has one L over all latent functions, and `False` a block for each. The default
        couples them where tasks mix them, up to 2,000 inducing variables in all.
        """
        name, blocks, factor = self._form(coupled)
        Z, size = self.like, self.num_latent * self.M // blocks
        m = self.sites.param(f"{name}.m", lambda: Z.new_zeros(blocks, size), constraints.real)
        q = WhitenedNormal(m, self.sites.param(f"{name}.L", lambda: Z.new_ones(blocks, size).diag_embed(), factor))
        return {self.site: pyro.sample(self.site, q, infer={"q": q})}

    def _form(self, coupled: bool | None) -> tuple[str, int, Factor]:
        """The name of q(u)'s parameters, its number of blocks, and the constraint on its L."""
        overlap, size = sum(term.overlap for term in self.layout), self.num_latent * self.M
        if coupled is None:
            coupled = overlap > 1 and size <= MAX_COUPLED_BY_DEFAULT
        blocks = 1 if coupled else self.num_latent
        remedy = "Use fewer `inducing` inputs" + (", or `coupled=False`." if coupled else ".")
        require_factor_fits(blocks, size // blocks, remedy)
        name = f"{self.name}.{'q' if blocks == 1 else 'q_blocks'}"
        return name, blocks, Factor(f"{name}.m", 1 if coupled else overlap)

    @torch.no_grad()
    def start_from(self, f: InducedFunction, coupled: bool | None = None) -> None:
        """Sets q(u) and all that this GP learns from `f`, the `condition` of a `CollapsedGP` of the same form."""
        q = f.conditional().q if isinstance(f, InducedFunction) else None
        if not isinstance(q, Optimal):
            raise TypeError("`f` must be what CollapsedGP.condition returns.")
        hypers, values = self.hypers(self.width), f.conditional().prior.values
        if {path: h.shape for path, h in hypers.items()} != {path: value.shape for path, value in values.items()}:
            raise ValueError("`f` has another kernel, mean or number of inducing inputs. Give both GPs the same ones.")
        for path, h in hypers.items():
            if not h.fixed and h.prior is None:
                self.sites.assign(f"{self.name}.{path}", values[path], h.to(self.like.device).constraint)
        name, blocks, factor = self._form(coupled)
        if blocks == 1:
            root = dense_root(q)[None]
        else:
            root = whitener(q.block_precisions(), "the precision of u", "The noise is too small.")
        self.sites.assign(f"{name}.m", q.loc.reshape(blocks, -1), constraints.real)
        self.sites.assign(f"{name}.L", lower_root(root), factor)

    def posterior(self, guide: Any, *args: Any, **kwargs: Any) -> InducedFunction:
        """f under a fitted `guide`, which is called with the other arguments."""
        return poutine.replay(self, poutine.trace(guide).get_trace(*args, **kwargs))()
