"""The automatic guide."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.infer.autoguide.utils import helpful_support_errors
from pyro.ops.tensor_utils import periodic_repeat
from torch import Tensor
from torch.distributions import biject_to

from ..kernels.priors import WeakPrior
from ..processes.sites import Sites


def init_to_start(site: dict[str, Any]) -> Tensor:
    """Starts u at zero, a hyperparameter where its recipe says, and anything else at its prior's median."""
    if "gp" in site["infer"]:
        return site["fn"].mean.clone()
    if "start" in site["infer"]:
        return site["infer"]["start"].expand(site["fn"].shape()).clone()
    return init_to_median(site)


class AutoSVGP(AutoGuide):
    """A Gaussian q(u) for each `SparseGP` in `model`, and a point estimate of every other latent site.

    `coupled` is as in `SparseGP.guide`. To give other sites another guide, hide them from this
    one with `poutine.block`, and put both in an `AutoGuideList`.
    """

    def __init__(self, model: Callable[..., Any], coupled: bool | None = None, *, create_plates: Any = None) -> None:
        if coupled not in (None, True, False):
            raise ValueError(f"`coupled` must be True, False or None, but is {coupled!r}.")
        super().__init__(InitMessenger(init_to_start)(model), create_plates=create_plates)
        self.coupled, self.sites = coupled, Sites()

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            super()._setup_prototype(*args, **kwargs)
        self._latent = dict(self.prototype_trace.iter_stochastic_nodes())
        for name, site in self._latent.items():
            if "gp" in site["infer"] and site["cond_indep_stack"]:
                raise ValueError(
                    f'The site "{name}" is inside a plate, and AutoSVGP has one q(u) for each GP. '
                    "Use one GP with Independent(kernel, num_tasks) for replicates."
                )
            with helpful_support_errors(site):
                biject_to(site["fn"].support)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates, values = self._create_plates(*args, **kwargs), {}
        for name, site in self._latent.items():
            if "gp" in site["infer"]:
                values.update(site["infer"]["gp"].guide(coupled=self.coupled))
                continue
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    stack.enter_context(plates[frame.name])
                values[name] = pyro.sample(name, self._point(name, site))
        return values

    def _point(self, name: str, site: dict[str, Any]) -> Any:
        prior = site["fn"]

        def start() -> Tensor:
            value = site["value"]
            for frame in site["cond_indep_stack"]:
                value = periodic_repeat(value, frame.full_size or frame.size, frame.dim - prior.event_dim)
            return value.clone()

        value = self.sites.param(f"{name}.mode", start, prior.support, prior.event_dim)
        log_density = -prior.log_jacobian(value) if isinstance(prior, WeakPrior) else 0.0
        return dist.Delta(value, log_density, prior.event_dim, validate_args=False)

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The point estimates, and the mean of each whitened u."""
        sites = pyro.poutine.trace(self).get_trace(*args, **kwargs).nodes
        return {name: sites[name]["fn"].mean.clone() for name in self._latent}
